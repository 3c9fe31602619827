//! Finds the ID of a request that cannot be parsed, so that its caller gets the error.

use serde_json::Value;

/// A member longer than this is not an ID worth echoing.
const LONGEST_MEMBER: usize = 1024;

/// Follows strings and brackets just well enough to tell the outermost object's members apart.
/// The ID may come last, after megabytes of arguments that have an `id` of their own.
#[derive(Default)]
pub struct IdFinder {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the current member, less the white space between its tokens.
    member: Vec<u8>,
    id: Value,
}

impl IdFinder {
    pub fn find(line: &[u8]) -> Value {
        let mut finder = Self::default();
        finder.feed(line);
        finder.finish()
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b' ' | b'\t' | b'\r') => continue,
                (false, b'{' | b'[') if self.depth == 0 => {
                    self.depth = 1;
                    self.member.clear();
                    continue;
                }
                (false, b',' | b'}') if self.depth == 1 => {
                    self.end_member();
                    continue;
                }
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.member.len() < LONGEST_MEMBER {
                self.member.push(byte);
            }
        }
    }

    /// The ID, or null if there was none.
    pub fn finish(mut self) -> Value {
        self.end_member();
        self.id
    }

    fn end_member(&mut self) {
        if let Some(value) = self.member.strip_prefix(br#""id":"#)
            && let Ok(id @ (Value::Number(_) | Value::String(_))) = serde_json::from_slice(value)
        {
            self.id = id;
        }
        self.member.clear();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_outermost_id_counts() {
        for (line, id) in [
            (r#"{ "id" : 7, "params": {"id": 1"#, json!(7)),
            (r#"{"params": {"id": 1, "a": [{"id": 2}]}, "id": "a, \"b\"}"}"#, json!("a, \"b\"}")),
            (r#"{"text": "\",\"id\":3,\\", "id": 4"#, json!(4)),
            (r#"{"params": {"a": 1, "id": 1}}"#, Value::Null),
            (r#"{"id": {"id": 1}}"#, Value::Null),
            ("]]} not json", Value::Null),
        ] {
            assert_eq!(IdFinder::find(line.as_bytes()), id, "{line}");
        }
    }
}
