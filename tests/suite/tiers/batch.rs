//! The providers' Batch APIs when they work: answers, bills, cancelling and caps.

use llm_batcher_tests::*;
use serde_json::json;

use super::*;

#[test]
fn ten_thousand_tasks_come_back_right_through_bad_lines_for_an_eighth_of_asking_alone() {
    let check = |wire| {
        let workload = Workload::Choices(700);
        let (rig, vendor) = workload.rig(wire, Tokenizer::Length);
        rig.provider.batches().fates =
            Some(Box::new(|batch, line, _| match (line + 7 * batch) % 100 {
                10..15 => LineFate::Expire,
                20..23 => LineFate::Fail,
                30 => LineFate::Garble,
                40 => LineFate::Lose,
                _ => LineFate::Run,
            }));
        let (batcher, mut job) = (rig.batcher(), workload.arguments(10_000));
        merge(&mut job, json!({"tier": "batch", "dry_run": true}));
        let forecast = batcher.call("submit_prompts", job.clone());
        job["dry_run"] = false.into();
        let list = batcher.call("submit_prompts", job.clone());
        let list = eventually("it ends", || {
            Some(ended(&batcher, &list["job_id"])).filter(|it| it["pending"] == 0)
        });
        let expected =
            job["prompts"].as_array().unwrap().iter().map(|it| label_of(it.as_str().unwrap()));
        assert!(column(&batcher.all_tasks(&list), "answer").into_iter().eq(expected));

        let alone =
            10.0 * workload.run(wire, Tokenizer::Length, json!({"mode": "separate"})).vendor.usd();
        let (paid, total) = (vendor.usd(), &rig.metrics(10_000)["total"]);
        println!("{wire:?}: paid {paid} against {alone}; counted {}", list["savings"]);
        assert!(paid <= 0.13 * alone, "{paid} against {alone}");
        for figures in [&list["savings"], total] {
            assert_near(&figures["estimated_cost_usd"], paid, 0.01);
            let saved = ["estimated_savings_usd", "tier_savings_usd"]
                .map(|it| figures[it].as_f64().unwrap());
            assert_near(&json!(saved[0] + saved[1]), alone - paid, 0.05);
        }
        assert_near(&forecast["estimated_cost_usd"], paid, 0.2);
        assert_eq!(forecast["cost_by_tier_usd"]["batch"], forecast["estimated_cost_usd"]);
        assert_near(&forecast["cost_by_tier_usd"]["standard"], 2.0 * paid, 0.25);
        assert!(!rig.provider.request(0).is_batched(), "the trial goes first, and at once");
        until("its files are deleted", || rig.provider.batches().is_clean());
    };
    std::thread::scope(|scope| drop(VENDORS.map(|wire| scope.spawn(move || check(wire)))));
}

#[test]
fn a_batch_takes_no_slot_and_no_credit_and_its_wait_is_shown_without_an_alert() {
    let rig = priced(Rig::sound(), Wire::OpenAi)
        .provider_config(json!({"maxConcurrent": 1, "requestsPerMinute": 2}));
    rig.provider.batches().is_slow = true;
    let batcher = rig.batcher();
    let items: Vec<_> = prompts("q", 100).iter().map(|text| json!({"text": text})).collect();
    let template = json!({"prompts": null, "template": "{{ item.text }}", "items": items,
        "system": "Be brief. ".repeat(100)});
    let id = submit(&batcher, 0, template);
    until("it is polled", || summary(&batcher, &id)["provider_batches"][0]["finished"] == 5);
    assert_eq!(batcher.call("submit_prompt", json!({"prompt": "urgent"}))["status"], "done");
    rig.provider.take_requests();

    let shown = rig.run(Program::Batcher, &["jobs", "show", id.as_str().unwrap()]).stdout;
    assert_mentions(&shown, &["batch_0 is in progress", "5 of 10 requests"]);
    assert_eq!(batcher.call("get_status", json!({}))["queues"][0]["at_provider"], 100);
    let report =
        crate::alerts::report_when(&rig, "it is shown", |it| it["queues"][0]["at_provider"] == 100);
    assert_eq!(report["alerts"], json!([]));
    rig.provider.batches().is_slow = false;
    assert_answered_once(&rig, &batcher, &id, 100);
}

#[test]
fn a_batch_is_collected_days_later_and_what_expired_goes_again() {
    let rig = Rig::sound();
    rig.provider.batches().is_slow = true;
    let mut batcher = rig.batcher();
    let id = submit(&batcher, 40, json!({}));
    until_running(&batcher, &id);
    batcher.kill();
    let age = "peers SET seen_at = seen_at - 9 * 86400000";
    if rig.is_on_postgres() {
        rig.database().sql(&format!("UPDATE llm_batcher.{age}"));
    } else {
        crate::store_faults::open(&rig, "batcher.db")
            .execute(&format!("UPDATE {age}"), [])
            .unwrap();
    }
    rig.provider.batches().fates =
        Some(Box::new(
            |batch, line, _| if batch == 0 && line >= 2 { LineFate::Expire } else { LineFate::Run },
        ));
    rig.provider.batches().is_slow = false;
    assert_answered_once(&rig, &rig.batcher(), &id, 40);
    assert_eq!(rig.provider.batches().created[1].lines.len(), 2);
}

#[test]
fn cancelling_keeps_what_the_provider_had_finished_and_a_fallback_sends_the_rest() {
    for (wire, falls_back) in VENDORS.into_iter().flat_map(|wire| [(wire, false), (wire, true)]) {
        let rig = priced(Rig::sound(), wire);
        rig.provider.batches().is_slow = true;
        let batcher = rig.batcher();
        let id = submit(&batcher, 40, json!({"fallback_after_ms": falls_back.then_some(5_000)}));
        until_running(&batcher, &id);
        if falls_back {
            assert_answered_once(&rig, &batcher, &id, 40);
        } else {
            assert_eq!(batcher.call("cancel_tasks", json!({"job_id": id}))["cancelled"], 40);
            let list = ended(&batcher, &id);
            assert_eq!(list["counts"], json!({"done": 20, "cancelled": 20}));
            assert_answered(&tasks(&list)[..20], &prompts("q", 20));
            assert_near(
                &list["savings"]["estimated_cost_usd"],
                rig.provider.tokens() as f64 / 2e6,
                1e-4,
            );
        }
        let batched: Vec<bool> = rig.provider.requests().iter().map(|it| it.is_batched()).collect();
        assert_eq!(batched, [true, true, false, false][..if falls_back { 4 } else { 2 }]);
    }
}

#[test]
fn cancelling_one_task_or_an_unsent_batch_ends_it_at_once() {
    let rig = Rig::sound();
    let failing_uploads = vec![(BatchCall::Upload, Mishap::FailBefore(503)); 30];
    rig.provider.batches().mishaps = failing_uploads.clone();
    rig.provider.batches().is_slow = true;
    let batcher = rig.batcher();
    let id = submit(&batcher, 20, json!({}));
    crate::alerts::alert(&rig, "provider_batch_failing");
    rig.provider.batches().mishaps.clear();
    until_running(&batcher, &id);
    batcher.call("cancel_tasks", json!({"ids": [format!("{}-3", id.as_str().unwrap())]}));
    rig.provider.batches().mishaps = failing_uploads;
    let unsent = submit(&batcher, 20, json!({}));
    batcher.call("cancel_tasks", json!({"job_id": unsent}));
    assert_eq!(summary(&batcher, &id)["counts"], json!({"running": 19, "cancelled": 1}));
    rig.provider.batches().is_slow = false;
    assert_eq!(ended(&batcher, &id)["counts"], json!({"done": 19, "cancelled": 1}));
    let batches = rig.provider.batches();
    assert_eq!((batches.created.len(), batches.count(BatchCall::Cancel)), (1, 0));
}

#[test]
fn what_is_at_the_provider_counts_against_caps_and_budgets() {
    let script = |request: &Request| Reply::text("word ".repeat(70)).reasoning(request, 0);
    let rig = priced(Rig::new(script), Wire::OpenAi)
        .config(json!({"companies": {"acme": {"dailyUsd": 0.002}}}));
    let batcher = rig.batcher();
    let job = json!({"mode": "separate", "max_tokens": 100, "company": "acme"});
    for id in [0; 2].map(|_| submit(&batcher, 30, job.clone())) {
        ended(&batcher, &id);
    }
    let paid = || rig.provider.tokens() as f64 / 2e6;
    let by_acme = paid();
    assert!((0.0015..=0.002).contains(&by_acme), "{by_acme}");

    let id =
        submit(&batcher, 60, json!({"mode": "separate", "max_tokens": 100, "max_cost_usd": 0.002}));
    assert_mentions(&ended(&batcher, &id)["warnings"].to_string(), &["cap"]);
    assert!((0.0015..=0.002).contains(&(paid() - by_acme)), "{}", paid());
}

#[test]
fn a_guarantee_is_tested_at_the_standard_tier_before_the_rest_goes() {
    let (rig, _) = Workload::Choices(700).rig(Wire::OpenAi, Tokenizer::Length);
    let rig = rig.batching(json!({"maxTasks": 10}));
    rig.provider.batches().is_slow = true;
    let (batcher, mut job) = (rig.batcher(), Workload::Choices(700).arguments(1_500));
    merge(&mut job, json!({"guarantee": 0.9}));
    let id = submit(&batcher, 0, job);
    until_running(&batcher, &id);
    let status =
        batcher.call("get_results", json!({"job_id": id, "wait_ms": 0}))["guarantee"]["status"]
            .take();
    assert!(
        status.is_string() && status != "testing" && rig.provider.texts().len() < 700,
        "{status}"
    );
    rig.provider.batches().is_slow = false;
    assert_eq!(ended(&batcher, &id)["counts"]["done"], 1_500);
}
