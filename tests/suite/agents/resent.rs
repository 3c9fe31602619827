//! Calls that are sent again after their stream has broken.

use super::*;
use crate::http::{ACME, GLOBEX, team};

#[test]
fn an_equal_call_joins_the_job_of_a_broken_one_and_of_no_other() {
    let ((rig, gate), job) = (Rig::gated(), json!({"prompts": ["a", "b"]}));
    let rig = team(rig);
    let server = Served::start(&rig);
    let [acme, globex] = [ACME, GLOBEX].map(|token| Session::open(&server, token, STATELESS));
    let broken = acme.start("submit_prompts", job.clone());
    rig.provider.request(0);
    drop(broken);
    let foreign = globex.start("submit_prompts", job.clone());
    rig.provider.request(1);
    // The first of these joins it, and the second is a question of its own.
    let again = [(); 2].map(|()| acme.start("submit_prompts", job.clone()));
    rig.provider.request(2);
    gate.open();
    for call in again.into_iter().chain([foreign]) {
        assert_answered(tasks(&Session::finish(call)), &["a", "b"]);
    }
    assert_eq!(rig.provider.count(), 3);
    acme.call("submit_prompts", job);
    assert_eq!(rig.provider.count(), 4);
}

#[test]
fn it_joins_the_job_of_a_process_that_has_died_unless_that_was_cancelled() {
    for cancels in [false, true] {
        let ((rig, gate), job) = (Rig::gated(), json!({"prompts": ["a", "b"]}));
        let start = || {
            let mut host = Host::spawn(&mut rig.command(Program::Batcher));
            host.greet(STATELESS);
            host
        };
        let mut first = start();
        first.start("submit_prompts", job.clone());
        rig.provider.request(0);
        let id = first.call("list_jobs", json!({}))["jobs"][0]["job_id"].take();
        first.kill();
        let second = start();
        if cancels {
            second.call("cancel_tasks", json!({"job_id": id}));
        }
        gate.open();
        let list = second.call("submit_prompts", job);
        assert_answered(tasks(&list), &["a", "b"]);
        assert_eq!(list["job_id"] != id, cancels);
    }
}
