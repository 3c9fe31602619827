//! What jobs cost against asking alone, and how true the claimed saving is, at a scripted
//! provider that bills as vendors do.

use llm_batcher_tests::Workload::{Choices, FreeText, Schema};
use llm_batcher_tests::{Tokenizer, Wire, harming, label, merge};
use serde_json::{Value, json};

fn main() {
    perfect_model();
    nearly_right_models();
}

fn perfect_model() {
    println!("| Job | Mode | Cache | Tokens | Requests | Paid | Claimed saving | Dry run |");
    println!("|---|---|---|---|--:|--:|--:|--:|");
    for (name, workload, mode) in [
        ("`choices`, 4,800 tokens shared", Choices(4_800), None),
        ("`choices`, 640 tokens shared", Choices(640), None),
        ("`schema`, 50 tokens shared", Schema(50), None),
        ("Free text, nothing shared", FreeText(0), None),
        ("Free text, nothing shared", FreeText(0), Some("consolidate")),
    ] {
        for wire in [Wire::OpenAi, Wire::Anthropic] {
            for tokenizer in [Tokenizer::Length, Tokenizer::Words] {
                let alone = workload.run(wire, tokenizer, json!({"mode": "separate"})).vendor.usd();
                let job = workload.run(wire, tokenizer, json!({"mode": mode}));
                let [paid, claimed, forecast] = [
                    job.vendor.usd(),
                    job.claimed("estimated_savings_usd"),
                    job.forecast["estimated_cost_usd"].as_f64().unwrap(),
                ]
                .map(|usd| format!("{:.1}%", 100.0 * usd / alone));
                let (mode, requests) = (mode.unwrap_or("default"), job.rig.provider.count());
                println!(
                    "| {name} | {mode} | {wire:?} | {tokenizer:?} | {requests} | {paid} | {claimed} | {forecast} |"
                );
            }
        }
    }
}

/// 2,000 short rows under 500 tokens of instructions. In any batch, a random share of the rows get a wrong label.
fn nearly_right_models() {
    const ROWS: usize = 2_000;
    const JOBS: u64 = 3;
    let run = |agreement: u8, seed: u64, options: Value| {
        let mut rng = fastrand::Rng::with_seed(seed + 100 * u64::from(agreement));
        let harmed: Vec<bool> = (0..ROWS).map(|_| rng.u8(..100) >= agreement).collect();
        let ((rig, vendor), mut job) =
            (harming(move |row, _| harmed[row]), Choices(500).arguments(ROWS));
        merge(&mut job, options);
        let wrong = label(&rig, &job).1;
        (vendor.usd(), 1.0 - wrong as f64 / ROWS as f64)
    };
    let alone = run(100, 0, json!({"mode": "separate"})).0;
    println!("\n| Goal | Same in batches | Mean bill | Dearest | Least same in the output |");
    println!("|---|--:|--:|--:|--:|");
    for (goal, options) in [("Default", json!({})), ("0.95", json!({"guarantee": 0.95}))] {
        let mut all = Vec::new();
        let report = |name: &str, jobs: &[(f64, f64)]| {
            let bills = || jobs.iter().map(|job| 100.0 * job.0 / alone);
            let (mean, dearest) =
                (bills().sum::<f64>() / jobs.len() as f64, bills().fold(0.0, f64::max));
            let least = jobs.iter().map(|job| 100.0 * job.1).fold(100.0, f64::min);
            println!("| {goal} | {name} | {mean:.0}% | {dearest:.0}% | {least:.1}% |");
        };
        for agreement in [98, 97, 96, 95, 94, 93, 92, 90, 88, 86] {
            let jobs: Vec<_> =
                (0..JOBS).map(|seed| run(agreement, seed, options.clone())).collect();
            report(&format!("{agreement}%"), &jobs);
            all.extend(jobs);
        }
        report("All", &all);
    }
}
