//! Deltas, commands and resets, as progress notifications of the call that waits.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const MOVE: &str = r#"{"do": "move", "say": "a } in \"text\"", "to": {"x": 1}}"#;
const REST: &str = r#"{"do": "rest"}"#;

fn parsed(command: &str) -> Value {
    serde_json::from_str(command).unwrap()
}

/// The events of one call.
struct Listener<'a> {
    host: &'a Host,
    call: Call,
    events: Vec<Value>,
}

impl<'a> Listener<'a> {
    fn start(host: &'a Host, tool: &str, mut arguments: Value) -> Self {
        arguments["stream"] = true.into();
        Self { host, call: host.start(tool, arguments), events: Vec::new() }
    }

    fn of_type(&mut self, kind: &str, index: usize) -> impl Iterator<Item = &Value> {
        self.events.extend(self.host.take_events(self.call));
        self.events.iter().filter(move |event| event["type"] == kind && event["index"] == index)
    }

    fn commands(&mut self, index: usize) -> Vec<Value> {
        self.of_type("command", index).map(|event| event["value"].clone()).collect()
    }

    /// What a listener would show for a task: its deltas since the last reset.
    fn text(&mut self, index: usize) -> String {
        self.events.extend(self.host.take_events(self.call));
        let mut text = String::new();
        for event in self.events.iter().filter(|event| event["index"] == index) {
            match event["type"].as_str().unwrap() {
                "delta" => text += event["text"].as_str().unwrap(),
                "reset" => text.clear(),
                _ => {}
            }
        }
        text.trim().into()
    }

    fn finish(&self) -> Value {
        self.host.finish(self.call)
    }
}

/// A rig whose first reply is `before`, then waits for the gate, and goes on with `after`.
fn halting(before: &str, after: &str, ending: Ending) -> (Rig, Gate) {
    let gate = Gate::default();
    let (before, after, held) = (before.to_owned(), after.to_owned(), gate.clone());
    let rig = Rig::first(move |request| {
        let start = request.with_ids(&before).chars().fold(Reply::model(), Reply::then_text);
        start.then_wait(&held).then_text(request.with_ids(&after)).ending(ending)
    });
    (rig, gate)
}

#[test]
fn deltas_arrive_while_the_model_writes_and_name_their_task() {
    let (rig, gate) = halting("<think>hm</think>Once upon", " a time", Ending::Stop);
    let host = rig.batcher();
    let mut listener =
        Listener::start(&host, "submit_prompt", json!({"prompt": "a", "label": "tale"}));
    until("the first words arrive", || listener.text(0) == "Once upon");
    gate.open();

    let task = listener.finish();
    assert_eq!(task["answer"], "Once upon a time");
    assert_eq!(listener.text(0), "Once upon a time");
    for event in &listener.events {
        assert_eq!((&event["task_id"], &event["label"]), (&task["id"], &json!("tale")));
    }
}

#[test]
fn each_task_gets_its_own_deltas_in_both_modes() {
    let rig = Rig::sound();
    let (host, prompts) = (rig.batcher(), prompts("question", 12));
    for mode in ["consolidate", "separate"] {
        let mut listener =
            Listener::start(&host, "submit_prompts", json!({"prompts": prompts, "mode": mode}));
        assert_answered(tasks(&listener.finish()), &prompts);
        for (index, prompt) in prompts.iter().enumerate() {
            assert_eq!(listener.text(index), answer_to(prompt), "{mode}");
        }
    }
}

#[test]
fn progress_counts_up_and_ends_with_the_call() {
    let (rig, gate) = halting("one two", " three", Ending::Stop);
    let host = rig.batcher();
    let call = host.start("submit_prompt", json!({"prompt": "a", "stream": true, "wait_ms": 500}));
    let task = host.finish(call);
    let progress = host.take_progress(call);
    assert!(progress.is_sorted_by(|a, b| a["progress"].as_f64() < b["progress"].as_f64()));

    gate.open();
    let list = host.call("get_results", json!({"ids": [task["id"]]}));
    assert_eq!(column(tasks(&list), "answer"), ["one two three"]);
    assert_eq!(host.take_progress(call), [] as [Value; 0]);
}

#[test]
fn a_streaming_call_waits_for_its_groups_window() {
    let rig = Rig::sound().batching(json!({"windowMs": 100}));
    let host = rig.batcher();
    let listener = Listener::start(&host, "submit_prompt", json!({"prompt": "a", "group": "g"}));
    assert_answered(&[listener.finish()], &["a"]);
}

#[test]
fn a_reset_comes_before_a_retry_and_only_to_the_task_retried() {
    let reply = r#"<response id="$0">kept</response><response id="$1">half an ans"#;
    let (rig, gate) = halting(reply, "", Ending::Reset);
    let host = rig.batcher();
    let mut listener = Listener::start(&host, "submit_prompts", json!({"prompts": ["a", "b"]}));
    until("the draft arrives", || listener.text(1) == "half an ans");
    gate.open();
    listener.finish();

    assert_eq!([listener.text(0), listener.text(1)], ["kept", &answer_to("b")]);
    assert_eq!([0, 1].map(|index| listener.of_type("reset", index).count()), [0, 1]);
}

#[test]
fn a_lone_tasks_command_arrives_as_soon_as_it_closes() {
    let (rig, gate) = halting(&format!("First {MOVE} and"), &format!(" then {REST}"), Ending::Stop);
    let host = rig.batcher();
    let mut listener = Listener::start(&host, "submit_prompt", json!({"prompt": "a"}));
    until("the first command arrives", || listener.commands(0) == [parsed(MOVE)]);
    gate.open();
    assert_eq!(listener.finish()["status"], "done");
    assert_eq!(listener.commands(0), [parsed(MOVE), parsed(REST)]);
}

#[test]
fn a_task_that_has_given_a_command_is_never_retried() {
    let (rig, gate) = halting(MOVE, "{\"do\": ", Ending::Reset);
    let host = rig.batcher();
    let mut listener = Listener::start(&host, "submit_prompt", json!({"prompt": "a"}));
    until("the command arrives", || listener.commands(0).len() == 1);
    gate.open();
    assert_failed(&listener.finish(), "interrupted");
    assert_eq!((rig.provider.count(), listener.commands(0).len()), (1, 1));
}

#[test]
fn an_object_that_breaks_the_schema_is_no_command() {
    let rig = Rig::new(|request| Reply::text(if request.number == 0 { REST } else { MOVE }));
    let (host, schema) = (rig.batcher(), json!({"type": "object", "required": ["to"]}));
    let mut listener =
        Listener::start(&host, "submit_prompt", json!({"prompt": "a", "schema": schema}));
    assert_eq!(listener.finish()["status"], "done");
    assert_eq!(listener.commands(0), [parsed(MOVE)]);
}

#[test]
fn consolidated_commands_wait_for_the_judgement() {
    let drafts =
        format!(r#"<response id="$0">{MOVE}</response><response id="$1">{REST}</response>"#);
    let (rig, gate) =
        halting(&drafts, r#"<response id="$1">{"do": "flee"}</response>"#, Ending::Stop);
    let host = rig.batcher();
    let mut listener = Listener::start(&host, "submit_prompts", json!({"prompts": ["a", "b"]}));
    until("both drafts arrive", || listener.text(1) == REST);
    assert!(listener.commands(0).is_empty());
    gate.open();

    listener.finish();
    assert_eq!([listener.commands(0), listener.commands(1)], [vec![parsed(MOVE)], vec![]]);
}

#[test]
fn a_listener_that_stops_reading_stalls_no_task() {
    const PIECE: &str = "Far more than a pipe holds. ";
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "long" => (0..10_000).fold(Reply::model(), |reply, _| reply.then_text(PIECE)),
        _ => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let (host, peer) = (rig.batcher(), rig.batcher());
    host.stall(true);
    let job = json!({"prompts": ["long", "next"], "mode": "separate"});
    let mut listener = Listener::start(&host, "submit_prompts", job);
    rig.provider.request(1);
    assert_answered(&[peer.call("submit_prompt", json!({"prompt": "other"}))], &["other"]);

    host.stall(false);
    assert_eq!(listener.finish()["counts"], json!({"done": 2}));
    assert!(listener.text(0) == PIECE.repeat(10_000).trim(), "deltas were lost");
}
