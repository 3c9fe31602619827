//! A cheap estimate of token counts.
//!
//! A real tokenizer is exact for one vendor only, and costs more memory than the rest of the
//! program. This one counts the pieces that byte-pair encodings tend to make. Reported usage
//! corrects it wherever the figure matters.

use std::iter::Sum;
use std::ops::Add;

/// Estimated tokens, in two parts because tokenizers agree on ASCII far better than on the rest.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Estimate {
    pub ascii: f64,
    pub other: f64,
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
        Self { ascii: ascii as f64 / 16.0, other: other as f64 / 16.0 }
    }

    pub const fn ascii(tokens: f64) -> Self {
        Self { ascii: tokens, other: 0.0 }
    }

    pub fn total(self) -> f64 {
        self.ascii + self.other
    }
}

impl Add for Estimate {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self { ascii: self.ascii + more.ascii, other: self.other + more.other }
    }
}

impl Sum for Estimate {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// A count to plan with: the higher of the estimate and the four characters to a token that rate
/// limiters assume.
pub fn at_most(text: &str) -> u32 {
    Estimate::of(text).total().max(by_characters(text)).ceil() as u32
}

/// The lower of the same two counts.
pub fn at_least(text: &str) -> u32 {
    Estimate::of(text).total().min(by_characters(text)) as u32
}

fn by_characters(text: &str) -> f64 {
    text.chars().count() as f64 / 4.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_words_count_one_each() {
        assert_eq!(Estimate::of("The cat sat on the mat.").total(), 7.0);
    }

    #[test]
    fn bounds_bracket_scripts_that_tokenizers_disagree_on() {
        let text = "東京は日本の首都です";
        assert_eq!((at_least(text), at_most(text)), (2, 10));
    }
}
