//! Calls that go on as tasks of MCP's extension. Each is a ticket in the store, which any process can answer for.

use std::sync::Arc;

use llm_batcher_base::time::{Millis, now};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Ticket, Wait};
use llm_batcher_mcp_kit::{Refusal, Task, TaskState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::awaited::{Awaited, Role};

/// It is stored, since an ended task must not change, nor its file be written twice.
#[derive(Serialize, Deserialize)]
struct Outcome {
    at: Millis,
    /// `None` if it was cancelled.
    result: Option<Value>,
}

/// `None` if there is nothing to wait for after all.
pub async fn open(engine: &Engine, awaited: &Awaited) -> Result<Option<Task>, Error> {
    let Some(progress) = progress(engine, awaited).await? else { return Ok(None) };
    let job = awaited.query().job.clone().filter(|_| awaited.role == Role::Submitted);
    let ticket = engine.open_ticket(job, json!(awaited)).await?;
    engine.flush_to_disk().await?;
    Ok(Some(task(engine, &ticket, TaskState::Working(progress), now())))
}

/// How the task with this `id` stands, after trying to `cancel` it.
pub async fn look_up(engine: &Arc<Engine>, id: &str, cancel: bool) -> Result<Task, Refusal> {
    let ticket = engine.ticket(id).await?.ok_or_else(|| Refusal::unknown_task(id))?;
    if let Some(outcome) = ticket.outcome.clone() {
        return ended(engine, &ticket, outcome);
    }
    let awaited: Awaited = serde_json::from_value(ticket.body.clone())?;
    let is_its_work = awaited.role != Role::Reads;
    // A group has the tasks of other calls too.
    let is_its_job = is_its_work && awaited.query().job.is_some();
    let result = match progress(engine, &awaited).await? {
        Some(_) if cancel && is_its_job => {
            engine.cancel(awaited.query().clone()).await.map(|_| None)?
        }
        Some(_) if cancel => None,
        Some(progress) => {
            if is_its_work {
                // The process that took the call may have gone.
                engine.resume(awaited.query().clone()).await?;
            }
            return Ok(task(engine, &ticket, TaskState::Working(progress), now()));
        }
        None if !engine.claim_ticket(&ticket).await? => {
            let progress = "the tasks have ended, and their result is being made".into();
            return Ok(task(engine, &ticket, TaskState::Working(progress), now()));
        }
        None => match awaited.result(engine).await {
            Ok(result) => Some(result),
            refusal => {
                // If the store is to blame, the client can ask again.
                engine.release_ticket(&ticket).await?;
                return Ok(task(engine, &ticket, TaskState::Completed(refusal), now()));
            }
        },
    };
    ended(engine, &ticket, engine.end_ticket(&ticket, json!(Outcome { at: now(), result })).await?)
}

/// How far the tasks are, in words. `None` if they have ended, or wait for their caller to act.
async fn progress(engine: &Engine, awaited: &Awaited) -> Result<Option<String>, Error> {
    let read = engine
        .list(awaited.query().clone(), |tasks| Ok((tasks.tally()?, tasks.first_unfinished()?)));
    let (tally, Some(first)) = read.await? else { return Ok(None) };
    let is_paused = match first.wait {
        Some(Wait::Parked) => awaited.role == Role::Reads,
        wait => tally.cap_reached.is_some() || matches!(wait, Some(Wait::CapReached(_))),
    };
    let total: u64 = tally.statuses.values().sum();
    let job = awaited.query().job.as_ref().map(|job| format!(" of job {job}")).unwrap_or_default();
    let reason = first.waiting_reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    Ok((!is_paused)
        .then(|| format!("{} of {total} tasks{job} have ended{reason}", total - tally.pending())))
}

fn ended(engine: &Engine, ticket: &Ticket, outcome: Value) -> Result<Task, Refusal> {
    let Outcome { at, result } = serde_json::from_value(outcome)?;
    let state = result.map_or(TaskState::Cancelled, |result| TaskState::Completed(Ok(result)));
    Ok(task(engine, ticket, state, at))
}

fn task(engine: &Engine, ticket: &Ticket, state: TaskState, updated_at: Millis) -> Task {
    let kept_for = engine.setup.config.limits.retention();
    Task { id: ticket.id.clone(), created_at: ticket.created_at, updated_at, kept_for, state }
}
