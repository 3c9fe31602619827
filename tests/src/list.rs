//! Prompts to submit, and ways to read the lists that come back.

use serde_json::Value;

use crate::answer_to;

/// `count` distinct prompts of equal length.
pub fn prompts(topic: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{topic} {n:06}")).collect()
}

#[track_caller]
pub fn tasks(list: &Value) -> &[Value] {
    let Some(tasks) = list["tasks"].as_array() else { panic!("not a list: {list}") };
    tasks
}

/// One text field of each task, empty where it is absent.
pub fn column<'a>(tasks: &'a [Value], field: &str) -> Vec<&'a str> {
    tasks.iter().map(|task| task[field].as_str().unwrap_or_default()).collect()
}

/// Asserts that `tasks` hold the sound model's answers to `prompts`, in order.
#[track_caller]
pub fn assert_answered(tasks: &[Value], prompts: &[impl AsRef<str>]) {
    assert_eq!(tasks.len(), prompts.len(), "the number of tasks");
    for (task, prompt) in tasks.iter().zip(prompts) {
        assert_eq!(task["status"], "done", "{task}");
        assert_eq!(task["answer"], answer_to(prompt.as_ref()), "{task}");
    }
}

/// Asserts that `task` failed with `code`, and returns the message.
#[track_caller]
pub fn assert_failed<'a>(task: &'a Value, code: &str) -> &'a str {
    assert_eq!(task["status"], "failed", "{task}");
    assert_eq!(task["error"]["code"], code, "{task}");
    assert!(task["answer"].is_null(), "{task}");
    task["error"]["message"].as_str().expect("an error has a message")
}

#[track_caller]
pub fn assert_near(figure: &Value, expected: f64, tolerance: f64) {
    let found = figure.as_f64().unwrap_or(f64::NAN);
    assert!((found / expected - 1.0).abs() <= tolerance, "{figure} against {expected}");
}

/// Asserts that `message` holds each of `words`, in any case. `a|b` means either.
#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    let lower = message.to_lowercase();
    for word in words {
        let found = word.to_lowercase().split('|').any(|word| lower.contains(word));
        assert!(found, "`{word}` is missing from: {message}");
    }
}
