//! What the scheduler buys 100 agents, and how much of a rate limit three processes use.
//!
//!     cargo bench --workspace --bench scheduler

use std::sync::Arc;
use std::time::{Duration, Instant};

use llm_batcher_tests::*;
use serde_json::{Value, json};

const AGENTS: usize = 100;
const FIRST: &str = r#"{"action": "duck"}"#;
const REST: &str = r#" {"action": "run"}"#;

/// 500 ms a reply, with the first tokens at 50 ms.
fn slow_model(request: &Request) -> Reply {
    let each = |reply, event: &dyn Fn(&Task) -> Value| {
        request.tasks.iter().map(event).fold(reply, Reply::then_event)
    };
    match request.wire {
        Wire::LlmBatch => {
            let delta = |text| move |task: &Task| json!({"type": "delta", "request_id": task.id, "text": text});
            let reply =
                each(Reply::events([]).then_pause(ms(50)), &delta(FIRST)).then_pause(ms(450));
            each(
                each(reply, &delta(REST)),
                &|task| json!({"type": "complete", "request_id": task.id}),
            )
        }
        _ if request.is_lone() => {
            Reply::model().then_pause(ms(50)).then_text(FIRST).then_pause(ms(450)).then_text(REST)
        }
        _ => {
            let tagged =
                |task: &Task| format!("<response id=\"{}\">{FIRST}{REST}</response>", task.id);
            let text: String = request.tasks.iter().map(tagged).collect();
            Reply::model()
                .then_pause(ms(50))
                .then_text(&text[..30])
                .then_pause(ms(450))
                .then_text(&text[30..])
        }
    }
}

/// The time to the first command and to the last answer, and the requests made.
fn decide(provider: Value, mode: &str) -> (Duration, Duration, usize) {
    let rig = Rig::new(slow_model).provider_config(provider);
    let host = rig.batcher();
    // A game is past its first request, which only learns the provider's limits.
    host.call("submit_prompt", json!({"prompt": "warm up"}));

    let started = Instant::now();
    let call = host.start("submit_prompts", json!({"prompts": prompts("agent", AGENTS), "mode": mode, "stream": true, "wait_ms": 59_000}));
    while !host.take_events(call).iter().any(|event| event["type"] == "command") {
        std::thread::sleep(ms(1));
    }
    let first = started.elapsed();
    assert_eq!(host.finish(call)["counts"]["done"], AGENTS);
    (first, started.elapsed(), rig.provider.count() - 1)
}

/// The share of an enforced allowance that three processes use, and the 429s that they draw.
fn allowance_used(key: &str, per_second: f64, burst: f64, tasks_each: usize) -> (f64, usize) {
    const TOKENS: u64 = 1_000;
    let cost = if key == "tokensPerMinute" { TOKENS as f64 } else { 1.0 };
    let limit = Arc::new(Limit::new(per_second, burst));
    let rig = Rig::new(move |request| match limit.take(cost) {
        Ok(_) => Reply::sound(request).usage(Usage { input: TOKENS - 10, output: 10 }),
        Err(_) => Reply::error(429, "rate_limit_exceeded", "slow down"),
    });
    let rig = rig.provider_config(json!({key: per_second * 60.0}));
    let hosts = [(); 3].map(|()| rig.batcher());
    let job = json!({"prompts": prompts(&"word ".repeat(780), tasks_each), "mode": "separate", "max_tokens": 20});
    let calls = hosts.each_ref().map(|host| host.start("submit_prompts", job.clone()));
    hosts.iter().zip(calls).for_each(|(host, call)| assert_eq!(host.finish(call)["pending"], 0));

    let requests = rig.provider.requests();
    let seconds = (requests[requests.len() - 1].at - requests[0].at).as_secs_f64();
    (3.0 * tasks_each as f64 * cost / (burst + per_second * seconds), rig.provider.throttled())
}

fn main() {
    let plain = |more: Value| {
        let mut provider = json!({"maxConcurrent": AGENTS});
        merge(&mut provider, more);
        provider
    };
    let limited = || json!({"requestsPerMinute": 600});
    let rows = [
        ("one at a time", json!({"maxConcurrent": 1}), "separate"),
        ("100 concurrent requests", plain(json!({})), "separate"),
        ("100 concurrent requests, 600 a minute", plain(limited()), "separate"),
        ("consolidated", json!({}), "consolidate"),
        ("consolidated, 600 a minute", limited(), "consolidate"),
        ("llm-batch", json!({"kind": "llm-batch"}), "separate"),
    ];
    println!(
        "| 100 agents | Requests | All answered | Sooner than one at a time | First command | Sooner than a whole reply |"
    );
    println!("|---|---|---|---|---|---|");
    let mut serial = None;
    for (name, provider, mode) in rows {
        let (first, all, requests) = decide(provider, mode);
        let (sooner, early) =
            (serial.get_or_insert(all).div_duration_f64(all), ms(500).div_duration_f64(first));
        println!("| {name} | {requests} | {all:.2?} | {sooner:.1}× | {first:.0?} | {early:.1}× |");
    }
    println!();
    for (key, per_second, burst, tasks_each) in
        [("requestsPerMinute", 20.0, 20.0, 100), ("tokensPerMinute", 10_000.0, 600_000.0, 250)]
    {
        let (used, throttled) = allowance_used(key, per_second, burst, tasks_each);
        println!(
            "Three processes under `{key}`: {:.1}% of the allowance, {throttled} refusals",
            used * 100.0
        );
    }
}
