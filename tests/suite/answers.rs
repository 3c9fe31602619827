//! Answers that must be one of some choices, or meet a schema.

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// A model that answers each task with the task's own text.
fn echo(request: &Request) -> Reply {
    Reply::each(request, str::to_owned)
}

fn age_schema() -> Value {
    json!({"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]})
}

#[test]
fn choices_forgive_case_quotes_and_a_full_stop_and_are_counted() {
    let rig = Rig::new(echo);
    let host = rig.batcher();
    let said = ["billing", "BILLING", "\"bug\"", "Billing.", "'Bug'"];
    let list = host
        .call("submit_prompts", json!({"prompts": said, "choices": ["billing", "bug", "other"]}));
    assert_eq!(column(tasks(&list), "answer"), ["billing", "billing", "bug", "billing", "bug"]);
    assert_eq!(list["counts"], json!({"done": 5, "billing": 3, "bug": 2}));
    assert_eq!(rig.provider.count(), 1);
    assert_mentions(&rig.provider.request(0).system, &["billing", "bug", "other"]);

    let bugs = host.call("get_results", json!({"job_id": list["job_id"], "answer": "bug"}));
    assert_eq!(column(tasks(&bugs), "answer"), ["bug", "bug"]);
}

#[test]
fn an_answer_outside_the_choices_is_retried_and_its_neighbours_are_kept() {
    let rig = Rig::new(|request| match request.number {
        0 => echo(request),
        _ => Reply::each(request, |_| "no".into()),
    });
    let arguments = json!({"prompts": ["yes", "yes or no", "Yes"], "choices": ["yes", "no"]});
    let list = rig.batcher().call("submit_prompts", arguments);
    assert_eq!(column(tasks(&list), "answer"), ["yes", "no", "yes"]);
    assert_eq!(tasks(&list)[1]["attempts"], 2);
    assert_eq!(rig.provider.batch_sizes(), [3, 1]);
}

#[test]
fn attempts_are_bounded_and_the_last_is_alone() {
    let rig = Rig::new(echo).batching(json!({"maxAttempts": 3}));
    let prompts = prompts("private", 8);
    let arguments = json!({"prompts": prompts, "choices": ["yes", "no"]});
    let list = rig.batcher().call("submit_prompts", arguments);

    for (task, prompt) in tasks(&list).iter().zip(&prompts) {
        let message = assert_failed(task, "invalid_answer");
        assert!(prompts.iter().all(|other| other == prompt || !message.contains(other)));
        assert_eq!(task["attempts"], 3);
        let requests = rig.provider.requests();
        let carrying = requests.iter().filter(|request| request.prompt.contains(prompt));
        let sizes: Vec<usize> = carrying.map(|request| request.tasks.len()).collect();
        assert!(matches!(sizes[..], [8, 1..8, 1]), "{sizes:?}");
    }
}

#[test]
fn a_schema_forgives_a_code_fence_and_nothing_else() {
    let rig = Rig::new(|request| match request.number {
        0 => echo(request),
        _ => Reply::each(request, |_| r#"{"age": 99}"#.into()),
    });
    let said =
        [r#"{"age": 1}"#, "```json\n{\"age\": 2}\n```", r#"{"age": "three"}"#, r#"{"age": 4"#];
    let list =
        rig.batcher().call("submit_prompts", json!({"prompts": said, "schema": age_schema()}));
    let age = |answer| serde_json::from_str::<Value>(answer).expect(answer)["age"].take();
    let ages: Vec<Value> = column(tasks(&list), "answer").into_iter().map(age).collect();
    assert_eq!(ages, [1, 2, 99, 99]);
    assert_mentions(&rig.provider.request(0).system, &["age"]);
}

#[test]
fn an_answer_that_never_meets_the_schema_fails() {
    let rig = Rig::new(|_| Reply::text(r#"{"age": "old"}"#)).batching(json!({"maxAttempts": 2}));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a", "schema": age_schema()}));
    assert_mentions(assert_failed(&task, "invalid_answer"), &["schema"]);
    assert_eq!(rig.provider.count(), 2);
}
