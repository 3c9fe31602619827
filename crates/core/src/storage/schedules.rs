//! The `schedules`, `firings` and `saves` tables. Their times are the wall clock's.

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, values};

use super::{Result, Sql};
use crate::queue::schedules::{Finished, Fired, Firing, Save};

/// Returns the time up to which the schedule's firings have been seen to. One that is new, or whose
/// `timing` is, has missed nothing.
pub fn enrol(sql: Sql<'_>, schedule: &str, timing: &str, now: Millis) -> Result<Millis> {
    let enrol = "INSERT INTO schedules (key, timing, covered_to) VALUES (?1, ?2, ?3)
        ON CONFLICT (key) DO UPDATE SET timing = ?2,
            covered_to = CASE WHEN schedules.timing IN (?2, '') THEN schedules.covered_to ELSE ?3 END
        RETURNING covered_to";
    Ok(sql.value(enrol, &values![schedule, timing, now])?.unwrap_or(now))
}

/// Gives `schedule` the past of a `former` one, unless it has its own.
pub fn inherit(sql: Sql<'_>, schedule: &str, former: &str) -> Result<()> {
    for (table, column) in [("firings", "schedule"), ("schedules", "key")] {
        let rename = format!(
            "UPDATE {table} SET {column} = ?1
             WHERE {column} = ?2 AND NOT EXISTS (SELECT 1 FROM schedules WHERE key = ?1)"
        );
        sql.execute(&rename, &values![schedule, former])?;
    }
    Ok(())
}

/// Covers the firing that is `due`. False if it was covered already, by no more than `horizon`.
pub fn claim_time(sql: Sql<'_>, schedule: &str, due: Millis, horizon: Millis) -> Result<bool> {
    // The row is missing if the store has been replaced since the schedule was enrolled. An empty
    // timing stands for whichever it is next enrolled with.
    let claim = "INSERT INTO schedules (key, timing, covered_to) VALUES (?1, '', ?2)
        ON CONFLICT (key) DO UPDATE SET covered_to = ?2 WHERE schedules.covered_to NOT BETWEEN ?2 AND ?3
        RETURNING key";
    Ok(sql.count(claim, &values![schedule, due, horizon])? > 0)
}

/// Notes a save. False if it is known already.
pub fn claim_save(sql: Sql<'_>, schedule: &str, save: &Save) -> Result<bool> {
    let claim = "INSERT INTO saves (schedule, path, content, seen_at) VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT (schedule, path) DO UPDATE SET content = ?3, seen_at = ?4
        WHERE saves.seen_at <= ?4 AND (saves.content != ?3 OR saves.seen_at < ?5) RETURNING path";
    let params = values![schedule, &save.path, save.content, save.seen_at, save.differed_at];
    Ok(sql.count(claim, &params)? > 0)
}

pub fn keep_saves_between(sql: Sql<'_>, start: Millis, end: Millis) -> Result<()> {
    sql.execute("DELETE FROM saves WHERE seen_at < ?1 OR seen_at > ?2", &values![start, end])
}

pub fn is_output_file(sql: Sql<'_>, path: &str) -> Result<bool> {
    let any = "SELECT true FROM firings WHERE output_file = ?1 LIMIT 1";
    Ok(sql.value::<bool>(any, &values![path])?.is_some())
}

pub fn count_skip(sql: Sql<'_>, schedule: &str) -> Result<()> {
    let count = "UPDATE schedules SET skipped = skipped + 1 WHERE key = ?1";
    sql.execute(count, &values![schedule])
}

pub fn skipped(sql: Sql<'_>, schedule: &str) -> Result<u32> {
    Ok(sql.value("SELECT skipped FROM schedules WHERE key = ?1", &values![schedule])?.unwrap_or(0))
}

/// Adds a firing, in place of the schedule's earlier ones that have been filed.
pub fn add_firing(
    sql: Sql<'_>,
    firing: &Firing,
    job: &str,
    machine: Option<&str>,
    now: Millis,
) -> Result<()> {
    let Firing { schedule, subject, output_file, .. } = firing;
    sql.execute(
        "DELETE FROM firings WHERE schedule = ?1 AND outcome IS NOT NULL",
        &values![schedule],
    )?;
    sql.execute_set(
        "INSERT INTO firings (schedule, job, fired_at, subject, output_file, machine) $rows",
        [values![schedule, job, now, subject.as_ref(), output_file.as_ref(), machine]],
    )
}

/// The job of the last firing about the same subject as `firing`, and when that was.
pub fn last_like(sql: Sql<'_>, firing: &Firing) -> Result<Option<(String, Millis)>> {
    let last = "SELECT job, fired_at FROM firings
        WHERE schedule = ?1 AND subject IS NOT DISTINCT FROM ?2 ORDER BY id DESC LIMIT 1";
    sql.one(last, &values![&firing.schedule, firing.subject.as_ref()], |row| {
        (row.take(), row.take())
    })
}

/// The jobs of a schedule's firings `since` a time that are parked.
pub fn parked(sql: Sql<'_>, schedule: &str, since: Millis) -> Result<Vec<String>> {
    let parked = "SELECT job FROM firings JOIN jobs ON jobs.key = job
        WHERE schedule = ?1 AND fired_at > ?2 AND parked_at IS NOT NULL AND finished_at IS NULL";
    sql.column(parked, &values![schedule, since])
}

/// But for those whose `output_file` is on another `machine`.
pub fn unfiled(sql: Sql<'_>, machine: Option<&str>) -> Result<Vec<Finished>> {
    let finished =
        "SELECT job, fired_at, subject, output_file FROM firings JOIN jobs ON jobs.key = job
        WHERE outcome IS NULL AND finished_at IS NOT NULL
            AND (output_file IS NULL OR coalesce(machine = ?1, true)) ORDER BY firings.id";
    sql.query(finished, &values![machine], |row| Finished {
        job: row.take(),
        at: row.take(),
        subject: row.take(),
        output_file: row.take(),
    })
}

pub fn file(sql: Sql<'_>, job: &str, outcome: Option<&Fired>) -> Result<()> {
    let file = "UPDATE firings SET outcome = ?1 WHERE job = ?2";
    sql.execute(file, &values![Json(outcome), job])
}

#[derive(Debug)]
pub struct LastFiring {
    pub job: String,
    pub at: Millis,
    pub filed: Option<Fired>,
}

pub fn last(sql: Sql<'_>, schedule: &str) -> Result<Option<LastFiring>> {
    let last =
        "SELECT job, fired_at, outcome FROM firings WHERE schedule = ?1 ORDER BY id DESC LIMIT 1";
    sql.one(last, &values![schedule], |row| LastFiring {
        job: row.take(),
        at: row.take(),
        filed: row.json(),
    })
}
