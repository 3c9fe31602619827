//! The health report and its alerts, on what a running batcher tells the monitor.

use std::time::{SystemTime, UNIX_EPOCH};

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::alerts::{alert, report_when};

/// Tells the monitor what a batcher saw `age_ms` ago.
pub fn send_snapshot(rig: &Rig, age_ms: u64, mut snapshot: Value) {
    let at = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 - age_ms;
    merge(&mut snapshot, json!({"id": "", "company": "", "type": "snapshot", "at": at}));
    rig.monitor().call("record_events", json!({"events": [snapshot]}));
}

fn long_instructions() -> String {
    "Answer as a careful support agent would. ".repeat(40)
}

#[test]
fn with_no_data_all_is_well_and_nothing_is_made_up() {
    let report = Rig::sound().monitor().call("get_health_report", json!({"timeframe": "last_day"}));
    assert_eq!((&report["status"], &report["alerts"]), (&json!("ok"), &json!([])));
    assert_eq!([&report["queue_depth"], &report["requests_total"], &report["error_rate"]], [0; 3]);
    assert!(report["latency_ms"].is_null() && report["snapshot"].is_null(), "{report}");
}

#[test]
fn the_report_follows_a_queue_from_waiting_to_answered() {
    let rig = Rig::sound().provider_config(json!({"requestsPerMinute": 600}));
    let batcher = rig.batcher();
    let job = json!({"prompts": prompts("q", 5), "group": "g", "system": long_instructions()});
    batcher.call("submit_prompts", job);

    let waiting = report_when(&rig, "the queue shows", |report| report["queue_depth"] == 5);
    assert_eq!(
        [&waiting["queues"][0]["company"], &waiting["queues"][0]["group"]],
        ["default", "g"]
    );
    assert_eq!(waiting["queues"][0]["window_ms"], 30_000);
    assert_eq!(waiting["providers"][0]["model"], "scripted");
    assert!(waiting["providers"][0]["credits"]["requests"]["available"].is_number(), "{waiting}");

    batcher.call("flush_group", json!({"group": "g"}));
    let done = report_when(&rig, "it empties", |r| r["queue_depth"] == 0 && r["task_count"] == 5);
    assert_eq!([&done["avg_batch_size"], &done["batch_fill"], &done["retries"]], [5, 50, 0]);
    for spread in ["queue_wait_ms", "task_duration_ms", "latency_ms"] {
        let [p50, p99, max] =
            ["p50", "p99", "max"].map(|name| done[spread][name].as_u64().unwrap());
        assert!(p50 <= p99 && p99 <= max, "{done}");
    }
    assert_eq!(done["alerts"], json!([]));
}

#[test]
fn throttling_and_retries_are_counted() {
    let rig = Rig::new(|request| match request.number {
        0 => Reply::error(429, "rate_limit_exceeded", "slow down").header("retry-after-ms", 1),
        1 => Reply::error(500, "server_error", "try again"),
        _ => Reply::sound(request),
    });
    let batcher = rig.batcher();
    batcher.call("submit_prompt", json!({"prompt": "q"}));
    let report = report_when(&rig, "it is counted", |report| report["task_count"] == 1);
    assert_eq!([&report["requests_total"], &report["throttled"], &report["retries"]], [3, 1, 2]);
    assert_eq!([&report["error_rate"], &report["providers"][0]["throttle_rate"]], [33.33; 2]);
    assert_eq!(report["status"], "ok");
}

#[test]
fn a_budget_that_is_nearly_spent_is_named() {
    let rig =
        Rig::new(|request| Reply::sound(request).usage(Usage { input: 89_000, output: 1_000 }));
    let rig = rig.config(json!({"companies": {"acme": {"dailyTokens": 100_000}}}));
    let batcher = rig.batcher();
    batcher.call("submit_prompt", json!({"prompt": "q", "company": "acme"}));
    assert_mentions(&alert(&rig, "budget_nearly_spent"), &["90,000", "100,000", "dailyTokens"]);
}

#[test]
fn a_failing_schedule_is_named_even_after_a_run_that_knows_no_schedules() {
    let nightly = json!({"id": "nightly", "trigger": "cron", "schedule": "0 3 29 2 *",
                         "template": "{{ state.missing.field }}"});
    let rig = Rig::sound().config(json!({"tasks": [nightly]}));
    let mut batcher = rig.batcher();
    batcher.call("run_scheduled_task", json!({"id": "nightly"}));
    assert_mentions(&alert(&rig, "schedule_failing"), &["nightly", "render_failed"]);
    batcher.close_stdin();
    batcher.exit_code();

    rig.write("prompts.txt", "one\n");
    rig.run(Program::Batcher, &["run", "prompts.txt"]).expect_code(0);
    assert_mentions(&alert(&rig, "schedule_failing"), &["nightly"]);
}

#[test]
fn the_audits_verdict_is_an_alert() {
    let rig = Rig::new(|request| {
        let answer = if request.tasks.len() > 1 { "yes" } else { "no" };
        Reply::each(request, |_| answer.into())
    });

    let batcher = rig.batcher();
    batcher.call("submit_prompts", json!({"prompts": prompts("q", 50), "choices": ["yes", "no"]}));
    assert_mentions(&alert(&rig, "audit_disagreement"), &["separate"]);
}

#[test]
fn a_stalled_queue_and_a_silent_batcher_are_told_apart() {
    let queue = json!({"company": "acme", "group": "g", "pending": 3, "oldest_ms": 900_000});
    let provider = json!({"name": "default", "waiting_reason": "waiting for credits"});
    let snapshot = json!({"pending": 3, "queues": [queue], "providers": [provider]});
    let rig = Rig::sound();

    send_snapshot(&rig, 120_000, snapshot.clone());
    assert_mentions(&alert(&rig, "batcher_silent"), &["3 tasks", "resume"]);
    report_when(&rig, "it is stale", |report| report["snapshot"]["stale"] == true);

    send_snapshot(&rig, 0, snapshot);
    assert_mentions(&alert(&rig, "queue_stalled"), &["15 min", "waiting for credits"]);
}

#[test]
fn an_idle_batcher_falls_silent_without_going_stale() {
    let rig = Rig::sound();
    let batcher = rig.batcher();
    batcher.call("submit_prompt", json!({"prompt": "q"}));
    // Longer than the heartbeat of a busy one.
    let is_old = |report: &Value| report["snapshot"]["age_ms"].as_u64() > Some(6_500);
    assert_eq!(report_when(&rig, "it is silent", is_old)["snapshot"]["stale"], false);
}

#[test]
fn a_crowded_report_still_fits_in_a_result() {
    let rig = Rig::sound();
    let queue = |n| json!({"company": format!("{n:x<1000}"), "pending": 1, "paused": 1});
    send_snapshot(&rig, 0, json!({"pending": 50, "queues": (0..50).map(queue).collect::<Value>()}));
    let report = report_when(&rig, "it shows", |report| report["queue_depth"] == 50);
    assert!(report.to_string().len() < 45_000);
    assert_eq!(report["omitted"]["alerts"], 50 - report["alerts"].as_array().unwrap().len());
}
