//! How each kind of provider frames a model's output.

use serde_json::{Value, json};

use super::reply::{Details, ToolCall};
use super::{Ending, Usage};
use crate::merge;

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
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    sse(&completion("chat.completion.chunk", json!([choice]), Value::Null))
}

fn completion(object: &str, choices: Value, usage: Value) -> Value {
    json!({"id": "chatcmpl-1", "object": object, "created": 1, "model": "scripted",
        "choices": choices, "usage": usage})
}

fn message(content: Value, stop_reason: Option<&str>, usage: Option<Value>) -> Value {
    json!({"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted",
        "content": content, "stop_reason": stop_reason, "stop_sequence": null, "usage": usage})
}

fn openai_usage(Usage { input, output }: Usage, details: Details) -> Value {
    json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
        "prompt_tokens_details": {"cached_tokens": details.cached},
        "completion_tokens_details": {"reasoning_tokens": details.reasoning}})
}

fn function_call(ToolCall { index, name, .. }: &ToolCall, arguments: &str) -> Value {
    json!({"index": index, "id": format!("call_{index}"), "type": "function",
        "function": {"name": name, "arguments": arguments}})
}

fn tool_use(ToolCall { index, name, .. }: &ToolCall, input: &Value) -> Value {
    json!({"type": "tool_use", "id": format!("toolu_{index}"), "name": name, "input": input})
}

/// As OpenAI and as Anthropic name it.
fn reasons(ending: Ending) -> (&'static str, &'static str) {
    match ending {
        Ending::Length => ("length", "max_tokens"),
        Ending::Blocked => ("content_filter", "refusal"),
        Ending::Because(reason) => (reason, reason),
        Ending::Tools => ("tool_calls", "tool_use"),
        _ => ("stop", "end_turn"),
    }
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
                let message = message(json!([]), None, usage);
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

    /// The events of one call, whose arguments come apart from its name.
    pub(super) fn tool_call(self, call: &ToolCall) -> String {
        let arguments = call.arguments.to_string();
        if self == Self::OpenAi {
            let rest = json!({"index": call.index, "function": {"arguments": arguments}});
            let deltas = [function_call(call, ""), rest].map(|it| json!({"tool_calls": [it]}));
            return deltas.map(|delta| chunk(delta, None)).concat();
        }
        // The text is the first block.
        let (index, block) = (call.index + 1, tool_use(call, &json!({})));
        let delta = json!({"type": "input_json_delta", "partial_json": arguments});
        named(json!({"type": "content_block_start", "index": index, "content_block": block}))
            + &named(json!({"type": "content_block_delta", "index": index, "delta": delta}))
            + &named(json!({"type": "content_block_stop", "index": index}))
    }

    /// A reply that is not streamed.
    pub(super) fn whole(
        self,
        text: &str,
        calls: &[ToolCall],
        ending: Ending,
        usage: Option<Usage>,
        details: Details,
    ) -> Value {
        let ((finish_reason, stop_reason), text) =
            (reasons(ending), Some(text).filter(|it| !it.is_empty()));
        if self == Self::Anthropic {
            let text = text.map(|text| json!({"type": "text", "text": text}));
            let content =
                text.into_iter().chain(calls.iter().map(|it| tool_use(it, &it.arguments)));
            let usage = usage.map(|usage| anthropic_usage(usage, details));
            return message(content.collect(), Some(stop_reason), usage);
        }
        let mut message = json!({"role": "assistant", "content": text});
        if !calls.is_empty() {
            let calls = calls.iter().map(|call| function_call(call, &call.arguments.to_string()));
            message["tool_calls"] = calls.collect();
        }
        let choices = json!([{"index": 0, "message": message, "finish_reason": finish_reason}]);
        completion("chat.completion", choices, usage.map(|it| openai_usage(it, details)).into())
    }

    pub(super) fn closing(
        self,
        ending: Ending,
        usage: Option<Usage>,
        details: Details,
        more: &Value,
    ) -> String {
        let (finish_reason, stop_reason) = reasons(ending);
        let with_more = |mut event: Value| {
            merge(&mut event, more.clone());
            event
        };
        match self {
            Self::OpenAi => {
                let usage = usage.map(|usage| {
                    sse(&with_more(completion(
                        "chat.completion.chunk",
                        json!([]),
                        openai_usage(usage, details),
                    )))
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
                    + &named(with_more(
                        json!({"type": "message_delta", "delta": delta, "usage": usage}),
                    ))
                    + &named(json!({"type": "message_stop"}))
            }
            Self::LlmBatch => ": closed\n\n".into(),
        }
    }
}
