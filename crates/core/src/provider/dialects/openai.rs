//! OpenAI's chat completions, and the servers that imitate them.

use llm_batcher_base::api::Api;
use llm_batcher_base::config::Tier;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Decoder, Dialect, Flow};
use crate::api_call::ToolCall;
use crate::attachment::Attachment;
use crate::consolidation::schema::{Keywords, is_strict};
use crate::policy::optional::{Omitted, Optional};
use crate::policy::spending::Service;
use crate::policy::usage::Usage;
use crate::provider::cache::Mark;
use crate::provider::endpoint::Vendor;
use crate::provider::{Call, End, Endpoint, Extras, Failure, Piece, cache, count, ending, text};

#[derive(Debug)]
pub struct OpenAi;

impl Dialect for OpenAi {
    fn home(&self) -> (&'static str, &'static str) {
        ("https://api.openai.com/v1", Api::Chat.path())
    }

    fn sign(&self, request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
        match endpoint.vendor {
            Vendor::Azure => super::key_header(request, "api-key", endpoint),
            _ => super::bearer(request, endpoint),
        }
    }

    fn body(&self, endpoint: &Endpoint, call: &Call) -> Value {
        let is_azure_v1 = endpoint.url.path().contains("/openai/v1/");
        let marks_cache = (endpoint.vendor == Vendor::OpenAi || is_azure_v1)
            && call.has(Optional::CacheMarks)
            && pays_for_cache_writes(&endpoint.model);
        let mark = match endpoint.vendor {
            _ if marks_cache => Some(Mark::openai()),
            Vendor::OpenRouter if endpoint.model.starts_with("anthropic/") => {
                Some(Mark::anthropic())
            }
            _ => None,
        };
        let (system, mut turns) = cache::marked(endpoint, call, mark);
        call.attach(&mut turns, attached);
        let system = system.map(|content| json!({"role": "system", "content": content}));
        let messages: Vec<Value> = system.into_iter().chain(turns).collect();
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

        if let Some(effort) = endpoint.effort_beside(|name| call.settings.get(name).cloned()) {
            body["reasoning_effort"] = effort.into();
        }
        if let Some(temperature) = call.temperature {
            body["temperature"] = temperature.into();
        }
        body
    }

    fn decoder(&self, _: &Call) -> Box<dyn Decoder> {
        Box::new(Stream::default())
    }

    fn apis(&self) -> &'static [Api] {
        &[Api::Chat, Api::Responses, Api::Embeddings]
    }

    fn tiers(&self) -> &'static [Tier] {
        &[Tier::Flex, Tier::Batch]
    }

    fn uploads_batches(&self) -> bool {
        true
    }

    fn keywords(&self, endpoint: &Endpoint) -> Keywords {
        // Claude is Claude behind any gateway.
        if endpoint.model.contains("claude") || endpoint.vendor == Vendor::Azure {
            Keywords::Structure
        } else {
            Keywords::Bounds
        }
    }

    fn refuses_temperature(&self, model: &str, field: &dyn Fn(&str) -> Value) -> bool {
        reasons(model) && field("reasoning_effort").as_str().is_some_and(|effort| effort != "none")
    }
}

fn attached(attachment: &Attachment) -> Value {
    let url = attachment.data_url();
    match attachment.media.is_pdf() {
        true => json!({"type": "file", "file": {"filename": "document.pdf", "file_data": url}}),
        false => json!({"type": "image_url", "image_url": {"url": url}}),
    }
}

/// From gpt-5.6 on.
fn pays_for_cache_writes(model: &str) -> bool {
    let version =
        model.strip_prefix("gpt-").and_then(|rest| rest.split('-').next()).unwrap_or_default();
    let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
    major.parse::<u32>().ok().zip(minor.parse::<u32>().ok()) >= Some((5, 6))
}

/// Whether it is one of OpenAI's reasoning models.
fn reasons(model: &str) -> bool {
    matches!(model.as_bytes(), [b'o', b'1'..=b'9', ..] | [b'g', b'p', b't', b'-', b'5'..=b'9', ..])
}

/// OpenAI's reasoning models reject the old name, even behind a gateway. Ollama ignores the new.
pub fn cap_field(endpoint: &Endpoint, omitted: &Omitted) -> &'static str {
    if (endpoint.vendor == Vendor::Other && !reasons(&endpoint.model))
        != omitted.contains(&Optional::CapName)
    {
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
        if let Some(name) = chunk.service_tier.as_str() {
            piece(Piece::Service(Service::named(name)));
        }
        if let Some(usage) = usage(&chunk.usage).or_else(|| usage(&chunk.x_groq["usage"])) {
            piece(Piece::Usage(usage));
            piece(Piece::Extras(Extras {
                web_searches: count(&chunk.usage["server_tool_use"]["web_search_requests"])
                    .unwrap_or(0.0),
                stated_usd: stated_usd(&chunk.usage),
                ..Extras::default()
            }));
        }
        if let Some(error) =
            [&chunk.error, &chunk.x_groq["error"]].into_iter().find(|error| !error.is_null())
        {
            return Err(Failure::reported(None, error));
        }
        let Some(choice) = chunk.choices.into_iter().flatten().next() else {
            return Ok(Flow::More);
        };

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
                let signature = text(&call["extra_content"]["google"]["thought_signature"]);
                piece(Piece::ToolCall(ToolCall { index, id, name, arguments, signature }));
            }
            if let Some(refusal) = message.refusal.filter(|text| !text.is_empty()) {
                piece(Piece::Refusal(refusal));
                self.end(End::Failed(Failure::declined()), piece);
            }
        }
        // Usage follows the finish reason, so the stream is read on.
        if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
            self.end(ending::of(&reason), piece);
        }
        Ok(Flow::More)
    }
}

/// OpenRouter's `cost`. With the user's own key for the model, that is only OpenRouter's fee.
pub(super) fn stated_usd(usage: &Value) -> Option<f64> {
    let upstream = count(&usage["cost_details"]["upstream_inference_cost"]);
    let own_key = upstream.filter(|_| usage["is_byok"] == true).unwrap_or(0.0);
    Some(count(&usage["cost"])? + own_key).filter(|usd| *usd > 0.0)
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
