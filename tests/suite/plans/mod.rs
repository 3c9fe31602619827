//! The cheaper plans that a guarantee allows: larger batches, a cheaper model and a classifier.

mod cheaper;
mod larger;
mod learn;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const TEAMS: [&str; 3] = ["billing", "delivery", "login"];

pub fn tickets(rows: usize) -> LabelSet {
    LabelSet::invented(rows, |row| TEAMS[row % 3])
}

/// Three rows in a hundred are `yes`.
fn rare(rows: usize) -> LabelSet {
    LabelSet::invented(rows, |row| if is_among(row, 0.03) { "yes" } else { "no" })
}

pub fn answered_by(tasks: &[Value], name: &str) -> usize {
    tasks.iter().filter(|task| task["answered_by"] == name).count()
}

/// Asserts that the figures of a job's `list` are the vendor's, and that its plans and the monitor's add up to them.
#[track_caller]
fn assert_figures(replay: &Replay, list: &Value, tasks: &[Value]) -> Value {
    let (savings, alone) = (&list["savings"], replay.set.usd_alone());
    assert_near(&savings["estimated_cost_usd"], replay.usd(), 0.001);
    assert_near(&savings["estimated_savings_usd"], alone - replay.usd(), 0.03);
    assert_eq!(savings["requests_saved"], tasks.len() - replay.rig.provider.count());
    let plans = list["plans"].as_array().unwrap();
    let sum = |name: &str| plans.iter().map(|plan| plan[name].as_f64().unwrap()).sum::<f64>();
    assert_eq!(sum("tasks"), tasks.len() as f64);
    let monitored = replay.rig.metrics(tasks.len() as u64)["total"].take();
    for name in ["estimated_cost_usd", "estimated_savings_usd"] {
        assert_near(&savings[name], sum(name), 0.001);
        assert_near(&monitored[name], sum(name), 0.001);
    }
    monitored
}

#[test]
fn what_cannot_be_planned_is_refused() {
    let replay = tickets(3).replay();
    let host = replay.rig.batcher();
    let text = json!({"properties": {"team": {"enum": TEAMS}, "why": {"type": "string"}}});
    for (options, words) in [
        (json!({"learn": true, "guarantee": null}), ["`learn`", "needs a `guarantee`"]),
        (json!({"cheaper": ["mini"], "guarantee": null}), ["`cheaper`", "needs a `guarantee`"]),
        (json!({"cheaper": ["maxi"]}), ["`cheaper` `maxi`", "default, mini"]),
        (json!({"cheaper": ["default"]}), ["`cheaper`", "the job's own"]),
        (
            json!({"learn": true, "prompts": null, "items": [{"path": "a"}], "template": "{{ file(item.path) }}"}),
            ["`learn`", "`dedupe`"],
        ),
        (json!({"learn": true, "choices": null, "schema": text}), ["`learn`", "yes-no"]),
    ] {
        assert_mentions(&host.refusal("submit_prompts", replay.job(options)), &words);
    }
    assert_eq!(replay.rig.provider.count(), 0);
}

#[test]
fn a_small_job_says_why_it_tried_nothing() {
    let replay = tickets(60).replay();
    let (list, tasks) = replay.run(json!({"learn": true, "cheaper": ["mini"]}));
    assert_eq!(answered_by(&tasks, "scripted"), 60);
    assert_mentions(
        list["trust"].as_str().unwrap(),
        &["`small` was not tried", "the classifier was not tried"],
    );
}

#[test]
fn a_dry_run_gives_a_range_that_holds_the_bill_and_a_large_job_is_told_what_it_might_save() {
    let replay = tickets(3_000).replay();
    let host = replay.rig.batcher();
    let forecast = host.call("submit_prompts", replay.job(json!({"learn": true, "dry_run": true})));
    let range = &forecast["estimated_cost_range_usd"];
    let plain = |options| host.call("submit_prompts", replay.job(options));
    let hint = plain(json!({"guarantee": null, "dry_run": true}))["hint"].take();
    assert_mentions(hint.as_str().unwrap(), &["`guarantee`", "`learn`", "`cheaper`", "$"]);
    assert_eq!((&forecast["hint"], replay.rig.provider.count()), (&Value::Null, 0));

    replay.run(json!({"learn": true}));
    assert!(
        range[0].as_f64() < Some(replay.usd()) && Some(replay.usd()) < range[1].as_f64(),
        "{range}"
    );
    let list = plain(json!({"guarantee": null, "wait_ms": 0}));
    let again = host.call("get_results", json!({"job_id": list["job_id"], "wait_ms": 0}));
    assert!(list["hint"].is_string() && again["hint"].is_null());
}
