//! Scheduled tasks: definitions, the clock, and output files. Clock changes and long sleeps are
//! tested in simulated time, beside the code.

use std::time::{SystemTime, UNIX_EPOCH};

use llm_batcher_tests::*;
use serde_json::{Value, json};

pub const EVERY_SECOND: &str = "* * * * * *";
/// The next is a leap day away.
pub const SELDOM: &str = "0 0 29 2 *";

pub fn cron(id: &str, schedule: &str, rest: Value) -> Value {
    let mut task = json!({"id": id, "trigger": "cron", "schedule": schedule, "timezone": "UTC"});
    merge(&mut task, rest);
    task
}

pub fn prompt(id: &str, schedule: &str) -> Value {
    cron(id, schedule, json!({"prompt": id}))
}

/// The tasks of a schedule so far.
pub fn firings(host: &Host, id: &str) -> Vec<Value> {
    tasks(&host.call("get_results", json!({"label": id, "wait_ms": 0}))).to_vec()
}

/// The same, once `count` of them have finished.
#[track_caller]
pub fn finished(host: &Host, id: &str, count: usize) -> Vec<Value> {
    eventually(&format!("`{id}` has run {count} times"), || {
        let mut all = firings(host, id);
        all.retain(|task| task["status"] != "queued" && task["status"] != "running");
        (all.len() >= count).then_some(all)
    })
}

/// `null` if there is no such schedule.
pub fn status(host: &Host, id: &str) -> Value {
    let status = host.call("get_status", json!({}));
    let mut all = status["schedules"].as_array().unwrap().iter();
    all.find(|schedule| schedule["id"] == id).cloned().unwrap_or_default()
}

/// The whole lines of an `outputFile`, once it has `count`.
#[track_caller]
pub fn lines(rig: &Rig, name: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{name} has {count} lines"), || {
        let text = std::fs::read_to_string(rig.path(name)).ok()?;
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        (lines.len() >= count).then_some(lines)
    })
}

pub fn run_now(host: &Host, id: &str) -> Value {
    host.call("run_scheduled_task", json!({"id": id}))
}

fn seconds_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// An expression for that second, and no other within the hour.
fn only_at(second: u64) -> String {
    format!("{} {} * * * *", second % 60, second / 60 % 60)
}

/// Runs `attempt` with a moment that is soon, and again with more time if it says that the moment
/// came before it was ready.
pub fn with_a_moment<T>(attempt: impl Fn(&str, &dyn Fn() -> bool) -> Option<T>) -> T {
    let tries = [2, 5, 15, 40].into_iter().find_map(|lead| {
        let moment = seconds_now() + lead;
        attempt(&only_at(moment), &|| seconds_now() >= moment)
    });
    tries.expect("the machine is too slow")
}

#[test]
fn five_prompts_in_a_group_make_one_request_with_two_servers_and_an_action_beside_them() {
    let ids = ["a", "b", "c", "d", "e"];
    let (rig, hosts) = with_a_moment(|moment, has_come| {
        let shared = |id: &str, mut task: Value| {
            merge(&mut task, json!({"batchingGroup": "morning", "outputFile": "log.jsonl"}));
            cron(id, moment, task)
        };
        let mut tasks = ids.map(|id| shared(id, json!({"prompt": id}))).to_vec();
        let args = json!({"server": "monitor", "tool": "aggregate_company_metrics"});
        tasks.push(shared("act", json!({"action": "mcp.call_tool", "args": args})));
        let servers = json!({"monitor": {"command": Program::Monitor.path()}});
        // Without a window, only entering together keeps them together.
        let rig = Rig::sound().batching(json!({"windowMs": 0}));
        let rig = rig.config(json!({"tasks": tasks, "mcpServers": servers}));
        let hosts = [rig.batcher(), rig.batcher()];
        hosts.iter().for_each(|host| drop(status(host, "a")));
        (!has_come()).then_some((rig, hosts))
    });
    lines(&rig, "log.jsonl", 6);
    for id in ids {
        assert_answered(&firings(&hosts[1], id), &[id]);
    }
    let action = firings(&hosts[0], "act");
    assert_eq!(column(&action, "status"), ["done"]);
    assert_mentions(action[0]["answer"].as_str().unwrap(), &["companies"]);
    drop(hosts);
    assert_eq!(rig.provider.batch_sizes(), [5]);
    assert_eq!(lines(&rig, "log.jsonl", 6).len(), 6);
}

#[test]
fn a_firing_is_skipped_while_the_one_before_is_unfinished() {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"tasks": [prompt("tick", EVERY_SECOND)]}));
    let host = rig.batcher();
    until("a firing is skipped", || status(&host, "tick")["skipped"] != 0);
    let asked = host.call("run_scheduled_task", json!({"id": "tick", "wait_ms": 0}));
    assert_mentions(&asked["warnings"].to_string(), &["unfinished"]);
    assert_eq!(column(&firings(&host, "tick"), "id"), [&asked["id"]]);
    gate.open();
    assert_answered(&finished(&host, "tick", 2)[..2], &["tick", "tick"]);
}

#[test]
fn after_downtime_prompts_catch_up_once_and_actions_do_not_unless_told_otherwise() {
    let rig = with_a_moment(|moment, has_come| {
        let args = json!({"server": "monitor", "tool": "aggregate_company_metrics"});
        let tasks = json!([
            prompt("prompt", moment),
            cron("strict", moment, json!({"prompt": "strict", "catchUp": false})),
            cron("action", moment, json!({"action": "mcp.call_tool", "args": args})),
            cron(
                "eager",
                moment,
                json!({"action": "mcp.call_tool", "args": args, "catchUp": true})
            ),
        ]);
        let servers = json!({"monitor": {"command": Program::Monitor.path()}});
        let rig = Rig::sound().config(json!({"tasks": tasks, "mcpServers": servers}));
        status(&rig.batcher(), "prompt");
        (!has_come()).then(|| {
            until("the moment has passed", has_come);
            rig.write("scheduler.json", json!({"tasks": [prompt("new", moment)]}).to_string());
            rig
        })
    });
    for _ in 0..2 {
        let host = rig.batcher();
        finished(&host, "prompt", 1);
        finished(&host, "eager", 1);
        status(&host, "prompt");
        let runs =
            ["prompt", "eager", "strict", "action", "new"].map(|id| firings(&host, id).len());
        assert_eq!(runs, [1, 1, 0, 0, 0]);
    }
}

#[test]
fn a_schedule_can_be_run_now_and_its_last_and_next_runs_are_shown() {
    let options = json!({
        "template": "Greet {{ vars.who }}", "vars": {"who": "Ada"}, "system": "Be brief.",
        "company": "acme", "timezone": "Asia/Tokyo", "outputFile": "logs/out.jsonl",
    });
    let rig = Rig::sound().config(json!({"scheduledTasks": [cron("greet", SELDOM, options)]}));
    let host = rig.batcher();
    assert!(status(&host, "greet")["last_run"].is_null());
    let task = run_now(&host, "greet");
    assert_answered(std::slice::from_ref(&task), &["Greet Ada"]);
    assert_mentions(&rig.provider.request(0).system, &["Be brief."]);
    assert_eq!(lines(&rig, "logs/out.jsonl", 1)[0]["answer"], task["answer"]);
    let found = host.call("get_results", json!({"label": "greet", "company": "acme"}));
    assert_eq!(tasks(&found)[0]["id"], task["id"]);

    let shown = status(&host, "greet");
    assert_eq!((&shown["last_status"], &shown["last_task_id"]), (&json!("done"), &task["id"]));
    assert_mentions(shown["next_run"].as_str().unwrap(), &["-02-29T00:00:00+09:00"]);
    let check = rig.run(Program::Batcher, &["check"]).expect_code(0);
    assert_mentions(&check.stdout, &["schedule greet", "-02-29T00:00:00+09:00", "done"]);
    assert_mentions(&host.refusal("run_scheduled_task", json!({"id": "greed"})), &["`greet`"]);
}

#[test]
fn a_bad_definition_exits_2_naming_the_file_the_key_and_the_remedy() {
    let act = |server| json!({"prompt": null, "action": "mcp.call_tool", "args": {"server": server, "tool": "t"}});
    let watch =
        json!({"trigger": "file-watch", "schedule": null, "timezone": null, "path": "data/x"});
    for (patch, words) in [
        (json!({"schedule": "0 25 * * *"}), &["tasks[0].schedule", "hour", "0 to 23"][..]),
        (json!({"schedule": "0 0 30 2 *"}), &["schedule", "never"]),
        (json!({"timezone": "Mars/Olympus"}), &["timezone", "Europe/Berlin"]),
        (json!({"batchGroup": "g"}), &["batchGroup", "did you mean `batchingGroup`"]),
        (json!({"template": "t"}), &["exactly one"]),
        (json!({"prompt": " "}), &["prompt", "blank"]),
        (json!({"prompt": null, "template": "{{ oops"}), &["template", "correct"]),
        (json!({"priority": 11}), &["priority", "0 to 10"]),
        (json!({"provider": "other"}), &["provider", "default"]),
        (act("note"), &["args.server", "did you mean `notes`"]),
        (act("notes"), &["mcpServers.notes", "command"]),
        (watch, &["path", "data directory"]),
    ] {
        let mut task = prompt("job", SELDOM);
        merge(&mut task, patch);
        let rig = Rig::sound().config(json!({"mcpServers": {"notes": {"type": "http"}}}));
        rig.write("scheduler.json", json!({"tasks": [task]}).to_string());
        let output = rig.run(Program::Batcher, &[]).expect_code(2);
        assert_mentions(&output.stderr, &[&["scheduler.json"], words].concat());
    }
}

#[test]
fn edits_take_effect_and_a_broken_one_keeps_the_last_good_schedules() {
    let rig = Rig::sound().config(json!({"tasks": [prompt("both", SELDOM)]}));
    let host = rig.batcher();
    let warnings = || host.call("get_status", json!({}))["warnings"].to_string();
    let tasks = [prompt("added", EVERY_SECOND), cron("both", SELDOM, json!({"prompt": "loses"}))];
    rig.write("scheduler.json", json!({"tasks": tasks}).to_string());
    finished(&host, "added", 1);
    assert_answered(&[run_now(&host, "both")], &["both"]);

    rig.write("scheduler.json", json!({"tasks": [prompt("added", "0 25 * * *")]}).to_string());
    until("the edit is reported", || warnings().contains("hour"));
    finished(&host, "added", firings(&host, "added").len() + 1);
    assert_eq!(host.stderr().matches("is no hour").count(), 1);

    std::fs::remove_file(rig.path("scheduler.json")).unwrap();
    until("the schedule is gone", || status(&host, "added").is_null());
    assert_eq!(warnings(), "null");
}

#[test]
fn configurations_that_share_a_data_directory_keep_their_own_schedules() {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"tasks": [cron("job", EVERY_SECOND, json!({"prompt": "one"}))]}));
    rig.write("other/config.json", rig.read("config.json").replace("\"one\"", "\"two\""));
    let other =
        Host::connect(rig.command(Program::Batcher).args(["--config", "other/config.json"]));
    let _hosts = [rig.batcher(), other];
    let mut texts = [0, 1].map(|number| rig.provider.request(number).prompt.clone());
    texts.sort();
    assert_eq!(texts, ["one", "two"]);
    gate.open();
}

#[test]
fn an_outcome_is_written_by_the_process_that_outlives_the_one_that_fired() {
    let rig = Rig::first(|request| Reply::sound(request).behind(&Gate::default()));
    let task = cron("job", SELDOM, json!({"prompt": "job", "outputFile": "log.jsonl"}));
    let rig = rig.config(json!({"tasks": [task]}));
    let mut first = rig.batcher();
    first.call("run_scheduled_task", json!({"id": "job", "wait_ms": 0}));
    rig.provider.request(0);
    first.kill();
    let heirs = [rig.batcher(), rig.batcher()];
    lines(&rig, "log.jsonl", 1);
    drop(heirs);
    assert_answered(&lines(&rig, "log.jsonl", 1), &["job"]);
}

#[test]
fn an_outcome_waits_for_its_file_to_become_writable() {
    let task = cron("job", SELDOM, json!({"prompt": "job", "outputFile": "logs/out.jsonl"}));
    let rig = Rig::sound().config(json!({"tasks": [task]}));
    rig.write("logs", "a file in the folder's place");
    let host = rig.batcher();
    run_now(&host, "job");
    until("it is reported", || status(&host, "job")["problem"].to_string().contains("out.jsonl"));
    std::fs::remove_file(rig.path("logs")).unwrap();
    assert_answered(&lines(&rig, "logs/out.jsonl", 1), &["job"]);
}

#[test]
fn a_firing_without_a_provider_is_a_failed_task_that_says_so() {
    let tasks = [prompt("job", EVERY_SECOND)];
    let rig = Rig::sound().config(json!({"providers": null, "tasks": tasks}));
    let host = rig.batcher();
    assert_mentions(&host.refusal("run_scheduled_task", json!({"id": "job"})), &["provider"]);
    assert_mentions(assert_failed(&finished(&host, "job", 1)[0], "not_submitted"), &["provider"]);
}

#[cfg(unix)]
#[test]
fn serve_runs_schedules_without_a_host_and_finishes_its_requests_before_it_stops() {
    let (rig, gate) = Rig::gated();
    let task = cron("job", EVERY_SECOND, json!({"prompt": "job", "outputFile": "log.jsonl"}));
    let rig = rig.config(json!({"tasks": [task]}));
    let serving = Run::start(rig.command(Program::Batcher).arg("serve"));
    rig.provider.request(0);
    process::signal(serving.pid(), "TERM");
    gate.open();
    assert_eq!(serving.finish().expect_code(0).stdout, "");
    assert_answered(&lines(&rig, "log.jsonl", 1)[..1], &["job"]);
}
