//! Machines that die or are cut off, and a database that goes away.

use std::time::Instant;

use super::*;

/// Its first request is held until the gate opens, and then answered wrongly.
fn late_and_wrong() -> (Rig, Gate) {
    let gate = Gate::default();
    let held = gate.clone();
    (Rig::first(move |request| Reply::each(request, |_| "late".into()).behind(&held)), gate)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_machine_that_dies_or_is_cut_off_is_taken_over_and_records_nothing_when_it_returns() {
    let faults: [fn(&Host, &Link); 4] = [
        |host, _| process::signal(host.pid(), "KILL"),
        |_, link| link.go_down(),
        |_, link| link.freeze(),
        |_, link| link.trap("llm_batcher;", AtCommit::Freeze),
    ];
    let test = |number: usize| {
        let (rig, gate) = late_and_wrong();
        let (link, prompts) = (link(&rig), prompts("question", 10));
        let lost = Host::connect(&mut behind(&rig, "a", &link));
        let job = submit(&lost, &prompts);
        rig.provider.request(0);
        let survivor = host(&rig, "b");
        faults[number](&lost, &link);
        assert_job(&survivor, &job, &prompts);

        gate.open();
        link.come_back();
        if number > 0 {
            until_usable(&lost);
            ask(&lost, "back");
            assert_job(&lost, &job, &prompts);
        }
        let tasks = 10 + u64::from(number > 0);
        let total = &rig.metrics(tasks)["total"];
        assert_eq!(
            [&total["task_count"], &total["requests_total"]],
            [tasks, rig.provider.count() as u64]
        );
        assert_eq!(rig.monitor().call("get_health_report", json!({}))["retries"], 10);
    };
    std::thread::scope(|scope| {
        (0..faults.len()).for_each(|number| _ = scope.spawn(move || test(number)))
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn while_the_database_is_away_work_is_refused_and_afterwards_nothing_is_asked_twice() {
    let (rig, gate) = Rig::gated();
    let cluster = Cluster::start(&["fsync = off"]);
    let rig = rig.on(&cluster);
    rig.write("rows.txt", prompts("row", 10).join("\n"));
    let servers = ["a", "b"].map(|name| Served::spawn(&mut rig.machine(name, Program::Batcher)));
    let (session, started) = (Session::open(&servers[0], None, STATELESS), Instant::now());
    let waiting = session.start("submit_prompt", json!({"prompt": "waits", "wait_ms": 55_000}));
    let call =
        json!({"model": "default", "messages": [{"role": "user", "content": "calls"}]}).to_string();
    let calling = servers[1].send("POST /v1/chat/completions", &[], &call);
    let run = Run::start(rig.machine("c", Program::Batcher).args(["run", "rows.txt"]));
    until("all are in flight", || rig.provider.open() == 3);
    let impatient = session.start("submit_prompt", json!({"prompt": "hasty", "wait_ms": 3_000}));
    rig.provider.request(3);

    cluster.crash();
    gate.open();
    let longest = started.elapsed().as_millis() as u64 + 5_000;
    let refusal = session.refusal("submit_prompt", json!({"prompt": "refused"}));
    assert_mentions(&refusal, &["database is unavailable", "try again", "BATCHER_DATABASE_URL"]);
    servers[1].request("POST /v1/chat/completions", &[], &call).with_status(503);
    assert_mentions(&Session::result(impatient).to_string(), &["is queued", "get_results"]);
    let late = Served::spawn(&mut rig.machine("d", Program::Batcher));
    // Longer than a process may be silent.
    assert!(!within(ms(11_000), || servers
        .iter()
        .chain([&late])
        .any(|it| it.get("/health", None).status != 503)));

    cluster.restart(&[]);
    assert_answered(&[Session::finish(waiting)], &["waits"]);
    assert!(Exchange::read(calling).with_status(200).text().contains(&answer_to("calls")));
    assert_answered(&run.finish().expect_code(0).json_lines(), &prompts("row", 10));
    until("all are healthy", || {
        servers.iter().chain([&late]).all(|it| it.get("/health", None).status == 200)
    });
    assert_eq!(rig.metrics(13)["total"]["requests_total"], 4);
    let health = rig.monitor().call("get_health_report", json!({}));
    assert!(health["latency_ms"]["max"].as_u64().unwrap() < longest, "{health}");
    assert_eq!(rig.provider.count(), 4);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn after_a_failover_to_a_synchronous_standby_nothing_is_lost_or_asked_twice() {
    let (rig, gate) = Rig::gated();
    let primary = Cluster::start(&["fsync = off"]);
    let (rig, standby) = (rig.on(&primary), primary.standby());
    rig.database().sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
    rig.database().sql("SELECT pg_reload_conf()::text");
    until("it follows", || {
        rig.database().sql("SELECT sync_state FROM pg_stat_replication") == ["sync"]
    });
    let both = format!("{},{}", standby.address(), primary.address());
    let url =
        rig.database_url().replace(primary.address(), &both) + "&target_session_attrs=read-write";
    let rig = rig.env("BATCHER_DATABASE_URL", url);
    let (hosts, prompts) = (["a", "b"].map(|name| host(&rig, name)), prompts("question", 300));
    let job = submit(&hosts[0], &prompts);
    rig.provider.request(0);

    primary.crash();
    gate.open();
    assert_mentions(&hosts[1].refusal("submit_prompt", json!({"prompt": "no"})), &["unavailable"]);
    standby.promote();
    hosts.iter().for_each(until_usable);
    assert_job(&hosts[1], &job, &prompts);
    assert_eq!(rig.provider.texts().len(), 300);
    assert_eq!(rig.metrics(300)["total"]["task_count"], 300);
    assert!(hosts.iter().all(|host| !host.stderr().contains("replaced")));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_reply_is_lost_neither_loses_nor_doubles_a_task() {
    let rig = Rig::sound();
    let link = link(&rig);
    let host = Host::connect(&mut behind(&rig, "a", &link));
    let mut asked = 0;
    for fault in [AtCommit::CutBefore, AtCommit::CutAfter, AtCommit::DownAfter] {
        for strikes_answer in [false, true] {
            let prompt = format!("{fault:?} {strikes_answer}");
            link.trap(&if strikes_answer { answer_to(&prompt) } else { prompt.clone() }, fault);
            let call = host.start("submit_prompt", json!({"prompt": prompt, "stream": true}));
            until("it has sprung", || link.has_sprung());
            if fault == AtCommit::DownAfter {
                assert_mentions(
                    &host.refusal("submit_prompt", json!({"prompt": "no"})),
                    &["unavailable"],
                );
                link.come_back();
            }
            assert_answered(&[host.finish(call)], &[&prompt]);
            assert_eq!(column(&host.take_events(call), "text").concat(), answer_to(&prompt));
            asked += 1;
            assert_eq!(rig.provider.count(), asked, "{prompt}");
        }
    }
    let total = &rig.metrics(6)["total"];
    assert_eq!([&total["task_count"], &total["requests_total"]], [6, 6]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_credits_that_refill_during_a_slow_commit_make_no_second_burst() {
    let rig =
        Rig::sound().provider_config(json!({"requestsPerMinute": 1_200, "maxConcurrent": 64}));
    let link = link(&rig);
    let (host, prompts) = (Host::connect(&mut behind(&rig, "a", &link)), prompts("held up", 32));
    ask(&host, "first");
    // In a second the bucket fills with 16 requests: once now, and once while the link is frozen.
    std::thread::sleep(ms(1_000));
    link.trap("held up", AtCommit::Freeze);
    let call = host.start("submit_prompts", json!({"prompts": prompts, "mode": "separate"}));
    until("it has sprung", || link.has_sprung());
    std::thread::sleep(ms(1_000));
    let thawed_at = Instant::now();
    link.come_back();

    assert_answered(tasks(&host.finish(call)), &prompts);
    assert!(rig.provider.request(32).at > thawed_at + ms(600));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_caller_that_can_wait_no_longer_for_a_commit_is_told_to_repeat_its_key() {
    let rig = Rig::sound();
    let link = link(&rig);
    let host = Host::connect(&mut behind(&rig, "a", &link));
    let task = json!({"prompt": "in doubt", "idempotency_key": "once"});
    link.trap("in doubt", AtCommit::DownAfter);
    assert_mentions(
        &host.refusal("submit_prompt", task.clone()),
        &["may have taken effect", "idempotency_key"],
    );
    link.come_back();
    until_usable(&host);
    assert_answered(&[host.call("submit_prompt", task)], &["in doubt"]);
    assert_eq!(rig.provider.count(), 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_machine_that_returns_is_known_to_live_before_it_takes_any_work() {
    let rig = Rig::sound();
    let (link, _peer) = (link(&rig), host(&rig, "b"));
    let host = Host::connect(&mut behind(&rig, "a", &link));
    ask(&host, "before");
    let dead =
        || rig.database().sql("SELECT 'one' FROM llm_batcher.peers WHERE liveness = 'dead'").len();
    link.go_down();
    until("it is taken for dead", || dead() == 1);
    host.refusal("submit_prompt", json!({"prompt": "refused"}));
    link.come_back();
    until_usable(&host);
    assert_eq!(dead(), 0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_run_that_was_taken_for_dead_goes_on_when_it_returns() {
    let (rig, gate) = late_and_wrong();
    let (link, peer) = (link(&rig), host(&rig, "b"));
    rig.write("rows.txt", prompts("row", 10).join("\n"));
    let run = Run::start(behind(&rig, "a", &link).args(["run", "rows.txt"]));
    rig.provider.request(0);
    link.go_down();
    until("its job is paused", || peer.call("get_status", json!({}))["queues"][0]["paused"] == 10);
    gate.open();
    link.come_back();
    assert_answered(&run.finish().expect_code(0).json_lines(), &prompts("row", 10));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_store_that_is_set_back_or_dropped_is_noticed_and_work_goes_on() {
    for change in [
        "UPDATE llm_batcher.writers SET commits = 1",
        "DROP SCHEMA llm_batcher, llm_batcher_monitor CASCADE",
    ] {
        let rig = Rig::sound();
        let host = rig.batcher();
        ask(&host, "before");
        rig.metrics(1);
        rig.database().sql(change);
        ask(&host, "after");
        assert_mentions(
            &host.call("get_status", json!({}))["warnings"].to_string(),
            &["llm_batcher", "replaced"],
        );
        rig.metrics(1 + u64::from(change.starts_with("UPDATE")));
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn callers_who_wait_for_single_prompts_get_their_own_answers_through_cut_connections() {
    // With one slot, a machine often sends the prompt of the other's caller.
    let rig = Rig::sound().provider_config(json!({"maxConcurrent": 1}));
    let link = link(&rig);
    let hosts = ["a", "b"].map(|name| Host::connect(&mut behind(&rig, name, &link)));
    let ask_all = |host: &Host, caller: usize| {
        for (number, prompt) in prompts(&format!("caller {caller}"), 20).iter().enumerate() {
            let arguments = json!({"prompt": prompt, "idempotency_key": prompt});
            let call = || host.start("submit_prompt", arguments.clone());
            let first = call();
            if number % 5 == caller {
                link.cut();
            }
            let task = host
                .outcome(first)
                .unwrap_or_else(|_| eventually("the call is taken", || host.outcome(call()).ok()));
            assert_answered(&[task], &[prompt]);
        }
    };
    std::thread::scope(|scope| {
        for caller in 0..3 {
            let (ask_all, host) = (&ask_all, &hosts[caller % 2]);
            scope.spawn(move || ask_all(host, caller));
        }
    });
    assert_eq!(rig.metrics(60)["total"]["task_count"], 60);
    assert_eq!(rig.provider.count(), 60);
}
