//! The reply to a prompt of one task.

#![no_main]

use llm_batcher_fuzz::consolidation::lone::LoneReply;
use llm_batcher_fuzz::{characters, chunks};

const WORDS: [&str; 8] = [
    "<think>",
    "</think>",
    "<THINKING ",
    "</thinking>",
    "<thought",
    "/>",
    "<response id=\"a\">",
    // A few of these pass the longest tag.
    "                                                                                ",
];

/// The answer, and the deltas.
fn read<'a>(reply: impl Iterator<Item = &'a str>, in_reasoning: bool) -> (String, String) {
    let (mut lone, mut deltas) = (LoneReply::new(in_reasoning), String::new());
    reply.for_each(|chunk| deltas.push_str(lone.push(chunk)));
    (lone.answer(&[]).into(), deltas)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunks = chunks(data, &WORDS);
    let reply = chunks.concat();
    for in_reasoning in [false, true] {
        let outcome = read([reply.as_str()].into_iter(), in_reasoning);
        assert_eq!(read(chunks.iter().map(String::as_str), in_reasoning), outcome);
        assert_eq!(read(characters(&reply), in_reasoning), outcome);
        // Only a start is ever dropped.
        assert!(reply.trim_end().ends_with(&outcome.0) && outcome.0 == outcome.0.trim());
    }

    let is_plain =
        |text: &str| !["think", "thought"].iter().any(|name| text.to_lowercase().contains(name));
    if let [thought, answer, ..] = &chunks[..]
        && is_plain(thought)
        && is_plain(answer)
    {
        for start in [format!("<think>{thought}</think>"), "<think/>".into(), String::new()] {
            assert_eq!(read(characters(&(start + answer)), false).0, answer.trim());
        }
    }
});
