//! Calls that name a group, and share a prompt.

use super::*;

/// Sends all the `calls` before it reads a reply.
fn at_once(server: &Served, calls: &[(Api, Value)]) -> Vec<Said> {
    let sent: Vec<_> = calls.iter().map(|(api, body)| (api, api.send(server, &[], body))).collect();
    sent.into_iter().map(|(api, socket)| api.read(Exchange::read(socket))).collect()
}

fn billed(said: &[Said]) -> u64 {
    said.iter().flat_map(|it| it.tokens).sum()
}

#[test]
fn a_hundred_calls_take_ten_requests_and_their_usage_is_the_bill() {
    for (kind, api) in [("openai", Messages), ("anthropic", Chat), ("openai", Responses)] {
        let rig = grouped(Rig::sound(), 10).provider_config(json!({"kind": kind}));
        let prompts: Vec<_> =
            (0..100).map(|n| format!("question {n} {}", "and more ".repeat(n))).collect();
        let call = |(n, prompt): (usize, &String)| {
            (api, api.body("g", prompt, json!({"stream": n % 2 == 0})))
        };
        let server = Served::start(&rig);
        let said = at_once(&server, &prompts.iter().enumerate().map(call).collect::<Vec<_>>());

        assert!(said.iter().zip(&prompts).all(|(said, prompt)| said.text == answer_to(prompt)));
        assert_eq!(rig.provider.batch_sizes(), [10; 10]);
        assert_eq!(billed(&said), rig.provider.tokens());
        assert!(said[99].tokens[0] > 3 * said[0].tokens[0], "a long prompt pays more");
        assert_eq!(rig.metrics(100)["total"]["requests_saved"], 90);
    }
}

#[test]
fn only_calls_that_differ_in_nothing_but_their_last_message_share_a_prompt() {
    let rig = grouped(Rig::sound(), 2);
    let turn = |role, content: &str| json!({"role": role, "content": content});
    let variants = [
        (vec![], json!({})),
        (vec![], json!({"temperature": 0.3})),
        (vec![], json!({"max_tokens": 200})),
        (vec![turn("system", "Be brief.")], json!({})),
        (vec![turn("user", "example"), turn("assistant", "shown")], json!({})),
        (vec![turn("user", "example"), turn("assistant", "otherwise")], json!({})),
    ];
    let mut calls = Vec::new();
    for copy in ["a", "b"] {
        for (n, (before, more)) in variants.iter().enumerate() {
            let mut body = Chat.body("g", "", more.clone());
            body["messages"] =
                [&before[..], &[turn("user", &format!("{n}{copy}"))]].concat().into();
            body["metadata"] = json!({"copy": copy});
            body["messages"][0]["parsed"] = copy.into();
            calls.push((Chat, body));
        }
    }
    at_once(&Served::start(&rig), &calls);

    let mut sent = rig.provider.requests();
    sent.sort_by_key(|request| request.texts());
    assert!(
        sent.iter().all(|it| it.tasks.len() == 2 && it.tasks[0].text[..1] == it.tasks[1].text[..1])
    );
    assert_eq!(
        (&sent[0].body["temperature"], &sent[1].body["temperature"]),
        (&Value::Null, &json!(0.3))
    );
    assert!(sent[3].system.starts_with("Be brief."));
    assert_eq!(sent[4].body["messages"].as_array().unwrap()[1..3], variants[4].0);
}

#[test]
fn a_schema_or_a_forced_tool_comes_back_in_the_form_that_was_asked_for() {
    let schema = json!({"type": "object", "properties": {"is": {"$ref": "#/$defs/word"}},
        "required": ["is"], "$defs": {"word": {"type": "string"}}});
    let format = json!({"type": "json_schema", "name": "out", "schema": schema});
    let forms = [
        (Chat, json!({"response_format": {"type": "json_schema", "json_schema": format}})),
        (Responses, json!({"text": {"format": format}})),
        (Messages, json!({"output_config": {"format": format}})),
        (
            Chat,
            json!({"tools": [{"type": "function", "function": {"name": "out", "parameters": schema}}],
            "tool_choice": {"type": "function", "function": {"name": "out"}}}),
        ),
        (
            Responses,
            json!({"tools": [{"type": "function", "name": "out", "parameters": schema}], "tool_choice": "required"}),
        ),
        (
            Messages,
            json!({"tools": [{"name": "out", "input_schema": schema}], "tool_choice": {"type": "any"}}),
        ),
    ];
    let rig =
        grouped(Rig::new(|request| Reply::each(request, |it| json!({"is": it}).to_string())), 2);
    let server = Served::start(&rig);
    for (api, form) in forms {
        let call = |(prompt, stream)| {
            let mut more = form.clone();
            more["stream"] = json!(stream);
            (api, api.body("g", prompt, more))
        };
        for (said, prompt) in
            at_once(&server, &[("a", false), ("b", true)].map(call)).iter().zip(["a", "b"])
        {
            match form.get("tools") {
                Some(_) => assert_eq!(said.tools, [("out".into(), json!({"is": prompt}))]),
                None => assert_eq!(said.text, json!({"is": prompt}).to_string()),
            }
        }
    }
    assert_eq!(rig.provider.batch_sizes(), [2; 6]);
    assert!(
        rig.provider
            .requests()
            .iter()
            .all(|it| it.body["tools"].is_null() && it.system.contains("$defs"))
    );
}

#[test]
fn a_call_that_cannot_be_merged_goes_at_once_and_whole_under_the_groups_instructions() {
    let rig = Rig::sound().config(json!({"groups": {"g": {"system": "Sort tickets."}}}));
    let server = Served::start(&rig);
    let unusable =
        json!({"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}});
    let mores = [
        json!({"tools": [{"type": "function", "function": {"name": "t"}}]}),
        json!({"stop": ["\n"]}),
        json!({"logprobs": true}),
        json!({"enable_thinking": false}),
        json!({"response_format": unusable}),
    ];
    for (number, more) in mores.into_iter().enumerate() {
        assert_eq!(Chat.ask(&server, "g", "a", more.clone()).text, answer_to("a"));
        let sent = rig.provider.request(number);
        assert_eq!(sent.system, "Sort tickets.");
        assert!(more.as_object().unwrap().iter().all(|(name, value)| sent.body[name] == *value));
    }
}

#[test]
fn a_call_waits_a_moment_and_neither_waits_for_nor_hurries_the_groups_other_tasks() {
    let rig = grouped(Rig::sound(), 10).batching(json!({"windowMs": null}));
    let server = Served::start(&rig);
    let session = server.session(None);
    session.call("submit_prompt", json!({"prompt": "an agent's", "group": "g"}));

    assert_eq!(Chat.ask(&server, "g", "a", json!({})).text, answer_to("a"));
    assert_eq!(rig.provider.texts(), ["a"]);
    assert_answered(tasks(&session.call("flush_group", json!({"group": "g"}))), &["an agent's"]);
}

#[test]
fn the_audit_corrects_a_batched_answer_and_its_caller_pays_for_that() {
    let rig = Rig::new(|request| {
        Reply::each(request, |_| json!({"sound": request.is_lone()}).to_string())
    });
    let rig = grouped(rig, 2).batching(json!({"auditEvery": 1}));
    let schema = json!({"type": "object", "properties": {"sound": {"type": "boolean"}}});
    let more =
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let calls = ["a", "b"].map(|prompt| (Chat, Chat.body("g", prompt, more.clone())));
    let said = at_once(&Served::start(&rig), &calls);

    assert!(said.iter().all(|said| said.text == r#"{"sound":true}"#), "{said:?}");
    assert_eq!((rig.provider.count(), rig.provider.tokens()), (5, billed(&said)));
}

#[test]
fn an_answer_that_passes_its_own_cap_ends_with_length() {
    let rig = Rig::new(|request| {
        let answer =
            |prompt: &str| if prompt == "long" { "word ".repeat(80) } else { "short".into() };
        Reply::each(request, answer).reasoning(request, 0)
    });
    let rig = grouped(rig, 2);
    let server = Served::start(&rig);
    for (api, mut more) in ways() {
        more[api.word(["max_tokens", "max_output_tokens", "max_tokens"])] = 20.into();
        let said =
            at_once(&server, &["long", "other"].map(|it| (api, api.body("g", it, more.clone()))));
        assert_eq!((&*said[1].text, &*said[1].finish), ("short", api.word(STOP)));
        assert_eq!((said[0].text.split(' ').count(), &*said[0].finish), (16, api.word(LENGTH)));
        let alone = api.ask(&server, "default", "long", more);
        assert_eq!((alone.text.len(), &*alone.finish), (80, api.word(LENGTH)));
    }
}

#[test]
fn a_batcher_behind_llm_batch_serves_calls_too() {
    let rig = grouped(Rig::sound(), 2).provider_config(json!({"kind": "llm-batch"}));
    let server = Served::start(&rig);
    let said = Messages.ask(&server, "default", "a", json!({"stream": true}));
    assert!(said.text == answer_to("a") && said.tokens[0] > 0, "{said:?}");
}

#[test]
fn a_lone_call_gets_its_own_cap_or_else_the_whole_one_and_its_tools_name() {
    let rig = grouped(Rig::new(|_| Reply::text("{}")), 1);
    let server = Served::start(&rig);
    Chat.ask(&server, "g", "a", json!({"max_tokens": 30_000}));
    let tools = json!([{"type": "function", "function": {"name": "translate_to_french"}}]);
    Chat.ask(&server, "g", "a", json!({"tools": tools, "tool_choice": "required"}));

    let [first, second] = [0, 1].map(|number| rig.provider.request(number));
    assert_eq!([first.max_tokens(), second.max_tokens()], [Some(30_000), Some(8_192)]);
    assert_mentions(&second.system, &["translate_to_french"]);
}

#[test]
fn a_reply_says_what_is_known_of_its_answer() {
    let rig = grouped(Rig::new(|request| Reply::each(request, |_| r#"{"is":true}"#.into())), 10);
    let schema = json!({"type": "object", "properties": {"is": {"type": "boolean"}}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "out", "schema": schema}});
    let server = Served::start(&rig);
    let audit_of_ten = || {
        let body = |n: usize| Chat.body("g", &n.to_string(), json!({"response_format": format}));
        let sent: Vec<_> = (0..10).map(|n| Chat.send(&server, &[], &body(n))).collect();
        let audit = |socket| Exchange::read(socket).headers["x-batcher-audit"].clone();
        sent.into_iter().map(audit).min().unwrap()
    };
    let audits: Vec<String> = std::iter::repeat_with(audit_of_ten).take(6).collect();
    assert_eq!(audits[0], "checked=0, agreed=0, at_least=0");
    assert_eq!(audits[1], "checked=1, agreed=1, at_least=1");
    assert!(audits[5].starts_with("checked=0, agreed=0, at_least=0.9"), "{audits:?}");
}
