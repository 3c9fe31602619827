//! Shows tasks as callers see them.

use llm_batcher_base::config::Tier;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::Transaction;
use super::query::{self, Query};
use crate::cost::CostModel;
use crate::messages;
use crate::queue::TaskId;
use crate::queue::job::Job;
use crate::queue::task::{State, Status, Task};
use crate::queue::wait::Wait;
use crate::review::Doubt;
use crate::storage::tasks::Filter;
use crate::storage::{Result, accounts, jobs, lanes, profiles, provider_batches};
use crate::task::TaskError;

/// All that a list of such a job needs is fetched at once.
const SMALL_JOB: u32 = 100;

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TaskView {
    pub id: String,
    pub status: Status,
    pub label: Option<String>,
    pub answer: Option<String>,
    pub error: Option<TaskError>,
    #[serde(skip)]
    pub wait: Option<Wait>,
    pub waiting_reason: Option<String>,
    pub batch_size: Option<u32>,
    pub attempts: Option<u32>,
    /// Given where plans are mixed or there are fallbacks: the model's name, or `classifier`.
    pub answered_by: Option<String>,
    #[serde(skip)]
    pub doubt: Option<Doubt>,
    /// Its answer ends at its caller's cap.
    #[serde(skip)]
    pub is_cut_off: bool,
    /// Its share of the requests that it was in.
    #[serde(skip)]
    pub tokens: f64,
}

/// The tasks of a query, in one snapshot.
pub struct Listing<'a, 'tx> {
    pub(super) tx: &'a mut Transaction<'tx>,
    pub(super) filter: Filter,
}

impl<'a, 'tx> Listing<'a, 'tx> {
    pub(crate) fn new(tx: &'a mut Transaction<'tx>, query: &Query) -> Result<Self> {
        let (filter, job) = query::resolve(tx, query)?;
        job.map_or(Ok(()), |job| prefetch(tx, &job, &filter))?;
        Ok(Self { filter, tx })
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

    pub fn first_unfinished(&mut self) -> Result<Option<TaskView>> {
        Listing { filter: self.filter.clone().unfinished(), tx: &mut *self.tx }.first()
    }

    /// What tasks like those with an answer cost on average, less any checks, if that is known.
    pub fn usual_usd(&mut self) -> Result<Option<f64>> {
        let (mut last, mut done, mut alone, mut batched) = (None, 0.0, 0.0, 0.0);
        self.filter.each(self.tx.sql, |task, _| {
            if task.status() == Status::Done {
                done += 1.0;
                alone += f64::from(task.batch_size == Some(1));
                batched += f64::from(task.batch_size > Some(1));
                last = Some(task);
            }
            Ok(true)
        })?;
        let Some(task) = last else { return Ok(None) };
        let job = load_job(self.tx, &task)?;
        let mean = |cost_model: CostModel<'_>| {
            let ways =
                [(alone, false), (batched, true)].into_iter().filter(|(tasks, _)| *tasks > 0.0);
            ways.map(|(tasks, is_batched)| Some(tasks / done * cost_model.usual_usd(is_batched)?))
                .sum()
        };
        Ok(self.tx.price(&job, mean)?.flatten())
    }

    /// How many tasks took the answers of an earlier run.
    pub fn reused(&self) -> Result<u64> {
        Ok(self.filter.count_reused(self.tx.sql)? as u64)
    }
}

/// Fetches all that a list of these `tasks` of `job` reads, if the job is small.
pub(super) fn prefetch(tx: &Transaction<'_>, job: &Job, tasks: &Filter) -> Result<()> {
    if job.total <= SMALL_JOB
        && let Some(spec) = tx.spec_of(job)?
    {
        tx.sql.prefetch(|sql| {
            tasks.each(sql, |_, _| Ok(true))?;
            jobs::load(sql, [job.id])?;
            profiles::load(sql, &spec.profile_keys(&job.company)).map(drop)
        });
    }
    Ok(())
}

pub(super) fn load_job(tx: &Transaction<'_>, task: &Task) -> Result<Job> {
    Ok(jobs::by_id(tx.sql, task.job)?.unwrap_or_default())
}

pub(super) fn view(
    tx: &Transaction<'_>,
    job: &Job,
    task: Task,
    label: Option<String>,
) -> Result<TaskView> {
    let status = task.status();
    let waiting = if status == Status::Queued { Some(why_waiting(tx, job, &task)?) } else { None };
    let (wait, mut waiting_reason) = waiting.unzip();
    if let State::Running(request) = *task.state()
        && tx.spec_of(job)?.is_some_and(|spec| spec.tier == Tier::Batch)
    {
        let progress =
            provider_batches::of_request(tx.sql, request)?.and_then(|batch| batch.progress());
        waiting_reason = progress.map(|progress| progress.to_string());
    }

    let mixing = tx.spec_of(job)?.filter(|spec| status == Status::Done && spec.has_answerers());
    Ok(TaskView {
        answered_by: mixing.map(|spec| match spec.fallback(task.serving()) {
            Some(fallback) => fallback.destination.model_name.clone(),
            None => spec.name_of(task.answerer).into(),
        }),
        doubt: Doubt::of(&task),
        is_cut_off: task.history.troubles.is_cut_off,
        tokens: task.bill.tokens,
        id: job.name_of(task.id),
        batch_size: task.batch_size.filter(|_| status != Status::Queued),
        attempts: Some(task.history.attempts).filter(|attempts| *attempts > 0),
        status,
        label,
        answer: task.answer().map(String::from),
        error: task.error().map(TaskError::from),
        wait,
        waiting_reason,
    })
}

fn why_waiting(tx: &Transaction<'_>, job: &Job, task: &Task) -> Result<(Wait, String)> {
    let spec = tx.spec_of(job)?;
    let closes_at = match *task.state() {
        State::Held => lanes::window_end(tx.sql, &job.company, job.group.as_deref())?,
        _ => None,
    };
    let findings = tx.me.findings();
    let wait = match (task.state(), &spec) {
        _ if job.reached_cap().is_some() => Wait::CapReached(job.cost_cap.unwrap_or_default()),
        (State::Held, _) => Wait::Window { closes_at: closes_at.unwrap_or(tx.now) },
        (State::Delayed, _) => Wait::Retry { at: task.due_at },
        (State::Parked, _) => Wait::Parked,
        (State::Withheld | State::Following, _) if job.parked => Wait::Parked,
        (_, None) => Wait::NextInLine,
        (_, Some(spec)) if tx.me.setup.on_route(&spec.destination.route, "").is_none() => {
            Wait::NoRoute
        }
        (_, Some(spec)) => {
            let waits = &findings.waits;
            let own = job.lane.and_then(|lane| waits.lanes.get(&lane));
            let company = job.account.and_then(|account| waits.accounts.get(&account));
            let wait = own.or(company).or(waits.pools.get(&spec.destination.pool)).cloned();
            match (task.state(), wait) {
                // It holds up the tasks that they wait for.
                (_, Some(outage @ Wait::Outage { .. })) => outage,
                (State::Withheld, Some(credits @ Wait::Credits(_))) => credits,
                (State::Withheld, wait) => {
                    wait.filter(|_| !job.is_under_test()).unwrap_or(Wait::Checks)
                }
                (State::Following, _) => Wait::Leader,
                (_, wait) => wait.unwrap_or(Wait::NextInLine),
            }
        }
    };
    let mut reason = messages::waiting(
        &wait,
        spec.as_ref().map_or("", |spec| &spec.destination.provider),
        tx.now,
        tx.skew(),
    );
    // A process that sends nothing has met no wait of its own.
    if let Some(spec) = spec.filter(|_| wait == Wait::NextInLine)
        && let Some((_, _, cause)) =
            accounts::pool(tx.sql, &spec.destination.pool)?.health.trouble()
    {
        reason = format!("{reason}, but {}", messages::trouble(cause, &spec.destination.provider));
    }
    Ok(match (&findings.trouble, &task.note) {
        (Some(trouble), _) => (Wait::NextInLine, trouble.to_string()),
        (_, Some(note)) if *task.state() == State::Delayed => (wait, format!("{reason}: {note}")),
        _ => (wait, reason),
    })
}
