//! Reads the Agent Client Protocol's `session/update` notifications, of version 1 or 2.

use llm_batcher_base::time::Millis;
use serde::Deserialize;

use super::Found;
use crate::timeline::{Status, Step, Update};

#[derive(Deserialize)]
struct Message {
    method: String,
    params: Notification,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Notification {
    session_id: Option<String>,
    update: Option<SessionUpdate>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SessionUpdate {
    session_update: String,
    tool_call_id: Option<String>,
    kind: Option<String>,
    title: Option<String>,
    status: Option<String>,
}

pub fn read(json: &str, now: Millis) -> Option<Found> {
    let Notification { session_id, update } = match serde_json::from_str(json) {
        Ok(Message { method, params }) => match method.as_str() {
            "session/update" => params,
            "session/prompt" => return Some((params.session_id, Step::Message)),
            _ => return None,
        },
        // A client's library hands over the parameters alone.
        Err(_) => serde_json::from_str(json).ok()?,
    };
    let update = update?;
    let step = match update.session_update.as_str() {
        // Version 2 has only the second, which then also creates the call.
        "tool_call" | "tool_call_update" => Step::Call(Update {
            call_id: Some(update.tool_call_id?),
            tool: update.kind,
            summary: update.title,
            status: match update.status.as_deref() {
                Some("completed") => Some(Status::Ok),
                Some("failed" | "cancelled") => Some(Status::Failed),
                _ => None,
            },
            at: now,
            duration_ms: None,
        }),
        "agent_message_chunk" | "agent_message" | "user_message_chunk" | "user_message" => {
            Step::Message
        }
        _ => return None,
    };
    Some((session_id, step))
}
