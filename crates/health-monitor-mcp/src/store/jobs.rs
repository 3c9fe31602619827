//! The jobs that have ended.

use llm_batcher_base::job::JobSummary;
use llm_batcher_base::time::{DAY, Millis};
use rusqlite::{Connection, OptionalExtension, Result, params};

const KEPT: Millis = 30 * DAY;
/// For each company: of its jobs, and as many of its single tasks.
const MOST_KEPT: u32 = 1_000;

pub fn save(db: &Connection, job: &JobSummary, at: Millis, now: Millis) -> Result<()> {
    let is_single = job.total == 1;
    db.prepare_cached(
        "INSERT INTO jobs VALUES (?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET at = excluded.at, summary = excluded.summary WHERE excluded.at >= at",
    )?
    .execute(params![job.job_id, job.company, is_single, at.clamp(0, now), serde_json::json!(job).to_string()])?;
    db.prepare_cached(
        "DELETE FROM jobs WHERE company = ?1 AND is_single = ?2 AND at < (SELECT at FROM jobs
            WHERE company = ?1 AND is_single = ?2 ORDER BY at DESC LIMIT 1 OFFSET ?3)",
    )?
    .execute(params![job.company, is_single, MOST_KEPT])?;
    db.prepare_cached("DELETE FROM jobs WHERE is_single IN (0, 1) AND at < ?")?
        .execute([now - KEPT])
        .map(drop)
}

pub fn ended_at(db: &Connection, key: &str) -> Result<Option<Millis>> {
    db.prepare_cached("SELECT at FROM jobs WHERE key = ?")?
        .query_row([key], |row| row.get(0))
        .optional()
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
pub fn latest(db: &Connection, wanted: &Wanted<'_>) -> Result<Vec<(Millis, JobSummary)>> {
    let Wanted { company, key, since, most } = wanted;
    let mut select = db.prepare_cached(
        "SELECT at, summary FROM jobs WHERE is_single = ? AND at >= ? AND company = coalesce(?, company)
         AND key = coalesce(?, key) ORDER BY at DESC LIMIT ?",
    )?;
    let mut found = Vec::new();
    for is_single in [false, true] {
        for row in select.query_map((is_single, since, company, key, most), |row| row.try_into())? {
            let (at, json): (Millis, String) = row?;
            found.extend(serde_json::from_str(&json).ok().map(|job| (at, job)));
        }
    }
    Ok(found)
}
