//! What one end user or company must not see of another.

use super::super::{ACME, GLOBEX, team};
use super::*;

fn post_as(server: &Served, token: Option<&str>, api: Api, body: &Value) -> Exchange {
    Exchange::read(api.send(server, &[("x-api-key", token.unwrap())], body))
}

#[test]
fn end_users_share_no_prompt_unless_their_group_mixes_them() {
    type Naming = fn(&str) -> Value;
    let naming: [(Api, Naming); 3] = [
        (Chat, |name| json!({"user": name})),
        (Responses, |name| json!({"safety_identifier": name})),
        (Messages, |name| json!({"metadata": {"user_id": name}})),
    ];
    for (api, named) in naming {
        let groups = json!({"g": {"maxTasks": 2, "windowMs": 60_000}, "mixed": {"maxTasks": 2, "windowMs": 60_000, "mixUsers": true}});
        let rig = Rig::sound().config(json!({"groups": groups}));
        let server = Served::start(&rig);
        let call = |group, user: &str| {
            let more = if user == "nobody" { json!({}) } else { named(user) };
            api.send(&server, &[], &api.body(group, user, more))
        };
        let calls = ["ada", "bob", "nobody", "ada", "bob", "nobody"].map(|user| call("g", user));
        calls.into_iter().for_each(|call| drop(api.read(Exchange::read(call))));
        assert!(rig.provider.take_requests().iter().all(|it| it.tasks[0].text == it.tasks[1].text));

        ["ada", "bob"]
            .map(|user| call("mixed", user))
            .into_iter()
            .for_each(|call| drop(api.read(Exchange::read(call))));
        assert_eq!(rig.provider.batch_sizes(), [2]);
    }
}

#[test]
fn a_company_cannot_name_what_the_provider_stores_unless_it_is_allowed_to() {
    let said = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (api, more, named) in [
        (
            Chat,
            said(json!({"type": "file", "file": {"file_id": "file-1"}})),
            "messages[0].content[0].file.file_id",
        ),
        (
            Chat,
            json!({"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]}),
            "audio.id",
        ),
        (
            Chat,
            json!({"extra_body": {"google": {"cached_content": "cachedContents/1"}}}),
            "extra_body",
        ),
        (
            Chat,
            said(json!({"type": "image_url", "image_url": {"url": "gs://bucket/a.png"}})),
            "url",
        ),
        (
            Chat,
            json!({"prompt_cache_options": {"comparison_response_id": "resp_1"}}),
            "comparison_response_id",
        ),
        (Chat, json!({"yet_to_be_invented": {"name": "theirs"}}), "yet_to_be_invented"),
        (
            Responses,
            json!({"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
            "tools[0]",
        ),
        (
            Responses,
            json!({"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}),
            "container",
        ),
        (Responses, json!({"prompt": {"id": "pmpt_1"}}), "prompt"),
        (
            Responses,
            json!({"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}),
            "input[0].id",
        ),
        (Responses, json!({"input": [{"type": "message", "id": "msg_1"}]}), "input[0].id"),
        (
            Messages,
            said(json!({"type": "document", "source": {"type": "file", "file_id": "file_1"}})),
            "file_id",
        ),
        (
            Messages,
            json!({"container": {"skills": [{"type": "custom", "skill_id": "skill_1"}]}}),
            "skills",
        ),
        (Messages, json!({"thread": {"previous_message_id": "msg_1"}}), "thread"),
    ] {
        let kind = if api == Messages { "anthropic" } else { "openai" };
        let rig = team(Rig::new(|_| Reply::error(404, "not_found_error", "No such object.")));
        let rig = rig
            .provider_config(json!({"kind": kind, "responsesApi": true}))
            .config(json!({"companies": {"globex": {"allowStoredObjects": true}}}));
        let (server, body) = (Served::start(&rig), api.body("default", "a", more));
        assert_mentions(
            &post_as(&server, ACME, api, &body).refused(400),
            &[named, "allowStoredObjects"],
        );
        assert_eq!(rig.provider.count(), 0);
        post_as(&server, GLOBEX, api, &body).refused(404);
    }
}

#[test]
fn a_companys_ordinary_call_passes_with_a_cache_key_of_its_own() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let function = json!({"name": "open", "parameters": {"type": "object", "properties": {"file_id": {"type": "string"}}}});
    let messages = json!([
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}}]},
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "open", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "file-1"},
    ]);
    let more = json!({"messages": messages, "tools": [{"type": "function", "function": function}], "min_p": 0.1,
        "metadata": {"file_id": "ours"}, "prompt_cache_key": "triage"});
    for token in [ACME, ACME, GLOBEX] {
        post_as(&server, token, Chat, &Chat.body("default", "", more.clone())).with_status(200);
    }
    let keys =
        [0, 1, 2].map(|number| rig.provider.request(number).body["prompt_cache_key"].clone());
    assert!(keys[0].is_string() && keys[0] == keys[1] && keys[0] != keys[2]);
    assert_eq!(rig.provider.request(0).body["messages"], messages);
}

#[test]
fn a_group_keeps_store_false_unless_the_server_has_no_such_field() {
    let (rig, is_strict) = Rig::faulty(|request| match request.body.get("store") {
        Some(_) => {
            Reply::error(400, "invalid_argument", "Unknown name \"store\": Cannot find field.")
        }
        None => Reply::sound(request),
    });
    let rig = rig.config(json!({"groups": {"g": {}}}));
    let server = Served::start(&rig);
    for (strict, kept) in [(false, json!(false)), (true, Value::Null)] {
        is_strict.set(strict);
        assert_eq!(Chat.ask(&server, "g", "a", json!({"store": false})).text, answer_to("a"));
        assert_eq!(rig.provider.requests().last().unwrap().body["store"], kept);
    }
}

#[test]
fn long_earlier_turns_are_marked_for_the_cache_in_a_batch_and_where_the_caller_marked_them() {
    let rig =
        grouped(Rig::sound(), 2).provider_config(json!({"kind": "anthropic"})).with_long_windows();
    let server = Served::start(&rig);
    let body = |model, prompt: &str| {
        let example = json!([{"type": "text", "text": "an example ".repeat(1_000), "cache_control": {"type": "ephemeral"}}]);
        json!({"model": model, "messages": [{"role": "user", "content": example}, {"role": "assistant", "content": "shown"}, {"role": "user", "content": prompt}]})
    };
    let calls = [("g", "a"), ("g", "b"), ("default", "c")]
        .map(|(model, prompt)| Chat.send(&server, &[], &body(model, prompt)));
    calls.into_iter().for_each(|call| drop(Chat.read(Exchange::read(call))));
    for request in rig.provider.requests() {
        let is_marked =
            |turn: usize| request.body["messages"][turn]["content"][0]["cache_control"].is_object();
        assert_eq!([0, 1].map(is_marked), [request.is_lone(), !request.is_lone()]);
    }
    assert_eq!(rig.provider.count(), 2);
}

#[test]
fn dedupe_takes_no_answer_that_was_given_in_a_conversation() {
    let rig = Rig::sound().config(json!({"groups": {"g": {}}}));
    let server = Served::start(&rig);
    let turns = json!([{"role": "user", "content": "My PIN is 4711."}, {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "What is it?"}]);
    Chat.ask(&server, "g", "", json!({"messages": turns}));
    server.session(None).call("submit_prompt", json!({"prompt": "What is it?", "dedupe": true}));
    assert!(!rig.provider.request(1).body.to_string().contains("4711"));
}

#[test]
fn a_call_that_has_ended_is_in_no_file_of_the_store_or_its_backup() {
    let rig = Rig::sound().on_sqlite().config(json!({"groups": {"g": {}}}));
    let server = Served::start(&rig);
    let secret = "confidential ".repeat(3_000);
    let turns = ["system", "user", "assistant", "user"]
        .map(|role| json!({"role": role, "content": secret}));
    let has_it = |folder: &str| {
        let mut files = std::fs::read_dir(rig.path(folder))
            .unwrap()
            .flat_map(|file| std::fs::read(file.unwrap().path()));
        files.any(|bytes| String::from_utf8_lossy(&bytes).contains("confidential"))
    };
    let call = || {
        for model in ["default", "g"] {
            Chat.ask(&server, model, "", json!({"messages": turns}));
        }
        server.session(None).call("submit_prompt", json!({"prompt": secret}));
    };
    call();
    rig.run(Program::Batcher, &["backup", "copy"]).expect_code(0);
    assert!(!has_it("copy"));
    call();
    until("the running server has erased it too", || !has_it("data"));
}
