//! Jobs that cannot succeed, because of the account or the settings.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const KEY: &str = "sk-test-0123456789abcdefghij";

/// Submits 2,000 tasks, which must all fail in few requests. Returns the messages of the first and of a late one.
#[track_caller]
fn assert_stops(rig: Rig, code: &str, most_requests: usize, form: Value) -> [String; 2] {
    // Until the first reply a request leaves every 50 ms, so a slow machine fills every slot.
    let slots = (most_requests / 2).min(32);
    let rig =
        rig.provider_config(json!({"apiKeyEnv": "KEY", "maxConcurrent": slots})).env("KEY", KEY);
    let (host, mut arguments) = (rig.batcher(), json!({"prompts": prompts("question", 2_000)}));
    merge(&mut arguments, form);
    let list = host.call("submit_prompts", arguments);
    assert_eq!(list["counts"], json!({"failed": 2_000}));
    assert!(rig.provider.count() <= most_requests, "{:?}", rig.provider.batch_sizes());
    assert!(!format!("{list}{}", host.call("get_status", json!({}))).contains(KEY));
    let message = |number| assert_failed(&host.task_of(&list, number), code).to_owned();
    // Any one of them may have been drawn for a test, and failed before the job was stopped.
    [message(1), (1_994..=1_998).map(message).max_by_key(String::len).unwrap()]
}

#[track_caller]
fn assert_refusal(status: u16, body: Value, code: &str, words: &[&str]) {
    let rig = Rig::new(move |_| Reply::json(status, body.clone()));
    for message in assert_stops(rig, code, 5, json!({})) {
        assert_mentions(&message, words);
    }
}

#[test]
fn a_wrong_key_or_model_ends_the_job_at_once() {
    let error = json!({"code": "invalid_api_key", "message": format!("Incorrect API key provided: {KEY}.")});
    assert_refusal(
        401,
        json!({"error": error}),
        "provider_error",
        &["refused the API key", "Incorrect", "KEY"],
    );
    let error = json!({"code": "model_not_found", "message": "The model does not exist."});
    assert_refusal(
        404,
        json!({"error": error}),
        "provider_error",
        &["has no model", "does not exist"],
    );
}

#[test]
fn anthropics_usage_limit_is_an_exhausted_quota() {
    let message = "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC.";
    let body =
        json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}});
    assert_refusal(400, body, "quota_exhausted", &["regain access"]);
}

#[test]
fn geminis_400_for_a_key_is_a_refused_key() {
    let details =
        json!([{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]);
    let error = json!({"code": 400, "message": "Please pass a valid API key", "status": "INVALID_ARGUMENT", "details": details});
    assert_refusal(
        400,
        json!([{"error": error}]),
        "provider_error",
        &["refused the API key", "Please pass"],
    );
}

#[test]
fn a_403_gives_the_providers_words() {
    let error =
        "Your team has either used all available credits or reached its monthly spending limit.";
    let body = json!({"code": "The caller does not have permission to execute the specified operation", "error": error});
    assert_refusal(403, body, "quota_exhausted", &["all available credits"]);
    let error = json!({"code": "unsupported_country_region_territory", "message": "Country, region, or territory not supported", "type": "request_forbidden"});
    assert_refusal(
        403,
        json!({"error": error}),
        "provider_error",
        &["denied access", "territory not supported"],
    );
}

#[test]
fn a_rejected_setting_ends_the_job_whether_or_not_a_probe_has_it_too() {
    for spares_probes in [false, true] {
        for mode in ["consolidate", "separate"] {
            let rig = Rig::new(move |request| match spares_probes && request.is_probe() {
                true => Reply::sound(request),
                false => {
                    Reply::error(400, "unsupported_value", "'temperature' does not support 0.2")
                }
            });
            let rig = rig
                .provider_config(json!({"structuredOutput": true}))
                .batching(json!({"maxTasks": 50}));
            let form = json!({"mode": mode, "choices": ["yes", "no"]});
            let [_, last] = assert_stops(rig, "provider_error", 40, form);
            assert_mentions(&last, &["stopped", "'temperature' does not support 0.2"]);
        }
    }
}

#[test]
fn a_job_whose_first_thirty_tasks_end_invalid_stops_and_shows_one_answer() {
    let rig = Rig::new(|request| Reply::each(request, |_| "It depends.".into()));
    let [first, last] = assert_stops(rig, "invalid_answer", 250, json!({"choices": ["yes", "no"]}));
    assert_mentions(&first, &["It depends."]);
    assert_mentions(&last, &["stopped", "first 30", "It depends."]);
}

#[test]
fn bad_tasks_do_not_stop_a_job_that_has_good_ones() {
    let rig = Rig::new(|request| match request.prompt.contains("rejected") {
        true => Reply::error(400, "invalid_request_error", "There was a problem."),
        false => {
            Reply::each(request, |text| if text.contains("good") { "yes" } else { "eh" }.into())
        }
    });
    let prompts = [
        prompts("rejected", 3),
        prompts("good", 5),
        prompts("invalid", 40),
        prompts("rejected again", 25),
        prompts("good again", 50),
    ];
    let list = rig
        .batcher()
        .call("submit_prompts", json!({"prompts": prompts.concat(), "choices": ["yes", "no"]}));
    assert_eq!(list["counts"], json!({"done": 55, "failed": 68, "yes": 55}));
}

#[test]
fn a_mended_account_works_at_once() {
    let rig = Rig::new(|request| match request.prompt.contains("before") {
        true => Reply::error(429, "insufficient_quota", "You exceeded your current quota."),
        false => Reply::sound(request),
    });
    let host = rig.batcher();
    assert_eq!(
        host.call("submit_prompts", json!({"prompts": prompts("before", 200)}))["counts"]["failed"],
        200
    );
    let after = prompts("after", 30);
    assert_answered(tasks(&host.call("submit_prompts", json!({"prompts": after}))), &after);
}

#[test]
fn a_setting_that_makes_every_request_too_large_or_refused_ends_the_job() {
    for (code, kind) in [("too_large", "context_length_exceeded"), ("refused", "content_filter")] {
        let rig = Rig::new(move |_| Reply::error(400, kind, "Not like this."));
        let [_, other] = assert_stops(rig, code, 40, json!({}));
        assert_mentions(&other, &["Not like this."]);
    }
}

#[test]
fn bad_rows_at_the_head_do_not_stop_a_job() {
    for kind in ["invalid_request_error", "content_filter"] {
        let rig = Rig::new(move |it| {
            if it.prompt.contains("bad") {
                Reply::error(400, kind, "No.")
            } else {
                Reply::sound(it)
            }
        });
        let prompts = [prompts("bad", 60), prompts("good", 20)].concat();
        let rig = rig.provider_config(json!({"maxConcurrent": 2}));
        assert_eq!(
            rig.batcher().call("submit_prompts", json!({"prompts": prompts}))["counts"],
            json!({"done": 20, "failed": 60})
        );
    }
}

#[test]
fn rejections_that_begin_midway_end_the_job_and_keep_its_answers() {
    let rig = Rig::new(|request| match request.number < 3 || request.is_probe() {
        true => Reply::sound(request),
        false => Reply::error(400, "invalid_request_error", "No more."),
    });
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts("question", 2_000)}));
    assert_eq!(list["counts"], json!({"done": 30, "failed": 1_970}));
    assert!(rig.provider.count() <= 3 + 40, "{:?}", rig.provider.batch_sizes());
}
