//! What a caller can say of a job. Each field is at once a flag of `run` and an argument of the tools, and its
//! comment is the help of both.

use std::convert::Infallible;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{Batching, Mode, Tier};

#[skip_serializing_none]
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
pub struct JobSettings {
    /// Instructions shared by all tasks, sent once per batch. Put repeated text here to save tokens
    #[arg(long, allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Each answer must be one of these
    #[arg(long, value_name = "A,B", allow_hyphen_values = true)]
    pub choices: Option<Vec<String>>,
    /// Each answer must be JSON valid against this JSON Schema
    #[arg(long, value_name = "JSON|FILE", value_parser = unread)]
    pub schema: Option<Value>,
    /// In place of a schema, each one of: NAME=A,B (a choice), NAME:many=A,B, NAME:number, NAME:integer, NAME:yes-no, NAME:date, NAME:quote (copied from the text), NAME (text)
    #[arg(long = "field", alias = "fields", value_name = "FIELD")]
    pub fields: Option<Vec<String>>,
    /// Output allowance per task
    #[arg(long)]
    #[schemars(range(min = 1))]
    pub max_tokens: Option<u32>,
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
    pub mode: Option<Mode>,
    /// Half price: flex takes minutes, batch up to a day
    #[arg(long)]
    pub tier: Option<Tier>,
    /// Then send the rest at the standard tier
    #[arg(long)]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub fallback_after_ms: Option<u64>,
    /// Higher goes first; default 5
    #[arg(long, value_name = "0-10")]
    #[schemars(range(min = 0, max = 10))]
    pub priority: Option<u8>,
    /// A task still unsent after this long expires
    #[arg(long)]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub expires_in_ms: Option<u64>,
    /// Ask equal prompts once, and reuse the company's kept answers
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dedupe: bool,
    /// Such as 0.95: with 95% confidence, at least that share of the answers equal asking alone
    #[arg(long, value_name = "SHARE")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub guarantee: Option<f64>,
    /// With `guarantee`: configured providers to try in place of the job's own model
    #[arg(long, value_name = "NAME")]
    pub cheaper: Option<Vec<String>>,
    /// With `guarantee`: a classifier learns from the model's labels, and answers the easy tasks
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub learn: bool,
    /// Pause the job before it would spend more than this
    #[arg(long = "max-cost", alias = "max-cost-usd", value_name = "USD", value_parser = dollars)]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub max_cost_usd: Option<f64>,
}

impl JobSettings {
    /// Those that `submit_prompt` does not take.
    pub const ONLY_FOR_MANY: [&str; 5] =
        ["fields", "guarantee", "cheaper", "learn", "max_cost_usd"];

    /// Whether others than the job's own model may answer its tasks.
    pub fn mixes_plans(&self) -> bool {
        self.learn || self.cheaper.as_ref().is_some_and(|names| !names.is_empty())
    }

    /// The same, with its gaps filled from the configuration of its group.
    pub fn or(self, batching: &Batching) -> Self {
        Self {
            system: self.system.or_else(|| batching.system.clone()),
            provider: self.provider.or_else(|| batching.provider.clone()),
            mode: self.mode.or(batching.mode),
            tier: self.tier.or(batching.tier),
            fallback_after_ms: self.fallback_after_ms.or(batching.fallback_after_ms),
            ..self
        }
    }
}

/// Keeps a flag's text as it is: no file is opened until the data directory is known.
fn unread(given: &str) -> Result<Value, Infallible> {
    Ok(given.into())
}

fn dollars(given: &str) -> Result<f64, String> {
    given.trim_start_matches('$').parse().map_err(|_| "write an amount such as 2.50".into())
}
