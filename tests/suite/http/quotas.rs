//! What one company may keep in the store.

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, GLOBEX, team};

/// Tasks that wait in their window. With longer answers they would fill a request, and leave.
fn waiting(count: usize) -> Value {
    json!({"prompts": prompts("question", count), "group": "g", "max_tokens": 10, "wait_ms": 0})
}

#[test]
fn a_company_that_fills_the_queue_leaves_room_for_the_others() {
    let config = json!({"limits": {"maxWaitingTasks": 100}, "batching": {"maxTasks": 200}});
    let rig = team(Rig::sound().config(config));
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    acme.call("submit_prompts", waiting(75));
    assert_mentions(
        &acme.refusal("submit_prompts", waiting(1)),
        &["other company", "limits.maxWaitingTasks"],
    );

    assert_answered(&[globex.call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
    assert_eq!(globex.call("submit_prompts", waiting(25))["pending"], 25);
}

#[test]
fn a_company_may_have_limits_of_its_own() {
    let own = json!({"companies": {"acme": {"maxWaitingTasks": 5, "maxStateBytes": 20}}});
    let rig = team(Rig::sound()).config(own);
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    acme.call("submit_prompts", waiting(5));
    assert_mentions(
        &acme.refusal("submit_prompts", waiting(1)),
        &["companies.acme.maxWaitingTasks"],
    );
    assert_eq!(globex.call("submit_prompts", waiting(6))["pending"], 6);
    acme.call("cancel_tasks", json!({"group": "g"}));
    acme.call("submit_prompts", waiting(5));

    let value = |key: &str| json!({"key": key, "value": {"n": "123456"}});
    (0..3).for_each(|_| drop(acme.call("set_state", value("a"))));
    assert_mentions(&acme.refusal("set_state", value("b")), &["companies.acme.maxStateBytes"]);
    acme.call("set_state", json!({"key": "a", "value": null}));
    acme.call("set_state", value("b"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_companys_state_stops_at_64_mib_and_the_others_go_on() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    let value =
        |key: usize| json!({"key": key.to_string(), "value": {"text": "x".repeat(4_000_000)}});
    (0..16).for_each(|key| drop(acme.call("set_state", value(key))));
    assert_mentions(&acme.refusal("set_state", value(16)), &["limits.maxStateBytes"]);

    globex.call("set_state", value(0));
    assert_answered(&[globex.call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
    assert!(usage::peak_memory(server.pid()) < 200.0);
}
