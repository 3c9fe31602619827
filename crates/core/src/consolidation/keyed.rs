//! The reply as one JSON object keyed by task ID, for providers that can enforce a schema.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::constraint::{Constraint, unfenced};
use super::scanner::{Element, Scan};

/// The key of a lone task's answer, where that is not an object itself.
pub const LONE_KEY: &str = "answer";
/// A longer schema is stated once and referred to, since vendors charge for it as input.
const LONGEST_REPEATED: usize = 200;

/// The schema of one answer, if it can be enforced.
pub fn answer_schema(constraint: &Constraint) -> Option<Value> {
    match constraint {
        Constraint::Free => None,
        Constraint::Choices(choices) => Some(json!({"type": "string", "enum": choices})),
        // References count from the root, which moves when the schema is nested.
        Constraint::Schema(schema, _) if schema.to_string().contains("\"$ref\"") => None,
        Constraint::Schema(schema, _) => {
            let mut schema = schema.clone();
            schema.as_object_mut()?.retain(|key, _| key != "$schema" && key != "$id");
            close_objects(&mut schema);
            Some(schema)
        }
    }
}

/// The schema of a reply with an `answer` under each of `ids`.
pub fn reply_schema(answer: &Value, ids: &[String], charged: bool) -> Value {
    let refers = charged && ids.len() > 1 && answer.to_string().len() > LONGEST_REPEATED;
    let each = if refers { json!({"$ref": "#/$defs/answer"}) } else { answer.clone() };
    let properties: Map<String, Value> = ids.iter().map(|id| (id.clone(), each.clone())).collect();
    let mut schema = json!({"type": "object", "properties": properties, "required": ids, "additionalProperties": false});
    if refers {
        schema["$defs"] = json!({"answer": answer});
    }
    schema
}

/// Vendors insist that objects allow no other keys. That only narrows what the model may write.
fn close_objects(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) {
        properties.values_mut().for_each(close_objects);
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.get_mut("items").into_iter().for_each(close_objects);
    schema
        .get_mut("anyOf")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .for_each(close_objects);
}

/// Whether every object is closed and requires all its keys, as OpenAI's strict mode demands.
pub fn is_strict(schema: &Value) -> bool {
    let keys = schema["properties"].as_object().map_or(0, Map::len);
    let sound = schema["type"] != "object"
        || schema["additionalProperties"] == false
            && schema["required"].as_array().map_or(0, Vec::len) == keys;
    sound
        && match schema {
            Value::Object(parts) => parts.values().all(is_strict),
            Value::Array(parts) => parts.iter().all(is_strict),
            _ => true,
        }
}

/// What `reply` holds under each of `ids`, in the form that the judge takes. `None` if it is not
/// a JSON object at all. `whole` means that it stopped normally.
pub fn scan(reply: &str, ids: &[String], constraint: &Constraint, whole: bool) -> Option<Scan> {
    let json = Some(unfenced(reply)).filter(|json| json.starts_with('{'))?;
    let mut pairs = Vec::new();
    let mut reader = serde_json::Deserializer::from_str(json);
    if let Err(error) = reader.deserialize_map(Pairs(&mut pairs)).and_then(|()| reader.end()) {
        if whole || !error.is_eof() {
            // Malformed JSON can end a value early, and nothing shows which.
            pairs.clear();
        }
        // A number that was cut off is still a number.
        pairs.pop_if(|(_, value)| value.get().ends_with(|c: char| c.is_ascii_digit()));
    }
    let text = |value: &RawValue| match constraint {
        Constraint::Choices(_) => {
            serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
        }
        _ => value.get().to_owned(),
    };
    let under = |id: &String| {
        let found = pairs.iter().filter(|(key, _)| key.trim().eq_ignore_ascii_case(id));
        found.map(|(_, value)| Element::whole(&text(value))).collect()
    };
    Some(Scan { elements: ids.iter().map(under).collect(), trailed: None })
}

/// Keeps repeated keys, and what came before an error; a map would keep neither.
struct Pairs<'a, 'de>(&'a mut Vec<(String, &'de RawValue)>);

impl<'de> Visitor<'de> for Pairs<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consolidation::judge::Doubt::{self, *};
    use crate::consolidation::judge::judge;

    #[track_caller]
    fn check(reply: &str, whole: bool, expected: [Result<&str, Doubt>; 2]) {
        let scan =
            scan(reply, &["a".into(), "b".into()], &Constraint::Choices(vec![]), whole).unwrap();
        assert_eq!(judge(&scan, whole), expected.map(|verdict| verdict.map(String::from)));
    }

    #[test]
    fn a_keyed_reply_is_judged_like_a_tagged_one() {
        check("```json\n{\"b\": 2, \"A\": \"x\", \"c\": 0}\n```", true, [Ok("x"), Ok("2")]);
        check(r#"{"a": "x", "a": "y", "b": "z"}"#, true, [Err(Conflicting), Ok("z")]);
        check(r#"{"a": "x"}"#, true, [Err(Shifted), Err(Missing)]);
        check(r#"{"a": "x", "b": 12"#, false, [Ok("x"), Err(Missing)]);
        check(r#"{"a": "x", "b": "say "no""}"#, true, [Err(Missing), Err(Missing)]);
        check(r#"{"a": "say "no"", "b"#, false, [Err(Missing), Err(Missing)]);
        check(
            r#"{"a": "x", "b": "y"} No: {"a": "y", "b": "x"}"#,
            true,
            [Err(Missing), Err(Missing)],
        );
    }

    #[test]
    fn a_schema_is_strict_only_if_it_requires_every_key() {
        for (required, strict) in [(json!(["n"]), true), (json!([]), false)] {
            let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": required});
            let answer = answer_schema(&Constraint::new(None, Some(&schema)).unwrap()).unwrap();
            assert_eq!(is_strict(&reply_schema(&answer, &["a".into()], true)), strict);
        }
    }
}
