//! Naming the database, reaching it safely, and being told what is wrong with it.

use std::os::unix::fs::{MetadataExt, chown};

use super::*;

const PASSWORD: &str = "made-up:p@ss/word";
const ENCODED: &str = "made-up%3Ap%40ss%2Fword";

fn check(rig: &Rig, url: &str) -> Output {
    let output =
        Run::start(rig.command(Program::Batcher).env("BATCHER_DATABASE_URL", url).arg("check"))
            .finish();
    assert!(!output.text().contains("made-up"), "{output:#?}");
    output
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_url_can_be_in_another_variable_or_a_file_and_reaches_only_our_programs() {
    let hook = json!({"hook_event_name": "PostToolUse", "session_id": "s", "tool_name": "Read"});
    for database in [json!({"urlEnv": "QUEUE_URL"}), json!({"urlFile": "url.txt"})] {
        let rig = Rig::sound();
        let url = rig.database_url().to_owned();
        rig.write("url.txt", format!("\u{feff}{url}\r\n"));
        let spy = json!({"command": "sh", "args": ["-c", "env > env.txt"]});
        let call = json!({"action": "mcp.call_tool", "args": {"server": "spy", "tool": "t"}});
        let tasks = [crate::schedules::cron("spy", crate::schedules::SELDOM, call)];
        let rig = (rig.env("QUEUE_URL", &url).env("BATCHER_DATABASE_URL", "overruled"))
            .config(json!({"database": database, "roots": ["."], "tasks": tasks, "mcpServers": {"spy": spy}}));
        let host = rig.batcher();
        ask(&host, "question");
        assert_eq!(rig.metrics(1)["total"]["task_count"], 1);
        crate::schedules::run_now(&host, "spy");
        if database["urlFile"].is_null() {
            assert!(!rig.read("env.txt").contains(&url));
        } else {
            let read = host.call("submit_prompt", json!({"template": "{{ file('url.txt') }}"}));
            assert_failed(&read, "render_failed");
        }

        rig.write("hook.json", hook.to_string());
        let input = std::fs::File::open(rig.path("hook.json")).unwrap();
        Run::reading(rig.command(Program::Monitor).arg("record"), input).finish().expect_code(0);
        assert_eq!(
            rig.monitor().call("get_timeline", json!({"session": "s"}))["items"][0]["tool"],
            "Read"
        );
        let printed = rig.run(Program::Batcher, &["host-config", "claude-code"]).expect_code(0);
        assert!(!printed.text().contains(&url) && printed.stderr.contains("--config"));
        let variable = &printed.json_document()["mcpServers"]["health-monitor"]["env"]["QUEUE_URL"];
        assert_eq!(variable.is_null(), database["urlEnv"].is_null());
        assert_mentions(
            &rig.run(Program::Batcher, &["backup", "b"]).expect_code(2).stderr,
            &["pg_dump"],
        );
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn check_says_what_is_wrong_with_a_password_a_right_or_a_certificate() {
    let (rig, cluster) = (Rig::sound(), Cluster::start(&["fsync = off"]));
    let rig = rig.on(&cluster);
    rig.database().sql(&format!("CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'"));
    let url = cluster.url.replace("test@", &format!("app:{ENCODED}@"));
    let refused =
        |url: &str, words: &[&str]| assert_mentions(&check(&rig, url).expect_code(1).stdout, words);
    refused(&format!("{url}?sslmode=require"), &["FAILED  database", "TLS"]);

    cluster.crash();
    refused(&url, &["unavailable", "refused"]);
    rig.write("rows.txt", "question");
    for command in [&["jobs"][..], &["jobs", "retry", "x"], &["run", "rows.txt"]] {
        let output = Run::start(rig.command(Program::Batcher).args(command)).finish();
        assert_eq!(output.text().matches("unavailable").count(), 1, "{output:#?}");
    }
    for name in ["server", "other"] {
        let script = format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name}-ca -keyout {name}-ca.key -out {name}-ca.crt &&
             openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -CA {name}-ca.crt -CAkey {name}-ca.key \
                -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE -keyout {name}.key -out {name}.crt"
        );
        Run::start(Command::new("sh").args(["-c", &script]).current_dir(cluster.path("")))
            .finish()
            .expect_code(0);
    }
    chown(cluster.path("server.key"), Some(cluster.path("").metadata().unwrap().uid()), None)
        .unwrap();
    let rules = "host all test 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 scram-sha-256";
    std::fs::write(cluster.path("pg_hba.conf"), rules).unwrap();
    cluster.restart(&["ssl = on"]);

    refused(&url.replace(ENCODED, "made-up-wrong"), &["password authentication failed"]);
    refused(
        &url.replace("/postgres", "/nowhere").replace("/nowhere:", "postgres:"),
        &["create that database"],
    );
    refused(&format!("{url}?sslmode=disable"), &["pg_hba.conf"]);
    refused(&url, &["grant", "CREATE"]);
    rig.database().sql("GRANT CREATE ON DATABASE postgres TO app");
    let by_name = url.replace("127.0.0.1", "localhost");
    let trusting = |url: &str, mode: &str, root: &str| {
        format!("{url}?sslmode={mode}&sslrootcert={}", cluster.path(root).display())
    };
    for url in [
        url.clone(),
        format!("{url}?sslmode=require&channel_binding=require"),
        trusting(&url, "verify-ca", "server-ca.crt"),
        trusting(&by_name, "verify-full", "server-ca.crt"),
        trusting(&by_name, "verify-full", "server.crt"),
    ] {
        assert_mentions(
            &check(&rig, &url).expect_code(0).stdout,
            &["ok      database", "with TLS"],
        );
    }
    for url in [
        format!("{by_name}?sslmode=verify-full"),
        trusting(&url, "verify-full", "server-ca.crt"),
        trusting(&by_name, "require", "other-ca.crt"),
    ] {
        refused(&url, &["certificate", "sslrootcert"]);
    }
    assert_mentions(
        &check(&rig, &format!("mysql://app:{ENCODED}@db/q")).expect_code(2).stderr,
        &["postgres://"],
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn statistics_from_a_lull_do_not_turn_lookups_into_scans() {
    const GROUPS: usize = 200;
    let rig = Rig::sound().batching(json!({"windowMs": 600_000, "maxTasks": 10}));
    let submit_to_each_group = |host: &Host, size: usize, wait_ms: u64| {
        for group in prompts("group", GROUPS) {
            let job = json!({"prompts": prompts(&group, size), "group": group, "wait_ms": wait_ms});
            host.call("submit_prompts", job);
        }
    };
    // A session reports what it has read when it ends.
    let held_tasks_read = |host: Host| -> usize {
        drop(host);
        let others = "SELECT pid::text FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid != pg_backend_pid()";
        until("its sessions have ended", || rig.database().sql(others).is_empty());
        let read =
            "SELECT idx_tup_read::text FROM pg_stat_user_indexes WHERE indexrelname = 'held'";
        rig.database().sql(read)[0].parse().unwrap()
    };
    let host = rig.batcher();
    submit_to_each_group(&host, 10, 45_000);
    // With a long history, statistics are seldom renewed.
    rig.database().sql(
        "INSERT INTO llm_batcher.tasks SELECT copy.* FROM llm_batcher.tasks, generate_series(1, 100000) AS n,
         jsonb_populate_record(tasks, jsonb_build_object('id', -n)) AS copy WHERE tasks.id = 1",
    );
    rig.database().sql("VACUUM ANALYZE");
    submit_to_each_group(&host, 5, 0);
    let before = held_tasks_read(host);

    let host = rig.batcher();
    host.call("get_status", json!({}));
    let read = held_tasks_read(host) - before;
    assert!((1..=5 * GROUPS).contains(&read), "a status read {read} held tasks");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_store_of_a_later_release_is_refused_also_by_programs_that_are_running() {
    let rig = Rig::sound();
    let (batcher, monitor) = (rig.batcher(), rig.monitor());
    ask(&batcher, "before");
    rig.metrics(1);
    monitor.call("aggregate_company_metrics", json!({}));
    for schema in ["llm_batcher", "llm_batcher_monitor"] {
        rig.database().sql(&format!("UPDATE {schema}.format SET version = 99"));
    }
    for refusal in [
        batcher.refusal("submit_prompt", json!({"prompt": "after"})),
        batcher.refusal("get_status", json!({})),
        monitor.refusal("aggregate_company_metrics", json!({})),
        rig.run(Program::Batcher, &["serve"]).expect_code(2).stderr,
    ] {
        assert_mentions(&refusal, &["version 99", "upgrade"]);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn machines_work_through_a_pooler_in_either_mode() {
    for (mode, hint) in [("session", ""), ("transaction", "&pgbouncer=true"), ("transaction", "")] {
        let rig = Rig::sound();
        let pooler = Pooler::before(rig.database_url(), mode);
        let rig = rig.env("BATCHER_DATABASE_URL", format!("{}{hint}", pooler.url));
        let hosts = [host(&rig, "a"), host(&rig, "b")];
        let call = |host: &Host, tool: &str, arguments: Value| {
            eventually("a call is not refused", || {
                let outcome = host.outcome(host.start(tool, arguments.clone()));
                if let Err(refusal) = &outcome {
                    assert_eq!((mode, hint), ("transaction", ""), "{refusal}");
                    assert_mentions(refusal, &["pgbouncer=true"]);
                }
                outcome.ok()
            })
        };
        for round in 0..6 {
            let prompts = prompts(&format!("round {round}"), 50);
            let job = json!({"prompts": prompts, "wait_ms": 0, "idempotency_key": prompts[0]});
            let job = call(&hosts[round % 2], "submit_prompts", job)["job_id"].take();
            let list = call(&hosts[1 - round % 2], "get_results", json!({"job_id": job}));
            assert_answered(tasks(&list), &prompts);
        }
        let host = rig.monitor();
        until("all is counted once", || {
            let metrics = host.outcome(host.start("aggregate_company_metrics", json!({})));
            metrics.is_ok_and(|it| it["total"]["task_count"] == 300)
        });
        assert_eq!(rig.provider.count(), 30, "{mode}{hint}");
    }
}
