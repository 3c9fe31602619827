//! Text as people save and mistype it.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
pub use encoding_rs::Encoding;
use encoding_rs::UTF_8;

/// An encoding is guessed from this many bytes, from the first that is not ASCII.
const SAMPLE_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("line {line} {cause}; save the file as UTF-8 text")]
pub struct NotText {
    line: usize,
    cause: String,
}

/// The text of a file, in the encoding that it has marked or seems to have.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    decode_as(bytes, None).map(|(text, _)| text)
}

/// The same, with the encoding that was used. Only a byte order mark overrules one that is `stated`.
pub fn decode_as<'a>(
    bytes: &'a [u8],
    stated: Option<&'static Encoding>,
) -> Result<(Cow<'a, str>, &'static Encoding), NotText> {
    let (text, encoding, damage) = decode_lossily(bytes, stated);
    damage.map_or(Ok((text, encoding)), Err)
}

/// The same, with U+FFFD for what is no text, and the first place of that.
pub fn decode_lossily<'a>(
    bytes: &'a [u8],
    stated: Option<&'static Encoding>,
) -> (Cow<'a, str>, &'static Encoding, Option<NotText>) {
    let (text, encoding, is_damaged) = stated.unwrap_or_else(|| guess(bytes)).decode(bytes);
    // Any bytes are valid in such an encoding, so lines of UTF-8 would be garbled without an error.
    let is_mostly_utf8 = || {
        let lines = bytes.split(|it| *it == b'\n').filter(|line| !line.is_ascii());
        lines.map(|line| if str::from_utf8(line).is_ok() { 1 } else { -1 }).sum::<i64>() >= 0
    };
    if stated.is_none() && encoding.is_single_byte() && is_mostly_utf8() {
        return decode_lossily(bytes, Some(UTF_8));
    }
    let damage = |at: usize, cause| NotText { line: text[..at].matches('\n').count() + 1, cause };
    if let Some(at) = text.find('\0') {
        let damage = damage(at, "holds binary data, or UTF-16 without its mark".into());
        return (text.replace('\0', "\u{fffd}").into(), encoding, Some(damage));
    }
    let damage = text
        .find('\u{fffd}')
        .filter(|_| is_damaged)
        .map(|at| damage(at, format!("mixes encodings, or is damaged {}", encoding.name())));
    (text, encoding, damage)
}

fn guess(bytes: &[u8]) -> &'static Encoding {
    let sample = &bytes[..bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE_BYTES)];
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, sample.len() == bytes.len());
    detector.guess(None, Utf8Detection::Allow)
}

/// The known name that `typed` was most likely meant to be.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let typed = plain(typed);
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typed, &plain(name)), name))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// At most `limit` characters of `text`, with an ellipsis where it was cut.
pub fn excerpt(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_gives_the_same_text() {
        let text = "café, 5 €\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [
            text.as_bytes().to_vec(),
            [b"\xef\xbb\xbf", text.as_bytes()].concat(),
            [b"\xff\xfe", &little[..]].concat(),
            [b"\xfe\xff", &big[..]].concat(),
            b"caf\xe9, 5 \x80\n".to_vec(),
        ] {
            assert_eq!(decode(&bytes).unwrap(), text);
        }
    }

    #[test]
    fn mixed_encodings_and_binary_data_are_refused_with_their_line() {
        let by_chance = b"NESTL\xc9\xae\ncaf\xe9 cr\xe8me\nd\xe9j\xe0 vu\n";
        assert_eq!(decode(by_chance).unwrap(), "NESTLÉ®\ncafé crème\ndéjà vu\n");
        let mixed = ["café\n".as_bytes(), b"caf\xe9\n"].concat();
        assert!(decode(&mixed).unwrap_err().to_string().starts_with("line 2 mixes"));
        assert!(decode(b"PK\x03\x04\0\0\0\0").unwrap_err().to_string().contains("binary"));
    }

    #[test]
    fn suggestions_forgive_case_and_separators() {
        assert_eq!(closest("window_ms", ["maxTasks", "windowMs"]), Some("windowMs"));
        assert_eq!(closest("colour", ["maxTasks", "windowMs"]), None);
    }
}
