//! Many tasks into one prompt, and one reply back into answers. Pure, like `policy`.
//!
//! [`envelope`] writes the prompt. [`scanner`] reads the reply as it streams, and [`judge`] decides
//! at its end which answers can be trusted. A task with a prompt of its own has its reply read by
//! [`lone`], and a reply in JSON that the provider has held to a [`schema`] is read by [`keyed`].
//! [`neighbours`] finds answers under another task's ID, and [`facts`] compares a batched answer with a lone one.

pub mod commands;
pub mod constraint;
pub mod envelope;
pub mod facts;
pub mod form;
pub mod judge;
pub mod keyed;
pub mod labels;
pub mod length;
pub mod lone;
pub mod neighbours;
pub mod quotes;
pub mod scanner;
pub mod schema;
mod tag;

/// Passes on streamed text without its outer white space, which is known only at the end.
#[derive(Debug, Default)]
struct Trimmer {
    text: String,
    passed: usize,
}

impl Trimmer {
    /// Appends `more`, and returns what is now sure to be inside the trimmed text.
    fn push(&mut self, more: &str) -> &str {
        let more = if self.text.is_empty() { more.trim_start() } else { more };
        let (start, solid) = (self.passed, more.trim_end().len());
        if solid > 0 {
            self.passed = self.text.len() + solid;
        }
        self.text.push_str(more);
        &self.text[start..self.passed]
    }

    fn trimmed(&self) -> &str {
        &self.text[..self.passed]
    }
}
