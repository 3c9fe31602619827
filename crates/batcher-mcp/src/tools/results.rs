//! `get_results`, `flush_group` and `cancel_tasks`: the tools for tasks that are already queued.

use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Query};
use llm_batcher_mcp_kit::{Call, Refusal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Reply;
use super::wait::{USUAL_WAIT_MS, until_done};
use crate::input::options::non_empty;
use crate::results::output::{Destination, Layout, Output};
use crate::results::page::{self, Cursor};

const RECENT_MS: u32 = 60_000;
const FILE_PAGE: usize = 1_000;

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
    /// Only tasks with this answer
    answer: Option<String>,
    /// How long to wait for unfinished tasks; default 45000
    wait_ms: Option<u64>,
    /// Send tasks that were paused because their submitter left
    resume: Option<bool>,
    /// Give a job that is paused at its cap this new one, and resume it
    max_cost_usd: Option<f64>,
    /// Write the tasks to this new .xlsx, .csv or .jsonl file under the roots, in place of returning them
    output_file: Option<String>,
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

pub async fn get(engine: &Engine, args: Get, call: &Call) -> Reply {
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

    let unusable =
        |problem: String| Error::argument("output_file", format!("cannot be used: {problem}"));
    let file = non_empty(&args.output_file)
        .map(|path| engine.setup.roots.new_file(&path))
        .transpose()
        .map_err(unusable)?;
    let output = file
        .as_deref()
        .map(Destination::creating)
        .transpose()
        .map_err(|error| unusable(error.to_string()))?;
    if let Some(usd) = args.max_cost_usd {
        engine.set_cap(cursor.query.clone(), usd).await?;
    }
    if args.resume == Some(true) || args.max_cost_usd.is_some() {
        engine.resume(cursor.query.clone()).await?;
    }
    until_done(engine, &cursor.query, args.wait_ms.unwrap_or(USUAL_WAIT_MS), call).await?;

    let mut list = page::list(engine, cursor.clone(), output.is_none()).await?;
    let Some(output) = output else { return Ok(serde_json::to_value(list)?) };
    list.next_cursor = None;
    let output = output.begin(Layout { fields: list.fields.clone(), ..Layout::default() })?;
    let mut list = serde_json::to_value(list)?;
    list["written"] = write_all(engine, cursor, output).await?.into();
    list["output_file"] = file.map(|file| file.display().to_string()).into();
    Ok(list)
}

async fn write_all(
    engine: &Engine,
    mut cursor: Cursor,
    mut output: Output,
) -> Result<usize, Refusal> {
    let mut written = 0;
    loop {
        let tasks = page::read(engine, &mut cursor, FILE_PAGE, false).await?;
        tasks.iter().try_for_each(|task| output.write(task, None))?;
        written += tasks.len();
        if tasks.len() < FILE_PAGE {
            tokio::task::spawn_blocking(|| output.finish()).await??;
            return Ok(written);
        }
    }
}

/// The one task of `query`, with a cursor if its answer goes on.
pub async fn single(engine: &Engine, query: Query) -> Reply {
    let mut list = page::list(engine, query.into(), true).await?;
    let mut task = serde_json::to_value(list.tasks.pop())?;
    if task["batch_size"].as_u64() > Some(1)
        && let Some((audit, trust)) = list.audit.zip(list.trust)
    {
        task["audit"] = serde_json::to_value(audit)?;
        task["trust"] = trust.into();
    }
    if let Some(cursor) = list.next_cursor {
        task["next_cursor"] = Value::String(cursor);
    }
    Ok(task)
}

pub async fn flush(engine: &Engine, args: Flush, call: &Call) -> Reply {
    let company = engine.company(non_empty(&args.company))?;
    let recent =
        args.since_ms.map_or(RECENT_MS.into(), |since| since.try_into().unwrap_or(i64::MAX));
    let (flushed, query) =
        engine.flush(company, args.group, non_empty(&args.agent), recent).await?;
    until_done(engine, &query, args.wait_ms.unwrap_or(USUAL_WAIT_MS), call).await?;
    let mut list = serde_json::to_value(page::list(engine, query.into(), true).await?)?;
    list["flushed"] = flushed.into();
    Ok(list)
}

pub async fn cancel(engine: &Engine, args: Selection) -> Reply {
    let query = args
        .query(None)
        .ok_or_else(|| Error::argument("ids", "is missing; give it, or `job_id` or `group`"))?;
    Ok(json!({"cancelled": engine.cancel(query).await?}))
}
