//! How long an answer may be, judged from its form before any has been seen.

use serde_json::Value;

use super::constraint::Constraint;
use super::form::{resolve, type_of};
use crate::policy::tokens::Estimate;

/// From a word to a few paragraphs; a string in an object, from a word to a few sentences.
const FREE_TEXT: Length = Length { least: 3.0, usual: 100.0, most: 300.0 };
const STRING: Length = Length { least: 2.0, usual: 20.0, most: 80.0 };
const NUMBER: Length = Length { least: 1.0, usual: 2.0, most: 4.0 };
/// The items of a list.
const ITEMS: Length = Length { least: 1.0, usual: 2.0, most: 5.0 };
/// Quotes, a colon or a comma, and white space.
const PUNCTUATION: Length = Length { least: 1.0, usual: 2.0, most: 4.0 };
/// A schema can refer to itself, so only so many of its parts are looked at.
const MOST_PARTS: u32 = 500;

/// In tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Length {
    pub least: f64,
    pub usual: f64,
    pub most: f64,
}

impl Length {
    pub fn exactly(tokens: f64) -> Self {
        Self { least: tokens, usual: tokens, most: tokens }
    }

    pub fn of(constraint: &Constraint) -> Self {
        match constraint {
            Constraint::Free => FREE_TEXT,
            Constraint::Choices(choices) => mean(choices.iter().cloned()),
            Constraint::Schema(schema, _) => of_part(schema, schema, &mut { MOST_PARTS }),
        }
    }

    pub fn at_most(self, tokens: f64) -> Self {
        self.with(Self::exactly(tokens), f64::min)
    }

    fn plus(self, more: Self) -> Self {
        self.with(more, |a, b| a + b)
    }

    fn with(self, other: Self, combine: fn(f64, f64) -> f64) -> Self {
        Self {
            least: combine(self.least, other.least),
            usual: combine(self.usual, other.usual),
            most: combine(self.most, other.most),
        }
    }
}

fn mean(words: impl ExactSizeIterator<Item = String>) -> Length {
    let count = words.len().max(1) as f64;
    Length::exactly(words.map(|word| Estimate::of(&word).total()).sum::<f64>() / count)
}

fn of_part(part: &Value, root: &Value, parts_left: &mut u32) -> Length {
    let Some(left) = parts_left.checked_sub(1) else { return Length::default() };
    *parts_left = left;
    let part = resolve(part, root);
    if let Some(words) = part["enum"].as_array() {
        return mean(words.iter().map(Value::to_string));
    }
    if let Some(fields) = part["properties"].as_object() {
        let field = |(name, part): (&String, &Value)| {
            let name = Length::exactly(Estimate::of(name).total());
            name.plus(PUNCTUATION).plus(of_part(part, root, parts_left))
        };
        return fields.iter().map(field).fold(Length::default(), Length::plus);
    }
    match type_of(part) {
        Some("boolean" | "null") => Length::exactly(1.0),
        Some("number" | "integer") => NUMBER,
        // Lists within lists would multiply without end.
        Some("array") => {
            let item = of_part(&part["items"], root, parts_left).plus(Length::exactly(1.0));
            item.with(ITEMS, |tokens, items| tokens * items).at_most(10.0 * FREE_TEXT.most)
        }
        _ => STRING,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(schema: Value) -> Length {
        Length::of(&Constraint::new(None, Some(&schema)).unwrap())
    }

    #[test]
    fn labels_leave_little_doubt_and_text_much() {
        let labels = of(
            json!({"properties": {"team": {"enum": ["bug", "idea"]}, "urgent": {"type": "boolean"}}}),
        );
        let real = Estimate::of(r#"{"team": "bug", "urgent": true}"#).total();
        assert!(labels.least < real && real < labels.most && labels.most < 20.0, "{labels:?}");
        assert!(of(json!({"properties": {"summary": {"type": "string"}}})).most > 80.0);
    }

    #[test]
    fn a_schema_that_refers_to_itself_has_an_end() {
        let tree = of(json!({"properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}}));
        assert!(tree.most.is_finite());
    }
}
