//! JSON as other languages write it, where ours would refuse it or round it.

use std::borrow::Cow;

use serde_json::Value;

/// A float keeps no more.
const MOST_DIGITS: usize = 17;

/// The value of `text`, in which a number too long to keep is a string of its digits.
pub fn parse_json(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(&mend(text))
}

/// Makes Python's `NaN` and `Infinity` null, half of a surrogate pair the replacement character, and
/// a long number a string. Lines keep their numbers.
pub(super) fn mend(text: &str) -> Cow<'_, str> {
    let (mut mended, mut copied, mut at, mut is_in_string) = (String::new(), 0, 0, false);
    while let Some(next) = text[at..].chars().next() {
        let rest = &text[at..];
        let (length, replacement) = match next {
            '\\' if is_in_string => escape(rest),
            '0'..='9' | '-' | 'N' | 'I' if !is_in_string => word(rest),
            _ => (next.len_utf8(), None),
        };
        // A line that was cut short must not turn the others inside out.
        is_in_string = next != '\n' && is_in_string != (next == '"');
        if let Some(replacement) = replacement {
            mended.extend([&text[copied..at], &replacement]);
            copied = at + length;
        }
        at += length;
    }
    if copied == 0 { text.into() } else { (mended + &text[copied..]).into() }
}

/// The length of the escape that starts `text`, and what is to stand in its place.
fn escape(text: &str) -> (usize, Option<String>) {
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    match (unit(0), unit(6)) {
        (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, None),
        (Some(0xd800..=0xdfff), _) => (6, Some(char::REPLACEMENT_CHARACTER.into())),
        _ => (1 + usize::from(text[1..].starts_with(['\\', '"'])), None),
    }
}

/// The same for a number or a bare word.
fn word(text: &str) -> (usize, Option<String>) {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c));
    let word = &text[..end.unwrap_or(text.len())];
    let mantissa = word.split(['e', 'E']).next().unwrap_or(word);
    let mantissa = if mantissa.contains('.') { mantissa.trim_end_matches('0') } else { mantissa };
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).skip_while(|it| *it == b'0').count();
    let is_whole = || word.parse::<i64>().is_ok() || word.parse::<u64>().is_ok();
    let replacement = match word {
        "NaN" | "Infinity" | "-Infinity" => Some("null".into()),
        _ => (digits > MOST_DIGITS && !is_whole()).then(|| format!("\"{word}\"")),
    };
    (word.len(), replacement)
}
