//! What a call waits for, and the result that it then gives. It can be stored, for another process to give.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_core::internal::{Engine, Query};
use llm_batcher_mcp_kit::{Call, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::report::{self, Wishes};
use super::{Reply, jobs, tickets, wait};
use crate::results::page::{self, Cursor};

/// A client that takes tasks is not kept waiting for longer.
const BEFORE_TASK: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct Awaited {
    pub cursor: Cursor,
    pub shape: Shape,
    pub role: Role,
    pub warnings: Vec<String>,
    /// Further fields of the result.
    pub more: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub enum Shape {
    /// Without `inline`, it has only a cursor to the tasks.
    List {
        inline: bool,
        wishes: Wishes,
    },
    Task,
    Job,
}

/// What a call has done to the tasks that it waits for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Submitted,
    /// It has sent, resumed or retried them.
    Started,
    Reads,
}

impl Awaited {
    pub fn new(cursor: impl Into<Cursor>, shape: Shape, role: Role) -> Self {
        Self { cursor: cursor.into(), shape, role, warnings: Vec::new(), more: Map::new() }
    }

    pub fn query(&self) -> &Query {
        &self.cursor.query
    }

    /// Waits for up to `wait_ms`, and gives the result; or has `call` go on as a task, until all has ended.
    pub async fn reply(self, engine: &Arc<Engine>, wait_ms: u64, call: &Call) -> Reply {
        let wait = Duration::from_millis(wait_ms);
        let may_go_on = call.takes_tasks() && wait > BEFORE_TASK;
        let ended = wait::within(
            if may_go_on { BEFORE_TASK } else { wait },
            call,
            engine.wait(self.query()),
        )
        .await;
        let has_ended = ended.map_err(|error| self.unreadable(error))?;
        if call.is_broken() {
            // The call that is sent again would find its `output_file` taken.
            return Ok(json!({}));
        }
        if may_go_on && !has_ended {
            let task =
                tickets::open(engine, &self).await.map_err(|error| self.unreadable(error))?;
            if let Some(task) = task {
                call.continue_as(task);
                return Ok(json!({"status": "running"}));
            }
        }
        let result = self.result(engine).await?;
        // The caller is to come back for answers, so their tasks must survive a power cut.
        let is_unfinished = result["status"] == "queued"
            || result["status"] == "running"
            || result["pending"].as_u64() > Some(0);
        if self.role != Role::Reads && (is_unfinished || result["next_cursor"].is_string()) {
            let risk =
                "the work is queued, so do not submit it again, but a power cut could lose it";
            engine
                .flush_to_disk()
                .await
                .map_err(|error| Refusal::new(format!("{risk}: {error}")))?;
        }
        Ok(result)
    }

    /// As the tasks are now.
    pub async fn result(&self, engine: &Arc<Engine>) -> Reply {
        let result = match &self.shape {
            Shape::List { inline, wishes } => self.list(engine, *inline, wishes).await,
            Shape::Task => self.task(engine).await,
            Shape::Job => jobs::one(engine, self.query().job.as_deref().unwrap_or_default()).await,
        };
        let mut result = result.map_err(|error| self.unreadable(error))?;
        self.more.iter().for_each(|(name, value)| result[name] = value.clone());
        Ok(result)
    }

    async fn list(&self, engine: &Arc<Engine>, inline: bool, wishes: &Wishes) -> Reply {
        let mut warnings = self.warnings.clone();
        let found = match report::make(engine, &self.cursor, wishes, self.role, &mut warnings).await
        {
            Ok(found) => found,
            // The answers have been paid for.
            Err(problem) if self.role == Role::Submitted => {
                warnings.push(format!("{problem}. get_results can write the answers"));
                Map::new()
            }
            Err(problem) => return Err(Refusal::new(problem)),
        };
        let (is_written, found_bytes) =
            (found.contains_key("written"), json!(found).to_string().len());
        let mut list =
            page::list(engine, self.cursor.clone(), inline && !is_written, warnings, found_bytes)
                .await?;
        list.next_cursor.take_if(|_| is_written);
        let mut list = serde_json::to_value(list)?;
        found.into_iter().for_each(|(name, value)| list[name] = value);
        if let Some(job) = self.query().job.as_ref().filter(|_| !inline)
            && let Some(hint) = engine.hint(job).await
        {
            list["hint"] = hint.into();
        }
        Ok(list)
    }

    /// The one task, with a cursor if its answer goes on.
    async fn task(&self, engine: &Engine) -> Reply {
        let mut list = page::list(engine, self.cursor.clone(), true, Vec::new(), 0).await?;
        let mut task = serde_json::to_value(list.tasks.pop())?;
        if task["batch_size"].as_u64() > Some(1)
            && let Some((audit, trust)) = list.audit.zip(list.trust)
        {
            task["audit"] = serde_json::to_value(audit)?;
            task["trust"] = trust.into();
        }
        if let Some(cursor) = list.next_cursor {
            task["next_cursor"] = cursor.into();
        }
        if !self.warnings.is_empty() {
            task["warnings"] = json!(self.warnings);
        }
        Ok(task)
    }

    /// Keeps a caller from submitting again what has been stored.
    pub fn unreadable(&self, error: impl Display) -> Refusal {
        match self.query().job.as_ref().filter(|_| self.role == Role::Submitted) {
            Some(job) => Refusal::new(format!(
                "the work is queued, but cannot be read now: {error}. Do not submit it again; call get_results with `job_id` {job}"
            )),
            None => Refusal::new(error),
        }
    }
}
