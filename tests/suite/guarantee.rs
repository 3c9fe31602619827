//! Jobs that must keep a share of their answers equal to asking alone.

use llm_batcher_tests::Workload::Choices;
use llm_batcher_tests::*;
use serde_json::{Value, json};

fn number_of(prompt: &str) -> usize {
    prompt.split([' ', ':']).nth(1).unwrap().parse().unwrap()
}

/// A vendor whose batched answer is wrong where `is_harmed(row, batch size)`.
fn harming(is_harmed: fn(usize, usize) -> bool) -> (Rig, Vendor) {
    let vendor = Vendor::new(Tokenizer::Length, 1_024);
    let billing = vendor.clone();
    let rig = Rig::new(move |request| {
        billing.reply(request, |prompt| match label_of(prompt) {
            right if request.is_lone() || !is_harmed(number_of(prompt), request.tasks.len()) => {
                right.into()
            }
            "other" => "login".into(),
            _ => "other".into(),
        })
    });
    (rig.provider_config(Vendor::settings(Wire::OpenAi)), vendor)
}

fn arguments(tasks: usize) -> Value {
    let mut job = Choices(640).arguments(tasks);
    job["guarantee"] = 0.95.into();
    job
}

/// The list of a job that has ended, and how many of its answers are wrong.
fn outcome(host: &Host, job: &Value, list: &Value) -> (Value, usize) {
    let list = host.call("get_results", json!({"job_id": list["job_id"], "wait_ms": 45_000}));
    let prompts = job["prompts"].as_array().unwrap();
    assert_eq!(list["counts"]["done"], prompts.len(), "{}", list["counts"]);
    let is_wrong =
        |(task, prompt): &(&Value, &Value)| task["answer"] != label_of(prompt.as_str().unwrap());
    let wrong = host.all_tasks(&list).iter().zip(prompts).filter(is_wrong).count();
    (list, wrong)
}

fn run(rig: &Rig, job: Value) -> (Value, usize) {
    let host = rig.batcher();
    outcome(&host, &job, &host.call("submit_prompts", job.clone()))
}

#[test]
fn a_sound_models_3000_tasks_are_certified_in_few_requests_and_the_cost_is_told() {
    let (rig, _) = harming(|_, _| false);
    let mut dry_run = arguments(3_000);
    dry_run["dry_run"] = true.into();
    let forecast = rig.batcher().call("submit_prompts", dry_run)["requests"].as_u64().unwrap();
    let (list, wrong) = run(&rig, arguments(3_000));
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
    let (rig, vendor) = harming(|row, size| size > 5 && row % 2 == 0);
    let (list, wrong) = run(&rig, arguments(1_000));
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
fn a_run_that_is_paused_in_its_test_claims_no_saving_and_says_what_is_lost() {
    let ((rig, _), job) = (harming(|_, _| false), arguments(600));
    rig.write("in.json", job["prompts"].to_string());
    let flags = [
        "--system",
        job["system"].as_str().unwrap(),
        "--choices",
        "billing,delivery,login,other",
        "--guarantee",
        "0.95",
        "--max-cost",
        "0.03",
    ];
    let output = rig.run(Program::Batcher, &[&["run", "in.json"][..], &flags].concat());
    assert_mentions(&output.expect_code(3).stderr, &["batching cost", "starts the test again"]);
}

#[test]
fn harm_in_the_last_rows_sends_every_task_alone() {
    let (rig, _) = harming(|row, _| row >= 450);
    let (list, wrong) = run(&rig, arguments(600));
    assert_eq!((wrong, &list["guarantee"]["status"]), (0, &json!("alone")));
    assert_eq!(list["audit"]["at_least"], 1.0);
    assert_mentions(list["warnings"][0].as_str().unwrap(), &["no batch size", "95%"]);
}

#[test]
fn a_repeated_prompt_weighs_as_often_as_it_comes() {
    let (rig, _) = harming(|row, _| row == 0);
    let mut job = arguments(600);
    let first = job["prompts"][0].clone();
    job["prompts"].as_array_mut().unwrap().extend(vec![first; 200]);
    job["dedupe"] = true.into();
    assert_eq!(run(&rig, job).1, 0);
}

#[test]
fn run_says_when_a_job_is_too_small_and_what_a_test_cost() {
    for (rows, words) in [
        (40, ["too small", "Audit: 0 checked"]),
        (600, ["at least 95% of the answers", "The test cost"]),
    ] {
        let ((rig, _), job) = (harming(|_, _| false), arguments(rows));
        rig.write("in.json", job["prompts"].to_string());
        let system = job["system"].as_str().unwrap();
        let flags = [
            "--system",
            system,
            "--choices",
            "billing,delivery,login,other",
            "--guarantee",
            "0.95",
        ];
        let output = rig.run(Program::Batcher, &[&["run", "in.json"][..], &flags].concat());
        assert_mentions(&output.expect_code(0).stderr, &words);
        assert_eq!(rig.provider.count() == rows, rows == 40);
    }
}

#[test]
fn a_test_goes_on_after_a_crash_with_a_template_and_in_a_group() {
    let (rig, _) = harming(|row, size| size > 5 && row % 2 == 0);
    let (mut host, job) = (rig.batcher(), arguments(600));
    let mut templated = job.clone();
    let item = |text: &Value| json!({"text": text});
    let items: Value = job["prompts"].as_array().unwrap().iter().map(item).collect();
    merge(
        &mut templated,
        json!({"prompts": null, "items": items, "template": "{{ item.text }}", "group": "g"}),
    );
    let list = host.call("submit_prompts", templated);
    rig.provider.request(30);
    host.kill();
    let (list, wrong) = outcome(&rig.batcher(), &job, &list);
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
    assert_mentions(&list["tasks"].to_string(), &["`guarantee`"]);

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
        (json!({"guarantee": 0}), "above 0"),
        (json!({"choices": null}), "free text"),
        (json!({"stream": true}), "stream"),
    ] {
        let mut job = arguments(3);
        merge(&mut job, options);
        assert_mentions(&host.refusal("submit_prompts", job), &["guarantee", word]);
    }
    assert_eq!(rig.provider.count(), 0);
}
