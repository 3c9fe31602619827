//! Anthropic's messages.

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{Call, Class, Decoder, End, Endpoint, Failure, Flow, Piece, cache, count, text};
use crate::api_call::ToolCall;
use crate::policy::dialect::Optional;
use crate::policy::savings::Usage;

/// The version that imitators know too, and under which `temperature` is still accepted.
const VERSION: &str = "2023-06-01";

pub fn sign(request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
    super::key_header(request, "x-api-key", endpoint).header("anthropic-version", VERSION)
}

pub fn body(endpoint: &Endpoint, call: &Call) -> Value {
    let prompt = &call.prompts[0];
    let mut body = json!({
        "model": endpoint.model,
        "max_tokens": call.output_cap,
        "stream": call.has(Optional::Streaming),
        "messages": prompt.messages().collect::<Value>(),
    });
    match cache::marked(endpoint, call, "cache_control", &json!({"type": "ephemeral"})) {
        Some(blocks) => body["system"] = blocks.into(),
        None if prompt.instructions().trim().is_empty() => {}
        None => body["system"] = prompt.instructions().into(),
    }
    if let Some(schema) = &call.schema {
        body["output_config"] = json!({"format": {"type": "json_schema", "schema": schema}});
    }
    if let Some(temperature) = endpoint.temperature {
        body["temperature"] = temperature.into();
    }
    if let Some(effort) = &endpoint.reasoning_effort {
        body["output_config"]["effort"] = effort.as_str().into();
    }
    body
}

#[derive(Default)]
pub struct Stream {
    /// Input that was neither read from the cache nor written to it.
    fresh: f64,
    usage: Usage,
    ended: bool,
}

impl Decoder for Stream {
    fn decode(&mut self, event: &[u8], piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure> {
        if event == b"[DONE]" {
            return Ok(Flow::Done);
        }
        let event: Value = super::parse(event)?;
        if !event["error"].is_null() {
            return Err(Failure::reported(None, &event["error"]));
        }
        let index = event["index"].as_u64().unwrap_or(0);
        match event["type"].as_str().unwrap_or_default() {
            "message_start" => self.count(&event["message"]["usage"], piece),
            "content_block_start" => block(index, &event["content_block"], piece),
            "content_block_delta" => block(index, &event["delta"], piece),
            "message_delta" => {
                self.count(&event["usage"], piece);
                self.stop(event["delta"]["stop_reason"].as_str(), piece);
            }
            "message_stop" => {
                self.stop(Some("end_turn"), piece);
                return Ok(Flow::Done);
            }
            // A reply that was not streamed.
            "message" => {
                let blocks = event["content"].as_array().into_iter().flatten();
                (0..).zip(blocks).for_each(|(index, whole)| block(index, whole, piece));
                self.count(&event["usage"], piece);
                self.stop(event["stop_reason"].as_str(), piece);
            }
            _ => {}
        }
        Ok(Flow::More)
    }
}

impl Stream {
    /// Counts are cumulative, so each replaces the last.
    fn count(&mut self, reported: &Value, piece: &mut dyn FnMut(Piece)) {
        for (name, total) in [
            ("input_tokens", &mut self.fresh),
            ("cache_read_input_tokens", &mut self.usage.cached),
            ("cache_creation_input_tokens", &mut self.usage.written),
            ("output_tokens", &mut self.usage.output),
        ] {
            *total = count(&reported[name]).filter(|count| *count > 0.0).unwrap_or(*total);
        }
        let thinking = count(&reported["output_tokens_details"]["thinking_tokens"]);
        self.usage.reasoning = thinking.unwrap_or(self.usage.reasoning);
        self.usage.input = self.fresh + self.usage.cached + self.usage.written;
        if self.usage.input > 0.0 {
            piece(Piece::Usage(self.usage));
        }
    }

    fn stop(&mut self, reason: Option<&str>, piece: &mut dyn FnMut(Piece)) {
        let Some(reason) = reason.filter(|_| !self.ended) else { return };
        self.ended = true;
        let end = match reason {
            "max_tokens" | "model_context_window_exceeded" => End::CutOff,
            "refusal" => End::Failed(Failure::declined()),
            "schema_enforcement_failed" => {
                piece(Piece::Whole(0, String::new()));
                End::Failed(Failure::new(Class::Server, "it could not enforce the schema"))
            }
            _ => End::Stopped,
        };
        piece(Piece::End(0, end));
    }
}

/// Reads a block of content, or more of one. Thinking comes under other names, and is left out.
fn block(index: u64, block: &Value, piece: &mut dyn FnMut(Piece)) {
    match block["type"].as_str() {
        Some("thinking" | "redacted_thinking") => piece(Piece::Reasoning),
        Some("tool_use" | "input_json_delta") => {
            let [id, name, more] = ["id", "name", "partial_json"].map(|key| text(&block[key]));
            // In a stream the input starts as an empty object, which is no part of what follows.
            let whole = block["input"].as_object().filter(|input| !input.is_empty());
            let arguments = whole.map_or(more, |_| block["input"].to_string());
            piece(Piece::ToolCall(ToolCall { index, id, name, arguments }));
        }
        _ => {}
    }
    if let Some(text) = block["text"].as_str().filter(|text| !text.is_empty()) {
        piece(Piece::Text(0, text.into()));
    }
}
