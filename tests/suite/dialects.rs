//! Where servers that speak OpenAI's format depart from it.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn ask(host: &Host, prompt: &str) -> Value {
    host.call("submit_prompt", json!({"prompt": prompt}))
}

#[test]
fn a_rejected_optional_field_is_dropped_and_remembered_by_every_process() {
    let mistral = json!({"object": "error", "type": "invalid_request_error", "message": {"detail": [
        {"type": "extra_forbidden", "loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted"}]}});
    let openai = json!({"error": {"param": "max_tokens", "code": "unsupported_parameter", "message":
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."}});
    for (field, status, body) in [("stream_options", 422, mistral), ("max_tokens", 400, openai)] {
        let rig = Rig::new(move |request| match request.body.get(field) {
            Some(_) => Reply::json(status, body.clone()),
            None => Reply::sound(request),
        });
        let rig = rig.batching(json!({"maxAttempts": 1}));
        for prompt in ["a", "b"] {
            assert_answered(&[ask(&rig.batcher(), prompt)], &[prompt]);
        }
        assert_eq!(rig.provider.count(), 3);
        assert!(rig.provider.request(2).max_tokens().is_some());
        rig.run(Program::Batcher, &["check"]).expect_code(0);
    }
}

#[test]
fn a_quoted_task_cannot_turn_a_field_off() {
    let rig =
        Rig::first(|request| Reply::error(400, "bad", &format!("Bad input: {}", request.prompt)));
    let host = rig.batcher();
    assert_failed(&ask(&host, "stream_options is not supported"), "provider_error");
    assert_answered(&[ask(&host, "b")], &["b"]);
    assert!(rig.provider.request(1).body.get("stream_options").is_some());
}

#[test]
fn mistrals_content_may_be_parts_of_thinking_and_text() {
    let thinking = json!([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]);
    let contents = [thinking, json!([{"type": "text", "text": "Par"}]), json!("is")];
    let rig = Rig::new(move |_| {
        let event = |content| json!({"choices": [{"index": 0, "delta": {"content": content}}]});
        contents.iter().map(event).fold(Reply::model(), Reply::then_event)
    });
    assert_eq!(ask(&rig.batcher(), "a")["answer"], "Paris");
}

#[test]
fn mistrals_limits_are_read() {
    let rig = Rig::new(|request| {
        let limits = [
            ("limit-req", 60),
            ("remaining-req", 59),
            ("limit-tokens", 50_000),
            ("remaining-tokens", 49_000),
        ];
        limits.into_iter().fold(Reply::sound(request), |it, (name, value)| {
            it.header(&format!("x-ratelimit-{name}-minute"), value)
        })
    });
    let host = rig.batcher();
    ask(&host, "a");
    let credits = &host.call("get_status", json!({}))["providers"][0]["credits"];
    assert_eq!([&credits["requests"]["limit"], &credits["tokens"]["limit"]], [60, 50_000]);
}

#[test]
fn groqs_requests_of_a_day_come_back_steadily() {
    let rig = Rig::new(|request| Reply::sound(request).request_limit(86_400, 0, "23h59m59.5s"));
    let host = rig.batcher();
    assert_answered(&[ask(&host, "a"), ask(&host, "b")], &["a", "b"]);
    assert!(rig.provider.request(1).at - rig.provider.request(0).at >= ms(900));
}

#[test]
fn a_delay_that_is_not_positive_is_ignored() {
    let cases = [("0", "1", 990), ("0", "0", 400), ("", "Wed, 21 Oct 2015 07:28:00 GMT", 400)];
    for (in_ms, in_seconds, least) in cases {
        let rig = Rig::first(move |_| {
            Reply::error(429, "429", "Slow down.")
                .header("retry-after-ms", in_ms)
                .header("retry-after", in_seconds)
        });
        assert_answered(&[ask(&rig.batcher(), "a")], &["a"]);
        assert!(
            rig.provider.request(1).at - rig.provider.request(0).at >= ms(least),
            "{in_seconds}"
        );
    }
}

#[test]
fn openrouters_moderation_refuses_one_task_and_shows_it_to_no_other() {
    let rig = Rig::new(|request| {
        let metadata = json!({"reasons": ["violence"], "flagged_input": "a forbidden thing", "provider_name": "OpenAI"});
        let error = json!({"code": 403, "message": "Your input was flagged", "metadata": metadata});
        if request.prompt.contains("forbidden") {
            Reply::json(403, json!({"error": error}))
        } else {
            Reply::sound(request)
        }
    });
    let prompts = [vec!["a forbidden thing".into()], prompts("question", 99)].concat();
    let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts}));
    assert_mentions(assert_failed(&tasks(&list)[0], "refused"), &["flagged"]);
    assert_answered(&tasks(&list)[1..], &prompts[1..]);
}

#[test]
fn openrouters_cause_is_taken_from_its_metadata() {
    let raw = json!({"error": {"message": "top_k must be positive"}}).to_string();
    let error =
        json!({"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}});
    let rig = Rig::new(move |_| Reply::json(400, json!({"error": error})));
    assert_mentions(
        assert_failed(&ask(&rig.batcher(), "a"), "provider_error"),
        &["top_k must be positive"],
    );
}

#[test]
fn a_batchs_error_keeps_the_providers_words_and_loses_the_tasks_text() {
    let rig = Rig::new(|request| {
        Reply::error(402, "payment", &format!("No funds left for: {}", request.prompt))
    });
    let host = rig.batcher();
    let list = host.call(
        "submit_prompts",
        json!({"prompts": ["the merger is on Friday", "a second question"]}),
    );
    assert_mentions(assert_failed(&tasks(&list)[1], "quota_exhausted"), &["No funds left"]);
    assert!(!format!("{list}{}", host.call("get_status", json!({}))).contains("merger"));
}

#[test]
fn a_proxy_that_is_not_there_is_named() {
    for scheme in ["http", "socks5h"] {
        let rig = Rig::sound();
        rig.provider.go_down();
        let proxy = rig.provider.url().replace("http", scheme).replace("/v1", "");
        let rig = rig
            .provider_config(json!({"baseUrl": "http://provider.invalid/v1"}))
            .env("ALL_PROXY", proxy);
        assert_mentions(
            &rig.run(Program::Batcher, &["check"]).expect_code(1).stdout,
            &["proxy in ALL_PROXY"],
        );
    }
}

#[test]
fn a_rejected_field_is_known_by_its_name_whatever_the_wording_or_the_instructions() {
    let wordings = [
        "Extra parameters ['stream_options'] are not accepted",
        "Unrecognized request argument supplied: stream_options",
        "failed schema validation: additional property 'stream_options' is not allowed",
    ];
    for wording in wordings {
        let rig = Rig::new(move |request| match request.body.get("stream_options") {
            Some(_) => Reply::error(400, "invalid_request_error", wording),
            None => Reply::sound(request),
        });
        let call = json!({"prompt": "a", "system": "Is it about an unrecognized request, or stream_options?"});
        assert_answered(&[rig.batcher().call("submit_prompt", call)], &["a"]);
    }
}

#[test]
fn a_quoted_task_does_not_decide_what_an_error_means() {
    const TICKET: &str = "why is your credit balance page down";
    let rig = Rig::new(|request| match request.prompt.contains(TICKET) {
        true => Reply::error(400, "invalid_request_error", &format!("Cannot process: {TICKET}")),
        false => Reply::sound(request),
    });
    let list = rig.batcher().call("submit_prompts", json!({"prompts": [TICKET, "b", "c"]}));
    assert_failed(&tasks(&list)[0], "provider_error");
    assert_answered(&tasks(&list)[1..], &["b", "c"]);
}

#[test]
fn a_task_that_is_quoted_in_escapes_reaches_neither_its_batch_nor_the_status() {
    let rig = Rig::new(|_| {
        Reply::error(402, "payment", r"No funds for \u043f\u0430\u0440\u043e\u043b\u044c 1234")
    });
    let host = rig.batcher();
    let list = host.call("submit_prompts", json!({"prompts": ["пароль 1234", "b"]}));
    let shown = format!("{list}{}", host.call("get_status", json!({})));
    assert!(
        shown.contains("No funds") && !shown.contains("u043f") && !shown.contains("пароль"),
        "{shown}"
    );
}
