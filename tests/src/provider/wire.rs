//! How each kind of provider frames a model's output.

use serde_json::{Value, json};

use super::reply::Details;
use super::{Ending, Usage};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wire {
    OpenAi,
    Anthropic,
    LlmBatch,
}

/// One server-sent event.
pub fn sse(data: &Value) -> String {
    format!("data: {data}\n\n")
}

/// Anthropic repeats each event's type as its name.
fn named(data: Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap(), sse(&data))
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> String {
    sse(&json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}))
}

/// Its `input_tokens` are only those that the cache had no part in.
fn anthropic_usage(usage: Usage, Details { cached, written, .. }: Details) -> Value {
    json!({"input_tokens": usage.input - cached - written, "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written, "output_tokens": usage.output})
}

impl Wire {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::OpenAi => "/v1/chat/completions",
            Self::Anthropic => "/v1/messages",
            Self::LlmBatch => "/v1/llm/batch",
        }
    }

    pub(super) fn opening(self, usage: Option<Usage>, details: Details) -> String {
        match self {
            Self::OpenAi => chunk(json!({"role": "assistant", "content": null}), None),
            Self::Anthropic => {
                let usage =
                    usage.map(|usage| anthropic_usage(Usage { output: 1, ..usage }, details));
                let message = json!({"role": "assistant", "content": [], "usage": usage});
                let block = json!({"type": "text", "text": ""});
                named(json!({"type": "message_start", "message": message}))
                    + &named(
                        json!({"type": "content_block_start", "index": 0, "content_block": block}),
                    )
                    + &named(json!({"type": "ping"}))
            }
            Self::LlmBatch => ": open\n\n".into(),
        }
    }

    /// The event that carries `text`.
    pub fn delta(self, text: &str) -> String {
        match self {
            Self::OpenAi => chunk(json!({"content": text}), None),
            Self::Anthropic => {
                let delta = json!({"type": "text_delta", "text": text});
                named(json!({"type": "content_block_delta", "index": 0, "delta": delta}))
            }
            Self::LlmBatch => panic!("llm-batch deltas name their request: use Reply::events"),
        }
    }

    pub(super) fn closing(self, ending: Ending, usage: Option<Usage>, details: Details) -> String {
        let (finish_reason, stop_reason) = match ending {
            Ending::Length => ("length", "max_tokens"),
            Ending::Blocked => ("content_filter", "refusal"),
            _ => ("stop", "end_turn"),
        };
        match self {
            Self::OpenAi => {
                let usage = usage.map(|usage| {
                    let usage =
                        json!({"prompt_tokens": usage.input, "completion_tokens": usage.output,
                        "prompt_tokens_details": {"cached_tokens": details.cached},
                        "completion_tokens_details": {"reasoning_tokens": details.reasoning}});
                    sse(&json!({"choices": [], "usage": usage}))
                });
                chunk(json!({}), Some(finish_reason))
                    + &usage.unwrap_or_default()
                    + "data: [DONE]\n\n"
            }
            Self::Anthropic => {
                // The counts are cumulative, so the input is given a second time.
                let usage = usage.map(|usage| anthropic_usage(usage, details));
                let delta = json!({"stop_reason": stop_reason});
                named(json!({"type": "content_block_stop", "index": 0}))
                    + &named(json!({"type": "message_delta", "delta": delta, "usage": usage}))
                    + &named(json!({"type": "message_stop"}))
            }
            Self::LlmBatch => ": closed\n\n".into(),
        }
    }
}
