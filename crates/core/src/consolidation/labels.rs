//! The parts of an answer that are one of a few values: a choice, or the enums and booleans among a schema's fields.

use std::ops::Range;

use serde_json::{Map, Value};

use super::constraint::Constraint;
use super::form;

/// A classifier's weights, and the sums that a job keeps, grow with the labels.
const MOST_LABELS: usize = 1_000;

/// They are numbered from 0 through all the fields.
#[derive(Debug, Default)]
pub struct Labels {
    /// The names of the fields. There are none if the answer itself is the label.
    pub names: Vec<String>,
    pub fields: Vec<Range<usize>>,
    values: Vec<Value>,
    /// The answer is plain text, and not JSON.
    is_choice: bool,
    /// An answer holds nothing else.
    pub is_whole: bool,
}

impl Labels {
    pub fn of(constraint: &Constraint) -> Self {
        let mut labels = Self { is_whole: true, ..Self::default() };
        match constraint {
            Constraint::Free => {}
            Constraint::Choices(choices) => {
                labels.is_choice = true;
                labels.push(choices.iter().map(|choice| choice.as_str().into()).collect());
            }
            Constraint::Schema(schema, _) => match values_of(schema, schema) {
                Some(values) => labels.push(values),
                None => labels.push_fields(schema),
            },
        }
        if labels.is_empty() || labels.values.len() > MOST_LABELS {
            Self::default()
        } else {
            labels
        }
    }

    fn push_fields(&mut self, schema: &Value) {
        let properties = &form::resolve(schema, schema)["properties"];
        for form::Field { name, .. } in form::fields(schema) {
            match values_of(&properties[&name], schema) {
                Some(values) => {
                    self.names.push(name);
                    self.push(values);
                }
                None => self.is_whole = false,
            }
        }
    }

    fn push(&mut self, values: Vec<Value>) {
        self.fields.push(self.values.len()..self.values.len() + values.len());
        self.values.extend(values);
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The label of each field of `answer`, unless one is missing.
    pub fn read(&self, answer: &str) -> Option<Vec<usize>> {
        let answer = if self.is_choice {
            answer.into()
        } else {
            serde_json::from_str::<Value>(answer).ok()?
        };
        let label = |(at, field): (usize, &Range<usize>)| {
            let value = self.names.get(at).map_or(Some(&answer), |name| answer.get(name))?;
            field.clone().find(|label| self.values[*label] == *value)
        };
        self.fields.iter().enumerate().map(label).collect()
    }

    /// A `label` as people write it, after the name of its field if it has one.
    pub fn spell(&self, label: usize) -> String {
        let value = self.values[label]
            .as_str()
            .map_or_else(|| self.values[label].to_string(), String::from);
        let name = self
            .fields
            .iter()
            .position(|field| field.contains(&label))
            .and_then(|at| self.names.get(at));
        name.map_or_else(|| value.clone(), |name| format!("{name}={value}"))
    }

    /// The answer that has these `labels`, one for each field.
    pub fn write(&self, labels: &[usize]) -> String {
        let mut values = labels.iter().map(|label| self.values[*label].clone());
        if !self.names.is_empty() {
            return Value::Object(self.names.iter().cloned().zip(values).collect::<Map<_, _>>())
                .to_string();
        }
        match values.next().unwrap_or_default() {
            Value::String(choice) if self.is_choice => choice,
            value => value.to_string(),
        }
    }
}

/// The values that a `part` of the `root` schema allows, if they can be listed.
fn values_of(part: &Value, root: &Value) -> Option<Vec<Value>> {
    let part = form::resolve(part, root);
    if let Some(variants) = ["anyOf", "oneOf", "allOf"].iter().find_map(|it| part[it].as_array()) {
        // One level only, since references can go round in a circle.
        let listed = |variant| plain_values(form::resolve(variant, root));
        let values = variants.iter().map(listed).collect::<Option<Vec<_>>>()?.concat();
        return Some(values).filter(|values| !values.is_empty());
    }
    plain_values(part)
}

fn plain_values(part: &Value) -> Option<Vec<Value>> {
    let of_type = |name: &Value| match name.as_str()? {
        "boolean" => Some(vec![false.into(), true.into()]),
        "null" => Some(vec![Value::Null]),
        _ => None,
    };
    match (part["enum"].as_array(), part.get("const"), &part["type"]) {
        (Some(values), ..) => Some(values.clone()),
        (_, Some(only), _) => Some(vec![only.clone()]),
        (.., Value::Array(names)) => {
            Some(names.iter().map(of_type).collect::<Option<Vec<_>>>()?.concat())
        }
        (.., name) => of_type(name),
    }
    .filter(|values| !values.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(schema: Value) -> Labels {
        Labels::of(&Constraint::new(None, Some(&schema)).unwrap())
    }

    #[test]
    fn enums_and_booleans_are_read_and_written_however_they_are_declared() {
        let labels = of(json!({"$defs": {"team": {"enum": ["a", "b"]}}, "properties": {
            "team": {"anyOf": [{"$ref": "#/$defs/team"}, {"type": "null"}]}, "urgent": {"type": "boolean"}}}));
        assert!(labels.is_whole);
        assert_eq!(labels.read(r#"{"urgent": true, "team": null}"#), Some(vec![2, 4]));
        assert_eq!(labels.write(&[1, 3]), r#"{"team":"b","urgent":false}"#);
        assert_eq!(labels.read(r#"{"urgent": true}"#), None);
        assert_eq!(of(json!({"enum": ["a", "b"]})).write(&[1]), r#""b""#);
    }

    #[test]
    fn other_fields_make_the_labels_only_a_part_of_the_answer() {
        let labels =
            of(json!({"properties": {"why": {"type": "string"}, "urgent": {"type": "boolean"}}}));
        assert_eq!((labels.is_whole, labels.names), (false, vec!["urgent".to_owned()]));
        assert!(!of(json!({"type": "array", "items": {"enum": ["a"]}})).is_whole);
    }
}
