//! `health-monitor-mcp record`, fed as Claude Code's hooks and an ACP agent would feed it.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// Runs `record`, which must exit 0 with nothing on stdout, and returns its stderr.
#[track_caller]
fn record(rig: &Rig, flags: &[&str], input: impl AsRef<[u8]>) -> String {
    rig.write("stdin", input);
    let mut command = rig.command(Program::Monitor);
    let run =
        Run::reading(command.arg("record").args(flags), File::open(rig.path("stdin")).unwrap());
    let output = run.finish().expect_code(0);
    assert_eq!(output.stdout, "");
    output.stderr
}

fn items(rig: &Rig) -> Vec<Value> {
    let page = rig.monitor().call("get_timeline", json!({"session": "s", "expand": true}));
    page["items"].as_array().unwrap().clone()
}

fn hook(event: &str, id: usize, patch: Value) -> String {
    let mut payload = json!({
        "session_id": "s", "cwd": "/project", "hook_event_name": event, "tool_name": "Read",
        "tool_input": {"file_path": format!("/project/src/{id}.rs")},
        "tool_use_id": format!("toolu_{id}"),
    });
    merge(&mut payload, patch);
    payload.to_string()
}

fn acp(update: Value) -> String {
    let params = json!({"sessionId": "s", "update": update});
    format!("{}\n", json!({"jsonrpc": "2.0", "method": "session/update", "params": params}))
}

fn acp_read(id: usize, status: &str) -> String {
    let id = format!("call_{id}");
    let start = json!({"sessionUpdate": "tool_call", "toolCallId": id, "kind": "read",
                       "title": format!("Reading {id}"), "status": "pending"});
    acp(start)
        + &acp(json!({"sessionUpdate": "tool_call_update", "toolCallId": id, "status": status}))
}

fn acp_says(kind: &str) -> String {
    acp(json!({"sessionUpdate": kind, "content": {"type": "text", "text": "confidential"}}))
}

#[test]
fn an_acp_stream_of_fifty_reads_is_one_item() {
    let rig = Rig::sound();
    let read = |id| acp_read(id, if id == 7 { "failed" } else { "completed" });
    let reads: String = (0..50).map(|id| read(id) + &acp_says("agent_thought_chunk")).collect();
    let message = acp_says("agent_message_chunk");
    assert_eq!(record(&rig, &[], format!("{message}a log line\n{reads}{message}")), "");

    let [item] = &items(&rig)[..] else { panic!("not one item") };
    assert_eq!([&item["tool"], &item["description"]], ["batch:read", "50 read calls"]);
    assert_eq!([&item["count"], &item["failed"], &item["running"]], [50, 1, 0]);
    assert_eq!(item["failures"][0]["summary"], "Reading call_7");
}

#[test]
fn a_message_ends_a_run_and_calls_show_while_the_stream_is_open() {
    let rig = Rig::sound();
    let (reader, mut agent) = std::io::pipe().unwrap();
    let run = Run::reading(rig.command(Program::Monitor).arg("record"), reader);
    let reads = |from| (from..from + 5).map(|id| acp_read(id, "completed")).collect::<String>();
    write!(agent, "{}{}{}", reads(0), acp_says("agent_message_chunk"), reads(5)).unwrap();
    // In version 2 of the protocol, an update creates the call.
    let edit = json!({"sessionUpdate": "tool_call_update", "toolCallId": "e", "kind": "edit"});
    write!(agent, "{}", acp(edit)).unwrap();

    until("all are recorded", || {
        column(&items(&rig), "tool") == ["batch:read", "batch:read", "edit"]
    });
    drop(agent);
    run.finish().expect_code(0);
}

#[test]
fn each_hook_adds_to_or_updates_its_call() {
    let rig = Rig::sound();
    let output = json!({"tool_response": {"content": "confidential"}, "duration_ms": 12});
    for id in 0..4 {
        record(&rig, &[], hook("PreToolUse", id, json!({})));
        record(&rig, &[], hook("PostToolUse", id, output.clone()));
    }
    record(&rig, &[], hook("PostToolUseFailure", 4, json!({"error": "No such file\nat line 2"})));
    record(&rig, &[], hook("UserPromptSubmit", 0, json!({"prompt": "confidential"})));
    // Output that was cut inside a character, as JavaScript writes it.
    let cut = hook("PostToolUse", 5, json!({"tool_response": "CUT"})).replace("CUT", r"\ud83d");
    record(&rig, &[], cut);
    let command =
        json!({"file_path": null, "command": "echo confidential", "description": "Greet"});
    let denied =
        json!({"tool_name": "Bash", "tool_input": command, "reason": "TOKEN=confidential"});
    record(&rig, &[], hook("PermissionDenied", 6, denied));

    let items = items(&rig);
    assert_eq!(column(&items, "description"), ["5 Read calls", "src/5.rs", "Greet: TOKEN=***"]);
    assert_eq!([&items[0]["failed"], &items[0]["running"], &items[2]["failed"]], [1, 0, 1]);
    assert_eq!(items[0]["calls"][0]["duration_ms"], 12);
    assert_eq!(items[0]["failures"][0]["summary"], "src/4.rs: No such file");
    assert!(!json!(items).to_string().contains("confidential"));
}

#[test]
fn hooks_that_run_side_by_side_lose_nothing() {
    let rig = Rig::sound();
    assert!(items(&rig).is_empty());
    let start = |id: usize| {
        let name = format!("hook-{id}");
        rig.write(&name, hook("PostToolUse", id, json!({})));
        Run::reading(
            rig.command(Program::Monitor).arg("record"),
            File::open(rig.path(&name)).unwrap(),
        )
    };
    for run in (0..8).map(start).collect::<Vec<_>>() {
        run.finish().expect_code(0);
    }
    assert_eq!(items(&rig)[0]["count"], 8);
}

#[test]
fn nothing_makes_a_hook_fail() {
    let rig = Rig::sound().on_sqlite();
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    for input in [&b""[..], b"\xff\x00{", b"[]", b"{\"hook_event_name\":5}", deep.as_bytes()] {
        record(&rig, &[], input);
    }
    let payload = hook("PostToolUse", 0, json!({}));
    assert_mentions(&record(&rig, &["--no-such-flag"], &payload), &["--no-such-flag"]);
    assert_mentions(&record(&rig, &["--data-dir", "config.json"], &payload), &["--data-dir"]);
    assert!(items(&rig).is_empty());

    rig.write("broken.json", "{");
    record(&rig, &["--config", "broken.json"], &payload);
    assert_eq!(items(&rig).len(), 1);
}

#[test]
fn a_locked_store_holds_up_neither_the_hook_nor_the_pipe() {
    let rig = Rig::sound().on_sqlite();
    rig.write("data/monitor.lock", "");
    let lock = File::open(rig.path("data/monitor.lock")).unwrap();
    lock.lock().unwrap();

    let (reader, mut agent) = std::io::pipe().unwrap();
    let run = Run::reading(rig.command(Program::Monitor).arg("record"), Stdio::from(reader));
    // Far more than a pipe holds.
    (0..2_000).for_each(|id| agent.write_all(acp_read(id, "completed").as_bytes()).unwrap());
    drop(agent);
    assert_mentions(&run.finish().expect_code(0).stderr, &["locked"]);
}
