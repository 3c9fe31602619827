//! OpenAI's chat completions, and the servers that imitate them.

use llm_batcher_base::config::Tier;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoint::Vendor;
use super::{Call, Class, Decoder, End, Endpoint, Failure, Flow, Piece, cache, count, text};
use crate::api_call::ToolCall;
use crate::consolidation::schema::is_strict;
use crate::policy::dialect::{Omitted, Optional};
use crate::policy::savings::Usage;

pub fn sign(request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
    match endpoint.vendor {
        Vendor::Azure => super::key_header(request, "api-key", endpoint),
        _ => super::bearer(request, endpoint),
    }
}

pub fn body(endpoint: &Endpoint, call: &Call) -> Value {
    let prompt = &call.prompts[0];
    let is_azure_v1 = endpoint.url.path().contains("/openai/v1/");
    let marks_cache = (endpoint.vendor == Vendor::OpenAi || is_azure_v1)
        && call.has(Optional::CacheMarks)
        && pays_for_cache_writes(&endpoint.model);
    let marked = match endpoint.vendor {
        _ if marks_cache => {
            cache::marked(endpoint, call, "prompt_cache_breakpoint", &json!({"mode": "explicit"}))
        }
        Vendor::OpenRouter if endpoint.model.starts_with("anthropic/") => {
            cache::marked(endpoint, call, "cache_control", &json!({"type": "ephemeral"}))
        }
        _ => None,
    };
    let system = marked
        .map(Value::from)
        .or_else(|| Some(prompt.instructions()).filter(|text| !text.is_empty()).map(Value::from));
    let messages: Vec<Value> = system
        .map(|text| json!({"role": "system", "content": text}))
        .into_iter()
        .chain(prompt.messages())
        .collect();
    let mut body = json!({"model": endpoint.model});
    if call.has(Optional::Streaming) {
        body["stream"] = true.into();
    }
    if call.has(Optional::Streaming) && call.has(Optional::StreamUsage) {
        body["stream_options"] = json!({"include_usage": true});
    }
    body["messages"] = messages.into();
    body[cap_field(endpoint, &call.omitted)] = call.output_cap.into();
    if marks_cache {
        // Otherwise tasks that never recur would be written to the cache, at a premium.
        body["prompt_cache_options"] = json!({"mode": "explicit"});
    }
    if let Some(schema) = &call.schema {
        let format = json!({"name": "answers", "strict": is_strict(schema), "schema": schema});
        body["response_format"] = json!({"type": "json_schema", "json_schema": format});
    }
    if let Some(temperature) = endpoint.temperature {
        body["temperature"] = temperature.into();
    }
    if let Some(effort) = &endpoint.reasoning_effort {
        body["reasoning_effort"] = effort.as_str().into();
    }
    body
}

/// From gpt-5.6 on.
fn pays_for_cache_writes(model: &str) -> bool {
    let version =
        model.strip_prefix("gpt-").and_then(|rest| rest.split('-').next()).unwrap_or_default();
    let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
    major.parse::<u32>().ok().zip(minor.parse::<u32>().ok()) >= Some((5, 6))
}

/// OpenAI's reasoning models reject the old name, even behind a gateway. Ollama ignores the new.
pub fn cap_field(endpoint: &Endpoint, omitted: &Omitted) -> &'static str {
    let reasons = matches!(
        endpoint.model.as_bytes(),
        [b'o', b'1'..=b'9', ..] | [b'g', b'p', b't', b'-', b'5'..=b'9', ..]
    );
    if (endpoint.vendor == Vendor::Other && !reasons) != omitted.contains(&Optional::CapName) {
        "max_tokens"
    } else {
        "max_completion_tokens"
    }
}

/// Every field may be absent or null.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Value,
    error: Value,
    x_groq: Value,
    service_tier: Value,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Message>,
    message: Option<Message>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Message {
    /// Text; or from Mistral, a list of parts.
    #[serde(default)]
    content: Value,
    refusal: Option<String>,
    /// Servers differ in the name, and some send both.
    #[serde(default)]
    reasoning: Value,
    #[serde(default)]
    reasoning_content: Value,
    #[serde(default)]
    tool_calls: Value,
}

fn content(content: Value, piece: &mut dyn FnMut(Piece)) {
    match content {
        Value::String(text) if !text.is_empty() => piece(Piece::Text(0, text)),
        Value::Array(parts) => parts.into_iter().for_each(|part| self::content(part, piece)),
        Value::Object(mut part) => match part.get("type").and_then(Value::as_str) {
            Some("text") => self::content(part.remove("text").unwrap_or_default(), piece),
            Some("thinking") => piece(Piece::Reasoning),
            _ => {}
        },
        _ => {}
    }
}

#[derive(Default)]
pub struct Stream {
    ended: bool,
    tier: Tier,
}

impl Stream {
    fn end(&mut self, end: End, piece: &mut dyn FnMut(Piece)) {
        if !std::mem::replace(&mut self.ended, true) {
            piece(Piece::End(0, end));
        }
    }
}

impl Decoder for Stream {
    fn decode(&mut self, event: &[u8], piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure> {
        if event == b"[DONE]" {
            self.end(End::Stopped, piece);
            return Ok(Flow::Done);
        }
        let chunk = super::parse::<Option<Chunk>>(event)?.unwrap_or_default();
        if let Some(tier) = tier(&chunk.service_tier).filter(|tier| *tier != self.tier) {
            self.tier = tier;
            piece(Piece::Tier(tier));
        }
        if let Some(usage) = usage(&chunk.usage).or_else(|| usage(&chunk.x_groq["usage"])) {
            piece(Piece::Usage(usage));
        }
        if let Some(error) =
            [&chunk.error, &chunk.x_groq["error"]].into_iter().find(|error| !error.is_null())
        {
            return Err(Failure::reported(None, error));
        }
        let Some(choice) = chunk.choices.into_iter().flatten().next() else {
            return Ok(Flow::More);
        };
        let blocked = || End::Failed(Failure::declined());
        if let Some(message) = choice.delta.or(choice.message) {
            let is_text = |field: &Value| field.as_str().is_some_and(|text| !text.is_empty());
            if is_text(&message.reasoning) || is_text(&message.reasoning_content) {
                piece(Piece::Reasoning);
            }
            content(message.content, piece);
            for (place, call) in (0..).zip(message.tool_calls.as_array().into_iter().flatten()) {
                let [name, arguments] =
                    ["name", "arguments"].map(|key| text(&call["function"][key]));
                let (index, id) = (call["index"].as_u64().unwrap_or(place), text(&call["id"]));
                piece(Piece::ToolCall(ToolCall { index, id, name, arguments }));
            }
            if let Some(refusal) = message.refusal.filter(|text| !text.is_empty()) {
                piece(Piece::Refusal(refusal));
                self.end(blocked(), piece);
            }
        }
        // Usage follows the finish reason, so the stream is read on.
        match choice.finish_reason.as_deref() {
            None | Some("") => {}
            Some("length") => self.end(End::CutOff, piece),
            Some("content_filter") => self.end(blocked(), piece),
            Some(reason @ ("error" | "abort" | "insufficient_system_resource")) => {
                self.end(
                    End::Failed(Failure::new(Class::Server, format!("finish reason `{reason}`"))),
                    piece,
                );
            }
            Some(_) => self.end(End::Stopped, piece),
        }
        Ok(Flow::More)
    }
}

pub(super) fn tier(name: &Value) -> Option<Tier> {
    name.as_str().map(|name| if name == "flex" { Tier::Flex } else { Tier::Standard })
}

fn usage(usage: &Value) -> Option<Usage> {
    let details = &usage["prompt_tokens_details"];
    let input = count(&usage["prompt_tokens"]).filter(|input| *input > 0.0)?;
    let shown = count(&usage["completion_tokens"]).unwrap_or(0.0);
    // Some providers count thinking in the total alone.
    let hidden =
        count(&usage["total_tokens"]).map_or(0.0, |total| (total - input - shown).max(0.0));
    Some(Usage {
        input,
        cached: count(&details["cached_tokens"])
            .or(count(&usage["prompt_cache_hit_tokens"]))
            .unwrap_or(0.0),
        written: count(&details["cache_write_tokens"]).unwrap_or(0.0),
        output: shown + hidden,
        reasoning: count(&usage["completion_tokens_details"]["reasoning_tokens"]).unwrap_or(hidden),
    })
}
