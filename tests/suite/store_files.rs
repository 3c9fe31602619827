//! Nothing that a user can name opens a file of the stores: closing it would drop SQLite's locks.

use std::fs;
use std::os::unix::fs::symlink;

use llm_batcher_tests::*;
use serde_json::json;

use crate::schedules::{SELDOM, cron, finished, status};

const FILES: [&str; 7] = [
    "batcher.db",
    "batcher.db-wal",
    "batcher.db-shm",
    "batcher.lock",
    "monitor.db",
    "monitor.db-wal",
    "monitor.db-shm",
];

/// A batcher whose data directory lies under its root, with both stores open.
fn started(rig: &Rig) -> Host {
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "first"}));
    rig.metrics(1);
    host
}

/// The locks that `host` holds for as long as its store is open: on the file, and on the log's index.
#[track_caller]
fn assert_keeps_its_locks(host: &Host) {
    let (locks, pid) = (fs::read_to_string("/proc/locks").unwrap(), host.pid().to_string());
    let held = locks.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let starts: Vec<&str> =
        held.filter(|lock| lock[1] == "POSIX" && lock[4] == pid).map(|lock| lock[6]).collect();
    assert!(starts.contains(&"1073741826") && starts.contains(&"128"), "{locks}");
}

#[test]
fn no_tool_or_template_opens_a_store_by_any_path_or_link() {
    let rig = Rig::sound().on_sqlite().config(json!({"roots": ["."]}));
    let host = started(&rig);
    rig.write("data/mine.txt", "mine");
    rig.write("ignoring/skipped.txt", "skipped");
    symlink(rig.path("data/batcher.db-shm"), rig.path("ignoring/.gitignore")).unwrap();
    for name in FILES {
        let mut paths = vec![format!("data/{name}"), format!("soft-{name}.txt")];
        symlink(rig.path(&paths[0]), rig.path(&paths[1])).unwrap();
        if name != "batcher.lock" {
            paths.push(format!("hard-{name}.txt"));
            fs::hard_link(rig.path(&paths[0]), rig.path(&paths[2])).unwrap();
        }
        for path in paths {
            let template = json!({"template": "{{ file(vars.path) }}", "vars": {"path": path}});
            let task = host.call("submit_prompt", template);
            assert_mentions(assert_failed(&task, "render_failed"), &["is not a file under"]);
            let refusal = host.refusal("submit_prompts", json!({"items_file": path}));
            assert_mentions(&refusal, &["is not a file under"]);
        }
    }
    let all = host.call("submit_prompts", json!({"files": "**/*", "template": "{{ item.text }}"}));
    assert_eq!(column(tasks(&all), "label"), ["data/mine.txt"]);
    assert_keeps_its_locks(&host);
}

#[test]
fn no_watch_or_output_file_opens_a_store() {
    let tasks = json!([
        {"id": "watch", "trigger": "file-watch", "path": "notes", "template": "{{ vars.path }}"},
        cron("log", SELDOM, json!({"prompt": "a", "outputFile": "log.jsonl"})),
    ]);
    let rig = Rig::sound().on_sqlite().config(json!({"roots": ["."], "tasks": tasks}));
    fs::create_dir(rig.path("notes")).unwrap();
    let host = started(&rig);
    status(&host, "watch");
    for link in ["notes/link.txt", "log.jsonl"] {
        fs::hard_link(rig.path("data/batcher.db-shm"), rig.path(link)).unwrap();
    }
    rig.write("notes/saved.txt", "saved");
    let saved = rig.path("notes/saved.txt").canonicalize().unwrap();
    assert_answered(&finished(&host, "watch", 1), &[saved.to_str().unwrap()]);

    host.call("run_scheduled_task", json!({"id": "log"}));
    let problem = eventually("the output file is refused", || {
        status(&host, "log")["problem"].as_str().map(String::from)
    });
    assert_mentions(&problem, &["log.jsonl", "belongs to the stores"]);
    assert_keeps_its_locks(&host);
}

#[test]
fn run_neither_reads_nor_writes_a_store() {
    let rig = Rig::sound().on_sqlite();
    let host = started(&rig);
    rig.write("in.txt", "a\n");
    for link in ["link.txt", "out.csv.part"] {
        fs::hard_link(rig.path("data/batcher.db-shm"), rig.path(link)).unwrap();
    }
    for args in [
        &["link.txt"][..],
        &["in.txt", "--template-file", "link.txt"],
        &["in.txt", "--system-file", "data/batcher.db"],
        &["in.txt", "--schema", "link.txt"],
        &["in.txt", "--vars", "link.txt"],
        &["in.txt", "--output", "out.csv"],
    ] {
        let output = rig.run(Program::Batcher, &[&["run"], args].concat()).expect_code(2);
        assert_mentions(&output.stderr, &["belongs to the stores"]);
    }
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "last"}))], &["last"]);
}
