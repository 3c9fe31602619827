//! Schemas as people write them.

use llm_batcher_base::text::excerpt;
use serde_json::{Map, Value};

use crate::task::Error;

/// The keys under which the vendors' APIs hold a schema, beside its name.
const WRAPPERS: [&str; 6] =
    ["json_schema", "schema", "input_schema", "parameters", "function", "format"];
const BESIDE_A_WRAPPED: [&str; 4] = ["name", "strict", "type", "description"];
/// The keywords that describe an object's fields or stand in for that, and those that check other values.
const STRUCTURE: [&str; 10] = [
    "properties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "enum",
    "const",
    "items",
    "patternProperties",
    "additionalProperties",
];
const CHECKS: &str = "type required not if prefixItems contains uniqueItems pattern format multipleOf \
    propertyNames dependentRequired dependentSchemas dependencies unevaluatedProperties \
    unevaluatedItems exclusiveMinimum exclusiveMaximum minimum maximum minLength maxLength minItems \
    maxItems minProperties maxProperties $dynamicRef";
const NOTES: [&str; 7] =
    ["title", "description", "default", "examples", "definitions", "then", "else"];
const TYPE_NAMES: &str = "str string text int integer float number bool boolean list array object";

/// The schema itself, without the wrapper that it has in a vendor's request. One that only looks like
/// a schema is refused, since any answer would be valid against it.
pub fn unwrap(mut schema: &Value) -> Result<Value, Error> {
    while let Some(inner) = schema.as_object().and_then(wrapped) {
        schema = inner;
    }
    match schema.as_object().and_then(stray_field) {
        None => Ok(schema.clone()),
        Some(field) => {
            let field = excerpt(field, 40);
            let problem = format!(
                "would not check a field `{field}`, as JSON Schema does not name fields there. Put it under \
                 `properties`, as in {{\"type\": \"object\", \"properties\": {{\"{field}\": \
                 {{\"type\": \"integer\"}}}}, \"required\": [\"{field}\"]}}; or use `fields` \
                 (--field) in place of a schema"
            );
            Err(Error::argument("schema", problem))
        }
    }
}

fn wrapped(outer: &Map<String, Value>) -> Option<&Value> {
    let mut others = outer.iter().filter(|(key, _)| !BESIDE_A_WRAPPED.contains(&key.as_str()));
    let (key, inner) = others.next().filter(|_| others.next().is_none())?;
    (WRAPPERS.contains(&key.as_str()) && inner.is_object()).then_some(inner)
}

/// A key that was meant as a field of the answer.
fn stray_field(schema: &Map<String, Value>) -> Option<&String> {
    let is_in = |words: &str, word: &str| words.split_whitespace().any(|known| known == word);
    if STRUCTURE.iter().any(|keyword| schema.contains_key(*keyword)) {
        return None;
    }
    let checks_something = schema.keys().any(|key| is_in(CHECKS, key));
    let is_stray = |(key, value): &(&String, &Value)| {
        let names_a_type = value.as_str().is_some_and(|it| is_in(TYPE_NAMES, &it.to_lowercase()));
        match key.as_str() {
            key if is_in(CHECKS, key) || key.starts_with('$') => false,
            key if NOTES.contains(&key) => names_a_type && !checks_something,
            _ => {
                !checks_something
                    || names_a_type
                    || value.get("type").or(value.get("enum")).is_some()
            }
        }
    };
    schema.iter().find(is_stray).map(|(key, _)| key)
}

/// What `part` of the `root` schema refers to, or itself.
pub fn resolve<'a>(part: &'a Value, root: &'a Value) -> &'a Value {
    let pointer = part["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
    pointer.and_then(|pointer| root.pointer(pointer)).unwrap_or(part)
}

/// A top-level field of an answer.
#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    pub name: String,
    pub kind: FieldKind,
    /// Those that it can have, if it is a choice or yes-no.
    pub labels: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FieldKind {
    /// One of a list of labels.
    Choice,
    /// Any number of a list of labels.
    Choices,
    YesNo,
    Date,
    /// Text that must stand in the task's own text.
    Quote,
    Other,
}

/// The fields of the answers that are valid against `schema`.
pub fn fields(schema: &Value) -> Vec<Field> {
    let own = resolve(schema, schema);
    let parts = own["allOf"].as_array().into_iter().flatten().map(|part| resolve(part, schema));
    let mut fields: Vec<Field> = Vec::new();
    for (name, part) in parts.chain([own]).flat_map(|part| part["properties"].as_object()).flatten()
    {
        let part = resolve(part, schema);
        let kind = match part["format"].as_str() {
            _ if part["enum"].is_array() => FieldKind::Choice,
            _ if resolve(&part["items"], schema)["enum"].is_array() => FieldKind::Choices,
            _ if type_of(part) == Some("boolean") => FieldKind::YesNo,
            Some("date") => FieldKind::Date,
            Some("quote") => FieldKind::Quote,
            _ => FieldKind::Other,
        };
        if fields.iter().all(|field| field.name != *name) {
            fields.push(Field { name: name.clone(), kind, labels: labels_of(part, kind, schema) });
        }
    }
    fields
}

fn labels_of(part: &Value, kind: FieldKind, root: &Value) -> Vec<String> {
    let listed = match kind {
        FieldKind::YesNo => return vec!["true".into(), "false".into()],
        FieldKind::Choices => &resolve(&part["items"], root)["enum"],
        _ => &part["enum"],
    };
    let labels = listed.as_array().into_iter().flatten().filter(|label| !label.is_null());
    labels.map(|label| label.as_str().map_or_else(|| label.to_string(), String::from)).collect()
}

/// The type of a `part` of a schema, apart from any null that it allows.
pub fn type_of(part: &Value) -> Option<&str> {
    let listed =
        part["type"].as_array().and_then(|names| names.iter().find(|name| *name != "null"));
    listed.unwrap_or(&part["type"]).as_str()
}

/// Whether `text` is a day of the calendar, written as YYYY-MM-DD.
pub fn is_date(text: &str) -> bool {
    text.parse::<jiff::civil::Date>().is_ok_and(|date| date.to_string() == text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_vendors_wrapper_comes_off() {
        let schema = json!({"type": "object", "properties": {"schema": {"type": "string"}}});
        let named = json!({"name": "review", "strict": true, "schema": schema});
        for wrapped in [
            schema.clone(),
            json!({"type": "json_schema", "json_schema": named}),
            json!({"format": {"type": "json_schema", "schema": schema}}),
            json!({"name": "review", "description": "d", "input_schema": schema}),
            json!({"type": "function", "function": {"name": "review", "parameters": schema}}),
            named,
        ] {
            assert_eq!(unwrap(&wrapped), Ok(schema.clone()));
        }
    }

    #[test]
    fn a_sketch_of_an_answer_is_refused_and_a_loose_schema_is_not() {
        for sketch in [
            json!({"stars": "int"}),
            json!({"stars": 5, "title": "Good"}),
            json!({"title": "string"}),
            json!({"stars": {"type": "integer"}}),
            json!({"type": "object", "stars": {"type": "integer"}, "required": ["stars"]}),
        ] {
            assert!(unwrap(&sketch).unwrap_err().to_string().contains("`properties`"), "{sketch}");
        }
        for loose in
            [json!({}), json!({"description": "Any JSON"}), json!({"type": "object", "x-id": 1})]
        {
            assert_eq!(unwrap(&loose), Ok(loose.clone()));
        }
    }
}
