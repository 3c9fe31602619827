//! The tasks of a job that wait for checks, and the `selectors` that decide about them.

use std::collections::HashMap;

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, ids, values};

use super::is_in;
use crate::policy::retry::Troubles;
use crate::policy::selector::{Row, Selector};
use crate::queue::job::Job;
use crate::queue::task::StateName;
use crate::queue::{JobId, TaskId};
use crate::spec::Serving;
use crate::storage::{Result, Sql};

/// A task that has not ended, and follows no other.
#[derive(Debug, Clone, Copy)]
pub struct Waiting {
    pub row: Row,
    pub tokens: u32,
    /// Another job's test has passed its answer.
    pub is_proven: bool,
    pub serving: Serving,
}

/// Whether any task of `job` is on its way to an answer.
pub fn is_moving(sql: Sql<'_>, job: &Job) -> Result<bool> {
    // A ready task is found by an index, which mostly spares the scan.
    let any = format!(
        "SELECT CASE WHEN EXISTS (SELECT 1 FROM tasks WHERE lane = ?3 AND state = 'ready') THEN true
            ELSE EXISTS (SELECT 1 FROM tasks WHERE id BETWEEN ?1 AND ?2 AND {}) END",
        is_in(StateName::MOVING)
    );
    Ok(sql.value(&any, &values![job.first_task, job.last_task(), job.lane])? == Some(true))
}

/// Those of `job`, in order.
pub fn waiting(sql: Sql<'_>, job: &Job) -> Result<Vec<Waiting>> {
    let all = "SELECT id, place, state = 'following', audit IS NOT NULL, answerer, batch_size, tokens, proven IS NOT NULL,
        troubles
        FROM tasks WHERE id BETWEEN ?1 AND ?2 AND finished_at IS NULL ORDER BY id";
    let (mut waiting, mut leaders) = (Vec::<Waiting>::new(), HashMap::new());
    sql.query(all, &values![job.first_task, job.last_task()], |found| {
        let (id, place, follows): (TaskId, TaskId, bool) =
            (found.take(), found.take(), found.take());
        // A leader comes before its followers, also one that has taken over.
        if follows {
            if let Some(&at) = leaders.get(&place) {
                let leader: &mut Waiting = &mut waiting[at];
                leader.row.weight += 1;
            }
            return;
        }
        if job.has_followers {
            leaders.insert(place, waiting.len());
        }
        let (has_answer, plan): (bool, _) = (found.take(), super::plan(found));
        waiting.push(Waiting {
            row: Row { index: job.index_of(id), weight: 1, plan: has_answer.then_some(plan) },
            tokens: found.take(),

            is_proven: found.take(),
            serving: found.json().and_then(|it: Troubles| it.serving),
        });
    })?;
    Ok(waiting)
}

/// Up to `most` tasks of `job` whose answers have been withheld since `before` a time.
pub fn with_answers(sql: Sql<'_>, job: &Job, before: Millis, most: usize) -> Result<Vec<TaskId>> {
    let withheld = "SELECT id FROM tasks
        WHERE lane = ?1 AND audit IS NOT NULL AND state = 'withheld' AND due_at < ?2 LIMIT ?3";
    sql.column(withheld, &values![job.lane, before, most])
}

/// Forgets the withheld answers of `tasks`.
pub fn discard(sql: Sql<'_>, tasks: Vec<TaskId>) -> Result<()> {
    sql.execute_set(
        "UPDATE tasks SET audit = NULL, answerer = NULL, proven = NULL WHERE id IN ($rows)",
        ids(tasks),
    )
}

/// The running jobs that may be withholding answers.
pub fn selecting_jobs(sql: Sql<'_>) -> Result<Vec<JobId>> {
    sql.column(
        "SELECT id FROM jobs WHERE finished_at IS NULL AND selection IS NOT NULL AND NOT parked",
        &[],
    )
}

/// Has the withheld tasks of `job` that have no answer go alone, from the `first` on.
pub fn send_alone(sql: Sql<'_>, job: &Job, first: TaskId) -> Result<()> {
    let update = "UPDATE tasks SET batch_limit = 1 WHERE id BETWEEN ?1 AND ?2 AND state = 'withheld' AND audit IS NULL";
    sql.execute(update, &values![first, job.last_task()])
}

/// `None` if the job has none yet, or it is damaged.
pub fn selector(sql: Sql<'_>, job: JobId) -> Result<Option<Selector>> {
    Ok(sql
        .one("SELECT body FROM selectors WHERE job = ?1", &values![job], |row| row.json())?
        .flatten())
}

pub fn save_selector(sql: Sql<'_>, job: JobId, selector: &Selector) -> Result<()> {
    let save = "INSERT INTO selectors (job, body) $rows ON CONFLICT (job) DO UPDATE SET body = excluded.body";
    sql.execute_set(save, [values![job, Json(selector)]])
}

pub fn delete_selector(sql: Sql<'_>, job: JobId) -> Result<()> {
    sql.execute("DELETE FROM selectors WHERE job = ?1", &values![job])
}
