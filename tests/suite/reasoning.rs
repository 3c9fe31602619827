//! Models that reason inside the output cap, and the settings that steer them.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn thinking(tokens: u64) -> Rig {
    Rig::new(move |request| Reply::each(request, |_| "yes".into()).reasoning(request, tokens))
}

fn classify(rig: &Rig, count: usize, more: Value) -> Value {
    let mut arguments = json!({"prompts": prompts("question", count), "choices": ["yes", "no"]});
    merge(&mut arguments, more);
    rig.batcher().call("submit_prompts", arguments)
}

#[test]
fn reasoning_gets_room_of_its_own_in_few_requests_and_is_billed() {
    // Anthropic does not itemise it.
    for kind in ["openai", "anthropic"] {
        for (tokens, more) in [(5_000, json!({})), (900, json!({"max_tokens": 12}))] {
            let rig = thinking(tokens).provider_config(json!({"kind": kind}));
            let list = classify(&rig, 200, more);
            assert_eq!(list["counts"], json!({"done": 200, "yes": 200}));
            assert!(
                rig.provider.count() <= 65,
                "{kind}, {tokens}: {:?}",
                rig.provider.batch_sizes()
            );
            assert_eq!(list["savings"]["total_tokens"], rig.provider.tokens());
        }
    }
}

#[test]
fn reasoning_that_cannot_fit_is_named_as_the_cause() {
    let rig = thinking(5_000).provider_config(json!({"maxOutputTokens": 2_000}));
    let list = classify(&rig, 1, json!({}));
    assert_mentions(
        assert_failed(&tasks(&list)[0], "invalid_answer"),
        &["reasoning", "maxOutputTokens", "reasoningEffort"],
    );
    assert!(rig.provider.requests().iter().all(|it| it.max_tokens() <= Some(2_000)));
}

#[test]
fn max_tokens_still_bounds_the_answer() {
    let rig = Rig::new(|request| Reply::text("word ".repeat(200)).reasoning(request, 300));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a", "max_tokens": 12}));
    assert_mentions(assert_failed(&task, "invalid_answer"), &["12 tokens", "max_tokens"]);
}

#[test]
fn a_model_that_does_not_reason_gets_the_cap_that_was_asked_for() {
    let rig = Rig::sound();
    for prompt in ["a", "b"] {
        rig.batcher().call("submit_prompt", json!({"prompt": prompt, "max_tokens": 12}));
    }
    assert_eq!(rig.provider.request(1).max_tokens(), Some(12));
}

#[test]
fn effort_extra_body_and_headers_are_sent_and_a_header_from_a_variable_is_a_secret() {
    const SECRET: &str = "gateway-0123456789abcdef";
    let rig = Rig::new(|_| Reply::error(400, "bad", &format!("No such tenant as {SECRET}.")));
    let headers = json!({"x-title": "tests", "x-gateway": "Bearer ${GATEWAY}"});
    let settings = json!({"reasoningEffort": "low", "extraBody": {"top_k": 5}, "headers": headers});
    let rig = rig.provider_config(settings).env("GATEWAY", SECRET);
    let host = rig.batcher();
    let task = host.call("submit_prompt", json!({"prompt": "a"}));

    let sent = rig.provider.request(0);
    assert_eq!((&sent.body["reasoning_effort"], &sent.body["top_k"]), (&json!("low"), &json!(5)));
    assert_eq!(sent.header("x-title"), Some("tests"));
    assert_eq!(sent.header("x-gateway").unwrap(), format!("Bearer {SECRET}"));
    assert_mentions(assert_failed(&task, "provider_error"), &["No such tenant"]);
    assert!(!format!("{task}{}{}", host.stderr(), rig.stored("batcher.db")).contains(SECRET));
}

#[test]
fn answers_are_not_reused_under_another_effort() {
    let mut rig = Rig::sound();
    rig.write("in.txt", "a");
    for (effort, requests) in [("low", 1), ("low", 1), ("high", 2)] {
        rig = rig.provider_config(json!({"reasoningEffort": effort}));
        rig.run(Program::Batcher, &["run", "in.txt"]).expect_code(0);
        assert_eq!(rig.provider.count(), requests);
    }
}

#[test]
fn auto_batches_once_lone_requests_have_shown_what_reasoning_costs() {
    for workload in [Workload::FreeText(0), Workload::Choices(0)] {
        let rig = Rig::new(move |request| {
            Reply::each(request, |it| workload.answer(it)).reasoning(request, 900)
        });
        let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
        let list = rig.batcher().call("submit_prompts", workload.arguments(1_000));
        assert!(
            list["counts"]["done"] == 1_000 && rig.provider.count() < 200,
            "{workload:?}: {}",
            rig.provider.count()
        );
    }
}

#[test]
fn auto_stops_batching_if_a_batch_reasons_as_much_as_its_tasks_would_alone() {
    let rig = Rig::new(|request| {
        Reply::sound(request).reasoning(request, 100 * request.tasks.len() as u64)
    });
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
    rig.batcher().call("submit_prompts", Workload::FreeText(0).arguments(300));
    let batched: usize = rig.provider.batch_sizes().iter().filter(|size| **size > 1).sum();
    assert!((1..=100).contains(&batched), "{batched}");
}
