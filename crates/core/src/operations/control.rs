//! What callers can do to tasks that are already queued.

use super::query::{self, Query};
use super::task_changes::{end_tasks_but, release_tasks};
use super::{Transaction, provider_batch};
use crate::failure::TaskFailure;
use crate::queue::job::{CostCap, Job, Ownership};
use crate::queue::task::Ending;
use crate::queue::task::Transition;
use crate::queue::{GroupId, JobId};
use crate::spec::Fallback;
use crate::storage::tasks::{self, Filter, Release};
use crate::storage::{Result, jobs, lanes};

/// Closes the window of a company's group. Returns how many tasks that released.
pub fn flush(tx: &mut Transaction<'_>, company: &str, name: &str) -> Result<usize> {
    lanes::group(tx.sql, company, name)?.map_or(Ok(0), |group| close_window(tx, group))
}

pub(super) fn close_window(tx: &mut Transaction<'_>, group: GroupId) -> Result<usize> {
    lanes::close_window(tx.sql, group)?;
    release_tasks(tx, Release::Window(group))
}

/// Wakes the parked tasks of `query`, and keeps its jobs from being parked while this process
/// lives. A submitter or an adopter that lives goes on doing so too.
pub fn resume(tx: &mut Transaction<'_>, query: &Query) -> Result<usize> {
    let (filter, me) = (query::filter(tx, query)?.unfinished(), tx.me.id());
    let mut jobs = jobs::load(tx.sql, filter.jobs(tx.sql)?)?;
    jobs.retain(|job| job.ownership == Ownership::Shared);
    jobs::adopt(tx.sql, jobs.iter().filter(|job| job.submitter != me).map(|job| job.id), me)?;
    wake(tx, &jobs, &filter)
}

/// Unparks `jobs`, and those of their tasks that are in `filter`.
pub(super) fn wake(tx: &mut Transaction<'_>, jobs: &[Job], filter: &Filter) -> Result<usize> {
    jobs::unpark(tx.sql, jobs)?;
    let mut released = release_tasks(tx, Release::Parked(filter))?;
    // Any of their tasks may wait for checks of the others.
    for job in jobs.iter().filter(|job| job.may_withhold()) {
        released += release_tasks(tx, Release::Parked(&Filter::of(job)))?;
        tx.effects.selecting_jobs.insert(job.id);
    }
    if released > 0 || jobs.iter().any(|job| job.parked) {
        jobs::renew_parking(tx.sql, jobs, tx.now)?;
    }
    Ok(released)
}

/// Stops the jobs that wait for `pool`, except those with a fallback besides the ones that have been `tried`.
pub(super) fn stop_waiting_for(
    tx: &Transaction<'_>,
    pool: &str,
    tried: &[&Fallback],
    error: &TaskFailure,
) -> Result<()> {
    let was_tried = |it: &Fallback| tried.iter().any(|other| other.destination == it.destination);
    for hash in jobs::specs_waiting_for(tx.sql, pool)? {
        if tx.spec(&hash)?.is_none_or(|spec| spec.fallbacks.iter().all(was_tried)) {
            jobs::stop_all(tx.sql, pool, &hash, error)?;
        }
    }
    Ok(())
}

/// Parks a job whose cap would not pay for another request.
pub(super) fn pause_at_cap(tx: &Transaction<'_>, job: JobId) -> Result<()> {
    let Some(mut job) = jobs::by_id(tx.sql, job)? else { return Ok(()) };
    job.cost_cap = job.cost_cap.map(|cap| CostCap { is_reached: true, ..cap });
    jobs::save_progress(tx.sql, [&job])?;
    jobs::set_parked(tx.sql, std::slice::from_ref(&job), Some(tx.now))?;
    tasks::hold_back(tx.sql, Transition::PARK, job.first_task..=job.last_task())
}

/// Gives the unfinished jobs of `query` that have a cap another, which counts what they have spent.
pub fn set_cap(tx: &mut Transaction<'_>, query: &Query, usd: f64) -> Result<()> {
    let ids = query::filter(tx, query)?.unfinished().jobs(tx.sql)?;
    let mut jobs = jobs::load(tx.sql, ids)?;
    for job in &mut jobs {
        job.cost_cap = job.cost_cap.map(|cap| CostCap { usd, is_reached: false, ..cap });
    }
    jobs::save_progress(tx.sql, &jobs)
}

pub fn cancel(tx: &mut Transaction<'_>, query: &Query) -> Result<usize> {
    let filter = query::filter(tx, query)?;
    let spared = provider_batch::cancel(tx, &filter)?;
    end_tasks_but(tx, filter, &Ending::Cancelled, |task| spared.contains(&task.id))
}
