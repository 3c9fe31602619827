//! Text as people save and mistype it.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

#[derive(Debug, thiserror::Error)]
#[error("line {line} {cause}; save the file as UTF-8 text")]
pub struct NotText {
    line: usize,
    cause: &'static str,
}

/// Decodes UTF-8, UTF-16 or Windows-1252, with or without a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (guess_encoding(bytes), 0));
    let (text, damaged) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let fault = match text.find('\0') {
        Some(at) => Some((at, "holds binary data")),
        None if damaged => text.find('\u{fffd}').map(|at| (at, "mixes encodings or is damaged")),
        None => None,
    };
    match fault {
        Some((at, cause)) => Err(NotText { line: text[..at].matches('\n').count() + 1, cause }),
        None => Ok(text),
    }
}

fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    let head = &bytes[..bytes.len().min(4096)];
    let zeros = |start: usize| head.iter().skip(start).step_by(2).filter(|b| **b == 0).count();
    let (even, odd) = (zeros(0), zeros(1));
    if odd > head.len() / 16 && odd > 8 * even {
        return UTF_16LE;
    }
    if even > head.len() / 16 && even > 8 * odd {
        return UTF_16BE;
    }
    // Windows-1252 seldom forms UTF-8 sequences by chance, so a file with many is damaged UTF-8.
    let (mut sound, mut broken) = (0, 0);
    for chunk in bytes.utf8_chunks() {
        sound += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        broken += usize::from(!chunk.invalid().is_empty());
    }
    if sound >= broken { UTF_8 } else { WINDOWS_1252 }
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
            little,
            big,
            b"caf\xe9, 5 \x80\n".to_vec(),
        ] {
            assert_eq!(decode(&bytes).unwrap(), text);
        }
    }

    #[test]
    fn mixed_encodings_and_binary_data_are_refused_with_their_line() {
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
