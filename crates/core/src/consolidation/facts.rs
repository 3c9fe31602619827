//! The parts of a JSON answer that can be compared exactly: booleans, numbers, dates, enum words, and strings that are copied
//! out of the task's text. Any other string is free text, of which two good versions may differ.

use std::collections::HashSet;

use serde_json::{Map, Value};
use unicode_normalization::UnicodeNormalization;

use super::form::is_date;

/// What a schema tells of its answers.
#[derive(Debug, Default)]
pub struct Shape {
    /// Its enum words.
    words: HashSet<String>,
    /// Its fields' names, at any depth. Other keys are a map's, and may hold a user's text.
    names: HashSet<String>,
    /// It has enums, booleans, numbers or dates.
    pub has_facts: bool,
}

impl Shape {
    pub fn of(schema: &Value) -> Self {
        let mut shape = Self::default();
        shape.gather(schema);
        shape
    }

    fn gather(&mut self, schema: &Value) {
        let types = schema["type"].as_array().into_iter().flatten().chain([&schema["type"]]);
        self.has_facts |= schema["enum"].is_array()
            || schema["format"] == "date"
            || types
                .filter_map(Value::as_str)
                .any(|it| matches!(it, "boolean" | "number" | "integer"));
        let words = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        self.words.extend(words.filter_map(Value::as_str).map(String::from));
        self.names
            .extend(schema["properties"].as_object().into_iter().flat_map(Map::keys).cloned());
        match schema {
            Value::Object(parts) => parts.values().for_each(|part| self.gather(part)),
            Value::Array(parts) => parts.iter().for_each(|part| self.gather(part)),
            _ => {}
        }
    }

    /// The strings of `answer` that the model has worded or copied.
    pub fn strings(&self, answer: &str) -> Vec<String> {
        let mut strings = Vec::new();
        self.facts(&parse(answer), "", &mut |_, value| {
            strings.extend(self.text_of(value).map(String::from));
            None
        });
        strings
    }

    /// For each value of an `answer` to `prompt`, its field, such as `items.label`; and unless it is empty, whether it is
    /// exact.
    pub fn exactness(&self, answer: &str, prompt: &str) -> Vec<(String, Option<bool>)> {
        let (source, mut values) = (squeezed(prompt), Vec::new());
        self.facts(&parse(answer), "", &mut |field, value| {
            let is_exact = self
                .text_of(value)
                .is_none_or(|text| is_date(text) || source.contains(&squeezed(text)));
            values.push((field.into(), (!value.is_null()).then_some(is_exact)));
            None
        });
        values
    }

    /// Whether two valid answers say the same, but for the strings of fields that are free text.
    pub fn agree(&self, answers: [&str; 2], is_free: impl Fn(&str) -> bool) -> bool {
        let mut fact = |field: &str, value: &Value| match (value, self.text_of(value)) {
            (_, Some(text)) => (!is_free(field)).then(|| squeezed(text).into()),
            (Value::Null, _) => None,
            (Value::Number(number), _) => number.as_f64().map(Value::from),
            _ => Some(value.clone()),
        };
        let [first, second] = answers.map(|answer| self.facts(&parse(answer), "", &mut fact));
        first == second
    }

    fn text_of<'a>(&self, value: &'a Value) -> Option<&'a str> {
        value.as_str().filter(|text| !self.words.contains(*text))
    }

    /// What `fact` makes of the leaves of `value`, in their places. An empty one is null, and a list of strings has no
    /// order.
    fn facts(
        &self,
        value: &Value,
        field: &str,
        fact: &mut impl FnMut(&str, &Value) -> Option<Value>,
    ) -> Option<Value> {
        match value {
            Value::String(text) if text.trim().is_empty() => fact(field, &Value::Null),
            Value::Array(items) if items.is_empty() => fact(field, &Value::Null),
            Value::Array(items) => {
                let mut facts: Vec<Value> =
                    items.iter().filter_map(|item| self.facts(item, field, fact)).collect();
                if facts.iter().all(has_string) {
                    facts.iter_mut().for_each(Value::sort_all_objects);
                    facts.sort_by_cached_key(Value::to_string);
                }
                (!facts.is_empty()).then(|| facts.into())
            }
            Value::Object(parts) => {
                let mut of_part = |(key, part): (&String, &Value)| {
                    let inner = match field {
                        _ if !self.names.contains(key) => field.into(),
                        "" => key.clone(),
                        _ => format!("{field}.{key}"),
                    };
                    Some((key.clone(), self.facts(part, &inner, fact)?))
                };
                let facts: Map<_, _> = parts.iter().filter_map(&mut of_part).collect();
                (!facts.is_empty()).then(|| facts.into())
            }
            _ => fact(field, value),
        }
    }
}

/// Case, spacing and Unicode's forms make no difference, nor do the signs by which Markdown stresses, escapes and breaks a
/// document's text.
pub(super) fn squeezed(text: &str) -> String {
    let is_kept = |c: &char| !c.is_whitespace() && !matches!(c, '*' | '\\');
    // By way of capitals, `ß` equals `ss`.
    text.replace("<br>", "")
        .nfkc()
        .filter(is_kept)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect()
}

/// A streamed answer may be several values in a row.
fn parse(answer: &str) -> Value {
    serde_json::Deserializer::from_str(answer).into_iter::<Value>().map_while(Result::ok).collect()
}

fn has_string(facts: &Value) -> bool {
    facts.is_string() || facts.as_object().is_some_and(|fields| fields.values().any(has_string))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn agree(first: &str, second: &str) -> bool {
        let schema = json!({"properties": {"kind": {"enum": ["bug", "idea"]}, "why": {}}});
        Shape::of(&schema).agree([first, second], |field| field == "why")
    }

    #[test]
    fn answers_agree_on_enums_booleans_and_numbers_however_they_are_worded() {
        let first = r#"{"kind": "bug", "size": 2, "why": ["it fails"]}"#;
        assert!(agree(first, r#"{"size": 2.0, "why": ["one", "fault"], "kind": "bug"}"#));
        assert!(!agree(first, r#"{"kind": "idea", "size": 2}"#));
        assert!(!agree(first, r#"{"kind": "bug", "size": 3}"#));
    }

    #[test]
    fn a_copied_string_is_forgiven_only_its_case_and_spacing() {
        let first = r#"{"name": "Anna Meier", "code": "AB 123"}"#;
        assert!(agree(first, r#"{"name": " anna  meier", "code": "ab123"}"#));
        for name in ["\"Anna\"", "\"Lyon\"", "\"Ben Roth\"", "\"\"", "null"] {
            assert!(!agree(first, &format!(r#"{{"name": {name}, "code": "AB 123"}}"#)), "{name}");
        }
    }

    #[test]
    fn the_order_of_strings_is_no_disagreement_but_that_of_numbers_is() {
        assert!(agree(r#"{"tags": ["bug", "Lyon"]}"#, r#"{"tags": ["Lyon", "bug"]}"#));
        assert!(agree(
            r#"[{"t": "bug", "n": 1}, {"t": "idea"}]"#,
            r#"[{"t": "idea"}, {"n": 1, "t": "bug"}]"#
        ));
        assert!(!agree(r#"["bug", "idea"]"#, r#"["bug"]"#) && !agree("[1, 2]", "[2, 1]"));
    }

    #[test]
    fn a_field_is_named_by_the_schemas_words_only() {
        let shape = Shape::of(
            &json!({"properties": {"people": {"additionalProperties": {"properties": {"age": {}}}}}}),
        );
        let answer =
            r#"{"people": {"Anna": {"age": "Three"}, "Ben": {"age": "4"}, "Eva": {"age": ""}}}"#;
        let found = shape.exactness(answer, "Anna is three, and Ben four.");
        assert_eq!(found, [Some(true), Some(false), None].map(|it| ("people.age".into(), it)));
    }
}
