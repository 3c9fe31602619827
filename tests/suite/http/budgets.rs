//! `dailyTokens`, by every way in.

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, GLOBEX, ending, team};

const BUDGET: u64 = 2_000;

fn with_budget(rig: Rig) -> Rig {
    team(rig).config(json!({"companies": {"acme": {"dailyTokens": BUDGET}}}))
}

/// About a hundred tokens each.
fn long_prompts(count: usize) -> Vec<String> {
    prompts(&"tell me more ".repeat(30), count)
}

#[test]
fn concurrent_tasks_use_the_budget_but_never_pass_it() {
    for mode in ["consolidate", "separate"] {
        let rig = with_budget(Rig::new(|request| Reply::sound(request).after(ms(20))));
        let arguments = json!({"prompts": long_prompts(40), "company": "acme", "mode": mode});
        let list = rig.batcher().call("submit_prompts", arguments);

        let spent = rig.provider.tokens();
        assert!((BUDGET * 3 / 4..=BUDGET).contains(&spent), "{mode} spent {spent}");
        let done = list["counts"]["done"].as_u64().unwrap() as usize;
        assert_answered(&tasks(&list)[..done], &long_prompts(done));
        for task in &tasks(&list)[done..] {
            assert_mentions(assert_failed(task, "budget_exceeded"), &["dailyTokens", "00:00 UTC"]);
        }
    }
}

#[test]
fn one_budget_spans_processes_and_routes_and_spares_other_companies() {
    let usage = Usage { input: 10, output: BUDGET - 10 };
    let rig = with_budget(Rig::first(move |request| Reply::sound(request).usage(usage)));
    let first =
        rig.batcher().call("submit_prompt", json!({"prompt": "all of it", "company": "acme"}));
    assert_answered(&[first], &["all of it"]);

    let server = Served::start(&rig);
    let acme = server.session(ACME);
    assert_failed(&acme.call("submit_prompt", json!({"prompt": "more"})), "budget_exceeded");
    let events: Vec<Value> = server.batch(ACME, &["more"]).collect();
    assert_eq!(ending(&events, "more")["error"]["code"], "budget_exceeded");
    assert_eq!(
        acme.call("get_status", json!({}))["budgets"],
        json!([{"company": "acme", "daily_tokens": BUDGET, "used_today": BUDGET}])
    );
    assert_eq!(rig.provider.count(), 1);
    let other = server.session(GLOBEX).call("submit_prompt", json!({"prompt": "more"}));
    assert_answered(&[other], &["more"]);
}

#[test]
fn a_task_too_large_for_the_budget_fails_alone_and_replies_are_capped_to_it() {
    let rig = with_budget(Rig::sound());
    let prompts = ["small".into(), "large ".repeat(5_000), "also small".into()];
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts, "company": "acme"}));
    assert_eq!(column(tasks(&list), "status"), ["done", "failed", "done"]);
    assert_failed(&tasks(&list)[1], "budget_exceeded");
    let request = rig.provider.request(0);
    assert!(request.input_tokens() + request.max_tokens().unwrap() <= BUDGET);
}

#[test]
fn a_budget_in_dollars_is_not_overdrawn_and_needs_a_price() {
    let rig = Rig::new(|request| Reply::text("word ".repeat(200)).reasoning(request, 0));
    let rig = rig.config(json!({"companies": {"acme": {"dailyUsd": 0.05}}}));
    let job = json!({"prompts": prompts("q", 40), "company": "acme", "mode": "separate", "max_tokens": 300});
    assert_mentions(
        &rig.batcher().refusal("submit_prompts", job.clone()),
        &["dailyUsd", "`price`"],
    );

    let rig = rig.provider_config(json!({"price": {"input": 3, "output": 15}}));
    let batcher = rig.batcher();
    let list = batcher.call("submit_prompts", job);
    let last = tasks(&list).last().unwrap();
    assert_failed(last, "budget_exceeded");
    assert_mentions(last["error"]["message"].as_str().unwrap(), &["dailyUsd"]);
    let bill =
        |request: &std::sync::Arc<Request>| (3 * request.input_tokens() + 15 * 250) as f64 / 1e6;
    let billed: f64 = rig.provider.requests().iter().map(bill).sum();
    let budget = &batcher.call("get_status", json!({}))["budgets"][0];
    assert!((0.04..=0.05).contains(&billed), "{billed}");
    assert!((budget["used_today_usd"].as_f64().unwrap() - billed).abs() < 1e-7, "{budget}");
}
