//! The tasks that trials and guarantees draw from, and those that they wait for.

use std::collections::HashMap;

use llm_batcher_store::values;

use super::{decode, is_in};
use crate::policy::guarantee::Unanswered;
use crate::queue::job::Job;
use crate::queue::task::{StateName, Task};
use crate::queue::{LaneId, TaskId};
use crate::storage::{Result, Sql};

pub fn has_audits_under_way(sql: Sql<'_>, lane: LaneId) -> Result<bool> {
    let is_under_way = is_in(StateName::UNDER_WAY);
    let any = format!(
        "SELECT true FROM tasks WHERE lane = ?1 AND audit IS NOT NULL AND {is_under_way} LIMIT 1"
    );
    Ok(sql.value::<bool>(&any, &values![lane])?.is_some())
}

/// Up to `most` tasks of a lane that are ready to be asked again alone.
pub fn ready_audits(sql: Sql<'_>, lane: LaneId, most: usize) -> Result<Vec<Task>> {
    // The concatenation keeps SQLite from walking all that is ready in the lane.
    let ready = select!("lane = ?1 AND audit IS NOT NULL AND state || '' = 'ready' LIMIT ?2");
    sql.query(ready, &values![lane, most], decode)
}

/// For each of some ranges of IDs, the first task in it that is ready and may join any batch.
pub fn first_fresh(sql: Sql<'_>, ranges: &[(TaskId, TaskId)]) -> Result<Vec<Task>> {
    let first = concat!(
        "WITH ranges (low, high) AS ($rows) ",
        select!(
            "id IN (SELECT (SELECT id FROM tasks WHERE id BETWEEN low AND high AND state = 'ready'
                AND batch_limit IS NULL ORDER BY id LIMIT 1) FROM ranges)"
        )
    );
    sql.query_set(first, &[], ranges.iter().map(|(low, high)| values![*low, *high]), decode)
}

/// Whether any task of `job` is on its way to an answer.
pub fn is_moving(sql: Sql<'_>, job: &Job) -> Result<bool> {
    let is_moving = is_in(StateName::MOVING);
    let any = format!("SELECT true FROM tasks WHERE id BETWEEN ?1 AND ?2 AND {is_moving} LIMIT 1");
    Ok(sql.value::<bool>(&any, &values![job.first_task, job.last_task()])?.is_some())
}

/// The tasks of a job that is not moving, in order.
pub fn unanswered(sql: Sql<'_>, job: &Job) -> Result<Vec<Unanswered>> {
    let all = "SELECT id, place, state = 'following', audit IS NOT NULL FROM tasks
               WHERE id BETWEEN ?1 AND ?2 AND finished_at IS NULL ORDER BY id";
    let mut leaders = HashMap::new();
    sql.query(all, &values![job.first_task, job.last_task()], |row| {
        let (id, place, follows): (TaskId, TaskId, bool) = (row.take(), row.take(), row.take());
        // A leader comes before its followers, also one that has taken over.
        let leader = if job.has_followers { *leaders.entry(place).or_insert(id) } else { id };
        Unanswered { id, asked_as: if follows { leader } else { id }, is_batched: row.take() }
    })
}

/// Forgets the withheld answers of `job`.
pub fn discard_answers(sql: Sql<'_>, job: &Job) -> Result<()> {
    let discard = "UPDATE tasks SET audit = NULL
                   WHERE id BETWEEN ?1 AND ?2 AND state = 'withheld' AND audit IS NOT NULL";
    sql.execute(discard, &values![job.first_task, job.last_task()])
}
