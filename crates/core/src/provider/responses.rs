//! OpenAI's responses. Only raw requests use them.

use serde_json::Value;

use super::{Decoder, End, Failure, Flow, Piece, count, text};
use crate::api_call::ToolCall;
use crate::policy::savings::Usage;

pub struct Stream;

impl Decoder for Stream {
    fn decode(&mut self, event: &[u8], piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure> {
        if event == b"[DONE]" {
            return Ok(Flow::Done);
        }
        let event: Value = super::parse(event)?;
        if !event["error"].is_null() {
            return Err(Failure::reported(None, &event["error"]));
        }
        match event["type"].as_str() {
            Some("error") => return Err(Failure::reported(None, &event)),
            Some("response.output_text.delta") => piece(Piece::Text(0, text(&event["delta"]))),
            Some("response.output_item.done") => {
                tool_call(event["output_index"].as_u64().unwrap_or(0), &event["item"], piece);
            }
            Some("response.completed" | "response.incomplete" | "response.failed") => {
                return end(&event["response"], piece);
            }
            // A reply that was not streamed.
            None if event["output"].is_array() => {
                for (index, item) in (0..).zip(event["output"].as_array().into_iter().flatten()) {
                    let parts = item["content"].as_array().into_iter().flatten();
                    parts
                        .filter(|part| part["type"] == "output_text")
                        .for_each(|part| piece(Piece::Text(0, text(&part["text"]))));
                    tool_call(index, item, piece);
                }
                return end(&event, piece);
            }
            _ => {}
        }
        Ok(Flow::More)
    }
}

fn tool_call(index: u64, item: &Value, piece: &mut dyn FnMut(Piece)) {
    if item["type"] == "function_call" {
        let [id, name, arguments] = ["call_id", "name", "arguments"].map(|key| text(&item[key]));
        piece(Piece::ToolCall(ToolCall { index, id, name, arguments }));
    }
}

fn end(response: &Value, piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure> {
    let figure = |pointer| response.pointer(pointer).and_then(count);
    if let Some(input) = figure("/usage/input_tokens").filter(|input| *input > 0.0) {
        let [cached, written, output, reasoning] = [
            "/usage/input_tokens_details/cached_tokens",
            "/usage/input_tokens_details/cache_write_tokens",
            "/usage/output_tokens",
            "/usage/output_tokens_details/reasoning_tokens",
        ]
        .map(|pointer| figure(pointer).unwrap_or(0.0));
        piece(Piece::Usage(Usage { input, cached, written, output, reasoning }));
    }
    super::openai::tier(&response["service_tier"])
        .into_iter()
        .for_each(|tier| piece(Piece::Tier(tier)));
    let end = match response["incomplete_details"]["reason"].as_str() {
        _ if response["status"] == "failed" => {
            return Err(Failure::reported(None, &response["error"]));
        }
        Some("content_filter") => End::Failed(Failure::declined()),
        Some(_) => End::CutOff,
        None => End::Stopped,
    };
    piece(Piece::End(0, end));
    Ok(Flow::Done)
}
