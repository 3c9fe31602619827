//! A reply as OpenAI's response.

use llm_batcher_core::internal::Finish;
use serde_json::{Value, json};

use super::{Block, Completion, Dialect};

use crate::http::v1::requests::signature;

const IN_PROGRESS: &str = "in_progress";

pub struct Responses;

impl Dialect for Responses {
    fn whole(&self, completion: &Completion) -> Value {
        let [input, cached, written, output, reasoning] = completion.tokens();
        let mut response = response(completion, status(completion));
        response["incomplete_details"] = match completion.finish {
            Finish::Stop => Value::Null,
            Finish::Length => json!({"reason": "max_output_tokens"}),
            Finish::Filtered => json!({"reason": "content_filter"}),
        };
        response["usage"] = json!({"input_tokens": input, "output_tokens": output,
            "total_tokens": input + output,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens_details": {"reasoning_tokens": reasoning}});
        response
    }

    fn open(&self, completion: &Completion) -> Vec<Value> {
        let event = |kind| json!({"type": kind, "response": response(completion, IN_PROGRESS)});
        vec![event("response.created"), event("response.in_progress")]
    }

    fn start(&self, completion: &Completion, at: usize) -> Vec<Value> {
        let mut item = item(completion, at, IN_PROGRESS);
        let part = item.get_mut("content").and_then(Value::as_array_mut).and_then(Vec::pop);
        let added = json!({"type": "response.output_item.added", "output_index": at, "item": item});
        let part = part.map(|part| event(completion, at, "content_part.added", "part", part));
        [added].into_iter().chain(part).collect()
    }

    fn delta(&self, completion: &Completion, at: usize, text: &str) -> Value {
        let kind = match completion.blocks[at].tool {
            Some(_) => "function_call_arguments.delta",
            None => "output_text.delta",
        };
        event(completion, at, kind, "delta", text.into())
    }

    fn close(&self, completion: &Completion) -> Vec<Value> {
        let (mut events, status) = (Vec::new(), status(completion));
        for (at, Block { tool, text }) in completion.blocks.iter().enumerate() {
            let done = |kind, field, value| event(completion, at, kind, field, value);
            match tool {
                Some(tool) => {
                    let mut done = done("function_call_arguments.done", "arguments", json!(text));
                    done["name"] = completion
                        .namespaced_tools
                        .get(&tool.name)
                        .map_or(json!(tool.name), |[_, name]| name.clone());
                    events.push(done);
                }
                None => events.extend([
                    done("output_text.done", "text", json!(text)),
                    done("content_part.done", "part", part(text)),
                ]),
            }
            let item = item(completion, at, status);
            events.push(
                json!({"type": "response.output_item.done", "output_index": at, "item": item}),
            );
        }
        events.push(
            json!({"type": format!("response.{status}"), "response": self.whole(completion)}),
        );
        events
    }
}

fn status(completion: &Completion) -> &'static str {
    if completion.finish == Finish::Stop { "completed" } else { "incomplete" }
}

fn response(completion: &Completion, status: &str) -> Value {
    let Completion { id, created, model, blocks, .. } = completion;
    let output: Value = (0..blocks.len()).map(|at| item(completion, at, status)).collect();
    json!({"id": format!("resp_{id}"), "object": "response", "created_at": created, "model": model,
        "status": status, "output": output, "error": null, "incomplete_details": null, "usage": null,
        "parallel_tool_calls": true, "tool_choice": "auto", "tools": [], "store": false})
}

fn item_id(completion: &Completion, at: usize) -> String {
    let prefix = if completion.blocks[at].tool.is_some() { "fc" } else { "msg" };
    format!("{prefix}_{}{at}", completion.id)
}

fn item(completion: &Completion, at: usize, status: &str) -> Value {
    let (id, Block { tool, text }) = (item_id(completion, at), &completion.blocks[at]);
    match tool {
        Some(tool) => {
            let mut call = json!({"type": "function_call", "id": id, "status": status,
                "call_id": signature::join(&tool.id, &tool.signature), "name": tool.name, "arguments": text});
            if let Some(names) = completion.namespaced_tools.get(&tool.name) {
                [call["namespace"], call["name"]] = names.clone();
            }
            call
        }
        None => json!({"type": "message", "id": id, "status": status,
            "role": "assistant", "content": [part(text)]}),
    }
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

/// An event about the block at this index, with its news in one `field`.
fn event(completion: &Completion, at: usize, kind: &str, field: &str, value: Value) -> Value {
    let mut event = json!({"type": format!("response.{kind}"), "item_id": item_id(completion, at),
        "output_index": at, field: value});
    if completion.blocks[at].tool.is_none() {
        event["content_index"] = 0.into();
    }
    if kind.starts_with("output_text") {
        event["logprobs"] = json!([]);
    }
    event
}
