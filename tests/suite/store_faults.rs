//! Stores that are locked, deleted, replaced, restored, damaged or old.

use std::fs;

use llm_batcher_tests::*;
use rusqlite::Connection;
use serde_json::json;

pub fn open(rig: &Rig, store: &str) -> Connection {
    Connection::open(rig.path("data").join(store)).unwrap()
}

/// Holds the write lock, as a peer does that is stuck in a transaction.
pub fn lock_store(rig: &Rig) -> Connection {
    let db = open(rig, "batcher.db");
    db.execute_batch("BEGIN IMMEDIATE").unwrap();
    db
}

fn ask(host: &Host, prompt: &str) {
    assert_answered(
        &[host.call("submit_prompt", json!({"prompt": prompt, "label": prompt}))],
        &[prompt],
    );
}

fn back_up(rig: &Rig, store: &str) {
    let backup = rig.path("backup.db");
    open(rig, store).execute("VACUUM INTO ?", [backup.to_str()]).unwrap();
}

#[test]
fn while_a_peer_keeps_the_write_lock_reads_answer_and_say_so_and_writes_wait() {
    let rig = Rig::sound().on_sqlite();
    let host = rig.batcher();
    ask(&host, "before");
    let lock = lock_store(&rig);
    let blocked = host.start("submit_prompt", json!({"prompt": "during"}));

    for reader in [&host, &rig.batcher()] {
        assert_answered(
            tasks(&reader.call("get_results", json!({"label": "before"}))),
            &["before"],
        );
        let warning = eventually("the status warns", || {
            reader.call("get_status", json!({}))["warnings"][0].as_str().map(String::from)
        });
        assert_mentions(&warning, &["batcher.db", "locked", "blocks all writes"]);
        #[cfg(target_os = "linux")]
        assert_mentions(&warning, &[&format!("process {}", std::process::id())]);
    }
    drop(lock);
    assert_answered(&[host.finish(blocked)], &["during"]);
    assert!(host.call("get_status", json!({}))["warnings"].is_null());
}

#[cfg(unix)]
#[test]
fn what_is_acknowledged_after_the_store_has_gone_is_in_the_new_one() {
    let removals: [fn(&Rig); 3] = [
        |rig| fs::rename(rig.path("data"), rig.path("moved")).unwrap(),
        |rig| fs::remove_file(rig.path("data/batcher.db")).unwrap(),
        |rig| fs::rename(rig.path("backup.db"), rig.path("data/batcher.db")).unwrap(),
    ];
    for remove in removals {
        let rig = Rig::sound().on_sqlite();
        let mut host = rig.batcher();
        ask(&host, "backed up");
        back_up(&rig, "batcher.db");
        let lost = host.call("submit_prompt", json!({"prompt": "lost"}));
        remove(&rig);

        host.call("submit_prompt", json!({"prompt": "after", "group": "g"}));
        let refusal = host.refusal("get_results", json!({"ids": [lost["id"]]}));
        let warnings = host.call("get_status", json!({}))["warnings"].to_string();
        [refusal, warnings].iter().for_each(|it| assert_mentions(it, &["deleted or replaced"]));
        host.kill();
        assert_answered(
            tasks(&rig.batcher().call("flush_group", json!({"group": "g"}))),
            &["after"],
        );
        rig.run(Program::Batcher, &["check"]).expect_code(0);
    }
}

#[cfg(unix)]
#[test]
fn counting_and_the_dashboard_go_on_in_a_monitor_store_that_was_deleted_or_replaced() {
    let rig = Rig::sound().on_sqlite();
    let (host, dashboard) = (rig.batcher(), Served::dashboard(&rig));
    let shown =
        || dashboard.get("/api/dashboard/metrics", None).json()["total"]["task_count"].clone();
    let count_up_to = |count: u64| {
        ask(&host, "one more");
        until(&format!("the dashboard shows {count}"), || shown() == count);
        // An event that is still in the outbox would be recorded in the next store too.
        let outbox = open(&rig, "batcher.db");
        until("the outbox is empty", || {
            !outbox.prepare("SELECT 1 FROM events").unwrap().exists([]).unwrap()
        });
    };
    count_up_to(1);
    count_up_to(2);
    back_up(&rig, "monitor.db");

    fs::remove_file(rig.path("data/monitor.db")).unwrap();
    assert_eq!(shown(), 0);
    count_up_to(1);

    fs::rename(rig.path("backup.db"), rig.path("data/monitor.db")).unwrap();
    assert_eq!(shown(), 2);
    count_up_to(3);
}

#[test]
fn tasks_count_after_the_store_is_restored_from_a_backup() {
    let rig = Rig::sound().on_sqlite();
    ask(&rig.batcher(), "first");
    back_up(&rig, "batcher.db");
    let host = rig.batcher();
    ask(&host, "second");
    rig.metrics(2);
    drop(host);

    fs::rename(rig.path("backup.db"), rig.path("data/batcher.db")).unwrap();
    let host = rig.batcher();
    ask(&host, "third");
    assert_eq!(rig.metrics(3)["total"]["task_count"], 3);
}

#[test]
fn check_finds_a_damaged_page_in_either_store() {
    for (store, table) in [("batcher.db", "tasks"), ("monitor.db", "rollups")] {
        let rig = Rig::sound().on_sqlite();
        rig.write("in.txt", "a\n");
        rig.run(Program::Batcher, &["run", "in.txt"]).expect_code(0);
        rig.run(Program::Batcher, &["check"]).expect_code(0);

        let (db, file) = (open(&rig, store), rig.path("data").join(store));
        let root = "SELECT rootpage FROM sqlite_schema WHERE name = ?";
        let page = db.query_one(root, [table], |row| row.get::<_, u32>(0)).unwrap() as usize;
        db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        drop(db);
        let mut bytes = fs::read(&file).unwrap();
        bytes[(page - 1) * 4_096..page * 4_096].fill(0xa5);
        fs::write(file, bytes).unwrap();

        let output = rig.run(Program::Batcher, &["check"]).expect_code(1);
        assert_mentions(&output.stdout, &[&format!("FAILED  {store}"), "damaged", "backup"]);
    }
}

#[test]
fn old_jobs_leave_no_text_behind_and_the_file_shrinks() {
    let rig = Rig::sound().on_sqlite();
    let host = rig.batcher();
    for number in 0..20 {
        let system = format!("{number} {}", "confidential ".repeat(15_000));
        host.call("submit_prompt", json!({"prompt": "a", "system": system}));
    }
    let stores = || {
        ["data/batcher.db", "data/batcher.db-wal"]
            .map(|it| fs::read(rig.path(it)).unwrap())
            .concat()
    };
    assert!(stores().len() > 3_000_000);

    let age = "UPDATE jobs SET finished_at = finished_at - 8 * 86400000";
    open(&rig, "batcher.db").execute(age, []).unwrap();
    until("the store has shrunk", || stores().len() < 1_000_000);
    assert!(!String::from_utf8_lossy(&stores()).contains("confidential"));
    ask(&host, "after");
}

#[test]
fn a_running_program_stops_writing_once_a_later_release_has_migrated_its_store() {
    let rig = Rig::sound().on_sqlite();
    let (host, monitor) = (rig.batcher(), rig.monitor());
    ask(&host, "before");
    rig.metrics(1);
    monitor.call("aggregate_company_metrics", json!({}));
    for store in ["batcher.db", "monitor.db"] {
        open(&rig, store).pragma_update(None, "user_version", 99).unwrap();
    }
    let words = ["format version 99", "upgrade"];
    assert_mentions(&host.refusal("submit_prompt", json!({"prompt": "a"})), &words);
    assert_mentions(&monitor.refusal("record_tool_call", json!({"tool": "Read"})), &words);
}
