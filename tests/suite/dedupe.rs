//! Equal prompts that are asked once.

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// So many prompts, among which there are `distinct` different ones.
fn repeating(count: usize, distinct: usize) -> Vec<String> {
    prompts("question", distinct).into_iter().cycle().take(count).collect()
}

fn priced(rig: Rig) -> Rig {
    rig.provider_config(json!({"price": {"input": 1, "output": 5}}))
}

#[test]
fn repeats_are_asked_once_only_if_that_is_wanted_and_are_a_saving_of_their_own() {
    let (prompts, system) = (repeating(1_500, 30), "Follow the house rules. ".repeat(100));
    let [plain, deduped] = [false, true].map(|dedupe| {
        let rig = priced(Rig::sound());
        let host = rig.batcher();
        let mut job =
            json!({"prompts": prompts, "system": system, "dedupe": dedupe, "dry_run": true});
        let forecast = host.call("submit_prompts", job.clone());
        job["dry_run"] = false.into();
        let list = host.call("submit_prompts", job);
        assert_answered(&host.all_tasks(&list), &prompts);
        assert_eq!(rig.provider.texts().len(), if dedupe { 30 } else { 1_500 });
        (forecast, list["savings"].clone(), rig.metrics(1_500)["total"].take())
    });
    let number = |figures: &Value, name: &str| figures[name].as_f64().unwrap();
    assert_eq!(plain.0["dedupe_would_save"]["deduplicated_tasks"], 1_470);
    assert_eq!([&deduped.0["requests"], &deduped.0["deduplicated_tasks"]], [3, 1_470]);
    assert_eq!([&plain.1["deduplicated_tasks"], &plain.2["deduplicated_tasks"]], [&Value::Null; 2]);

    let truth = number(&plain.1, "estimated_cost_usd") - number(&deduped.1, "estimated_cost_usd");
    for figures in [&deduped.1, &deduped.2] {
        assert_eq!([&figures["deduplicated_tasks"], &figures["requests_saved"]], [1_470, 27]);
        assert!((number(figures, "dedupe_savings_usd") / truth - 1.0).abs() < 0.05, "{figures}");
    }
    assert_eq!(deduped.2["batched_prompts_total"], 30);
}

#[test]
fn kept_answers_serve_only_their_company_under_equal_settings() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let items: Vec<Value> = (0..3).map(|n| json!({"n": n})).collect();
    host.call("submit_prompts", json!({"template": "t {{ item.n }}", "items": items}));
    host.call("submit_prompt", json!({"prompt": "single"}));
    rig.write("in.txt", "from a file");
    rig.run(Program::Batcher, &["run", "in.txt"]).expect_code(0);

    let prompts = ["t 1", "single", "from a file", "t 1"].map(String::from);
    for (options, asked) in [
        (json!({}), 0),
        (json!({"company": "other"}), 3),
        (json!({"system": "Be brief."}), 3),
        (json!({"mode": "separate"}), 3),
        (json!({"dedupe": false}), 4),
    ] {
        rig.provider.take_requests();
        let mut job = json!({"prompts": prompts, "dedupe": true});
        merge(&mut job, options.clone());
        assert_answered(tasks(&host.call("submit_prompts", job)), &prompts);
        assert_eq!(rig.provider.texts().len(), asked, "{options}");
    }
    rig.provider.take_requests();
    host.call("submit_prompt", json!({"prompt": "single", "dedupe": true}));
    rig.write("in.txt", "single");
    rig.run(Program::Batcher, &["run", "in.txt"]).expect_code(0);
    assert_eq!(rig.provider.texts(), ["single"], "only `run` asks, as it has no --dedupe");
}

#[test]
fn templates_are_compared_as_they_render() {
    let rig = Rig::sound();
    let items: Vec<Value> = (0..20).map(|id| json!({"id": id, "n": id % 2})).collect();
    let job = json!({"template": "t {{ item.n }}", "items": items, "dedupe": true});
    let list = rig.batcher().call("submit_prompts", job);
    assert_answered(tasks(&list), &(0..20).map(|id| format!("t {}", id % 2)).collect::<Vec<_>>());
    assert_eq!(rig.provider.texts(), ["t 0", "t 1"]);
}

#[test]
fn a_follower_takes_over_from_a_cancelled_task_and_shares_a_failure() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| match request.prompt.as_str() {
        "bad" => Reply::model().ending(Ending::Blocked),
        _ => Reply::sound(request).behind(&held),
    });
    let host = rig.batcher();
    let job = json!({"prompts": ["a", "bad", "a", "a", "a", "bad"], "dedupe": true, "mode": "separate", "wait_ms": 0});
    let list = host.call("submit_prompts", job);
    let ids = column(tasks(&list), "id");
    assert_mentions(tasks(&list)[2]["waiting_reason"].as_str().unwrap(), &["equal prompt"]);
    host.call("cancel_tasks", json!({"ids": [ids[0], ids[3]]}));
    gate.open();

    let list = host.call("get_results", json!({"job_id": list["job_id"], "wait_ms": 20_000}));
    let statuses = ["cancelled", "failed", "done", "cancelled", "done", "failed"];
    assert_eq!(column(tasks(&list), "status"), statuses);
    assert_eq!(tasks(&list)[4]["answer"], answer_to("a"));
    assert_failed(&tasks(&list)[5], "refused");
}

#[test]
fn run_says_what_dedupe_would_save_and_what_it_has() {
    for (flags, asked, words) in [
        (&[][..], 40, ["30 rows had the same prompt", "--dedupe would save about"]),
        (&["--dedupe"], 10, ["--dedupe answered 30 rows", "40 of 40 done."]),
    ] {
        let rig = priced(Rig::sound());
        rig.write("in.txt", repeating(40, 10).join("\n"));
        let run =
            || rig.run(Program::Batcher, &[&["run", "in.txt"], flags].concat()).expect_code(0);
        let output = run();
        assert_answered(&output.json_lines(), &repeating(40, 10));
        assert_mentions(&output.stderr, &words);
        assert_mentions(&run().stderr, &["40 from an earlier run"]);
        assert_eq!(rig.provider.texts().len(), asked);
    }
}
