//! Holds the fields that are quotes to the text that they are said to come from.

use serde_json::Value;

use super::constraint::Violation;
use super::facts::squeezed;
use super::form::{self, FieldKind};

#[derive(Debug, Default)]
pub struct Quotes {
    fields: Vec<String>,
    /// The passages that the template may add to a row, squeezed. An example among them is no quote of the row.
    boilerplate: Vec<String>,
}

impl Quotes {
    pub fn of(schema: Option<&Value>, boilerplate: &[String]) -> Self {
        let fields = schema.map(form::fields).unwrap_or_default().into_iter();
        let fields = fields.filter(|field| field.kind == FieldKind::Quote).map(|field| field.name);
        Self {
            fields: fields.collect(),
            boilerplate: boilerplate.iter().map(|it| squeezed(it)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// `answer` must be valid against the schema.
    pub fn check(&self, answer: &str, prompt: &str) -> Result<(), Violation> {
        if self.is_empty() {
            return Ok(());
        }
        let (answer, text) =
            (serde_json::from_str::<Value>(answer).unwrap_or_default(), squeezed(prompt));
        let is_invented = |field: &&String| {
            let given = answer[field.as_str()].as_str().unwrap_or_default();
            let quote = squeezed(given);
            if quote.is_empty() {
                return !prompt.contains(given.trim());
            }
            let added = self.boilerplate.iter().filter(|passage| text.contains(*passage));
            text.matches(&quote).count()
                <= added.map(|passage| passage.matches(&quote).count()).sum()
        };
        match self.fields.iter().find(is_invented) {
            None => Ok(()),
            Some(field) => Err(Violation {
                rule: "has a quote that is not in the text",
                detail: format!("`{field}` must be copied exactly, or be null"),
            }),
        }
    }
}

/// The text between the tags of a Jinja `template`, and the strings of its `vars`.
pub fn boilerplate(template: &str, vars: &Value) -> Vec<String> {
    let parts =
        template.split("{{").flat_map(|part| part.split("{%")).flat_map(|part| part.split("{#"));
    let after_tag = |part: &str| {
        ["}}", "%}", "#}"].iter().filter_map(|end| part.find(end)).min().map(|at| at + 2)
    };
    let literal = |(at, part): (usize, &str)| {
        part[after_tag(part).filter(|_| at > 0).unwrap_or(0)..].to_owned()
    };
    let (mut passages, mut values): (Vec<String>, _) =
        (parts.enumerate().map(literal).collect(), vec![vars]);
    while let Some(value) = values.pop() {
        match value {
            Value::String(text) => passages.push(text.clone()),
            Value::Array(items) => values.extend(items),
            Value::Object(fields) => values.extend(fields.values()),
            _ => {}
        }
    }
    passages
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_quote_is_forgiven_its_form_but_not_its_content() {
        let quotes = Quotes { fields: vec!["q".into()], boilerplate: Vec::new() };
        let text = "Nordic Timber<br>Holdings AB, Cafe\u{301} Οδος, Straße 5";
        let stands = |quote: &str| quotes.check(&json!({"q": quote}).to_string(), text).is_ok();
        assert!(
            ["Nordic Timber Holdings AB", "café", "ΟΔΟΣ", "STRASSE 5", " "].into_iter().all(stands)
        );
        assert!(!["Nordic Holdings", "***"].into_iter().any(stands));
    }
}
