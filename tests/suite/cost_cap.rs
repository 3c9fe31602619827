//! Jobs that may spend only so much, held against a vendor's bill.

use llm_batcher_tests::Workload::{Choices, FreeText, Schema};
use llm_batcher_tests::*;
use serde_json::json;

#[test]
fn a_job_is_paused_just_short_of_its_cap_and_goes_on_under_a_higher_one() {
    for (workload, cap) in [(Choices(640), 0.02), (Schema(2_000), 0.02), (FreeText(0), 0.005)] {
        for (wire, tokenizer) in
            [(Wire::OpenAi, Tokenizer::Length), (Wire::Anthropic, Tokenizer::Words)]
        {
            let (rig, vendor) = workload.rig(wire, tokenizer);
            let (host, mut job) = (rig.batcher(), workload.arguments(400));
            job["max_cost_usd"] = cap.into();
            let list = host.call("submit_prompts", job);
            assert!(
                0.75 * cap < vendor.usd() && vendor.usd() <= cap,
                "{workload:?}: {}",
                vendor.usd()
            );
            assert_mentions(list["warnings"][0].as_str().unwrap(), &["paused", "max_cost_usd"]);

            let resumed =
                host.call("get_results", json!({"job_id": list["job_id"], "resume": true}));
            assert!(resumed["pending"] == list["pending"] && vendor.usd() <= cap);
            let raised =
                host.call("get_results", json!({"job_id": list["job_id"], "max_cost_usd": 1}));
            assert_eq!(raised["counts"]["done"], 400);
        }
    }
}

#[test]
fn run_writes_what_it_has_at_the_cap_and_the_next_run_pays_only_for_the_rest() {
    let (rig, vendor) = FreeText(0).rig(Wire::OpenAi, Tokenizer::Length);
    rig.write("in.json", FreeText(0).arguments(300)["prompts"].to_string());
    let run = |cap| {
        rig.run(
            Program::Batcher,
            &["run", "in.json", "--group", "g", "--max-cost", cap, "-o", "out.csv"],
        )
    };
    assert_mentions(&run("0.01").expect_code(3).stderr, &["$0.01", "--max-cost"]);
    let written = rig.read("out.csv");
    let done = written.matches(",done,").count();
    assert!(vendor.usd() <= 0.01 && done > 0 && done == rig.provider.texts().len());
    assert_eq!(written.matches(",queued,").count(), 300 - done);
    run("$1").expect_code(0);
    assert_eq!(rig.provider.texts().len(), 300);
}

#[test]
fn a_cap_that_pays_for_nothing_sends_nothing_and_one_without_a_price_is_refused() {
    let (priced, _) = FreeText(0).rig(Wire::OpenAi, Tokenizer::Length);
    for (rig, cap, code, words) in [
        (&priced, "0.000001", 3, ["paused", "1 to go"]),
        (&priced, "0", 2, ["--max-cost", "above 0"]),
        (&Rig::sound(), "1", 2, ["--max-cost", "`price`"]),
    ] {
        rig.write("in.txt", "a");
        let output = rig.run(Program::Batcher, &["run", "in.txt", "--max-cost", cap]);
        assert_mentions(&output.expect_code(code).stderr, &words);
        assert_eq!(rig.provider.count(), 0);
    }
}

#[test]
fn a_templates_true_size_counts_against_the_cap() {
    let (rig, vendor) = FreeText(0).rig(Wire::OpenAi, Tokenizer::Length);
    let items: Vec<_> = (0..50).map(|n| json!({"n": n})).collect();
    let job = json!({"template": "{{ item.n }} {{ 'word ' * 2000 }}", "items": items, "max_cost_usd": 0.03});
    let list = rig.batcher().call("submit_prompts", job);
    assert!(
        (0.02..=0.03).contains(&vendor.usd()) && list["counts"]["failed"].is_null(),
        "{}",
        vendor.usd()
    );
}
