//! The bill of a provider that charges as vendors do, against asking alone and against our figures.

use std::collections::HashSet;

use llm_batcher_tests::Workload::{Choices, FreeText, Schema};
use llm_batcher_tests::*;
use serde_json::{Value, json};

/// Expects the bill to be within this `share` of asking alone, and our figures to tell it truly.
fn assert_bill(workload: Workload, options: Value, share: std::ops::Range<f64>) {
    for (wire, tokenizer) in
        [(Wire::OpenAi, Tokenizer::Length), (Wire::Anthropic, Tokenizer::Words)]
    {
        let alone = workload.run(wire, tokenizer, json!({"mode": "separate"})).vendor.usd();
        let job = workload.run(wire, tokenizer, options.clone());
        let paid = job.vendor.usd();
        assert!(share.contains(&(paid / alone)), "{wire:?}: paid {paid} against {alone}");
        assert!((job.claimed("estimated_cost_usd") / paid - 1.0).abs() < 1e-4);

        let monitored = job.rig.metrics(1_000)["total"]["estimated_savings_usd"].as_f64().unwrap();
        for claimed in [job.claimed("estimated_savings_usd"), monitored] {
            let error = (claimed - (alone - paid)) / alone;
            assert!(error.abs() <= 0.05, "{wire:?}: off by {error} of the lone bill");
        }
    }
}

#[test]
fn choices_under_a_cached_system_text_cost_a_third() {
    assert_bill(Choices(4_800), json!({}), 0.0..0.35);
}

#[test]
fn choices_under_a_system_text_too_short_to_cache_cost_under_a_third() {
    assert_bill(Choices(640), json!({}), 0.0..0.33);
}

#[test]
fn a_schema_with_little_shared_loses_no_money() {
    assert_bill(Schema(50), json!({}), 0.0..1.03);
}

#[test]
fn free_text_with_nothing_shared_loses_no_money() {
    assert_bill(FreeText(0), json!({}), 0.0..1.03);
}

#[test]
fn a_loss_that_was_asked_for_is_told_truly() {
    assert_bill(FreeText(0), json!({"mode": "consolidate"}), 2.0..6.0);
}

#[test]
fn batches_share_one_schema_and_one_request_warms_the_cache_for_each_kind() {
    for wire in [Wire::OpenAi, Wire::Anthropic] {
        for (workload, mode, misses) in [
            (Choices(2_000), "auto", 2),
            (FreeText(2_000), "auto", 1),
            (Choices(2_000), "separate", 1),
        ] {
            let (rig, vendor) = workload.rig(wire, Tokenizer::Length);
            let mut job = workload.arguments(200);
            job["mode"] = mode.into();
            assert_eq!(rig.batcher().call("submit_prompts", job)["counts"]["done"], 200);
            let requests = rig.provider.requests();
            let schemas: HashSet<_> = requests.iter().filter_map(|it| it.schema()).collect();
            assert_eq!(
                (vendor.misses(), schemas.len()),
                (misses, if matches!(workload, Choices(_)) { misses } else { 0 }),
                "{workload:?} {mode}"
            );
        }
    }
}

#[test]
fn others_wait_only_until_the_reply_that_warms_the_cache_begins() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::first(move |_| Reply::text("o").then_wait(&held).then_text("k"));
    let mut job = FreeText(2_000).arguments(3);
    merge(&mut job, json!({"mode": "separate", "wait_ms": 0}));
    let host = rig.batcher();
    host.call("submit_prompts", job);
    assert!(rig.provider.request(2).at - rig.provider.request(0).at < ms(9_000));
    gate.open();
}

#[test]
fn those_that_waited_for_the_cache_heed_the_limits_in_the_reply_that_warms_it() {
    let never = Gate::default();
    let rig = Rig::new(move |request| match request.prompt.as_str() {
        "hello" => Reply::sound(request),
        _ => (Reply::text("o").then_wait(&never)).request_limit(60, 0, "1h"),
    });
    let mut job = FreeText(2_000).arguments(20);
    merge(&mut job, json!({"mode": "separate", "wait_ms": 0}));
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "hello"}));
    host.call("submit_prompts", job);
    assert_eq!(host.held_up_by("waiting for credits")["providers"][0]["in_flight"], 1);
}

#[test]
fn only_a_job_outside_a_group_with_a_price_and_no_mode_is_auto() {
    let priced = || Rig::sound().provider_config(json!({"price": {"input": 1, "output": 5}}));
    for (rig, options, requests) in [
        (priced(), json!({}), 10),
        (priced(), json!({"group": "g", "wait_ms": 10_000}), 1),
        (priced(), json!({"mode": "consolidate"}), 1),
        (priced().batching(json!({"mode": "consolidate"})), json!({}), 1),
        (Rig::sound(), json!({}), 1),
    ] {
        let mut job = FreeText(0).arguments(10);
        merge(&mut job, options.clone());
        assert_eq!(rig.batcher().call("submit_prompts", job)["counts"]["done"], 10);
        assert_eq!(rig.provider.count(), requests, "{options}");
    }
}

#[test]
fn auto_stops_batching_when_real_usage_shows_a_loss() {
    let rig = Rig::new(|request| {
        let reply = Reply::sound(request);
        let usage = reply.usage_for(request).unwrap();
        reply.usage(Usage {
            input: usage.input + if request.is_lone() { 0 } else { 2_000 },
            ..usage
        })
    });
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
    let host = rig.batcher();
    assert_eq!(host.call("submit_prompts", FreeText(150).arguments(200))["counts"]["done"], 200);
    assert_eq!(rig.provider.batch_sizes().iter().filter(|size| **size > 1).count(), 1);
}

#[test]
fn a_dry_run_weighs_the_audit_the_schema_and_the_cache_and_learns_from_a_real_run() {
    let job = Choices(4_800).run(Wire::Anthropic, Tokenizer::Words, json!({}));
    let usd = |forecast: &Value| forecast["estimated_cost_usd"].as_f64().unwrap();
    assert_near(&job.forecast["requests"], job.rig.provider.count() as f64, 0.02);
    assert!((usd(&job.forecast) / job.vendor.usd() - 1.0).abs() < 0.25, "{}", job.forecast);

    let (host, before, mut again) =
        (job.rig.batcher(), job.vendor.usd(), Choices(4_800).arguments(500));
    again["dry_run"] = true.into();
    let forecast = host.call("submit_prompts", again);
    host.call("submit_prompts", Choices(4_800).arguments(500));
    assert!((usd(&forecast) / (job.vendor.usd() - before) - 1.0).abs() < 0.03, "{forecast}");
}

#[test]
fn whether_a_schema_is_charged_is_learnt_from_usage() {
    let forecasts = [false, true].map(|is_charged| {
        let vendor = Vendor::new(Tokenizer::Length, 1_024);
        let rig = Rig::new(move |request| {
            let reply = vendor.reply(request, |prompt| label_of(prompt).into());
            let usage = reply.usage_for(request).unwrap();
            reply.usage(if is_charged {
                usage
            } else {
                Usage { input: request.input_tokens(), ..usage }
            })
        });
        let rig = rig.provider_config(json!({"structuredOutput": true}));
        let (host, mut other) = (rig.batcher(), Choices(100).arguments(10));
        host.call("submit_prompts", Choices(200).arguments(10));
        other["dry_run"] = true.into();
        host.call("submit_prompts", other)["tokens"].as_u64().unwrap()
    });
    assert!(forecasts[0] + 100 < forecasts[1], "{forecasts:?}");
}

#[test]
fn a_text_is_marked_for_the_cache_from_its_models_own_minimum() {
    for (model, shared, is_marked) in [
        ("claude-haiku-4-5", 3_000, false),
        ("claude-haiku-4-5", 4_200, true),
        ("claude-haiku-5-5", 600, true),
    ] {
        let rig = Rig::sound().provider_config(json!({"kind": "anthropic", "model": model}));
        rig.batcher().call("submit_prompts", FreeText(shared).arguments(1));
        let body = rig.provider.request(0).body.to_string();
        assert_eq!(body.contains("cache_control"), is_marked, "{model} with {shared}");
    }
}

#[test]
fn azures_v1_api_gets_explicit_cache_marks() {
    let rig = Rig::sound();
    let url = rig.provider.url().replace("/v1", "/openai/v1");
    let rig = rig.provider_config(json!({"baseUrl": url, "model": "gpt-6-luna"}));
    rig.batcher().call("submit_prompts", FreeText(2_000).arguments(1));
    let body = &rig.provider.request(0).body;
    let explicit = json!({"mode": "explicit"});
    let mark = &body["messages"][0]["content"][0]["prompt_cache_breakpoint"];
    assert_eq!([&body["prompt_cache_options"], mark], [&explicit; 2]);
}
