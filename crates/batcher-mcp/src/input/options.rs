//! The submission options that tools take as arguments and `run` takes as flags.

use std::convert::Infallible;
use std::time::Duration;

use llm_batcher_base::{files, text};
use llm_batcher_core::internal::Submission;
use llm_batcher_core::{Error, Mode, Options, Tier};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::fields;
use super::selection::Selection;
use super::sheet::SheetOptions;

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum ModeName {
    Consolidate,
    Separate,
    Auto,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum TierName {
    Standard,
    Flex,
    Batch,
}

#[derive(Debug, Default, Deserialize, JsonSchema, clap::Args)]
pub struct SharedOptions {
    /// Instructions shared by all tasks, sent once per batch. Put repeated text here to save tokens
    #[arg(long, allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Each answer must be one of these
    #[arg(long, value_name = "A,B", allow_hyphen_values = true)]
    pub choices: Option<Vec<String>>,
    /// Each answer must be JSON valid against this JSON Schema
    #[arg(long, value_name = "JSON|FILE", value_parser = unread)]
    pub schema: Option<Value>,
    /// Output allowance per task
    #[arg(long)]
    #[schemars(range(min = 1))]
    max_tokens: Option<u32>,
    /// A named queue whose tasks wait for each other, to share a request
    #[arg(long)]
    pub group: Option<String>,
    /// The tenant. Companies never share a prompt
    #[arg(long)]
    pub company: Option<String>,
    /// A configured provider's name
    #[arg(long)]
    pub provider: Option<String>,
    /// consolidate: one prompt per batch. separate: one per task. auto: whichever costs less
    #[arg(long)]
    mode: Option<ModeName>,
    /// Half price: flex takes minutes, batch up to a day
    #[arg(long)]
    tier: Option<TierName>,
    /// Then send the rest at the standard tier
    #[arg(long)]
    fallback_after_ms: Option<u64>,
    /// Higher goes first; default 5
    #[arg(long, value_name = "0-10")]
    #[schemars(range(min = 0, max = 10))]
    priority: Option<u8>,
    /// A task still unsent after this long expires
    #[arg(long)]
    expires_in_ms: Option<u64>,
}

/// The options of a job of many tasks.
#[derive(Debug, Default, Deserialize, JsonSchema, clap::Args)]
pub struct JobOptions {
    /// In place of a schema, each one of: NAME=A,B (a choice), NAME:many=A,B, NAME:number, NAME:yes-no, NAME (text)
    #[arg(long = "field", value_name = "FIELD")]
    fields: Option<Vec<String>>,
    /// Such as 0.95: with 95% confidence, at least that share of the answers equal asking alone
    #[arg(long, value_name = "SHARE")]
    guarantee: Option<f64>,
    /// Pause the job before it would spend more than this
    #[arg(long = "max-cost", value_name = "USD", value_parser = dollars)]
    max_cost_usd: Option<f64>,
    #[command(flatten)]
    #[serde(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    #[serde(flatten)]
    pub sheet: SheetOptions,
}

impl JobOptions {
    /// Turns `fields` into the schema of `options`.
    pub fn add_fields(&self, options: &mut Options) -> Result<(), Error> {
        let Some(fields) = self.fields.as_ref().filter(|fields| !fields.is_empty()) else {
            return Ok(());
        };
        if options.schema.is_some() || options.choices.is_some() {
            let problem = "excludes `choices` and `schema`; make a choice one of the fields, as in team=bug,idea";
            return Err(Error::argument("fields", problem));
        }
        options.schema = Some(fields::schema(fields)?);
        Ok(())
    }

    pub fn apply(&self, submission: Submission) -> Submission {
        Submission { guarantee: self.guarantee, max_cost_usd: self.max_cost_usd, ..submission }
    }
}

fn dollars(given: &str) -> Result<f64, String> {
    given.trim_start_matches('$').parse().map_err(|_| "write an amount such as 2.50".into())
}

impl From<&SharedOptions> for Options {
    fn from(given: &SharedOptions) -> Self {
        let mut options = Self::default();
        options.system = given.system.clone();
        options.choices = given
            .choices
            .as_ref()
            .map(|choices| choices.iter().map(|choice| choice.trim().into()).collect());
        options.schema = given.schema.clone();
        options.max_tokens = given.max_tokens;
        options.group = named(&given.group);
        options.company = named(&given.company);
        options.provider = named(&given.provider);
        options.mode = given.mode.map(|mode| match mode {
            ModeName::Consolidate => Mode::Consolidate,
            ModeName::Separate => Mode::Separate,
            ModeName::Auto => Mode::Auto,
        });
        options.tier = given.tier.map(|tier| match tier {
            TierName::Standard => Tier::Standard,
            TierName::Flex => Tier::Flex,
            TierName::Batch => Tier::Batch,
        });
        options.fallback_after = given.fallback_after_ms.map(Duration::from_millis);
        options.priority = given.priority;
        options.expires_in = given.expires_in_ms.map(Duration::from_millis);
        options
    }
}

/// Models fill in optional arguments with empty strings.
pub fn named(name: &Option<String>) -> Option<String> {
    name.clone().filter(|name| !name.is_empty())
}

/// Keeps a flag's text for [`json_object`]: no file is opened until the data directory is known.
fn unread(given: &str) -> Result<Value, Infallible> {
    Ok(given.into())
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
