//! A reply as Anthropic's message.

use llm_batcher_core::internal::Finish;
use serde_json::{Map, Value, json};

use super::{Block, Completion, Dialect};

pub struct Messages;

impl Dialect for Messages {
    fn whole(&self, completion: &Completion) -> Value {
        message(completion, Some(stop_reason(completion)))
    }

    fn open(&self, completion: &Completion) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": message(completion, None)})]
    }

    fn start(&self, completion: &Completion, index: usize) -> Vec<Value> {
        let block = block(&completion.blocks[index]);
        vec![json!({"type": "content_block_start", "index": index, "content_block": block})]
    }

    fn delta(&self, completion: &Completion, index: usize, text: &str) -> Value {
        let delta = match completion.blocks[index].tool {
            Some(_) => json!({"type": "input_json_delta", "partial_json": text}),
            None => json!({"type": "text_delta", "text": text}),
        };
        json!({"type": "content_block_delta", "index": index, "delta": delta})
    }

    fn close(&self, completion: &Completion) -> Vec<Value> {
        let stop = |index| json!({"type": "content_block_stop", "index": index});
        let delta = json!({"stop_reason": stop_reason(completion), "stop_sequence": null});
        let last = [
            json!({"type": "message_delta", "delta": delta, "usage": usage(completion)}),
            json!({"type": "message_stop"}),
        ];
        (0..completion.blocks.len()).map(stop).chain(last).collect()
    }
}

fn message(completion: &Completion, stop_reason: Option<&str>) -> Value {
    let content: Value = completion.blocks.iter().map(block).collect();
    json!({"id": format!("msg_{}", completion.id), "type": "message", "role": "assistant",
        "model": completion.model, "content": content, "stop_reason": stop_reason,
        "stop_sequence": null, "usage": usage(completion)})
}

fn block(Block { tool, text }: &Block) -> Value {
    let Some(tool) = tool else { return json!({"type": "text", "text": text}) };
    // Arguments that were cut off are no object, and the stop reason says so.
    let input: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
    json!({"type": "tool_use", "id": tool.id, "name": tool.name, "input": input})
}

fn stop_reason(completion: &Completion) -> &'static str {
    match completion.finish {
        Finish::Stop if completion.calls_tools() => "tool_use",
        Finish::Stop => "end_turn",
        Finish::Length => "max_tokens",
        Finish::Filtered => "refusal",
    }
}

/// Its `input_tokens` are only those that the cache had no part in.
fn usage(completion: &Completion) -> Value {
    let [input, cached, written, output, _] = completion.tokens();
    json!({"input_tokens": input.saturating_sub(cached + written), "output_tokens": output,
        "cache_read_input_tokens": cached, "cache_creation_input_tokens": written})
}
