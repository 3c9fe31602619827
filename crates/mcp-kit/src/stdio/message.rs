//! Decides what becomes of one line of input.

use llm_batcher_base::json::check_values;
use rmcp::model::{
    CallToolRequest, ClientJsonRpcMessage, ClientRequest, ErrorCode, JsonObject, RequestId,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::id::IdFinder;
use super::lines::Line;

pub enum Verdict {
    Pass(Box<ClientJsonRpcMessage>),
    /// Nobody is waiting for an answer to it.
    Ignore,
    Reject(Rejection),
}

pub struct Rejection {
    ids: Vec<Value>,
    code: ErrorCode,
    message: String,
}

impl Rejection {
    pub fn replies(&self) -> impl Iterator<Item = Value> {
        let error = json!({"code": self.code, "message": self.message});
        self.ids.iter().map(move |id| json!({"jsonrpc": "2.0", "id": id, "error": error}))
    }
}

fn reject(id: Value, code: ErrorCode, message: impl Into<String>) -> Verdict {
    Verdict::Reject(Rejection { ids: vec![id], code, message: message.into() })
}

pub fn judge(line: Line) -> Verdict {
    let line = match &line {
        Line::Whole(line) => line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii(),
        Line::TooLong { id, limit } => {
            let message = format!(
                "the message is longer than {limit} bytes; send less at a time, or raise \
                 limits.maxMessageBytes in the configuration"
            );
            return reject(id.clone(), ErrorCode::INVALID_REQUEST, message);
        }
    };
    if line.is_empty() {
        return Verdict::Ignore;
    }
    if let Err(error) = check_values(line) {
        return reject(IdFinder::find(line), ErrorCode::INVALID_REQUEST, error.to_string());
    }
    match serde_json::from_slice(line) {
        Ok(Value::Array(batch)) => judge_batch(&batch),
        Ok(message) => judge_message(message),
        Err(error) => reject(IdFinder::find(line), ErrorCode::PARSE_ERROR, explain(line, &error)),
    }
}

fn explain(line: &[u8], error: &serde_json::Error) -> String {
    let cause = error.to_string();
    let remedy = if std::str::from_utf8(line).is_err() {
        "encode it as UTF-8"
    } else if cause.contains("recursion") {
        "nest it less deeply"
    } else if cause.contains("surrogate") || cause.contains("hex escape") {
        "a string holds half of a character, so cut text between characters"
    } else {
        "send one JSON object at a time (over stdio, one on each line)"
    };
    format!("the message is not valid JSON ({cause}); {remedy}")
}

/// MCP has dropped JSON-RPC batches. Each request in one is told so, or its caller would wait.
fn judge_batch(batch: &[Value]) -> Verdict {
    let mut ids: Vec<Value> = batch.iter().map(id_of).filter(|id| !id.is_null()).collect();
    if ids.is_empty() {
        ids.push(Value::Null);
    }
    let message = "JSON-RPC batches are not served; send each request by itself".into();
    Verdict::Reject(Rejection { ids, code: ErrorCode::INVALID_REQUEST, message })
}

fn judge_message(mut message: Value) -> Verdict {
    let id = id_of(&message);
    let has = |member| message.get(member).is_some();
    // We ask the host nothing, and a response before the greeting would end rmcp's session.
    if !has("method") && (has("result") || has("error")) {
        return Verdict::Ignore;
    }
    if message["jsonrpc"] != "2.0" || !message["method"].is_string() {
        let remedy = r#"not a request; send an object with "jsonrpc": "2.0" and a "method" string"#;
        return reject(id, ErrorCode::INVALID_REQUEST, remedy);
    }
    if !has("id") {
        return serde_json::from_value(message).map_or(Verdict::Ignore, Verdict::Pass);
    }
    let Ok(request_id) = RequestId::deserialize(&id) else {
        return reject(id, ErrorCode::INVALID_REQUEST, "`id` must be a string or a whole number");
    };
    let request = if message["method"] == "tools/call" {
        tool_call(&mut message).map(|call| ClientJsonRpcMessage::request(call, request_id))
    } else {
        serde_json::from_value(message)
            .map_err(|_| "`params` must be an object, as MCP defines it".into())
    };
    match request {
        Ok(request) => Verdict::Pass(Box::new(request)),
        Err(remedy) => reject(id, ErrorCode::INVALID_PARAMS, remedy),
    }
}

/// Keeps the arguments from rmcp's decoder, which refuses `null` and copies them many times over.
fn tool_call(message: &mut Value) -> Result<ClientRequest, String> {
    let params = message.get_mut("params").and_then(Value::as_object_mut);
    let arguments = match params.and_then(|params| params.swap_remove("arguments")) {
        None | Some(Value::Null) => Some(JsonObject::new()),
        Some(Value::Object(arguments)) => Some(arguments),
        Some(Value::String(text)) => {
            check_values(text.as_bytes()).map_err(|error| error.to_string())?;
            serde_json::from_str(&text).ok()
        }
        Some(_) => None,
    };
    let mut call = CallToolRequest::deserialize(&*message)
        .map_err(|_| "`params` must be an object with the tool's `name` and its `arguments`")?;
    call.params.arguments = Some(arguments.ok_or("`arguments` must be an object")?);
    Ok(ClientRequest::CallToolRequest(call))
}

fn id_of(message: &Value) -> Value {
    match &message["id"] {
        id @ (Value::Number(_) | Value::String(_)) => id.clone(),
        _ => Value::Null,
    }
}
