//! The log tells what happened, and never a prompt, an answer or a key.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const KEY: &str = "sk-live-0123456789abcdef";
const TOKEN: &str = "acme-token-4f1c";
const PROMPT: &str = "the merger with Initech closes on Friday";

fn rig(level: &str, format: &str) -> (Rig, Switch) {
    let (rig, fault) = Rig::faulty(|request| {
        Reply::error(401, "invalid_api_key", &format!("{KEY}: {}", request.prompt))
    });
    let rig = rig.config(json!({"companies": {"acme": {"tokenEnv": "TOKEN"}}})).env("TOKEN", TOKEN);
    let rig = rig.provider_config(json!({"apiKeyEnv": "KEY"})).env("KEY", KEY);
    (rig.env("BATCHER_LOG", level).env("BATCHER_LOG_FORMAT", format), fault)
}

/// The log of a stranger's call, a job that fails, and one that is answered.
fn log_of((rig, fault): (Rig, Switch)) -> String {
    let server = Served::start(&rig);
    server.get("/v1/models?key=guessed-token", Some("guessed-token")).with_status(401);
    for is_faulty in [true, false] {
        fault.set(is_faulty);
        server.session(Some(TOKEN)).call("submit_prompts", json!({"prompts": [PROMPT]}));
    }
    until("the provider is well", || server.stderr().contains("healthy"));
    let log = server.stderr();
    for secret in [KEY, TOKEN, "guessed", "Initech", &answer_to(PROMPT)] {
        assert!(!log.contains(secret), "{log}");
    }
    log
}

#[test]
fn by_default_only_changes_of_a_providers_state_are_logged() {
    let log = log_of(rig("", ""));
    let entries: Vec<_> =
        log.lines().filter(|line| line.contains("WARN") || line.contains("INFO")).collect();
    assert_eq!(entries.len(), 2, "{log}");
    assert_mentions(entries[0], &["WARN", "unusable", "refused the API key"]);
}

#[test]
fn at_info_requests_jobs_and_refused_callers_are_logged_as_json_lines() {
    let log = log_of(rig("trace", "json"));
    let entries: Vec<Value> =
        log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let first = |message| {
        entries
            .iter()
            .find(|it| it["message"].as_str().unwrap().starts_with(message))
            .expect(message)
    };

    let (started, failed, ended) =
        (first("job started"), first("request failed"), first("job ended"));
    assert!(
        started["job"].is_string() && [&failed["job"], &ended["job"]] == [&started["job"]; 2],
        "{log}"
    );
    assert_eq!(
        [&failed["status"], &ended["failed"], &first("caller refused")["status"]],
        [401, 1, 401]
    );
    assert_eq!([&failed["level"], &first("the provider is now")["level"]], ["INFO", "WARN"]);
}
