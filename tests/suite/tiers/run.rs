//! The batch tier from the command line.

use llm_batcher_tests::*;
use serde_json::json;

use super::*;

const RUN: [&str; 6] = ["run", "rows.txt", "--tier", "batch", "--mode", "consolidate"];

/// Runs until the provider has been polled twice more, and presses Ctrl-C. Returns what was said.
fn interrupt(rig: &Rig) -> String {
    let before = rig.provider.batches().count(BatchCall::Poll);
    let run = Run::start(rig.command(Program::Batcher).args(RUN));
    until("it is polled", || rig.provider.batches().count(BatchCall::Poll) > before + 1);
    process::signal(run.pid(), "INT");
    run.finish().expect_code(130).stderr
}

fn left_at_provider() -> Rig {
    let rig = priced(Rig::sound(), Wire::OpenAi)
        .provider_config(json!({"apiKeyEnv": "KEY"}))
        .env("KEY", "first-key");
    rig.provider.batches().is_slow = true;
    rig.write("rows.txt", prompts("q", 40).join("\n"));
    assert_mentions(
        &interrupt(&rig),
        &["batch_0 is in progress", "goes on at the provider", "same command"],
    );
    rig
}

#[test]
fn after_ctrl_c_the_same_command_collects_the_batch_and_asks_only_new_rows() {
    let rig = left_at_provider();
    let report = crate::alerts::report_when(&rig, "it is shown", |it| it["alerts"] != json!([]));
    assert_eq!(column(report["alerts"].as_array().unwrap(), "kind"), ["batch_uncollected"]);
    assert_eq!(report["queues"][0]["at_provider"], 40);
    assert_eq!(rig.provider.batches().count(BatchCall::Cancel), 0);

    rig.provider.batches().is_slow = false;
    rig.write("rows.txt", prompts("q", 42).join("\n"));
    let output = rig.run(Program::Batcher, &RUN).expect_code(0);
    assert_answered(&output.json_lines(), &prompts("q", 42));
    assert_mentions(&output.stderr, &["The cheaper tier saved"]);
    assert_eq!(rig.provider.texts().len(), 42);
    assert!(rig.provider.batches().is_clean());
}

#[test]
fn another_projects_key_cannot_find_the_batch_and_pays_for_nothing() {
    let rig = left_at_provider().env("KEY", "other-key");
    assert_mentions(&interrupt(&rig), &["does not know the batch"]);
    rig.provider.batches().is_slow = false;
    let rig = rig.env("KEY", "first-key");
    assert_answered(
        &rig.run(Program::Batcher, &RUN).expect_code(0).json_lines(),
        &prompts("q", 40),
    );
    assert_eq!(rig.provider.batches().created.len(), 1);
}

#[test]
fn jobs_cancel_needs_neither_a_server_nor_the_model_and_bills_at_the_batchs_own_price() {
    let rig = left_at_provider().provider_config(json!({"model": "other", "price": {"input": 9}}));
    let jobs = rig.run(Program::Batcher, &["jobs", "--json"]).json_document();
    let cancel = ["jobs", "cancel", jobs["jobs"][0]["job_id"].as_str().unwrap(), "--json"];
    let job = rig.run(Program::Batcher, &cancel).expect_code(0).json_document();
    assert_eq!(job["counts"], json!({"done": 20, "cancelled": 20}));
    assert_near(&job["savings"]["estimated_cost_usd"], rig.provider.tokens() as f64 / 2e6, 1e-4);
}

#[test]
fn what_a_cancelled_batch_had_finished_serves_the_next_run() {
    let rig = left_at_provider();
    let jobs = rig.run(Program::Batcher, &["jobs", "--json"]).json_document();
    let cancel = ["jobs", "cancel", jobs["jobs"][0]["job_id"].as_str().unwrap()];
    assert_mentions(
        &rig.run(Program::Batcher, &cancel).expect_code(0).stdout,
        &["20 done, 20 cancelled"],
    );
    rig.run(Program::Batcher, &[&RUN[..2], &RUN[4..]].concat()).expect_code(0);
    assert_eq!(rig.provider.texts().len(), 40);
}
