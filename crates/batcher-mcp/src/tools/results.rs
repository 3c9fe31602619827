//! `get_results`, `flush_group` and `cancel_tasks`: the tools for tasks that are already queued.

use std::sync::Arc;

use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Query};
use llm_batcher_mcp_kit::Call;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Reply;
use super::awaited::{Awaited, Role, Shape};
use super::report::Wishes;
use super::wait::USUAL_WAIT_MS;
use crate::input::options::non_empty;
use crate::results::page::Cursor;

const RECENT_MS: u32 = 60_000;

#[derive(Deserialize, JsonSchema)]
pub struct Selection {
    ids: Option<Vec<String>>,
    job_id: Option<String>,
    group: Option<String>,
    company: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Get {
    #[serde(flatten)]
    tasks: Selection,
    label: Option<String>,
    /// A result's `next_cursor`
    cursor: Option<String>,
    /// Only tasks with this status
    status: Option<Status>,
    /// Only tasks with this answer, or FIELD=VALUE
    answer: Option<String>,
    /// How long to wait for unfinished tasks; default 45000
    wait_ms: Option<u64>,
    /// Send tasks that were paused because their submitter left
    resume: Option<bool>,
    /// Give a job that is paused at its cap this new one, and resume it
    #[schemars(extend("exclusiveMinimum" = 0))]
    max_cost_usd: Option<f64>,
    #[serde(flatten)]
    wishes: Wishes,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Status {
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
    Expired,
    Skipped,
}

#[derive(Deserialize, JsonSchema)]
pub struct Flush {
    group: String,
    company: Option<String>,
    /// Return only this agent's tasks
    agent: Option<String>,
    /// How long to wait for answers; default 45000
    wait_ms: Option<u64>,
    /// Also return tasks that finished this recently; default 60000
    since_ms: Option<u64>,
}

impl Selection {
    /// The query, unless nothing was named.
    fn query(self, label: Option<String>) -> Option<Query> {
        let ids = self.ids.filter(|ids| !ids.is_empty());
        let query = Query {
            ids,
            job: non_empty(&self.job_id),
            group: non_empty(&self.group),
            label,
            ..Query::default()
        };
        (query != Query::default()).then(|| Query { company: non_empty(&self.company), ..query })
    }
}

pub async fn get(engine: &Arc<Engine>, mut args: Get, call: &Call) -> Reply {
    let company = non_empty(&args.tasks.company);
    let mut cursor = match (non_empty(&args.cursor), args.tasks.query(non_empty(&args.label))) {
        (Some(cursor), _) => Cursor::decode(&cursor)?,
        (None, Some(query)) => query.into(),
        (None, None) => {
            return Err(Error::argument(
                "ids",
                "is missing; give it, or one of `job_id`, `group`, `label` and `cursor`",
            )
            .into());
        }
    };
    cursor.query.company = company.or(cursor.query.company);
    cursor.query = engine.select(cursor.query).await?;
    cursor.status = serde_json::from_value::<Option<_>>(json!(args.status))?.or(cursor.status);
    cursor.answer = non_empty(&args.answer).or(cursor.answer);

    // Before anything is resumed.
    args.wishes.place_file(engine)?;
    if let Some(usd) = args.max_cost_usd {
        engine.set_cap(cursor.query.clone(), usd).await?;
    }
    if args.resume == Some(true) || args.max_cost_usd.is_some() {
        engine.resume(cursor.query.clone()).await?;
    }
    let awaited =
        Awaited::new(cursor, Shape::List { inline: true, wishes: args.wishes }, Role::Reads);
    awaited.reply(engine, args.wait_ms.unwrap_or(USUAL_WAIT_MS), call).await
}

pub async fn flush(engine: &Arc<Engine>, args: Flush, call: &Call) -> Reply {
    let company = engine.company(non_empty(&args.company))?;
    let recent =
        args.since_ms.map_or(RECENT_MS.into(), |since| since.try_into().unwrap_or(i64::MAX));
    let (flushed, query) =
        engine.flush(company, args.group, non_empty(&args.agent), recent).await?;
    let mut awaited =
        Awaited::new(query, Shape::List { inline: true, wishes: Wishes::default() }, Role::Started);
    awaited.more.insert("flushed".into(), flushed.into());
    awaited.reply(engine, args.wait_ms.unwrap_or(USUAL_WAIT_MS), call).await
}

pub async fn cancel(engine: &Engine, args: Selection) -> Reply {
    let query = args
        .query(None)
        .ok_or_else(|| Error::argument("ids", "is missing; give it, or `job_id` or `group`"))?;
    Ok(json!({"cancelled": engine.cancel(query).await?}))
}
