//! The default floor, with models that are only nearly right.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use llm_batcher_tests::Workload::Choices;
use llm_batcher_tests::*;
use serde_json::{Value, json};

/// What the vendor bills for asking each task of `job` alone.
fn lone_usd(job: &Value) -> f64 {
    let ((rig, vendor), mut sample) = (harming(|_, _| false), job.clone());
    let prompts = sample["prompts"].as_array_mut().unwrap();
    let rows = prompts.len();
    prompts.truncate(60);
    sample["mode"] = "separate".into();
    label(&rig, &sample);
    vendor.usd() * rows as f64 / 60.0
}

#[test]
fn the_bill_rises_with_the_harm_and_the_figures_stay_true() {
    let job = Choices(500).arguments(1_000);
    let alone = lone_usd(&job);
    for (harm, bills, most_wrong) in
        [(0.03, 0.2..0.5, 30), (0.12, 0.5..0.95, 100), (0.6, 1.0..1.05, 0)]
    {
        let run = || {
            let (rig, vendor) = harming(move |row, _| is_among(row, harm));
            let (list, wrong) = label(&rig, &job);
            assert_near(&list["savings"]["estimated_cost_usd"], vendor.usd(), 1e-4);
            let claimed = list["savings"]["estimated_savings_usd"].as_f64().unwrap();
            assert!((claimed - (alone - vendor.usd())).abs() < 0.02 * alone, "{harm}: {claimed}");
            assert!(list["audit"]["at_least"].as_f64() >= Some(0.9), "{}", list["audit"]);
            (vendor.usd() / alone, wrong)
        };
        assert_mostly(run, |(bill, wrong)| bills.contains(bill) && *wrong <= most_wrong);
    }
}

#[test]
fn a_job_of_twenty_is_tested_and_a_smaller_one_says_that_it_was_not() {
    for (tasks, wrong, words) in [(19, 19, "not known"), (20, 0, "asked alone")] {
        let (rig, _) = harming(|_, _| true);
        let (list, found) =
            label(&rig.batching(json!({"mode": "consolidate"})), &Choices(500).arguments(tasks));
        assert_eq!(found, wrong);
        assert_mentions(list["trust"].as_str().unwrap(), &[words]);
    }
}

#[test]
fn small_jobs_add_up_and_each_says_what_is_known() {
    let (rig, _) = harming(|_, _| false);
    let (host, job) = (rig.batcher(), Choices(500).arguments(10));
    let lists: Vec<Value> = (0..8).map(|_| host.call("submit_prompts", job.clone())).collect();
    let checked: Vec<u64> =
        lists.iter().map(|list| list["audit"]["checked"].as_u64().unwrap()).collect();
    assert_eq!(checked, [0, 10, 10, 10, 0, 0, 0, 1]);
    assert!(lists[5]["audit"]["at_least"].as_f64() >= Some(0.9), "{}", lists[5]["audit"]);
    assert_mentions(
        lists[5]["trust"].as_str().unwrap(),
        &["95% confidence", "under these instructions"],
    );
}

#[test]
fn a_later_job_starts_from_the_evidence_but_proves_its_own_rows() {
    let (rig, _) = harming(|row, _| row >= 600);
    let all = Choices(500).arguments(900);
    let run = |rows: std::ops::Range<usize>| {
        let mut job = all.clone();
        job["prompts"] = all["prompts"].as_array().unwrap()[rows].into();
        let (list, wrong) = label(&rig, &job);
        (list["audit"]["checked"].as_u64().unwrap(), wrong)
    };
    let (first, second) = (run(0..300), run(300..600));
    assert!(second.0 + 8 <= first.0, "{first:?}, {second:?}");
    assert_eq!(run(600..900).1, 0);
}

#[test]
fn the_answers_of_a_try_are_asked_again_when_the_full_run_condemns_their_batches() {
    for dedupe in [&[][..], &["--dedupe"]] {
        let ((rig, _), job) = (harming(|_, _| true), Choices(500).arguments(200));
        assert_eq!(label_file(&rig, &job, &[dedupe, &["--limit", "10"]].concat()).1, 10);
        let (output, wrong) = label_file(&rig, &job, dedupe);
        assert_eq!((output.expect_code(0).json_lines().len(), wrong), (200, 0));
    }
}

#[test]
fn answers_that_an_earlier_test_passed_are_asked_again_too_and_otherwise_reused() {
    for is_harmful in [false, true] {
        let ((rig, _), job) =
            (harming(move |row, _| is_harmful && row >= 100), Choices(500).arguments(400));
        label_file(&rig, &job, &["--limit", "100"]);
        rig.provider.take_requests();
        let (output, wrong) = label_file(&rig, &job, &[]);
        let rows: HashSet<usize> = rig.provider.texts().iter().map(|text| row_of(text)).collect();
        let again = rows.iter().filter(|row| **row < 100).count();
        assert_eq!((wrong, again > 0), (0, is_harmful), "{}", output.stderr);
        assert_eq!(
            output.stderr.contains("100 from an earlier run"),
            !is_harmful,
            "{}",
            output.stderr
        );
        rig.provider.take_requests();
        label_file(&rig, &job, &[]).0.expect_code(0);
        assert_eq!(
            (rig.provider.texts().len(), rig.metrics(400)["total"]["task_count"].as_u64()),
            (0, Some(400 + again as u64))
        );
    }
}

#[test]
fn dedupe_takes_no_answer_of_a_size_that_has_since_been_condemned() {
    let (rig, _) = harming(|_, _| true);
    let mut few = Choices(500).arguments(10);
    few["dedupe"] = true.into();
    assert_eq!(label(&rig, &few).1, 10);
    let mut others = Choices(500).arguments(110);
    others["prompts"].as_array_mut().unwrap().drain(..10);
    label(&rig, &others);

    let host = rig.batcher();
    let list = host.call("submit_prompts", few);
    assert_eq!(list["savings"]["deduplicated_tasks"], Value::Null, "{list}");
}

#[test]
fn a_model_that_turns_bad_after_the_test_is_caught_before_its_answers_are_given_out() {
    let batched = Arc::new(AtomicUsize::new(0));
    let (rig, _) = harming(move |_, _| batched.fetch_add(1, SeqCst) >= 700);
    let rig = rig.provider_config(json!({"maxConcurrent": 8}));
    let (list, wrong) = label(&rig, &Choices(500).arguments(1_500));
    // Replies can overtake each other on their way back.
    assert!(wrong <= 100, "{wrong}: {}", list["trust"]);
}

#[test]
fn a_model_that_varies_by_itself_is_not_blamed_and_no_more_is_claimed_than_was_seen() {
    let run = || {
        let rig = Rig::new(|request| {
            Reply::each(request, |text| {
                label_of(&text[usize::from(fastrand::f64() < 0.08)..]).into()
            })
        });
        let list = label(&rig, &Choices(500).arguments(1_500)).0;
        (rig.provider.count(), list["trust"].to_string())
    };
    assert_mostly(run, |(requests, trust)| *requests < 1_000 && trust.contains("varies by itself"));
}

#[test]
fn a_lone_request_has_the_schema_and_the_closing_rule_of_a_batch() {
    let (rig, _) = harming(|_, _| false);
    label(&rig, &Choices(10).arguments(1));
    let request = rig.provider.request(0);
    assert_eq!(request.schema().unwrap()["properties"]["answer"]["enum"][0], "billing");
    assert!(
        request.prompt.starts_with("Ticket 0")
            && request.prompt.ends_with("delivery, login, other")
    );
}

#[test]
fn a_part_of_a_job_claims_no_more_than_its_answers_bear() {
    let (rig, _) = harming(|row, _| row < 90);
    let (host, mut job) = (rig.batcher(), Choices(500).arguments(1_000));
    let whole = labelled(&host, &job, &host.call("submit_prompts", job.clone())).0;
    let ids: Vec<Value> =
        host.all_tasks(&whole)[..100].iter().map(|task| task["id"].clone()).collect();
    let head = host.call("get_results", json!({"ids": ids}));
    let prompts = job["prompts"].take();
    let is_right =
        |(at, task): &(usize, &Value)| task["answer"] == label_of(prompts[*at].as_str().unwrap());
    let right = tasks(&head).iter().enumerate().filter(is_right).count();
    assert!(
        head["audit"]["at_least"].as_f64().unwrap() <= (right + 5) as f64 / 100.0,
        "{right}: {}",
        head["trust"]
    );
}

#[test]
fn failed_tasks_that_are_retried_get_a_test_of_their_own() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(401, "invalid_api_key", "revoked"));
    let prompts = prompts("question", 100);
    let choices: Vec<String> = prompts.iter().map(|prompt| answer_to(prompt)).collect();
    let list =
        rig.batcher().call("submit_prompts", json!({"prompts": prompts, "choices": choices}));
    assert_eq!(list["counts"], json!({"failed": 100}));
    fault.set(false);
    let output = rig
        .run(Program::Batcher, &["jobs", "retry", list["job_id"].as_str().unwrap()])
        .expect_code(0);
    let list = rig.batcher().call("get_results", json!({"job_id": list["job_id"]}));
    assert!(
        list["counts"]["done"] == 100 && list["audit"]["at_least"].as_f64() >= Some(0.9),
        "{}",
        output.stderr
    );
    assert!(rig.provider.count() < 70);
}

/// Runs the rows of `job` with `more` flags, scored against a column of its first choice.
fn run_scored(rig: &Rig, job: &Value, more: &[&str]) -> String {
    let row = |prompt| format!("{}\n", json!({"prompt": prompt, "truth": job["choices"][0]}));
    rig.write("in.jsonl", job["prompts"].as_array().unwrap().iter().map(row).collect::<String>());
    let choices: Vec<_> =
        job["choices"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    let flags = ["in.jsonl", "--choices", &choices.join(","), "--expect", "truth"];
    rig.run_rows(&[&flags, more].concat()).expect_code(0).stderr
}

#[test]
fn the_cost_of_a_thousand_counts_the_rows_that_must_go_alone() {
    let job = Choices(500).arguments(300);
    let (rig, vendor) = harming(|row, _| is_among(row, 0.12));
    let told = run_scored(
        &rig,
        &job,
        &["--system", job["system"].as_str().unwrap(), "--guarantee", "0.95"],
    );
    let line = told.lines().find(|line| line.starts_with("Cost for 1,000 rows")).unwrap();
    let last: f64 = line
        .rsplit('$')
        .next()
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .trim_end_matches('.')
        .parse()
        .unwrap();
    let checks = told.split(" checked answers").next().unwrap().rsplit(' ').next().unwrap();
    let without_checks =
        vendor.usd() - 1.5 * checks.parse::<f64>().unwrap() * lone_usd(&job) / 300.0;
    assert!(last >= 0.9 * without_checks / 0.3, "{told}");
}

#[test]
fn a_job_that_batches_would_not_make_cheaper_says_so() {
    let rig = Rig::new(|request| Reply::each(request, |_| "a".into()))
        .provider_config(json!({"price": {"input": 1, "output": 5}}));
    let told =
        run_scored(&rig, &json!({"prompts": prompts("row", 100), "choices": ["a", "b"]}), &[]);
    assert_mentions(&told, &["too short or too cheap for batches"]);
    assert_eq!(rig.provider.count(), 100);
}
