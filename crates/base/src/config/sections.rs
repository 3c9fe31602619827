//! The sections of the configuration, with their defaults and bounds.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::header::{self, HeaderValue};
use super::price::Price;
use crate::time::{DAY, Millis};

/// A key, and what to do about its value.
pub(super) type Mistake = (String, String);

pub(super) fn require(holds: bool, key: &str, advice: &str) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err((key.into(), advice.into())) }
}

pub(super) fn require_variable_name(name: Option<&str>, key: &str) -> Result<(), Mistake> {
    let is_name = |name: &str| {
        (1..=64).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    require(
        name.is_none_or(is_name),
        key,
        "write the name of an environment variable, not its value",
    )
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProviderKind {
    #[default]
    Openai,
    Anthropic,
    LlmBatch,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Provider {
    pub kind: ProviderKind,
    pub base_url: Option<String>,
    pub model: Option<String>,
    /// What its Batch API is sent in place of `model`: at Azure, a batch deployment.
    pub batch_model: Option<String>,
    pub api_key_env: Option<String>,
    pub api_key_file: Option<PathBuf>,
    pub requests_per_minute: Option<f64>,
    pub tokens_per_minute: Option<f64>,
    pub max_concurrent: Option<NonZeroU32>,
    pub structured_output: Option<bool>,
    /// It serves OpenAI's `/responses`.
    pub responses_api: Option<bool>,
    pub context_tokens: Option<NonZeroU32>,
    pub max_output_tokens: Option<NonZeroU32>,
    pub timeout_ms: Option<NonZeroU32>,
    pub idle_timeout_ms: Option<NonZeroU32>,
    pub outage_ms: Option<u32>,
    pub temperature: Option<f64>,
    pub reasoning_effort: Option<String>,
    /// Merged into the body of every request.
    pub extra_body: Map<String, Value>,
    pub headers: BTreeMap<String, HeaderValue>,
    /// The model's replies begin inside reasoning, without an opening tag.
    pub starts_in_reasoning: bool,
    pub price: Option<Price>,
    /// Those that it has besides the standard one.
    pub tiers: Option<Vec<Tier>>,
    /// How long a batch that was created may be missing from its listings.
    pub listing_lag_ms: Option<u32>,
    /// Other providers, which take its work while it cannot.
    pub fallback: Vec<String>,
    /// Further values of a call's `model` that mean it.
    pub aliases: Vec<String>,
}

impl Provider {
    /// The variables that hold its secrets.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.api_key_env
            .as_deref()
            .into_iter()
            .chain(self.headers.values().flat_map(HeaderValue::variables))
    }

    pub(super) fn validate(&self) -> Result<(), Mistake> {
        let is_http = |url: &str| url.starts_with("http://") || url.starts_with("https://");
        let url = self.base_url.as_deref();
        require(url.is_none_or(is_http), "baseUrl", "must start with http:// or https://")?;
        let has_home = url.is_some() || self.kind != ProviderKind::LlmBatch;
        require(has_home, "baseUrl", "an llm-batch provider needs one; add it")?;
        require_variable_name(self.api_key_env.as_deref(), "apiKeyEnv")?;
        let one_key = self.api_key_env.is_none() || self.api_key_file.is_none();
        require(one_key, "apiKeyFile", "`apiKeyEnv` is given too; keep one")?;
        for (key, rate) in [
            ("requestsPerMinute", self.requests_per_minute),
            ("tokensPerMinute", self.tokens_per_minute),
        ] {
            let advice = "write a number above 0, or leave it out for no limit";
            require(rate.is_none_or(|rate| rate > 0.0), key, advice)?;
        }
        for field in ["model", "messages", "system", "requests"] {
            let advice = "the batcher writes this field itself; remove it";
            require(!self.extra_body.contains_key(field), &format!("extraBody.{field}"), advice)?;
        }
        let is_word =
            |effort: &str| !effort.is_empty() && effort.chars().all(char::is_alphanumeric);
        let advice = "write one of the provider's words, such as \"low\", or leave it out";
        require(self.reasoning_effort.as_deref().is_none_or(is_word), "reasoningEffort", advice)?;
        self.headers.iter().try_for_each(|(name, value)| header::validate(name, value))?;
        require(self.price.is_none_or(Price::is_sound), "price", "write prices of 0 or more")
    }
}

/// How soon a provider is to answer, and so at what price.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, strum::Display, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Tier {
    /// At once, at the list price.
    #[default]
    Standard,
    /// Within minutes, when the provider has capacity.
    Flex,
    /// Within a day, through the provider's Batch API.
    Batch,
}

impl Tier {
    #[doc(hidden)]
    pub fn is_standard(&self) -> bool {
        *self == Self::Standard
    }
}

/// How tasks become prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[derive(Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// The tasks of a batch share one prompt.
    Consolidate,
    /// Every task keeps a prompt of its own.
    Separate,
    /// Consolidate when that is expected to cost less.
    Auto,
}

/// The `batching` section, and each entry of `groups`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Batching {
    window_ms: Option<u32>,
    max_tasks: Option<NonZeroU32>,
    max_attempts: Option<NonZeroU32>,
    audit_every: Option<u32>,
    min_agreement: Option<f64>,
    pub mode: Option<Mode>,
    pub tier: Option<Tier>,
    pub fallback_after_ms: Option<u64>,
    pub system: Option<String>,
    /// Calls of different end users may share a prompt.
    pub mix_users: Option<bool>,
    pub provider: Option<String>,
}

impl Batching {
    pub fn window_ms(&self) -> Millis {
        self.window_ms.unwrap_or(30_000).into()
    }

    /// The window of calls whose caller waits on a connection.
    pub fn call_window_ms(&self) -> Millis {
        self.window_ms.unwrap_or(100).into()
    }

    pub fn max_tasks(&self) -> u32 {
        self.max_tasks.map_or(10, NonZeroU32::get)
    }

    /// How far a job with a guarantee may go up from that.
    pub fn largest_batch(&self) -> u32 {
        self.max_tasks.map_or(100, NonZeroU32::get)
    }

    pub fn max_attempts(&self) -> u32 {
        self.max_attempts.map_or(4, NonZeroU32::get)
    }

    pub fn audit_every(&self) -> u32 {
        self.audit_every.unwrap_or(50)
    }

    pub fn min_agreement(&self) -> f64 {
        self.min_agreement.unwrap_or(0.9)
    }

    pub(super) fn or(self, general: &Self) -> Self {
        Self {
            window_ms: self.window_ms.or(general.window_ms),
            max_tasks: self.max_tasks.or(general.max_tasks),
            max_attempts: self.max_attempts.or(general.max_attempts),
            audit_every: self.audit_every.or(general.audit_every),
            min_agreement: self.min_agreement.or(general.min_agreement),
            mode: self.mode.or(general.mode),
            tier: self.tier.or(general.tier),
            fallback_after_ms: self.fallback_after_ms.or(general.fallback_after_ms),
            system: self.system.or_else(|| general.system.clone()),
            mix_users: self.mix_users.or(general.mix_users),
            provider: self.provider.or_else(|| general.provider.clone()),
        }
    }

    pub(super) fn validate(&self, providers: &BTreeMap<String, Provider>) -> Result<(), Mistake> {
        require(self.max_tasks() <= 1_000, "maxTasks", "write a number from 1 to 1000")?;
        let share = (0.0..=1.0).contains(&self.min_agreement());
        require(share, "minAgreement", "write a share from 0 to 1, such as 0.9")?;
        match self.provider.as_deref() {
            Some(name) if name != "default" && !providers.contains_key(name) => Err((
                "provider".into(),
                format!("no provider is named `{name}`; add it under `providers`"),
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Company {
    pub weight: Option<f64>,
    pub daily_tokens: Option<u64>,
    pub daily_usd: Option<f64>,
    pub max_waiting_tasks: Option<NonZeroUsize>,
    pub max_state_bytes: Option<NonZeroUsize>,
    /// Its calls may name files and other objects that a provider keeps under the key that all companies share.
    pub allow_stored_objects: bool,
    pub token_env: Option<String>,
    /// It holds one token a line.
    pub token_file: Option<PathBuf>,
}

impl Company {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        // Service is divided by it, and must stay a finite number.
        let weighs = self.weight.is_none_or(|weight| weight >= 0.001);
        require(weighs, "weight", "write a number of 0.001 or more")?;
        require(
            self.daily_usd.is_none_or(|usd| usd >= 0.0),
            "dailyUsd",
            "write dollars, 0 or more",
        )?;
        require_variable_name(self.token_env.as_deref(), "tokenEnv")
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    pub max_message_bytes: NonZeroUsize,
    pub max_prompt_bytes: NonZeroUsize,
    pub max_job_tasks: NonZeroUsize,
    pub max_waiting_tasks: NonZeroUsize,
    /// For each company.
    pub max_state_bytes: NonZeroUsize,
    /// Bounds one event of a provider's stream, and the text of a whole reply.
    pub max_event_bytes: NonZeroUsize,
    pub max_file_bytes: NonZeroUsize,
    pub template_fuel: NonZeroUsize,
    pub retention_days: NonZeroU32,
    pub max_connections: NonZeroUsize,
    /// How long an HTTP client may take to send a request, or to read on in its reply.
    pub request_timeout_ms: NonZeroU32,
    /// How long `serve` goes on with what is under way, once it has been asked to stop.
    pub drain_ms: u32,
    /// How long a call of `/v1` may stand in the queue.
    pub call_wait_ms: NonZeroU32,
}

impl Limits {
    /// How long a finished job is kept.
    pub fn retention(&self) -> Millis {
        Millis::from(self.retention_days.get()) * DAY
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_message_bytes: const { NonZeroUsize::new(16 << 20).unwrap() },
            max_prompt_bytes: const { NonZeroUsize::new(4 << 20).unwrap() },
            max_job_tasks: const { NonZeroUsize::new(100_000).unwrap() },
            max_waiting_tasks: const { NonZeroUsize::new(1_000_000).unwrap() },
            max_state_bytes: const { NonZeroUsize::new(64 << 20).unwrap() },
            max_event_bytes: const { NonZeroUsize::new(16 << 20).unwrap() },
            max_file_bytes: const { NonZeroUsize::new(256 << 20).unwrap() },
            template_fuel: const { NonZeroUsize::new(1_000_000).unwrap() },
            retention_days: const { NonZeroU32::new(7).unwrap() },
            max_connections: const { NonZeroUsize::new(512).unwrap() },
            request_timeout_ms: const { NonZeroU32::new(30_000).unwrap() },
            // With what follows it, under the 10 s after which Docker kills what it has stopped.
            drain_ms: 7_000,
            // Node's `fetch` gives up on a silent server after five minutes.
            call_wait_ms: const { NonZeroU32::new(280_000).unwrap() },
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Timeline {
    pub threshold: Option<NonZeroU32>,
    pub tools: Option<Vec<String>>,
    pub max_gap_ms: Option<u32>,
}
