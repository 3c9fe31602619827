//! A request whose body a caller wrote. Its fields pass byte for byte, but for the few that the
//! batcher must set.

use std::collections::BTreeMap;

use llm_batcher_base::api::Api;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::dialects::{decoder_of, openai};
use super::{Endpoint, Piece, merge};
use crate::api_call::{Frame, Raw};
use crate::digest::digest;
use crate::policy::optional::{Omitted, Optional};
use crate::policy::packing::OutputCap;
use crate::policy::usage::Usage;

/// The first version of Anthropic's API that refuses a `temperature`.
const NO_TEMPERATURE_FROM: &str = "2026-10-21";

#[derive(Debug)]
pub struct RawCall<'a> {
    pub raw: &'a Raw,
    pub body: String,
    /// The caller asked for a stream.
    pub streams: bool,
    /// The optional parts that are the batcher's doing.
    pub added: Omitted,
}

impl<'a> RawCall<'a> {
    /// `None` if `body` is not a JSON object. `tenant` is the company whose token it came with.
    pub fn new(
        raw: &'a Raw,
        body: &str,
        endpoint: &Endpoint,
        cap: OutputCap,
        omitted: &Omitted,
        tenant: Option<&str>,
    ) -> Option<Self> {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(body).ok()?;
        let given =
            |name: &str| fields.get(name).and_then(|it| serde_json::from_str(it.get()).ok());
        let lacks = |name: &str| given(name).as_ref().is_none_or(Value::is_null);
        let (api, streams) = (raw.api, given("stream") == Some(Value::Bool(true)));
        let (mut patch, mut added) = (json!({"model": endpoint.model}), Omitted::new());

        if cap.is_bound && api.cap_fields().iter().all(|it| lacks(it)) {
            if api == Api::Chat {
                patch[openai::cap_field(endpoint, omitted)] = cap.total.into();
                added.insert(Optional::CapName);
            } else if let Some(field) = api.cap_fields().first() {
                patch[field] = cap.total.into();
            }
        }
        let has_usage = given("stream_options").is_some_and(|it| it["include_usage"] == true);
        if api == Api::Chat && streams && !has_usage && !omitted.contains(&Optional::StreamUsage) {
            patch["stream_options"] = json!({"include_usage": true});
            added.insert(Optional::StreamUsage);
        }
        // Or one company could crowd another's cache, and tell by the timing what is in it.
        if let Some((tenant, Value::String(key))) = tenant.zip(given("prompt_cache_key")) {
            patch["prompt_cache_key"] = digest([tenant, &key]).into();
        }
        // The provider's settings are written for its own API.
        if Some(api) == endpoint.api() {
            let version = raw.headers.get("anthropic-version").filter(|_| api == Api::Messages);
            let takes_temperature = version
                .is_none_or(|version| version.as_str() < NO_TEMPERATURE_FROM)
                && !omitted.contains(&Optional::Temperature);
            if let Some(temperature) =
                endpoint.temperature_beside(given).filter(|_| takes_temperature)
            {
                patch["temperature"] = temperature.into();
                added.insert(Optional::Temperature);
            }
            let effort = endpoint.effort_beside(given);
            if api == Api::Chat && effort.is_some() && lacks("reasoning_effort") {
                patch["reasoning_effort"] = effort.into();
            }
            let has_effort = given("output_config").is_some_and(|it| !it["effort"].is_null());
            if api == Api::Messages && effort.is_some() && !has_effort {
                patch["output_config"] = json!({"effort": effort});
            }
        }
        apply(&mut fields, patch.as_object()?)?;
        if Some(api) == endpoint.api() {
            apply(&mut fields, &endpoint.extra_body)?;
        }
        Some(Self { raw, body: serde_json::to_string(&fields).ok()?, streams, added })
    }
}

/// The frames of a `reply` of `api` that was kept as a task's answer, and its usage.
pub fn read_reply(api: Api, reply: &str) -> (Vec<Frame>, Usage) {
    let events: Vec<&RawValue> =
        serde_json::Deserializer::from_str(reply).into_iter().map_while(Result::ok).collect();
    let (mut decoder, mut used) = (decoder_of(api), Usage::default());
    let frame = |event: &&RawValue| {
        let mut parts = Vec::new();
        // It was read without a fault when it came.
        let _ = decoder.decode(event.get().as_bytes(), &mut |piece| {
            if let Piece::Usage(usage) = piece {
                used = usage;
            }
            parts.extend(piece.into_part());
        });
        Frame { data: event.get().into(), is_whole: events.len() == 1, parts }
    };
    (events.iter().map(frame).collect(), used)
}

/// Merges `patch` into `fields`, and reads only those that it names.
fn apply(fields: &mut BTreeMap<String, Box<RawValue>>, patch: &Map<String, Value>) -> Option<()> {
    let named = patch.keys().filter_map(|name| fields.remove_entry(name));
    let read =
        |(name, raw): (String, Box<RawValue>)| Some((name, serde_json::from_str(raw.get()).ok()?));
    let mut changed = Value::Object(named.filter_map(read).collect());
    merge(&mut changed, patch);
    for (name, value) in changed.as_object()? {
        fields.insert(name.clone(), to_raw_value(value).ok()?);
    }
    Some(())
}
