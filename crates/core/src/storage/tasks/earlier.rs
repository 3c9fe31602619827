//! Earlier tasks that have asked the same as those of a new job, found by their cache keys.

use std::collections::{BTreeSet, HashMap};

use llm_batcher_store::values;

use crate::policy::retry::Troubles;
use crate::queue::job::Job;
use crate::queue::sources::EarlierAnswer;
use crate::queue::task::BatchedAnswer;
use crate::queue::{JobId, TaskId};
use crate::spec::Serving;
use crate::storage::{Result, Sql};

/// The latest answer under each of `cache_keys` that has one.
pub fn answers(
    sql: Sql<'_>,
    cache_keys: impl Iterator<Item = String>,
) -> Result<HashMap<String, EarlierAnswer>> {
    // The latest may be a copy. The original is the last that the model was asked.
    let latest = "WITH wanted (cache_key) AS ($rows)
        SELECT wanted.cache_key, latest.answer, latest.answerer, latest.batch_size, latest.checked, latest.troubles,
            latest.job, original.finished_at, original.job
        FROM wanted JOIN tasks AS latest ON latest.id = (
            SELECT max(id) FROM tasks WHERE cache_key = wanted.cache_key AND state = 'done')
        LEFT JOIN tasks AS original ON original.id = (
            SELECT max(id) FROM tasks WHERE cache_key = wanted.cache_key AND state = 'done' AND attempts > 0)";
    let found =
        sql.query_set(latest, &[], cache_keys.map(|cache_key| values![cache_key]), |row| {
            let cache_key = row.take();
            let answer = EarlierAnswer {
                answer: row.take(),
                plan: super::plan(row),
                check: row.json(),
                troubles: row.json().unwrap_or_default(),
                kept_in: row.take(),
                asked_at: row.take(),
                asked_in: row.take(),
                ..EarlierAnswer::default()
            };
            (!row.damaged).then_some((cache_key, answer))
        })?;
    Ok(found.into_iter().flatten().collect())
}

/// An unfinished task of a job that is parked.
#[derive(Debug)]
pub struct Paused {
    pub id: TaskId,
    pub job: JobId,
    pub cache_key: String,
    pub answer: Option<BatchedAnswer>,
    pub serving: Serving,
}

pub fn paused<'a>(
    sql: Sql<'_>,
    cache_keys: impl Iterator<Item = &'a String>,
) -> Result<Vec<Paused>> {
    let paused = "SELECT id, job, cache_key, audit, troubles FROM tasks WHERE cache_key IN ($rows) AND finished_at IS NULL
        AND (SELECT parked FROM jobs WHERE jobs.id = job)";
    sql.query_set(paused, &[], cache_keys.map(|it| values![it]), |row| Paused {
        id: row.take(),
        job: row.take(),
        cache_key: row.take(),
        answer: row.json(),
        serving: row.json().and_then(|it: Troubles| it.serving),
    })
}

/// The jobs of the unfinished tasks with these `cache_keys`.
pub fn jobs_asking<'a>(
    sql: Sql<'_>,
    cache_keys: impl Iterator<Item = &'a String>,
) -> Result<BTreeSet<JobId>> {
    let jobs = "SELECT DISTINCT job FROM tasks WHERE cache_key IN ($rows) AND finished_at IS NULL";
    let found = sql.query_set(jobs, &[], cache_keys.map(|it| values![it]), |row| row.take())?;
    Ok(found.into_iter().collect())
}

/// Whether some tasks of `job` are unfinished, or have ended without an answer. A row that could not be read has no cache
/// key, and does not count.
pub fn lacks_answers(sql: Sql<'_>, job: &Job) -> Result<bool> {
    let open = "SELECT id FROM tasks WHERE id BETWEEN ?1 AND ?2 AND state <> 'done' AND cache_key IS NOT NULL LIMIT 1";
    Ok(sql.one(open, &values![job.first_task, job.last_task()], |_| ())?.is_some())
}
