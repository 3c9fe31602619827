//! What a release has stored opens whole. `tests/stores` holds the stores that each release's own
//! programs wrote; `scripts/check-upgrade.sh` runs the tests here that need those programs.

use std::fs;
use std::path::{Path, PathBuf};

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::schedules::{SELDOM, cron, finished, run_now, status};
use crate::store_faults::open;

/// By their commits.
pub const RELEASES: [&str; 3] = ["30c0f46", "7fbf52e", "918c193"];
const STORES: [&str; 2] = ["batcher.db", "monitor.db"];
/// Stands for the configuration's folder in the keys of schedules.
pub const FOLDER: &str = "FOLDER";

pub fn kept(release: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("stores").join(release)
}

/// Tasks are bound to their provider's URL, so that stays the same and a proxy leads to the script.
fn rig(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Rig {
    let rig = Rig::new(script).on_sqlite();
    let proxy = rig.provider.url().trim_end_matches("/v1").to_owned();
    let notes = json!({"command": "no-such-server"});
    let export = json!({"action": "mcp.call_tool", "args": {"server": "notes", "tool": "export"}});
    let tasks =
        [cron("digest", SELDOM, json!({"prompt": "digest"})), cron("export", SELDOM, export)];
    rig.write("rows.txt", prompts("row", 25).join("\n"));
    rig.env("HTTP_PROXY", proxy)
        .provider_config(json!({"baseUrl": "http://provider.invalid/v1"}))
        .config(json!({"limits": {"retentionDays": 36_500}, "tasks": tasks, "mcpServers": {"notes": notes}}))
}

/// Refuses one prompt, and never answers another.
fn as_recorded(request: &Request) -> Reply {
    match request.prompt.as_str() {
        "refused" => Reply::error(400, "content_filter", "No."),
        "in flight" => Reply::sound(request).behind(&Gate::default()),
        _ => Reply::sound(request),
    }
}

fn finished_job() -> Value {
    json!({"prompts": prompts("finished", 250), "system": "Be brief.", "idempotency_key": "first"})
}

/// Runs the release's batcher, from the folder that RELEASED_PROGRAMS names.
fn released(rig: &Rig) -> std::process::Command {
    let folder = std::env::var_os("RELEASED_PROGRAMS").expect("run scripts/check-upgrade.sh");
    rig.command_at(&Path::new(&folder).join(Program::Batcher.name()))
}

/// Leaves some of everything in the stores, and returns the batcher with a request in flight.
fn fill(rig: &Rig) -> Host {
    Run::start(released(rig).args(["run", "rows.txt"])).finish().expect_code(0);
    let host = Host::connect(&mut released(rig));
    host.call("submit_prompts", finished_job());
    host.call("submit_prompt", json!({"prompt": "refused", "label": "refused"}));
    host.call("set_state", json!({"key": "world", "value": {"weather": "rain"}}));
    host.call("submit_prompts", json!({"prompts": prompts("waiting", 3), "group": "g"}));
    host.call(
        "submit_prompt",
        json!({"template": "It will {{ state.world.weather }}", "group": "g"}),
    );
    ["digest", "export"].into_iter().for_each(|id| drop(run_now(&host, id)));
    host.call("submit_prompt", json!({"prompt": "in flight", "label": "in flight", "wait_ms": 0}));
    until("it is in flight", || rig.provider.open() == 1);
    let monitor = rig.monitor();
    until("the monitor has it all", || {
        monitor.call("get_timeline", json!({}))["sessions"][0]["calls"] == 8
    });
    host
}

/// All that [`fill`] left is there, and what was finished is not paid for again.
pub fn assert_whole(rig: &Rig) {
    let timeline = rig.monitor().call("get_timeline", json!({}));
    assert_eq!(timeline["items"][0]["tool"], "submit_prompts");
    let (host, sent) = (rig.batcher(), rig.provider.count());

    let again = host.call("submit_prompts", finished_job());
    assert_eq!(
        (&again["counts"], &again["savings"]["requests_total"]),
        (&json!({"done": 250}), &json!(25))
    );
    assert_answered(&host.all_tasks(&again), &prompts("finished", 250));
    assert_failed(&tasks(&host.call("get_results", json!({"label": "refused"})))[0], "refused");
    assert_answered(&finished(&host, "digest", 1), &["digest"]);
    assert_failed(&finished(&host, "export", 1)[0], "action_failed");
    let last_runs = ["digest", "export"].map(|id| status(&host, id)["last_status"].clone());
    assert_eq!(last_runs, ["done", "failed"]);
    let in_flight = host.call("get_results", json!({"label": "in flight", "resume": true}));
    assert_answered(tasks(&in_flight), &["in flight"]);
    let waiting = [prompts("waiting", 3), vec!["It will rain".into()]].concat();
    assert_answered(tasks(&host.call("flush_group", json!({"group": "g"}))), &waiting);
    assert_eq!(rig.provider.count() - sent, 2);

    let total = &rig.metrics(283)["total"];
    assert_eq!([&total["task_count"], &total["requests_total"]], [283, 33]);
    assert_eq!(host.call("get_status", json!({}))["savings"]["requests_total"], 33);
    rig.run(Program::Batcher, &["check"]).expect_code(0);
}

fn rename_schedules(rig: &Rig, from: &str, to: &str) {
    let db = open(rig, "batcher.db");
    for (table, column) in [("schedules", "key"), ("firings", "schedule")] {
        let rename = format!("UPDATE {table} SET {column} = replace({column}, ?, ?)");
        db.execute(&rename, [from, to]).unwrap();
    }
}

pub fn folder_of(rig: &Rig) -> String {
    let config = rig.path("config.json").canonicalize().unwrap();
    config.to_str().unwrap().trim_end_matches("config.json").into()
}

pub fn restored(release: &str) -> Rig {
    let rig = rig(Reply::sound);
    for store in STORES {
        rig.write(&format!("data/{store}"), fs::read(kept(release).join(store)).unwrap());
    }
    rename_schedules(&rig, FOLDER, &folder_of(&rig));
    rig
}

/// The same after some `changes`, each of which is what follows `UPDATE`.
fn changed(release: &str, changes: &[String]) -> Rig {
    let rig = restored(release);
    for change in changes {
        open(&rig, "batcher.db").execute(&format!("UPDATE {change}"), []).unwrap();
    }
    rig
}

#[test]
fn the_stores_of_every_release_open_whole() {
    RELEASES.into_iter().for_each(|release| assert_whole(&restored(release)));
}

/// Messages as 918c193 stored them, each with its code and the cause that a list of jobs is to give.
const OLD_FAILURES: [[&str; 3]; 6] = [
    [
        "provider_error",
        "provider `p` failed (HTTP 500: SECRET (a); b: c); try again later",
        "provider `p` failed (HTTP 500); try again later",
    ],
    [
        "provider_error",
        "provider `p` timed out (after 10 min); try again",
        "provider `p` timed out; try again",
    ],
    [
        "quota_exhausted",
        "the job was stopped, as its requests were all refused: provider `p` refused (HTTP 402: SECRET); add credit",
        "provider `p` refused (HTTP 402); add credit",
    ],
    [
        "invalid_answer",
        "the answer is not one of the `choices`: \"SECRET\"; be clearer",
        "the answer is not one of the `choices`",
    ],
    [
        "invalid_answer",
        "the answer does not meet the `schema` (SECRET): \"SECRET\"; be clearer",
        "`jobs show` has its message",
    ],
    [
        "too_large",
        "the prompt needs about 9 tokens; shorten it",
        "the prompt needs about 9 tokens; shorten it",
    ],
];

/// `store` makes a rig whose old store has had these changes made to its tables.
pub fn assert_failures_keep_their_words(store: impl Fn(&[String]) -> Rig) {
    for [code, message, cause] in OLD_FAILURES {
        let rig = store(&[format!(
            "tasks SET error_code = '{code}', note = '{message}' WHERE label = 'refused'"
        )]);
        let host = rig.batcher();
        let list = host.call("get_results", json!({"label": "refused"}));
        assert_eq!(assert_failed(&tasks(&list)[0], code), message);
        let job = host.call("list_jobs", json!({"job_id": tasks(&list)[0]["id"]}));
        assert_eq!(job["jobs"][0]["failures"][0]["cause"], cause);
    }
}

#[test]
fn stored_failures_keep_their_words_and_their_causes_quote_nobody() {
    assert_failures_keep_their_words(|changes| changed("918c193", changes));
}

/// `store` makes a rig whose old store has had these changes made to its tables.
pub fn assert_guarantees_and_verdicts_are_kept(store: impl Fn(&[String]) -> Rig) {
    for (stage, status) in
        [(json!("certified"), "certified"), (json!({"alone": {"too_small": 90}}), "alone")]
    {
        let test = json!({"guarantee": {"target": 0.95, "stage": stage, "size": 5, "answers": 30},
            "cost": {"requests": 7.0, "tokens": 700.0}, "at_stake": {}});
        let old = r#""limit":null,"audited":0,"overturned":0,"inconsistent":0,"unsampled":0,"turn":0,"failed":0,"evidence":[0,0]"#;
        let halved = old.replacen("null", "2", 1).replace("[0,0]", "[20,13]");
        let rig = store(&[
            format!("jobs SET assurance = '{test}' WHERE finished_at IS NOT NULL"),
            r#"jobs SET counts = replace(counts, '"checks":null', '"checks":{"answers":250,"known":250,"by_batch_size":{}}')"#.into(),
            format!("model_profiles SET body = replace(body, '{old}', '{halved}')"),
        ]);
        let host = rig.batcher();
        let list = host.call("submit_prompts", finished_job());
        let guarantee = &list["guarantee"];
        assert_eq!(
            [
                &guarantee["target"],
                &guarantee["status"],
                &guarantee["batch_size"],
                &guarantee["test_requests"]
            ],
            [&json!(0.95), &json!(status), &json!(5), &json!(7)]
        );
        assert!(
            rig.stored("batcher.db").contains(r#""by_size":{"5":{"checked":20,"changed":13}}"#)
        );
    }
}

#[test]
fn stored_guarantees_and_the_audits_verdicts_are_kept() {
    assert_guarantees_and_verdicts_are_kept(|changes| changed("918c193", changes));
}

#[test]
fn run_reuses_the_answers_of_releases_since_format_2() {
    for release in &RELEASES[1..] {
        let rig = restored(release);
        let run = rig.run_rows(&["rows.txt"]).expect_code(0);
        assert_answered(&run.json_lines(), &prompts("row", 25));
        assert_eq!(rig.provider.count(), 0);
    }
}

#[test]
fn a_stuck_writer_that_blocks_the_migration_is_named_and_work_goes_on_after_it() {
    let rig = restored(RELEASES[0]);
    let lock = crate::store_faults::lock_store(&rig);
    let host = rig.batcher();
    assert_mentions(&host.refusal("get_status", json!({})), &["locked by"]);
    // Had the refusal taken as long as a write waits, this one would be refused too.
    let blocked = host.start("submit_prompt", json!({"prompt": "during"}));
    assert_mentions(&host.refusal("get_status", json!({})), &["locked by"]);
    drop(lock);
    assert_answered(&[host.finish(blocked)], &["during"]);
}

#[test]
fn a_connection_of_format_1_can_neither_renew_its_lease_nor_take_a_job_after_a_migration() {
    let rig = restored(RELEASES[0]);
    let old = open(&rig, "batcher.db");
    let writes = [
        "INSERT OR REPLACE INTO processes VALUES (1, 2, 'live')",
        "UPDATE meta SET unfinished = unfinished + 1",
    ];
    let writes = writes.map(|sql| old.prepare(sql).unwrap());
    rig.batcher().call("get_status", json!({}));
    for mut write in writes {
        assert_mentions(&write.execute([]).unwrap_err().to_string(), &["upgraded", "restart"]);
    }
}

#[test]
#[ignore = "needs the programs of a release"]
fn a_release_that_is_still_running_does_no_harm() {
    let (late, first) = (Gate::default(), std::sync::Once::new());
    let gate = late.clone();
    let rig = rig(move |request| match request.prompt.as_str() {
        "in flight" if first.is_completed() => Reply::sound(request),
        "in flight" => {
            first.call_once(|| ());
            Reply::text("too late").behind(&gate)
        }
        _ => as_recorded(request),
    });
    let old = fill(&rig);
    assert_whole(&rig);

    late.open();
    until("the old process has its reply", || old.stderr().contains("kept in memory"));
    let refusal = old.refusal("submit_prompt", json!({"prompt": "a"}));
    assert_mentions(&refusal.to_lowercase(), &["upgrade", "restart"]);
    drop(old);
    let host = rig.batcher();
    assert_answered(
        tasks(&host.call("get_results", json!({"label": "in flight"}))),
        &["in flight"],
    );
    assert_eq!(rig.metrics(283)["total"]["task_count"], 283);
}

#[test]
#[ignore = "writes to tests/stores, once for each release"]
fn record_the_stores_of_a_release() {
    let (rig, folder) = (rig(as_recorded), kept(&std::env::var("RELEASE").unwrap()));
    fill(&rig).kill();
    rename_schedules(&rig, &folder_of(&rig), FOLDER);
    fs::create_dir_all(&folder).unwrap();
    for store in STORES {
        open(&rig, store).execute("VACUUM INTO ?", [folder.join(store).to_str()]).unwrap();
        assert!(folder.join(store).exists());
    }
}
