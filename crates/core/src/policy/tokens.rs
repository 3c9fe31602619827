//! A cheap estimate of token counts.
//!
//! A real tokenizer is exact for one vendor only, and costs more memory than the rest of the
//! program. This one counts the pieces that byte-pair encodings tend to make. Reported usage
//! corrects it wherever the figure matters.

use derive_more::{Add, Mul, Sum};
use serde::{Deserialize, Serialize};

/// Tokens in two parts, because tokenizers agree on ASCII far better than on the rest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Add, Mul, Sum)]
pub struct Count {
    pub ascii: f64,
    pub other: f64,
}

impl Count {
    pub fn total(self) -> f64 {
        self.ascii + self.other
    }
}

/// Two ways to count a text, between which providers lie.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Add, Mul, Sum)]
pub struct Estimate {
    /// By words, digits and signs, as a tokenizer with a large vocabulary does.
    pub pieces: Count,
    /// Four characters to a token, as rate limiters and some gateways do.
    pub length: Count,
}

impl Estimate {
    pub fn of(text: &str) -> Self {
        // In sixteenths of a token, to keep the loop in integers.
        let (mut ascii, mut other) = (0u64, 0u64);
        let (mut previous, mut run) = (b' ', 0u32);
        for &byte in text.as_bytes() {
            let same_word = byte.is_ascii_alphabetic()
                && previous.is_ascii_alphabetic()
                && !(byte.is_ascii_uppercase() && previous.is_ascii_lowercase());
            run = if same_word || byte == previous { run.saturating_add(1) } else { 0 };
            match byte {
                b'a'..=b'z' | b'A'..=b'Z' if run == 0 => ascii += 16,
                b'a'..=b'z' | b'A'..=b'Z' if run >= 7 => ascii += 4,
                b'a'..=b'z' | b'A'..=b'Z' => {}
                b'0'..=b'9' => ascii += if previous.is_ascii_digit() { 10 } else { 20 },
                b' ' => ascii += u64::from(run > 0),
                0..=0x7f if run > 0 => ascii += 2,
                b'\n' => ascii += 12,
                0..=0x7f => ascii += if previous.is_ascii_punctuation() { 4 } else { 16 },
                0xc0..=0xdf => other += 8,
                0xe0..=0xef => other += 16,
                0xf0.. => other += 32,
                _ => {}
            }
            previous = byte;
        }
        let plain = text.bytes().filter(u8::is_ascii).count();
        Self {
            pieces: Count { ascii: ascii as f64 / 16.0, other: other as f64 / 16.0 },
            length: Count {
                ascii: plain as f64 / 4.0,
                other: (text.chars().count() - plain) as f64 / 4.0,
            },
        }
    }

    /// The fewest tokens that `text` can be. A run of spaces, dashes or any other character may be a single one.
    pub fn fewest(text: &str) -> f64 {
        let mut previous = None;
        let without_runs: String =
            text.chars().filter(|c| previous.replace(*c) != Some(*c)).collect();
        Self::of(&without_runs).at_least()
    }

    /// Special tokens, which have no text. A count by length only rounds up there.
    pub const fn special(tokens: f64) -> Self {
        Self {
            pieces: Count { ascii: tokens, other: 0.0 },
            length: Count { ascii: 0.375, other: 0.0 },
        }
    }

    /// Of a text of which only its count is known.
    pub const fn exactly(tokens: f64) -> Self {
        let count = Count { ascii: tokens, other: 0.0 };
        Self { pieces: count, length: count }
    }

    /// The count by pieces at 0, by length at 1.
    pub fn blend(self, lean: f64) -> Count {
        self.pieces * (1.0 - lean) + self.length * lean
    }

    /// The best guess where no usage has been reported.
    pub fn total(self) -> f64 {
        self.blend(0.25).total()
    }

    /// A count to plan with.
    pub fn at_most(self) -> u32 {
        self.pieces.total().max(self.length.total()).ceil() as u32
    }

    pub fn at_least(self) -> f64 {
        self.pieces.total().min(self.length.total())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_words_count_one_each() {
        assert_eq!(Estimate::of("The cat sat on the mat.").pieces.total(), 7.0);
    }

    #[test]
    fn bounds_bracket_scripts_that_tokenizers_disagree_on() {
        let estimate = Estimate::of("東京は日本の首都です");
        assert_eq!((estimate.at_least(), estimate.at_most()), (2.5, 10));
    }
}
