//! Batching that goes wrong without showing it, and batch sizes that follow the evidence.

use std::sync::Mutex;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const CHOICES: [&str; 4] = ["north", "east", "south", "west"];

fn truth(prompt: &str) -> &'static str {
    CHOICES[usize::from_str_radix(&answer_to(prompt)[..4], 16).unwrap() % CHOICES.len()]
}

/// In perfect tags, each task gets its neighbour's answer when a batch holds more than three.
pub fn muddled(request: &Request) -> Reply {
    let texts = request.texts();
    Reply::each(request, |text| {
        let at = texts.iter().position(|other| other == text).unwrap();
        truth(&texts[(at + usize::from(texts.len() > 3)) % texts.len()]).into()
    })
}

/// The job's list, and how many of its answers are right.
pub fn classify(host: &Host, count: usize) -> (Value, usize) {
    let prompts = prompts("Which way is place", count);
    let list = host.call("submit_prompts", json!({"prompts": prompts, "choices": CHOICES}));
    assert_eq!(list["counts"]["done"], count, "{list}");
    let right = host
        .all_tasks(&list)
        .iter()
        .zip(&prompts)
        .filter(|(task, prompt)| task["answer"] == truth(prompt))
        .count();
    (list, right)
}

#[test]
fn answers_in_the_wrong_slots_are_caught_corrected_and_remembered() {
    let rig = Rig::new(muddled);
    let (list, right) = classify(&rig.batcher(), 300);
    assert_eq!(right, 300);
    assert_mentions(list["warnings"][0].as_str().unwrap(), &["audit", "at most"]);
    assert!(rig.metrics(300)["total"]["audit_agreement"].as_f64().unwrap() < 0.9);

    rig.provider.take_requests();
    let later = rig.batcher();
    let (list, right) = classify(&later, 300);
    assert!(right >= 290 && rig.provider.batch_sizes().iter().all(|size| *size <= 5));
    assert_eq!(later.call("get_status", json!({}))["warnings"][0]["message"], list["warnings"][0]);
}

#[test]
fn a_sound_model_pays_for_few_audits_and_draws_no_warning() {
    let rig = Rig::new(|request| Reply::each(request, |text| truth(text).into()));
    let host = rig.batcher();
    let job =
        json!({"prompts": prompts("Which way is place", 300), "choices": CHOICES, "dry_run": true});
    let forecast = host.call("submit_prompts", job);
    let (list, right) = classify(&host, 300);
    assert_eq!((right, &list["warnings"]), (300, &Value::Null));
    assert_eq!(rig.provider.batch_sizes()[..11], [10, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
    let requests = rig.provider.count();
    assert!(
        requests <= 80 && forecast["requests"].as_u64().unwrap().abs_diff(requests as u64) <= 2,
        "{requests}"
    );

    let total = &rig.metrics(300)["total"];
    assert_eq!(
        (&total["batched_prompts_total"], &total["requests_saved"]),
        (&json!(300), &json!(300 - requests))
    );
    assert_eq!(
        (total["audit_agreement"].as_f64(), &total["total_tokens"]),
        (Some(1.0), &json!(rig.provider.tokens()))
    );
}

#[test]
fn an_audit_that_fails_loses_no_answer() {
    let rig = Rig::new(|request| match request.is_lone() {
        true => Reply::error(400, "invalid_request_error", "no"),
        false => Reply::each(request, |text| truth(text).into()),
    });
    assert_eq!(classify(&rig.batcher(), 60).1, 60);
    assert_eq!(rig.metrics(60)["total"]["audit_agreement"], Value::Null);
}

#[test]
fn an_audit_repeats_the_prompt_that_was_sent_and_streams_one_answer() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| Reply::each(request, |_| r#"{"n": 1}"#.into()).behind(&held));
    let rig = rig.batching(json!({"auditEvery": 1}));
    let host = rig.batcher();
    host.call("set_state", json!({"key": "day", "value": {"n": 1}}));
    let schema = json!({"properties": {"n": {"type": "integer"}}});
    let job = json!({"template": "{{ item.n }} on {{ state.day.n }}", "items": [{"n": 1}, {"n": 2}], "schema": schema, "stream": true});
    let call = host.start("submit_prompts", job);
    rig.provider.request(0);
    host.call("set_state", json!({"key": "day", "value": {"n": 2}}));
    gate.open();

    assert_eq!(host.finish(call)["counts"], json!({"done": 2}));
    let mut texts = rig.provider.texts();
    texts.sort();
    assert_eq!(texts, ["1 on 1", "1 on 1", "2 on 1", "2 on 1"]);
    assert_eq!(host.take_events(call).iter().filter(|event| event["type"] == "command").count(), 2);
}

#[test]
fn a_model_that_cannot_keep_the_format_wastes_few_requests() {
    let rig = Rig::new(|request| match request.is_lone() {
        true => Reply::sound(request),
        false => Reply::text("They all look fine to me.").after(ms(100)),
    });
    let (host, prompts) = (rig.batcher(), prompts("question", 300));
    let list = host.call("submit_prompts", json!({"prompts": prompts}));
    assert_answered(&host.all_tasks(&list), &prompts);
    assert!(rig.provider.count() <= 330, "{}", rig.provider.count());
    assert_mentions(list["warnings"][0].as_str().unwrap(), &["kept failing"]);
}

#[test]
fn allowances_are_learnt_from_what_tasks_use() {
    let rig = Rig::new(|request| Reply::each(request, |_| "word ".repeat(800)));
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "an essay"}));
    host.call("submit_prompts", json!({"prompts": prompts("essay", 10)}));
    assert_eq!(rig.provider.batch_sizes(), [1, 5, 5]);
    assert!(rig.provider.request(1).max_tokens() > Some(5_000));
}

#[test]
fn run_shows_batched_free_text_beside_the_lone_answers() {
    let rig = Rig::new(|request| {
        Reply::each(request, |_| if request.is_lone() { "thorough" } else { "hasty" }.into())
    });
    rig.write("in.txt", prompts("question", 20).join("\n"));
    let output = rig.run(Program::Batcher, &["run", "in.txt", "--audit", "3"]).expect_code(0);
    assert_eq!(column(&output.json_lines(), "answer"), ["hasty"; 20]);
    assert_eq!(output.stderr.matches("batched: hasty\n  alone:   thorough").count(), 3);
    let total = &rig.metrics(20)["total"];
    assert_eq!(
        [&total["task_count"], &total["requests_total"], &total["requests_saved"]],
        [20, 5, 15]
    );
}

#[test]
fn an_audit_that_the_budget_cannot_pay_for_loses_no_answer() {
    let rig = Rig::new(|request| {
        Reply::each(request, |text| truth(text).into()).usage(Usage { input: 400, output: 4_600 })
    });
    let rig = (rig.batching(json!({"auditEvery": 1})))
        .config(json!({"companies": {"default": {"dailyTokens": 5_000}}}));
    assert_eq!((classify(&rig.batcher(), 5).1, rig.provider.count()), (5, 1));
}

#[test]
fn a_lone_answer_that_differs_stands_when_no_second_can_be_had() {
    let rig = Rig::new(|request| match request.number {
        0 => Reply::each(request, |_| "north".into()),
        1 => Reply::text("south"),
        _ => Reply::error(400, "invalid_request_error", "no"),
    });
    let job = json!({"prompts": ["a", "b"], "choices": CHOICES});
    let rig = rig.batching(json!({"auditEvery": 2}));
    let list = rig.batcher().call("submit_prompts", job);
    assert_eq!(column(tasks(&list), "answer"), ["north", "south"]);
}

#[test]
fn a_slow_first_batch_holds_up_only_its_own_job() {
    let rig = Rig::new(|request| {
        let reply = Reply::each(request, |_| "yes".into());
        if request.prompt.contains("slow") { reply.behind(&Gate::default()) } else { reply }
    });
    let rig = rig.batching(json!({"auditEvery": 20}));
    let host = rig.batcher();
    let slow = json!({"prompts": prompts("slow", 200), "choices": ["yes", "no"], "priority": 9, "wait_ms": 0});
    host.call("submit_prompts", slow);
    rig.provider.request(0);
    for priority in [1, 9, 10] {
        assert_eq!(
            host.call("submit_prompt", json!({"prompt": "other", "priority": priority}))["answer"],
            "yes"
        );
    }
    assert_eq!(rig.provider.batch_sizes(), [10, 1, 1, 1]);
}

#[test]
fn a_list_says_how_much_was_checked_and_its_bound_holds() {
    let sound = || Rig::new(|request| Reply::each(request, |text| truth(text).into()));
    assert_eq!(
        classify(&sound().batcher(), 19).0["audit"],
        json!({"checked": 0, "agreed": 0, "at_least": 0.0})
    );
    let rig = sound();
    let list = classify(&rig.batcher(), 300).0;
    let checked = rig.provider.count() - 30;
    assert_eq!([&list["audit"]["checked"], &list["audit"]["agreed"]], [checked; 2]);
    assert_eq!(list["audit"]["at_least"], 0.9);
    let (trust, cost) =
        (list["trust"].as_str().unwrap(), format!("checking cost {checked} requests"));
    assert_mentions(trust, &["with 95% confidence", &cost]);
    assert_mentions(
        &rig.run(Program::Batcher, &["jobs", "show", list["job_id"].as_str().unwrap()]).stdout,
        &[trust],
    );
    rig.metrics(300);
    assert_mentions(
        &rig.run(Program::Monitor, &["report"]).stdout,
        &[&format!("100% of {checked} checked")],
    );
    let free_text = rig.batcher().call("submit_prompts", json!({"prompts": ["a", "b"]}));
    assert_eq!(free_text["audit"], Value::Null);
}

#[test]
fn audits_that_fail_earn_no_trust() {
    let run = || {
        let failures = Mutex::new(0..10);
        let rig = Rig::new(move |request| {
            match request.is_lone() && failures.lock().unwrap().next().is_some() {
                true => Reply::error(400, "invalid_request_error", "no"),
                false => muddled(request),
            }
        });
        let (list, right) = classify(&rig.batcher(), 300);
        (list["audit"]["at_least"].as_f64().unwrap(), right)
    };
    assert_mostly(run, |(at_least, right)| *right >= 285 && *at_least <= *right as f64 / 300.0);
}

#[test]
fn a_lone_retry_is_told_what_was_wrong() {
    for (count, fault) in
        [(1, "is not one of the `choices`: \"north, because"), (4, "the form asked for")]
    {
        let rig = Rig::new(move |request| match request.system.contains(fault) {
            true => Reply::each(request, |text| truth(text).into()),
            false => Reply::text("north, because it is cold there"),
        });
        assert_eq!(classify(&rig.batcher(), count).1, count);
    }
}
