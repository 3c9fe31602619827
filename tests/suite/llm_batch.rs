//! The batcher as a client of the `llm-batch` protocol.

use std::collections::HashSet;

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn speaking_llm_batch(rig: Rig) -> Rig {
    rig.provider_config(json!({"kind": "llm-batch", "model": null}))
}

fn delta(task: &Task, text: &str) -> Value {
    json!({"type": "delta", "request_id": task.id, "text": text, "done": false})
}

fn complete(task: &Task, response: Value) -> Value {
    json!({"type": "complete", "request_id": task.id, "response": response})
}

fn credits(credits: Value) -> Value {
    json!({"type": "credits", "credits": credits})
}

#[test]
fn prompts_travel_together_but_stay_separate() {
    let rig = speaking_llm_batch(Rig::sound());
    let prompts = [prompts("question", 19), vec!["a </task> is only text here".into()]].concat();
    assert_answered(
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts}))),
        &prompts,
    );
    assert_eq!(rig.provider.batch_sizes(), [10, 10]);
    assert_eq!(rig.provider.texts(), prompts);

    let (first, second) = (rig.provider.request(0), rig.provider.request(1));
    assert_eq!(first.wire, Wire::LlmBatch);
    assert!(
        first.body["batch_id"].is_string() && first.body["batch_id"] != second.body["batch_id"]
    );
    assert!(first.body["requests"][0]["stream"].is_boolean());
    assert_eq!(first.tasks.iter().map(|task| &task.id).collect::<HashSet<_>>().len(), 10);
}

#[test]
fn the_system_text_goes_into_each_prompt() {
    let rig = speaking_llm_batch(Rig::sound());
    rig.batcher().call("submit_prompts", json!({"prompts": ["one", "two"], "system": "Be brief."}));
    let sent = rig.provider.texts();
    assert_mentions(&sent[0], &["Be brief.", "one"]);
    assert_mentions(&sent[1], &["Be brief.", "two"]);
}

#[test]
fn interleaved_deltas_are_the_answer_unless_the_response_has_text() {
    let rig = speaking_llm_batch(Rig::first(|request| {
        let (a, b) = (&request.tasks[0], &request.tasks[1]);
        Reply::events([
            delta(a, "left "),
            delta(b, "draft"),
            credits(json!({})),
            json!({"type": "something_new"}),
            json!({"type": "delta", "request_id": "nobody", "text": "stray"}),
            complete(b, json!({"text": "final"})),
            delta(a, "half"),
            complete(a, json!({})),
        ])
    }));
    let list = rig.batcher().call("submit_prompts", json!({"prompts": ["a", "b"]}));
    assert_eq!(column(tasks(&list), "answer"), ["left half", "final"]);
}

#[test]
fn an_error_or_a_missing_end_touches_only_its_own_request() {
    let rig = speaking_llm_batch(Rig::new(|request| {
        Reply::events(request.tasks.iter().map(|task| match task.text.as_str() {
            "bad" => {
                let error = json!({"code": "broken", "message": "No model for that."});
                json!({"type": "error", "request_id": task.id, "error": error})
            }
            "cut" if request.number == 0 => delta(task, "half an ans"),
            text => complete(task, json!({"text": answer_to(text)})),
        }))
    }));
    let rig = rig.batching(json!({"maxAttempts": 2}));
    let list = rig.batcher().call("submit_prompts", json!({"prompts": ["good", "cut", "bad"]}));
    assert_answered(&tasks(&list)[..2], &["good", "cut"]);
    assert_mentions(assert_failed(&tasks(&list)[2], "provider_error"), &["No model for that."]);
    assert_eq!(rig.provider.texts().iter().filter(|text| *text == "good").count(), 1);
}

#[test]
fn one_batch_is_in_flight_until_the_first_reply_has_ended() {
    let (first, rest) = (Gate::default(), Gate::default());
    let gates = [first.clone(), rest.clone()];
    let rig = speaking_llm_batch(Rig::new(move |request| {
        Reply::sound(request).behind(&gates[request.number.min(1)])
    }));
    let (host, prompts) = (rig.batcher(), prompts("question", 30));
    let call = host.start("submit_prompts", json!({"prompts": prompts}));
    rig.provider.request(0);
    assert_eq!(host.held_up_by("first reply")["providers"][0]["in_flight"], 1);
    assert_eq!(rig.provider.count(), 1);
    first.open();
    rig.provider.request(2);
    rest.open();
    assert_answered(tasks(&host.finish(call)), &prompts);
}

#[test]
fn credits_events_set_the_pace_and_long_prompts_cost_more() {
    let limit = Limit::new(50.0, 100.0);
    let rig = speaking_llm_batch(Rig::new(move |request| {
        let cost: usize = request.tasks.iter().map(|task| task.text.len().div_ceil(4000)).sum();
        match limit.take(cost as f64) {
            Ok(left) => Reply::sound(request).then_event(credits(
                json!({"available": left.floor(), "max": 100, "refreshRate": 50}),
            )),
            Err(_) => Reply::error(429, "rate_limited", "No credits."),
        }
    }));
    // So that its reports come in the order in which it made them.
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let prompts = prompts(&"word ".repeat(801), 100);
    assert_answered(
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts}))),
        &prompts,
    );
    assert_eq!(rig.provider.throttled(), 0);
    assert_eq!(rig.provider.batch_sizes(), [10; 10], "a batch waits rather than shrinks");
}

#[test]
fn without_credits_nothing_is_sent_before_the_time_given() {
    let rig = speaking_llm_batch(Rig::first(|request| {
        let then = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 1000;
        Reply::sound(request).then_event(credits(json!({"available": 0, "nextAvailableAt": then})))
    }));
    let prompts = prompts("question", 11);
    assert_answered(
        tasks(&rig.batcher().call("submit_prompts", json!({"prompts": prompts}))),
        &prompts,
    );
    assert!(rig.provider.request(1).at - rig.provider.request(0).at >= ms(990));
}

#[test]
fn a_command_arrives_while_the_batch_is_still_open() {
    let rig = speaking_llm_batch(Rig::new(|request| {
        Reply::events([delta(&request.tasks[1], r#"{"do": "rest"} and"#)])
            .then_wait(&Gate::default())
    }));
    let host = rig.batcher();
    let call = host.start("submit_prompts", json!({"prompts": ["a", "b"], "stream": true}));
    let command = eventually("a command arrives", || {
        host.take_events(call).into_iter().find(|event| event["type"] == "command")
    });
    assert_eq!((&command["index"], &command["value"]), (&json!(1), &json!({"do": "rest"})));
}
