//! What callers can do to tasks that are already queued.

use super::Transaction;
use super::query::{self, Query};
use crate::queue::GroupId;
use crate::queue::job::Ownership;
use crate::queue::task::Ending;
use crate::storage::tasks::Release;
use crate::storage::{Result, jobs, lanes};

/// Closes the window of a company's group. Returns how many tasks that released.
pub fn flush(tx: &mut Transaction<'_>, company: &str, name: &str) -> Result<usize> {
    lanes::group(tx.sql, company, name)?.map_or(Ok(0), |group| close_window(tx, group))
}

pub(super) fn close_window(tx: &mut Transaction<'_>, group: GroupId) -> Result<usize> {
    lanes::close_window(tx.sql, group)?;
    tx.release(Release::Window(group))
}

/// Wakes the parked tasks of `query`, and keeps its jobs from being parked while this process
/// lives. A submitter or an adopter that lives goes on doing so too.
pub fn resume(tx: &mut Transaction<'_>, query: &Query) -> Result<usize> {
    let (filter, me) = (query::filter(tx, query)?.unfinished(), tx.me.id());
    tx.flush_jobs()?;
    let mut jobs = jobs::load(tx.sql, filter.jobs(tx.sql)?)?;
    jobs.retain(|job| job.ownership == Ownership::Shared);
    jobs::adopt(tx.sql, jobs.iter().filter(|job| job.submitter != me).map(|job| job.id), me)?;
    jobs::unpark(tx.sql, &jobs)?;
    let released = tx.release(Release::Parked(&filter))?;
    if released > 0 || jobs.iter().any(|job| job.parked) {
        jobs::renew_parking(tx.sql, &jobs, tx.now)?;
    }
    Ok(released)
}

pub fn cancel(tx: &mut Transaction<'_>, query: &Query) -> Result<usize> {
    let filter = query::filter(tx, query)?;
    tx.end_tasks(filter, &Ending::Cancelled)
}
