//! Crashes, and what users of other tools have met at the Batch APIs.

use llm_batcher_tests::BatchCall::{Create, Delete, Download, Poll, Upload};
use llm_batcher_tests::Mishap::{FailAfter, FailBefore, HangAfter, HangBefore, HangHalfway};
use llm_batcher_tests::*;
use serde_json::json;

use super::*;

/// Runs `check` for each vendor that makes the call of each case. They mostly wait, so they run together.
fn each_case(cases: &[(BatchCall, Mishap)], check: impl Fn(Rig, BatchCall, Mishap) + Sync) {
    for wire in VENDORS {
        std::thread::scope(|scope| {
            for &(call, mishap) in cases.iter().filter(|it| wire == Wire::OpenAi || it.0 != Upload)
            {
                let (rig, check) = (priced(Rig::sound(), wire), &check);
                rig.provider.batches().mishaps.push((call, mishap));
                let thread =
                    std::thread::Builder::new().name(format!("{wire:?} {call:?} {mishap:?}"));
                thread.spawn_scoped(scope, move || check(rig, call, mishap)).unwrap();
            }
        });
    }
}

#[track_caller]
fn assert_paid_once(rig: &Rig, batcher: &Host, id: &Value) {
    assert_answered_once(rig, batcher, id, 60);
    assert_eq!(rig.provider.batches().created.len(), 1);
    let total = &rig.metrics(60)["total"];
    assert_eq!([&total["task_count"], &total["requests_total"]], [60, 6]);
    assert_near(&total["estimated_cost_usd"], rig.provider.tokens() as f64 / 2e6, 1e-4);
}

#[test]
fn a_kill_at_any_step_loses_nothing_and_creates_no_second_batch() {
    let steps = [Upload, Create, Poll, Delete]
        .into_iter()
        .flat_map(|call| [(call, HangBefore), (call, HangAfter)]);
    let cases: Vec<_> = steps.chain([(Download, HangBefore), (Download, HangHalfway)]).collect();
    each_case(&cases, |rig, call, mishap| {
        let mut batcher = rig.batcher();
        let id = submit(&batcher, 60, json!({}));
        until("it gets that far", || rig.provider.batches().count(call) > 0);
        if mishap == HangHalfway {
            until("some are settled", || summary(&batcher, &id)["counts"]["done"].is_u64());
        }
        batcher.kill();
        assert_paid_once(&rig, &rig.batcher(), &id);
    });
}

#[test]
fn a_call_that_fails_is_made_again_but_a_create_only_once_it_is_known_to_have_failed() {
    let cases = [
        (Upload, FailAfter(504)),
        (Create, FailAfter(500)),
        (Create, FailBefore(502)),
        (Create, FailBefore(429)),
        (Poll, FailBefore(404)),
        (Download, FailBefore(500)),
        (Download, Mishap::Cut(0)),
        (Download, Mishap::Cut(1)),
        (Download, Mishap::Cut(55)),
        (Delete, FailBefore(500)),
    ];
    each_case(&cases, |rig, _, _| {
        rig.provider.batches().stale_listings = 1;
        let batchers = [rig.batcher(), rig.batcher()];
        assert_paid_once(&rig, &batchers[1], &submit(&batchers[0], 60, json!({})));
    });
}

#[test]
fn anothers_batch_of_the_same_size_is_neither_adopted_nor_cancelled() {
    let rig = priced(Rig::sound(), Wire::Anthropic);
    let other = priced(Rig::sound(), Wire::Anthropic)
        .provider_config(json!({"baseUrl": rig.provider.url()}));
    rig.provider.batches().is_slow = true;
    let mut stranger = other.batcher();
    until_running(&stranger, &submit(&stranger, 0, json!({"prompts": prompts("theirs", 20)})));
    stranger.kill();

    rig.provider.batches().mishaps.push((Create, FailBefore(500)));
    let batcher = rig.batcher();
    let id = submit(&batcher, 20, json!({"fallback_after_ms": 6_000}));
    until("it has looked thrice", || rig.provider.batches().count(BatchCall::List) >= 3);
    rig.provider.batches().is_slow = false;
    assert_answered(tasks(&ended(&batcher, &id)), &prompts("q", 20));
    assert_eq!([BatchCall::Cancel, Delete].map(|call| rig.provider.batches().count(call)), [0, 0]);
}

#[test]
fn a_limit_on_queued_tokens_that_shows_after_creation_splits_the_batch() {
    for is_stated in [true, false] {
        let rig = Rig::sound();
        rig.provider.batches().token_limit = Some((6_000, is_stated));
        let batcher = rig.batcher();
        let id = submit(&batcher, 20, json!({"mode": "separate", "system": "word ".repeat(400)}));
        assert_answered_once(&rig, &batcher, &id, 20);
        assert!((3..=5).contains(&rig.provider.batches().created.len()));
    }
}

#[test]
fn a_line_that_fails_its_whole_batch_or_is_refused_fails_alone() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "refused" => Reply::error(400, "content_filter", "No."),
        _ => Reply::sound(request),
    });
    rig.provider.batches().fates = Some(Box::new(|_, _, line| {
        if line.to_string().contains("poison") { LineFate::Invalid } else { LineFate::Run }
    }));
    let batcher = rig.batcher();
    let list = ended(
        &batcher,
        &submit(
            &batcher,
            0,
            json!({"prompts": ["a", "poison", "refused", "b"], "mode": "separate"}),
        ),
    );
    assert_eq!(column(tasks(&list), "status"), ["done", "failed", "failed", "done"]);
    assert_failed(&tasks(&list)[2], "refused");
}

#[test]
fn a_doubted_line_goes_again_without_its_answered_neighbours() {
    let rig = Rig::new(|request| match request.number {
        1 => Reply::text("I would rather not."),
        _ => Reply::sound(request),
    });
    let batcher = rig.batcher();
    assert_answered(tasks(&ended(&batcher, &submit(&batcher, 30, json!({})))), &prompts("q", 30));
    assert_eq!(rig.provider.texts().len(), 40);
    assert!(rig.provider.requests().iter().all(|it| it.is_batched()));
}

#[test]
fn credit_that_runs_out_midway_fails_the_rest_as_such_and_a_retry_asks_only_those() {
    let broke = json!({"error": {"type": "invalid_request_error", "message": "Your credit balance is too low."}});
    let (rig, fault) = Rig::faulty(move |request| match request.number {
        0 => Reply::sound(request),
        _ => Reply::json(400, broke.clone()),
    });
    let rig = priced(rig, Wire::Anthropic);
    let batcher = rig.batcher();
    let id = submit(&batcher, 30, json!({}));
    assert_failed(&tasks(&ended(&batcher, &id))[29], "quota_exhausted");
    fault.set(false);
    assert_eq!(batcher.call("retry_job", json!({"job_id": id}))["counts"], json!({"done": 30}));
    assert_eq!(rig.provider.batches().created[1].lines.len(), 2);
}

#[test]
fn a_server_without_a_batch_api_and_a_wrong_key_fail_the_job_with_their_cause() {
    for (status, cause) in [(404, "has no Batch API"), (401, "refused the API key")] {
        let rig = Rig::sound();
        rig.provider.batches().mishaps.push((Upload, FailBefore(status)));
        let batcher = rig.batcher();
        let id = submit(&batcher, 20, json!({}));
        assert_eq!(ended(&batcher, &id)["counts"], json!({"failed": 20}));
        assert_mentions(&summary(&batcher, &id)["failures"][0]["cause"].to_string(), &[cause]);
    }
}

#[test]
fn a_download_may_take_longer_than_the_timeout_while_it_keeps_coming() {
    let rig = Rig::sound().provider_config(json!({"timeoutMs": 1_500}));
    rig.provider.batches().mishaps.push((BatchCall::Download, Mishap::Drip(ms(250))));
    let batcher = rig.batcher();
    let id = submit(&batcher, 20, json!({}));
    assert_answered_once(&rig, &batcher, &id, 20);
    assert_eq!(rig.provider.batches().count(BatchCall::Download), 1);
}

#[test]
fn a_tier_that_turns_out_to_be_missing_falls_back_at_once_where_there_is_a_fallback() {
    for tier in ["flex", "batch"] {
        let rig = Rig::new(|request| match request.body.get("service_tier") {
            Some(_) => Reply::error(400, "invalid_request_error", "Invalid service_tier argument"),
            None => Reply::sound(request),
        });
        rig.provider.batches().mishaps.push((BatchCall::Upload, Mishap::FailBefore(404)));
        let rig = priced(rig, Wire::OpenAi);
        let batcher = rig.batcher();
        let list = ended(
            &batcher,
            &submit(&batcher, 30, json!({"tier": tier, "fallback_after_ms": 3_600_000})),
        );
        assert_answered(tasks(&list), &prompts("q", 30));
        assert!(list["savings"]["tier_savings_usd"].is_null());
    }
}

#[test]
fn half_price_is_not_promised_where_a_model_or_a_vendor_is_known_to_lack_the_tier() {
    for (settings, tiers) in [
        (json!({"model": "gpt-6.2-sol"}), &["standard", "batch"][..]),
        (
            json!({"model": "deepseek-flash", "baseUrl": "https://api.deepseek.com/v1"}),
            &["standard"],
        ),
        (json!({"model": "grok-4.3", "baseUrl": "https://api.x.ai/v1"}), &["standard"]),
    ] {
        let rig = Rig::sound().provider_config(settings);
        let (batcher, mut job) = (rig.batcher(), json!({"prompts": ["a"], "dry_run": true}));
        let forecast = batcher.call("submit_prompts", job.clone());
        assert_eq!(
            forecast["cost_by_tier_usd"].as_object().unwrap().keys().collect::<Vec<_>>(),
            tiers
        );
        job["tier"] = "flex".into();
        assert_mentions(&batcher.refusal("submit_prompts", job), &["not offered"]);
    }
    let rig = Rig::sound().provider_config(json!({"model": "gpt-6.2-sol"}));
    let task = rig.batcher().call(
        "submit_prompt",
        json!({"prompt": "a", "tier": "flex", "fallback_after_ms": 3_600_000}),
    );
    assert_answered(&[task], &["a"]);
}
