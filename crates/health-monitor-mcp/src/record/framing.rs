//! Finds the JSON objects in a stream: one to a line, or spread over lines, among other output.

use std::io::{BufRead, Read};

use serde_json::Deserializer;
use serde_json::value::RawValue;

/// A hook's payload holds the tool's whole output.
const MOST_BYTES: usize = 64 << 20;

/// Hands `found` each object as soon as its last line has come, until `input` ends.
pub fn each_object(mut input: impl BufRead, mut found: impl FnMut(&str)) {
    let (mut bytes, mut pending) = (Vec::new(), String::new());
    let mut read =
        |bytes: &mut Vec<u8>| (&mut input).take(MOST_BYTES as u64).read_until(b'\n', bytes);
    while read(&mut bytes).is_ok_and(|length| length > 0) {
        let line = String::from_utf8_lossy(&bytes);
        let line = line.trim_start_matches('\u{feff}');
        // The inner lines of an object are indented, so this starts afresh after a broken one.
        if line.starts_with('{') || pending.len() > MOST_BYTES {
            pending.clear();
        }
        let is_first = pending.is_empty();
        if !is_first || line.trim_start().starts_with('{') {
            pending += line;
            if is_first || line.starts_with('}') {
                take_objects(&mut pending, &mut found);
            }
        }
        bytes.clear();
    }
    take_objects(&mut pending, &mut found);
}

/// Leaves in `text` only an object that is still open.
fn take_objects(text: &mut String, found: &mut impl FnMut(&str)) {
    let mut values = Deserializer::from_str(text).into_iter::<&RawValue>();
    let used = loop {
        match values.next() {
            Some(Ok(value)) => found(value.get()),
            Some(Err(error)) if error.is_eof() => break values.byte_offset(),
            Some(Err(_)) | None => break text.len(),
        }
    };
    text.drain(..used);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_found_however_they_are_laid_out() {
        let input = b"\xef\xbb\xbf{\"a\":1}\r\nlog \xff line\n{\"cut\":\n{\"b\":2}{\"c\":3}\n\
            {\n  \"d\": {\n  }\n}\n  {\n  \"e\": \"\\ud800\"}";
        let mut found = Vec::new();
        each_object(&input[..], |json| found.push(json.replace([' ', '\n'], "")));
        assert_eq!(found.join(" "), r#"{"a":1} {"b":2} {"c":3} {"d":{}} {"e":"\ud800"}"#);
    }
}
