//! No process outlives its host, and the monitor is kept alive until then.

use llm_batcher_tests::process::{children, is_alive, signal, through_shell};
use llm_batcher_tests::*;
use serde_json::json;

fn only_child(parent: u32) -> u32 {
    eventually("there is one child", || <[u32; 1]>::try_from(children(parent)).ok())[0]
}

#[track_caller]
fn assert_gone(pids: &[u32]) {
    until(&format!("{pids:?} have gone"), || !pids.iter().copied().any(is_alive));
}

/// Starts a batcher by a shell `script`, gives it a call that hangs, and lets its host `leave`.
#[track_caller]
fn nothing_outlives(script: &str, leave: impl FnOnce(&mut Host, Call)) {
    let rig = Rig::new(|request| match request.number {
        0 => Reply::sound(request),
        _ => Reply::sound(request).behind(&Gate::default()),
    });
    let mut host = Host::connect(&mut through_shell(script, &rig.command(Program::Batcher)));
    host.call("submit_prompt", json!({"prompt": "a"}));
    rig.metrics(1);
    // Longer than any test waits, so that nothing ends by itself.
    let hanging = host.start("submit_prompt", json!({"prompt": "b", "wait_ms": 3_600_000}));
    rig.provider.request(1);

    let child = only_child(host.pid());
    let family = [vec![host.pid(), child], children(child)].concat();
    assert_eq!(family.len(), if script == DIRECTLY { 2 } else { 3 }, "a monitor is among them");
    assert!(family.iter().copied().all(is_alive));
    leave(&mut host, hanging);
    assert_gone(&family);
}

const DIRECTLY: &str = r#"exec "$@""#;

#[test]
fn nothing_outlives_the_end_of_input() {
    nothing_outlives(DIRECTLY, |host, hanging| {
        host.close_stdin();
        // It is told to reply, and not waited for and then dropped.
        assert_eq!(host.finish(hanging)["status"], "running");
    });
}

#[test]
fn nothing_outlives_a_signal() {
    for name in ["INT", "TERM", "HUP", "KILL"] {
        nothing_outlives(DIRECTLY, |host, _| signal(host.pid(), name));
    }
}

#[test]
fn nothing_outlives_a_dead_parent_whose_pipe_stays_open() {
    nothing_outlives(r#""$@"; exit"#, |host, _| host.kill());
}

#[test]
fn an_idle_server_leaves_on_a_signal() {
    let rig = Rig::sound();
    for (program, name) in Program::BOTH.into_iter().flat_map(|p| [(p, "INT"), (p, "TERM")]) {
        let host = rig.host(program);
        signal(host.pid(), name);
        assert_gone(&[host.pid()]);
    }
}

#[test]
fn a_killed_monitor_is_restarted_and_misses_nothing() {
    let rig = Rig::sound();
    let host = rig.batcher();
    for round in 1..=3 {
        let list = host.call("submit_prompts", json!({"prompts": ["a", "b"]}));
        assert_answered(tasks(&list), &["a", "b"]);
        assert_eq!(rig.metrics(2 * round)["total"]["task_count"], 2 * round);
        let monitor = only_child(host.pid());
        signal(monitor, "KILL");
        assert_gone(&[monitor]);
    }
}
