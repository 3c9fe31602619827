//! The batcher's own tool calls, gathered for the monitor's timeline. They wait in memory, so that a
//! call costs no write of its own. None holds a prompt, an answer or a message that could quote one.

use std::collections::VecDeque;

use llm_batcher_base::event::{Fact, ToolCall, ToolCalls};
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{Millis, SECOND, local, offset};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{DEFAULT_COMPANY, Engine, Status};
use llm_batcher_mcp_kit::{Arguments, Refusal};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

/// While there is no monitor, the earliest calls give way. The timeline would keep no more.
const MOST_WAITING: usize = 10_000;
const MOST_IN_AN_EVENT: usize = 200;
/// No valid name is longer.
const LONGEST_COMPANY: usize = 1_000;

pub struct Journal {
    session: String,
    waiting: Mutex<VecDeque<ToolCall>>,
    news: Notify,
}

/// A call that has begun.
pub struct Entry {
    tool: String,
    company: String,
    group: Option<String>,
    /// By this machine's clock, since the database's may not have been heard yet.
    at: Millis,
}

impl Entry {
    pub fn begin(engine: &Engine, tool: &str, arguments: &Arguments) -> Self {
        let name = |text: &str| excerpt(text, 60).into_owned();
        let company = engine.tenant().or(arguments.text("company")).unwrap_or(DEFAULT_COMPANY);
        let group = arguments.text("group").map(name);
        Self {
            tool: name(tool),
            company: excerpt(company, LONGEST_COMPANY).into(),
            group,
            at: local(),
        }
    }
}

impl Journal {
    pub fn new() -> Self {
        // The time too, since process IDs are used again.
        let session = format!("batcher-{:x}-{}", local() / SECOND, std::process::id());
        Self { session, waiting: Mutex::default(), news: Notify::new() }
    }

    pub fn add(&self, Entry { tool, company, group, at }: Entry, reply: &Result<Value, Refusal>) {
        let (outcome, failed) = reply.as_ref().map_or_else(|_| ("refused".into(), true), describe);
        let summary = match group {
            Some(group) if outcome.is_empty() => group,
            Some(group) => format!("{group}: {outcome}"),
            None => outcome,
        };
        let mut waiting = self.waiting.lock();
        if waiting.len() == MOST_WAITING {
            waiting.pop_front();
        }
        let (at, duration_ms) = (at + offset(), local() - at);
        waiting.push_back(ToolCall { company, tool, summary, failed, at, duration_ms });
        self.news.notify_one();
    }

    pub async fn has_news(&self) {
        self.news.notified().await;
    }

    /// Moves the calls that have gathered into the outbox.
    pub async fn post(&self, engine: &Engine) -> Result<(), Error> {
        let calls: Vec<ToolCall> = self.waiting.lock().drain(..).collect();
        let fact = |calls: &[ToolCall]| {
            Fact::ToolCalls(ToolCalls { session: self.session.clone(), calls: calls.to_vec() })
        };
        let facts: Vec<Fact> = calls.chunks(MOST_IN_AN_EVENT).map(fact).collect();
        if facts.is_empty() {
            return Ok(());
        }
        engine.emit(facts).await.inspect_err(|_| {
            let mut waiting = self.waiting.lock();
            let room = MOST_WAITING - waiting.len();
            calls.iter().rev().take(room).for_each(|call| waiting.push_front(call.clone()));
        })
    }
}

/// A result in a few words, and whether it tells of a failed task.
fn describe(result: &Value) -> (String, bool) {
    if let Some(status) = result["status"].as_str() {
        let code = result["error"]["code"].as_str();
        return (code.unwrap_or(status).into(), status == "failed");
    }
    // `counts` also counts by choice, and choices are answers.
    let counts = result.get("counts").unwrap_or(result);
    let count = |status: &str| counts[status].as_u64().filter(|count| *count > 0);
    let parts = Status::ALL
        .iter()
        .map(|status| status.name())
        .filter_map(|status| Some(format!("{} {status}", count(status)?)));
    (parts.collect::<Vec<_>>().join(", "), count("failed").is_some())
}
