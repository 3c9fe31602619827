//! What 1,000 tasks cost against asking alone, and how true the claimed saving is, at a scripted
//! provider that bills as vendors do.

use llm_batcher_tests::Workload::{Choices, FreeText, Schema};
use llm_batcher_tests::{Tokenizer, Wire};
use serde_json::json;

fn main() {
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
