//! The jobs that have ended.

use std::collections::HashMap;

use llm_batcher_base::job::JobSummary;
use llm_batcher_base::time::{DAY, Millis};
use llm_batcher_store::{Json, Result, Sql, values};

const KEPT: Millis = 30 * DAY;
/// For each company: of its jobs, and as many of its single tasks.
const MOST_KEPT: u32 = 1_000;

pub fn save(sql: Sql<'_>, job: &JobSummary, at: Millis, now: Millis) -> Result<()> {
    let is_single = job.total == 1;
    sql.execute(
        "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT (key) DO UPDATE SET at = ?4, summary = ?5 WHERE ?4 >= jobs.at",
        &values![&job.job_id, &job.company, is_single, at.clamp(0, now), Json(job)],
    )?;
    sql.execute(
        "DELETE FROM jobs WHERE company = ?1 AND is_single = ?2 AND at < (SELECT at FROM jobs
            WHERE company = ?1 AND is_single = ?2 ORDER BY at DESC LIMIT 1 OFFSET ?3)",
        &values![&job.company, is_single, MOST_KEPT],
    )?;
    sql.execute(
        "DELETE FROM jobs WHERE is_single IN (false, true) AND at < ?1",
        &values![now - KEPT],
    )
}

/// When each of `jobs` last ended, if it has.
pub fn ends(sql: Sql<'_>, jobs: &[JobSummary]) -> Result<HashMap<String, Millis>> {
    let (ends, keys) = (
        "SELECT key, at FROM jobs WHERE key IN ($rows)",
        jobs.iter().map(|job| values![&job.job_id]),
    );
    Ok(sql.query_set(ends, &[], keys, |row| (row.take(), row.take()))?.into_iter().collect())
}

/// Which jobs to read.
#[derive(Debug, Default)]
pub struct Wanted<'a> {
    pub company: Option<&'a str>,
    pub key: Option<&'a str>,
    pub since: Millis,
    /// Of jobs, and as many of single tasks.
    pub most: u32,
}

/// The latest of each kind, with when each was told of.
pub fn latest(sql: Sql<'_>, wanted: &Wanted<'_>) -> Result<Vec<(Millis, JobSummary)>> {
    let Wanted { company, key, since, most } = *wanted;
    let latest = "SELECT at, summary FROM jobs WHERE is_single = ?1 AND at >= ?2
        AND company = coalesce(?3, company) AND key = coalesce(?4, key) ORDER BY at DESC LIMIT ?5";
    let mut found = Vec::new();
    for is_single in [false, true] {
        let params = values![is_single, since, company, key, most];
        found.extend(
            sql.query(latest, &params, |row| Some((row.take(), row.json()?)))?
                .into_iter()
                .flatten(),
        );
    }
    Ok(found)
}
