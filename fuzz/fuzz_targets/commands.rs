//! The JSON objects in a streamed answer.

#![no_main]

use llm_batcher_fuzz::chunks;
use llm_batcher_fuzz::consolidation::commands::CommandScanner;
use serde_json::{Value, json};

const WORDS: [&str; 7] = ["{\"a\":", ",\"b\":", "\"x\"", "{}", "\\\"", "\\\\", "null"];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunks = chunks(data, &WORDS);
    let (text, mut scanner) = (chunks.concat(), CommandScanner::default());
    let found: Vec<Value> = chunks.iter().flat_map(|chunk| scanner.push(chunk)).collect();
    assert_eq!(CommandScanner::default().push(&text), found);
    assert!(found.iter().all(Value::is_object));
    if let Ok(object @ Value::Object(_)) = serde_json::from_str(&text) {
        assert_eq!(found, [object]);
    }

    // Among any prose without braces, an object comes out as it closes, and no part of it does.
    let mut scanner = CommandScanner::default();
    for chunk in &chunks {
        let object = json!({chunk: [chunk, {"inner": chunk}]});
        let source = object.to_string();
        assert!(scanner.push(&chunk.replace('{', "")).is_empty());
        assert!(scanner.push(&source[..source.len() - 1]).is_empty());
        assert_eq!(scanner.push("}"), [object]);
    }
});
