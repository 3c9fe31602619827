//! The dashboard in headless Chromium, on data from a run of the batcher. `dashboard.js` holds
//! what is checked in the browser.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const HOSTILE: &str = "<img src=x onerror=alert(1)>";

#[track_caller]
fn browse(rig: &Rig, scenario: &str, expected: Value) {
    let server = Served::dashboard(rig);
    let mut browser = super::client(rig, "node", "dashboard.js");
    browser.args([scenario, &server.url(), &expected.to_string()]);
    browser.envs(std::env::var_os("CHROMIUM").map(|path| ("CHROMIUM", path)));
    Run::start(&mut browser).finish().expect_code(0);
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
    browse(&rig, "figures", json!({"metrics": rig.metrics(10), "hostile": HOSTILE}));
}

#[test]
fn an_empty_page_says_what_to_do_and_fills_by_itself() {
    let rig = Rig::sound();
    rig.write("prompts.txt", "one\ntwo\nthree\n");
    browse(&rig, "live", Value::Null);
}

#[test]
fn the_page_asks_for_a_token_and_then_shows_one_company() {
    let rig = Rig::sound().config(json!({"companies": {"acme": {"tokenEnv": "ACME_TOKEN"}}}));
    let (rig, _batcher) = work(rig.env("ACME_TOKEN", "token-of-acme"));
    browse(&rig, "token", json!({"metrics": rig.metrics(10), "token": "token-of-acme"}));
}
