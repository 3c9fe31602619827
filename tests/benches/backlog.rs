//! Whether a submission, a dispatch and a look at the queue cost more when much is waiting. Linux only.
//!
//!     cargo bench --workspace --bench backlog -- [postgres] [WAITING GROUPS]
//!
//! With `postgres` it starts a server with its usual settings. TEST_DATABASE_URL names one to profile.

use std::time::{Duration, Instant};

use llm_batcher_tests::*;
use serde_json::json;

const SAMPLES: usize = 3_000;
const LOOKS: usize = 9;
const LARGEST_JOB: usize = 2_000;
const BACKLOGS: [(usize, usize); 4] =
    [(100_000, 10), (1_000_000, 10), (100_000, 10_000), (1_000_000, 10_000)];

/// The time of one submission, of one batch of ten and of one `get_status`, and the peak memory.
fn costs(cluster: Option<&Cluster>, waiting: usize, groups: usize) -> ([Duration; 3], f64) {
    let (mut rig, gate) = Rig::gated();
    if let Some(cluster) = cluster {
        rig = rig.on(cluster);
    }
    let rig = rig.config(json!({"limits": {"maxWaitingTasks": 2 * waiting}}));
    let host = rig.batcher();
    let timed = |tool, arguments| {
        let started = Instant::now();
        host.call(tool, arguments);
        started.elapsed()
    };
    let group = |number: usize| format!("group {}", number % groups);
    let job = prompts("question", (waiting / groups).min(LARGEST_JOB));
    for number in 0..waiting / job.len() {
        host.call("submit_prompts", json!({"prompts": job, "group": group(number)}));
    }

    let submit =
        |number| timed("submit_prompt", json!({"prompt": "more", "group": group(number * 7)}));
    let submission = (0..SAMPLES).map(submit).sum::<Duration>() / SAMPLES as u32;
    let look = usage::median((0..LOOKS).map(|_| timed("get_status", json!({}))).collect());
    let (started, sent) = (Instant::now(), rig.provider.count());
    gate.open();
    for batches in 1..=SAMPLES {
        rig.provider.request(sent + batches);
    }
    ([submission, started.elapsed() / SAMPLES as u32, look], usage::peak_memory(host.pid()))
}

fn main() {
    let cluster = std::env::args().any(|it| it == "postgres").then(|| Cluster::start(&[]));
    let backlogs = match std::env::args().filter_map(|it| it.parse().ok()).collect::<Vec<_>>()[..] {
        [waiting, groups] => vec![(waiting, groups)],
        _ => BACKLOGS.into(),
    };
    println!("| Waiting tasks | Groups | A submission | A batch | `get_status` | Peak memory |");
    println!("|--:|--:|--:|--:|--:|--:|");
    let mut first = None;
    for (waiting, groups) in backlogs {
        let (times, memory) = costs(cluster.as_ref(), waiting, groups);
        let cell = |(time, base): (&Duration, Duration)| {
            format!("{:.2} ms ({:.2})", time.as_secs_f64() * 1e3, time.div_duration_f64(base))
        };
        let cells: Vec<String> = times.iter().zip(*first.get_or_insert(times)).map(cell).collect();
        println!("| {waiting} | {groups} | {} | {memory:.0} MB |", cells.join(" | "));
    }
}
