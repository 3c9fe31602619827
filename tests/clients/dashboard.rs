//! The dashboard in headless Chromium, on data from a run of the batcher. The scripts that are
//! named here hold what is checked in the browser.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const HOSTILE: &str = "<img src=x onerror=alert(1)>";

/// Starts a `scenario`, which is a script's name and that of one of its functions.
pub fn open(rig: &Rig, server: &Served, scenario: &str, expected: Value) -> Run {
    let (script, function) = scenario.split_once('.').unwrap();
    let mut browser = super::client(rig, "node", &format!("{script}.js"));
    browser.args([function, &server.url(), &expected.to_string()]);
    browser.envs(std::env::var_os("CHROMIUM").map(|path| ("CHROMIUM", path)));
    Run::start(&mut browser)
}

#[track_caller]
pub fn browse(rig: &Rig, scenario: &str, expected: Value) {
    let server = Served::dashboard(rig);
    open(rig, &server, scenario, expected).finish().expect_code(0);
}

/// Works for `acme` on the default provider, and for a hostile name on one without a price.
fn work(rig: Rig) -> (Rig, Host) {
    let price = json!({"input": 3, "output": 15});
    let unpriced = json!({"baseUrl": rig.provider.url(), "model": "unpriced"});
    let providers = json!({"default": {"price": price}, "unpriced": unpriced});
    let rig = rig.config(json!({"providers": providers}));
    let batcher = rig.batcher();

    let system = "Answer as a careful support agent would. ".repeat(40);
    for prompt in prompts("ticket", 8) {
        let task =
            json!({"prompt": prompt, "company": "acme", "group": "triage", "system": system});
        batcher.call("submit_prompt", task);
    }
    batcher.call("flush_group", json!({"company": "acme", "group": "triage"}));
    let job = json!({"prompts": ["a", "b"], "company": HOSTILE, "group": HOSTILE,
                     "provider": "unpriced"});
    batcher.call("submit_prompts", job);
    batcher.call("flush_group", json!({"company": HOSTILE, "group": HOSTILE}));
    batcher.call("submit_prompt", json!({"prompt": "c", "company": HOSTILE, "group": HOSTILE}));
    (rig, batcher)
}

#[test]
fn the_page_shows_the_tools_figures_and_names_as_text() {
    let (rig, _batcher) = work(Rig::sound());
    browse(&rig, "dashboard.figures", json!({"metrics": rig.metrics(10), "hostile": HOSTILE}));
}

#[test]
fn an_empty_page_says_what_to_do_and_fills_by_itself() {
    let rig = Rig::sound();
    rig.write("prompts.txt", "one\ntwo\nthree\n");
    browse(&rig, "dashboard.live", Value::Null);
}

#[test]
fn the_page_asks_for_a_token_and_then_shows_one_company() {
    let rig = Rig::sound().config(json!({"companies": {"acme": {"tokenEnv": "ACME_TOKEN"}}}));
    let (rig, _batcher) = work(rig.env("ACME_TOKEN", "token-of-acme"));
    browse(&rig, "dashboard.token", json!({"metrics": rig.metrics(10), "token": "token-of-acme"}));
}

/// Has 2,000 tasks answered, then submits more while `set_broken` has broken the provider.
fn assert_outage_comes_and_goes(rig: &Rig, cause: &str, set_broken: impl Fn(bool)) {
    let (server, batcher) = (Served::dashboard(rig), rig.batcher());
    let system = "Answer as a careful support agent would. ".repeat(40);
    batcher.call("submit_prompts", json!({"prompts": prompts("row", 2000), "system": system}));
    rig.metrics(2000);
    let browser = open(rig, &server, "trouble.outage", json!({"cause": cause}));
    set_broken(true);
    batcher.call("submit_prompts", json!({"prompts": prompts("late", 5), "wait_ms": 0}));
    until("the page shows it", || rig.path("seen").exists());
    set_broken(false);
    browser.finish().expect_code(0);
}

#[test]
fn an_alert_names_a_stopped_provider_until_it_is_back() {
    let rig = Rig::sound();
    assert_outage_comes_and_goes(&rig, "cannot be reached", |is_broken| match is_broken {
        true => rig.provider.go_down(),
        false => rig.provider.come_back(),
    });
}

#[test]
fn an_alert_names_a_provider_of_only_429s_until_it_relents() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(429, "rate_limit_exceeded", "Slow down."));
    fault.set(false);
    assert_outage_comes_and_goes(&rig, "HTTP 429", |is_broken| fault.set(is_broken));
}

#[test]
fn failed_and_expired_tasks_are_shown_with_their_jobs_and_causes() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| match &request.prompt {
        prompt if prompt.contains("bad") => Reply::error(400, "content_filter", prompt),
        prompt if prompt.contains("slow") => Reply::sound(request).behind(&held),
        _ => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let rig = rig.batching(json!({"maxTasks": 20}));
    let batcher = rig.batcher();
    let mut questions = prompts("question", 200);
    questions[7].push_str(" is bad");
    let failed = batcher.call("submit_prompts", json!({"prompts": questions}))["job_id"].take();
    let slow = json!({"prompts": prompts("slow", 100), "expires_in_ms": 1000, "wait_ms": 0});
    let expired = batcher.call("submit_prompts", slow)["job_id"].take();
    until("the rest expires", || {
        batcher.call("list_jobs", json!({"job_id": expired}))["jobs"][0]["counts"]["expired"] == 80
    });
    gate.open();
    browse(&rig, "trouble.losses", json!({"failed": failed, "expired": expired}));
}

#[test]
#[cfg(unix)]
fn ctrl_c_shows_paused_tasks_and_a_gauge_that_is_nearly_full() {
    let (rig, _gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1, "requestsPerMinute": 60}));
    rig.write("rows.txt", prompts("row", 5).join("\n"));
    let run = Run::start(rig.command(Program::Batcher).args(["run", "rows.txt"]));
    rig.provider.request(0);
    process::signal(run.pid(), "INT");
    run.finish().expect_code(130);
    browse(&rig, "trouble.paused", Value::Null);
}

#[test]
#[cfg(unix)]
fn a_frozen_server_is_noticed() {
    let rig = Rig::sound();
    let server = Served::dashboard(&rig);
    open(&rig, &server, "trouble.frozen", json!({"pid": server.pid()})).finish().expect_code(0);
}

#[test]
fn a_providers_batch_is_shown_with_the_equal_tasks_that_wait_for_it() {
    let rig = Rig::sound();
    rig.provider.batches().is_slow = true;
    let (batcher, prompts) = (rig.batcher(), [prompts("q", 40), prompts("q", 40)].concat());
    let job = json!({"prompts": prompts, "tier": "batch", "dedupe": true, "wait_ms": 0});
    batcher.call("submit_prompts", job);
    browse(&rig, "trouble.deferred", Value::Null);
}

/// Company `cN` finishes N + 1 tasks in each of two groups.
fn ten_companies(rig: Rig) -> Rig {
    let rig = rig.batching(json!({"windowMs": 1}));
    let batcher = rig.batcher();
    for (number, group) in (0..10).flat_map(|number| [(number, "red"), (number, "blue")]) {
        let (prompts, company) = (prompts("q", number + 1), format!("c{number}"));
        batcher.call(
            "submit_prompts",
            json!({"prompts": prompts, "company": company, "group": group}),
        );
    }
    rig.metrics(110);
    drop(batcher);
    rig
}

#[test]
fn a_bookmark_opens_its_view_in_an_open_tab() {
    browse(&ten_companies(Rig::sound()), "navigation.bookmarks", Value::Null);
}

#[test]
fn a_bookmark_outlasts_signing_in_and_another_companys_link_is_explained() {
    let rig = Rig::sound().config(json!({"companies": {"c1": {"tokenEnv": "TOKEN"}}}));
    let rig = ten_companies(rig.env("TOKEN", "token-of-c1"));
    let session = rig.monitor().call("get_timeline", json!({"company": "c1"}))["session"].take();
    browse(&rig, "navigation.signingIn", json!({"token": "token-of-c1", "session": session}));
}

#[test]
fn the_table_sorts_and_keeps_its_headings_and_a_bar_can_be_tapped() {
    browse(&ten_companies(Rig::sound()), "navigation.table", Value::Null);
}

#[test]
fn the_latest_session_stays_and_every_session_can_be_reached() {
    browse(&Rig::sound(), "navigation.sessions", Value::Null);
}

#[test]
fn the_timeline_keeps_many_items_open_and_turns_to_the_top_of_a_page() {
    browse(&Rig::sound(), "navigation.timeline", Value::Null);
}
