//! `list_jobs` and `retry_job`.

use std::sync::Arc;

use llm_batcher_core::internal::{Engine, JobFilter, Query};
use llm_batcher_mcp_kit::Call;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::Reply;
use super::awaited::{Awaited, Role, Shape};
use super::wait::USUAL_WAIT_MS;
use crate::input::options::non_empty;
use crate::results::page::PAGE_BYTES;

const USUAL_JOBS: u16 = 20;
const MOST_JOBS: u16 = 100;
/// Of each cause of failure, where one job is asked for.
const EXAMPLES: usize = 3;

#[derive(Deserialize, JsonSchema)]
pub struct List {
    /// Only this job, with examples of each failure
    job_id: Option<String>,
    company: Option<String>,
    group: Option<String>,
    /// Only jobs with failed or expired tasks
    failed: Option<bool>,
    /// Default 20
    #[schemars(range(min = 1))]
    limit: Option<u16>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Retry {
    job_id: String,
    /// Default 45000
    wait_ms: Option<u64>,
}

pub async fn list(engine: &Engine, args: List) -> Reply {
    let filter = JobFilter {
        company: non_empty(&args.company),
        group: non_empty(&args.group),
        failed: args.failed == Some(true),
        most: args.limit.unwrap_or(USUAL_JOBS).min(MOST_JOBS).into(),
        ..JobFilter::default()
    };
    let mut jobs = match non_empty(&args.job_id) {
        Some(id) => vec![engine.job(&id, EXAMPLES).await?],
        None => engine.jobs(filter, 0).await?,
    };
    let (found, mut bytes) = (jobs.len(), 0);
    jobs.retain(|job| {
        let is_first = bytes == 0;
        bytes += json!(job).to_string().len();
        is_first || bytes < PAGE_BYTES
    });
    let mut list = json!({"jobs": jobs});
    if jobs.len() < found {
        list["omitted"] = (found - jobs.len()).into();
    }
    Ok(list)
}

pub async fn retry(engine: &Arc<Engine>, args: Retry, call: &Call) -> Reply {
    let id = engine.job(&args.job_id, 0).await?.job_id;
    let mut awaited = Awaited::new(Query::job(&id), Shape::Job, Role::Started);
    awaited.more.insert("retried".into(), engine.retry(&id).await?.into());
    awaited.reply(engine, args.wait_ms.unwrap_or(USUAL_WAIT_MS), call).await
}

pub async fn one(engine: &Engine, id: &str) -> Reply {
    let job = engine.job(id, EXAMPLES).await?;
    let mut result = json!(job);
    result["pending"] = job.pending().into();
    Ok(result)
}
