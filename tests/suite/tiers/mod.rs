//! The cheaper tiers: flex, and the providers' Batch APIs.

mod azure;
mod batch;
mod faults;
mod flex;
#[cfg(unix)]
mod run;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const VENDORS: [Wire; 2] = [Wire::OpenAi, Wire::Anthropic];

/// At $1 for a million tokens, either way.
fn priced(rig: Rig, wire: Wire) -> Rig {
    let kind = if wire == Wire::OpenAi { "openai" } else { "anthropic" };
    rig.provider_config(
        json!({"kind": kind, "price": {"input": 1, "output": 1}, "listingLagMs": 1_500}),
    )
}

/// Submits so many `tasks` at the batch tier, with `more` arguments. Returns the job's ID.
fn submit(batcher: &Host, tasks: usize, more: Value) -> Value {
    let mut job = json!({"prompts": prompts("q", tasks), "tier": "batch", "mode": "consolidate", "wait_ms": 0});
    merge(&mut job, more);
    batcher.call("submit_prompts", job)["job_id"].take()
}

fn ended(batcher: &Host, id: &Value) -> Value {
    batcher.call("get_results", json!({"job_id": id}))
}

fn summary(batcher: &Host, id: &Value) -> Value {
    batcher.call("list_jobs", json!({"job_id": id}))["jobs"][0].take()
}

#[track_caller]
fn until_running(batcher: &Host, id: &Value) {
    until("the provider has it", || {
        summary(batcher, id)["provider_batches"][0]["stage"] == "running"
    });
}

/// Every task has its answer, none was run twice, and nothing is left at the provider.
#[track_caller]
fn assert_answered_once(rig: &Rig, batcher: &Host, id: &Value, tasks: usize) {
    assert_answered(&batcher.all_tasks(&ended(batcher, id)), &prompts("q", tasks));
    assert_eq!(rig.provider.texts().len(), tasks);
    until("its files are deleted", || rig.provider.batches().is_clean());
}

#[test]
fn a_tier_that_the_provider_lacks_is_refused_before_anything_is_sent() {
    for (settings, tier) in [
        (json!({"kind": "anthropic"}), "flex"),
        (json!({"kind": "llm-batch"}), "batch"),
        (json!({"tiers": ["flex"]}), "batch"),
    ] {
        let rig = Rig::sound().provider_config(settings);
        let refusal = rig.batcher().refusal("submit_prompt", json!({"prompt": "a", "tier": tier}));
        assert_mentions(&refusal, &[tier, "not offered", "standard"]);
        assert_eq!((rig.provider.count(), rig.provider.batches().calls.len()), (0, 0));
    }
    let streamed = json!({"prompt": "a", "tier": "batch", "stream": true});
    assert_mentions(&Rig::sound().batcher().refusal("submit_prompt", streamed), &["no stream"]);
}

#[test]
fn a_group_and_a_schedule_have_a_tier_and_single_prompts_share_a_batch() {
    let nightly = json!({"id": "nightly", "trigger": "cron", "schedule": "0 3 29 2 *", "prompt": "x", "tier": "flex"});
    let rig = Rig::sound()
        .config(json!({"groups": {"slow": {"tier": "batch", "maxTasks": 2}}, "tasks": [nightly]}));
    let batcher = rig.batcher();
    batcher.call("run_scheduled_task", json!({"id": "nightly"}));
    assert_eq!(rig.provider.take_requests()[0].body["service_tier"], "flex");

    let calls = prompts("q", 6)
        .into_iter()
        .map(|prompt| batcher.start("submit_prompt", json!({"prompt": prompt, "group": "slow"})));
    calls.collect::<Vec<_>>().into_iter().for_each(|call| drop(batcher.finish(call)));
    assert_eq!(batcher.call("flush_group", json!({"group": "slow"}))["counts"], json!({"done": 6}));
    assert_eq!((rig.provider.batch_sizes(), rig.provider.batches().created.len()), (vec![2; 3], 1));
}
