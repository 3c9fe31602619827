//! Flat input schemas. Hosts and models variously reject references, unions, type arrays and
//! boolean schemas, and some then drop the whole tool list.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::model::JsonObject;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

/// Hosts warn of these or refuse them. We keep them to know an integer's range, whether 0 or `{}` has a meaning, and
/// whether a string may stand for a list of one.
const UNPUBLISHED: [&str; 4] = ["format", "exclusiveMinimum", "minProperties", "x-bare-item"];

/// The schema of `A` that arguments are checked against. It is derived once.
pub fn of<A: JsonSchema>() -> Arc<Value> {
    static DERIVED: Mutex<BTreeMap<&str, Arc<Value>>> = Mutex::new(BTreeMap::new());
    let mut derived = DERIVED.lock();
    Arc::clone(derived.entry(std::any::type_name::<A>()).or_insert_with(|| derive::<A>().into()))
}

/// The schema of `A` that hosts see.
pub fn published<A: JsonSchema>() -> JsonObject {
    let mut schema = Value::clone(&of::<A>());
    drop_unpublished(&mut schema);
    schema.as_object_mut().map(std::mem::take).unwrap_or_default()
}

fn derive<A: JsonSchema>() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = flatten(settings.into_generator().into_root_schema_for::<A>().as_value());
    // The tool has a description of its own, and some hosts insist on `properties`.
    schema.shift_remove("description");
    schema.insert("type".into(), "object".into());
    schema.entry("properties").or_insert(json!({}));
    schema.into()
}

/// Keeps only the keywords that every host understands, and that `Arguments` enforces.
fn flatten(schema: &Value) -> JsonObject {
    let mut flat = merge_alternatives(schema);
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let value = match (keyword.as_str(), value) {
            (_, Value::Null) => continue,
            ("type", Value::Array(types)) => json!(types.iter().find(|name| *name != "null")),
            ("description", Value::String(text)) => {
                text.split_whitespace().collect::<Vec<_>>().join(" ").into()
            }
            ("const", _) => {
                flat.insert("enum".into(), json!([value]));
                continue;
            }
            ("enum", Value::Array(all)) => all.iter().filter(|v| !v.is_null()).cloned().collect(),
            ("properties", Value::Object(properties)) => {
                properties.iter().map(|(name, schema)| (name.clone(), flatten(schema))).collect()
            }
            ("items", _) | ("additionalProperties", Value::Object(_)) => flatten(value).into(),
            ("type" | "required" | "default" | "minimum" | "maximum", _) => value.clone(),
            (keyword, _) if UNPUBLISHED.contains(&keyword) => value.clone(),
            _ => continue,
        };
        flat.insert(keyword.clone(), value);
    }
    // "Any value" has no flat spelling.
    flat.entry("type").or_insert("object".into());
    flat
}

/// An `Option` becomes what it holds, and an enum with documented variants one list of names.
fn merge_alternatives(schema: &Value) -> JsonObject {
    let alternatives = schema.get("anyOf").or(schema.get("oneOf")).and_then(Value::as_array);
    let mut alternatives =
        alternatives.into_iter().flatten().filter(|one| one["type"] != "null").map(flatten);
    let mut merged = alternatives.next().unwrap_or_default();
    for mut other in alternatives {
        if let (Some(Value::Array(names)), Some(Value::Array(more))) =
            (merged.get_mut("enum"), other.get_mut("enum"))
        {
            names.append(more);
        }
        merged.shift_remove("description");
    }
    merged
}

fn drop_unpublished(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|keyword, _| !UNPUBLISHED.contains(&keyword.as_str()));
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(all)) => all.values_mut().for_each(drop_unpublished),
            ("items" | "additionalProperties", inner) => drop_unpublished(inner),
            _ => {}
        }
    }
}

#[cfg(test)]
#[expect(dead_code, reason = "only the types' schemas are used")]
mod tests {
    use super::*;

    #[derive(JsonSchema)]
    #[serde(rename_all = "snake_case")]
    enum Mode {
        /// One prompt.
        Consolidate,
        /// A prompt each.
        Separate,
    }

    #[derive(JsonSchema)]
    struct Options {
        /// How tasks
        /// are sent.
        mode: Option<Mode>,
        #[serde(default)]
        #[schemars(range(max = 10))]
        priority: Option<u8>,
    }

    /// For programmers only.
    #[derive(JsonSchema)]
    #[serde(deny_unknown_fields)]
    struct Submission {
        title: String,
        format: Option<Vec<u32>>,
        items: Option<Vec<JsonObject>>,
        anything: Option<Value>,
        #[serde(flatten)]
        options: Options,
    }

    #[test]
    fn options_enums_and_flattened_fields_come_out_flat() {
        let expected = json!({
            "type": "object",
            "properties": {
                "title": {"type": "string"},
                "format": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "items": {"type": "array", "items": {"type": "object"}},
                "anything": {"type": "object"},
                "mode": {
                    "type": "string",
                    "enum": ["consolidate", "separate"],
                    "description": "How tasks are sent.",
                },
                "priority": {"type": "integer", "minimum": 0, "maximum": 10},
            },
            "required": ["title"],
        });
        assert_eq!(Value::from(published::<Submission>()), expected);
    }

    #[test]
    fn no_arguments_is_an_object_without_properties() {
        #[derive(JsonSchema)]
        struct Nothing {}
        let expected = json!({"type": "object", "properties": {}});
        assert_eq!(Value::from(published::<Nothing>()), expected);
        assert_eq!(Value::from(published::<()>()), expected);
    }
}
