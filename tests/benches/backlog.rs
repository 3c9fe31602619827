//! Whether a submission and a dispatch cost more when much is waiting. Linux only.
//!
//!     cargo bench --workspace --bench backlog

use std::time::Duration;

use llm_batcher_tests::*;
use serde_json::json;

const SAMPLES: usize = 3_000;
const LARGEST_JOB: usize = 2_000;

/// The CPU time of one submission and of one batch of ten, and the peak memory.
fn costs(waiting: usize, groups: usize) -> (Duration, Duration, f64) {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"limits": {"maxWaitingTasks": 2 * waiting}}));
    let host = rig.batcher();
    let job = prompts("question", (waiting / groups).min(LARGEST_JOB));
    for number in 0..waiting / job.len() {
        host.call(
            "submit_prompts",
            json!({"prompts": job, "group": format!("group {}", number % groups)}),
        );
    }

    let before = usage::cpu(host.pid());
    for number in 0..SAMPLES {
        host.call(
            "submit_prompt",
            json!({"prompt": "one more", "group": format!("group {}", number * 7 % groups)}),
        );
    }
    let (submitted, sent) = (usage::cpu(host.pid()), rig.provider.count());
    gate.open();
    until("enough batches have gone", || rig.provider.count() >= sent + SAMPLES);
    let dispatch = (usage::cpu(host.pid()) - submitted) / (rig.provider.count() - sent) as u32;
    ((submitted - before) / SAMPLES as u32, dispatch, usage::peak_memory(host.pid()))
}

fn main() {
    println!(
        "| Waiting tasks | Groups | CPU a submission | CPU a batch | Peak memory |\n|---|---|---|---|---|"
    );
    let mut first = None;
    for (waiting, groups) in
        [(100_000, 10), (1_000_000, 10), (100_000, 10_000), (1_000_000, 10_000)]
    {
        let (submission, dispatch, memory) = costs(waiting, groups);
        let base = *first.get_or_insert((submission, dispatch));
        let growth = (submission.div_duration_f64(base.0), dispatch.div_duration_f64(base.1));
        println!(
            "| {waiting} | {groups} | {submission:.0?} ({:.2}) | {dispatch:.0?} ({:.2}) | {memory:.0} MB |",
            growth.0, growth.1
        );
    }
}
