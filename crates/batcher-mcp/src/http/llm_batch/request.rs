//! Reads the body of `POST /llm/batch`.

use std::collections::HashSet;
use std::sync::Arc;

use llm_batcher_base::text::excerpt;
use serde_json::Value;

/// As many as the largest `maxTasks` of a client.
pub const MOST_REQUESTS: usize = 1_000;
const SHAPE: &str = r#"send {"requests": [{"request_id": "r1", "prompt": "…"}]}"#;

pub struct Request {
    /// A string or a number, to be repeated as it came.
    pub id: Value,
    /// Its prompt; or else what is wrong with this request, which then fails alone.
    pub task: Result<(String, Settings), Mistake>,
}

/// Requests with equal settings make one job.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Settings {
    pub system: Option<Arc<str>>,
    pub max_tokens: Option<u32>,
    pub stream: bool,
}

impl Settings {
    /// Those of a request or a whole batch, with the `usual` ones filling its gaps.
    fn read(given: &Value, usual: &Self, limit: usize) -> Result<Self, Mistake> {
        let system = match &given["system"] {
            Value::Null => usual.system.clone(),
            Value::String(text) => {
                Some(within(limit, "system", text).map(|()| text.as_str().into())?)
            }
            _ => return Err(invalid("`system` is not a string; write the instructions as one")),
        };
        let max_tokens = match given["max_tokens"].as_u64() {
            _ if given["max_tokens"].is_null() => usual.max_tokens,
            Some(tokens @ 1..) => Some(tokens.try_into().unwrap_or(u32::MAX)),
            _ => return Err(invalid("`max_tokens` must be a whole number of 1 or more")),
        };
        Ok(Self { system, max_tokens, stream: given["stream"] != false })
    }
}

pub struct Mistake {
    pub code: &'static str,
    pub message: String,
}

/// The whole batch is refused only for its own settings, or when its events could not say which request
/// they are about.
pub fn parse(body: &[u8], max_prompt_bytes: usize) -> Result<Vec<Request>, String> {
    let mut batch: Value = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not valid JSON ({error}); {SHAPE}"))?;
    let usual = Settings::read(&batch, &Settings::default(), max_prompt_bytes)
        .map_err(|mistake| mistake.message)?;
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
        let settings = Settings::read(request, &usual, max_prompt_bytes);
        Ok(Request { id, task: prompt.and_then(|prompt| Ok((prompt, settings?))) })
    };
    requests.iter_mut().enumerate().map(read).collect()
}

fn prompt(given: Value, limit: usize) -> Result<String, Mistake> {
    match given {
        Value::String(text) if !text.trim().is_empty() => {
            within(limit, "prompt", &text).map(|()| text)
        }
        _ => Err(invalid(
            "`prompt` is missing, blank or not a string; write the text to be answered",
        )),
    }
}

fn within(limit: usize, field: &str, text: &str) -> Result<(), Mistake> {
    if text.len() <= limit {
        return Ok(());
    }
    let message = format!(
        "`{field}` is {} bytes, over the limit of {limit}; shorten it, or raise `limits.maxPromptBytes`",
        text.len()
    );
    Err(Mistake { code: "too_large", message })
}

fn invalid(message: &str) -> Mistake {
    Mistake { code: "invalid_request", message: message.into() }
}
