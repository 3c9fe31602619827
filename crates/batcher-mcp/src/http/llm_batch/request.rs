//! Reads the body of `POST /llm/batch`.

use std::collections::HashSet;

use llm_batcher_base::text::excerpt;
use serde_json::Value;

/// As many as the largest `maxTasks` of a client.
pub const MOST_REQUESTS: usize = 1_000;
const SHAPE: &str = r#"send {"requests": [{"request_id": "r1", "prompt": "…"}]}"#;

pub struct Request {
    /// A string or a number, to be repeated as it came.
    pub id: Value,
    /// Or else what is wrong with this request, which then fails alone.
    pub prompt: Result<String, Mistake>,
    pub stream: bool,
}

pub struct Mistake {
    pub code: &'static str,
    pub message: String,
}

/// The whole batch is refused only when its events could not say which request they are about.
pub fn parse(body: &[u8], max_prompt_bytes: usize) -> Result<Vec<Request>, String> {
    let mut batch: Value = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not valid JSON ({error}); {SHAPE}"))?;
    let Some(requests) = batch.get_mut("requests").and_then(Value::as_array_mut) else {
        return Err(format!("`requests` is missing or not an array; {SHAPE}"));
    };
    if requests.len() > MOST_REQUESTS {
        return Err(format!("`requests` holds over {MOST_REQUESTS}; send several batches"));
    }
    let mut seen = HashSet::new();
    let read = |(at, request): (usize, &mut Value)| {
        let id = request["request_id"].clone();
        if !id.is_string() && !id.is_number() {
            return Err(format!("`requests[{at}]` has no `request_id`; {SHAPE}"));
        }
        if !seen.insert(id.to_string()) {
            let id = id.to_string();
            return Err(format!(
                "`request_id` {} is used twice; give each its own",
                excerpt(&id, 60)
            ));
        }
        let prompt = prompt(request["prompt"].take(), max_prompt_bytes);
        Ok(Request { id, prompt, stream: request["stream"] != false })
    };
    requests.iter_mut().enumerate().map(read).collect()
}

fn prompt(given: Value, limit: usize) -> Result<String, Mistake> {
    match given {
        Value::String(text) if text.len() > limit => Err(Mistake {
            code: "too_large",
            message: format!(
                "`prompt` is {} bytes, over the limit of {limit}; shorten it, or raise \
                 `limits.maxPromptBytes`",
                text.len()
            ),
        }),
        Value::String(text) if !text.trim().is_empty() => Ok(text),
        _ => Err(Mistake {
            code: "invalid_request",
            message: "`prompt` is missing, blank or not a string; write the text to be answered"
                .into(),
        }),
    }
}
