//! The schema that a provider is asked to enforce.
//!
//! Vendors take only part of JSON Schema, and refuse a request with more. So the rest is left out.
//! The prompt still states the whole schema, and every answer is checked against it.

use serde_json::{Map, Value, json};

use super::constraint::Constraint;
use crate::policy::tokens::Estimate;

/// A longer schema is stated once and referred to, since vendors charge for it as input.
const LONGEST_REPEATED: usize = 40;
/// In tokens: a key with its reference, and its entry among those that are required.
const KEY_TOKENS: f64 = 13.0;
const DEFINITIONS: &str = "#/$defs/";

/// What every vendor takes, besides the keywords that hold other schemas.
const PLAIN: [&str; 6] = ["type", "enum", "const", "required", "title", "description"];
const BOUNDS: [&str; 10] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "minItems",
    "maxItems",
];
/// The values of `format` that both OpenAI and Anthropic know.
const FORMATS: [&str; 9] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];

/// How much of a schema a provider can enforce.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keywords {
    /// Types, keys and lists of values.
    Structure,
    /// Bounds and patterns too.
    Bounds,
}

/// The schema of one answer, whose references all lead into `definitions`, so that it can be nested.
#[derive(Debug, Clone)]
pub struct AnswerSchema {
    body: Value,
    definitions: Map<String, Value>,
    /// A name that no definition has.
    own_name: String,
    refers_to_itself: bool,
}

impl AnswerSchema {
    /// `None` if nothing can be enforced.
    pub fn of(constraint: &Constraint) -> Option<Self> {
        let mut body = match constraint {
            Constraint::Free => return None,
            Constraint::Choices(choices) => json!({"type": "string", "enum": choices}),
            Constraint::Schema(schema, _) => schema.clone(),
        };
        let mut definitions = Map::new();
        for section in ["$defs", "definitions"] {
            if let Some(Value::Object(section)) = body.as_object_mut()?.shift_remove(section) {
                definitions.extend(section);
            }
        }
        let mut own_name = String::from("answer");
        while definitions.contains_key(&own_name) {
            own_name.push('_');
        }
        let (mut is_sound, mut refers_to_itself) = (true, false);
        let mut redirect = |schema: &mut Map<String, Value>| {
            let Some(Value::String(target)) = schema.get_mut("$ref") else { return };
            let name = target.strip_prefix(DEFINITIONS).or(target.strip_prefix("#/definitions/"));
            *target = match (name, target.strip_prefix('#')) {
                (Some(name), _) => format!("{DEFINITIONS}{name}"),
                (_, Some(path)) if path.is_empty() || path.starts_with('/') => {
                    refers_to_itself = true;
                    format!("{DEFINITIONS}{own_name}{path}")
                }
                // An anchor or an ID, which no vendor resolves.
                _ => return is_sound = false,
            };
        };
        definitions.values_mut().chain([&mut body]).for_each(|it| each_schema(it, &mut redirect));
        is_sound.then_some(Self { body, definitions, own_name, refers_to_itself })
    }

    pub fn is_object(&self) -> bool {
        self.body["type"] == "object"
    }

    /// How many of its parts allow several types. It is not known whether a vendor counts a reference once.
    pub fn unions(&self) -> u32 {
        let mut unions = 0;
        each_schema(&mut self.of_reply(&[], Keywords::Structure), &mut |part| {
            unions += u32::from(
                part.contains_key("anyOf") || part.get("type").is_some_and(Value::is_array),
            );
        });
        unions
    }

    /// About how many tokens the schema of a reply takes: once, and for each key.
    pub fn tokens(&self) -> (f64, f64) {
        let once = self.of_reply(&["1".into()], Keywords::Bounds).to_string();
        (Estimate::of(&once).total(), KEY_TOKENS)
    }

    /// The schema of a reply with an answer under each of `keys`; without any, of one answer.
    pub fn of_reply(&self, keys: &[String], keywords: Keywords) -> Value {
        let mut definitions = self.definitions.clone();
        let is_long = keys.len() > 2 && self.body.to_string().len() > LONGEST_REPEATED;
        let mut each = self.body.clone();
        if is_long || self.refers_to_itself {
            definitions.insert(self.own_name.clone(), each);
            each = json!({"$ref": format!("{DEFINITIONS}{}", self.own_name)});
        }
        let properties: Map<_, _> = keys.iter().map(|key| (key.clone(), each.clone())).collect();
        let mut schema = match keys {
            [] => self.body.clone(),
            _ => json!({"type": "object", "properties": properties, "required": keys}),
        };
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        each_schema(&mut schema, &mut |part| reduce(part, keywords));
        schema
    }
}

/// Gives `visit` every schema in `schema`, the outer ones first.
fn each_schema(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    let Some(schema) = schema.as_object_mut() else { return };
    visit(schema);
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties" | "$defs", Value::Object(parts)) => {
                parts.values_mut().for_each(|part| each_schema(part, visit));
            }
            ("anyOf" | "oneOf" | "allOf", Value::Array(parts)) => {
                parts.iter_mut().for_each(|part| each_schema(part, visit));
            }
            ("items" | "additionalProperties", part) => each_schema(part, visit),
            _ => {}
        }
    }
}

/// Leaves what a provider with these `keywords` takes of one schema.
fn reduce(schema: &mut Map<String, Value>, keywords: Keywords) {
    // Pydantic wraps a reference in this to give it a description.
    if let Some([Value::Object(only)]) =
        schema.get("allOf").and_then(Value::as_array).map(Vec::as_slice)
    {
        for (keyword, value) in only.clone() {
            schema.entry(keyword).or_insert(value);
        }
    }
    if let Some(variants) = schema.shift_remove("oneOf") {
        schema.entry("anyOf").or_insert(variants);
    }
    let (is_reference, is_open) = (schema.contains_key("$ref"), wants_other_keys(schema));
    let has_patterns = schema.contains_key("patternProperties");
    schema.retain(|keyword, value| match keyword.as_str() {
        "$ref" | "$defs" => true,
        _ if is_reference => false,
        "properties" | "additionalProperties" | "items" | "anyOf" => true,
        "format" => FORMATS.iter().any(|format| value == format),
        keyword => {
            PLAIN.contains(&keyword) || keywords == Keywords::Bounds && BOUNDS.contains(&keyword)
        }
    });
    if is_reference {
        return;
    }
    if has_patterns {
        schema.insert("additionalProperties".into(), true.into());
    } else if is_open {
        // Said outright, since some servers close an object that does not say.
        schema.entry("additionalProperties").or_insert(true.into());
    } else if schema.contains_key("properties") {
        // Vendors insist on this. It only keeps the model from adding keys that nobody asked for.
        schema.insert("additionalProperties".into(), false.into());
    }
}

/// Whether an object is meant to have keys that its `properties` do not name, as a map is. Closing it would
/// leave the model no way to write them.
fn wants_other_keys(schema: &Map<String, Value>) -> bool {
    let named = schema.get("properties").and_then(Value::as_object);
    let is_unnamed =
        |key: &Value| named.zip(key.as_str()).is_none_or(|(named, key)| !named.contains_key(key));
    let has_variants = ["anyOf", "allOf", "then", "else", "dependentSchemas"]
        .iter()
        .any(|it| schema.contains_key(*it));
    match (schema.get("additionalProperties"), named) {
        (Some(others), _) => others != false,
        (None, None) => is_object(schema) && !has_variants,
        (None, Some(named)) => {
            named.is_empty()
                || has_variants
                || ["propertyNames", "unevaluatedProperties"]
                    .iter()
                    .any(|it| schema.get(*it).is_some_and(|it| it != false))
                || schema
                    .get("required")
                    .and_then(Value::as_array)
                    .is_some_and(|keys| keys.iter().any(is_unnamed))
        }
    }
}

fn is_object(schema: &Map<String, Value>) -> bool {
    match schema.get("type") {
        Some(Value::Array(kinds)) => kinds.iter().any(|kind| kind == "object"),
        Some(kind) => kind == "object",
        None => schema.contains_key("properties"),
    }
}

/// Whether every object is closed and requires all its keys, as OpenAI's strict mode demands.
pub fn is_strict(schema: &Value) -> bool {
    let mut is_strict = true;
    each_schema(&mut schema.clone(), &mut |part| {
        let count = |keyword| {
            part.get(keyword).map_or(0, |it| {
                it.as_array().map_or_else(|| it.as_object().map_or(0, Map::len), Vec::len)
            })
        };
        is_strict &= !is_object(part)
            || part.get("additionalProperties").is_some_and(|others| others == false)
                && count("required") == count("properties");
    });
    is_strict
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(schema: Value, keywords: Keywords) -> Value {
        let answer = AnswerSchema::of(&Constraint::new(None, Some(&schema)).unwrap()).unwrap();
        answer.of_reply(&["a".into()], keywords)
    }

    #[test]
    fn a_schema_is_strict_only_if_it_requires_every_key() {
        for (required, strict) in [(json!(["n"]), true), (json!([]), false)] {
            let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": required});
            assert_eq!(is_strict(&reply(schema, Keywords::Bounds)), strict);
        }
    }

    #[test]
    fn keywords_go_but_properties_that_are_named_like_them_stay() {
        let stars = json!({"type": "integer", "minimum": 1, "default": 3});
        let schema =
            json!({"type": "object", "properties": {"minimum": stars}, "minProperties": 1});
        for (keywords, expected) in [
            (Keywords::Structure, json!({"type": "integer"})),
            (Keywords::Bounds, json!({"type": "integer", "minimum": 1})),
        ] {
            let closed = json!({"type": "object", "properties": {"minimum": expected}, "additionalProperties": false});
            assert_eq!(reply(schema.clone(), keywords)["properties"]["a"], closed);
        }
    }

    #[test]
    fn an_object_that_is_meant_to_have_other_keys_is_not_closed() {
        let (text, name) = (json!({"type": "string"}), json!({"name": {"type": "string"}}));
        for open in [
            json!({"type": "object"}),
            json!({"type": ["object", "null"], "properties": {}}),
            json!({"type": "object", "properties": name, "additionalProperties": true}),
            json!({"type": "object", "properties": name, "additionalProperties": text}),
            json!({"type": "object", "properties": name, "required": ["size"]}),
            json!({"type": "object", "properties": name, "anyOf": [{"properties": {"size": text}}]}),
            json!({"type": "object", "patternProperties": {"^s": text}, "additionalProperties": false}),
        ] {
            let sent = reply(open.clone(), Keywords::Bounds);
            assert!(
                jsonschema::is_valid(&sent, &json!({"a": {"size": "M"}})) && !is_strict(&sent),
                "{open}"
            );
        }
    }

    #[test]
    fn references_mean_the_same_once_the_schema_is_nested() {
        let word = json!({"enum": ["x"]});
        let of = |part: Value| json!({"type": "object", "properties": {"p": word, "q": part}});
        let with = |section: &str, mut schema: Value| {
            schema[section] = json!({"answer": word});
            schema
        };
        for (schema, right) in [
            (with("$defs", of(json!({"$ref": "#/$defs/answer", "title": "Q"}))), json!("x")),
            (
                with("definitions", of(json!({"allOf": [{"$ref": "#/definitions/answer"}]}))),
                json!("x"),
            ),
            (with("$defs", of(json!({"$ref": "#/properties/p"}))), json!("x")),
            (of(json!({"$ref": "#"})), json!({"p": "x"})),
        ] {
            let nested = jsonschema::validator_for(&reply(schema, Keywords::Structure)).unwrap();
            assert!(nested.is_valid(&json!({"a": {"q": right}})));
            assert!(!nested.is_valid(&json!({"a": {"q": "y"}})));
        }
    }
}
