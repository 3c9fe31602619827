//! No process outlives its host, and the monitor is kept alive until then.

use llm_batcher_tests::process::{children, is_alive, signal, through_shell};
use llm_batcher_tests::*;
use serde_json::json;

fn only_child(parent: u32) -> u32 {
    eventually("there is one child", || <[u32; 1]>::try_from(children(parent)).ok())[0]
}

/// The contract allows 3 s. The rest is for a busy machine, and stays under the 5 s that rmcp waits.
#[track_caller]
fn assert_gone(pids: &[u32]) {
    assert!(within(ms(4500), || !pids.iter().copied().any(is_alive)), "{pids:?} live on");
}

/// Starts a batcher by a shell `script`, gives it a call that hangs, and lets its host `leave`.
#[track_caller]
fn nothing_outlives(script: &str, leave: impl FnOnce(&mut Host)) {
    let rig = Rig::new(|request| match request.number {
        0 => Reply::sound(request),
        _ => Reply::sound(request).behind(&Gate::default()),
    });
    let mut host = Host::connect(&mut through_shell(script, &rig.command(Program::Batcher)));
    host.call("submit_prompt", json!({"prompt": "a"}));
    rig.metrics(1);
    host.start("submit_prompt", json!({"prompt": "b"}));
    rig.provider.request(1);

    let child = only_child(host.pid());
    let family = [vec![host.pid(), child], children(child)].concat();
    leave(&mut host);
    assert_gone(&family);
}

const DIRECTLY: &str = r#"exec "$@""#;

#[test]
fn nothing_outlives_the_end_of_input() {
    nothing_outlives(DIRECTLY, |host| host.close_stdin());
}

#[test]
fn nothing_outlives_a_signal() {
    for name in ["INT", "TERM", "HUP", "KILL"] {
        nothing_outlives(DIRECTLY, |host| signal(host.pid(), name));
    }
}

#[test]
fn nothing_outlives_a_dead_parent_whose_pipe_stays_open() {
    nothing_outlives(r#""$@"; exit"#, Host::kill);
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
        signal(only_child(host.pid()), "KILL");
    }
}
