//! Tasks that have ended without an answer.

use llm_batcher_store::values;

use super::decode;
use crate::digest::DIGEST_LENGTH;
use crate::queue::TaskId;
use crate::queue::job::Job;
use crate::queue::task::Task;
use crate::storage::{MOST_ROWS, Result, Sql, Statement};

/// Gives `visit` each failed or expired task of `job`, with its label.
pub fn each(sql: Sql<'_>, job: &Job, mut visit: impl FnMut(Task, Option<String>)) -> Result<()> {
    let unanswered = select!("id BETWEEN ?1 AND ?2 AND state IN ('failed', 'expired') ORDER BY id");
    let params = values![job.first_task, job.last_task()];
    sql.scan(Statement::new(unanswered, &params), |row| {
        visit(decode(row), row.take());
        Ok(true)
    })
}

/// A failed task that still has its input, and is no row that a later `run` has answered.
pub struct Retriable {
    pub task: Task,
    pub place: TaskId,
    pub input: String,
}

/// Some of those of `job`, from task `first` on. None only if there are no more.
pub fn retriable(sql: Sql<'_>, job: &Job, first: TaskId) -> Result<Vec<Retriable>> {
    // Inputs can be megabytes each.
    const STEP: usize = MOST_ROWS / 10;
    let retriable = concat!(
        "SELECT id, job, priority, ",
        changing!(),
        ", place, text FROM inputs JOIN tasks ON id = task
         WHERE task BETWEEN ?1 AND ?2 AND state = 'failed' AND NOT (length(coalesce(cache_key, '')) > ?4 AND EXISTS (
            SELECT 1 FROM tasks AS later WHERE later.cache_key = tasks.cache_key AND later.state = 'done' AND later.id > tasks.id))
         ORDER BY task LIMIT ?3"
    );
    sql.query(retriable, &values![first, job.last_task(), STEP, DIGEST_LENGTH], |row| Retriable {
        task: decode(row),
        place: row.take(),
        input: row.take(),
    })
}
