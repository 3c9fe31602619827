//! A provider that is ready to call, and what is known of it.

mod resolve;

use std::collections::BTreeSet;
use std::time::Duration;

use llm_batcher_base::api::Api;
use llm_batcher_base::config::{Price, Tier};
use llm_batcher_base::time::Millis;
use reqwest::Url;
use reqwest::header::HeaderMap;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value};

pub use self::resolve::Endpoints;
use super::dialects::Dialect;
use super::idle::Activity;
use super::prices::{self, Listing};
use super::redact;
use crate::consolidation::schema::Keywords;
use crate::digest::digest;
use crate::policy::terms::ProviderTerms;
use crate::policy::tiers::DISCOUNT;
use crate::policy::usage::PriceList;

const OLLAMA_PORT: u16 = 11_434;

#[derive(Debug)]
pub struct Endpoint {
    pub name: String,
    pub(super) dialect: &'static dyn Dialect,
    pub url: Url,
    pub vendor: Vendor,
    pub model: String,
    pub batch_model: Option<String>,
    pub key: Option<SecretString>,
    /// Where the key is set, for messages.
    pub key_source: String,
    pub headers: HeaderMap,
    /// The values of the variables in `headers`.
    header_secrets: Vec<SecretString>,
    /// With a price only if one is configured; see [`Self::terms_at`].
    pub terms: ProviderTerms,
    listing: Option<Listing>,
    /// Its context is stated or listed, and not a guess.
    pub knows_context: bool,
    pub timeout: Duration,
    pub idle_timeout: Duration,
    pub activity: Activity,
    pub temperature: Option<f64>,
    pub reasoning_effort: Option<String>,
    pub extra_body: Map<String, Value>,
    pub starts_in_reasoning: bool,
    /// Whether it serves OpenAI's `/responses`, if that is known.
    pub responses_api: Option<bool>,
    pub tiers: BTreeSet<Tier>,
    /// It may have the flex tier for other models, but not for this one.
    pub model_lacks_flex: bool,
    /// How long a batch that was created may be missing from its listings.
    pub listing_lag: Millis,
    /// Equal for processes that share credits: the same URL, model and key.
    pub pool: String,
    /// Equal for the same pool and roots.
    pub route: String,
}

/// Hosts whose dialect differs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    OpenAi,
    Azure,
    OpenRouter,
    Groq,
    Anthropic,
    Other,
}

impl Vendor {
    fn of(url: &Url) -> Self {
        let host = format!(".{}", url.host_str().unwrap_or_default());
        let domains = [
            (".api.openai.com", Self::OpenAi),
            (".azure.com", Self::Azure),
            (".azure-api.net", Self::Azure),
            (".openrouter.ai", Self::OpenRouter),
            (".groq.com", Self::Groq),
            (".anthropic.com", Self::Anthropic),
        ];
        let by_path =
            if url.path().starts_with("/openai/deployments/") { Self::Azure } else { Self::Other };
        domains
            .into_iter()
            .find(|(domain, _)| host.ends_with(domain))
            .map_or(by_path, |(_, vendor)| vendor)
    }
}

impl Endpoint {
    /// The URL without its credentials or query, which may hold a key.
    pub fn address(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }

    /// Names the model, whatever the key.
    pub fn model_key(&self) -> String {
        digest([self.address().as_str(), &self.model])
    }

    /// The API that tasks are sent to, if that is a vendor's.
    pub fn api(&self) -> Option<Api> {
        self.dialect.apis().first().copied()
    }

    /// Whether a provider of its kind can have `api`.
    pub fn may_serve(&self, api: Api) -> bool {
        self.dialect.apis().contains(&api)
    }

    /// `path` starts at the base URL, with a slash.
    pub(super) fn url_of(&self, path: &str) -> Url {
        let (mut url, (_, own_path)) = (self.url.clone(), self.dialect.home());
        url.set_path(&[self.url.path().trim_end_matches(own_path), path].concat());
        url
    }

    /// Whether it is plain HTTP on this machine, which needs neither certificates nor a proxy.
    pub fn is_local(&self) -> bool {
        self.url.scheme() == "http"
            && matches!(self.url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
    }

    /// Whether it might answer a prompt that is too long by ignoring part of it, as Ollama does.
    pub fn may_drop_input(&self) -> bool {
        !self.terms.multiplexes && self.vendor == Vendor::Other
    }

    /// Its `temperature`, for a caller who gave none, unless that would be refused beside the caller's `field`s.
    pub fn temperature_beside(&self, field: impl Fn(&str) -> Option<Value>) -> Option<f64> {
        let field = |name: &str| field(name).unwrap_or_default();
        let thinks = field("thinking")["type"].as_str().is_some_and(|kind| kind != "disabled");
        let is_refused = thinks || self.dialect.refuses_temperature(&self.model, &field);
        self.temperature.filter(|_| field("temperature").is_null() && !is_refused)
    }

    /// Its `reasoningEffort`, unless that would have the caller's own sampling `field`s refused.
    pub fn effort_beside(&self, field: impl Fn(&str) -> Option<Value>) -> Option<&str> {
        let effort = self.reasoning_effort.as_deref()?;
        let samples = ["temperature", "top_p"]
            .iter()
            .any(|name| field(name).is_some_and(|it| !it.is_null() && it != 1.0));
        let with_effort =
            |name: &str| if name == "reasoning_effort" { effort.into() } else { Value::Null };
        (!samples || !self.dialect.refuses_temperature(&self.model, &with_effort)).then_some(effort)
    }

    /// How much of a schema it can enforce.
    pub fn keywords(&self) -> Keywords {
        self.dialect.keywords(self)
    }

    /// Its terms, with the price that holds at this time of the wall clock.
    pub fn terms_at(&self, time: Millis) -> ProviderTerms {
        let prices = self.terms.prices;
        let price = prices.price.or_else(|| self.listing.as_ref()?.price_at(time));
        ProviderTerms { prices: PriceList { price, ..prices }, ..self.terms }
    }

    /// The listed price of a `model` that a reply names, unless that is this endpoint's own.
    pub fn price_of_other(&self, model: &str, time: Millis) -> Option<Price> {
        let listing = prices::look_up(self.url.host_str().unwrap_or_default(), model)?;
        if self.listing.as_ref() == Some(&listing) { None } else { listing.price_at(time) }
    }

    pub fn has(&self, tier: Tier) -> bool {
        self.tiers.contains(&tier)
    }

    /// The share of the price that `tier` takes off. Groq's flex raises the limits instead.
    pub fn discount(&self, tier: Tier) -> f64 {
        let is_full_price = tier.is_standard() || tier == Tier::Flex && self.vendor == Vendor::Groq;
        if is_full_price { 0.0 } else { DISCOUNT }
    }

    pub fn discounts_cache_in_batches(&self) -> bool {
        self.vendor != Vendor::Groq
    }

    /// `text` without any of this endpoint's secrets.
    pub fn redact(&self, text: &str) -> String {
        let query: Vec<_> =
            self.url.query_pairs().filter(|(name, _)| name != "api-version").collect();
        let secrets =
            (self.key.iter().chain(&self.header_secrets).map(ExposeSecret::expose_secret))
                .chain(self.url.password())
                .chain(query.iter().map(|(_, value)| &**value));
        secrets.fold(text.into(), |text, secret| redact::secret(&text, secret))
    }
}
