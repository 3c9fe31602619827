//! Finds the top-level JSON objects in an answer as it streams.

use serde_json::Value;

/// JSON's grammar is followed just far enough to tell an object from a brace in prose. An object
/// that turns out malformed is skipped whole, since its parts were not meant as commands.
#[derive(Debug, Default)]
pub struct CommandScanner {
    object: String,
    depth: usize,
    /// A brace has opened, and nothing but white space has followed.
    undecided: bool,
    in_string: bool,
    escaped: bool,
}

impl CommandScanner {
    /// The objects that `text` completes.
    pub fn push(&mut self, text: &str) -> Vec<Value> {
        text.chars().filter_map(|c| self.step(c)).collect()
    }

    pub fn is_inside_object(&self) -> bool {
        self.depth > 0
    }

    fn step(&mut self, c: char) -> Option<Value> {
        if self.undecided && !c.is_whitespace() {
            self.undecided = false;
            if !matches!(c, '"' | '}') {
                *self = Self::default();
            }
        }
        if self.depth == 0 && c != '{' {
            return None;
        }
        self.object.push(c);
        match c {
            _ if self.escaped => self.escaped = false,
            '\\' => self.escaped = self.in_string,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' => (self.undecided, self.depth) = (self.depth == 0, self.depth + 1),
            '}' => self.depth -= 1,
            _ => {}
        }
        (self.depth == 0).then(|| serde_json::from_str(&std::mem::take(&mut self.object)).ok())?
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn objects_are_found_among_prose_and_broken_ones_skipped() {
        let text = r#"A "quote, { a brace. {"say": "}\"{"} {"a": {"b": 1},} [{"to": {"x": 1}}] {"cut": {"y": 2}"#;
        assert_eq!(
            CommandScanner::default().push(text),
            [json!({"say": "}\"{"}), json!({"to": {"x": 1}})]
        );
    }

    proptest! {
        #[test]
        fn any_object_is_found_as_soon_as_it_closes(key: String, text: String) {
            let object = json!({ key: [text, {}] });
            let (source, mut scanner) = (object.to_string(), CommandScanner::default());
            prop_assert!(scanner.push(&source[..source.len() - 1]).is_empty());
            prop_assert_eq!(scanner.push("}"), [object]);
        }
    }
}
