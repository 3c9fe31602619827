//! Shows tasks as callers see them, one by one and in sum.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::Transaction;
use super::query::{self, Query};
use crate::messages;
use crate::policy::savings::{Bill, Savings};
use crate::queue::TaskId;
use crate::queue::job::{Counts, Job};
use crate::queue::task::{Ending, State, Status, Task};
use crate::queue::wait::Wait;
use crate::storage::tasks::{self, Filter};
use crate::storage::{Result, jobs, lanes, requests};
use crate::task::TaskError;

/// A group can hold any number of instructions, and a result must stay short.
const MOST_WARNINGS: usize = 5;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TaskView {
    pub id: String,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<TaskError>,
    #[serde(skip)]
    pub wait: Option<Wait>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
}

/// Figures over all the tasks of a query.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub statuses: BTreeMap<Status, u64>,
    pub choices: BTreeMap<String, u64>,
    pub savings: Option<Savings>,
    pub warnings: Vec<String>,
    /// How many tasks had to be read for this.
    pub tasks_read: usize,
}

impl Tally {
    pub fn count(&self, status: Status) -> u64 {
        self.statuses.get(&status).copied().unwrap_or(0)
    }

    pub fn pending(&self) -> u64 {
        self.count(Status::Queued) + self.count(Status::Running)
    }
}

/// The tasks of a query, in one snapshot.
pub struct Listing<'a, 'tx> {
    tx: &'a mut Transaction<'tx>,
    filter: Filter,
}

impl<'a, 'tx> Listing<'a, 'tx> {
    pub(crate) fn new(tx: &'a mut Transaction<'tx>, query: &Query) -> Result<Self> {
        Ok(Self { filter: query::filter(tx, query)?, tx })
    }

    /// Gives `visit` the tasks from `start` on, in order, until it returns false.
    pub fn each(
        &self,
        start: TaskId,
        mut visit: impl FnMut(TaskId, TaskView) -> bool,
    ) -> Result<()> {
        let mut job = Job::default();
        self.filter.starting_at(start).each(self.tx.sql, |task, label| {
            if job.id != task.job {
                job = load_job(self.tx, &task)?;
            }
            Ok(visit(task.id, view(self.tx, &job, task, label)?))
        })
    }

    pub fn first(&self) -> Result<Option<TaskView>> {
        let mut first = None;
        self.each(0, |_, task| first.replace(task).is_some())?;
        Ok(first)
    }

    /// How many tasks took the answers of an earlier run.
    pub fn reused(&self) -> Result<u64> {
        Ok(self.filter.count_reused(self.tx.sql)? as u64)
    }

    /// A large job that is wholly in the list is not read, since it keeps count itself.
    pub fn tally(&mut self) -> Result<Tally> {
        let (sql, filter, tx) = (self.tx.sql, &self.filter, &mut *self.tx);
        let mut chosen = Counts { choices: Some(BTreeMap::new()), ..Counts::default() };
        let (mut others, mut tally, mut profiles) =
            (Counts::default(), Tally::default(), HashSet::new());
        let mut next = Some(0);
        while let Some(start) = next.take() {
            let (mut job_id, mut chooses) = (0, false);
            filter.starting_at(start).each(sql, |task, _| {
                if std::mem::replace(&mut job_id, task.job) != task.job {
                    let job = load_job(tx, &task)?;
                    let spec = tx.spec_of(&job)?;
                    chooses = spec.as_ref().is_some_and(|spec| spec.choices.is_some());
                    let has_room = tally.warnings.len() < MOST_WARNINGS;
                    if let Some(spec) =
                        spec.filter(|it| has_room && profiles.insert(it.profile.clone()))
                    {
                        let profiles = tx.profiles(&spec, &job.company)?;
                        tally.warnings.extend(messages::batch_warning(&profiles.own, &spec));
                        tally.warnings.extend(messages::schema_warning(&profiles, &spec));
                    }
                    if job.counts.is_some() && covers(filter, &job) {
                        next = Some(job.last_task() + 1);
                        chosen.add(counts_of(tx, job)?);
                        return Ok(false);
                    }
                }
                let counts = if chooses { &mut chosen } else { &mut others };
                counts.count(&task.state);
                counts.bill += task.bill;
                tally.tasks_read += 1;
                Ok(true)
            })?;
        }
        chosen.add(others);
        let Counts { mut statuses, choices, bill } = chosen;
        statuses.retain(|_, count| *count > 0);
        let savings = Some(bill).filter(|bill: &Bill| bill.requests > 0.0).map(Savings::from);
        Ok(Tally { statuses, choices: choices.unwrap_or_default(), savings, ..tally })
    }
}

/// Not through the transaction's cache, which a long list would fill.
fn load_job(tx: &Transaction<'_>, task: &Task) -> Result<Job> {
    Ok(jobs::load(tx.sql, [task.job])?.pop().unwrap_or_default())
}

fn covers(filter: &Filter, job: &Job) -> bool {
    let none_ended_before = |since| since <= job.submitted_at || job.pending == job.total;
    (filter.ids.is_none() && filter.label.is_none() && filter.agent.is_none())
        && filter.range.contains(&job.first_task)
        && filter.range.contains(&job.last_task())
        && filter.since.is_none_or(none_ended_before)
}

/// A job counts its finished tasks. The running ones are in the few requests that are in flight.
fn counts_of(tx: &Transaction<'_>, job: Job) -> Result<Counts> {
    let mut sent =
        if job.pending > 0 { requests::tasks_of(tx.sql, &job.company)? } else { Vec::new() };
    sent.retain(|task| (job.first_task..=job.last_task()).contains(task));
    let running = tasks::unfinished_among(tx.sql, sent)?.len() as u64;
    let mut counts = job.counts.unwrap_or_default();
    let queued = u64::from(job.pending).saturating_sub(running);
    counts.statuses.extend([(Status::Running, running), (Status::Queued, queued)]);
    Ok(counts)
}

fn view(tx: &Transaction<'_>, job: &Job, task: Task, label: Option<String>) -> Result<TaskView> {
    let status = task.state.status();
    let waiting = if status == Status::Queued { Some(why_waiting(tx, job, &task)?) } else { None };
    let (wait, waiting_reason) = waiting.unzip();
    let (answer, error) = match task.state {
        State::Ended(Ending::Done(answer), _) => (Some(answer), None),
        State::Ended(Ending::Failed(error), _) => (None, Some(error)),
        _ => (None, None),
    };
    Ok(TaskView {
        id: format!("{}-{}", job.key, task.id - job.first_task + 1),
        batch_size: task.batch_size.filter(|_| status != Status::Queued),
        attempts: Some(task.history.attempts).filter(|attempts| *attempts > 0),
        status,
        label,
        answer,
        error,
        wait,
        waiting_reason,
    })
}

fn why_waiting(tx: &Transaction<'_>, job: &Job, task: &Task) -> Result<(Wait, String)> {
    let spec = tx.spec_of(job)?;
    let closes_at = match task.state {
        State::Held => lanes::window_end(tx.sql, &job.company, job.group.as_deref())?,
        _ => None,
    };
    let outlook = tx.me.outlook();
    let wait = match (&task.state, &spec) {
        (State::Held, _) => Wait::Window { closes_at: closes_at.unwrap_or(tx.now) },
        (State::Delayed, _) => Wait::Retry { at: task.due_at },
        (State::Parked, _) => Wait::Parked,
        (_, None) => Wait::NextInLine,
        (_, Some(spec)) if tx.me.setup.endpoints.on_route(&spec.route, "").is_none() => {
            Wait::NoRoute
        }
        (_, Some(spec)) => {
            let waits = &outlook.waits;
            let own = job.lane.and_then(|lane| waits.lanes.get(&lane));
            let company = job.account.and_then(|account| waits.accounts.get(&account));
            own.or(company).or(waits.pools.get(&spec.pool)).cloned().unwrap_or(Wait::NextInLine)
        }
    };
    let reason = messages::waiting(
        &wait,
        spec.as_ref().map_or("", |spec| &spec.provider),
        tx.now,
        tx.skew(),
    );
    Ok(match (&outlook.trouble, &task.note) {
        (Some(trouble), _) => (Wait::NextInLine, trouble.to_string()),
        (_, Some(note)) if task.state == State::Delayed => (wait, format!("{reason}: {note}")),
        _ => (wait, reason),
    })
}
