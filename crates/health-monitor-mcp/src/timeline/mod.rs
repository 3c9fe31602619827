//! What agents did, call by call. Calls are stored as they come and collapsed when they are read,
//! so a run counts up as it grows and a change of configuration applies to the past too.

mod collapse;
mod page;
mod secrets;

pub use collapse::Rules;
use llm_batcher_base::event::ToolCall;
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::Millis;
pub use page::{Expand, MOST_ITEMS, Page};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The session and the company of a call that names none.
pub const DEFAULT: &str = "default";

const NAME_CHARS: usize = 128;
const SUMMARY_CHARS: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Ok,
    Failed,
}

/// Something that happened in a session.
#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Call(Update),
    /// The agent or its user spoke, which ends a run. What was said is not kept.
    Message,
}

/// A new call, or news of the one with the same `call_id`. What is left out stays as it was.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Update {
    pub call_id: Option<String>,
    pub tool: Option<String>,
    pub summary: Option<String>,
    pub status: Option<Status>,
    pub at: Millis,
    /// For a call that is first heard of when it ends.
    pub duration_ms: Option<Millis>,
}

impl From<&ToolCall> for Step {
    fn from(call: &ToolCall) -> Self {
        Self::Call(Update {
            call_id: None,
            tool: Some(call.tool.clone()),
            summary: Some(call.summary.clone()),
            status: Some(if call.failed { Status::Failed } else { Status::Ok }),
            at: call.at,
            duration_ms: Some(call.duration_ms),
        })
    }
}

/// A call as it is kept.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Call {
    /// Counts up in order of arrival.
    #[serde(skip)]
    pub id: i64,
    #[serde(skip)]
    pub tool: String,
    #[serde(skip)]
    pub after_message: bool,
    pub summary: String,
    pub status: Status,
    pub at: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<Millis>,
}

/// Its counts include the calls that are no longer kept.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Session {
    pub session: String,
    pub calls: i64,
    pub failed: i64,
    pub last_at: Millis,
}

/// The name of a tool, as it is kept.
pub fn name(text: &str) -> String {
    one_line(text, NAME_CHARS)
}

/// The ID of a session or a call, as it is kept. Long ones that start alike stay distinct.
pub fn identifier(text: &str) -> String {
    if text.chars().count() <= NAME_CHARS && !text.contains(char::is_control) {
        return text.into();
    }
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{}{:016x}", one_line(text, NAME_CHARS - 17), text.bytes().fold(0, fnv))
}

/// A summary as it is kept: one short line, without whatever looks like a key.
pub fn summary(text: &str) -> String {
    // Masked before the cut, which could leave too little of a key to recognise.
    one_line(&secrets::mask(&excerpt(text, 4 * SUMMARY_CHARS)), SUMMARY_CHARS)
}

fn one_line(text: &str, limit: usize) -> String {
    excerpt(text.trim(), limit).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_identifiers_stay_distinct_and_can_be_used_again() {
        let [a, b] = ["a", "b"].map(|end| identifier(&("é".repeat(500) + end)));
        assert_ne!(a, b);
        assert_eq!(identifier(&a), a);
    }
}
