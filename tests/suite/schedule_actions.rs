//! Scheduled calls of other servers' tools. The other server is a batcher with data of its own, so
//! each call shows as a request to the provider.

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::schedules::{EVERY_SECOND, SELDOM, cron, finished, firings, prompt, run_now, status};

fn action(id: &str, tool: &str, arguments: Value) -> Value {
    let args = json!({"server": "self", "tool": tool, "arguments": arguments});
    cron(id, SELDOM, json!({"action": "mcp.call_tool", "args": args}))
}

fn asking() -> Value {
    action("ask", "submit_prompt", json!({"prompt": "hello"}))
}

fn with_tasks(rig: Rig, tasks: Value) -> Rig {
    let args = ["--data-dir", "child"];
    let server = json!({"command": Program::Batcher.path(), "args": args, "autoApprove": []});
    rig.config(json!({"tasks": tasks, "mcpServers": {"self": server}}))
}

#[test]
fn a_batcher_that_lists_itself_does_not_recurse() {
    let mut tick = action("tick", "get_status", json!({}));
    tick["schedule"] = EVERY_SECOND.into();
    let again = action("again", "run_scheduled_task", json!({"id": "again"}));
    let rig = with_tasks(Rig::sound(), json!([tick, again, prompt("idle", SELDOM)]));
    let host = rig.batcher();
    let ticks = finished(&host, "tick", 3);
    let child: Value = serde_json::from_str(ticks[2]["answer"].as_str().unwrap()).unwrap();
    // A database is shared with the child, which then sees its parent's runs.
    assert_eq!(child["schedules"][0]["last_run"].is_null(), !rig.is_on_postgres(), "{child}");
    assert_mentions(&child["warnings"].to_string(), &["started by a batcher"]);
    assert_mentions(assert_failed(&run_now(&host, "again"), "action_failed"), &["no schedules"]);
}

#[test]
fn a_failed_call_is_a_failed_task_and_shows_in_the_status() {
    let mut absent = action("absent", "any", json!({}));
    absent["args"]["server"] = "absent".into();
    let rig = with_tasks(Rig::sound(), json!([action("typo", "get_statu", json!({})), absent]));
    let rig = rig.config(json!({"mcpServers": {"absent": {"command": "./not-installed"}}}));
    let host = rig.batcher();
    for (id, word) in [("typo", "get_statu"), ("absent", "not-installed")] {
        assert_mentions(assert_failed(&run_now(&host, id), "action_failed"), &[word]);
        assert_mentions(&status(&host, id)["last_error"].to_string(), &[word]);
    }
}

#[test]
fn a_call_that_hangs_runs_out_of_time() {
    let mut ask = asking();
    ask["timeoutMs"] = 1000.into();
    let rig = with_tasks(Rig::gated().0, json!([ask]));
    let task = run_now(&rig.batcher(), "ask");
    // On a busy machine it is the server's start that runs out of time.
    assert_eq!(task["status"], "failed");
    assert_mentions(&task["error"].to_string(), &["no reply within 1 s"]);
}

#[test]
fn an_action_is_not_retried_after_a_crash_and_does_not_block_the_next() {
    let (rig, gate) = Rig::gated();
    let rig = with_tasks(rig, json!([asking()]));
    let mut first = rig.batcher();
    let task = first.call("run_scheduled_task", json!({"id": "ask", "wait_ms": 0}));
    assert_eq!(task["status"], "running");
    rig.provider.request(0);
    first.kill();

    let second = rig.batcher();
    assert_mentions(assert_failed(&finished(&second, "ask", 1)[0], "interrupted"), &["retried"]);
    assert_eq!((firings(&second, "ask").len(), rig.provider.count()), (1, 1));
    gate.open();
    assert_mentions(run_now(&second, "ask")["answer"].as_str().unwrap(), &[&answer_to("hello")]);
    assert_eq!(second.call("get_status", json!({}))["pending"], 0);
}

#[cfg(unix)]
#[test]
fn a_server_starts_once_on_first_use_with_its_own_variables_and_no_key() {
    let rig = Rig::sound().env("ACME_KEY", "sk-made-up").env("OPENAI_API_KEY", "sk-made-up");
    let rig = rig.provider_config(json!({"apiKeyEnv": "ACME_KEY"}));
    let args = json!(["-c", "env >> env.txt; exec \"$0\"", Program::Batcher.path()]);
    let server = json!({"command": "sh", "args": args, "env": {"PORT": 8080}});
    let rig = with_tasks(rig, json!([action("look", "get_status", json!({}))]));
    let rig = rig.config(json!({"mcpServers": {"self": server}}));
    let host = rig.batcher();
    status(&host, "look");
    assert!(!rig.path("env.txt").exists());
    for _ in 0..2 {
        assert_eq!(run_now(&host, "look")["status"], "done");
    }
    let env = rig.read("env.txt");
    assert!(env.matches("PORT=8080").count() == 1 && !env.contains("sk-made-up"), "{env}");
}
