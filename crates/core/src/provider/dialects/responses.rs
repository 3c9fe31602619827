//! OpenAI's responses. Only raw requests use them.

use serde_json::Value;

use super::{Decoder, Flow};
use crate::api_call::ToolCall;
use crate::policy::spending::Service;
use crate::policy::usage::Usage;
use crate::provider::{End, Extras, Failure, ModelRun, Piece, count, ending, text};

/// What the tool `image_generation` uses unless it names a model.
const USUAL_IMAGE_MODEL: &str = "gpt-image-1";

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
        piece(Piece::ToolCall(ToolCall { index, id, name, arguments, ..ToolCall::default() }));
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
        let usage = Usage { input, cached, written, output, reasoning };
        piece(Piece::Usage(usage));
        piece(Piece::Extras(extras(response, usage)));
    }
    if let Some(name) = response["service_tier"].as_str() {
        piece(Piece::Service(Service::named(name)));
    }
    let end = match response["incomplete_details"]["reason"].as_str() {
        _ if response["status"] == "failed" => {
            return Err(Failure::reported(None, &response["error"]));
        }
        Some(reason) => ending::of(reason),
        None => End::Stopped,
    };
    piece(Piece::End(0, end));
    Ok(Flow::Done)
}

fn extras(response: &Value, usage: Usage) -> Extras {
    let of_type = |list: &str, kind: &'static str| {
        response[list].as_array().into_iter().flatten().filter(move |it| it["type"] == kind)
    };
    let calls = |kind| of_type("output", kind).count() as f64;
    let tools = &response["tool_usage"];
    let [input, output] = ["input_tokens", "output_tokens"]
        .map(|name| count(&tools["image_gen"][name]).unwrap_or(0.0));
    let image_model = of_type("tools", "image_generation").find_map(|tool| tool["model"].as_str());
    let images = ModelRun {
        model: Some(image_model.unwrap_or(USUAL_IMAGE_MODEL).into()),
        ..ModelRun::of(Usage { input, output, ..Usage::default() })
    };
    Extras {
        runs: if output > 0.0 { vec![ModelRun::of(usage), images] } else { Vec::new() },
        web_searches: count(&tools["web_search"]["num_requests"])
            .unwrap_or(calls("web_search_call")),
        file_searches: calls("file_search_call"),
        stated_usd: super::openai::stated_usd(&response["usage"]),
    }
}
