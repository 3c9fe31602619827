//! Whether the monitor's queries and its store grow with the number of tasks it has recorded.
//!
//!     cargo bench --workspace --bench rollups

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use llm_batcher_tests::*;
use serde_json::{Value, json};

const SIZES: [u64; 2] = [100_000, 1_000_000];
const BATCH: u64 = 10;
/// Both stores cover the same week, so the larger one had ten times the traffic.
const SPAN_MS: u64 = 7 * 24 * 3_600_000;
const ROUNDS: usize = 31;

const QUERIES: [&str; 9] = [
    "/api/dashboard/metrics",
    "/api/dashboard/metrics?timeframe=last_hour",
    "/api/dashboard/metrics?timeframe=last_day",
    "/api/dashboard/metrics?timeframe=last_week",
    "/api/dashboard/health",
    "/api/dashboard/history?timeframe=last_day",
    "/api/dashboard/history",
    "/api/dashboard/timeline",
    "/metrics",
];

/// What a batcher reports of one batch whose tasks came one by one: three companies, two groups.
fn batch(number: u64, at: u64, random: &mut fastrand::Rng) -> [Value; 3] {
    let (company, group) = (format!("company-{}", number % 3), format!("group-{}", number % 2));
    let mut spans = || (0..BATCH).map(|_| random.u64(200..30_000)).collect::<Value>();
    let call = json!({"company": company, "tool": "submit_prompt", "summary": group, "at": at});
    let mut events = [
        json!({"type": "tasks", "done": BATCH, "batched": BATCH, "durations_ms": spans(),
               "waits_ms": spans()}),
        json!({"type": "request", "provider": "default", "tasks": BATCH, "capacity": BATCH,
               "latency_ms": random.u64(500..5_000), "reported_tokens": 1_500,
               "tokens_saved": 4_000, "requests_saved": BATCH - 1}),
        json!({"type": "tool_calls", "session": "batcher", "calls": vec![call; BATCH as usize]}),
    ];
    for (index, event) in (0..).zip(&mut events) {
        let id = format!("bench:{}", 3 * number + index);
        merge(event, json!({"id": id, "at": at, "company": company, "group": group}));
    }
    events
}

fn filled(tasks: u64) -> Rig {
    let (rig, batches) = (Rig::sound(), tasks / BATCH);
    let (mut monitor, mut random) = (rig.monitor(), fastrand::Rng::with_seed(1));
    let start = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 - SPAN_MS;
    for first in (0..batches).step_by(100) {
        let at = |number| start + number * SPAN_MS / batches;
        let events = (first..first + 100).flat_map(|number| batch(number, at(number), &mut random));
        monitor.call("record_events", json!({"events": events.collect::<Value>()}));
    }
    assert_eq!(monitor.call("aggregate_company_metrics", json!({}))["total"]["task_count"], tasks);
    // The last one to leave folds the write-ahead log into the file.
    monitor.close_stdin();
    monitor.exit_code();
    rig
}

fn megabytes(rig: &Rig) -> f64 {
    let files = std::fs::read_dir(rig.path("data")).unwrap();
    files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() as f64 / 1e6
}

/// The median for each server. They take turns, so that other load weighs on both alike.
fn milliseconds(servers: &[Served; 2], query: &str) -> [f64; 2] {
    let mut times: [Vec<Duration>; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (server, times) in servers.iter().zip(&mut times) {
            let start = Instant::now();
            server.get(query, None).with_status(200).text();
            times.push(start.elapsed());
        }
    }
    times.map(|times| usage::median(times).as_secs_f64() * 1e3)
}

fn main() {
    let row = |name: &str, [small, large]: [f64; 2]| {
        println!("{name:<50} {small:>9.2} {large:>9.2} {:>6.2}", large / small);
    };
    let rigs = SIZES.map(filled);
    println!("{:<50} {:>9} {:>9} {:>6}", "Tasks recorded", SIZES[0], SIZES[1], "ratio");
    row("Store, MB", rigs.each_ref().map(megabytes));
    let servers = rigs.each_ref().map(Served::dashboard);
    for query in QUERIES {
        row(&format!("{query}, ms"), milliseconds(&servers, query));
    }
}
