//! `health-monitor-mcp serve`: its API, Prometheus and who may see what. The page itself is driven
//! in a browser, in `clients/dashboard.rs`.

use std::collections::HashSet;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const DATA_ROUTES: [&str; 5] = [
    "/api/dashboard/metrics",
    "/api/dashboard/health",
    "/api/dashboard/history",
    "/api/dashboard/timeline",
    "/metrics",
];

/// Answers three tasks in the group `COMPANY-done`, and leaves one waiting in `COMPANY-waits`.
fn work_for(batcher: &Host, company: &str) {
    let [done, waits] = ["done", "waits"].map(|group| format!("{company}-{group}"));
    let job = json!({"prompts": prompts("q", 3), "company": company, "group": done});
    batcher.call("submit_prompts", job);
    batcher.call("flush_group", json!({"company": company, "group": done}));
    batcher.call("submit_prompt", json!({"prompt": "q", "company": company, "group": waits}));
}

#[test]
fn the_api_gives_what_the_tool_gives_and_its_history_adds_up() {
    let rig = Rig::sound();
    let (batcher, server) = (rig.batcher(), Served::dashboard(&rig));
    ["acme", "globex"].iter().for_each(|company| work_for(&batcher, company));
    let all = rig.metrics(6);
    let get = |path: &str| server.get(&format!("/api/dashboard/{path}"), None);

    assert_eq!(get("metrics").json(), all);
    let scope = json!({"company": "acme", "timeframe": "last_hour"});
    let acme = rig.monitor().call("aggregate_company_metrics", scope);
    assert_eq!(get("metrics?company=acme&timeframe=last_hour").json(), acme);

    let tasks = |query: &str| -> u64 {
        let history = get(&format!("history?{query}")).json();
        history["points"].as_array().unwrap().iter().flat_map(|p| p["task_count"].as_u64()).sum()
    };
    let queries = ["", "timeframe=last_week", "company=acme", "group=globex-done", "group="];
    assert_eq!(queries.map(tasks), [6, 6, 3, 3, 0]);
    assert_mentions(&get("metrics?timeframe=today").refused(400), &["timeframe", "last_day"]);
}

#[test]
fn a_token_is_needed_for_all_data_and_shows_only_its_company() {
    let company = |variable| json!({"tokenEnv": variable, "dailyTokens": 1_000_000});
    let schedule = json!({"id": "globex-nightly", "company": "globex", "prompt": "q",
                          "trigger": "cron", "schedule": "0 3 29 2 *"});
    let rig = Rig::sound()
        .config(json!({"companies": {"acme": company("A"), "globex": company("G")}}))
        .config(json!({"tasks": [schedule]}))
        .env("A", "token-of-acme")
        .env("G", "token-of-globex");
    let (batcher, server, monitor) = (rig.batcher(), Served::dashboard(&rig), rig.monitor());
    ["acme", "globex"].iter().for_each(|company| work_for(&batcher, company));
    let call = json!({"session": "globex-agent", "company": "globex", "tool": "Read"});
    monitor.call("record_tool_call", call);
    until("the monitor knows all", || {
        let report = monitor.call("get_health_report", json!({}));
        report["queue_depth"] == 2 && report["task_count"] == 6
    });

    server.get("/", None).with_status(200);
    let acme = |path: &str| server.get(path, Some("token-of-acme"));
    for route in DATA_ROUTES {
        server.get(route, None).with_status(401);
        server.get(route, Some("wrong")).with_status(401);
        acme(&format!("{route}?company=globex")).with_status(403);
        for query in ["", "?company=", "?company=%20", "?group=globex-done"] {
            let text = acme(&format!("{route}{query}")).with_status(200).text();
            assert!(text.contains("acme") && !text.contains("globex"), "{route}{query}: {text}");
        }
    }
    assert_eq!(acme("/api/dashboard/health").json()["queue_depth"], 1);
    assert_eq!(acme("/api/dashboard/timeline?session=globex-agent").json()["items"], json!([]));
}

#[test]
fn the_page_is_confined_and_strangers_are_refused() {
    let rig = Rig::sound();
    let server = Served::dashboard(&rig);
    let page = server.get("/", None).with_status(200);
    let policy = &page.headers["content-security-policy"];
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");

    for route in DATA_ROUTES.iter().chain(&["/"]) {
        for header in [("Host", "evil.example"), ("Origin", "http://evil.example")] {
            server.request(&format!("GET {route}"), &[header], "").with_status(403);
        }
    }
    let taken = rig.run(Program::Monitor, &["serve", "--listen", server.address()]);
    assert_mentions(&taken.expect_code(2).stderr, &["--listen"]);
}

#[test]
fn prometheus_gets_true_sums_in_few_series_whatever_companies_are_called() {
    let rig = Rig::sound();
    let event = |number: usize| {
        json!({"id": format!("s:{number}"), "at": 0, "company": format!("\"{number}\\\n"),
               "type": "tasks", "group": number.to_string(), "done": 2, "durations_ms": [63, 64]})
    };
    let (monitor, server) = (rig.monitor(), Served::dashboard(&rig));
    let scrape = |numbers: std::ops::Range<usize>| {
        monitor.call("record_events", json!({"events": numbers.map(event).collect::<Value>()}));
        server.get("/metrics", None).with_status(200).text()
    };
    let samples = |text: &str| -> Vec<(String, f64)> {
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let pairs = lines.map(|line| line.rsplit_once(' ').unwrap());
        pairs.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
    };
    let series = |text: &str| samples(text).into_iter().map(|s| s.0).collect::<HashSet<_>>();

    let (before, text) = (scrape(200..260), scrape(0..200));
    assert_eq!(series(&before), series(&text));
    let tasks = samples(&text).into_iter().filter(|s| s.0.starts_with("llm_batcher_tasks_total"));
    assert_eq!(tasks.map(|(_, value)| value).sum::<f64>(), 520.0);
    for line in [
        r#"llm_batcher_tasks_total{company="\"200\\\n",status="done"} 2"#,
        r#"llm_batcher_tasks_total{company="(other)",status="done"} 420"#,
        r#"llm_batcher_task_duration_seconds_bucket{le="0.063"} 260"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line}");
    }
    assert!(series(&text).iter().all(|series| !series.contains("usd")), "unknown is not free");
}

#[cfg(unix)]
#[test]
fn an_unusable_store_is_explained_and_a_signal_ends_the_server() {
    let rig = Rig::sound().on_sqlite();
    rig.write("data", "a file in the way");
    let mut server = Served::dashboard(&rig);
    assert_mentions(&server.get("/api/dashboard/metrics", None).refused(503), &["--data-dir"]);
    process::signal(server.pid(), "TERM");
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn a_tokens_holder_gets_no_path_with_a_job_or_from_a_damaged_store() {
    let rig = Rig::sound()
        .config(json!({"companies": {"acme": {"tokenEnv": "A"}}}))
        .env("A", "token-of-acme");
    rig.batcher().call("submit_prompts", json!({"prompts": ["a", "b"], "company": "acme"}));
    rig.metrics(2);
    let server = Served::dashboard(&rig);
    let get = || server.get("/api/dashboard/jobs", Some("token-of-acme")).text();
    let folder = rig.path("").display().to_string();
    let listed = eventually("the job is listed", || Some(get()).filter(|it| it.contains("job_id")));
    rig.write("junk", "not a database, but long enough to be taken for one".repeat(50));
    std::fs::rename(rig.path("junk"), rig.path("data/monitor.db")).unwrap();
    let refusal =
        eventually("it is noticed", || Some(get()).filter(|it| it.contains("store_unavailable")));
    assert!(!listed.contains(&folder) && !refusal.contains(&folder), "{listed} {refusal}");
}
