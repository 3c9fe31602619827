//! Jobs that must keep a share of their answers equal to asking alone.

use llm_batcher_tests::Workload::Choices;
use llm_batcher_tests::*;
use serde_json::{Value, json};

fn arguments(tasks: usize) -> Value {
    let mut job = Choices(640).arguments(tasks);
    job["guarantee"] = 0.95.into();
    job
}

#[test]
fn a_sound_models_3000_tasks_are_certified_in_few_requests_and_the_cost_is_told() {
    let rig = harming(|_, _| false).0.batching(json!({"maxTasks": 10}));
    let mut dry_run = arguments(3_000);
    dry_run["dry_run"] = true.into();
    let forecast = rig.batcher().call("submit_prompts", dry_run)["requests"].as_u64().unwrap();
    let (list, wrong) = label(&rig, &arguments(3_000));
    let (requests, guarantee) = (rig.provider.count(), &list["guarantee"]);
    assert!(wrong == 0 && requests <= 420 && forecast.abs_diff(requests as u64) < 10, "{requests}");
    assert_eq!((&guarantee["status"], &guarantee["batch_size"]), (&json!("certified"), &json!(10)));
    let audit = &list["audit"];
    assert_eq!(
        [&guarantee["test_requests"], &audit["checked"], &audit["agreed"]],
        [requests - 300; 3]
    );
    assert!(
        audit["at_least"].as_f64() >= Some(0.95) && guarantee["test_cost_usd"].as_f64() > Some(0.0)
    );
}

#[test]
fn the_largest_sound_size_is_taken_and_discarded_answers_save_nothing() {
    let (rig, vendor) = harming(|row, size| size > 5 && row % 4 != 0);
    let (list, wrong) = label(&rig, &arguments(1_000));
    assert_eq!((wrong, &list["guarantee"]["batch_size"]), (0, &json!(5)));
    assert!(list["audit"]["at_least"].as_f64() >= Some(0.95), "{}", list["audit"]);

    let alone =
        Choices(640).run(Wire::OpenAi, Tokenizer::Length, json!({"mode": "separate"})).vendor.usd();
    let claimed = list["savings"]["estimated_savings_usd"].as_f64().unwrap();
    assert!((claimed - (alone - vendor.usd())).abs() < 0.02 * alone, "{claimed}");
    let monitored = rig.metrics(1_000)["total"].take();
    assert!((monitored["estimated_savings_usd"].as_f64().unwrap() - claimed).abs() < 1e-6);
    for figures in [&list["savings"], &monitored] {
        assert_eq!(figures["requests_saved"], 1_000 - rig.provider.count());
    }
}

#[test]
fn a_run_that_is_paused_keeps_its_evidence_and_its_withheld_answers() {
    let ((whole, _), job) = (harming(|_, _| false), arguments(600));
    label_file(&whole, &job, &["--guarantee", "0.95"]).0.expect_code(0);

    let (rig, _) = harming(|_, _| false);
    let run = || label_file(&rig, &job, &["--guarantee", "0.95", "--max-cost", "0.03"]).0;
    assert_mentions(&run().expect_code(3).stderr, &["batching cost", "is testing"]);
    let last = std::iter::repeat_with(run).take(20).find(|output| output.code != Some(3)).unwrap();
    assert_mentions(&last.expect_code(0).stderr, &["600 of 600 done", "95% confidence"]);
    let batched: usize = rig.provider.batch_sizes().iter().filter(|size| **size > 1).sum();
    let (requests, usual) = (rig.provider.count(), whole.provider.count());
    assert!(batched <= 600 && requests <= usual + 25, "{batched}, {requests} against {usual}");
}

#[test]
fn a_forecast_covers_the_test_at_the_batch_tier() {
    let ((rig, vendor), job) = (harming(|_, _| false), arguments(1_200));
    let flags = ["--guarantee", "0.95", "--tier", "batch"];
    let forecast =
        label_file(&rig, &job, &[&flags[..], &["--dry-run"]].concat()).0.json_lines().remove(0);
    let usd = forecast["estimated_cost_usd"].as_f64().unwrap();
    let cap = (1.1 * usd).to_string();
    label_file(&rig, &job, &[&flags[..], &["--max-cost", &cap]].concat()).0.expect_code(0);
    assert_near(&usd.into(), vendor.usd(), 0.1);
}

#[test]
fn a_model_that_changes_too_many_answers_still_batches_as_many_rows_as_may_be() {
    let run = || {
        let (rig, _) = harming(|row, _| is_among(row, 0.08));
        (label(&rig, &arguments(1_000)).1, rig.provider.count())
    };
    assert_mostly(run, |(wrong, requests)| *wrong <= 50 && *requests < 950);
}

#[test]
fn harm_in_the_last_rows_is_found() {
    let (rig, _) = harming(|row, _| row >= 450);
    assert!(label(&rig, &arguments(600)).1 <= 30);
}

#[test]
fn when_every_size_is_harmful_every_task_goes_alone() {
    let (rig, _) = harming(|_, _| true);
    let (list, wrong) = label(&rig, &arguments(600));
    assert_eq!((wrong, &list["guarantee"]["status"]), (0, &json!("alone")));
    assert_eq!(list["audit"]["at_least"], 1.0);
    assert_mentions(&list["warnings"].to_string(), &["no batch size", "95%"]);
}

#[test]
fn a_repeated_prompt_weighs_as_often_as_it_comes() {
    let (rig, _) = harming(|row, _| row == 0);
    let mut job = arguments(600);
    let first = job["prompts"][0].clone();
    job["prompts"].as_array_mut().unwrap().extend(vec![first; 200]);
    job["dedupe"] = true.into();
    assert_eq!(label(&rig, &job).1, 0);
}

#[test]
fn run_says_when_a_job_is_too_small_and_what_a_test_cost() {
    for (rows, words) in [
        (40, ["too small", "0 checked"]),
        (600, ["of the answers equal asking alone", "checking cost"]),
    ] {
        let (rig, _) = harming(|_, _| false);
        let output = label_file(&rig, &arguments(rows), &["--guarantee", "0.95"]).0;
        assert_mentions(&output.expect_code(0).stderr, &words);
        assert_eq!(rig.provider.count() == rows, rows == 40);
    }
}

#[test]
fn a_test_goes_on_after_a_crash_with_a_template_and_in_a_group() {
    let (rig, _) = harming(|row, size| size > 5 && row % 4 != 0);
    let (mut host, job) = (rig.batcher(), arguments(600));
    let mut templated = job.clone();
    let item = |text: &Value| json!({"text": text});
    let items: Value = job["prompts"].as_array().unwrap().iter().map(item).collect();
    merge(
        &mut templated,
        json!({"prompts": null, "items": items, "template": "{{ item.text }}", "group": "g"}),
    );
    let list = host.call("submit_prompts", templated);
    rig.provider.request(20);
    host.kill();
    let (list, wrong) = labelled(&rig.batcher(), &job, &list);
    assert_eq!((wrong, &list["guarantee"]["batch_size"]), (0, &json!(5)));
}

#[test]
fn no_answer_is_given_out_before_the_verdict_or_without_one() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| match request.is_lone() {
        true => Reply::error(401, "invalid_api_key", "revoked").behind(&held),
        false => Reply::each(request, |_| "other".into()),
    });
    let (host, mut job) = (rig.batcher(), arguments(600));
    job["wait_ms"] = 0.into();
    let of_job = json!({"job_id": host.call("submit_prompts", job)["job_id"], "wait_ms": 0});
    eventually("a check leaves", || rig.provider.batch_sizes().contains(&1).then_some(()));
    let list = host.call("get_results", of_job.clone());
    assert_eq!((&list["pending"], &list["guarantee"]["status"]), (&json!(600), &json!("testing")));
    assert_mentions(&list["tasks"].to_string(), &["checked against asking alone"]);

    gate.open();
    let list = host.call("get_results", json!({"job_id": of_job["job_id"], "wait_ms": 45_000}));
    assert_eq!(list["counts"], json!({"failed": 600}));
}

#[test]
fn what_cannot_be_guaranteed_is_refused() {
    let rig = Rig::sound();
    let host = rig.batcher();
    for (options, word) in [
        (json!({"guarantee": 95}), "0.95"),
        (json!({"guarantee": 1}), "separate"),
        (json!({"guarantee": -0.5}), "above 0"),
        (json!({"choices": null}), "free text"),
        (json!({"stream": true}), "stream"),
    ] {
        let mut job = arguments(3);
        merge(&mut job, options);
        assert_mentions(&host.refusal("submit_prompts", job), &["guarantee", word]);
    }
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn reused_rows_that_their_own_checks_speak_against_are_tested_anew() {
    let is_hard = |row: usize| row.is_multiple_of(12);
    let (rig, _) = harming(move |row, _| is_hard(row));
    let mut job = Workload::Choices(500).arguments(1_200);
    label_file(&rig, &job, &["--guarantee", "0.95"]).0.expect_code(0);
    let prompts = job["prompts"].as_array_mut().unwrap();
    prompts.retain(|prompt| is_hard(row_of(prompt.as_str().unwrap())));
    let (output, wrong) = label_file(&rig, &job, &["--guarantee", "0.95"]);
    assert!(wrong <= 5, "{wrong}: {}", output.stderr);
}
