//! Calls that name a provider: passed through, or translated.

use super::*;

const IMAGE: &str = "data:image/png;base64,iVBORw0KGgo=";

#[test]
fn every_dialect_gets_its_answer_and_usage_from_either_vendor_streamed_or_not() {
    for kind in KINDS {
        let rig = Rig::sound().provider_config(json!({"kind": kind}));
        let server = Served::start(&rig);
        let mut counted = 0;
        for ((api, more), model) in ways().zip(["default", "scripted"].into_iter().cycle()) {
            let said = api.ask(&server, model, "Name a colour.", more);
            assert_eq!((said.text, &*said.finish), (answer_to("Name a colour."), api.word(STOP)));
            counted += said.tokens.iter().sum::<u64>();
        }
        assert!(rig.provider.requests().iter().all(|it| it.body["model"] == "scripted"));
        assert_eq!((rig.provider.count(), rig.provider.tokens()), (6, counted));
        assert_eq!(rig.metrics(6)["total"]["total_tokens"], counted);
    }
}

#[test]
fn a_body_and_its_reply_pass_whole_to_a_provider_of_their_dialect() {
    let reply = r#"{"novel": [1.10, 123456789012345678901234567890], "output": [], "stop_reason": "end_turn",
        "choices": [{"finish_reason": "stop"}]"#;
    for (api, kind) in [(Chat, "openai"), (Responses, "openai"), (Messages, "anthropic")] {
        let reply = reply.to_owned() + api.word(["}", "}", r#", "type": "message"}"#]);
        let sent = reply.clone();
        let rig = Rig::new(move |_| Reply::empty(200, "application/json").then_bytes(&sent));
        let rig = rig.provider_config(json!({"kind": kind, "responsesApi": true}));
        let rig = rig.batching(json!({"system": "Not for these."}));
        let server = Served::start(&rig);
        let image = json!([{"type": "image_url", "image_url": {"url": IMAGE}}]);
        let history =
            json!([{"role": "user", "content": image}, {"role": "assistant", "content": "A"}]);
        let more =
            json!({"messages": history, "tools": [{"name": "t"}], "novel": {"a": [false]}, "n": 2});
        let mut body = api.body("default", "hello", more);
        let headers = [("anthropic-beta", "new-thing"), ("OpenAI-Organization", "theirs")];

        assert_eq!(
            Exchange::read(api.send(&server, &headers, &body)).with_status(200).text(),
            reply
        );
        let sent = rig.provider.request(0);
        body["model"] = "scripted".into();
        assert_eq!(sent.body, body);
        assert_eq!(format!("POST {}", sent.uri), api.route());
        assert_eq!(headers.map(|(name, _)| sent.header(name)), [Some("new-thing"), None]);
    }
}

#[test]
fn a_stream_passes_as_it_is_written_and_its_usage_is_counted_unasked() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |_| Reply::text(" <think>").then_wait(&held).then_text("kept "));
    let server = Served::start(&rig);
    let mut body = Chat.body("default", "hello", json!({}));
    body["stream"] = true.into();
    let mut reply = Chat.post(&server, &body);

    assert!(reply.any(|event| event["choices"][0]["delta"]["content"] == " <think>"));
    gate.open();
    let rest = reply.text();
    assert!(rest.contains("kept ") && !rest.contains("prompt_tokens"), "{rest}");
    assert!(rest.ends_with("\n\ndata: [DONE]\n\n") && rest.matches("[DONE]").count() == 1);
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], rig.provider.tokens());
}

#[test]
fn anthropics_events_keep_their_names() {
    for kind in KINDS {
        let rig = Rig::sound().provider_config(json!({"kind": kind}));
        let server = Served::start(&rig);
        let reply =
            Messages.post(&server, &Messages.body("default", "a", json!({"stream": true}))).text();
        let names = reply.lines().filter_map(|line| line.strip_prefix("event: "));
        assert_eq!(
            names.filter(|name| *name != "ping").collect::<Vec<_>>().join(" "),
            "message_start content_block_start content_block_delta content_block_stop message_delta message_stop"
        );
    }
}

#[test]
fn a_provider_that_ignores_stream_is_understood_with_its_tool_calls() {
    for (api, kind) in [(Chat, "openai"), (Messages, "anthropic")] {
        for stream in [false, true] {
            let rig = Rig::new(|_| {
                Reply::text("Looking.")
                    .then_tool("a", json!({"x": 1}))
                    .then_tool("b", json!({"y": 2}))
            });
            let rig = rig.provider_config(json!({"kind": kind, "extraBody": {"stream": !stream}}));
            let said = api.ask(&Served::start(&rig), "default", "hello", json!({"stream": stream}));
            assert_eq!(said.tools, [("a".into(), json!({"x": 1})), ("b".into(), json!({"y": 2}))]);
            assert_eq!(
                (&*said.text, &*said.finish),
                ("Looking.", api.word(["tool_calls", "", "tool_use"]))
            );
        }
    }
}

#[test]
fn a_conversation_in_text_is_translated_with_its_settings() {
    let parts = json!([{"type": "text", "text": "two"}]);
    let turns = json!([{"role": "user", "content": "one"}, {"role": "assistant", "content": parts},
        {"role": "user", "content": "three"}]);
    let plain = json!([turns[0], {"role": "assistant", "content": "two"}, turns[2]]);
    let with = |role| [json!({"role": role, "content": "Be brief."})].into_iter();

    let rig = Rig::sound().provider_config(json!({"kind": "anthropic"}));
    let messages: Value = with("developer").chain(items(&turns).cloned()).collect();
    let more = json!({"messages": messages, "stop": "END", "temperature": 0.5, "max_completion_tokens": 70, "user": "u"});
    Chat.ask(&Served::start(&rig), "default", "", more);
    assert_eq!(
        rig.provider.request(0).body,
        json!({"model": "scripted", "system": "Be brief.", "messages": plain, "stream": false,
            "stop_sequences": ["END"], "temperature": 0.5, "max_tokens": 70})
    );

    let rig = Rig::sound();
    let more = json!({"system": "Be brief.", "messages": turns, "stop_sequences": ["END"], "max_tokens": 70});
    Messages.ask(&Served::start(&rig), "default", "", more);
    let messages: Value = with("system").chain(items(&plain).cloned()).collect();
    assert_eq!(
        rig.provider.request(0).body,
        json!({"model": "scripted", "messages": messages, "stream": false, "stop": ["END"], "max_tokens": 70})
    );
}

#[test]
fn what_cannot_be_translated_is_named_and_not_sent() {
    let image = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    let result = json!([{"role": "tool", "tool_call_id": "1", "content": "4"}]);
    let cases = [
        (
            Chat,
            "anthropic",
            json!({"tools": [{"type": "function", "function": {"name": "t"}}]}),
            "`tools`",
        ),
        (Chat, "anthropic", image(json!({"type": "image_url"})), "image_url"),
        (Chat, "anthropic", json!({"messages": result}), "tool_call_id"),
        (Chat, "anthropic", json!({"n": 2}), "`n`"),
        (Chat, "anthropic", json!({"novel": false}), "`novel`"),
        (Chat, "llm-batch", json!({"temperature": 1}), "`temperature`"),
        (Responses, "anthropic", json!({"tools": [{"type": "web_search"}]}), "web_search"),
        (Responses, "openai", json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (Responses, "openai", json!({"input": [{"id": "msg_1"}]}), "item_reference"),
        (Messages, "openai", image(json!({"type": "image"})), "`image`"),
        (Messages, "openai", json!({"thinking": {"type": "adaptive"}}), "`thinking`"),
    ];
    for (api, kind, more, named) in cases {
        let rig = Rig::sound().provider_config(json!({"kind": kind}));
        let refusal = api.post(&Served::start(&rig), &api.body("default", "a", more)).refused(400);
        assert_mentions(&refusal, &[named]);
        assert_eq!(rig.provider.count(), 0);
    }
}

#[test]
fn a_response_with_functions_and_images_is_asked_as_a_chat_completion() {
    let rig = Rig::new(|_| Reply::model().then_tool("add", json!({"a": 2})));
    let server = Served::start(&rig);
    let call =
        |id| json!({"type": "function_call", "call_id": id, "name": "add", "arguments": "{}"});
    let input = json!([{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
        call("1"), call("2"), {"type": "function_call_output", "call_id": "1", "output": "4"}]);
    let tools = json!([{"type": "function", "name": "add", "parameters": {"type": "object"}}]);
    for stream in [false, true] {
        let more =
            json!({"input": input, "tools": tools, "instructions": "Add.", "stream": stream});
        assert_eq!(
            Responses.ask(&server, "default", "", more).tools,
            [("add".into(), json!({"a": 2}))]
        );
    }

    let sent = &rig.provider.request(0).body;
    let call =
        |id| json!({"id": id, "type": "function", "function": {"name": "add", "arguments": "{}"}});
    assert_eq!(
        sent["tools"][0]["function"],
        json!({"name": "add", "parameters": {"type": "object"}})
    );
    assert_eq!(
        sent["messages"],
        json!([{"role": "system", "content": "Add."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
            {"role": "assistant", "content": null, "tool_calls": [call("1"), call("2")]},
            {"role": "tool", "tool_call_id": "1", "content": "4"}])
    );
}

#[test]
fn a_response_that_is_no_chat_completion_is_tried_whole_and_else_refused_by_name() {
    let usage = json!({"input_tokens": 30, "output_tokens": 12});
    let events = [
        json!({"type": "response.created", "response": {"status": "in_progress"}}),
        json!({"type": "response.output_text.delta", "delta": "Found."}),
        json!({"type": "response.completed", "response": {"status": "completed", "usage": usage}}),
    ];
    let sent = events.clone();
    let rig = Rig::new(move |request| match request.number {
        0 => Reply::events(sent.clone()),
        _ => Reply::empty(404, "text/plain").then_bytes("404 page not found"),
    });
    let server = Served::start(&rig);
    let body =
        Responses.body("default", "a", json!({"tools": [{"type": "web_search"}], "stream": true}));

    assert_eq!(Responses.post(&server, &body).collect::<Vec<_>>(), events);
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], 42);
    assert_mentions(
        &Responses.post(&server, &body).refused(400),
        &["web_search", "/v1/chat/completions"],
    );
    assert!(
        server.session(None).call("get_status", json!({}))["providers"][0]["trouble"].is_null()
    );
}

#[test]
fn embeddings_are_relayed_untouched_and_counted() {
    let reply = json!({"object": "list", "data": [{"index": 0, "embedding": "AACAPw=="}],
        "usage": {"prompt_tokens": 3, "total_tokens": 3}});
    let sent = reply.clone();
    let rig = Rig::new(move |request| match request.uri.path() {
        "/v1/embeddings" => Reply::json(200, sent.clone()),
        _ => Reply::error(404, "model_not_found", "This is not a chat model."),
    });
    let rig = rig.provider_config(json!({"model": "embed-1", "temperature": 0}));
    let body =
        json!({"model": "embed-1", "input": [[101, 7592, 102]], "encoding_format": "base64"});

    let server = Served::start(&rig);
    assert_eq!(server.request("POST /v1/embeddings", &[], &body.to_string()).json(), reply);
    assert_eq!(rig.provider.request(0).body, body);
    assert_eq!(rig.metrics(1)["total"]["total_tokens"], 3);
    rig.run(Program::Batcher, &["check"]).expect_code(0);
}

#[test]
fn models_are_listed_and_an_unknown_one_is_told_the_names() {
    // A group that has a provider's name is never meant.
    let rig = Rig::sound().config(json!({"groups": {"triage": {}, "scripted": {}}}));
    let server = Served::start(&rig);

    let list = server.get("/v1/models", None).json();
    let names: Vec<_> = items(&list["data"]).map(|model| text(&model["id"])).collect();
    assert_eq!(names, ["default", "scripted", "triage"]);
    assert_eq!(server.get("/v1/models/triage", None).json(), list["data"][2]);
    for api in APIS {
        assert_mentions(&api.post(&server, &api.body("gpt", "a", json!({}))).refused(404), &names);
    }
    assert_eq!(Chat.ask(&server, "scripted", "a", json!({})).text, answer_to("a"));
}
