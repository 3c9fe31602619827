//! Replies whose schema the provider enforces.

use llm_batcher_tests::*;
use serde_json::{Map, Value, json};

/// Puts `answer` under every key that the enforced schema requires.
fn keyed(schema: &Value, answer: &Value) -> Reply {
    let keys =
        schema["required"].as_array().unwrap().iter().map(|key| key.as_str().unwrap().to_owned());
    Reply::text(
        Value::Object(keys.map(|key| (key, answer.clone())).collect::<Map<_, _>>()).to_string(),
    )
}

fn enforcing(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Rig {
    Rig::new(script).provider_config(json!({"structuredOutput": true}))
}

fn ask(host: &Host, count: usize, form: Value) -> Value {
    let mut arguments = json!({"prompts": prompts("question", count)});
    merge(&mut arguments, form);
    host.call("submit_prompts", arguments)
}

#[test]
fn choices_and_schemas_come_back_keyed_by_id() {
    let schema =
        json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    for kind in ["openai", "anthropic"] {
        for (form, answer, text) in [
            (json!({"choices": ["yes", "no"]}), json!("no"), "no"),
            (json!({"schema": schema}), json!({"n": 7}), r#"{"n":7}"#),
        ] {
            let rig = enforcing(move |request| keyed(request.schema().unwrap(), &answer));
            let rig = rig.provider_config(json!({"kind": kind}));
            assert_eq!(column(tasks(&ask(&rig.batcher(), 3, form)), "answer"), [text; 3]);

            let request = rig.provider.request(0);
            let ids: Vec<&str> = request.tasks.iter().map(|task| task.id.as_str()).collect();
            assert_eq!(
                (rig.provider.count(), &request.schema().unwrap()["required"]),
                (1, &json!(ids))
            );
            assert!(!request.system.contains("<response"), "{}", request.system);
        }
    }
}

#[test]
fn free_text_and_unknown_providers_keep_the_tags() {
    let rigs =
        [enforcing(Reply::sound), Rig::new(|request| Reply::each(request, |_| "yes".into()))];
    for (rig, form) in rigs.iter().zip([json!({}), json!({"choices": ["yes", "no"]})]) {
        assert_eq!(ask(&rig.batcher(), 3, form)["counts"]["done"], 3);
        assert_eq!(rig.provider.request(0).schema(), None);
    }
}

#[test]
fn a_rejection_falls_back_to_tags_and_is_remembered() {
    let rig = enforcing(|request| match request.schema() {
        Some(_) => Reply::error(400, "invalid_request_error", "response_format is not supported"),
        None => Reply::each(request, |_| "yes".into()),
    });
    for choices in [["yes", "no"], ["yes", "maybe"]] {
        let list = ask(&rig.batcher(), 10, json!({"choices": choices}));
        assert_eq!(
            (&list["counts"]["yes"], &list["tasks"][0]["attempts"]),
            (&json!(10), &json!(1))
        );
    }
    assert_eq!(rig.provider.batch_sizes(), [10, 10, 10]);
}

#[test]
fn a_lone_task_has_its_schema_enforced_and_a_lone_stream_only_once_it_has_strayed() {
    for (stream, requests) in [(false, 1), (true, 2)] {
        let rig = enforcing(|request| match request.schema() {
            Some(schema) => keyed(schema, &json!("yes")),
            None => Reply::text("Well, I would say yes."),
        });
        let list = ask(&rig.batcher(), 1, json!({"choices": ["yes", "no"], "stream": stream}));
        assert_eq!((&list["counts"]["yes"], rig.provider.count()), (&json!(1), requests));
    }
}

#[test]
fn a_lone_answer_needs_no_key_from_a_provider_that_ignores_the_schema() {
    let rig = enforcing(|request| Reply::text(if request.number == 0 { "Hm." } else { "{}" }));
    let list = ask(&rig.batcher(), 1, json!({"schema": {"maxProperties": 1}}));
    assert_eq!(column(tasks(&list), "answer"), ["{}"]);
}

#[test]
fn a_rejection_after_a_command_is_not_retried() {
    let rig = enforcing(|request| match request.number {
        0 => Reply::text("Hm."),
        _ => Reply::text("{}").then_event(json!({"error": {"type": "invalid_request_error"}})),
    });
    let list = ask(&rig.batcher(), 1, json!({"schema": {"type": "object"}, "stream": true}));
    assert_failed(&tasks(&list)[0], "interrupted");
    assert_eq!(rig.provider.count(), 2);
}

#[test]
fn a_rejected_schema_is_unenforced_only_for_itself_and_its_company_with_a_warning() {
    for reason in ["Invalid schema: 'oneOf' is not supported", "Bad request."] {
        let rig = enforcing(move |request| match request.schema() {
            Some(schema) if schema.to_string().contains("awkward") => {
                Reply::error(400, "invalid_request_error", reason)
            }
            Some(schema) => keyed(schema, &json!("yes")),
            None => Reply::each(request, |_| "yes".into()),
        });
        let (host, awkward) = (rig.batcher(), json!(["yes", "awkward"]));
        let jobs =
            [("a", &awkward), ("a", &awkward), ("a", &json!(["yes", "no"])), ("b", &awkward)];
        let warned = jobs.map(|(company, choices)| {
            let list = ask(&host, 5, json!({"company": company, "choices": choices}));
            assert_eq!(list["counts"]["yes"], 5);
            list["warnings"].to_string().contains("rejected a schema")
        });
        assert_eq!(warned, [true, true, false, true]);
        let enforced: Vec<_> =
            rig.provider.requests().iter().map(|it| it.schema().is_some()).collect();
        assert_eq!(enforced, [true, false, false, true, true, false]);
        assert_mentions(&host.call("get_status", json!({})).to_string(), &["rejected a schema"]);
    }
}

#[test]
fn a_task_that_is_rejected_does_not_turn_enforcement_off() {
    let rig = enforcing(|request| match request.schema() {
        _ if request.prompt.contains("poison") => {
            Reply::error(400, "invalid_request_error", "Bad request.")
        }
        Some(schema) => keyed(schema, &json!("yes")),
        None => Reply::each(request, |_| "yes".into()),
    });
    let host = rig.batcher();
    let list = host.call(
        "submit_prompts",
        json!({"prompts": ["poison", "b", "c", "d"], "choices": ["yes", "no"]}),
    );
    assert_eq!((&list["counts"]["yes"], &list["warnings"]), (&json!(3), &Value::Null));
    ask(&host, 3, json!({"choices": ["yes", "no"]}));
    assert!(rig.provider.requests().last().unwrap().schema().is_some());
}

#[test]
fn pydantics_references_are_enforced_and_what_a_vendor_cannot_enforce_is_checked_here() {
    let score = json!({"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]});
    let schema = json!({"$defs": {"Score": score}, "type": "object", "required": ["score"],
        "properties": {"score": {"$ref": "#/$defs/Score"}}});
    for (n, status) in [(5, "done"), (6, "failed")] {
        let rig = enforcing(move |request| match request.schema() {
            Some(schema) if !request.is_lone() => keyed(schema, &json!({"score": {"n": n}})),
            _ => Reply::text(json!({"score": {"n": n}}).to_string()),
        });
        let rig = rig.provider_config(json!({"kind": "anthropic"}));
        assert_eq!(ask(&rig.batcher(), 2, json!({"schema": schema}))["counts"][status], 2);
        let request = rig.provider.request(0);
        let sent = request.schema().unwrap();
        let target = sent["properties"][&request.tasks[0].id]["properties"]["score"]["$ref"]
            .as_str()
            .unwrap();
        let n = &sent.pointer(&target[1..]).unwrap()["properties"]["n"];
        assert_eq!((&n["type"], &n["maximum"]), (&json!("integer"), &Value::Null));
    }
}
