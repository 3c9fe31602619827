//! Batches of more than ten.

use llm_batcher_tests::Workload::Choices;

use super::*;

fn job(tasks: usize) -> Value {
    let mut job = Choices(500).arguments(tasks);
    job["guarantee"] = 0.95.into();
    job
}

fn largest(rig: &Rig) -> usize {
    rig.provider.batch_sizes().into_iter().max().unwrap()
}

#[test]
fn sizes_go_up_from_ten_to_a_hundred_as_the_dry_run_says() {
    let replay = tickets(4_000).replay();
    let forecast =
        replay.rig.batcher().call("submit_prompts", replay.job(json!({"dry_run": true})));
    let (list, tasks) = replay.run(json!({}));
    assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
    assert_eq!((replay.rig.provider.batch_sizes()[0], largest(&replay.rig)), (10, 100));
    assert_eq!((&list["guarantee"]["batch_size"], &list["warnings"]), (&json!(100), &Value::Null));
    assert_near(&forecast["estimated_cost_usd"], replay.usd(), 0.1);
    assert!(tasks[0]["answered_by"].is_null() && list["plans"].is_null());
}

#[test]
fn max_tasks_and_the_context_bound_them() {
    let rig = harming(|_, _| false).0.batching(json!({"maxTasks": 10}));
    assert_eq!((label(&rig, &job(1_500)).1, largest(&rig)), (0, 10));

    let rig = harming(|_, _| false).0.provider_config(json!({"contextTokens": 2_500}));
    assert_eq!(label(&rig, &job(1_500)).1, 0);
    assert!((20..50).contains(&largest(&rig)), "{}", largest(&rig));
}

#[test]
fn a_size_that_changes_answers_is_given_up_and_costs_later_jobs_nothing() {
    let (rig, _) = harming(|row, size| size > 20 && is_among(row, 0.5));
    let (list, wrong) = label(&rig, &job(2_500));
    assert!(
        wrong <= 125 && list["guarantee"]["batch_size"] == 20,
        "{wrong}, {}",
        list["guarantee"]
    );
    assert_mentions(list["trust"].as_str().unwrap(), &["batch size of 50 was given up"]);
    assert_eq!(label(&rig, &Choices(500).arguments(200)).0["warnings"], Value::Null);
}

#[test]
fn a_schema_that_is_too_large_for_the_vendor_leaves_the_size_that_it_takes() {
    let vendor = Vendor::new(Tokenizer::Length, 1_024);
    let rig = Rig::new(move |request| match request.tasks.len() {
        ..=30 => vendor.reply(request, |prompt| label_of(prompt).into()),
        _ => Reply::error(400, "invalid_request_error", "Schema is too complex for compilation."),
    });
    let rig = rig.provider_config(Vendor::settings(Wire::OpenAi));
    let (list, wrong) = label(&rig, &job(2_500));
    assert_eq!((wrong, &list["guarantee"]["batch_size"]), (0, &json!(20)));
    assert!(rig.provider.batch_sizes().iter().filter(|size| **size > 30).count() <= 3);
    assert!(rig.provider.requests().iter().all(|request| request.schema().is_some()));
}
