//! The protocol's Tasks extension: a call that goes on after its reply, and is asked after by its ID.

use jiff::Timestamp;
use llm_batcher_base::time::Millis;
use rmcp::ErrorData;
use rmcp::model::{CallToolResult, DetailedTask, TaskPayload, TaskStatus};
use serde_json::Value;

use crate::Refusal;

const POLL_MS: u64 = 1_000;

#[derive(Debug, Clone)]
pub struct Task {
    pub id: String,
    pub created_at: Millis,
    pub updated_at: Millis,
    /// For how long after its creation it can be asked after.
    pub kept_for: Millis,
    pub state: TaskState,
}

#[derive(Debug, Clone)]
pub enum TaskState {
    /// How far it is, in words.
    Working(String),
    /// What its call would have returned.
    Completed(Result<Value, Refusal>),
    Cancelled,
}

impl Task {
    pub(crate) fn into_wire(self) -> Result<DetailedTask, ErrorData> {
        let [created, updated] = [self.created_at, self.updated_at]
            .map(|at| Timestamp::from_millisecond(at).unwrap_or_default().to_string());
        let task = rmcp::model::Task::new(self.id, TaskStatus::Working, created, updated)
            .with_ttl_ms(self.kept_for.unsigned_abs())
            .with_poll_interval_ms(POLL_MS);
        Ok(match self.state {
            TaskState::Working(progress) => {
                DetailedTask::new(task.with_status_message(progress), TaskPayload::Working)
            }
            TaskState::Cancelled => DetailedTask::new(task, TaskPayload::Cancelled),
            TaskState::Completed(outcome) => {
                let result =
                    outcome.map(CallToolResult::structured).or_else(Refusal::into_reply)?;
                let result = serde_json::to_value(result)
                    .and_then(serde_json::from_value)
                    .unwrap_or_default();
                DetailedTask::new(task, TaskPayload::Completed { result })
            }
        })
    }
}
