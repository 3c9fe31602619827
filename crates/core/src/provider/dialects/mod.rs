//! The wire formats that providers speak, one in each file.

mod anthropic;
mod llm_batch;
pub(super) mod openai;
mod responses;

use std::fmt::Debug;

use llm_batcher_base::api::Api;
use llm_batcher_base::config::{ProviderKind, Tier};
use reqwest::RequestBuilder;
use reqwest::header::HeaderValue;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::{Call, Class, Endpoint, Failure, Piece};
use crate::consolidation::schema::Keywords;

pub fn of(kind: ProviderKind) -> &'static dyn Dialect {
    match kind {
        ProviderKind::Openai => &openai::OpenAi,
        ProviderKind::Anthropic => &anthropic::Anthropic,
        ProviderKind::LlmBatch => &llm_batch::LlmBatch,
    }
}

/// All that differs from one kind of provider to another.
pub trait Dialect: Debug + Send + Sync {
    /// The base URL to use if none is configured, and the path that requests add to it.
    fn home(&self) -> (&'static str, &'static str);

    fn sign(&self, request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
        bearer(request, endpoint)
    }

    fn body(&self, endpoint: &Endpoint, call: &Call) -> Value;

    /// For the reply to `call`.
    fn decoder(&self, call: &Call) -> Box<dyn Decoder>;

    /// The vendors' APIs that SDKs' calls can be passed to. The first is the one that [`Self::body`] writes.
    fn apis(&self) -> &'static [Api] {
        &[]
    }

    /// The cheaper tiers that a provider of this kind may have.
    fn tiers(&self) -> &'static [Tier] {
        &[]
    }

    /// Whether its Batch API takes requests in an uploaded file, and not in the call that creates a batch.
    fn uploads_batches(&self) -> bool {
        false
    }

    /// Whether a request carries several prompts, and names no model.
    fn multiplexes(&self) -> bool {
        false
    }

    /// How much of a schema it can enforce.
    fn keywords(&self, _: &Endpoint) -> Keywords {
        Keywords::Structure
    }

    /// The most union types that a schema may have, for it to be enforced on `model`.
    fn most_unions(&self, model: &str) -> u32 {
        if model.contains("claude") { anthropic::MOST_UNIONS } else { u32::MAX }
    }

    /// Whether `model` refuses a temperature beside the other fields of a caller's request.
    fn refuses_temperature(&self, _model: &str, _field: &dyn Fn(&str) -> Value) -> bool {
        false
    }
}

/// Turns the events of one reply into pieces.
pub trait Decoder: Send {
    fn decode(&mut self, event: &[u8], piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure>;
}

/// Whether a stream has more to say.
#[derive(Debug, PartialEq)]
pub enum Flow {
    More,
    Done,
}

/// For the reply to a request that an SDK wrote.
pub fn decoder_of(api: Api) -> Box<dyn Decoder> {
    match api {
        // An embedding's reply reads as a chat's that has only usage.
        Api::Chat | Api::Embeddings => Box::new(openai::Stream::default()),
        Api::Messages => Box::new(anthropic::Stream::default()),
        Api::Responses => Box::new(responses::Stream),
    }
}

fn bearer(request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
    match &endpoint.key {
        Some(key) => request.bearer_auth(key.expose_secret()),
        None => request,
    }
}

fn key_header(request: RequestBuilder, name: &'static str, endpoint: &Endpoint) -> RequestBuilder {
    match endpoint.key.as_ref().and_then(|key| HeaderValue::from_str(key.expose_secret()).ok()) {
        Some(mut value) => {
            value.set_sensitive(true);
            request.header(name, value)
        }
        None => request,
    }
}

/// An event that cannot be read may have held text, so the reply ends there.
fn parse<'a, T: serde::Deserialize<'a>>(event: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(event)
        .map_err(|_| Failure::new(Class::Broken, "an event could not be read"))
}
