//! What one machine has started, spent or learnt holds for the others.

use super::*;
use crate::audit::{classify, muddled};
use crate::order::{assert_share, names};
use crate::plans::{answered_by, tickets};

#[test]
#[ignore = "needs PostgreSQL"]
fn a_providers_batch_is_collected_by_another_machine_and_paid_for_once() {
    let (rig, prompts) = (Rig::sound(), prompts("question", 40));
    rig.provider.batches().is_slow = true;
    let mut first = host(&rig, "a");
    let job = json!({"prompts": prompts, "tier": "batch", "wait_ms": 0});
    let job = first.call("submit_prompts", job)["job_id"].take();
    until("the provider has it", || rig.provider.batches().created.len() == 1);
    first.kill();

    rig.provider.batches().is_slow = false;
    let second = host(&rig, "b");
    assert_job(&second, &job, &prompts);
    until("its files are deleted", || rig.provider.batches().is_clean());
    assert_eq!((rig.provider.batches().created.len(), rig.provider.texts().len()), (1, 40));
    assert_eq!(rig.metrics(40)["total"]["requests_total"], 4);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn dedupe_finds_the_answers_of_another_machine() {
    let (rig, prompts) = (Rig::sound(), prompts("question", 30));
    let [a, b] = ["a", "b"].map(|name| host(&rig, name));
    assert_job(&a, &submit(&a, &prompts[..20]), &prompts[..20]);
    let list = b.call("submit_prompts", json!({"prompts": prompts, "dedupe": true}));
    assert_answered(tasks(&list), &prompts);
    assert_eq!(rig.provider.texts().len(), 30);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_budget_that_one_machine_has_spent_is_spent_on_all() {
    let rig =
        Rig::new(|request| Reply::sound(request).usage(Usage { input: 9_000, output: 1_000 }))
            .config(json!({"companies": {"default": {"dailyTokens": 10_000}}}));
    let [a, b] = ["a", "b"].map(|name| host(&rig, name));
    ask(&a, "the last");
    assert_failed(&b.call("submit_prompt", json!({"prompt": "one more"})), "budget_exceeded");
    assert_eq!(rig.provider.count(), 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn companies_on_different_machines_get_shares_by_their_weights() {
    let (rig, gate) = Rig::gated();
    let rig = (rig.provider_config(json!({"maxConcurrent": 1})))
        .config(json!({"companies": {"b": {"weight": 3}}}));
    let _hosts = ["a", "b"].map(|name| {
        let job = json!({"prompts": prompts(name, 60), "company": name, "mode": "separate", "wait_ms": 0});
        let host = host(&rig, name);
        host.call("submit_prompts", job);
        host
    });
    gate.open();
    rig.provider.request(60);
    assert_share(&names(&rig)[1..=60], "a", 15);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_batch_size_that_an_audit_has_found_holds_on_another_machine() {
    let rig = Rig::new(muddled);
    assert_eq!(classify(&host(&rig, "a"), 300).1, 300);
    rig.provider.take_requests();
    assert!(classify(&host(&rig, "b"), 100).1 >= 90);
    assert!(rig.provider.batch_sizes().iter().max() <= Some(&5));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn another_machine_goes_on_with_learning_and_a_cheaper_model() {
    let replay = tickets(5_000).replay();
    let mut first = host(&replay.rig, "a");
    let list = first.call(
        "submit_prompts",
        replay.job(json!({"learn": true, "cheaper": ["mini"], "wait_ms": 0})),
    );
    replay.rig.provider.request(60);
    first.kill();
    let (_, tasks) = replay.finish(&host(&replay.rig, "b"), &list);
    assert!(
        answered_by(&tasks, "scripted") < 2_000 && replay.share_right(&tasks, |_| true) >= 0.95
    );
}
