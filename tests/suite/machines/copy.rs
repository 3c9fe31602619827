//! `copy-to-database`.

use super::*;
use crate::upgrade::{
    FOLDER, RELEASES, assert_failures_keep_their_words, assert_guarantees_and_verdicts_are_kept,
    assert_whole, folder_of, kept, restored,
};

const COPY: [&str; 1] = ["copy-to-database"];

#[test]
#[ignore = "needs PostgreSQL"]
fn the_stores_of_every_release_are_whole_in_the_database() {
    for release in RELEASES {
        let rig = restored(release).on_postgres();
        let copied = rig.run(Program::Batcher, &COPY).expect_code(0);
        assert_mentions(
            &copied.text(),
            &["llm_batcher.tasks", "llm_batcher_monitor.rollups", "found equal"],
        );
        std::fs::remove_dir_all(rig.path("data")).unwrap();
        assert_whole(&rig);
    }
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

fn restored_from_dump(release: &str) -> Rig {
    let rig = restored(release).on_postgres();
    std::fs::remove_dir_all(rig.path("data")).unwrap();
    let dump = std::fs::read_to_string(kept(release).join("postgres.sql")).unwrap();
    let file = rig.path("dump.sql");
    std::fs::write(&file, dump.replace(FOLDER, &folder_of(&rig))).unwrap();
    let options = ["--quiet", "--set", "ON_ERROR_STOP=1", "--output", "/dev/null", "--file"];
    run(Command::new("psql").args(options).arg(file).arg(rig.database_url()));
    rig
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_database_of_a_release_opens_whole() {
    assert_whole(&restored_from_dump("918c193"));
    let changed = |changes: &[String]| {
        let rig = restored_from_dump("918c193");
        for change in changes {
            rig.database().sql(&format!("UPDATE llm_batcher.{change}"));
        }
        rig
    };
    assert_failures_keep_their_words(changed);
    assert_guarantees_and_verdicts_are_kept(changed);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn both_databases_have_the_same_tables_and_columns() {
    let rig = Rig::sound().on_sqlite();
    ask(&rig.batcher(), "question");
    rig.metrics(1);
    let rig = rig.on_postgres();
    rig.run(Program::Batcher, &["check"]).expect_code(0);
    for (file, schema) in [("batcher.db", "llm_batcher"), ("monitor.db", "llm_batcher_monitor")] {
        let db = crate::store_faults::open(&rig, file);
        let mut columns = db.prepare(
            "SELECT it.name || '.' || part.name FROM sqlite_schema AS it, pragma_table_info(it.name) AS part
             WHERE it.type = 'table' AND it.name NOT LIKE 'sqlite%' ORDER BY 1",
        ).unwrap();
        let in_file: Vec<String> =
            columns.query_map([], |row| row.get(0)).unwrap().flatten().collect();
        let in_database = rig.database().sql(&format!(
            "SELECT table_name || '.' || column_name FROM information_schema.columns WHERE table_schema = '{schema}'
             AND table_name NOT IN ('format', 'writers') AND column_name != 'rowid' ORDER BY 1"
        ));
        assert_eq!(in_file, in_database);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn nothing_is_copied_from_a_directory_in_use_or_damaged_or_into_a_database_with_work() {
    let rig = Rig::sound().on_sqlite();
    let refusal = |rig: &Rig, code| rig.run(Program::Batcher, &COPY).expect_code(code).stderr;
    assert_mentions(&refusal(&rig, 2), &["BATCHER_DATABASE_URL"]);
    let (mut host, prompts) = (rig.batcher(), vec!["a\0b\u{1}".to_owned(), "c".into()]);
    let job =
        host.call("submit_prompts", json!({"prompts": prompts, "group": "g", "mode": "separate"}))
            ["job_id"]
            .take();
    let rig = rig.on_postgres();
    assert_mentions(&refusal(&rig, 2), &["is running", "stop"]);
    host.kill();

    let db = crate::store_faults::open(&rig, "batcher.db");
    db.execute("UPDATE tasks SET crashes = 'none'", []).unwrap();
    assert_mentions(&refusal(&rig, 1), &["tasks", "damaged"]);
    assert_eq!(rig.database().sql("SELECT count(*)::text FROM llm_batcher.jobs"), ["0"]);
    db.execute("UPDATE tasks SET crashes = 0", []).unwrap();

    rig.run(Program::Batcher, &["check"]).expect_code(0);
    rig.run(Program::Batcher, &COPY).expect_code(0);
    assert_mentions(&refusal(&rig, 2), &["holds work already"]);
    let host = super::host(&rig, "b");
    host.call("flush_group", json!({"group": "g"}));
    assert_job(&host, &job, &prompts);
    assert_eq!(
        host.call("submit_prompt", json!({"prompt": "p", "group": "new", "company": "new"}))["status"],
        "queued"
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_dump_of_a_database_at_work_is_restored_as_the_manual_says() {
    let ((rig, gate), prompts) = (Rig::gated(), prompts("question\0", 30));
    let (mut old, dump) = (rig.batcher(), rig.path("batcher.dump"));
    let job = submit(&old, &prompts);
    rig.provider.request(0);
    let options = ["--format", "custom", "--schema", "llm_batcher*", "--file"];
    run(Command::new("pg_dump").args(options).arg(&dump).arg(rig.database_url()));

    let empty = Rig::sound();
    let url = empty.database_url();
    run(Command::new("pg_restore").args(["--no-owner", "--dbname", url]).arg(&dump));
    old.kill();
    gate.open();
    let rig = rig.env("BATCHER_DATABASE_URL", url);
    assert_job(&rig.batcher(), &job, &prompts);
    assert_eq!(rig.metrics(30)["total"]["task_count"], 30);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_copied_task_that_reads_a_file_stays_with_the_machine_that_copied_it() {
    let rig = Rig::sound().on_sqlite().config(json!({"roots": ["."]}));
    rig.write("plan.txt", "the plan");
    let task = json!({"template": "{{ file('plan.txt') }}", "group": "g"});
    let ids = json!([rig.batcher().call("submit_prompt", task)["id"]]);
    let rig = rig.on_postgres();
    assert_mentions(&rig.run(Program::Batcher, &["check"]).text(), &["copy-to-database"]);
    let rig = rig.on_postgres();
    rig.run(Program::Batcher, &COPY).expect_code(0);

    let other = host(&rig, "other");
    other.call("flush_group", json!({"group": "g", "wait_ms": 0}));
    let waiting = other.call("get_results", json!({"ids": ids, "wait_ms": 1_000}));
    assert_mentions(column(tasks(&waiting), "waiting_reason")[0], &["that machine"]);
    let _own = rig.batcher();
    assert_answered(tasks(&other.call("get_results", json!({"ids": ids}))), &["the plan"]);
}
