//! What the batcher tells the monitor through `record_events`. No event holds a prompt or an answer.
//!
//! Events wait in an outbox across upgrades, so a field added later needs a default.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::config::Tier;
use crate::job::JobSummary;
use crate::snapshot::Snapshot;
use crate::time::Millis;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// An event recorded twice counts once. The batcher's IDs read `SOURCE:N`, with `N` counting
    /// up, so that the monitor can remember ranges in place of every ID.
    pub id: String,
    pub at: Millis,
    pub company: String,
    #[serde(flatten)]
    pub fact: Fact,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Fact {
    Request(Request),
    Tasks(Tasks),
    /// A job has ended. It replaces what was told of that job before.
    Job {
        summary: Box<JobSummary>,
    },
    /// Each call names its own company, so that those of several keep their order.
    ToolCalls(ToolCalls),
    /// Of all companies. It replaces the one before, so its event needs no ID and no company.
    Snapshot(Snapshot),
}

/// One request to a provider has ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub group: Option<String>,
    pub provider: String,
    pub outcome: RequestOutcome,
    /// The tasks it carried, how many it could have carried, and how many must be sent again.
    pub tasks: u32,
    pub capacity: u32,
    pub retried: u32,
    pub latency_ms: Millis,
    /// Input and output, as the provider reported them.
    pub reported_tokens: u64,
    /// An estimate for a reply that came without usage.
    pub unreported_tokens: u64,
    /// What the tasks that it answered would have taken alone, less what it took.
    pub tokens_saved: f64,
    pub requests_saved: i64,
    /// `None` when the model's price is unknown.
    pub cost_usd: Option<f64>,
    pub savings_usd: Option<f64>,
    /// The one that was asked for, and what the one that served it took off the cost.
    #[serde(skip_serializing_if = "Tier::is_standard")]
    pub tier: Tier,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier_savings_usd: Option<f64>,
    /// Its tasks had instructions in `system`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_system: bool,
    /// It went alone because of its mode, and not for want of other tasks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_apart: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestOutcome {
    #[default]
    Replied,
    Throttled,
    Failed,
    /// Its tasks were cancelled, or its process ended.
    Abandoned,
}

/// Tasks of one group have become done, failed or expired.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tasks {
    pub group: Option<String>,
    pub done: u32,
    pub failed: u32,
    pub expired: u32,
    /// Tasks that had failed at the time of the event, and are being asked again.
    pub reopened: u32,
    /// Of those done, the ones answered in a batch of two or more.
    pub batched: u32,
    /// From submission to the end, for each task.
    pub durations_ms: Vec<Millis>,
    /// From submission to the first request, for each task that was sent.
    pub waits_ms: Vec<Millis>,
    /// Tasks that were asked again alone, and those of them whose batched answer was the same.
    pub audited: u32,
    pub stood: u32,
    /// Of those done, the ones that took an equal task's answer, and what asking them would have taken.
    pub deduplicated: u32,
    pub dedupe_tokens: f64,
    pub dedupe_usd: f64,
    /// What answers that were withheld for checks have saved. Their requests told only the cost.
    pub requests_saved: i64,
    pub tokens_saved: f64,
    pub savings_usd: f64,
    /// Of those done, the ones that a cheaper model answered, and those that a classifier did.
    #[serde(skip_serializing_if = "PlanShare::is_empty")]
    pub cheaper: PlanShare,
    #[serde(skip_serializing_if = "PlanShare::is_empty")]
    pub classifier: PlanShare,
}

/// Some tasks, and their part of the savings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanShare {
    pub tasks: u64,
    /// Other than by batching.
    pub tokens_saved: f64,
    pub savings_usd: f64,
}

impl PlanShare {
    pub fn is_empty(&self) -> bool {
        self.tasks == 0
    }
}

impl AddAssign for PlanShare {
    fn add_assign(&mut self, more: Self) {
        self.tasks = self.tasks.saturating_add(more.tasks);
        self.tokens_saved += more.tokens_saved;
        self.savings_usd += more.savings_usd;
    }
}

/// Calls of the batcher's own tools have ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolCalls {
    pub session: String,
    pub calls: Vec<ToolCall>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolCall {
    pub company: String,
    pub tool: String,
    pub summary: String,
    /// It was refused, or its result tells of a failed task.
    pub failed: bool,
    pub at: Millis,
    pub duration_ms: Millis,
}
