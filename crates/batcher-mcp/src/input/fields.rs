//! A short way to ask for several things at once, in place of writing a JSON Schema.

use llm_batcher_base::text::excerpt;
use llm_batcher_core::Error;
use serde_json::{Map, Value, json};

use crate::rows::split_list;

const FORMS: &str = "write NAME=A,B for one of these, NAME:many=A,B for any of them, NAME:number, \
    NAME:integer, NAME:yes-no, NAME:date, NAME:quote, or NAME for free text";
/// Without it, small models make up a value although the schema allows none.
const NULL_RULE: &str = "Give null for what the text does not say";

/// The schema of an object with these `fields`.
pub fn schema(fields: &[String]) -> Result<Value, Error> {
    let mut properties = Map::new();
    for field in fields {
        let refuse = |problem: &str| {
            Error::argument(
                "fields",
                format!("has `{}`, which {problem}; {FORMS}", excerpt(field, 60)),
            )
        };
        let (name, schema) = parse(field).map_err(refuse)?;
        if properties.insert(name.into(), schema).is_some() {
            return Err(refuse("repeats a name"));
        }
    }
    let required: Vec<&String> = properties.keys().collect();
    let mut schema = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    if properties.values().any(|field| field["type"].is_array()) {
        schema["description"] = NULL_RULE.into();
    }
    Ok(schema)
}

fn parse(field: &str) -> Result<(&str, Value), &'static str> {
    let (head, list) =
        field.split_once('=').map_or((field, None), |(head, list)| (head, Some(list)));
    let (name, kind) = head.split_once(':').unwrap_or((head, ""));
    if name.trim().is_empty() || name.contains(',') {
        return Err("does not start with one name");
    }
    let labels = list.map(split_list).transpose()?;
    if labels.as_ref().is_some_and(|it| it.len() < 2 || it.iter().any(String::is_empty)) {
        return Err("needs two or more labels after `=`, none of them empty");
    }
    let schema = match (kind.trim().to_lowercase().as_str(), labels) {
        ("" | "one" | "choice", Some(labels)) => json!({"type": "string", "enum": labels}),
        ("many" | "labels", Some(labels)) => {
            json!({"type": ["array", "null"], "items": {"type": "string", "enum": labels}})
        }
        ("" | "text" | "string", None) => json!({"type": ["string", "null"]}),
        ("number" | "float", None) => json!({"type": ["number", "null"]}),
        ("integer" | "int", None) => json!({"type": ["integer", "null"]}),
        ("yes-no" | "yesno" | "yes/no" | "bool" | "boolean", None) => {
            json!({"type": ["boolean", "null"]})
        }
        ("date", None) => {
            json!({"type": ["string", "null"], "format": "date", "description": "YYYY-MM-DD"})
        }
        ("quote", None) => {
            json!({"type": ["string", "null"], "format": "quote", "description": "Copied exactly from the text"})
        }
        _ => return Err("is none of the forms"),
    };
    Ok((name.trim(), schema))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_a_required_property() {
        let fields = [
            "team=bug, \"Food, drink\"",
            "tags:many=a,b",
            "stars:number",
            "urgent:yes-no",
            "summary",
        ];
        let schema = schema(&fields.map(String::from)).unwrap();
        let expected = json!({
            "team": {"type": "string", "enum": ["bug", "Food, drink"]},
            "tags": {"type": ["array", "null"], "items": {"type": "string", "enum": ["a", "b"]}},
            "stars": {"type": ["number", "null"]}, "urgent": {"type": ["boolean", "null"]},
            "summary": {"type": ["string", "null"]},
        });
        assert_eq!(schema["properties"], expected);
        assert_eq!(schema["required"], json!(["team", "tags", "stars", "urgent", "summary"]));
    }

    #[test]
    fn a_slip_is_refused_with_the_forms() {
        for fields in [
            &["team:a,b"][..],
            &["stars=number"],
            &["=a,b"],
            &["t:many"],
            &["t=a,,b"],
            &["a,b"],
            &["a", "a"],
        ] {
            let fields: Vec<String> = fields.iter().map(|it| it.to_string()).collect();
            assert!(
                schema(&fields).unwrap_err().to_string().contains("NAME:many=A,B"),
                "{fields:?}"
            );
        }
    }
}
