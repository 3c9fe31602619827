//! The parsers under test, and the inputs that the targets make for them.
//!
//!     cargo install cargo-fuzz
//!     cargo fuzz list
//!     cargo fuzz run --sanitizer none tags -- -max_total_time=30
//!
//! The parsers are private to their crates, so their source is compiled again here. Stable Rust has
//! no sanitizers, and without unsafe code there is little for one to find.

#[path = "../../crates/core/src/consolidation/mod.rs"]
pub mod consolidation;
#[path = "../../crates/core/src/policy"]
pub mod policy {
    pub mod tokens;
    pub mod usage;
}
#[path = "../../crates/batcher-mcp/src/http/v1/requests/mod.rs"]
pub mod requests;
#[path = "../../crates/batcher-mcp/src/rows/mod.rs"]
pub mod rows;
#[path = "../../crates/core/src/provider/sse.rs"]
pub mod sse;
#[path = "../../crates/mcp-kit/src/stdio"]
pub mod stdio {
    const NOT_READY_PAUSE: std::time::Duration = std::time::Duration::ZERO;

    pub mod id;
    pub mod lines;
    pub mod message;
}
#[expect(dead_code, reason = "only its error type is needed")]
#[path = "../../crates/core/src/task.rs"]
pub mod task;

/// Ends a chunk.
const CUT: u8 = 0xff;
/// Characters of two, three and four bytes, and white space that is not ASCII.
const WIDE: [&str; 5] = ["é", "日", "🦀", "\u{a0}", "\u{feff}"];

/// Reads `data` as chunks of text. A byte outside ASCII stands for one of `words`, so that a single
/// mutation can add a whole tag.
pub fn chunks(data: &[u8], words: &[&str]) -> Vec<String> {
    let words = [words, &WIDE].concat();
    let spell = |chunk: &[u8]| {
        let mut text = String::new();
        for &byte in chunk {
            match byte.checked_sub(0x80) {
                Some(word) => text.push_str(words[usize::from(word) % words.len()]),
                None => text.push(byte.into()),
            }
        }
        text
    };
    data.split(|byte| *byte == CUT).map(spell).collect()
}

/// The start of `text`, as long as the last two bytes of `data` say.
pub fn cut_off<'a>(text: &'a str, data: &[u8]) -> &'a str {
    let length = data.last_chunk().map_or(0, |bytes| u16::from_le_bytes(*bytes));
    &text[..text.floor_char_boundary(usize::from(length) % (text.len() + 1))]
}

pub fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}
