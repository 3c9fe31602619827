//! Reads the reason that a provider gives for the end of a reply.

use llm_batcher_base::text::excerpt;

use super::{Class, End, Failure};

const WHOLE: [&str; 13] = [
    "stop",
    "stop_sequence",
    "stopped",
    "end",
    "end_turn",
    "eos",
    "eos_token",
    "complete",
    "completed",
    "normal",
    "tool_calls",
    "tool_use",
    "function_call",
];
const CUT_OFF: [&str; 5] =
    ["length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"];
const BROKEN: [&str; 4] =
    ["error", "abort", "insufficient_system_resource", "schema_enforcement_failed"];

/// Filters go by many names, such as `SAFETY` and `content_filter: RECITATION`. So a reply is whole only if its
/// `reason` is known to say so.
pub fn of(reason: &str) -> End {
    let name = reason.trim().to_lowercase();
    let failed = |class, what: &str| {
        End::Failed(Failure::new(class, format!("{what}finish reason `{}`", excerpt(reason, 60))))
    };
    match name.as_str() {
        name if WHOLE.contains(&name) => End::Stopped,
        name if CUT_OFF.contains(&name) => End::CutOff,
        name if BROKEN.contains(&name) => failed(Class::Server, ""),
        _ => failed(Class::Content, "the model declined to answer, or was stopped, with "),
    }
}
