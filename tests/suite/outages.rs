//! Providers that stop answering, for a while or for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// A rig whose provider replies with `failure` while the flag is up.
fn failing(failure: fn() -> Reply) -> (Rig, Arc<AtomicBool>) {
    let is_down = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_down);
    (Rig::new(move |it| if flag.load(SeqCst) { failure() } else { Reply::sound(it) }), is_down)
}

fn overloaded() -> Reply {
    Reply::error(503, "server_error", "The engine is currently overloaded.")
}

/// A batcher whose provider has just answered.
fn warm(rig: &Rig) -> Host {
    let host = rig.batcher();
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "warm"}))], &["warm"]);
    host
}

fn start(host: &Host, prompts: &[String]) -> Value {
    host.call("submit_prompts", json!({"prompts": prompts, "wait_ms": 0}))["job_id"].clone()
}

fn trouble(host: &Host) -> Value {
    host.call("get_status", json!({}))["providers"][0]["trouble"].clone()
}

#[test]
fn an_outage_pauses_every_process_costs_no_attempt_and_says_what_and_since_when() {
    let (rig, is_down) = failing(overloaded);
    let (host, peer, prompts) = (warm(&rig), rig.batcher(), prompts("question", 300));
    is_down.store(true, SeqCst);
    let job = start(&host, &prompts);
    until("two probes", || rig.provider.requests().iter().filter(|it| it.is_probe()).count() >= 2);

    let sent = rig.provider.count();
    let late = peer.call("submit_prompt", json!({"prompt": "late", "wait_ms": 300}));
    let trouble_then = trouble(&peer);
    assert_eq!(trouble_then["state"], "down");
    let since = trouble_then["since"].as_str().unwrap();
    assert_mentions(
        late["waiting_reason"].as_str().unwrap(),
        &["outage", since, "503", "overloaded"],
    );
    assert!(rig.provider.requests()[sent..].iter().all(|it| it.is_probe()));

    is_down.store(false, SeqCst);
    let done = host.all_tasks(&host.call("get_results", json!({"job_id": job, "wait_ms": 30_000})));
    assert_answered(&done, &prompts);
    assert!(done.iter().all(|task| task["attempts"] == 1 && task["batch_size"] == 10));
    assert_eq!(trouble(&host), Value::Null);
}

#[test]
fn refused_connections_are_waited_out_and_run_says_so() {
    let rig = Rig::sound().batching(json!({"maxAttempts": 1}));
    drop(warm(&rig));
    rig.provider.go_down();
    let prompts = prompts("question", 50);
    rig.write("in.txt", prompts.join("\n"));
    let run = Run::start(rig.command(Program::Batcher).args(["run", "in.txt"]));
    let watcher = rig.batcher();
    until("the outage is known", || trouble(&watcher)["state"] == "down");
    std::thread::sleep(ms(4_000));

    rig.provider.come_back();
    let output = run.finish().expect_code(0);
    assert_answered(&output.json_lines(), &prompts);
    assert_mentions(&output.stderr, &["outage since", "cannot be reached"]);
}

#[test]
fn an_outage_that_outlasts_outage_ms_fails_what_waits_and_later_work_is_tried() {
    let (rig, is_down) = failing(overloaded);
    let rig = rig.provider_config(json!({"outageMs": 1_000}));
    let host = warm(&rig);
    is_down.store(true, SeqCst);
    let list = host.call("submit_prompts", json!({"prompts": prompts("question", 500)}));
    assert_eq!(list["counts"], json!({"failed": 500}));
    assert_mentions(
        assert_failed(&host.task_of(&list, 1), "provider_error"),
        &["had not answered", "503"],
    );
    assert_eq!(trouble(&host)["state"], "unusable");

    is_down.store(false, SeqCst);
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
}

#[test]
fn a_mistyped_url_is_not_waited_for() {
    let rig = Rig::sound();
    rig.provider.go_down();
    let host = rig.batcher();
    let list =
        host.call("submit_prompts", json!({"prompts": prompts("q", 5_000), "wait_ms": 20_000}));
    assert_eq!(list["counts"], json!({"failed": 5_000}));
    assert_mentions(assert_failed(&host.task_of(&list, 1), "provider_error"), &["baseUrl"]);
}

#[test]
fn a_task_that_alone_draws_a_500_fails_alone_though_the_provider_was_working() {
    let rig =
        Rig::new(|it| if it.prompt.contains("poison") { overloaded() } else { Reply::sound(it) });
    let (host, mut prompts) = (warm(&rig), prompts("question", 30));
    prompts.push("poison".into());
    prompts.rotate_right(5);
    let list = host.call("submit_prompts", json!({"prompts": prompts}));
    assert_eq!(list["counts"], json!({"done": 30, "failed": 1}));
    assert_failed(&tasks(&list)[4], "provider_error");

    assert_failed(&host.call("submit_prompt", json!({"prompt": "poison"})), "provider_error");
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
}

#[test]
fn a_silent_connection_is_dropped_but_a_slow_one_that_keeps_talking_is_not() {
    let silences: [fn(&Request) -> Reply; 2] = [
        |it| Reply::sound(it).behind(&Gate::default()),
        |_| Reply::text("half").then_wait(&Gate::default()),
    ];
    for silence in silences {
        let rig = Rig::first(silence).provider_config(json!({"idleTimeoutMs": 300}));
        let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
        assert_answered(&[task], &["a"]);
    }
    let slow = |_: &Request| {
        (0..20)
            .fold(Reply::model(), |it, _| it.then_pause(ms(250)).then_bytes(": thinking\n\n"))
            .then_text("late")
    };
    let rig = Rig::new(slow).provider_config(json!({"idleTimeoutMs": 4_000}));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
    assert_eq!((&task["answer"], rig.provider.count()), (&json!("late"), 1));
}

#[test]
fn a_proxys_404_is_an_outage_only_where_the_provider_was_working() {
    let (rig, is_down) =
        failing(|| Reply::empty(404, "text/plain").then_bytes("404 page not found"));
    is_down.store(true, SeqCst);
    assert_failed(&rig.batcher().call("submit_prompt", json!({"prompt": "a"})), "provider_error");
    assert_eq!(rig.provider.count(), 1);

    is_down.store(false, SeqCst);
    let (host, prompts) = (warm(&rig), prompts("question", 50));
    is_down.store(true, SeqCst);
    let job = start(&host, &prompts);
    until("two probes", || rig.provider.requests().iter().filter(|it| it.is_probe()).count() >= 2);
    is_down.store(false, SeqCst);
    assert_answered(
        tasks(&host.call("get_results", json!({"job_id": job, "wait_ms": 30_000}))),
        &prompts,
    );
}
