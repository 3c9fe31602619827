//! The flex tier: its price, its refusals and its slow replies.

use llm_batcher_tests::*;
use serde_json::json;

use super::*;

fn is_flex(request: &Request) -> bool {
    request.body["service_tier"] == "flex"
}

fn served(request: &Request, tier: &str) -> Reply {
    Reply::sound(request).then_event(json!({"choices": [], "service_tier": tier}))
}

#[test]
fn a_reply_is_priced_by_the_tier_that_it_names_however_slow_it_is() {
    for (named, share) in [("flex", 0.5), ("default", 1.0)] {
        let rig =
            priced(Rig::new(move |request| served(request, named).after(ms(400))), Wire::OpenAi);
        let rig = rig.provider_config(json!({"timeoutMs": 100, "idleTimeoutMs": 100}));
        let batcher = rig.batcher();
        let list = ended(&batcher, &submit(&batcher, 20, json!({"tier": "flex"})));
        assert_answered(tasks(&list), &prompts("q", 20));
        assert!(rig.provider.requests().iter().all(|it| is_flex(it)));

        let full = rig.provider.tokens() as f64 / 1e6;
        for figures in [&list["savings"], &rig.metrics(20)["total"]] {
            assert_near(&figures["estimated_cost_usd"], share * full, 1e-4);
            assert!(
                (figures["tier_savings_usd"].as_f64().unwrap_or(0.0) - (1.0 - share) * full).abs()
                    < 1e-8
            );
        }
    }
}

#[test]
fn a_lack_of_capacity_is_waited_out_while_standard_work_goes_on() {
    for (status, code) in [(429, "resource_unavailable"), (498, "capacity_exceeded")] {
        let (rig, fault) = Rig::faulty(move |request| match is_flex(request) {
            true => Reply::error(status, code, "Try again later.").header("retry-after", 2),
            false => Reply::sound(request),
        });
        let rig = rig.batching(json!({"maxAttempts": 1}));
        let batcher = rig.batcher();
        let id = submit(&batcher, 500, json!({"tier": "flex"}));
        until("it waits", || {
            summary(&batcher, &id)["waiting_reason"].to_string().contains("no capacity")
        });
        assert_eq!(batcher.call("submit_prompt", json!({"prompt": "urgent"}))["status"], "done");
        let provider = &batcher.call("get_status", json!({}))["providers"][0];
        assert!(provider["paused_for_ms"].is_null() && provider["trouble"].is_null(), "{provider}");
        assert!(rig.provider.count() < 40);

        fault.set(false);
        assert_answered(&batcher.all_tasks(&ended(&batcher, &id)), &prompts("q", 500));
    }
}

#[test]
fn slow_flex_leaves_a_slot_for_others_and_falls_back_when_its_time_is_up() {
    let rig = Rig::new(|request| match is_flex(request) {
        true => Reply::sound(request).behind(&Gate::default()),
        false => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 4}));
    let batcher = rig.batcher();
    let id = submit(
        &batcher,
        8,
        json!({"tier": "flex", "mode": "separate", "fallback_after_ms": 6_000}),
    );
    rig.provider.request(2);
    batcher.call("submit_prompt", json!({"prompt": "urgent"}));
    assert_eq!(rig.provider.request(3).prompt, "urgent");
    assert_answered(tasks(&ended(&batcher, &id)), &prompts("q", 8));
    assert_eq!(rig.provider.requests().iter().filter(|it| is_flex(it)).count(), 3);
}
