//! What `learn` adds to a job's CPU time and memory, and to the wait of another company's calls. Linux only.

#[cfg(target_os = "linux")]
fn main() {
    use std::time::{Duration, Instant};

    use llm_batcher_tests::*;
    use serde_json::json;

    let names: Vec<&str> = (0..100).map(|number| &*format!("label{number}").leak()).collect();

    println!(
        "| Rows | Labels | `learn` | Seconds | CPU a row | Peak memory | By the model | Another company's call: median, 99%, longest |"
    );
    println!("|--:|---|---|--:|--:|--:|--:|--:|");
    // Learning takes longest where it cannot succeed.
    for (rows, labels, is_noise) in
        [(10_000, 10, false), (100_000, 10, false), (10_000, 100, true), (100_000, 100, true)]
    {
        for learn in [false, true] {
            let mut set = LabelSet::invented(rows, |row| names[row % labels]);
            if is_noise {
                fastrand::Rng::with_seed(0).shuffle(&mut set.labels);
            }
            let replay = set.replay();
            let (host, start) = (replay.rig.batcher(), Instant::now());
            let list =
                host.call("submit_prompts", replay.job(json!({"learn": learn, "wait_ms": 0})));
            let mut waits = Vec::new();
            while host.call("get_status", json!({}))["pending"] != 0 {
                let asked = Instant::now();
                host.call("submit_prompt", json!({"prompt": "hello", "company": "other"}));
                waits.push(asked.elapsed());
                replay.rig.provider.take_requests();
                std::thread::sleep(ms(50));
            }
            let (seconds, memory) = (start.elapsed().as_secs_f64(), usage::peak_memory(host.pid()));
            let cpu = usage::cpu_with_ended_threads(host.pid()).as_secs_f64() * 1e3 / rows as f64;
            let tasks = replay.finish(&host, &list).1;
            assert!(replay.share_right(&tasks, |_| true) >= 0.95);
            let by_model = tasks.iter().filter(|it| it["answered_by"] != "classifier").count();
            waits.sort();
            let wait = |share: f64| {
                waits
                    .get((share * waits.len() as f64) as usize)
                    .or(waits.last())
                    .map_or(0, Duration::as_millis)
            };
            let waits = [0.5, 0.99, 1.0].map(|share| wait(share).to_string()).join(", ");
            println!(
                "| {rows} | {labels}{} | {learn} | {seconds:.1} | {cpu:.3} ms | {memory:.0} MB | {by_model} | {waits} ms |",
                if is_noise { ", at random" } else { "" }
            );
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {}
