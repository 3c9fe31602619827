//! Jobs and their remedies on the dashboard. What is checked in the browser is in `jobs.js`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::dashboard::{browse, open};

fn out_of_credit(_: &Request) -> Reply {
    Reply::error(429, "insufficient_quota", "Pay up.")
}

#[test]
fn a_guarantee_is_shown_with_its_bound_and_its_plans() {
    let rig = Rig::new(|request| {
        Reply::each(request, |text| {
            if text.contains("refund") { "billing" } else { "login" }.into()
        })
    });
    let rows: Vec<String> = (0..4_000)
        .map(|row| format!("{} number {row}", ["I want a refund", "My password fails"][row % 2]))
        .collect();
    rig.write("rows.txt", rows.join("\n"));
    let system = "Sort it as the house rules say. ".repeat(60);
    rig.run_rows(&[
        "rows.txt",
        "--system",
        &system,
        "--choices",
        "billing,login",
        "--guarantee",
        "0.95",
        "--learn",
    ])
    .expect_code(0);
    let listed: Value =
        serde_json::from_str(&rig.run(Program::Batcher, &["jobs", "--json"]).stdout).unwrap();
    assert_eq!(listed["jobs"][0]["guarantee"]["target"], 0.95, "{listed}");
    browse(&rig, "jobs.guarantee", Value::Null);
}

#[test]
fn the_first_checks_raise_no_alarm() {
    let (never, checks) = (Gate::default(), AtomicUsize::new(0));
    let rig = Rig::new(move |request| {
        let reply = Reply::each(request, |prompt| label_of(prompt).into());
        if request.is_lone() && checks.fetch_add(1, Relaxed) > 10 {
            reply.behind(&never)
        } else {
            reply
        }
    });
    let (batcher, mut job) = (rig.batcher(), Workload::Choices(500).arguments(1_000));
    job["wait_ms"] = json!(0);
    batcher.call("submit_prompts", job);
    browse(&rig, "jobs.checking", Value::Null);
}

#[test]
fn a_batch_that_was_left_is_collected_by_the_pasted_command_and_its_saving_is_whole() {
    let rig = Rig::sound().provider_config(json!({"price": {"input": 300, "output": 1_500}}));
    rig.provider.batches().is_slow = true;
    rig.write("rows.txt", prompts("row", 40).join("\n"));
    let system = "Answer as a careful support agent would. ".repeat(40);
    let run = Run::start(
        rig.command(Program::Batcher)
            .args(["run", "rows.txt", "--tier", "batch", "--system", &system]),
    );
    until("the provider has it", || {
        rig.run(Program::Batcher, &["jobs", "--json"]).stdout.contains("batch_0")
    });
    process::signal(run.pid(), "INT");
    run.finish().expect_code(130);
    rig.provider.batches().is_slow = false;
    browse(&rig, "jobs.uncollected", json!({"paid": 0.1}));
}

#[test]
fn an_alert_has_the_readers_time_and_a_retry_that_works_as_pasted() {
    let seen = std::sync::Arc::new(std::sync::OnceLock::<std::path::PathBuf>::new());
    let file = seen.clone();
    let rig = Rig::new(move |request| {
        if file.get().unwrap().exists() { Reply::sound(request) } else { out_of_credit(request) }
    });
    seen.set(rig.path("seen")).unwrap();
    let batcher = rig.batcher();
    let job =
        batcher.call("submit_prompts", json!({"prompts": prompts("row", 5)}))["job_id"].take();
    let since = batcher.call("get_status", json!({}))["providers"][0]["trouble"]["since"].take();
    browse(&rig, "jobs.retry", json!({"since": since}));
    assert_eq!(batcher.call("get_results", json!({"job_id": job}))["counts"], json!({"done": 5}));
}

#[test]
fn a_tokens_holder_sees_no_path_and_leaves_nothing_on_signing_out() {
    let rig = Rig::new(|_| Reply::error(401, "invalid_api_key", "No."));
    rig.write("key", "a-key-of-some-length");
    let providers = json!({"default": {"apiKeyFile": "key"}, "keyless": {"model": "m", "apiKeyFile": "missing"}});
    let rig = rig
        .config(json!({"providers": providers, "companies": {"acme": {"tokenEnv": "TOKEN"}}}))
        .env("TOKEN", "token-of-acme");
    let batcher = rig.batcher();
    batcher.call("submit_prompts", json!({"prompts": prompts("row", 5), "company": "acme"}));
    browse(&rig, "jobs.holder", json!({"token": "token-of-acme", "folder": rig.path("")}));
}

#[test]
fn an_old_failed_job_is_reached_by_paging_and_by_filters() {
    let rig =
        Rig::first(|_| Reply::error(400, "content_filter", "No.")).batching(json!({"maxTasks": 1}));
    let batcher = rig.batcher();
    let submit = || batcher.call("submit_prompts", json!({"prompts": ["a", "b"]}))["job_id"].take();
    let failed = submit();
    (0..35).for_each(|_| drop(submit()));
    rig.metrics(72);
    browse(&rig, "jobs.paging", json!({"failed": failed}));
}

#[test]
fn bursts_of_throttling_are_one_alert_which_clears_without_a_batcher() {
    let (rig, fault) = Rig::faulty(|_| {
        Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after", 3)
    });
    let (server, batcher) = (Served::dashboard(&rig), rig.batcher());
    let browser = open(&rig, &server, "jobs.bursts", Value::Null);
    until("the page is open", || rig.path("seen").exists());
    for _ in 0..3 {
        let refused = rig.provider.throttled();
        fault.set(true);
        let call = batcher.start("submit_prompt", json!({"prompt": "a"}));
        until("it is throttled", || rig.provider.throttled() > refused);
        fault.set(false);
        batcher.finish(call);
        assert!(!within(ms(3_000), || rig.path("cleared").exists()));
    }
    drop(batcher);
    browser.finish().expect_code(0);
}
