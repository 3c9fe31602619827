//! Claude Code's hooks, which put its own tool calls on the monitor's timeline.

use llm_batcher_base::terminal::quoted;
use serde_json::{Map, Value, json};

use super::Server;

pub const FILE: &str = "~/.claude/settings.json, or to a project's .claude/settings.json";
const EVENTS: [&str; 3] = ["PostToolUse", "PostToolUseFailure", "Stop"];

/// Hooks see none of a server's arguments, and without `--data-dir` would write to another directory.
/// `--config` matters to them only if there is a database.
pub fn settings(monitor: &Server, has_database: bool) -> String {
    let count = if has_database { usize::MAX } else { 2 };
    let words = [&monitor.command, "record"]
        .into_iter()
        .chain(monitor.args.iter().take(count).map(String::as_str));
    let command = words.map(quoted).collect::<Vec<_>>().join(" ");
    let hook = json!([{"hooks": [{"type": "command", "command": command}]}]);
    let hooks: Map<String, Value> =
        EVENTS.into_iter().map(|event| (event.into(), hook.clone())).collect();
    format!("{:#}", json!({"hooks": hooks}))
}
