//! Providers' habits that once made a cut answer `done`, or failed a job that could succeed.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use llm_batcher_tests::*;
use serde_json::{Value, json};

#[test]
fn a_reply_is_done_only_if_its_finish_reason_is_known_to_mean_that() {
    for (reason, code) in [
        ("content_filter: RECITATION", Some("refused")),
        ("SAFETY", Some("refused")),
        ("yet_to_be_invented", Some("refused")),
        ("STOP", None),
        ("eos", None),
    ] {
        for (kind, text) in [("openai", "It was the best of"), ("anthropic", "It was")]
            .into_iter()
            .chain(code.map(|_| ("openai", "")))
        {
            let rig = Rig::new(move |_| Reply::text(text).ending(Ending::Because(reason)));
            let rig = rig.provider_config(json!({"kind": kind}));
            let task = rig.batcher().call("submit_prompt", json!({"prompt": "Recite it."}));
            match code {
                Some(code) => assert_mentions(assert_failed(&task, code), &[reason]),
                None => assert_eq!(task["answer"], text),
            }
            assert_eq!(rig.provider.count(), 1);
        }
    }
}

#[test]
fn a_closing_think_tag_in_a_sentence_is_part_of_the_answer() {
    let answer = "Such models write </think> when they have finished reasoning.";
    let rig = Rig::new(move |_| Reply::text(answer));
    assert_eq!(
        rig.batcher().call("submit_prompt", json!({"prompt": "How do they mark it?"}))["answer"],
        answer
    );
}

/// Writes the object of a batch, or one `answer`.
fn keyed(request: &Request, answer: Value) -> Reply {
    match request.schema().filter(|_| !request.is_lone()) {
        Some(_) => Reply::text(
            Value::from_iter(request.tasks.iter().map(|it| (it.id.clone(), answer.clone())))
                .to_string(),
        ),
        None => Reply::each(request, |_| answer.to_string()),
    }
}

#[test]
fn a_map_is_not_emptied_by_enforcing_its_schema() {
    let text = json!({"type": "string"});
    for map in [
        json!({"type": "object", "properties": {}}),
        json!({"type": "object", "properties": {}, "additionalProperties": true}),
        json!({"type": "object", "patternProperties": {"^[a-z]+$": text}, "additionalProperties": false}),
    ] {
        // Under a closed object a model can write only its named keys.
        let rig = Rig::new(|request| {
            let each =
                request.schema().map(|schema| schema.pointer("/$defs/answer").unwrap_or(schema));
            let is_closed =
                each.is_some_and(|it| it["properties"]["facts"]["additionalProperties"] != true);
            keyed(
                request,
                json!({"facts": if is_closed { json!({}) } else { json!({"colour": "red"}) }}),
            )
        });
        let rig = rig.provider_config(json!({"structuredOutput": true}));
        let schema = json!({"type": "object", "properties": {"facts": map}, "required": ["facts"]});
        let list = rig
            .batcher()
            .call("submit_prompts", json!({"prompts": prompts("q", 10), "schema": schema}));
        assert_eq!(column(tasks(&list), "answer"), [r#"{"facts":{"colour":"red"}}"#; 10]);
    }
}

#[test]
fn a_schema_that_is_too_large_for_ten_answers_is_enforced_for_fewer() {
    let rig = Rig::new(|request| match request.schema().filter(|_| request.tasks.len() > 6) {
        Some(_) => Reply::error(
            400,
            "invalid_request_error",
            "Schemas contains too many optional parameters (40), which would make grammar compilation inefficient (limit: 24).",
        ),
        None => keyed(request, json!({"a": "x"})),
    });
    let rig = rig.without_audit().provider_config(
        json!({"kind": "anthropic", "structuredOutput": true, "maxConcurrent": 1}),
    );
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}});
    let list = rig
        .batcher()
        .call("submit_prompts", json!({"prompts": prompts("q", 20), "schema": schema}));
    assert_eq!(
        (&list["counts"], rig.provider.batch_sizes()),
        (&json!({"done": 20}), vec![10, 5, 5, 5, 5])
    );
    assert!(rig.provider.requests().iter().all(|request| request.schema().is_some()));
}

#[test]
fn a_prompt_of_long_runs_that_takes_few_tokens_was_not_dropped() {
    let rig = Rig::new(|request| Reply::sound(request).usage(Usage { input: 1_024, output: 5 }));
    let invoice = format!("Bolts{}12\n{}\n", " ".repeat(150), "-".repeat(160)).repeat(150);
    assert_answered(&[rig.batcher().call("submit_prompt", json!({"prompt": invoice}))], &[invoice]);
}

#[test]
fn a_402_for_credit_that_is_only_held_is_waited_out() {
    let refusals = AtomicUsize::new(0);
    let rig = Rig::new(move |request| match refusals.fetch_add(1, SeqCst) {
        1..=5 => {
            let error = json!({"code": 402, "message": "Too much is in flight.", "metadata": {"reason": "in_flight_budget_exhausted"}});
            Reply::json(402, json!({"error": error})).header("retry-after", "0.1")
        }
        _ => Reply::sound(request),
    });
    let rig = rig;
    assert_answered(
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts("q", 100)}))),
        &prompts("q", 100),
    );
}

#[test]
fn a_batch_with_too_many_json_values_is_halved() {
    let rig = Rig::new(|request| match request.tasks.len() {
        0..=3 => Reply::sound(request),
        _ => Reply::json(
            400,
            json!({"type": "error", "error": {"type": "invalid_request_error", "message": "The schema has too many values.",
            "details": {"error_code": "request_json_values_limit_exceeded"}}}),
        ),
    });
    let rig = rig.provider_config(json!({"kind": "anthropic"}));
    assert_answered(
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts("q", 60)}))),
        &prompts("q", 60),
    );
}

#[test]
fn a_single_choice_is_refused_with_what_was_probably_meant() {
    let rig = Rig::sound();
    rig.write("in.txt", "a\nb");
    for (choices, meant) in [
        ("labels.csv", "file"),
        ("bug;idea", "bug,idea"),
        ("bug idea", "bug,idea"),
        ("bug,bug", "two or more"),
    ] {
        assert_mentions(
            &rig.run_rows(&["in.txt", "--choices", choices]).expect_code(2).stderr,
            &["only one choice", meant],
        );
    }
    let refusal =
        rig.batcher().refusal("submit_prompt", json!({"prompt": "a", "choices": ["bug, idea"]}));
    assert_mentions(&refusal, &[r#"["bug","idea"]"#]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn reusing_an_answer_does_not_keep_it_fresh_for_dedupe() {
    let rig = Rig::sound().on_sqlite();
    rig.write("in.txt", "row");
    let asked_after = |days: u32| {
        for table in ["jobs", "tasks"].iter().filter(|_| days > 0) {
            let age = format!("UPDATE {table} SET finished_at = finished_at - {days} * 86400000");
            crate::store_faults::open(&rig, "batcher.db").execute(&age, []).unwrap();
        }
        assert_answered(
            &[rig.batcher().call("submit_prompt", json!({"prompt": "a", "dedupe": true}))],
            &["a"],
        );
        assert_answered(&rig.run_rows(&["in.txt", "--dedupe"]).json_lines(), &["row"]);
        rig.provider.count()
    };
    assert_eq!([0, 3, 3, 3, 3].map(asked_after), [2, 2, 2, 4, 4]);
}
