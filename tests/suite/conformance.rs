//! Both programs as MCP servers over stdio. Every [`Host`] also checks that stdout is JSON-RPC.

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// A tool that needs no arguments.
fn harmless_tool(program: Program) -> &'static str {
    match program {
        Program::Batcher => "get_status",
        Program::Monitor => "aggregate_company_metrics",
    }
}

fn tools(host: &Host) -> Vec<Value> {
    host.request("tools/list", json!({}))["tools"].as_array().unwrap().clone()
}

/// Each program must answer `line` with an error that bears `id`, and go on working.
#[track_caller]
fn gets_an_error(line: &[u8], id: Value) {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        host.write_line(line);
        let reply = host.reply_among(&[id.clone(), Value::Null]);
        assert!(reply["error"].is_object() && reply["id"] == id, "{program:?}: {reply}");
        host.call(harmless_tool(program), json!({}));
    }
}

/// A call whose ID comes last, after `value`.
fn call_with(value: &[u8]) -> Vec<u8> {
    let start = br#"{"method":"tools/call","params":{"name":"x","arguments":{"id":1,"a":"#;
    [start, value, br#"}},"jsonrpc":"2.0","id":"mine"}"#].concat()
}

#[test]
fn every_revision_is_served() {
    let rig = Rig::sound();
    for (program, revision) in Program::BOTH.into_iter().flat_map(|p| REVISIONS.map(|r| (p, r))) {
        let mut host = Host::spawn(&mut rig.command(program));
        let description = host.greet(revision);
        let server = if revision == STATELESS {
            let supported = description["supportedVersions"].as_array().unwrap();
            assert!(REVISIONS.iter().all(|revision| supported.contains(&json!(revision))));
            &description["_meta"]["io.modelcontextprotocol/serverInfo"]
        } else {
            assert_eq!(description["protocolVersion"], revision);
            host.request("ping", json!({}));
            &description["serverInfo"]
        };
        assert_eq!(server["name"], program.name(), "{description}");
        assert_eq!(server["version"], env!("CARGO_PKG_VERSION"));
        assert!(description["capabilities"]["tools"].is_object(), "{description}");
        assert!(description["instructions"].is_string(), "{description}");
        assert!(column(&tools(&host), "name").contains(&harmless_tool(program)));

        host.call(harmless_tool(program), json!({}));
        if program == Program::Batcher {
            let list = host.call("submit_prompts", json!({"prompts": ["a", "b"]}));
            assert_answered(tasks(&list), &["a", "b"]);
        }
        host.close_stdin();
        assert_eq!(host.exit_code(), Some(0), "{program:?} {revision}");
    }
}

#[test]
fn an_unknown_revision_is_offered_a_known_one() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let offer = Host::spawn(&mut rig.command(program)).greet("2019-01-01");
        assert!(REVISIONS.iter().any(|known| offer["protocolVersion"] == *known), "{offer}");
    }
}

fn assert_flat(schema: &Value) {
    assert!(schema["type"].is_string(), "every schema has one type: {schema}");
    for keyword in ["$ref", "$defs", "$schema", "anyOf", "oneOf", "allOf", "format"] {
        assert!(schema.get(keyword).is_none(), "{keyword} in {schema}");
    }
    let properties = schema["properties"].as_object().into_iter().flat_map(|map| map.values());
    properties.chain(schema.get("items")).for_each(assert_flat);
}

#[test]
fn schemas_are_flat_and_small() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let mut size = 0;
        for tool in tools(&rig.host(program)) {
            assert_flat(&tool["inputSchema"]);
            let [name, description] =
                ["name", "description"].map(|key| tool[key].as_str().unwrap());
            size += name.len() + description.len() + tool["inputSchema"].to_string().len();
        }
        assert!(size < 12_000, "{program:?}: {size}");
    }
}

#[test]
fn only_tools_that_change_nothing_claim_to_be_read_only() {
    let rig = Rig::sound();
    let listed = [tools(&rig.batcher()), tools(&rig.monitor())].concat();
    for (name, read_only) in [
        ("submit_prompt", false),
        ("submit_prompts", false),
        ("flush_group", false),
        ("cancel_tasks", false),
        ("get_status", true),
        ("aggregate_company_metrics", true),
    ] {
        let tool = listed.iter().find(|tool| tool["name"] == name).expect(name);
        assert_eq!(tool["annotations"]["readOnlyHint"] == true, read_only, "{name}");
    }
    assert!(!column(&listed, "name").contains(&"record_events"));
}

#[test]
fn invalid_json_gets_an_error() {
    gets_an_error(b"not json", Value::Null);
    gets_an_error(br#"{"jsonrpc":"2.0","id":70,"method":"tools/list","params":{"#, json!(70));
}

#[test]
fn json_that_is_no_request_gets_an_error() {
    gets_an_error(b"42", Value::Null);
    gets_an_error(b"[]", Value::Null);
    gets_an_error(br#"{"jsonrpc":"2.0","id":70,"method":5}"#, json!(70));
}

#[test]
fn unknown_methods_and_malformed_parameters_get_an_error() {
    gets_an_error(br#"{"jsonrpc":"2.0","id":70,"method":"no/such"}"#, json!(70));
    gets_an_error(br#"{"jsonrpc":"2.0","id":70,"method":"tools/call","params":[1]}"#, json!(70));
}

#[test]
fn invalid_utf8_gets_an_error_with_its_id() {
    gets_an_error(&call_with(b"\"caf\xe9\""), json!("mine"));
}

#[test]
fn deep_nesting_gets_an_error_with_its_id() {
    let nested = "[".repeat(50_000) + &"]".repeat(50_000);
    gets_an_error(&call_with(nested.as_bytes()), json!("mine"));
}

#[test]
fn an_oversized_line_gets_an_error_with_the_id_at_its_end() {
    let huge = format!("\"{}\"", "x".repeat(17 << 20));
    gets_an_error(&call_with(huge.as_bytes()), json!("mine"));
}

#[test]
fn a_lone_surrogate_gets_a_reply() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        host.write_line(call_with(br#""cut \ud83d""#));
        assert_eq!(host.reply_among(&[json!("mine"), Value::Null])["id"], "mine");
        host.call(harmless_tool(program), json!({}));
    }
}

#[test]
fn a_bad_line_before_the_greeting_does_not_end_the_server() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let mut host = Host::spawn(&mut rig.command(program));
        host.write_line("{");
        assert_eq!(host.reply(Value::Null)["error"]["code"], -32700);
        host.greet("2025-06-18");
        host.call(harmless_tool(program), json!({}));
    }
}

#[test]
fn blank_lines_carriage_returns_and_unknown_notifications_are_harmless() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        host.write_line("");
        host.notify("notifications/unheard_of", json!({}));
        host.write_line("{\"jsonrpc\":\"2.0\",\"id\":\"p\",\"method\":\"ping\"}\r");
        assert!(host.reply(json!("p"))["result"].is_object());
    }
}

#[test]
fn an_unknown_tool_is_named_and_arguments_may_be_left_out() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        let reply = host.reply(json!(host.start("no_such_tool", json!({})).0));
        assert!(reply["error"].is_object() || reply["result"]["isError"] == true, "{reply}");
        assert_mentions(&reply.to_string(), &["no_such_tool"]);
        host.finish(host.send("tools/call", json!({"name": harmless_tool(program)})));
    }
}

#[test]
fn every_pipelined_call_gets_its_reply() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        let calls: Vec<Call> =
            (0..300).map(|_| host.start(harmless_tool(program), json!({}))).collect();
        assert!(calls.into_iter().all(|call| host.finish(call).is_object()));
    }
}

#[test]
fn end_of_input_before_any_request_is_a_clean_exit() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        assert_eq!(rig.run(program, &[]).expect_code(0).stdout, "");
    }
}

#[test]
fn requests_piped_in_before_the_end_of_input_are_answered() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let host = rig.host(program);
        let call = host.start(harmless_tool(program), json!({}));
        host.close_stdin();
        assert!(host.finish(call).is_object());
    }
}
