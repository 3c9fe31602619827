//! The form that an answer must take.

use jsonschema::Validator;
use llm_batcher_base::text::excerpt;
use serde_json::Value;

use super::form::{self, Field, FieldKind};
use crate::task::Error;

const MOST_CHOICES: usize = 200;
const LONGEST_CHOICE: usize = 200;
/// A schema goes into every prompt, and compiling one takes more than linear time.
const LONGEST_SCHEMA: usize = 50_000;

#[derive(Debug)]
pub enum Constraint {
    Free,
    Choices(Vec<String>),
    Schema(Value, Box<Validator>),
}

/// What is wrong with an answer.
#[derive(Debug, PartialEq)]
pub struct Violation {
    pub rule: &'static str,
    /// It may quote the answer.
    pub detail: String,
}

impl Constraint {
    pub fn new(choices: Option<&[String]>, schema: Option<&Value>) -> Result<Self, Error> {
        let refuse = |name, problem: &str| Err(Error::argument(name, problem));
        match (choices, schema) {
            (None, None) => Ok(Self::Free),
            (Some(_), Some(_)) => refuse("choices", "and `schema` exclude each other; give one"),
            (Some(choices), None) => {
                let fits =
                    |choice: &String| (1..=LONGEST_CHOICE).contains(&choice.trim().chars().count());
                if !(1..=MOST_CHOICES).contains(&choices.len()) || !choices.iter().all(fits) {
                    let bounds =
                        format!("1 to {MOST_CHOICES} strings of 1 to {LONGEST_CHOICE} characters");
                    return refuse("choices", &format!("must hold {bounds}; or leave it out"));
                }
                Ok(Self::Choices(choices.to_vec()))
            }
            (None, Some(schema)) if schema.to_string().len() > LONGEST_SCHEMA => {
                refuse("schema", &format!("is over {LONGEST_SCHEMA} bytes; shorten it"))
            }
            (None, Some(schema)) => match jsonschema::validator_for(schema) {
                Ok(validator) => Ok(Self::Schema(schema.clone(), Box::new(validator))),
                Err(error) => refuse(
                    "schema",
                    &format!(
                        "is not a self-contained JSON Schema ({}); correct it",
                        excerpt(&error.to_string(), 300)
                    ),
                ),
            },
        }
    }

    /// The rule in words for the model, starting with `article`.
    pub fn guidance(&self, article: &str) -> String {
        match self {
            Self::Free => String::new(),
            Self::Choices(choices) => {
                let gap =
                    if choices.iter().any(|choice| choice.contains(',')) { " | " } else { ", " };
                format!(
                    "{article} answer must be exactly one of these, and nothing else: {}",
                    choices.join(gap)
                )
            }
            Self::Schema(schema, _) => {
                format!(
                    "{article} answer must be only JSON, valid against this JSON Schema: {schema}"
                )
            }
        }
    }

    /// The answer in its proper form, or what is wrong with it.
    pub fn check(&self, answer: &str) -> Result<String, Violation> {
        match self {
            Self::Free => Ok(answer.into()),
            Self::Choices(choices) => match choose(choices, answer) {
                Some(choice) => Ok(choice.clone()),
                None => {
                    Err(Violation { rule: "is not one of the `choices`", detail: String::new() })
                }
            },
            Self::Schema(schema, validator) => {
                let json = unfenced(answer);
                let value = serde_json::from_str(json).map_err(|error| Violation {
                    rule: "is not JSON",
                    detail: error.to_string(),
                })?;
                match validator.validate(&value) {
                    Ok(()) => check_dates(schema, &value).map(|()| json.into()),
                    Err(error) => Err(Violation {
                        rule: "does not meet the `schema`",
                        detail: excerpt(&error.to_string(), 200).into(),
                    }),
                }
            }
        }
    }

    pub fn allows_command(&self, command: &Value) -> bool {
        match self {
            Self::Free => true,
            Self::Choices(_) => false,
            Self::Schema(schema, validator) => {
                validator.is_valid(command) && check_dates(schema, command).is_ok()
            }
        }
    }
}

/// To a validator, a `format` is only a note.
fn check_dates(schema: &Value, answer: &Value) -> Result<(), Violation> {
    let is_wrong = |field: &Field| {
        field.kind == FieldKind::Date
            && answer[&field.name].as_str().is_some_and(|text| !form::is_date(text))
    };
    match form::fields(schema).into_iter().find(is_wrong) {
        None => Ok(()),
        Some(Field { name, .. }) => Err(Violation {
            rule: "has a date that is not valid",
            detail: format!("`{name}` must be a day of the calendar, as YYYY-MM-DD"),
        }),
    }
}

/// Forgives case, quotes and a full stop, unless that leaves two choices to pick from.
fn choose<'a>(choices: &'a [String], answer: &str) -> Option<&'a String> {
    fn bare(text: &str) -> &str {
        let quote = |c: char| c.is_whitespace() || "\"'`“”‘’«»".contains(c);
        text.trim_start_matches(quote).trim_end_matches(|c| quote(c) || c == '.' || c == '。')
    }
    let only = |matches: &dyn Fn(&str) -> bool| {
        let mut found = choices.iter().filter(|choice| matches(choice));
        found.next().filter(|first| found.all(|other| other == *first))
    };
    let lower = bare(answer).to_lowercase();
    only(&|choice| choice == answer)
        .or_else(|| only(&|choice| choice == bare(answer)))
        .or_else(|| only(&|choice| !lower.is_empty() && bare(choice).to_lowercase() == lower))
}

pub fn unfenced(text: &str) -> &str {
    let inside = text.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    inside.map_or(text, |inside| match inside.get(..4) {
        Some(language) if language.eq_ignore_ascii_case("json") => inside[4..].trim(),
        _ => inside.trim(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_choice_is_forgiven_its_dress_but_never_guessed() {
        let choices =
            Constraint::Choices(["Billing", "us", "US", "etc."].map(String::from).to_vec());
        for (answer, expected) in [("\"billing\".", "Billing"), ("'US'", "US"), ("Etc", "etc.")] {
            assert_eq!(choices.check(answer).unwrap(), expected);
        }
        for answer in ["Us", "not billing", "Billing, US", "."] {
            assert!(choices.check(answer).is_err(), "{answer}");
        }
    }

    #[test]
    fn a_schema_forgives_a_code_fence_only() {
        let schema = Constraint::new(None, Some(&json!({"required": ["n"]}))).unwrap();
        assert_eq!(schema.check("```json\n{\"n\": 1}\n```").unwrap(), "{\"n\": 1}");
        assert!(schema.check("Here: {\"n\": 1}").unwrap_err().rule.contains("not JSON"));
        assert!(schema.check("{}").unwrap_err().detail.contains("\"n\""));
    }

    #[test]
    fn a_schema_may_not_refer_to_files() {
        assert!(Constraint::new(None, Some(&json!({"$ref": "file:///schema.json"}))).is_err());
    }
}
