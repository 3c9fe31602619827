//! Several machines that share only a PostgreSQL database. `scripts/postgres.sh with` gives them one.

mod copy;
mod faults;
mod features;
mod setup;
mod sharing;

use std::process::Command;
use std::time::Duration;

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn link(rig: &Rig) -> Link {
    Link::to(rig.database_url(), Duration::ZERO)
}

/// A batcher on a machine that reaches the database through `link`.
fn behind(rig: &Rig, name: &str, link: &Link) -> Command {
    let mut command = rig.machine(name, Program::Batcher);
    command.env("BATCHER_DATABASE_URL", &link.url);
    command
}

fn host(rig: &Rig, name: &str) -> Host {
    Host::connect(&mut rig.machine(name, Program::Batcher))
}

#[track_caller]
fn ask(host: &Host, prompt: &str) {
    assert_answered(&[host.call("submit_prompt", json!({"prompt": prompt}))], &[prompt]);
}

/// Returns the job's ID.
fn submit(host: &Host, prompts: &[String]) -> Value {
    host.call("submit_prompts", json!({"prompts": prompts, "wait_ms": 0}))["job_id"].take()
}

#[track_caller]
fn assert_job(host: &Host, job: &Value, prompts: &[String]) {
    assert_answered(&host.all_tasks(&host.call("get_results", json!({"job_id": job}))), prompts);
}

fn until_usable(host: &Host) {
    let works = |tool, arguments| host.outcome(host.start(tool, arguments)).is_ok();
    until("the database is back", || {
        // Each reader finds out for itself that its old connection is dead.
        works("set_state", json!({"key": "k", "value": {}}))
            && (0..4).all(|_| works("list_jobs", json!({})))
    });
}
