//! Deletes old jobs, and all that only they used.

use std::collections::BTreeSet;

use llm_batcher_base::time::Millis;
use llm_batcher_store::{ids, values};

use super::{Result, Sql};
use crate::queue::{GroupId, JobId, LaneId, TaskId};

struct OldJob {
    id: JobId,
    first_task: TaskId,
    total: i64,
    spec: Option<String>,
    lane: Option<LaneId>,
    group: Option<GroupId>,
}

/// Deletes jobs that finished before `time`, until about `most_tasks` have gone. Returns how many did.
pub fn purge(sql: Sql<'_>, time: Millis, most_tasks: i64) -> Result<i64> {
    let oldest = "SELECT id, first_task, total, spec, lane,
            (SELECT group_id FROM tasks WHERE tasks.id = first_task)
        FROM jobs WHERE finished_at < ?1 ORDER BY finished_at LIMIT ?2";
    let mut jobs = sql.query(oldest, &values![time, most_tasks], |row| OldJob {
        id: row.take(),
        first_task: row.take(),
        total: row.take(),
        spec: row.take(),
        lane: row.take(),
        group: row.take(),
    })?;
    let mut tasks = 0;
    jobs.retain(|job| {
        let goes = tasks < most_tasks;
        tasks += job.total * i64::from(goes);
        goes
    });

    let ranges = || jobs.iter().map(|job| values![job.first_task, job.first_task + job.total - 1]);
    sql.execute_set(
        "WITH old (first, last) AS ($rows) DELETE FROM inputs WHERE task IN (
            SELECT task FROM old CROSS JOIN inputs WHERE task BETWEEN first AND last)",
        ranges(),
    )?;
    sql.execute_set(
        "WITH old (first, last) AS ($rows) DELETE FROM tasks WHERE id IN (
            SELECT id FROM old CROSS JOIN tasks WHERE id BETWEEN first AND last)",
        ranges(),
    )?;
    let job_ids = || ids(jobs.iter().map(|job| job.id));
    sql.execute_set("DELETE FROM sources WHERE job IN ($rows)", job_ids())?;
    sql.execute_set("DELETE FROM selectors WHERE job IN ($rows)", job_ids())?;
    sql.execute_set("DELETE FROM origins WHERE job IN ($rows)", job_ids())?;
    sql.execute_set("DELETE FROM open_calls WHERE job IN ($rows)", job_ids())?;
    sql.execute_set("DELETE FROM adopters WHERE job IN ($rows)", job_ids())?;
    sql.execute_set("DELETE FROM jobs WHERE id IN ($rows)", job_ids())?;
    sql.execute_set(
        "DELETE FROM lanes WHERE id IN ($rows)
         AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.spec = lanes.spec AND lane = lanes.id)",
        ids(jobs.iter().filter_map(|job| job.lane).collect::<BTreeSet<_>>()),
    )?;
    sql.execute_set(
        "DELETE FROM groups WHERE id IN ($rows)
         AND NOT EXISTS (SELECT 1 FROM tasks WHERE group_id = groups.id)",
        ids(jobs.iter().filter_map(|job| job.group).collect::<BTreeSet<_>>()),
    )?;
    let specs: BTreeSet<&String> = jobs.iter().filter_map(|job| job.spec.as_ref()).collect();
    sql.execute_set(
        "DELETE FROM specs WHERE hash IN ($rows) AND NOT EXISTS (SELECT 1 FROM jobs WHERE spec = hash)",
        specs.into_iter().map(|spec| values![spec]),
    )?;
    Ok(tasks)
}
