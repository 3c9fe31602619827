//! The texts and answers that a job's classifier learns from.

use std::ops::RangeInclusive;

use llm_batcher_store::{Row, values};

use crate::queue::TaskId;
use crate::queue::job::Job;
use crate::queue::task::BatchedAnswer;
use crate::storage::{Result, Sql};

#[derive(Debug)]
pub struct Example {
    pub task: TaskId,
    pub text: String,
    /// That of the job's own model, even if it is withheld.
    pub answer: Option<String>,
}

/// Gives `visit` those of `tasks` that the job's own model has answered, and those without an answer.
/// The text of a task with attachments says nothing of it.
pub fn each(
    sql: Sql<'_>,
    tasks: RangeInclusive<TaskId>,
    mut visit: impl FnMut(Example),
) -> Result<()> {
    let examples = "SELECT task, text, answer, audit FROM inputs JOIN tasks ON id = task
        WHERE task BETWEEN ?1 AND ?2 AND answerer IS NULL AND attachments IS NULL AND state IN ('done', 'withheld', 'running') ORDER BY task";
    let visit = |row: &mut Row<'_>| {
        let (task, text, answer): (_, _, Option<String>) = (row.take(), row.take(), row.take());
        let withheld = row.json::<BatchedAnswer>().map(|it| it.batched);
        visit(Example { task, text, answer: answer.or(withheld) });
    };
    sql.query(examples, &values![*tasks.start(), *tasks.end()], visit).map(drop)
}

/// Deletes the inputs that answered tasks of `job` have kept for its classifier.
pub fn forget(sql: Sql<'_>, job: &Job) -> Result<()> {
    let forget = "DELETE FROM inputs WHERE task IN (SELECT id FROM tasks WHERE id BETWEEN ?1 AND ?2 AND state = 'done')";
    sql.execute(forget, &values![job.first_task, job.last_task()])
}
