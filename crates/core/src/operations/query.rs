//! Which tasks a caller means.

use std::collections::BTreeSet;

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Transaction;
use crate::queue::TaskId;
use crate::queue::job::Job;
use crate::setup::DEFAULT_COMPANY;
use crate::storage::tasks::{self, Filter};
use crate::storage::{MOST_ROWS, Result, jobs, lanes};
use crate::task::Error;

/// The tasks that meet every condition given. It holds only what a caller could have said, so a
/// cursor made from it grants nothing.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Without it, IDs are found in any company, and groups and labels in the default one.
    pub company: Option<String>,
    pub ids: Option<Vec<String>>,
    pub job: Option<String>,
    pub group: Option<String>,
    pub label: Option<String>,
    pub agent: Option<String>,
    /// Leaves out tasks that had finished before this.
    pub since: Option<Millis>,
    /// No earlier task meets the other conditions, so a group's past need not be read.
    pub first: Option<TaskId>,
    /// Leaves out tasks submitted after this one, so that a busy group's list has an end.
    pub last: Option<TaskId>,
}

impl Query {
    pub fn job(key: &str) -> Self {
        Self { job: Some(key.into()), ..Self::default() }
    }
}

/// Checks `query`, and fixes which tasks it means, so that later submissions do not join it.
pub fn pin(tx: &Transaction<'_>, query: &Query) -> Result<Query> {
    let filter = filter(tx, query)?;
    if query.last.is_some() || query.job.is_some() || query.ids.is_some() {
        return Ok(query.clone());
    }
    let last = tasks::last_id(tx.sql)?;
    let first = match filter.group.zip(query.since) {
        Some((group, since)) => {
            Some(tasks::first_recent(tx.sql, group, since)?.unwrap_or(last + 1))
        }
        None => None,
    };
    Ok(Query { first, last: Some(last), ..query.clone() })
}

#[derive(Debug)]
pub struct LastUnfinished {
    pub task: TaskId,
    /// It is known that there is no other.
    pub is_only: bool,
}

/// Tasks mostly end in order, so watching the last wakes a waiter least often.
pub fn last_unfinished(tx: &Transaction<'_>, query: &Query) -> Result<Option<LastUnfinished>> {
    let (filter, job) = resolve(tx, query)?;
    let pending = job.map(|job| job.pending);
    let last = if pending == Some(0) { None } else { filter.unfinished().last_id(tx.sql)? };
    Ok(last.map(|task| LastUnfinished { task, is_only: pending == Some(1) }))
}

/// The job that `key` names, if it is the `company`'s.
pub fn job(tx: &Transaction<'_>, key: &str, company: Option<&str>) -> Result<Job> {
    let job = jobs::by_key(tx.sql, key)?.filter(|job| is_of(job, company));
    job.ok_or_else(|| unknown(tx, "job_id", key))
}

pub(super) fn filter(tx: &Transaction<'_>, query: &Query) -> Result<Filter> {
    Ok(resolve(tx, query)?.0)
}

pub(super) fn resolve(tx: &Transaction<'_>, query: &Query) -> Result<(Filter, Option<Job>)> {
    let named = query.company.as_deref();
    let ids = query.ids.as_ref().map(|ids| find_tasks(tx, ids, named)).transpose()?;
    let job = query.job.as_ref().map(|key| job(tx, key, named)).transpose()?;
    let (mut first, mut last) = (query.first.unwrap_or(0), query.last.unwrap_or(TaskId::MAX));
    if let Some(job) = &job {
        (first, last) = (first.max(job.first_task), last.min(job.last_task()));
    }
    let company = job.as_ref().map(|job| &*job.company).or(named).unwrap_or(DEFAULT_COMPANY);
    // No group has the ID 0.
    let group = query.group.as_ref().map(|name| lanes::group(tx.sql, company, name)).transpose()?;
    let is_bound = ids.is_some() || job.is_some() || group.is_some();
    let filter = Filter {
        ids,
        company: (!is_bound).then(|| company.into()),
        group: group.map(|group| group.unwrap_or(0)),
        label: query.label.clone(),
        agent: query.agent.clone(),
        since: query.since,
        ..Filter::range(first..=last)
    };
    Ok((filter, job))
}

/// A task's ID is its job's key and its number in the job.
fn find_tasks(tx: &Transaction<'_>, ids: &[String], company: Option<&str>) -> Result<Vec<TaskId>> {
    if ids.len() > MOST_ROWS {
        let problem = format!("holds over {MOST_ROWS} IDs; give fewer, or use `job_id` or `group`");
        return Err(Error::argument("ids", problem));
    }
    let parts = || ids.iter().map(|id| (id, id.trim().rsplit_once('-').unwrap_or_default()));
    let jobs = jobs::by_keys(tx.sql, parts().map(|(_, (key, _))| key).collect::<BTreeSet<_>>())?;
    let find = |key: &str, number: &str| {
        let job = jobs.iter().find(|job| job.key == key && is_of(job, company))?;
        let number = number.parse().ok().filter(|number| (1..=job.total).contains(number))?;
        Some(job.first_task + TaskId::from(number) - 1)
    };
    parts()
        .map(|(id, (key, number))| find(key, number).ok_or_else(|| unknown(tx, "ids", id)))
        .collect()
}

fn is_of(job: &Job, company: Option<&str>) -> bool {
    company.is_none_or(|company| company == job.company)
}

fn unknown(tx: &Transaction<'_>, argument: &'static str, id: &str) -> Error {
    let days = tx.me.setup.config.limits.retention_days;
    let replaced = tx.me.findings().replaced.as_ref().map(|error| format!(". Also, {error}"));
    let problem = format!(
        "names `{}`, which is not known. Use an ID that a submission returned, with the same \
         `company`; finished tasks are kept {days} days{}",
        excerpt(id, 60),
        replaced.unwrap_or_default()
    );
    Error::argument(argument, problem)
}
