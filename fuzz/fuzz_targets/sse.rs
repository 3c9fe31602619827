//! The framing of a provider's stream.

#![no_main]

use llm_batcher_fuzz::chunks;
use llm_batcher_fuzz::sse::Events;

const WORDS: [&str; 7] = ["data:", "data: ", "event: x", "\r\n", "\n\n", "\r\r", "[DONE]"];
const SMALL: usize = 24;

/// The events, and whether all were within `limit`.
fn read(body: &[u8], chunk_size: usize, limit: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut events, mut found) = (Events::new(limit), Vec::new());
    let mut keep = |data: &[u8]| found.push(data.to_vec());
    let within = body.chunks(chunk_size).all(|chunk| events.push(chunk, &mut keep).is_ok());
    if within {
        events.finish(&mut keep);
    }
    (found, within)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunks = chunks(data, &WORDS);
    let chunk_size = 1 + data.len() % 7;
    for body in [data, chunks.concat().as_bytes()] {
        let all = read(body, usize::MAX, usize::MAX);
        assert_eq!(read(body, chunk_size, usize::MAX), all);
        // A limit only ever ends the stream: it changes no event.
        let (events, within) = read(body, chunk_size, SMALL);
        assert!(all.0.starts_with(&events) && events.iter().all(|event| event.len() <= SMALL));
        assert!(!within || events == all.0);
    }

    let sent = chunks.iter().map(|text| serde_json::to_vec(text).unwrap()).collect::<Vec<_>>();
    for end in ["\n", "\r", "\r\n"].map(str::as_bytes) {
        let frame = |event: &Vec<u8>| [b": wait", end, b"data: ", event, end, end].concat();
        let body: Vec<u8> = sent.iter().flat_map(frame).collect();
        assert_eq!(read(&body, chunk_size, usize::MAX).0, sent);
    }
});
