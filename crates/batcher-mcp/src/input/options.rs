//! Reads a job's settings as people and models write them.

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::{files, text};
use llm_batcher_core::Error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields;
use super::selection::Selection;
use super::sheet::SheetOptions;

/// Which rows of a file or a list make a job.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
pub struct RowOptions {
    #[command(flatten)]
    #[serde(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    #[serde(flatten)]
    pub sheet: SheetOptions,
}

/// `given` without empty names or space around its choices, and with its `fields` as a schema.
pub fn tidied(mut given: JobSettings) -> Result<JobSettings, Error> {
    for name in [&mut given.group, &mut given.company, &mut given.provider] {
        *name = non_empty(name);
    }
    if let Some(names) = &mut given.cheaper {
        names.retain(|name| !name.is_empty());
    }
    for choice in given.choices.iter_mut().flatten() {
        *choice = choice.trim().into();
    }
    if let Some(fields) = given.fields.take().filter(|fields| !fields.is_empty()) {
        if given.schema.is_some() || given.choices.is_some() {
            let problem = "excludes `choices` and `schema`; make a choice one of the fields, as in team=bug,idea";
            return Err(Error::argument("fields", problem));
        }
        given.schema = Some(fields::schema(&fields)?);
    }
    Ok(given)
}

/// Models fill in optional arguments with empty strings.
pub fn non_empty(name: &Option<String>) -> Option<String> {
    name.clone().filter(|name| !name.is_empty())
}

/// The JSON object of `flag`, given in place or in a file.
pub fn json_object(flag: &str, given: &str) -> Result<Value, String> {
    let bytes = match given.trim_start().starts_with('{') {
        true => given.into(),
        false => files::read(given.as_ref()).map_err(|error| {
            format!("{flag} is neither a JSON object nor a readable file ({error})")
        })?,
    };
    let text = text::decode(&bytes).map_err(|error| format!("{flag}: {error}"))?;
    serde_json::from_str(&text)
        .map(Value::Object)
        .map_err(|error| format!("{flag} is not a JSON object: {error}"))
}
