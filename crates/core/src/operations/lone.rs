//! Spares a lone prompt round trips to the database. What dispatching and listing it will read is
//! known when it is submitted, and so can be prefetched. A wrong guess costs only time.

use super::listing::reads_of_job;
use super::query::Query;
use super::runtime::Process;
use super::transaction::profile_keys;
use crate::queue::job::Job;
use crate::queue::{JobId, LaneId, TaskId};
use crate::spec::Spec;
use crate::storage::tasks::{self, Filter};
use crate::storage::{Result, Sql, jobs};

/// A job of one task, in a lane of its own.
#[derive(Debug, Clone)]
pub struct LoneJob {
    id: JobId,
    key: String,
    lane: LaneId,
    task: TaskId,
    priority: u8,
    profiles: [String; 3],
}

impl LoneJob {
    pub fn of(job: &Job, spec: &Spec, priority: u8) -> Option<Self> {
        let lane = job.lane.filter(|_| job.total == 1 && job.has_own_lane())?;
        let (key, profiles) = (job.key.clone(), profile_keys(spec, &job.company));
        Some(Self { id: job.id, key, lane, task: job.first_task, priority, profiles })
    }

    pub fn dispatch_reads(&self, sql: Sql<'_>) -> Result<()> {
        tasks::ready(sql, self.lane, self.priority, 2)?;
        tasks::inputs(sql, [self.task]).map(drop)
    }
}

/// What a listing of `query` starts with, if that names the lone job which was submitted last.
pub fn listing_reads(sql: Sql<'_>, me: &Process, query: &Query) -> Result<()> {
    let lone = me.last_lone_job().clone();
    let Some(lone) = lone.filter(|it| query.job.as_ref() == Some(&it.key)) else { return Ok(()) };
    jobs::by_key(sql, &lone.key)?;
    reads_of_job(sql, &Filter::range(lone.task..=lone.task), lone.id, &lone.profiles)
}
