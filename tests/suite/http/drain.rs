//! What becomes of open requests when the server is asked to stop.

use std::net::TcpStream;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::ending;

fn ask_to_stop(server: &Served) {
    process::signal(server.pid(), "TERM");
    until("it stops listening", || TcpStream::connect(server.address()).is_err());
}

#[test]
fn open_requests_are_answered_and_counted_before_it_exits() {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"limits": {"drainMs": 600_000}}));
    let rig = rig.provider_config(json!({"maxConcurrent": 2}));
    let mut server = Served::start(&rig);
    let call = server.session(None).start("submit_prompt", json!({"prompt": "over MCP"}));
    rig.provider.request(0);
    let batch = server.batch(None, &["sent", "still queued"]);
    rig.provider.request(1);
    let _idle = server.write("");

    ask_to_stop(&server);
    gate.open();
    assert_answered(&[Session::finish(call)], &["over MCP"]);
    let events: Vec<Value> = batch.collect();
    for prompt in ["sent", "still queued"] {
        assert_eq!(ending(&events, prompt)["response"]["text"], answer_to(prompt));
    }
    assert_eq!(server.exit_code(), Some(0));
    assert_eq!(rig.metrics(3)["total"]["success_rate"], 100.0);
}

#[test]
fn when_time_runs_out_each_caller_is_told_and_the_next_start_goes_on() {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"limits": {"drainMs": 100}}));
    let mut server = Served::start(&rig);
    let call = server.session(None).start("submit_prompt", json!({"prompt": "kept"}));
    let batch = server.batch(None, &["dropped"]);
    rig.provider.request(1);

    ask_to_stop(&server);
    let task = Session::finish(call);
    assert_eq!(task["status"], "running");
    assert_eq!(ending(&batch.collect::<Vec<_>>(), "dropped")["error"]["code"], "unavailable");
    assert_eq!(server.exit_code(), Some(0));

    gate.open();
    let server = Served::start(&rig);
    let list = server.session(None).call("get_results", json!({"ids": [task["id"]]}));
    assert_answered(tasks(&list), &["kept"]);
    assert_eq!(rig.provider.texts()[2..], ["kept"]);
}

#[test]
fn a_second_signal_ends_the_wait() {
    let (rig, _gate) = Rig::gated();
    let rig = rig.config(json!({"limits": {"drainMs": 600_000}}));
    let mut server = Served::start(&rig);
    let _batch = server.batch(None, &["never answered"]);
    rig.provider.request(0);
    ask_to_stop(&server);
    process::signal(server.pid(), "TERM");
    assert_eq!(server.exit_code(), Some(0));
}
