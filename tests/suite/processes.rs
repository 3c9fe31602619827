//! Several copies on one data directory, and copies that die.

use llm_batcher_tests::*;
use serde_json::{Value, json};

#[test]
fn five_copies_started_together_share_one_batch() {
    let rig = Rig::sound().batching(json!({"maxTasks": 5}));
    let prompts = prompts("question", 5);
    let mut hosts: Vec<Host> =
        (0..5).map(|_| Host::spawn(&mut rig.command(Program::Batcher))).collect();
    let calls: Vec<Call> = (hosts.iter_mut().zip(&prompts))
        .map(|(host, prompt)| {
            host.greet("2025-11-25");
            host.start("submit_prompt", json!({"prompt": prompt, "group": "g", "wait_ms": 45_000}))
        })
        .collect();
    let results: Vec<Value> =
        hosts.iter().zip(calls).map(|(host, call)| host.finish(call)).collect();
    assert_answered(&results, &prompts);
    assert_eq!(rig.provider.batch_sizes(), [5]);
    assert_eq!(rig.metrics(5)["total"]["batched_prompts_total"], 5);
}

#[test]
fn repeated_kills_lose_no_acknowledged_task_and_count_none_twice() {
    let pause = |seed: usize, below| fastrand::Rng::with_seed(seed as u64).u64(..below);
    let rig =
        Rig::new(move |request| Reply::sound(request).then_pause(ms(pause(request.number, 40))))
            // Dead processes hold their slots until they are missed, and a takeover is an attempt.
            .provider_config(json!({"maxConcurrent": 200}))
            .batching(json!({"maxTasks": 4, "maxAttempts": 20}));
    let job = |name: &str, wait_ms| json!({"prompts": prompts(name, 20), "idempotency_key": name, "wait_ms": wait_ms});
    let mut acknowledged = Vec::new();
    for round in 0..12 {
        let mut host = rig.batcher();
        let name = format!("acknowledged {round}");
        acknowledged.push((host.call("submit_prompts", job(&name, 0)), name));
        host.start("submit_prompts", job(&format!("unheard {round}"), 0));
        std::thread::sleep(ms(pause(round, 20) * round as u64));
        host.kill();
    }

    let host = rig.batcher();
    for (round, (job_then, name)) in acknowledged.iter().enumerate() {
        let list = host.call("get_results", json!({"job_id": job_then["job_id"]}));
        assert_answered(tasks(&list), &prompts(name, 20));
        // A call that got no reply was stored whole or not at all, so repeating it is safe.
        let name = format!("unheard {round}");
        assert_answered(
            tasks(&host.call("submit_prompts", job(&name, 45_000))),
            &prompts(&name, 20),
        );
    }
    // Events arrive in order, so once this one shows, a duplicate would have shown too.
    host.call("submit_prompt", json!({"prompt": "last", "company": "marker"}));
    let monitor = rig.monitor();
    until("the last task is counted", || {
        let marker = monitor.call("aggregate_company_metrics", json!({"company": "marker"}));
        marker["total"]["task_count"] == 1
    });
    assert_eq!(rig.metrics(481)["total"]["task_count"], 481);
}

#[test]
fn a_living_peer_takes_over_a_dead_processs_request_but_not_its_stream() {
    let rig = Rig::new(|request| match request.number {
        0 | 1 => Reply::sound(request).then_wait(&Gate::default()),
        _ => Reply::sound(request),
    });
    let mut doomed = rig.batcher();
    doomed.start("submit_prompt", json!({"prompt": "plain", "label": "plain"}));
    doomed
        .start("submit_prompt", json!({"prompt": "streamed", "label": "streamed", "stream": true}));
    rig.provider.request(1);
    let peer = rig.batcher();
    doomed.kill();

    assert_answered(tasks(&peer.call("get_results", json!({"label": "plain"}))), &["plain"]);
    assert_failed(&tasks(&peer.call("get_results", json!({"label": "streamed"})))[0], "owner_lost");
    assert_eq!(rig.provider.count(), 3);
}

#[cfg(unix)]
#[test]
fn a_stopped_peer_is_taken_over_and_records_nothing_when_it_goes_on() {
    let gate = Gate::default();
    let late = gate.clone();
    let rig = Rig::first(move |_| Reply::text("too late").behind(&late));
    let (sleeper, peer) = (rig.batcher(), rig.batcher());
    peer.call("get_status", json!({}));
    let call = sleeper.start("submit_prompt", json!({"prompt": "a", "label": "a"}));
    rig.provider.request(0);
    // While the test holds the write lock, the sleeper cannot be stopped with it.
    let lock = crate::store_faults::lock_store(&rig);
    process::signal(sleeper.pid(), "STOP");
    drop(lock);

    assert_answered(tasks(&peer.call("get_results", json!({"label": "a"}))), &["a"]);
    gate.open();
    process::signal(sleeper.pid(), "CONT");
    assert_answered(&[sleeper.finish(call)], &["a"]);
    assert_answered(&[sleeper.call("submit_prompt", json!({"prompt": "b"}))], &["b"]);
    let total = &rig.metrics(2)["total"];
    assert_eq!([&total["task_count"], &total["requests_total"]], [2, 3]);
}

#[test]
fn a_request_that_keeps_killing_its_process_fails_and_its_neighbours_are_answered() {
    let is_fatal = |request: &Request| request.texts().contains(&"fatal".into());
    let rig = Rig::new(move |request| match is_fatal(request) {
        true => Reply::sound(request).behind(&Gate::default()),
        false => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let job = json!({"prompts": ["a", "fatal", "b"], "idempotency_key": "k", "wait_ms": 0});
    for crash in 1..=5 {
        let mut host = rig.batcher();
        host.call("submit_prompts", job.clone());
        until("it is sent", || {
            rig.provider.requests().iter().filter(|it| is_fatal(it)).count() == crash
        });
        host.kill();
    }
    let host = rig.batcher();
    let job = host.call("submit_prompts", job);
    let list = host.call("get_results", json!({"job_id": job["job_id"]}));
    let [a, fatal, b] = tasks(&list) else { panic!("{list}") };
    assert_answered(&[a.clone(), b.clone()], &["a", "b"]);
    assert_mentions(assert_failed(fatal, "internal_error"), &["died 5 times"]);
}

#[test]
fn tasks_survive_a_host_that_leaves() {
    let rig = Rig::first(|request| Reply::sound(request).behind(&Gate::default()));
    let host = rig.batcher();
    let running = host.call("submit_prompt", json!({"prompt": "running", "wait_ms": 0}));
    host.call("submit_prompt", json!({"prompt": "queued", "group": "g"}));
    rig.provider.request(0);
    drop(host);

    let host = rig.batcher();
    assert_answered(tasks(&host.call("flush_group", json!({"group": "g"}))), &["queued"]);
    assert_answered(
        tasks(&host.call("get_results", json!({"ids": [running["id"]]}))),
        &["running"],
    );
}

#[test]
fn a_process_with_another_key_does_not_send_a_peers_task() {
    let rig = Rig::sound().provider_config(json!({"apiKeyEnv": "KEY"}));
    let with_key = |key| Host::connect(rig.command(Program::Batcher).env("KEY", key));
    with_key("first-key").call("submit_prompt", json!({"prompt": "a", "group": "g"}));

    let stranger = with_key("second-key");
    assert_eq!(stranger.call("flush_group", json!({"group": "g", "wait_ms": 500}))["pending"], 1);
    assert_answered(
        tasks(&with_key("first-key").call("flush_group", json!({"group": "g"}))),
        &["a"],
    );
    assert_eq!((rig.provider.count(), rig.provider.request(0).key()), (1, Some("first-key")));
}

#[test]
fn work_goes_on_without_a_monitor_and_is_counted_when_one_is_back() {
    let rig = Rig::sound();
    let mut command = rig.command(Program::Batcher);
    let host = Host::connect(command.env("BATCHER_MONITOR", rig.path("absent")));
    let list = host.call("submit_prompts", json!({"prompts": ["a", "b"]}));
    assert_answered(tasks(&list), &["a", "b"]);
    assert!(!host.call("get_status", json!({}))["monitor"].is_null());
    drop(host);
    assert_eq!(rig.metrics(0)["total"]["task_count"], 0);

    let _host = rig.batcher();
    assert_eq!(rig.metrics(2)["total"]["task_count"], 2);
}
