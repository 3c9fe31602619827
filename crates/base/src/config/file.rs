//! Reads JSON that people wrote, and says exactly what is wrong with it.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use jsonc_parser::{CollectOptions, ParseOptions, ast};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{files, text};

/// A configuration that cannot be used. The message names the file, the key and the remedy.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("bad configuration in {}: {problem}", file.display())]
pub struct ConfigError {
    file: PathBuf,
    problem: String,
}

impl ConfigError {
    #[doc(hidden)]
    pub fn at(file: &Path, key: &str, problem: impl Display) -> Self {
        Self::whole(file, format!("{key}: {problem}"))
    }

    fn whole(file: &Path, problem: impl Display) -> Self {
        Self { file: file.into(), problem: problem.to_string() }
    }
}

const JSON_WITH_COMMENTS: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

pub(super) fn read(file: &Path) -> Result<String, ConfigError> {
    let bytes = files::read(file).map_err(|error| {
        ConfigError::whole(
            file,
            format!("cannot read it ({error}); check --config or BATCHER_CONFIG"),
        )
    })?;
    Ok(text::decode(&bytes).map_err(|error| ConfigError::whole(file, error))?.into_owned())
}

pub(super) fn parse<T: DeserializeOwned>(text: &str, file: &Path) -> Result<T, ConfigError> {
    let syntax = |error| ConfigError::whole(file, format!("{error}; correct the JSON there"));
    let tree = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &JSON_WITH_COMMENTS);
    if let Some(key) = tree.map_err(syntax)?.value.as_ref().and_then(repeated_key) {
        return Err(ConfigError::whole(file, format!("`{key}` is given twice; keep one")));
    }
    let mut value = match jsonc_parser::parse_to_serde_value(text, &JSON_WITH_COMMENTS) {
        Ok(Value::Null) => Value::Object(Default::default()),
        Ok(object @ Value::Object(_)) => object,
        Ok(_) => return Err(ConfigError::whole(file, "write an object: { \"providers\": … }")),
        Err(error) => return Err(syntax(error)),
    };
    normalise(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| {
        ConfigError::at(file, &error.path().to_string(), reword(&error.inner().to_string()))
    })
}

/// `path` as written in a file in `folder`.
pub(super) fn resolve(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

fn repeated_key(value: &ast::Value<'_>) -> Option<String> {
    match value {
        ast::Value::Array(array) => array.elements.iter().find_map(repeated_key),
        ast::Value::Object(object) => {
            let mut seen = HashSet::new();
            object.properties.iter().find_map(|property| match property.name.as_str() {
                name if !seen.insert(name) && name != "//" => Some(name.to_owned()),
                _ => repeated_key(&property.value),
            })
        }
        _ => None,
    }
}

/// Reads `null` as absent and `5.0` as `5`, except in what is meant for another server.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(object) => {
            object.retain(|_, value| !value.is_null());
            let ours = object
                .iter_mut()
                .filter(|(key, _)| !["arguments", "extraBody"].contains(&key.as_str()));
            ours.for_each(|(_, value)| normalise(value));
        }
        Value::Array(array) => array.iter_mut().for_each(normalise),
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < 1e15) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}

/// Turns serde's account of a mistake into advice.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = [("unknown field", "key"), ("unknown variant", "value")]
        .into_iter()
        .find_map(|(prefix, noun)| message.starts_with(prefix).then_some(noun));
    if let (Some(noun), Some(typed)) = (unknown, quoted.next()) {
        let known: Vec<&str> = quoted.collect();
        return match text::closest(typed, known.iter().copied()) {
            Some(meant) => format!("unknown {noun}; did you mean `{meant}`?"),
            None => format!("unknown {noun}; use one of `{}`", known.join("`, `")),
        };
    }
    let Some((found, expected)) = message.rsplit_once(", expected ") else {
        return message.to_owned();
    };
    let found = found.split_once(": ").map_or(found, |(_, found)| found);
    let found = found.strip_prefix("integer ").map_or(found, |number| number.trim_matches('`'));
    let wanted = match expected {
        "u8" | "u32" | "u64" | "usize" => "a whole number of 0 or more, without quotes",
        "f64" => "a number, without quotes",
        "a sequence" => "a list in [ ]",
        "a boolean" => "true or false",
        other if other.contains("nonzero") => "a whole number of 1 or more, without quotes",
        other if other.starts_with("struct") || other == "a map" => "an object in { }",
        other => other,
    };
    format!("found {}; write {wanted}", text::excerpt(found, 60))
}
