//! What a caller is told when its body, or the provider, is at fault.

use super::*;

const KEY: &str = "sk-live-0123456789abcdef";

#[test]
fn malformed_and_oversized_bodies_are_refused_in_both_vendors_shapes() {
    let limits = json!({"maxMessageBytes": 4000, "maxPromptBytes": 1000});
    let rig = grouped(Rig::sound(), 1).config(json!({"limits": limits}));
    let server = Served::start(&rig);
    for api in APIS {
        let with = |more| api.body("default", "a", more).to_string();
        let cases = [
            (String::new(), 400, "not a JSON object"),
            ("[1]".into(), 400, "not a JSON object"),
            ("[".repeat(3000), 400, "not a JSON object"),
            (with(json!({"model": 7})), 400, "`model`"),
            (with(json!({"stream": "yes"})), 400, "`stream`"),
            (
                with(json!({"messages": [], "input": []})),
                400,
                api.word(["`messages`", "`input`", "`messages`"]),
            ),
            (with(json!({"max_tokens": -1, "max_output_tokens": 0})), 400, "tokens` must be"),
            (api.body("default", &"a ".repeat(900), json!({})).to_string(), 400, "maxPromptBytes"),
            (api.body("g", &"a ".repeat(900), json!({})).to_string(), 400, "maxPromptBytes"),
            (with(json!({"more": "a".repeat(5000)})), 413, "maxMessageBytes"),
        ];
        for (body, status, named) in cases {
            let reply = server.request(api.route(), &[], &body).with_status(status).json();
            assert_mentions(text(&reply["error"]["message"]), &[named]);
            assert!(reply["type"] == "error" && reply["error"]["type"].is_string(), "{reply}");
            assert!(reply["error"].get("param").is_some() && reply["error"]["code"].is_string());
        }
        let priority = [("X-Batcher-Priority", "11")];
        assert_mentions(
            &server.request(api.route(), &priority, &with(json!({}))).refused(400),
            &["0 to 10"],
        );
    }
    assert_mentions(&server.get("/v1/messages", None).refused(405), &["POST"]);
    assert_mentions(&server.request("POST /v1/v1/messages", &[], "{}").refused(404), &["base URL"]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn a_providers_rejection_is_passed_on_less_its_key_and_pauses_nobody() {
    let error = json!({"type": "invalid_request_error", "code": "unsupported_value", "param": "temperature"});
    let mut sent = error.clone();
    sent["message"] = format!("Not with {KEY}.").into();
    let rig = Rig::new(move |_| Reply::json(422, json!({"error": sent})));
    let rig = grouped(rig, 1).provider_config(json!({"apiKeyEnv": "KEY"})).env("KEY", KEY);
    let server = Served::start(&rig);
    let mut expected = error;
    expected["message"] = "Not with [key].".into();
    for model in ["default", "default", "g"] {
        for (api, more) in ways() {
            assert_eq!(
                api.post(&server, &api.body(model, "a", more)).with_status(422).json()["error"],
                expected
            );
        }
    }
    assert_eq!(rig.provider.count(), 18);
}

#[test]
fn a_failure_that_is_not_the_callers_has_a_status_that_says_so_and_is_not_retried() {
    let cases = [
        (401, "invalid_api_key", 502, "API key"),
        (429, "insufficient_quota", 429, "billing"),
        (500, "server_error", 502, "HTTP 500"),
    ];
    for (status, code, told, cause) in cases {
        let rig = Rig::new(move |_| Reply::error(status, code, "No."))
            .batching(json!({"maxAttempts": 2}));
        let server = Served::start(&rig);
        let reply = Messages.post(&server, &Messages.body("default", "a", json!({"stream": true})));
        assert_eq!(reply.headers["x-should-retry"], "false");
        assert_mentions(&reply.refused(told), &[cause]);
    }
}

#[test]
fn a_429_is_waited_out_unless_the_wait_is_too_long() {
    let throttled = |seconds: u32| {
        Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after", seconds)
    };
    let rig = Rig::new(move |request| match request.number {
        0 => throttled(0),
        1 => Reply::sound(request),
        _ => throttled(3_600),
    });
    let server = Served::start(&rig);
    assert_eq!(Chat.ask(&server, "default", "a", json!({})).text, answer_to("a"));
    let reply = Chat.post(&server, &Chat.body("default", "b", json!({}))).with_status(429);
    assert_eq!(reply.headers["retry-after"], "3600");
}

#[test]
fn a_reply_that_breaks_is_asked_again_unless_its_caller_has_read_some() {
    for (api, kind) in APIS.into_iter().flat_map(|api| KINDS.map(|kind| (api, kind))) {
        let rig = Rig::new(|request| match request.number {
            0 => Reply::model().ending(Ending::Eof),
            1 | 3 => Reply::sound(request),
            _ => Reply::text("Half").ending(Ending::Eof),
        });
        let rig = rig.provider_config(json!({"kind": kind}));
        let server = Served::start(&rig);
        assert_eq!(api.ask(&server, "default", "a", json!({"stream": true})).text, answer_to("a"));
        assert_eq!(api.ask(&server, "default", "b", json!({})).text, answer_to("b"));

        let events: Vec<_> =
            api.post(&server, &api.body("default", "c", json!({"stream": true}))).collect();
        let (last, before) = events.split_last().unwrap();
        assert_eq!(
            (&*api.read_stream(before).text, &last["error"]["code"]),
            ("Half", &json!("interrupted"))
        );
        assert_eq!(rig.provider.count(), 5);
    }
}

#[test]
fn a_model_that_declines_gives_a_finish_reason_and_no_error() {
    let rig = grouped(Rig::new(|_| Reply::model().ending(Ending::Blocked)), 1);
    let server = Served::start(&rig);
    for ((api, more), model) in ways().flat_map(|way| [(way.clone(), "default"), (way, "g")]) {
        let finish = api.word(["content_filter", "content_filter", "refusal"]);
        assert_eq!(api.ask(&server, model, "a", more).finish, finish);
    }
}

#[test]
fn a_provider_that_rejects_what_the_batcher_adds_is_asked_without_but_no_caller_can_feign_that() {
    let rig = Rig::new(|request| {
        match request.body.get("stream_options_x").or(request.body.get("stream_options")) {
            Some(_) => {
                Reply::error(400, "invalid_request_error", "Unrecognized argument: stream_options")
            }
            None => Reply::sound(request),
        }
    });
    let server = Served::start(&rig);
    let mut body = Chat.body("default", "a", json!({"stream_options_x": 1}));
    body["stream"] = true.into();
    Chat.post(&server, &body).refused(400);
    assert_eq!(rig.provider.count(), 1);

    assert_eq!(Messages.ask(&server, "default", "a", json!({"stream": true})).text, answer_to("a"));
    assert_eq!(rig.provider.count(), 3);
}

#[test]
fn a_404_or_403_is_the_callers_unless_it_is_about_the_model() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "file" => Reply::error(404, "not_found_error", "No such file."),
        "feature" => Reply::error(403, "permission_error", "Not on this plan."),
        _ => Reply::error(404, "not_found_error", "model: scripted"),
    });
    let server = Served::start(&rig);
    let refused = |prompt, status| {
        Chat.post(&server, &Chat.body("default", prompt, json!({}))).refused(status)
    };
    assert_eq!(
        [refused("file", 404), refused("feature", 403)],
        ["No such file.", "Not on this plan."]
    );
    assert!(
        server.session(None).call("get_status", json!({}))["providers"][0]["trouble"].is_null()
    );
    assert_mentions(&refused("other", 502), &["has no model"]);
}

#[test]
fn a_refusals_words_reach_the_caller_and_a_body_that_is_no_reply_is_asked_again() {
    let declined =
        json!({"choices": [{"message": {"refusal": "I cannot."}, "finish_reason": "stop"}]});
    let rig = Rig::new(move |request| match request.number {
        0 => Reply::json(200, json!({"hello": 1})),
        _ => Reply::json(200, declined.clone()),
    });
    let rig = grouped(rig, 1);
    let server = Served::start(&rig);
    for model in ["default", "g"] {
        let said = Messages.ask(&server, model, "a", json!({}));
        assert_eq!((&*said.text, &*said.finish), ("I cannot.", "refusal"));
    }
}
