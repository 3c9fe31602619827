//! One queue, one limit and one set of figures.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;
use crate::schedules::{EVERY_SECOND, cron, finished, lines};

#[test]
#[ignore = "needs PostgreSQL"]
fn three_servers_that_start_together_fill_one_batch_and_show_the_same_metrics() {
    let rig = Rig::sound();
    let servers = std::thread::scope(|scope| {
        let start = |name| {
            // Their roots differ, as their disks do.
            rig.write(&format!("{name}/notes/a.txt"), name);
            let mut command = rig.machine(name, Program::Batcher);
            scope.spawn(move || Served::spawn(command.args(["--root", &format!("{name}/notes")])))
        };
        ["a", "b", "c"].map(start).map(|it| it.join().unwrap())
    });
    let sessions = servers.each_ref().map(|server| Session::open(server, None, STATELESS));
    let prompts = prompts("question", 9);
    for (prompt, session) in prompts.iter().zip(sessions.iter().cycle()) {
        let task = match prompt.ends_with('4') {
            true => json!({"template": "{{ vars.text }}", "vars": {"text": prompt}, "group": "g"}),
            false => json!({"prompt": prompt, "group": "g"}),
        };
        session.call("submit_prompt", task);
    }
    assert_answered(tasks(&sessions[2].call("flush_group", json!({"group": "g"}))), &prompts);
    assert_eq!(rig.provider.count(), 1);

    rig.metrics(9);
    let reports = ["a", "b", "c"].map(|name| {
        Run::start(rig.machine(name, Program::Monitor).args(["report", "--json"]))
            .finish()
            .json_document()
    });
    assert_eq!(
        [&reports[0]["total"]["task_count"], &reports[0]["total"]["requests_total"]],
        [9, 1]
    );
    assert!(reports.iter().all(|report| *report == reports[0]), "{reports:?}");
    assert!(servers.iter().all(|server| !server.stderr().contains("ERROR")));
    assert!(!rig.path("a/data/batcher.db").exists() && !rig.path("a/data/monitor.db").exists());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn machines_whose_clocks_differ_by_hours_keep_one_limit_and_fire_a_schedule_once() {
    let limit = Limit::of_requests(10.0);
    let rig = Rig::new(move |request| match limit.take(1.0) {
        Ok(_) => Reply::sound(request),
        Err(_) => Reply::error(429, "rate_limit_exceeded", "Slow down."),
    });
    let tick = cron("tick", EVERY_SECOND, json!({"prompt": "tick", "outputFile": "ticks.jsonl"}));
    let rig = (rig.provider_config(json!({"requestsPerMinute": 600, "maxConcurrent": 8})))
        .config(json!({"tasks": [tick]}))
        .batching(json!({"mode": "separate"}));
    let clocks = [("a", "+0"), ("b", "+5h"), ("c", "-26h")];
    let hosts = clocks.map(|(name, offset)| {
        let config = format!("{name}/config.json");
        rig.write(&config, rig.read("config.json"));
        let mut batcher = rig.machine(name, Program::Batcher);
        batcher.env("BATCHER_CONFIG", rig.path(&config)).env("DONT_FAKE_MONOTONIC", "1");
        let script = format!("exec faketime -f {offset} \"$@\"");
        Host::connect(&mut process::through_shell(&script, &batcher))
    });
    let prompts = prompts("question", 15);
    let jobs = hosts.each_ref().map(|host| submit(host, &prompts));
    jobs.iter().for_each(|job| assert_job(&hosts[1], job, &prompts));
    assert_eq!(rig.provider.throttled(), 0);

    let fired = finished(&hosts[0], "tick", 4).len();
    let filed = eventually("each is filed", || {
        let files = clocks.iter().map(|(name, _)| format!("{name}/ticks.jsonl"));
        let all: Vec<Value> = files
            .filter(|file| rig.path(file).exists())
            .flat_map(|it| lines(&rig, &it, 0))
            .collect();
        (all.len() >= fired).then_some(all)
    });
    let seconds: BTreeSet<_> = column(&filed, "fired_at").into_iter().map(|at| &at[..19]).collect();
    assert_eq!(seconds.len(), filed.len(), "{filed:?}");
    rig.metrics(45);
    let mut report = rig.machine("c", Program::Monitor);
    report.args(["report", "--json", "--timeframe", "last_hour"]);
    let report = Run::start(&mut process::through_shell("exec faketime -f +9h \"$@\"", &report));
    assert!(
        report.finish().expect_code(0).json_document()["total"]["task_count"].as_u64() >= Some(45)
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn schedules_that_share_only_their_id_both_run() {
    let rig = Rig::sound();
    let _hosts = ["a", "b"].map(|name| {
        let mut config: Value = serde_json::from_str(&rig.read("config.json")).unwrap();
        config["tasks"] = json!([cron("digest", EVERY_SECOND, json!({"prompt": name}))]);
        rig.write(&format!("{name}.json"), config.to_string());
        Host::connect(
            rig.machine(name, Program::Batcher).env("BATCHER_CONFIG", format!("{name}.json")),
        )
    });
    let count = |name: &str| rig.provider.texts().iter().filter(|text| *text == name).count();
    until("both have run", || count("a") >= 3 && count("b") >= 3);
}

/// A machine with a file of its own.
fn with_plan(rig: &Rig, name: &str) -> Host {
    rig.write(&format!("{name}/notes/plan.txt"), format!("the plan of {name}"));
    Host::connect(rig.machine(name, Program::Batcher).args(["--root", &format!("{name}/notes")]))
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_retry_reads_the_files_of_the_machine_that_was_asked_first() {
    let refuses = AtomicBool::new(true);
    let rig = Rig::new(move |request| match refuses.fetch_xor(true, Relaxed) {
        true => Reply::error(400, "content_filter", "No."),
        false => Reply::sound(request),
    });
    let (mut first, second) = (with_plan(&rig, "a"), with_plan(&rig, "b"));
    let fail = |host: &Host| {
        let job = json!({"template": "{{ file(item.name) }}", "items": [{"name": "plan.txt"}]});
        let list = host.call("submit_prompts", job);
        assert_eq!(list["counts"]["failed"], 1);
        json!({"job_id": list["job_id"]})
    };
    let job = fail(&first);
    second.call("retry_job", job.clone());
    assert_answered(tasks(&second.call("get_results", job)), &["the plan of a"]);

    let job = fail(&first);
    first.kill();
    let refusal = eventually("its death is known", || {
        let listed = rig.database().sql("SELECT liveness FROM llm_batcher.peers");
        let live = listed.iter().filter(|liveness| *liveness == "live").count();
        (live == 1).then(|| second.refusal("retry_job", job.clone()))
    });
    assert_mentions(&refusal, &["another machine"]);
    assert_eq!(rig.provider.count(), 3);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_schedule_without_a_zone_fires_at_one_hour_everywhere() {
    let rig =
        Rig::sound().config(json!({"tasks": [cron("daily", "0 9 * * *", json!({"prompt": "p"}))]}));
    let [utc, tokyo] = ["UTC", "Asia/Tokyo"].map(|zone| {
        let host = Host::connect(rig.machine("a", Program::Batcher).env("TZ", zone));
        host.call("get_status", json!({}))["schedules"][0]["next_run"].take()
    });
    assert!(utc == tokyo && utc.as_str().unwrap().contains("T09:00"), "{utc} {tokyo}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_task_that_reads_a_file_waits_for_its_own_machine_and_others_do_not() {
    let rig = Rig::sound();
    let start = |name: &str| with_plan(&rig, name);
    let (mut first, second) = (start("a"), start("b"));
    let [file, plain] = [json!({"template": "{{ file('plan.txt') }}"}), json!({"prompt": "plain"})]
        .map(|mut task| {
            task["group"] = "g".into();
            json!({"ids": [first.call("submit_prompt", task)["id"]]})
        });
    first.kill();
    second.call("flush_group", json!({"group": "g", "wait_ms": 0}));
    assert_answered(tasks(&second.call("get_results", plain)), &["plain"]);
    let waiting = second.call("get_results", json!({"ids": file["ids"], "wait_ms": 0}));
    assert_mentions(column(tasks(&waiting), "waiting_reason")[0], &["that machine"]);

    let _again = start("a");
    assert_answered(tasks(&second.call("get_results", file)), &["the plan of a"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn any_text_comes_back_from_another_machine() {
    const ODD: &str = "a\0b\u{1}\u{1}\u{2}c ?1 $1 '; --\\ \u{10ffff}é";
    let rig = Rig::new(|request| Reply::text(format!("<{}>", request.prompt)));
    let (first, second) = (host(&rig, "a"), host(&rig, "b"));
    let mut random = fastrand::Rng::with_seed(1);
    let long: String = std::iter::repeat_with(|| random.alphanumeric()).take(960).collect();
    let name = format!("{long}{ODD}");
    first.call("set_state", json!({"company": name, "key": name, "value": {"text": ODD}}));
    let task = json!({
        "template": "{{ state[vars.key].text }}", "vars": {"key": name}, "mode": "separate", "system": ODD,
        "company": name, "group": name, "label": name, "agent": name, "idempotency_key": name,
    });
    let id = first.call("submit_prompt", task.clone())["id"].take();
    let flushed =
        second.call("flush_group", json!({"company": name, "group": name, "agent": name}));
    let found = second.call("get_results", json!({"company": name, "label": name}));
    for task in [&tasks(&flushed)[0], &tasks(&found)[0], &second.call("submit_prompt", task)] {
        assert_eq!(
            [&task["id"], &task["label"], &task["answer"]],
            [&id, &json!(name), &json!(format!("<{ODD}>"))]
        );
    }
    // A name that is refused reaches the timeline all the same.
    let refused: String =
        std::iter::repeat_with(|| random.char('\u{10000}'..'\u{1ffff}')).take(1_000).collect();
    first.refusal("submit_prompt", json!({"prompt": "p", "company": refused}));
    first.call("submit_prompt", json!({"prompt": "last"}));
    assert!(rig.metrics(2).to_string().contains(json!(name).to_string().as_str()));
}
