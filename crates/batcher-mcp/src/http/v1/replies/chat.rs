//! A reply as OpenAI's chat completion.

use llm_batcher_core::internal::Finish;
use serde_json::{Value, json};

use super::{Block, Completion, Dialect};

use crate::http::v1::requests::signature;

pub struct Chat;

impl Dialect for Chat {
    fn whole(&self, completion: &Completion) -> Value {
        let text = completion.blocks.iter().find(|block| block.tool.is_none());
        let mut message =
            json!({"role": "assistant", "content": text.map(|it| &it.text), "refusal": null});
        if completion.calls_tools() {
            message["tool_calls"] = completion.blocks.iter().filter_map(tool_call).collect();
        }
        let choice = json!({"index": 0, "message": message, "logprobs": null,
            "finish_reason": finish_reason(completion)});
        let mut whole = envelope(completion, "chat.completion", json!([choice]));
        whole["usage"] = usage(completion);
        whole
    }

    fn open(&self, completion: &Completion) -> Vec<Value> {
        vec![chunk(completion, json!({"role": "assistant", "content": ""}), None)]
    }

    fn start(&self, completion: &Completion, block: usize) -> Vec<Value> {
        let call = tool_call(&completion.blocks[block]);
        Vec::from_iter(call.map(|call| tool_chunk(completion, block, call)))
    }

    fn delta(&self, completion: &Completion, block: usize, text: &str) -> Value {
        match completion.blocks[block].tool {
            Some(_) => tool_chunk(completion, block, json!({"function": {"arguments": text}})),
            None => chunk(completion, json!({"content": text}), None),
        }
    }

    fn close(&self, completion: &Completion) -> Vec<Value> {
        let mut chunks = vec![chunk(completion, json!({}), Some(finish_reason(completion)))];
        if completion.wants_stream_usage {
            let mut last = envelope(completion, "chat.completion.chunk", json!([]));
            last["usage"] = usage(completion);
            chunks.push(last);
        }
        chunks
    }
}

fn envelope(
    Completion { id, created, model, .. }: &Completion,
    object: &str,
    choices: Value,
) -> Value {
    json!({"id": format!("chatcmpl-{id}"), "object": object, "created": created, "model": model,
        "choices": choices})
}

fn chunk(completion: &Completion, delta: Value, finish_reason: Option<&str>) -> Value {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    envelope(completion, "chat.completion.chunk", json!([choice]))
}

fn tool_chunk(completion: &Completion, block: usize, mut call: Value) -> Value {
    call["index"] = completion.blocks[..block].iter().filter(|it| it.tool.is_some()).count().into();
    chunk(completion, json!({"tool_calls": [call]}), None)
}

fn tool_call(Block { tool, text }: &Block) -> Option<Value> {
    let tool = tool.as_ref()?;
    let mut call = json!({"id": tool.id, "type": "function", "function": {"name": tool.name, "arguments": text}});
    signature::add_to(&mut call, &tool.signature);
    Some(call)
}

fn finish_reason(completion: &Completion) -> &'static str {
    match completion.finish {
        Finish::Stop if completion.calls_tools() => "tool_calls",
        Finish::Stop => "stop",
        Finish::Length => "length",
        Finish::Filtered => "content_filter",
    }
}

fn usage(completion: &Completion) -> Value {
    let [input, cached, written, output, reasoning] = completion.tokens();
    json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "completion_tokens_details": {"reasoning_tokens": reasoning}})
}
