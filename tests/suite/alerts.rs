//! Alerts are about now: they name the real cause, and their remedies work as they are worded.

use std::time::Duration;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::health::send_snapshot;

#[track_caller]
pub fn report_when(rig: &Rig, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let monitor = rig.monitor();
    eventually(what, || Some(monitor.call("get_health_report", json!({}))).filter(&holds))
}

fn find<'a>(report: &'a Value, kind: &str) -> Option<&'a Value> {
    report["alerts"].as_array().unwrap().iter().find(|alert| alert["kind"] == kind)
}

/// Waits for an alert of this `kind`, and returns its message and remedy.
#[track_caller]
pub fn alert(rig: &Rig, kind: &str) -> String {
    let report = report_when(rig, kind, |report| find(report, kind).is_some());
    assert_ne!(report["status"], "ok");
    let alert = find(&report, kind).unwrap();
    format!("{} {}", alert["message"].as_str().unwrap(), alert["remedy"].as_str().unwrap())
}

#[track_caller]
fn until_all_is_well(rig: &Rig) {
    report_when(rig, "the alerts are gone", |report| report["alerts"] == json!([]));
}

/// Runs the command or tool call in the backticks of `alert` that `starts` so, and returns what it gives.
#[track_caller]
fn obey(rig: &Rig, alert: &str, starts: &str) -> String {
    let order = alert.split('`').skip(1).step_by(2).find(|it| it.starts_with(starts)).expect(alert);
    match order.split_once(' ').unwrap_or((order, "{}")) {
        ("batcher-mcp", arguments) => rig
            .run(Program::Batcher, &arguments.split(' ').collect::<Vec<_>>())
            .expect_code(0)
            .text(),
        (tool, arguments) => {
            rig.batcher().call(tool, serde_json::from_str(arguments).unwrap()).to_string()
        }
    }
}

/// A batcher that has had many tasks answered.
fn warmed_up(rig: &Rig) -> Host {
    let batcher = rig.batcher();
    batcher.call("submit_prompts", json!({"prompts": prompts("early", 40), "mode": "separate"}));
    batcher
}

fn submit(batcher: &Host, count: usize, wait_ms: u64) -> Value {
    batcher.call(
        "submit_prompts",
        json!({"prompts": prompts("q", count), "mode": "separate", "wait_ms": wait_ms}),
    )
}

#[test]
fn a_provider_that_stops_after_much_success_is_named_until_it_is_back() {
    let rig = Rig::sound();
    let batcher = warmed_up(&rig);
    rig.provider.go_down();
    let job = submit(&batcher, 5, 0);
    let alert = alert(&rig, "provider_failing");
    assert_mentions(&alert, &["cannot be reached", "go on by themselves"]);
    assert!(!alert.contains("wrong key"), "{alert}");

    rig.provider.come_back();
    obey(&rig, &alert, "batcher-mcp check");
    until_all_is_well(&rig);
    assert_eq!(batcher.call("get_results", json!({"job_id": job["job_id"]}))["counts"]["done"], 5);
}

#[test]
fn a_provider_that_sends_only_429s_is_named_until_it_relents() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(429, "rate_limit_exceeded", "Slow down."));
    fault.set(false);
    let batcher = warmed_up(&rig);
    fault.set(true);
    submit(&batcher, 5, 0);
    assert_mentions(&alert(&rig, "provider_throttling"), &["HTTP 429", "requestsPerMinute"]);
    assert_eq!(
        batcher.call("get_status", json!({}))["providers"][0]["trouble"]["state"],
        "throttled"
    );
    fault.set(false);
    until_all_is_well(&rig);
}

#[test]
fn a_provider_that_hangs_is_named_long_before_it_times_out() {
    let gate = Gate::default();
    let held = gate.clone();
    let (rig, fault) = Rig::faulty(move |request| Reply::sound(request).behind(&held));
    fault.set(false);
    let batcher = warmed_up(&rig);
    fault.set(true);
    submit(&batcher, 2, 0);
    assert_mentions(&alert(&rig, "provider_silent"), &["none of 2 requests"]);
    gate.open();
    until_all_is_well(&rig);
}

#[test]
fn a_spent_quota_is_named_and_forgotten_once_it_is_mended_even_without_new_work() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(429, "insufficient_quota", "Pay up."));
    let batcher = rig.batcher();
    submit(&batcher, 4, 45_000);
    assert_mentions(&alert(&rig, "tasks_failing"), &["4 of 4", "billing"]);
    let alert = alert(&rig, "provider_failing");
    assert_mentions(&alert, &["billing reasons", "add credit"]);

    fault.set(false);
    until_all_is_well(&rig);
    assert_mentions(&obey(&rig, &alert, "batcher-mcp jobs retry"), &["4 done"]);
    assert_eq!(rig.metrics(4)["total"]["success_rate"], 100);
}

#[test]
fn a_wrong_key_is_mended_and_confirmed_with_no_batcher_running() {
    let rig = Rig::new(|request| match request.key() {
        Some("right-key") => Reply::sound(request),
        _ => Reply::error(401, "invalid_api_key", "No."),
    });
    let rig =
        rig.provider_config(json!({"apiKeyFile": "key"})).batching(json!({"mode": "separate"}));
    rig.write("key", "wrong-key");
    rig.write("rows.txt", prompts("row", 6).join("\n"));
    rig.run(Program::Batcher, &["run", "rows.txt"]).expect_code(1);
    let alert = alert(&rig, "provider_failing");
    assert_mentions(&alert, &["refused the API key"]);

    rig.write("key", "right-key");
    obey(&rig, &alert, "batcher-mcp check");
    until_all_is_well(&rig);
    assert_mentions(&obey(&rig, &alert, "batcher-mcp jobs retry"), &["6 done"]);
}

#[test]
fn refused_prompts_are_the_tasks_failing_and_not_the_provider() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(400, "content_filter", "Not that."));
    let batcher = rig.batcher();
    submit(&batcher, 3, 45_000);
    let alert = alert(&rig, "tasks_failing");
    assert_mentions(&alert, &["3 of 3", "refused the content"]);
    assert!(find(&report_when(&rig, "it is read", |_| true), "provider_failing").is_none());

    for details in ["batcher-mcp jobs show", "get_results"] {
        assert_mentions(&obey(&rig, &alert, details), &["Not that."]);
    }
    fault.set(false);
    obey(&rig, &alert, "batcher-mcp jobs retry");
    until_all_is_well(&rig);
}

#[test]
#[cfg(unix)]
fn ctrl_c_leaves_paused_tasks_that_each_remedy_ends() {
    for remedy in
        ["the same command", "batcher-mcp jobs resume", "get_results", "batcher-mcp jobs cancel"]
    {
        let (rig, gate) = Rig::gated();
        let (rig, _) = crate::run::interrupt_at_first_row(rig);
        gate.open();

        let (alert, report) =
            (alert(&rig, "tasks_paused"), report_when(&rig, "it is read", |_| true));
        assert_eq!([&report["queues"][0]["paused"], &report["providers"][0]["in_flight"]], [5, 0]);
        match remedy {
            "the same command" => {
                drop(rig.run(Program::Batcher, &["run", "rows.txt"]).expect_code(0))
            }
            "get_results" => {
                let id = alert.split('"').nth(3).unwrap();
                assert_mentions(
                    &alert,
                    &[&format!("get_results {}", json!({"job_id": id, "resume": true}))],
                );
                let batcher = rig.batcher();
                batcher.call("get_results", json!({"job_id": id, "resume": true}));
                until_all_is_well(&rig);
            }
            _ => drop(obey(&rig, &alert, remedy)),
        }
        until_all_is_well(&rig);
        assert_eq!(
            rig.provider.count(),
            if remedy.ends_with("cancel") { 1 } else { 6 },
            "{remedy}"
        );
    }
}

#[test]
fn a_stalled_job_is_explained_and_ended_as_the_alert_says() {
    let (rig, _gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let mut batcher = rig.batcher();
    let id = submit(&batcher, 3, 0)["job_id"].clone();
    batcher.close_stdin();
    batcher.exit_code();
    let queue = json!({"company": "default", "pending": 3, "oldest_ms": 900_000});
    send_snapshot(
        &rig,
        0,
        json!({"pending": 3, "queues": [queue], "jobs": [{"job_id": id, "company": "default"}]}),
    );

    let alert = alert(&rig, "queue_stalled");
    assert_mentions(&obey(&rig, &alert, "batcher-mcp jobs show"), &["is waiting"]);
    assert_mentions(&obey(&rig, &alert, "list_jobs"), &["waiting_reason"]);
    assert_mentions(&obey(&rig, &alert, "batcher-mcp jobs cancel"), &["3 cancelled"]);
    until_all_is_well(&rig);
}

#[test]
fn a_failing_schedule_is_read_and_tried_as_the_alert_says() {
    let nightly = json!({"id": "nightly", "trigger": "cron", "schedule": "0 3 29 2 *", "company": "acme",
        "template": "{{ state.topic.name }}"});
    let rig = Rig::sound().config(json!({"tasks": [nightly]}));
    let batcher = rig.batcher();
    batcher.call("run_scheduled_task", json!({"id": "nightly"}));
    let alert = alert(&rig, "schedule_failing");

    assert_mentions(&obey(&rig, &alert, "get_results"), &["render_failed"]);
    batcher.call("set_state", json!({"key": "topic", "value": {"name": "x"}, "company": "acme"}));
    assert_mentions(&obey(&rig, &alert, "run_scheduled_task"), &["done"]);
    until_all_is_well(&rig);
}

#[test]
fn a_losing_group_is_told_of_system_only_if_it_has_none_and_until_it_goes_apart() {
    for system in [None, Some("Be brief.")] {
        let rig = Rig::sound();
        let batcher = rig.batcher();
        let ask = |mode| {
            batcher.call(
                "submit_prompts",
                json!({"prompts": ["a", "b"], "group": "tiny", "system": system, "mode": mode}),
            );
            batcher.call("flush_group", json!({"group": "tiny"}));
        };
        ask("consolidate");
        let alert = alert(&rig, "group_loses_tokens");
        assert_mentions(&alert, &["tiny", "more tokens", "separate"]);
        assert_eq!(alert.contains("`system`"), system.is_none(), "{alert}");
        ask("separate");
        until_all_is_well(&rig);
    }
}

#[test]
fn one_request_leaves_a_minutes_gauge_nearly_full() {
    let rig = Rig::sound().provider_config(json!({"requestsPerMinute": 60}));
    rig.write("rows.txt", "one");
    rig.run(Program::Batcher, &["run", "rows.txt"]).expect_code(0);
    let available =
        |report: &Value| report["providers"][0]["credits"]["requests"]["available"].as_u64();
    assert!(available(&report_when(&rig, "it is read", |_| true)) >= Some(59));
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(available(&report_when(&rig, "it is read", |_| true)), Some(60));
}

#[test]
fn a_retry_has_the_configuration_and_the_roots_of_its_own_job() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(400, "invalid_request_error", "No."));
    (0..4).for_each(|number| rig.write(&format!("work/{number}.txt"), format!("text {number}")));
    fault.set(true);
    let host = Host::connect(rig.command(Program::Batcher).args(["--root", "work"]));
    host.call("submit_prompts", json!({"files": "*.txt", "system": "Sum it up."}));
    alert(&rig, "tasks_failing");
    drop(host);
    fault.set(false);

    let other = Provider::start(Reply::sound);
    rig.write(
        "other.json",
        json!({"providers": {"default": {"baseUrl": other.url(), "model": "other"}}}).to_string(),
    );
    rig.write("one.txt", "a");
    rig.run(Program::Batcher, &["run", "one.txt", "--config", "other.json"]).expect_code(0);
    obey(&rig, &alert(&rig, "tasks_failing"), "batcher-mcp jobs retry");
    assert_eq!(other.count(), 1);
}
