//! What real clients send besides a prompt.

use super::*;

#[test]
fn an_alias_means_its_provider() {
    let rig = Rig::sound().provider_config(json!({"aliases": ["scripted-2026-01-01"]}));
    let server = Served::start(&rig);
    assert_eq!(Chat.ask(&server, "scripted-2026-01-01", "a", json!({})).text, answer_to("a"));
    assert_eq!(rig.provider.request(0).body["model"], "scripted");
    assert_eq!(server.get("/v1/models/scripted-2026-01-01", None).status, 200);
}

#[test]
fn tokens_are_counted_by_a_provider_that_can_and_otherwise_estimated() {
    let body =
        Messages.body("default", &"word ".repeat(1_000), json!({"max_tokens": null})).to_string();
    for (kind, status, counts) in [
        ("anthropic", 200, 4_321..=4_321),
        ("anthropic", 404, 900..=1_500),
        ("openai", 200, 900..=1_500),
    ] {
        let rig = Rig::new(move |_| {
            Reply::json(
                status,
                if status == 200 { json!({"input_tokens": 4_321}) } else { json!({}) },
            )
        });
        let rig = rig.provider_config(json!({"kind": kind}));
        let server = Served::start(&rig);
        let counted = server
            .request("POST /v1/messages/count_tokens?beta=true", &[], &body)
            .with_status(200)
            .json();
        assert!(counts.contains(&counted["input_tokens"].as_u64().unwrap()), "{kind}: {counted}");
        let paths: Vec<_> =
            rig.provider.requests().iter().map(|it| it.uri.path().to_owned()).collect();
        assert_eq!(
            paths,
            Vec::from_iter((kind == "anthropic").then_some("/v1/messages/count_tokens"))
        );
    }
}

#[test]
fn a_marked_system_text_stays_marked_in_translation() {
    let mark = json!({"type": "ephemeral", "ttl": "1h"});
    let system = json!([{"type": "text", "text": "Rules. ".repeat(3_000), "cache_control": mark}]);
    let turns = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "text"}));
    let with_system = [&[json!({"role": "system", "content": system})], &turns[..]].concat();
    for (api, kind, more, place) in [
        (Chat, "anthropic", json!({"messages": with_system}), "/system/0/cache_control"),
        (Messages, "openai", json!({"system": system}), "/messages/0/content/0/cache_control"),
    ] {
        let rig = Rig::sound().provider_config(json!({"kind": kind, "model": "claude-sonnet-5"}));
        api.ask(&Served::start(&rig), "default", "a", more);
        assert_eq!(rig.provider.request(0).body.pointer(place), Some(&mark));
    }
}

#[test]
fn what_follows_a_mark_stays_out_of_the_cache() {
    let mark = json!({"type": "ephemeral"});
    let parts = |fixed: &str, varying: &str| json!([{"type": "text", "text": fixed, "cache_control": mark}, {"type": "text", "text": varying}]);
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": parts("Règles.", "It is noon.")},
        {"role": "user", "content": parts("A document.", "A question.")},
    ]);
    let rig = Rig::sound().provider_config(json!({"kind": "anthropic"}));
    Chat.ask(&Served::start(&rig), "default", "a", json!({"messages": messages}));
    let body = &rig.provider.request(0).body;
    assert_eq!(body["system"], parts("Be brief.\n\nRègles.", "\nIt is noon."));
    assert_eq!(body["messages"][0]["content"], parts("A document.", "\nA question."));
}

#[test]
fn a_groups_long_earlier_turns_are_cached_even_if_a_call_goes_alone() {
    let rig = grouped(Rig::sound(), 1).provider_config(json!({"kind": "anthropic"}));
    let turns =
        [("user", "Rules. ".repeat(3_000)), ("assistant", "Yes.".into()), ("user", "a".into())];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    Chat.ask(&Served::start(&rig), "g", "a", json!({"messages": turns}));
    assert!(rig.provider.request(0).body["messages"][1]["content"][0]["cache_control"].is_object());
}

#[test]
fn a_configured_effort_gives_way_to_a_callers_temperature() {
    let rig = grouped(Rig::sound(), 1)
        .provider_config(json!({"model": "gpt-5.2", "reasoningEffort": "low"}));
    let server = Served::start(&rig);
    for model in ["default", "g"] {
        Chat.ask(&server, model, "a", json!({"temperature": 0.2}));
        Chat.ask(&server, model, "a", json!({}));
    }
    let has_effort: Vec<bool> =
        rig.provider.requests().iter().map(|it| it.body["reasoning_effort"] == "low").collect();
    assert_eq!(has_effort, [false, true, false, true]);
}

#[test]
fn hints_are_left_out_for_a_provider_without_responses() {
    let rig = Rig::sound().provider_config(json!({"responsesApi": false}));
    let hints =
        json!({"client_metadata": {"id": "1"}, "reasoning": {"effort": "low", "summary": "auto"}});
    assert_eq!(Responses.ask(&Served::start(&rig), "default", "a", hints).text, answer_to("a"));
    assert_eq!(rig.provider.request(0).body["reasoning_effort"], "low");
}

#[test]
fn a_function_in_a_namespace_is_called_by_a_flat_name_and_comes_back_in_its_namespace() {
    let rig = Rig::new(|_| Reply::model().then_tool("goals__get", json!({})));
    let server = Served::start(&rig);
    let tools = json!([{"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]}]);
    let call = Responses
        .post(&server, &Responses.body("default", "a", json!({"tools": tools})))
        .json()["output"][0]
        .take();
    assert_eq!([&call["namespace"], &call["name"]], ["goals", "get"]);
    Responses.ask(&server, "default", "", json!({"tools": tools, "input": [call]}));
    let sent = &rig.provider.request(1).body;
    assert_eq!(
        [
            &sent["tools"][0]["function"]["name"],
            &sent["messages"][0]["tool_calls"][0]["function"]["name"]
        ],
        ["goals__get"; 2]
    );
}

#[test]
fn the_images_of_tools_follow_all_the_outputs_of_their_turn() {
    let rig = Rig::sound().provider_config(json!({"responsesApi": false}));
    let image = json!([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]);
    let calls = ["a", "b"].map(
        |id| json!({"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"}),
    );
    let outputs = ["a", "b"]
        .map(|id| json!({"type": "function_call_output", "call_id": id, "output": image}));
    let input = [&[json!({"role": "user", "content": "Look."})], &calls[..], &outputs].concat();
    Responses.ask(&Served::start(&rig), "default", "", json!({"input": input}));
    let sent = rig.provider.request(0);
    assert_eq!(
        column(sent.body["messages"].as_array().unwrap(), "role"),
        ["user", "assistant", "tool", "tool", "user"]
    );
    assert_eq!(sent.body["messages"][4].to_string().matches("base64,AAAA").count(), 2);
}
