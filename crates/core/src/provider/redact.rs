//! Takes out of a provider's words what their reader must not see.

use std::collections::HashSet;

/// Fewer bytes in common than these are taken for chance.
const SECRET_RUN: usize = 8;
/// The same for prompts: to hide what may be theirs, and to tell what surely is.
pub const TRACE: usize = 10;
pub const ECHO: usize = 24;
/// Providers show a key as its first and last few characters, around a mask.
const SHOWN_OF_A_KEY: usize = 3;

/// `text` less every word that shows all or part of `secret`.
pub fn secret(text: &str, secret: &str) -> String {
    let secret = secret.as_bytes();
    if secret.len() <= SHOWN_OF_A_KEY {
        return text.into();
    }
    let ends = [&secret[..SHOWN_OF_A_KEY], &secret[secret.len() - SHOWN_OF_A_KEY..]];
    let shows_it = |word: &str| {
        let holds = |part: &[u8]| memchr::memmem::find(word.as_bytes(), part).is_some();
        let is_masked = ["**", "..", "…"].iter().any(|mask| word.contains(mask));
        secret.windows(SECRET_RUN.min(secret.len())).any(holds)
            || is_masked && ends.into_iter().any(holds)
    };
    let text = text.replace(&*String::from_utf8_lossy(secret), "[key]");
    let is_gap = |c: char| c.is_whitespace() || "\"'`,;".contains(c);
    let redact = |piece: &str| match piece.trim_end_matches(is_gap) {
        word if !word.contains("[key]") && shows_it(word) => {
            format!("[key]{}", &piece[word.len()..])
        }
        _ => piece.into(),
    };
    text.split_inclusive(is_gap).map(redact).collect()
}

/// `text` less every passage of `least` bytes that is also in one of `prompts`. It takes one pass
/// over those.
pub fn prompts<'a>(text: &str, prompts: impl Iterator<Item = &'a str>, least: usize) -> String {
    let text = &unescape(text);
    let runs: HashSet<&[u8]> = text.as_bytes().windows(least).collect();
    let (mut quoted, mut hidden) = (HashSet::new(), vec![false; text.len()]);
    for prompt in prompts.map(str::trim).filter(|prompt| !prompt.is_empty() && !text.is_empty()) {
        quoted.extend(prompt.as_bytes().windows(least).filter_map(|run| runs.get(run).copied()));
        // A shorter prompt counts only whole, and as a word of its own.
        for (at, _) in text.match_indices(prompt).filter(|_| prompt.len() < least) {
            let around = [text[..at].chars().next_back(), text[at + prompt.len()..].chars().next()];
            if !around.into_iter().flatten().any(char::is_alphanumeric) {
                hidden[at..at + prompt.len()].fill(true);
            }
        }
    }
    for (at, run) in text.as_bytes().windows(least).enumerate() {
        if quoted.contains(run) {
            hidden[at..at + least].fill(true);
        }
    }
    let mut kept = String::new();
    for (at, c) in text.char_indices() {
        match hidden[at] {
            false => kept.push(c),
            true if kept.ends_with("[…]") => {}
            true => kept.push_str("[…]"),
        }
    }
    kept
}

/// A prompt is often quoted as JSON, with `\uXXXX` for all that is not ASCII.
fn unescape(text: &str) -> String {
    let mut parts = text.split("\\u");
    let mut units: Vec<u16> = parts.next().unwrap_or_default().encode_utf16().collect();
    for part in parts {
        match part.get(..4).and_then(|digits| u16::from_str_radix(digits, 16).ok()) {
            Some(unit) => units.extend([unit].into_iter().chain(part[4..].encode_utf16())),
            None => units.extend("\\u".encode_utf16().chain(part.encode_utf16())),
        }
    }
    String::from_utf16_lossy(&units)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_key_goes_whether_it_is_whole_cut_short_or_masked() {
        for shown in ["sk-proj-0123456789wxyz", "sk-proj-0123", "sk-pr*******wxyz.", "...wxyz"] {
            let said = format!("Incorrect API key provided: {shown} You can find yours...");
            let expected = "Incorrect API key provided: [key] You can find yours...";
            assert_eq!(secret(&said, "sk-proj-0123456789wxyz"), expected);
        }
    }

    #[test]
    fn quoted_prompts_go_and_the_providers_own_words_stay() {
        let said = "Flagged: \"…is card 4111 1111\", and `Ada`, in a batch";
        let asked = ["Whose is card 4111 1111 1111?", "Ada", "bat"];
        assert_eq!(
            prompts(said, asked.into_iter(), TRACE),
            "Flagged: \"…[…]\", and `[…]`, in a batch"
        );
    }

    proptest! {
        #[test]
        fn no_quoted_prompt_is_left(before in ".{0,9}", prompt in "[a-zé日]{10,30}", after in ".{0,9}") {
            let said = format!("{before}{prompt}{after}");
            prop_assert!(!prompts(&said, [prompt.as_str()].into_iter(), TRACE).contains(&prompt));
            prop_assert!(!secret(&said, &prompt).contains(&prompt));
        }
    }
}
