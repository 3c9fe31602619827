//! Prices, prompt caching, and mode `auto`.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const CACHED: usize = 5_000;

fn priced(rig: Rig) -> Rig {
    rig.provider_config(json!({"price": {"input": 1.0, "cachedInput": 0.1, "output": 5.0}}))
}

fn system(tokens: usize) -> String {
    "Follow the house rules with care. ".repeat(tokens)[..4 * tokens].into()
}

/// A sound model that has the system text in its cache.
fn caching(request: &Request) -> Reply {
    let tagged = |task: &Task| format!("<response id=\"{}\">ok</response>\n", task.id);
    let text: String =
        if request.is_lone() { "ok".into() } else { request.tasks.iter().map(tagged).collect() };
    Reply::events([json!({
        "choices": [{"delta": {"content": text}, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": request.input_tokens(),
            "completion_tokens": text.len().div_ceil(4),
            "prompt_tokens_details": {"cached_tokens": CACHED},
        },
    })])
}

fn usd(figures: &Value, name: &str) -> f64 {
    figures[name].as_f64().unwrap_or_else(|| panic!("no {name} in {figures}"))
}

#[test]
fn a_cached_system_text_shows_the_small_true_saving() {
    let rig = priced(Rig::new(caching));
    let host = rig.batcher();
    let job = |mode, dry_run| {
        let prompts = prompts("question", 100);
        host.call(
            "submit_prompts",
            json!({"prompts": prompts, "system": system(CACHED), "mode": mode, "dry_run": dry_run}),
        )
    };
    let [batched, lone] =
        ["consolidate", "separate"].map(|mode| job(mode, false)["savings"].take());
    let truth = usd(&lone, "estimated_cost_usd") - usd(&batched, "estimated_cost_usd");
    let saved = usd(&rig.metrics(200)["total"], "estimated_savings_usd");
    assert!(truth < 0.045 && (saved / truth - 1.0).abs() < 0.05, "{saved} against {truth}");

    let forecast =
        usd(&job("consolidate", true), "estimated_cost_usd") / usd(&batched, "estimated_cost_usd");
    assert!((0.7..1.4).contains(&forecast), "{forecast}");
}

#[test]
fn a_listed_model_has_a_price_and_an_unknown_one_is_never_free() {
    for (model, known) in [("gpt-5-mini", true), ("home-made", false)] {
        let rig = Rig::sound().provider_config(json!({"model": model}));
        let list = rig.batcher().call("submit_prompts", json!({"prompts": prompts("question", 5)}));
        for figures in [&list["savings"], &rig.metrics(5)["total"]] {
            assert_eq!(
                figures["estimated_cost_usd"].as_f64().map(|usd| usd > 0.0),
                known.then_some(true),
                "{figures}"
            );
        }
    }
}

#[test]
fn only_long_shared_text_is_marked_for_the_cache_and_it_never_changes() {
    let rig = Rig::sound().provider_config(json!({"kind": "anthropic"}));
    let host = rig.batcher();
    for (count, tokens) in [(3, CACHED), (1, CACHED), (3, 100)] {
        host.call(
            "submit_prompts",
            json!({"prompts": prompts("question", count), "system": system(tokens)}),
        );
    }
    let marked =
        json!({"type": "text", "text": system(CACHED), "cache_control": {"type": "ephemeral"}});
    assert_eq!(
        [&rig.provider.request(0).body["system"][0], &rig.provider.request(1).body["system"][0]],
        [&marked; 2]
    );
    assert!(!rig.provider.request(2).body.to_string().contains("cache_control"));
}

#[test]
fn auto_consolidates_only_when_it_pays_or_requests_are_short() {
    for (rig, shared, requests) in [
        (Rig::sound(), 0, 10),
        (Rig::sound(), 60, 1),
        // Tags are output, which costs five times as much.
        (priced(Rig::sound()), 60, 10),
        (priced(Rig::sound()), 500, 1),
        (Rig::sound().provider_config(json!({"requestsPerMinute": 60})), 0, 1),
    ] {
        let prompts = prompts("question", 10);
        let job = json!({"prompts": prompts, "system": system(shared), "mode": "auto"});
        assert_answered(tasks(&rig.batcher().call("submit_prompts", job)), &prompts);
        assert_eq!(rig.provider.count(), requests, "with {shared} tokens shared");
    }
}
