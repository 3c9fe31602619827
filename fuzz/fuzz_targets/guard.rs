//! The transport guard: no caller is left waiting, whatever it writes.

#![no_main]

use std::io::BufReader;

use llm_batcher_fuzz::chunks;
use llm_batcher_fuzz::stdio::id::IdFinder;
use llm_batcher_fuzz::stdio::lines::{Line, Lines};
use llm_batcher_fuzz::stdio::message::{Verdict, judge};
use serde_json::Value;

const WORDS: [&str; 14] = [
    r#"{"jsonrpc":"2.0""#,
    r#","id":7"#,
    r#","id":"#,
    r#","method":"tools/call""#,
    r#","method":"initialize""#,
    r#","method":"notifications/cancelled""#,
    r#","method":"#,
    r#","params":{"name":"x""#,
    r#","params":"#,
    r#","arguments":"#,
    r#","_meta":"#,
    r#","result":"#,
    "null",
    "{}",
];
const LIMIT: usize = 100;

fn splits_lines(input: &[u8]) {
    let expected = input.split_inclusive(|byte| *byte == b'\n').map(|line| {
        match line.strip_suffix(b"\n").unwrap_or(line) {
            line if line.len() > LIMIT => Line::TooLong { id: IdFinder::find(line), limit: LIMIT },
            line => Line::Whole(line.into()),
        }
    });
    let reader = BufReader::with_capacity(1 + input.len() % 9, input);
    assert!(Lines::new(reader, LIMIT).eq(expected));
}

fn answers(line: &[u8]) {
    let verdict = judge(Line::Whole(line.into()));
    let Ok(message) = serde_json::from_slice::<Value>(line) else {
        let is_blank = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii().is_empty();
        // What is forgiven around a message is left to the unit tests.
        let is_bare = line == line.trim_ascii() && line.first() != Some(&0xef);
        return assert!(is_blank || !is_bare || matches!(verdict, Verdict::Reject(_)));
    };
    let id = &message["id"];
    if message.get("method").is_none() || !(id.is_string() || id.is_i64()) {
        return;
    }
    match verdict {
        Verdict::Ignore => panic!("a request was ignored"),
        Verdict::Reject(rejection) => assert!(rejection.replies().any(|reply| reply["id"] == *id)),
        Verdict::Pass(passed) => {
            let passed = serde_json::to_value(passed).unwrap();
            assert_eq!((&passed["id"], &passed["method"]), (id, &message["method"]));
        }
    }
    // It would get its error too, were it too long to parse.
    if id.to_string().len() < 1_000 {
        assert_eq!(IdFinder::find(message.to_string().as_bytes()), *id);
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for input in [data, chunks(data, &WORDS).concat().as_bytes()] {
        splits_lines(input);
        input.split(|byte| *byte == b'\n').for_each(answers);
    }
});
