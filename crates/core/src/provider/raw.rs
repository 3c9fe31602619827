//! A request whose body a caller wrote. Its fields pass byte for byte, but for the few that the
//! batcher must set.

use std::collections::BTreeMap;

use llm_batcher_base::api::Api;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::{Endpoint, merge, openai};
use crate::api_call::Raw;
use crate::policy::dialect::{Omitted, Optional};
use crate::policy::packing::{Cap, Size};

/// What is planned for an image or a file, which is about the most that an image takes. Its length in
/// base64 says little, and the provider's count replaces this.
const MEDIA_TOKENS: u32 = 1_600;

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
    /// `None` if `body` is not a JSON object.
    pub fn new(
        raw: &'a Raw,
        body: &str,
        endpoint: &Endpoint,
        cap: Cap,
        omitted: &Omitted,
    ) -> Option<Self> {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(body).ok()?;
        let given =
            |name: &str| fields.get(name).and_then(|it| serde_json::from_str(it.get()).ok());
        let lacks = |name: &str| given(name).as_ref().is_none_or(Value::is_null);
        let (api, streams) = (raw.api, given("stream") == Some(Value::Bool(true)));
        let (mut patch, mut added) = (json!({"model": endpoint.model}), Omitted::new());

        // Anthropic insists on a cap. Elsewhere one is set only for a caller or a budget.
        if (cap.is_bound || api == Api::Messages) && api.cap_fields().iter().all(|it| lacks(it)) {
            let choices = given("n").and_then(|n| n.as_u64()).unwrap_or(1).max(1);
            let each = (u64::from(cap.total) / choices).max(1);
            if api == Api::Chat {
                patch[openai::cap_field(endpoint, omitted)] = each.into();
                added.insert(Optional::CapName);
            } else if let Some(field) = api.cap_fields().first() {
                patch[field] = each.into();
            }
        }
        let has_usage = given("stream_options").is_some_and(|it| it["include_usage"] == true);
        if api == Api::Chat && streams && !has_usage && !omitted.contains(&Optional::StreamUsage) {
            patch["stream_options"] = json!({"include_usage": true});
            added.insert(Optional::StreamUsage);
        }
        // The provider's settings are written for its own API.
        if api == endpoint.api() {
            if let Some(temperature) = endpoint.temperature.filter(|_| lacks("temperature")) {
                patch["temperature"] = temperature.into();
            }
            let effort = endpoint.reasoning_effort.as_deref();
            if api == Api::Chat && effort.is_some() && lacks("reasoning_effort") {
                patch["reasoning_effort"] = effort.into();
            }
            let has_effort = given("output_config").is_some_and(|it| !it["effort"].is_null());
            if api == Api::Messages && effort.is_some() && !has_effort {
                patch["output_config"] = json!({"effort": effort});
            }
        }
        apply(&mut fields, patch.as_object()?)?;
        if api == endpoint.api() {
            apply(&mut fields, &endpoint.extra_body)?;
        }
        Some(Self { raw, body: serde_json::to_string(&fields).ok()?, streams, added })
    }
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

/// About how much input `body` is. Only its text counts as characters.
pub fn size(body: &str) -> Size {
    serde_json::from_str(body).map_or_else(|_| Size::of(body), |body| size_of(&body))
}

fn size_of(value: &Value) -> Size {
    match value {
        Value::String(text) => Size::of(text),
        // The input of an embedding can be a list of tokens.
        Value::Number(_) => Size { tokens: 1, characters: 0 },
        Value::Array(items) => items.iter().map(size_of).sum(),
        Value::Object(_) if is_media(value) => Size { tokens: MEDIA_TOKENS, characters: 0 },
        // A tool's arguments are text to the model, whatever they look like.
        Value::Object(_) if value["type"] == "tool_use" => Size::of(&value.to_string()),
        Value::Object(fields) => fields.values().map(size_of).sum(),
        Value::Null | Value::Bool(_) => Size::default(),
    }
}

fn is_media(part: &Value) -> bool {
    match part["type"].as_str() {
        Some("image_url" | "input_image" | "image" | "file" | "input_file" | "input_audio") => true,
        Some("document") => part["source"]["type"] == "base64",
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_counts_the_same_at_any_length_and_tokens_count_one_each() {
        let image = |bytes| json!({"type": "input_image", "image_url": "data:;base64,".to_owned() + &"A1".repeat(bytes)});
        assert_eq!(size(&image(10).to_string()), size(&image(1 << 20).to_string()));
        assert!(size(&json!({"content": image(5_000)["image_url"]}).to_string()).tokens > 5_000);
        assert_eq!(size(r#"{"input": [[101, 7592], [102]]}"#).tokens, 3);
    }
}
