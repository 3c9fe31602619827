//! Spares a single prompt a round trip to the database.
//!
//! Dispatch reads the line after a submission has written to it. But where nobody stood in line, it
//! would only read back the new task. So the line is read first, and the task is handed over in memory.

use super::Survey;
use crate::operations::Transaction;
use crate::operations::runtime::Process;
use crate::operations::submit::{self, OnlyTask, Submitted};
use crate::policy::fairness::Level;
use crate::queue::admit::NewJob;
use crate::queue::job::{Ownership, PromptSource};
use crate::queue::task::{State, Task};
use crate::queue::turn::Head;
use crate::storage::lanes::{self, Contender, Senders};
use crate::storage::tasks::Input;
use crate::storage::{Result, Sql};

/// The only task in its pool's line, as dispatch would read it. The transaction drops this at its next
/// operation, and when any other task joins a line.
pub struct Arrival {
    pub(super) survey: Survey,
    pub(super) pool: String,
    /// The keys of the other pools that have tasks in line.
    pub(super) busy_pools: Vec<String>,
    pub(super) contender: Contender,
    pub(super) task: Task,
    pub(super) input: Input,
}

/// What [`submit`] starts with.
pub fn first_reads(sql: Sql<'_>, me: &Process, new: &NewJob) -> Result<()> {
    if is_single(new) {
        lanes::busy_pools(sql)?;
        Survey::read(sql)?;
    }
    submit::first_reads(sql, me, new)
}

/// Queues `new`, and notes its arrival if it is a single prompt that finds its line empty.
pub fn submit(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Submitted> {
    let before = if is_single(new) { survey_if_empty(tx, &new.spec.pool)? } else { None };
    let submitted = submit::submit(tx, new)??;
    if let Some(((survey, busy_pools), only_task)) = before.zip(submitted.only_task.as_ref()) {
        tx.arrival = arrival(tx, new, only_task, survey, busy_pools);
    }
    Ok(submitted)
}

/// Whether it adds one task, and changes no deadline and no other task. A job in the foreground may
/// cancel those of an earlier run.
fn is_single(new: &NewJob) -> bool {
    new.tasks.len() == 1
        && new.group.is_none()
        && new.expires_in.is_none()
        && new.spec.guarantee.is_none()
        && new.ownership != Ownership::Foreground
}

/// The survey and the busy pools' keys, unless `pool` may have tasks in line or other work is due.
fn survey_if_empty(tx: &Transaction<'_>, pool: &str) -> Result<Option<(Survey, Vec<String>)>> {
    if tx.has_busy_account() || !tx.under_test.is_empty() {
        return Ok(None);
    }
    tx.sql.prefetch(|sql| lanes::busy_pools(sql).and(Survey::read(sql)).map(drop));
    let busy_pools = lanes::busy_pools(tx.sql)?;
    if busy_pools.iter().any(|busy| busy == pool) {
        return Ok(None);
    }
    let survey = Survey::read(tx.sql)?;
    Ok((!survey.is_due(tx.now)).then_some((survey, busy_pools)))
}

fn arrival(
    tx: &Transaction<'_>,
    new: &NewJob,
    OnlyTask { account, position, task, .. }: &OnlyTask,
    survey: Survey,
    busy_pools: Vec<String>,
) -> Option<Arrival> {
    let head = Head {
        task: task.id,
        level: Level { priority: task.priority, since: task.due_at },
        place: task.id,
        job: task.job,
        lane: position.lane?,
        group: None,
        sender_queue: position.sender_queue?,
        mine: false,
    };
    let (route, owner) = (new.spec.route.clone(), new.owner(tx.me.id()));
    let heads = vec![(Senders { route, owner, has_live_one: true }, head)];
    (task.state == State::Ready).then(|| Arrival {
        survey,
        pool: new.spec.pool.clone(),
        busy_pools,
        contender: Contender { account: *account, is_alone: true, heads, ..Contender::default() },
        task: task.clone(),
        input: Input {
            task: task.id,
            job_key: new.key.clone(),
            index: 0,
            text: new.tasks[0].input.clone(),
            source_of: (new.source != PromptSource::Prompts).then_some(task.job),
        },
    })
}
