//! Takes the next step in the test of a job's guarantee, once the last has come back.

use super::Transaction;
use super::task_changes::{release_tasks, save_tasks};
use crate::policy::guarantee::Step;
use crate::queue::job::Job;
use crate::queue::task::Task;
use crate::queue::{TaskId, audit};
use crate::storage::jobs;
use crate::storage::tasks::{self, Filter, Release, sampling};
use crate::storage::{MOST_ROWS, Result};

/// Looks at the jobs under test that have had news. Returns whether any has moved.
pub(super) fn advance(tx: &mut Transaction<'_>) -> Result<bool> {
    let mut has_moved = false;
    for id in std::mem::take(&mut tx.effects.tested_jobs) {
        let job = jobs::by_id(tx.sql, id)?.filter(|job| job.is_under_test() && job.pending > 0);
        if let Some(job) = job
            && !sampling::is_moving(tx.sql, &job)?
        {
            step(tx, job)?;
            has_moved = true;
        }
    }
    Ok(has_moved)
}

fn step(tx: &mut Transaction<'_>, mut job: Job) -> Result<()> {
    // If replies to its batches kept failing, the sample was answered in smaller ones.
    let largest = match tx.spec_of(&job)? {
        Some(spec) => tx.rows.profiles(&spec, &job.company)?.batch_limit(&spec),
        None => 1,
    };
    let (unanswered, now) = (sampling::unanswered(tx.sql, &job)?, tx.now);
    let Some(guarantee_test) = &mut job.guarantee_test else { return Ok(()) };
    let next = guarantee_test.next_step(&unanswered, largest, job.stopped.is_some());
    jobs::save_progress(tx.sql, [&job])?;
    match next {
        Step::Batch(ids) => change(tx, &ids, |task| task.requeue(0, now)),
        Step::Check(ids) => change(tx, &ids, |task| audit::ask_alone(task, now)),
        Step::Discard => {
            sampling::discard_answers(tx.sql, &job)?;
            step(tx, job)
        }
        Step::Release => {
            let batched = unanswered.iter().filter(|task| task.is_batched).map(|task| task.id);
            change(tx, &batched.collect::<Vec<_>>(), |task| audit::release(task, now))?;
            release_tasks(tx, Release::Withheld(&Filter::of(&job))).map(drop)
        }
    }
}

fn change(tx: &mut Transaction<'_>, ids: &[TaskId], change: impl Fn(&mut Task)) -> Result<()> {
    ids.chunks(MOST_ROWS).try_for_each(|ids| {
        let mut tasks = tasks::load(tx.sql, ids.iter().copied())?;
        tasks.iter_mut().for_each(&change);
        save_tasks(tx, tasks)
    })
}
