//! Bounds the values in JSON from outside. Parsed, the smallest value takes a hundred times its bytes.

/// In one message or body.
pub const MOST_VALUES: usize = 1_000_000;

#[derive(Debug, thiserror::Error)]
#[error(
    "the request holds more than {MOST_VALUES} JSON values; send less at a time, or give rows as an `items_file`"
)]
pub struct TooManyValues;

/// What is left of [`MOST_VALUES`] for the texts of one message.
#[derive(Debug)]
pub struct ValueAllowance(usize);

impl Default for ValueAllowance {
    fn default() -> Self {
        Self(MOST_VALUES)
    }
}

impl ValueAllowance {
    /// Takes the values of `json`, which need not be valid, without parsing it.
    pub fn take(&mut self, json: &[u8]) -> Result<(), TooManyValues> {
        let (mut in_string, mut is_escaped, mut expects_value) = (false, false, true);
        for &byte in json {
            if in_string {
                in_string = is_escaped || byte != b'"';
                is_escaped = !is_escaped && byte == b'\\';
            } else if !byte.is_ascii_whitespace() {
                if expects_value && !matches!(byte, b']' | b'}') {
                    self.0 = self.0.checked_sub(1).ok_or(TooManyValues)?;
                }
                expects_value = matches!(byte, b',' | b'[' | b'{');
                in_string = byte == b'"';
            }
        }
        Ok(())
    }
}

/// For a text that is all there is to parse.
pub fn check_values(json: &[u8]) -> Result<(), TooManyValues> {
    if json.len() <= MOST_VALUES { Ok(()) } else { ValueAllowance::default().take(json) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_counts_once_and_text_in_strings_never() {
        for (json, values) in [
            ("0", 1),
            ("[ ]", 1),
            (r#"[1, {}, [[]]]"#, 5),
            (r#"{"a,": "[\",{", "b\\": [null]}"#, 4),
        ] {
            let mut allowance = ValueAllowance::default();
            allowance.take(json.as_bytes()).unwrap();
            assert_eq!(MOST_VALUES - allowance.0, values, "{json}");
        }
    }
}
