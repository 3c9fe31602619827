//! Reading, paging, repeating and cancelling.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const MAX_RESULT_CHARS: usize = 45_000;

/// Follows the cursor, checks the size of every page, and returns them all.
fn pages(host: &Host, first: Value) -> Vec<Value> {
    let next = |page: &Value| {
        assert!(page.to_string().chars().count() < MAX_RESULT_CHARS);
        Some(host.call("get_results", json!({"cursor": page.get("next_cursor")?})))
    };
    std::iter::successors(Some(first), next).collect()
}

#[test]
fn a_submitter_who_waits_gets_the_task_that_a_later_read_finds() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "refused" => Reply::error(400, "content_policy_violation", "No."),
        "long" => Reply::text("word ".repeat(2_000)),
        _ => Reply::text("a \0 \u{1} \"ß\""),
    });
    let host = rig.batcher();
    for (prompt, status) in [("short", "done"), ("long", "done"), ("refused", "failed")] {
        let arguments = json!({"prompt": prompt, "label": prompt, "idempotency_key": prompt});
        let task = host.call("submit_prompt", arguments.clone());
        assert_eq!([&task["status"], &task["label"]], [status, prompt]);
        assert_eq!(task, host.call("get_results", json!({"ids": [task["id"]]}))["tasks"][0]);
        assert_eq!(task, host.call("submit_prompt", arguments));
    }
}

#[test]
fn results_are_found_by_id_job_group_and_label_and_reading_consumes_nothing() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let job = host.call("submit_prompts", json!({"prompts": ["a", "b"], "group": "g"}));
    let task = host.call("submit_prompt", json!({"prompt": "c", "group": "g", "label": "third"}));
    assert_eq!(task["label"], "third");
    host.call("flush_group", json!({"group": "g"}));

    for _ in 0..2 {
        for (query, expected) in [
            (json!({"ids": [task["id"]]}), &["c"][..]),
            (json!({"job_id": job["job_id"]}), &["a", "b"]),
            (json!({"group": "g"}), &["a", "b", "c"]),
            (json!({"label": "third"}), &["c"]),
            (json!({"group": "g", "status": "failed"}), &[]),
        ] {
            assert_answered(tasks(&host.call("get_results", query)), expected);
        }
    }
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn reading_a_group_does_not_close_its_window() {
    let rig = Rig::sound();
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "a", "group": "triage"}));
    let list = host.call("get_results", json!({"group": "triage", "wait_ms": 200}));
    assert_eq!((&list["pending"], &list["counts"]), (&json!(1), &json!({"queued": 1})));
    assert_mentions(&host.call("get_status", json!({})).to_string(), &["triage"]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn a_wait_that_runs_out_is_no_error_and_the_task_goes_on() {
    let (rig, gate) = Rig::gated();
    let host = rig.batcher();
    let task = host.call("submit_prompt", json!({"prompt": "a", "wait_ms": 50}));
    rig.provider.request(0);
    let running = host.call("get_results", json!({"ids": [task["id"]], "wait_ms": 0}));
    assert_eq!(column(tasks(&running), "status"), ["running"]);
    gate.open();
    assert_answered(tasks(&host.call("get_results", json!({"ids": [task["id"]]}))), &["a"]);
}

#[test]
fn cancelling_a_call_ends_only_its_wait() {
    let (rig, gate) = Rig::gated();
    let host = rig.batcher();
    let call = host.start("submit_prompt", json!({"prompt": "a", "label": "mine"}));
    rig.provider.request(0);
    host.notify("notifications/cancelled", json!({"requestId": call.0}));
    host.call("get_status", json!({}));
    gate.open();
    assert_answered(tasks(&host.call("get_results", json!({"label": "mine"}))), &["a"]);
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn a_job_of_over_a_hundred_returns_a_cursor_and_counts_that_cover_every_page() {
    let rig = Rig::sound();
    let (host, prompts) = (rig.batcher(), prompts("question", 1200));
    let first = host.call("submit_prompts", json!({"prompts": prompts}));
    assert!(tasks(&first).is_empty());

    let pages = pages(&host, first);
    assert!(pages.len() > 2);
    for page in &pages {
        assert_eq!((&page["pending"], &page["counts"]), (&json!(0), &json!({"done": 1200})));
    }
    let all: Vec<Value> = pages.iter().flat_map(tasks).cloned().collect();
    assert_answered(&all, &prompts);
}

#[test]
fn a_long_answer_comes_in_parts() {
    // Quotes and line breaks double in JSON, and a part must not end inside a character.
    let long = "\"é\"\n🙂 word.".repeat(12_000);
    let said = long.clone();
    let rig = Rig::new(move |request| {
        Reply::each(request, |text| if text == "long" { said.clone() } else { text.into() })
    });
    let host = rig.batcher();
    let arguments = json!({"prompts": ["before", "long", "after"], "mode": "separate"});
    let pages = pages(&host, host.call("submit_prompts", arguments));

    let all: Vec<Value> = pages.iter().flat_map(tasks).cloned().collect();
    let parts = &all[1..all.len() - 1];
    assert!(column(&all, "answer").concat() == format!("before{long}after"));
    assert!(parts.len() > 2 && parts.iter().all(|part| part["id"] == parts[0]["id"]));
    assert!(parts[..parts.len() - 1].iter().all(|part| part["answer_complete"] == false));
    assert_ne!(parts[parts.len() - 1]["answer_complete"], false);
    assert!(parts.is_sorted_by(|a, b| a["answer_offset"].as_u64() < b["answer_offset"].as_u64()));
}

#[test]
fn a_lone_tasks_long_answer_is_bounded_too() {
    let rig = Rig::new(|_| Reply::text("word ".repeat(20_000)));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a"}));
    assert!(task.to_string().len() < MAX_RESULT_CHARS);
    assert_eq!((&task["status"], &task["answer_complete"]), (&json!("done"), &json!(false)));
}

#[test]
fn an_idempotency_key_returns_the_first_calls_tasks_even_in_another_process() {
    let rig = Rig::sound();
    let call = json!({"prompts": ["a", "b"], "idempotency_key": "k"});
    let first = rig.batcher().call("submit_prompts", call.clone());
    let host = rig.batcher();
    let again = host.call("submit_prompts", call);
    assert_eq!((tasks(&again), &again["job_id"]), (tasks(&first), &first["job_id"]));
    assert_eq!(rig.provider.count(), 1);

    let changed = json!({"prompts": ["a", "c"], "idempotency_key": "k"});
    assert_mentions(&host.refusal("submit_prompts", changed.clone()), &["idempotency_key"]);
    let mut elsewhere = changed;
    elsewhere["company"] = "acme".into();
    assert_answered(tasks(&host.call("submit_prompts", elsewhere)), &["a", "c"]);
}

#[test]
fn racing_calls_with_one_idempotency_key_make_one_task() {
    let rig = Rig::sound();
    let hosts = [rig.batcher(), rig.batcher()];
    let start =
        |host: &Host| host.start("submit_prompt", json!({"prompt": "a", "idempotency_key": "k"}));
    let calls: Vec<_> = hosts.iter().cycle().take(8).map(|host| (host, start(host))).collect();
    let results: Vec<Value> = calls.into_iter().map(|(host, call)| host.finish(call)).collect();
    assert_answered(&results, &["a"; 8]);
    assert!(results.iter().all(|task| task["id"] == results[0]["id"]));
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn cancelled_tasks_are_never_sent() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let one = host.call("submit_prompt", json!({"prompt": "by id", "group": "g"}));
    let job = host.call("submit_prompts", json!({"prompts": ["by", "job"], "group": "g"}));
    host.call("submit_prompts", json!({"prompts": ["by", "their", "group"], "group": "h"}));
    host.call("submit_prompt", json!({"prompt": "kept", "group": "g"}));

    for (which, count) in [
        (json!({"ids": [one["id"]]}), 1),
        (json!({"ids": [one["id"]]}), 0),
        (json!({"job_id": job["job_id"]}), 2),
        (json!({"group": "h", "company": "acme"}), 0),
        (json!({"group": "h"}), 3),
    ] {
        assert_eq!(host.call("cancel_tasks", which.clone())["cancelled"], count, "{which}");
    }
    host.call("flush_group", json!({"group": "h"}));
    host.call("flush_group", json!({"group": "g"}));
    let list = host.call("get_results", json!({"group": "g"}));
    assert_eq!(list["counts"], json!({"cancelled": 3, "done": 1}));
    assert_eq!(rig.provider.texts(), ["kept"]);
    assert_eq!(host.call("cancel_tasks", json!({"group": "g"}))["cancelled"], 0);
}

#[test]
fn cancelling_a_running_task_spares_its_neighbours() {
    let (rig, gate) = Rig::gated();
    let host = rig.batcher();
    let job = host.call("submit_prompts", json!({"prompts": ["a", "b"], "wait_ms": 0}));
    rig.provider.request(0);
    assert_eq!(host.call("cancel_tasks", json!({"ids": [tasks(&job)[0]["id"]]}))["cancelled"], 1);
    gate.open();

    let list = host.call("get_results", json!({"job_id": job["job_id"]}));
    assert_eq!(column(tasks(&list), "status"), ["cancelled", "done"]);
    assert_eq!(column(tasks(&list), "answer"), ["", &answer_to("b")]);
}

#[test]
fn cancelling_a_whole_batch_hangs_up_and_wakes_its_caller() {
    let (rig, _shut) = Rig::gated();
    let host = rig.batcher();
    let call = host.start("submit_prompt", json!({"prompt": "a", "label": "mine"}));
    rig.provider.request(0);
    let running = host.call("get_results", json!({"label": "mine", "wait_ms": 0}));
    host.call("cancel_tasks", json!({"ids": column(tasks(&running), "id")}));
    assert_eq!(host.finish(call)["status"], "cancelled");
    until("the batcher hangs up", || rig.provider.open() == 0);
}

#[test]
fn counts_of_many_long_choices_leave_room_on_the_page() {
    let choices = prompts(&"字".repeat(190), 200);
    let rig = Rig::new(|request| Reply::each(request, str::to_owned));
    let rig = rig.provider_config(json!({"contextTokens": 1_000_000}));
    let list =
        rig.batcher().call("submit_prompts", json!({"prompts": choices, "choices": choices}));
    let counted: u64 = list["counts"].as_object().unwrap().values().flat_map(|n| n.as_u64()).sum();
    assert_eq!((&list["counts"]["done"], counted), (&json!(200), 400));
    assert!(list.to_string().len() < 45_000);
}
