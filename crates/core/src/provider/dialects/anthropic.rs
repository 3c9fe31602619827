//! Anthropic's messages.

use llm_batcher_base::api::Api;
use llm_batcher_base::config::Tier;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{Decoder, Dialect, Flow};
use crate::api_call::ToolCall;
use crate::attachment::Attachment;
use crate::policy::optional::Optional;
use crate::policy::spending::Service;
use crate::policy::usage::Usage;
use crate::provider::{
    Call, Endpoint, Extras, Failure, ModelRun, Piece, cache, count, ending, text,
};

/// The version that imitators know too, and under which `temperature` is still accepted.
const VERSION: &str = "2023-06-01";
pub const MOST_UNIONS: u32 = 16;

#[derive(Debug)]
pub struct Anthropic;

impl Dialect for Anthropic {
    fn home(&self) -> (&'static str, &'static str) {
        ("https://api.anthropic.com/v1", Api::Messages.path())
    }

    fn sign(&self, request: RequestBuilder, endpoint: &Endpoint) -> RequestBuilder {
        super::key_header(request, "x-api-key", endpoint).header("anthropic-version", VERSION)
    }

    fn body(&self, endpoint: &Endpoint, call: &Call) -> Value {
        let (system, mut turns) = cache::marked(endpoint, call, Some(cache::Mark::anthropic()));
        call.attach(&mut turns, attached);
        let mut body = json!({
            "model": endpoint.model,
            "max_tokens": call.output_cap,
            "stream": call.has(Optional::Streaming),
            "messages": turns,
        });
        if let Some(system) = system {
            body["system"] = system;
        }
        if let Some(schema) = &call.schema {
            body["output_config"] = json!({"format": {"type": "json_schema", "schema": schema}});
        }

        if let Some(effort) = &endpoint.reasoning_effort {
            body["output_config"]["effort"] = effort.as_str().into();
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
        &[Api::Messages]
    }

    fn tiers(&self) -> &'static [Tier] {
        &[Tier::Batch]
    }

    fn most_unions(&self, _: &str) -> u32 {
        MOST_UNIONS
    }

    fn refuses_temperature(&self, _: &str, field: &dyn Fn(&str) -> Value) -> bool {
        !field("top_p").is_null()
    }
}

fn attached(attachment: &Attachment) -> Value {
    let Attachment { media, base64, .. } = attachment;
    let source = json!({"type": "base64", "media_type": media.media_type(), "data": **base64});
    json!({"type": if media.is_pdf() { "document" } else { "image" }, "source": source})
}

#[derive(Default)]
pub struct Stream {
    /// The fields of its usage. Counts are cumulative, so each replaces the last.
    reported: Value,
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
    fn count(&mut self, more: &Value, piece: &mut dyn FnMut(Piece)) {
        for (name, value) in more.as_object().into_iter().flatten() {
            if !value.is_null() && value.as_f64() != Some(0.0) {
                self.reported[name] = value.clone();
            }
        }
        let (reported, own) = (&self.reported, run(&self.reported));
        if own.usage.input == 0.0 {
            return;
        }
        piece(Piece::Usage(own.usage));
        if let Some(speed) = reported["speed"].as_str() {
            piece(Piece::Service(Service::named(speed)));
        }
        piece(Piece::Extras(Extras {
            runs: runs(own, &reported["iterations"]),
            web_searches: count(&reported["server_tool_use"]["web_search_requests"]).unwrap_or(0.0),
            stated_usd: super::openai::stated_usd(reported),
            ..Extras::default()
        }));
    }

    fn stop(&mut self, reason: Option<&str>, piece: &mut dyn FnMut(Piece)) {
        let Some(reason) = reason.filter(|_| !self.ended) else { return };
        self.ended = true;
        if reason == "schema_enforcement_failed" {
            piece(Piece::Whole(0, String::new()));
        }
        piece(Piece::End(0, ending::of(reason)));
    }
}

/// Reads a usage, or one of its iterations.
fn run(reported: &Value) -> ModelRun {
    let tokens = |pointer| reported.pointer(pointer).and_then(count).unwrap_or(0.0);
    let (cached, written) =
        (tokens("/cache_read_input_tokens"), tokens("/cache_creation_input_tokens"));
    ModelRun {
        model: reported["model"].as_str().map(String::from),
        usage: Usage {
            input: tokens("/input_tokens") + cached + written,
            cached,
            written,
            output: tokens("/output_tokens"),
            reasoning: tokens("/output_tokens_details/thinking_tokens"),
        },
        written_for_an_hour: tokens("/cache_creation/ephemeral_1h_input_tokens"),
    }
}

/// The `total` sums only the iterations that wrote the message. Compaction and advisors come on top.
fn runs(total: ModelRun, iterations: &Value) -> Vec<ModelRun> {
    let is_in_total = |it: &&Value| it["type"] == "message" || it["type"] == "fallback_message";
    let (messages, others): (Vec<_>, Vec<_>) =
        iterations.as_array().into_iter().flatten().partition(is_in_total);
    let mut runs: Vec<ModelRun> = messages.into_iter().map(run).collect();
    if runs.iter().map(|run| run.usage.tokens()).sum::<f64>() < total.usage.tokens() {
        runs = vec![total];
    }
    runs.extend(others.into_iter().map(run));
    runs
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
            piece(Piece::ToolCall(ToolCall { index, id, name, arguments, ..ToolCall::default() }));
        }
        _ => {}
    }
    if let Some(text) = block["text"].as_str().filter(|text| !text.is_empty()) {
        piece(Piece::Text(0, text.into()));
    }
}
