//! What a transaction leaves to be done: when its operations have run, and once it has committed.

use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::event::{self, Event, Fact};
use llm_batcher_base::time::Millis;
use tracing::Level;

use crate::policy::credits::{Quota, Ticket};
use crate::queue::job::Job;
use crate::queue::task::Task;
use crate::queue::{AccountId, JobId, ProcessId, TaskId};

#[derive(Default)]
pub struct Effects {
    /// Jobs that may be withholding answers, and whose tasks have changed. Dispatch takes their next step.
    pub(super) selecting_jobs: BTreeSet<JobId>,
    /// Those of them that have more to do in the next transaction.
    pub(super) postponed_jobs: BTreeSet<JobId>,
    /// Jobs whose end the monitor or the log is to be told of.
    pub(super) ended_jobs: BTreeSet<JobId>,
    /// The tasks that have ended, summed by company and group. Each sum becomes one event.
    pub(super) task_counts: BTreeMap<(String, Option<String>), event::Tasks>,
    /// For the monitor.
    pub events: Vec<Event>,
    pub ended_tasks: Vec<TaskId>,
    pub after_commit: Vec<Box<dyn FnOnce()>>,
    pub reservations: Vec<Reservation>,
    pub dead_processes: Vec<ProcessId>,
    pub has_cancelled_running_task: bool,
    pub has_purged: bool,
}

/// The credits that a request has taken under a rate limit. They are corrected if the commit is slow.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub(super) account: AccountId,
    pub(super) quota: Quota,
    pub ticket: Ticket,
}

impl Effects {
    /// Runs `action` if the transaction commits, and before anyone hears that it has.
    pub fn after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.after_commit.push(Box::new(action));
    }

    pub fn emit(&mut self, at: Millis, company: &str, fact: Fact) {
        self.events.push(Event { id: String::new(), at, company: company.into(), fact });
    }

    pub(super) fn log_start(&mut self, job: &Job, tasks: u32) {
        if tracing::enabled!(Level::INFO) {
            let (key, company, group) = (job.key.clone(), job.company.clone(), job.group.clone());
            self.after_commit(move || {
                tracing::info!(job = key, company, group, tasks, "job started")
            });
        }
    }

    /// Notes what is owed to a `job` that is new or has changed.
    pub(super) fn note_job(&mut self, job: &Job) {
        if job.may_withhold() {
            self.selecting_jobs.insert(job.id);
        }
        if job.pending == 0 && (job.is_listed || tracing::enabled!(Level::INFO)) {
            self.ended_jobs.insert(job.id);
        }
    }

    /// Counts a `task` that has just ended, for the monitor.
    pub(super) fn count_task(&mut self, job: &Job, task: &Task, now: Millis) {
        let counts = self.task_counts.entry((job.company.clone(), job.group.clone())).or_default();
        job.report(task, counts, now);
    }
}
