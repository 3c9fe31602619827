//! A consolidated reply as one JSON object keyed by task ID.

#![no_main]

use llm_batcher_fuzz::consolidation::constraint::{Constraint, unfenced};
use llm_batcher_fuzz::consolidation::envelope::task_id;
use llm_batcher_fuzz::consolidation::judge::judge;
use llm_batcher_fuzz::consolidation::keyed::scan;
use llm_batcher_fuzz::{chunks, cut_off};
use serde_json::{Map, Value};

const WORDS: [&str; 10] = [
    "{\"a\":", ",\"b\":", ",\" A\":", "\"x\"", "-1.5e3", "true", "null", "```json", "```",
    "\\u00e9",
];

/// The answers that stand, as JSON.
fn read(reply: &str, ids: &[String], whole: bool) -> Vec<Option<String>> {
    let verdicts = scan(reply, ids, &Constraint::Free, whole).map(|scan| judge(&scan, whole));
    verdicts.into_iter().flatten().map(Result::ok).collect()
}

fn any_reply(reply: &str) {
    let ids = ["a".into(), "b".into()];
    for answer in read(reply, &ids, true).into_iter().flatten() {
        // From a reply that stopped normally, answers are taken only if all of it is JSON.
        serde_json::from_str::<serde::de::IgnoredAny>(unfenced(reply)).unwrap();
        assert!(reply.contains(&answer));
    }
    scan(reply, &ids, &Constraint::Choices(Vec::new()), false);
}

fn a_sound_reply(chunks: &[String], data: &[u8]) {
    let value = |text: &String| serde_json::from_str(text).unwrap_or(Value::from(text.as_str()));
    let object: Map<String, Value> = (0..50).map(task_id).zip(chunks.iter().map(value)).collect();
    let ids: Vec<String> = object.keys().cloned().collect();
    let answers: Vec<_> = object.values().map(|value| Some(value.to_string())).collect();
    let reply = Value::Object(object).to_string();
    assert_eq!(read(&reply, &ids, true), answers);

    // Wherever it breaks off, and whatever the provider says of that, no answer is wrong.
    for whole in [false, true] {
        for (found, answer) in read(cut_off(&reply, data), &ids, whole).iter().zip(&answers) {
            assert!(found.is_none() || found == answer, "{found:?}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunks = chunks(data, &WORDS);
    any_reply(&chunks.concat());
    a_sound_reply(&chunks, data);
});
