//! Providers that refuse, throttle, break or are not there.

use std::time::Duration;

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn ask(rig: &Rig) -> Value {
    rig.batcher().call("submit_prompt", json!({"prompt": "a"}))
}

fn ask_three(rig: &Rig) -> Vec<Value> {
    tasks(&rig.batcher().call("submit_prompts", json!({"prompts": ["a", "b", "c"]}))).to_vec()
}

fn throttle() -> Reply {
    Reply::error(429, "rate_limit_exceeded", "Slow down.")
}

/// How long the batcher waits after `refusal` before it asks again, with success.
#[track_caller]
fn pause_after(refusal: impl Fn() -> Reply + Send + Sync + 'static) -> Duration {
    let rig = Rig::first(move |_| refusal());
    assert_answered(&[ask(&rig)], &["a"]);
    rig.provider.request(1).at - rig.provider.request(0).at
}

fn gemini_quota(quota: &str, delay: &str) -> Reply {
    let details = json!([
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]);
    let message = "You exceeded your current quota, please check your plan and billing details.";
    let error = json!({"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details});
    Reply::json(429, json!([{"error": error}]))
}

#[test]
fn throttling_costs_no_attempt_and_keeps_the_batch_whole() {
    let rig = Rig::new(|request| match request.number {
        0..3 => throttle().header("retry-after-ms", 20),
        _ => Reply::sound(request),
    });
    let rig = rig.batching(json!({"maxAttempts": 2}));
    assert_answered(&ask_three(&rig), &["a", "b", "c"]);
    assert_eq!(rig.provider.batch_sizes(), [3; 4]);
}

#[test]
fn a_throttle_pauses_the_provider_for_every_process() {
    let rig = Rig::first(|_| throttle().header("retry-after", 2));
    let (first, second) = (rig.batcher(), rig.batcher());
    let task = first.call("submit_prompt", json!({"prompt": "a", "wait_ms": 0}));
    let refused = rig.provider.request(0);
    until("the refusal is recorded", || {
        let list = first.call("get_results", json!({"ids": [task["id"]], "wait_ms": 0}));
        tasks(&list)[0]["status"] != "running"
    });
    assert_answered(&[second.call("submit_prompt", json!({"prompt": "b"}))], &["b"]);
    assert!(rig.provider.request(1).at - refused.at >= ms(1990));
}

#[test]
fn retry_after_may_be_fractional_or_in_milliseconds() {
    assert!(pause_after(|| throttle().header("retry-after", "1.25")) >= ms(1240));
    assert!(pause_after(|| throttle().header("retry-after-ms", "1250.5")) >= ms(1240));
}

#[test]
fn reset_durations_are_read_with_their_units() {
    for reset in ["0m1.5s", "1500.5ms"] {
        let pause = pause_after(move || {
            throttle()
                .header("x-ratelimit-remaining-requests", 0)
                .header("x-ratelimit-reset-requests", reset)
        });
        assert!(pause >= ms(1490), "{reset}: {pause:?}");
    }
}

#[test]
fn a_minute_quota_is_retried_after_the_delay_in_its_body() {
    assert!(
        pause_after(|| gemini_quota("GenerateRequestsPerMinutePerProject", "1.25s")) >= ms(1240)
    );
}

#[test]
fn a_daily_quota_in_the_same_words_is_reported() {
    let rig = Rig::new(|_| gemini_quota("GenerateRequestsPerDayPerProject", "1s"));
    assert_failed(&ask(&rig), "quota_exhausted");
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn a_very_long_wait_is_reported_not_slept() {
    for wait in ["86400", "1e99"] {
        let rig = Rig::new(move |_| throttle().header("retry-after", wait));
        ask_three(&rig).iter().for_each(|task| _ = assert_failed(task, "rate_limited"));
        assert_eq!(rig.provider.count(), 1, "{wait}");
    }
}

#[test]
fn an_invalid_wait_means_ordinary_backoff() {
    for wait in ["-1", "NaN"] {
        assert!(pause_after(move || throttle().header("retry-after", wait)) >= ms(100), "{wait}");
    }
}

#[test]
fn a_reset_time_in_the_past_is_no_long_wait() {
    let rig = Rig::first(|_| {
        let past = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() - 2000;
        throttle()
            .header("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT")
            .header("x-ratelimit-remaining", 0)
            .header("x-ratelimit-reset", past)
    });
    assert_answered(&[ask(&rig)], &["a"]);
}

#[test]
fn exhausted_credit_fails_at_once_without_splitting() {
    for (status, code) in [(429, "insufficient_quota"), (402, "billing_error")] {
        let rig = Rig::new(move |_| Reply::json(status, json!({"error": {"type": code}})));
        for task in ask_three(&rig) {
            assert_mentions(assert_failed(&task, "quota_exhausted"), &["billing|credit"]);
        }
        assert_eq!(rig.provider.count(), 1);
    }
}

#[test]
fn a_rejected_key_fails_at_once_and_is_never_repeated() {
    const KEY: &str = "made-up-key-0123456789";
    for status in [401, 403] {
        let rig = Rig::new(move |_| Reply::error(status, "denied", &format!("Wrong: {KEY}")))
            .provider_config(json!({"apiKeyEnv": "KEY"}))
            .env("KEY", KEY);
        let host = rig.batcher();
        let list = host.call("submit_prompts", json!({"prompts": ["a", "b"]}));
        assert_mentions(assert_failed(&tasks(&list)[0], "provider_error"), &["key"]);
        assert_eq!((rig.provider.count(), &list["counts"]), (1, &json!({"failed": 2})));
        let status = host.call("get_status", json!({}));
        assert!(!format!("{list}{status}{}", host.stderr()).contains(KEY));
    }
}

#[test]
fn a_server_error_is_retried_after_a_backoff() {
    let gateway = || Reply::empty(502, "text/html").then_bytes("<html>Bad gateway</html>");
    assert!(pause_after(gateway) >= ms(100));
}

#[test]
fn a_lasting_server_error_fails_with_its_status() {
    let rig = Rig::new(|_| Reply::error(500, "server_error", "Oops."))
        .batching(json!({"maxAttempts": 2}));
    assert_mentions(assert_failed(&ask(&rig), "provider_error"), &["500"]);
    assert_eq!(rig.provider.count(), 2);
}

#[test]
fn an_unreachable_provider_is_named_with_a_remedy() {
    // Bound but not listening: connections are refused, and nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    let rig = Rig::sound()
        .provider_config(json!({"baseUrl": format!("http://{address}/v1")}))
        .batching(json!({"maxAttempts": 2}));
    assert_mentions(assert_failed(&ask(&rig), "provider_error"), &[&address, "baseUrl|running"]);
    assert_mentions(&rig.run(Program::Batcher, &["check"]).expect_code(1).text(), &[&address]);
}

/// Refuses every request that holds the sixth of ten tasks, and returns that task.
#[track_caller]
fn culprit_among_ten(refusal: fn(&Request) -> Reply) -> Value {
    let mut prompts = prompts("innocent", 10);
    prompts[5] = "culprit".into();
    let rig = Rig::new(move |request| match request.prompt.contains("culprit") {
        true => refusal(request),
        false => Reply::sound(request),
    });
    let mut all =
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts}))).to_vec();
    let (culprit, _) = (all.remove(5), prompts.remove(5));
    assert_answered(&all, &prompts);
    assert!(!culprit.to_string().contains("innocent"), "{culprit}");
    culprit
}

#[test]
fn a_batch_refused_for_its_size_is_split_until_one_task_fails() {
    let refusals: [fn(&Request) -> Reply; 4] = [
        |_| Reply::error(400, "context_length_exceeded", "Too many tokens."),
        |_| Reply::error(400, "invalid_request_error", "prompt is too long: 9 tokens > 8 maximum"),
        |_| {
            Reply::error(
                429,
                "rate_limit_exceeded",
                "Request too large for scripted on tokens per min",
            )
        },
        |_| Reply::json(400, json!({"error": {"code": 400, "type": "exceed_context_size_error"}})),
    ];
    for refusal in refusals {
        assert_failed(&culprit_among_ten(refusal), "too_large");
    }
}

#[test]
fn a_batch_refused_for_its_content_is_split_until_one_task_fails() {
    assert_failed(&culprit_among_ten(|_| Reply::model().ending(Ending::Blocked)), "refused");
    let quoting = |request: &Request| Reply::error(400, "content_filter", &request.prompt);
    assert_failed(&culprit_among_ten(quoting), "refused");
}

#[test]
fn an_error_that_quotes_a_batch_does_not_leak_one_task_to_another() {
    let rig = Rig::new(|request| Reply::error(402, "billing_error", &request.prompt));
    let prompts = ["the first secret", "the second secret"];
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts}));
    assert!(!assert_failed(&tasks(&list)[0], "quota_exhausted").contains(prompts[1]), "{list}");
    assert!(!assert_failed(&tasks(&list)[1], "quota_exhausted").contains(prompts[0]), "{list}");
}

#[test]
fn a_silently_truncated_prompt_is_distrusted() {
    let rig = Rig::new(|request| match request.input_tokens() {
        ..=4096 => Reply::sound(request),
        _ => Reply::each(request, |_| "a guess".into()).usage(Usage { input: 2050, output: 50 }),
    });
    let (host, prompts) = (rig.batcher(), prompts(&"word ".repeat(800), 9));
    assert_answered(tasks(&host.call("submit_prompts", json!({"prompts": prompts}))), &prompts);

    let task = host.call("submit_prompt", json!({"prompt": "word ".repeat(7200)}));
    assert_mentions(assert_failed(&task, "too_large"), &["context"]);
}

#[test]
fn an_empty_stream_is_retried_smaller_and_then_hints_at_the_context() {
    let rig = Rig::new(|_| Reply::raw(["data: [DONE]\n\n"])).batching(json!({"maxAttempts": 2}));
    for task in ask_three(&rig) {
        assert_eq!(task["status"], "failed");
        assert_mentions(&task["error"].to_string(), &["context"]);
    }
    assert_eq!(rig.provider.batch_sizes(), [3, 1, 1, 1]);
}
