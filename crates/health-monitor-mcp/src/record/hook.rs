//! Reads the payloads of Claude Code's hooks. A tool's output and the user's prompt are not read.

use std::collections::HashMap;

use llm_batcher_base::time::Millis;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Found;
use crate::timeline::{Status, Step, Update};

/// The inputs that say what a call is about, best first. A command line may hold a key.
const SUBJECTS: [&str; 7] =
    ["file_path", "notebook_path", "pattern", "path", "description", "url", "query"];

#[derive(Deserialize)]
struct Payload<'a> {
    hook_event_name: String,
    session_id: Option<String>,
    cwd: Option<String>,
    tool_name: Option<String>,
    tool_use_id: Option<String>,
    duration_ms: Option<f64>,
    // Left raw, since text that was cut inside a character must not cost us the call.
    #[serde(borrow)]
    tool_input: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    #[serde(borrow)]
    reason: Option<&'a RawValue>,
}

pub fn read(json: &str, now: Millis) -> Option<Found> {
    let payload: Payload = serde_json::from_str(json).ok()?;
    let status = match payload.hook_event_name.as_str() {
        // Without an ID its end could not be matched to it, and would count as another call.
        "PreToolUse" if payload.tool_use_id.is_some() => Status::Running,
        "PostToolUse" => Status::Ok,
        "PostToolUseFailure" | "PermissionDenied" => Status::Failed,
        "UserPromptSubmit" | "MessageDisplay" | "Stop" | "StopFailure" => {
            return Some((payload.session_id, Step::Message));
        }
        _ => return None,
    };
    let cause = payload.error.or(payload.reason).and_then(text);
    let cause = cause.as_deref().and_then(|cause| cause.trim().lines().next()).map(Into::into);
    let summary: Vec<String> = [payload.subject(), cause].into_iter().flatten().collect();
    let duration_ms = payload.duration_ms.map(|duration| (duration as Millis).clamp(0, now));
    let update = Update {
        call_id: payload.tool_use_id,
        tool: Some(payload.tool_name?),
        summary: Some(summary.join(": ")).filter(|summary| !summary.is_empty()),
        status: Some(status),
        at: now - duration_ms.unwrap_or(0),
        duration_ms,
    };
    Some((payload.session_id, Step::Call(update)))
}

impl Payload<'_> {
    fn subject(&self) -> Option<String> {
        let input: HashMap<String, &RawValue> =
            serde_json::from_str(self.tool_input?.get()).ok()?;
        let subject = SUBJECTS.iter().find_map(|name| text(input.get(*name)?))?;
        let inside = self.cwd.as_deref().and_then(|cwd| subject.strip_prefix(cwd));
        Some(inside.and_then(|path| path.strip_prefix(['/', '\\'])).unwrap_or(&subject).into())
    }
}

fn text(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok()
}
