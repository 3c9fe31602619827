//! The parts of a JSON answer that can be compared exactly: booleans, numbers, enum words, and strings that are copied
//! out of the task's text. Any other string is free text, of which two good versions may differ.

use std::collections::HashSet;

use serde_json::{Map, Value};

/// What a schema tells of its answers.
#[derive(Debug, Default)]
pub struct Shape {
    /// Its enum words.
    words: HashSet<String>,
    /// Its fields' names, at any depth. Other keys are a map's, and may hold a user's text.
    names: HashSet<String>,
}

/// A value that holds no others.
#[derive(Debug)]
pub struct Leaf {
    /// Such as `items.label`. Empty for an answer that is no object.
    pub field: String,
    /// Its text, if it is a string that the model has worded or copied.
    pub text: Option<String>,
}

impl Shape {
    pub fn of(schema: &Value) -> Self {
        let mut shape = Self::default();
        shape.gather(schema);
        shape
    }

    fn gather(&mut self, schema: &Value) {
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

    /// The values of `answer`, less those that are null or blank.
    pub fn leaves(&self, answer: &str) -> Vec<Leaf> {
        let mut leaves = Vec::new();
        self.facts(&parse(answer), "", &mut |field, value| {
            let text = value.as_str().filter(|text| !self.words.contains(*text));
            leaves.push(Leaf { field: field.into(), text: text.map(String::from) });
            None
        });
        leaves
    }

    /// Whether two valid answers to `prompt` say the same, in all but the fields that are `free` text.
    pub fn agree(&self, answers: [&str; 2], prompt: &str, is_free: impl Fn(&str) -> bool) -> bool {
        let source = Source::of(prompt);
        let mut fact = |field: &str, value: &Value| match value {
            Value::Number(number) => number.as_f64().map(Value::from),
            Value::String(text) if !self.words.contains(text) => {
                (!is_free(field) && source.holds(text)).then(|| squeezed(text).into())
            }
            _ => Some(value.clone()),
        };
        let [first, second] = answers.map(|answer| self.facts(&parse(answer), "", &mut fact));
        first == second
    }

    /// What `fact` makes of the leaves of `value`, in their places. A list of strings has no order.
    fn facts(
        &self,
        value: &Value,
        field: &str,
        fact: &mut impl FnMut(&str, &Value) -> Option<Value>,
    ) -> Option<Value> {
        match value {
            Value::Null => None,
            Value::String(text) if text.trim().is_empty() && !self.words.contains(text) => None,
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

/// A task's text, in which strings are looked for whatever their case and spacing.
pub struct Source(String);

impl Source {
    pub fn of(prompt: &str) -> Self {
        Self(squeezed(prompt))
    }

    pub fn holds(&self, text: &str) -> bool {
        self.0.contains(&squeezed(text))
    }
}

fn squeezed(text: &str) -> String {
    text.chars().filter(|c| !c.is_whitespace()).flat_map(char::to_lowercase).collect()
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
        let schema = json!({"properties": {"kind": {"enum": ["bug", "idea"]}, "summary": {}}});
        let prompt = "Anna Meier of Lyon says that order AB 123 crashes the app.";
        Shape::of(&schema).agree([first, second], prompt, |field| field == "summary")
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
        assert!(agree(r#"{"summary": "crashes the app"}"#, r#"{"summary": "a fault"}"#));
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
        let leaves = shape.leaves(r#"{"people": {"Anna": {"age": 3}}}"#);
        assert_eq!(leaves[0].field, "people.age");
    }
}
