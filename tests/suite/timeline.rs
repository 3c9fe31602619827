//! The timeline, through the monitor's tools and as the batcher fills it.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn record(monitor: &Host, tool: &str, times: usize) {
    for number in 0..times {
        let summary = format!("file {number}");
        monitor.call("record_tool_call", json!({"session": "s", "tool": tool, "summary": summary}));
    }
}

fn items(monitor: &Host, arguments: Value) -> Vec<Value> {
    monitor.call("get_timeline", arguments)["items"].as_array().unwrap().clone()
}

fn counts(monitor: &Host) -> Value {
    items(monitor, json!({"session": "s"})).iter().map(|item| item["count"].clone()).collect()
}

#[test]
fn ten_reads_are_one_item_that_counts_up_and_expands() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    record(&monitor, "ReadFile", 4);
    assert_eq!(counts(&monitor), json!([1, 1, 1, 1]));
    record(&monitor, "ReadFile", 1);
    assert_eq!(counts(&monitor), json!([5]));
    record(&monitor, "ReadFile", 5);

    let [item] = &items(&rig.monitor(), json!({"session": "s", "expand": true}))[..] else {
        panic!("not one item");
    };
    assert_eq!([&item["tool"], &item["description"]], ["batch:ReadFile", "10 ReadFile calls"]);
    assert_eq!([&item["count"], &item["failed"]], [10, 0]);
    let calls = column(item["calls"].as_array().unwrap(), "summary");
    assert_eq!((calls.len(), calls[0], calls[9]), (10, "file 0", "file 4"));
}

#[test]
fn six_reads_a_write_and_four_reads_are_six_items() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    for (tool, times) in [("ReadFile", 6), ("WriteFile", 1), ("ReadFile", 4)] {
        record(&monitor, tool, times);
    }
    assert_eq!(counts(&monitor), json!([6, 1, 1, 1, 1, 1]));
}

#[test]
fn a_pause_splits_a_run_only_with_a_gap_limit() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 - 10_000;
    let calls = [0, 1, 2, 2_502, 2_503, 2_504]
        .map(|after| json!({"company": "default", "tool": "ReadFile", "at": start + after}));
    let event = json!({"id": "1", "at": start, "company": "", "type": "tool_calls", "session": "s", "calls": calls});
    monitor.call("record_events", json!({"events": [event]}));
    assert_eq!(counts(&monitor), json!([6]));

    let rig = rig.config(json!({"timeline": {"maxGapMs": 2_000}}));
    assert_eq!(counts(&rig.monitor()), json!([1, 1, 1, 1, 1, 1]));
}

#[test]
fn the_configuration_chooses_the_tools_and_the_threshold() {
    let rig = Rig::sound().config(json!({"timeline": {"threshold": 2, "tools": ["Fetch"]}}));
    let monitor = rig.monitor();
    record(&monitor, "Fetch", 2);
    record(&monitor, "ReadFile", 2);
    assert_eq!(counts(&monitor), json!([2, 1, 1]));
}

#[test]
fn a_call_is_updated_in_place_and_its_failure_shows_in_a_collapsed_item() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    let report = |status: &str| {
        let call = json!({"session": "s", "tool": "Read", "call_id": "c", "status": status,
                          "summary": "missing.txt"});
        monitor.call("record_tool_call", call);
        items(&monitor, json!({})).remove(0)
    };
    assert_eq!(report("running")["running"], 1);
    record(&monitor, "Read", 5);
    // The second is late news of its start.
    for item in [report("failed"), report("running")] {
        assert_eq!([&item["count"], &item["failed"], &item["running"]], [6, 1, 0]);
        assert_eq!(item["failures"][0]["summary"], "missing.txt");
    }
}

#[test]
fn sessions_are_kept_apart_and_listed() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    assert_eq!(monitor.call("get_timeline", json!({})), json!({"items": [], "sessions": []}));
    record(&monitor, "Read", 2);
    let other = "'; DROP TABLE calls; --";
    monitor.call("record_tool_call", json!({"session": other, "tool": "Edit", "status": "failed"}));

    let page = monitor.call("get_timeline", json!({}));
    assert_eq!(column(page["sessions"].as_array().unwrap(), "session"), [other, "s"]);
    assert_eq!([&page["sessions"][0]["failed"], &page["items"][0]["failed"]], [1, 1]);
    assert_eq!(counts(&monitor), json!([1, 1]));
    assert!(items(&monitor, json!({"session": "unknown"})).is_empty());
    assert_mentions(&monitor.refusal("record_tool_call", json!({"tool": " "})), &["tool", "blank"]);
}

#[test]
fn a_long_timeline_comes_in_bounded_pages_that_miss_nothing() {
    let rig = Rig::sound();
    let monitor = rig.monitor();
    for number in 0..600 {
        let tool = if number < 300 { "Read" } else { "Edit" };
        let status = if number == 0 { "failed" } else { "ok" };
        let call = json!({"tool": tool, "status": status, "summary": "\"".repeat(5_000)});
        monitor.call("record_tool_call", call);
    }
    let (mut all, mut before) = (Vec::new(), Value::Null);
    loop {
        let page = monitor.call("get_timeline", json!({"expand": true, "before": before}));
        assert!(page.to_string().chars().count() < 45_000);
        all.splice(0..0, page["items"].as_array().unwrap().clone());
        before = page["next_before"].clone();
        if before.is_null() {
            break;
        }
    }
    assert_eq!(all.len(), 301);
    let listed = all[0]["calls"].as_array().unwrap();
    assert_eq!(listed[0]["status"], "failed");
    assert_eq!(all[0]["calls_omitted"], 300 - listed.len());
}

#[test]
fn the_calls_of_several_companies_keep_their_order() {
    let rig = Rig::sound();
    let (batcher, monitor) = (rig.batcher(), rig.monitor());
    let companies = ["b", "a", "b", "a"];
    for company in companies {
        batcher.call("flush_group", json!({"company": company, "group": company}));
    }
    until("all arrive", || items(&monitor, json!({})).len() == 4);
    assert_eq!(column(&items(&monitor, json!({})), "description"), companies);
}

#[test]
fn the_batchers_own_calls_appear_without_their_prompts_or_answers() {
    let rig = Rig::new(|request| Reply::each(request, |_| "confidential".into()));
    let (batcher, monitor) = (rig.batcher(), rig.monitor());
    for prompt in prompts("confidential", 6) {
        let task = json!({"prompt": prompt, "group": "triage", "choices": ["confidential", "no"]});
        batcher.call("submit_prompt", task);
    }
    batcher.call("flush_group", json!({"group": "triage"}));
    batcher.refusal("submit_prompts", json!({"prompts": "confidential"}));

    let page = eventually("the calls arrive", || {
        let page = monitor.call("get_timeline", json!({"expand": true}));
        (page["sessions"][0]["calls"] == 8).then_some(page)
    });
    let items = page["items"].as_array().unwrap();
    assert_eq!(column(items, "tool"), ["batch:submit_prompt", "flush_group", "submit_prompts"]);
    assert_eq!(column(items, "description")[1..], ["triage: 6 done", "refused"]);
    assert_eq!(items[2]["failed"], 1);
    assert!(!page.to_string().contains("confidential"), "{page}");

    let other = rig.batcher();
    other.call("set_state", json!({"key": "k", "value": {}, "company": "acme"}));
    until("another batcher has a session of its own, under its caller's company", || {
        let acme = monitor.call("get_timeline", json!({"company": "acme"}));
        acme["sessions"][0]["calls"] == 1 && acme["session"] != page["session"]
    });
}
