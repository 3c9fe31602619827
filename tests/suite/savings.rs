//! The main job, and what the monitor says it saved.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("no {name} in {metrics}"))
}

fn company<'a>(metrics: &'a Value, name: &str) -> &'a Value {
    let companies = metrics["companies"].as_array().unwrap();
    companies.iter().find(|row| row["company"] == name).expect(name)
}

/// About 500 tokens.
fn long_system() -> String {
    "Answer briefly and follow the house rules. ".repeat(47)
}

fn hundred_tasks_take_ten_requests(kind: &str) {
    let rig = Rig::sound().provider_config(json!({"kind": kind}));
    let (host, prompts) = (rig.batcher(), prompts("Classify the ticket numbered", 100));
    let job = |company, mode| {
        let before = (rig.provider.count(), rig.provider.tokens());
        let arguments =
            json!({"prompts": prompts, "system": long_system(), "company": company, "mode": mode});
        let list = host.call("submit_prompts", arguments);
        assert_answered(tasks(&list), &prompts);
        assert_eq!((&list["pending"], &list["counts"]), (&json!(0), &json!({"done": 100})));
        (rig.provider.count() - before.0, (rig.provider.tokens() - before.1) as f64)
    };
    let (batched_requests, batched_tokens) = job("batched", "consolidate");
    let (lone_requests, lone_tokens) = job("lone", "separate");
    assert_eq!((batched_requests, lone_requests), (10, 100));
    assert!(batched_tokens <= 0.2 * lone_tokens, "{batched_tokens} against {lone_tokens}");

    let metrics = rig.metrics(200);
    let (batched, lone) = (company(&metrics, "batched"), company(&metrics, "lone"));
    for (name, when_batched, when_lone) in [
        ("batched_prompts_total", 100.0, 0.0),
        ("task_count", 100.0, 100.0),
        ("success_rate", 100.0, 100.0),
        ("requests_total", 10.0, 100.0),
        ("requests_saved", 90.0, 0.0),
        ("total_tokens", batched_tokens, lone_tokens),
    ] {
        assert_eq!(
            (number(batched, name), number(lone, name)),
            (when_batched, when_lone),
            "{name}"
        );
    }
    let (estimate, truth) =
        (number(batched, "tokens_saved_via_batching"), lone_tokens - batched_tokens);
    assert!((estimate - truth).abs() <= 0.15 * truth, "{estimate} against {truth}");
    assert_eq!(number(lone, "tokens_saved_via_batching"), 0.0);
    assert_eq!(number(&metrics["total"], "requests_total"), 110.0);
}

#[test]
fn hundred_tasks_take_ten_openai_requests() {
    hundred_tasks_take_ten_requests("openai");
}

#[test]
fn hundred_tasks_take_ten_anthropic_requests() {
    hundred_tasks_take_ten_requests("anthropic");
}

#[test]
fn with_nothing_shared_the_saving_is_negative() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let list = host.call("submit_prompts", json!({"prompts": prompts("question", 20)}));
    assert!(list["savings"].is_object(), "{list}");

    let total = &rig.metrics(20)["total"];
    assert!(number(total, "tokens_saved_via_batching") < 0.0, "{total}");
    assert_eq!(number(total, "requests_saved"), 18.0);
    for unknown in ["estimated_cost_usd", "estimated_savings_usd", "audit_agreement"] {
        assert!(total.get(unknown).is_none(), "{total}");
    }
}

#[test]
fn a_price_turns_tokens_into_dollars() {
    let rig = Rig::sound().provider_config(json!({"price": {"input": 1000, "output": 1000}}));
    let host = rig.batcher();
    host.call("submit_prompts", json!({"prompts": prompts("q", 10), "system": long_system()}));

    let total = &rig.metrics(10)["total"];
    let cost = rig.provider.tokens() as f64 / 1000.0;
    assert!((number(total, "estimated_cost_usd") - cost).abs() < 0.001, "{cost}: {total}");
    assert!(number(total, "estimated_savings_usd") > cost, "{total}");
}

#[test]
fn savings_are_estimated_when_the_provider_reports_no_usage() {
    let rig = Rig::new(|request| Reply::sound(request).without_usage());
    let host = rig.batcher();
    host.call("submit_prompts", json!({"prompts": prompts("q", 10), "system": long_system()}));

    let total = &rig.metrics(10)["total"];
    assert_eq!(number(total, "total_tokens"), 0.0);
    assert!(number(total, "tokens_saved_via_batching") > 3000.0, "{total}");
}

#[test]
fn failures_lower_the_success_rate() {
    let rig = Rig::new(|request| match request.prompt.contains("forbidden") {
        true => Reply::model().ending(Ending::Blocked),
        false => Reply::sound(request),
    });
    let host = rig.batcher();
    host.call(
        "submit_prompts",
        json!({"prompts": ["a", "b", "c", "forbidden"], "mode": "separate"}),
    );
    assert_eq!(number(&rig.metrics(4)["total"], "success_rate"), 75.0);
}

#[test]
fn counts_read_zero_without_data() {
    let rig = Rig::sound();
    let metrics = rig.monitor().call("aggregate_company_metrics", json!({}));
    assert_eq!(metrics["companies"], json!([]));
    for name in ["batched_prompts_total", "tokens_saved_via_batching", "task_count", "total_tokens"]
    {
        assert_eq!(number(&metrics["total"], name), 0.0, "{name}");
    }
}

#[test]
fn the_report_and_the_filters_agree_with_the_tool() {
    let rig = Rig::sound();
    let host = rig.batcher();
    host.call("submit_prompts", json!({"prompts": prompts("q", 3), "company": "acme"}));
    host.call("submit_prompts", json!({"prompts": prompts("q", 2), "company": "globex"}));
    let metrics = rig.metrics(5);

    let report = rig.run(Program::Monitor, &["report", "--json"]).expect_code(0);
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    assert_eq!(
        (&report["companies"], &report["total"]),
        (&metrics["companies"], &metrics["total"])
    );
    let table = rig.run(Program::Monitor, &["report"]).expect_code(0);
    assert_mentions(&table.stdout, &["acme", "globex"]);

    let filter = json!({"company": "acme", "timeframe": "last_hour"});
    let acme = rig.monitor().call("aggregate_company_metrics", filter);
    assert_eq!(acme["companies"], json!([company(&metrics, "acme")]));
    assert_eq!(acme["total"]["task_count"], 3);
}

#[test]
fn an_event_recorded_twice_counts_once() {
    let rig = Rig::sound();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let event = |id| json!({"id": id, "at": now, "company": "acme", "type": "tasks", "done": 3});
    rig.monitor().call("record_events", json!({"events": [event("s:1"), event("s:1")]}));
    rig.monitor().call("record_events", json!({"events": [event("s:1"), event("s:2")]}));
    assert_eq!(rig.metrics(6)["total"]["task_count"], 6);
}
