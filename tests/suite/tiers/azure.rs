//! Where Azure's Batch API differs from OpenAI's.

use super::*;

fn azure(rig: Rig) -> Rig {
    rig.provider.batches().is_azure = true;
    priced(rig, Wire::OpenAi)
}

/// The deployment `batched` takes no live requests, and `live` no batches.
fn with_two_deployments() -> Rig {
    azure(Rig::new(|request| match request.is_batched() == (request.body["model"] == "batched") {
        true => Reply::each(request, |prompt| label_of(prompt).into()),
        false => Reply::error(
            400,
            "OperationNotSupported",
            "The chatCompletion operation does not work with the specified model.",
        ),
    }))
}

#[test]
fn a_create_that_is_refused_for_the_queues_limit_goes_in_parts() {
    let rig = azure(Rig::sound());
    rig.provider.batches().token_limit = Some((600, false));
    let batcher = rig.batcher();
    let id = submit(&batcher, 40, json!({}));
    assert_answered_once(&rig, &batcher, &id, 40);
    assert!(rig.provider.batches().created.len() > 1);
}

#[test]
fn a_batch_that_is_canceled_has_ended() {
    let rig = azure(Rig::sound());
    rig.provider.batches().is_slow = true;
    let batcher = rig.batcher();
    let id = submit(&batcher, 20, json!({}));
    until_running(&batcher, &id);
    batcher.call("cancel_tasks", json!({"job_id": id}));
    assert_eq!(ended(&batcher, &id)["counts"], json!({"done": 10, "cancelled": 10}));
}

#[test]
fn checks_go_to_the_live_deployment_or_else_through_the_batch_api_too() {
    for (settings, live_answers) in [
        (json!({"model": "live", "batchModel": "batched"}), true),
        (json!({"model": "batched"}), false),
    ] {
        let rig = with_two_deployments().provider_config(settings);
        let batcher = rig.batcher();
        let id =
            submit(&batcher, 300, json!({"choices": ["billing", "delivery", "login", "other"]}));
        let list = ended(&batcher, &id);
        assert!(
            list["counts"]["done"] == 300 && list["audit"]["checked"].as_u64() >= Some(10),
            "{list}"
        );
        assert!(rig.provider.texts().len() < 360, "{}", list["trust"]);
        assert!(!rig.provider.batches().created.is_empty());

        let task = batcher.call("submit_prompt", json!({"prompt": "a"}));
        if !live_answers {
            assert_mentions(assert_failed(&task, "provider_error"), &["batchModel"]);
        }
    }
}
