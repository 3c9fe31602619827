//! Limits on requests, tokens and concurrency, from the configuration and from the provider.

use std::time::Instant;

use llm_batcher_tests::*;
use serde_json::json;

fn throttle(wait: std::time::Duration) -> Reply {
    Reply::error(429, "rate_limit_exceeded", "Slow down.")
        .header("retry-after-ms", wait.as_millis())
}

/// A sound model behind a limit on what `cost` measures.
fn enforcing(limit: Limit, cost: fn(&Request) -> f64) -> Rig {
    Rig::new(move |request| {
        limit.take(cost(request)).map_or_else(throttle, |_| Reply::sound(request))
    })
}

fn tokens(request: &Request) -> f64 {
    let usage = Reply::sound(request).usage_for(request).unwrap();
    (usage.input + usage.output) as f64
}

fn thousand_token_prompts(count: usize) -> Vec<String> {
    prompts(&"word ".repeat(798), count)
}

/// Three processes submit `prompts` at once, each prompt a request of its own.
fn three_processes_submit(rig: &Rig, prompts: &[String]) {
    let hosts = [rig.batcher(), rig.batcher(), rig.batcher()];
    let job = json!({"prompts": prompts, "mode": "separate", "max_tokens": 16});
    let calls = hosts.each_ref().map(|host| host.start("submit_prompts", job.clone()));
    for (host, call) in hosts.iter().zip(calls) {
        assert_answered(tasks(&host.finish(call)), prompts);
    }
}

#[test]
fn three_processes_share_a_request_limit() {
    let rig = enforcing(Limit::of_requests(30.0), |_| 1.0)
        .provider_config(json!({"requestsPerMinute": 1800}));
    three_processes_submit(&rig, &prompts("question", 45));
    assert_eq!((rig.provider.throttled(), rig.provider.count()), (0, 135));
}

#[test]
fn three_processes_share_a_token_limit() {
    // It holds two seconds more, for requests that are slow to reach it.
    let rig = enforcing(Limit::new(1000.0, 62_000.0), tokens)
        .provider_config(json!({"tokensPerMinute": 60_000}));
    three_processes_submit(&rig, &thousand_token_prompts(23));
    assert_eq!((rig.provider.throttled(), rig.provider.count()), (0, 69));
}

#[test]
fn openai_headers_alone_teach_a_request_limit() {
    let limit = Limit::of_requests(30.0);
    let rig = Rig::new(move |request| {
        let left = limit.take(1.0);
        let reply = left.map_or_else(throttle, |_| Reply::sound(request));
        let left = left.unwrap_or(0.0);
        reply.request_limit(1800, left.floor(), format!("{:.3}s", (60.0 - left) / 30.0))
    });
    three_processes_submit(&rig, &prompts("question", 45));
    assert!(rig.provider.throttled() <= 2, "{}", rig.provider.throttled());
}

#[test]
fn the_headers_of_a_reply_hold_others_back_before_it_has_ended() {
    let never = Gate::default();
    let rig = Rig::new(move |request| {
        (Reply::sound(request).then_wait(&never)).request_limit(60, 0, "1h")
    });
    let host = rig.batcher();
    let job = json!({"prompts": prompts("question", 40), "mode": "separate", "wait_ms": 0});
    host.call("submit_prompts", job);
    host.held_up_by("waiting for credits");
}

#[test]
fn anthropic_headers_teach_a_token_limit_lower_than_the_configured_one() {
    let limit = Limit::new(1000.0, 60_000.0);
    let rig = Rig::new(move |request| {
        let left = limit.take(tokens(request));
        left.map_or_else(throttle, |_| Reply::sound(request))
            .header("anthropic-ratelimit-tokens-limit", 60_000)
            .header("anthropic-ratelimit-tokens-remaining", left.unwrap_or(0.0).floor())
    });
    let rig = rig.provider_config(json!({"kind": "anthropic", "tokensPerMinute": 9_000_000}));
    three_processes_submit(&rig, &thousand_token_prompts(21));
    assert!(rig.provider.throttled() <= 2, "{}", rig.provider.throttled());
}

#[test]
fn a_minutes_allowance_is_paced_and_a_waiting_task_says_why() {
    let rig = Rig::sound().provider_config(json!({"requestsPerMinute": 120}));
    let (host, start) = (rig.batcher(), Instant::now());
    let job = json!({"prompts": prompts("question", 60), "mode": "separate", "wait_ms": 0});
    let job = host.call("submit_prompts", job);

    // Two may leave at once, and then two a second.
    assert!(rig.provider.request(4).at - start >= ms(1450));
    let list = host.call("get_results", json!({"job_id": job["job_id"], "wait_ms": 0}));
    assert_mentions(column(tasks(&list), "waiting_reason")[59], &["limit|credit|rate"]);
}

#[test]
fn under_a_request_limit_waiting_tasks_fill_the_next_batch() {
    let (rig, gate) = Rig::gated();
    let rig = rig
        .provider_config(json!({"requestsPerMinute": 120, "maxConcurrent": 1}))
        .batching(json!({"windowMs": 0}));
    let (host, prompts) = (rig.batcher(), prompts("question", 9));
    for prompt in &prompts {
        host.call("submit_prompt", json!({"prompt": prompt, "group": "g"}));
        rig.provider.request(0);
    }
    gate.open();
    assert_answered(tasks(&host.call("get_results", json!({"group": "g"}))), &prompts);
    assert_eq!(rig.provider.batch_sizes(), [1, 8]);
}

#[test]
fn processes_share_the_limit_on_concurrency() {
    let (rig, gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 3}));
    let (hosts, prompts) = ([rig.batcher(), rig.batcher()], prompts("question", 6));
    let job = json!({"prompts": prompts, "mode": "separate"});
    let calls = hosts.each_ref().map(|host| host.start("submit_prompts", job.clone()));
    rig.provider.request(2);
    until("both jobs are in", || hosts[0].call("get_status", json!({}))["pending"] == 12);
    for host in &hosts {
        assert_eq!(host.held_up_by("maxConcurrent")["providers"][0]["in_flight"], 3);
    }
    assert_eq!(rig.provider.count(), 3);
    gate.open();
    for (host, call) in hosts.iter().zip(calls) {
        assert_answered(tasks(&host.finish(call)), &prompts);
    }
}

#[test]
fn credits_accumulate_for_a_large_task_at_the_head() {
    let rig = Rig::sound().provider_config(json!({"tokensPerMinute": 60_000, "maxConcurrent": 1}));
    let large = vec!["word ".repeat(3200)];
    let prompts = [thousand_token_prompts(57), large, prompts("small", 5)].concat();
    let job = json!({"prompts": prompts, "mode": "separate", "max_tokens": 16});
    assert_answered(tasks(&rig.batcher().call("submit_prompts", job)), &prompts);
    assert!(rig.provider.texts() == prompts, "a small task passed the large one");
}

#[test]
fn a_task_larger_than_a_minutes_allowance_fails_at_once() {
    let rig = Rig::sound().provider_config(json!({"tokensPerMinute": 5000}));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "word ".repeat(5600)}));
    assert_mentions(assert_failed(&task, "too_large"), &["tokensPerMinute|per minute"]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn a_generous_output_cap_is_sized_to_the_allowance() {
    let rig =
        Rig::new(|request| match request.input_tokens() + request.max_tokens().unwrap_or(0) {
            ..=6000 => Reply::sound(request),
            _ => Reply::error(413, "rate_limit_exceeded", "Request too large for model `scripted`"),
        });
    let rig = rig.provider_config(json!({"tokensPerMinute": 6000, "maxOutputTokens": 16_000}));
    assert_answered(&[rig.batcher().call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn unused_reservations_are_given_back() {
    // Kept whole, these reservations would take the allowance of over three minutes.
    let rig = Rig::sound().provider_config(json!({"tokensPerMinute": 60_000}));
    let prompts = prompts("question", 100);
    let job = json!({"prompts": prompts, "mode": "separate", "max_tokens": 2000});
    assert_answered(tasks(&rig.batcher().call("submit_prompts", job)), &prompts);
}

#[test]
fn absurd_figures_from_a_provider_do_not_stop_the_queue() {
    let usage = Rig::first(|request| {
        Reply::sound(request).usage(Usage { input: 10, output: 100_000_000_000 })
    });
    let limit =
        Rig::first(|request| Reply::sound(request).header("x-ratelimit-limit-requests", "1e-305"));
    for (rig, prompts) in [(usage, &["a", "b"][..]), (limit, &["a"])] {
        let host = rig.batcher();
        for prompt in prompts {
            assert_answered(&[host.call("submit_prompt", json!({"prompt": prompt}))], &[prompt]);
        }
        host.call("submit_prompt", json!({"prompt": "c", "wait_ms": 0}));
        assert!(!host.stderr().contains("damaged"), "{}", host.stderr());
    }
}
