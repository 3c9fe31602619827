//! MCP over Streamable HTTP.

use llm_batcher_tests::*;
use serde_json::{Value, json};

#[test]
fn every_revision_lists_the_tools_and_streams_an_answer() {
    let rig = Rig::new(|_| Reply::text("Go ").then_text(r#"{"move": "north"}"#));
    let server = Served::start(&rig);
    let over_stdio = rig.batcher().request("tools/list", json!({}))["tools"].take();
    for revision in REVISIONS {
        let session = Session::open(&server, None, revision);
        if revision != STATELESS {
            assert_eq!(session.description["protocolVersion"], revision);
        }
        assert_eq!(Session::result(session.send("tools/list", json!({})))["tools"], over_stdio);

        let call = session.start("submit_prompt", json!({"prompt": "Orders?", "stream": true}));
        let mut messages: Vec<Value> = Exchange::read(call).collect();
        let task = messages.pop().unwrap()["result"]["structuredContent"].take();
        assert_eq!(task["answer"], r#"Go {"move": "north"}"#, "{revision}");
        let events: Vec<Value> = (messages.iter())
            .map(|progress| {
                serde_json::from_str(progress["params"]["message"].as_str().unwrap()).unwrap()
            })
            .collect();
        assert_eq!(task["answer"], column(&events, "text").concat(), "{revision}");
        assert_eq!(events.last().unwrap()["value"], json!({"move": "north"}), "{revision}");
    }
}

#[test]
fn agents_on_different_connections_share_a_request() {
    let (rig, prompts) = (Rig::sound(), prompts("question", 5));
    let server = Served::start(&rig);
    for (prompt, revision) in prompts.iter().zip(REVISIONS) {
        let agent = Session::open(&server, None, revision);
        agent.call("submit_prompt", json!({"prompt": prompt, "group": "shared"}));
    }
    let flushed = server.session(None).call("flush_group", json!({"group": "shared"}));
    assert_answered(tasks(&flushed), &prompts);
    assert_eq!(rig.provider.batch_sizes(), [5]);
    assert_eq!(rig.metrics(5)["total"]["batched_prompts_total"], 5);
}

#[test]
fn a_caller_that_hangs_up_loses_nothing() {
    for revision in ["2025-11-25", STATELESS] {
        let (rig, gate) = Rig::gated();
        let server = Served::start(&rig);
        let session = Session::open(&server, None, revision);
        let call = session.start("submit_prompt", json!({"prompt": "slow", "label": "mine"}));
        rig.provider.request(0);
        drop(call);
        gate.open();
        assert_answered(tasks(&session.call("get_results", json!({"label": "mine"}))), &["slow"]);
        assert_eq!(rig.provider.count(), 1);
    }
}

#[test]
fn messages_are_read_as_leniently_as_over_stdio() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let session = server.session(None);
    assert_eq!(session.call("get_status", Value::Null)["pending"], 0);
    let task = session.call("submit_prompt", json!(r#"{"prompt": "hello", "priority": "7"}"#));
    assert_answered(&[task], &["hello"]);

    let half_an_emoji =
        r#"{"jsonrpc": "2.0", "id": 7, "method": "ping", "params": {"a": "\ud83d"}}"#;
    let reply = server.request("POST /mcp", &[], half_an_emoji);
    assert_eq!(reply.status, 400);
    let reply = reply.json();
    assert_eq!((&reply["id"], &reply["error"]["code"]), (&json!(7), &json!(-32700)));
    assert_mentions(&server.request("POST /mcp", &[], "").refused(400), &["empty"]);
    assert_mentions(&server.request("GET /mcp", &[], "").refused(405), &["MCP client"]);
}

#[test]
fn the_session_that_was_used_longest_ago_makes_room() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let (kept, forgotten) = (server.session(None), server.session(None));
    kept.call("get_status", json!({}));
    (2..=500).for_each(|_| drop(server.session(None)));

    assert_eq!(Exchange::read(forgotten.start("get_status", json!({}))).status, 404);
    kept.call("get_status", json!({}));
}
