//! What callers can do to tasks that are already queued.

use std::collections::HashMap;

use super::Transaction;
use super::query::{self, Query};
use crate::queue::GroupId;
use crate::queue::job::{Job, Ownership};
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

    let mut gone = HashMap::new();
    let mut needs_adopter = |job: &&Job| {
        let has_gone =
            |other| *gone.entry(other).or_insert_with(|| tx.sql.0.exists(other) != Some(true));
        job.submitter != me
            && job.adopter != Some(me)
            && (job.parked || job.adopter.is_none_or(has_gone))
    };
    jobs::set_adopter(
        tx.sql,
        jobs.iter().filter(&mut needs_adopter).map(|job| job.id).collect(),
        me,
    )?;
    jobs.retain(|job| job.parked);
    jobs::set_parked(tx.sql, &jobs, None)?;
    tx.release(Release::Parked(&filter))
}

pub fn cancel(tx: &mut Transaction<'_>, query: &Query) -> Result<usize> {
    let filter = query::filter(tx, query)?;
    tx.end_tasks(filter, &Ending::Cancelled)
}
