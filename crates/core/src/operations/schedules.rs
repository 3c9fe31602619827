//! Claims the firings of scheduled tasks, and keeps their outcomes.

use llm_batcher_base::time::{DAY, Millis};

use super::listing::Listing;
use super::query::Query;
use super::task_changes::end_tasks;
use super::{Transaction, control, submit};
use crate::digest::random_name;
use crate::failure::Code;
use crate::failure::TaskFailure;
use crate::queue::admit::NewTask;
use crate::queue::job::{Job, Ownership};
use crate::queue::schedules::{
    CLOCK_CORRECTION, Claim, Finished, Fired, Firing, Occasion, Record, Work,
};
use crate::queue::task::QueueFault;
use crate::queue::task::{Ending, State, Task};
use crate::storage::tasks::{self, Filter, Position};
use crate::storage::{Result, jobs, schedules};
use crate::task::DEFAULT_PRIORITY;

/// Returns the time up to which the schedule's firings have been seen to.
pub fn enrol(tx: &mut Transaction<'_>, schedule: &str, timing: &str) -> Result<Millis> {
    // A firing that a shutdown left unsent is as good as a missed one.
    let parked = schedules::parked(tx.sql, schedule, tx.wall - DAY)?;
    for job in jobs::by_keys(tx.sql, parked.iter().map(String::as_str))? {
        if can_send(tx, &job)? {
            control::resume(tx, &Query::job(&job.key))?;
        }
    }
    schedules::enrol(tx.sql, schedule, timing, tx.wall)
}

pub fn fire(tx: &mut Transaction<'_>, firing: &Firing) -> Result<Claim> {
    if !claim(tx, firing)? {
        return Ok(Claim::Taken);
    }
    if let Some(job) = obstacle(tx, firing)? {
        return schedules::count_skip(tx.sql, &firing.schedule).map(|()| Claim::Skipped(job));
    }
    let started = match &firing.work {
        Work::Prompt(job) => submit::submit(tx, job)?.map_err(|refusal| refusal.to_string()),
        Work::Action => Ok(start_action(tx, firing)?),
        Work::Impossible(cause) => Err(cause.clone()),
    };
    let job = match started {
        Ok(job) => job,
        Err(cause) => {
            let job = start_action(tx, firing)?;
            end_action(
                tx,
                &job,
                Err(Code::NotSubmitted
                    .because("the schedule could not make its task")
                    .quote(cause)),
            )
            .map(|()| job)?
        }
    };
    schedules::add_firing(tx.sql, firing, &job, tx.me.setup.machine.as_deref(), tx.wall)
        .map(|()| Claim::Started(job))
}

/// Whether this process is the first to bring the occasion.
fn claim(tx: &Transaction<'_>, firing: &Firing) -> Result<bool> {
    match &firing.occasion {
        Occasion::Asked => Ok(true),
        Occasion::Due(at) => {
            schedules::claim_time(tx.sql, &firing.schedule, *at, tx.wall + CLOCK_CORRECTION)
        }
        // It may be the output of a schedule in another configuration.
        Occasion::Saved(save) if schedules::is_output_file(tx.sql, &save.path)? => Ok(false),
        Occasion::Saved(save) => {
            schedules::keep_saves_between(tx.sql, tx.wall - DAY, tx.wall)?;
            schedules::claim_save(tx.sql, &firing.schedule, save)
        }
    }
}

/// The earlier firing that this one is skipped for.
fn obstacle(tx: &mut Transaction<'_>, firing: &Firing) -> Result<Option<String>> {
    let Some((key, fired_at)) = schedules::last_like(tx.sql, firing)? else { return Ok(None) };
    let Some(job) = jobs::by_key(tx.sql, &key)? else { return Ok(None) };
    if let Some(finished_at) = job.finished_at {
        return Ok(firing.is_echo_of(fired_at, finished_at - tx.skew()).then_some(key));
    }
    if !job.parked && (jobs::is_attended(tx.sql, &job)? || can_send(tx, &job)?) {
        return Ok(Some(key));
    }
    // Nobody is going to finish it, and it must not block the schedule for good.
    let ending = if job.spec.is_none() { Ending::Failed(cut_short()) } else { Ending::Expired };
    end_tasks(tx, Filter::of(&job), &ending).map(|_| None)
}

fn can_send(tx: &Transaction<'_>, job: &Job) -> Result<bool> {
    Ok(tx
        .spec_of(job)?
        .is_some_and(|spec| tx.me.setup.on_route(&spec.destination.route, "").is_some()))
}

/// Adds a job with no spec, whose one task this process is carrying out.
fn start_action(tx: &mut Transaction<'_>, firing: &Firing) -> Result<String> {
    let next = tx.rows.next_ids("", None)?;
    let job = Job {
        id: next.job,
        key: random_name(),
        company: firing.company.clone(),
        ownership: Ownership::Attended,
        submitter: tx.me.id(),
        first_task: next.first_task,
        total: 1,
        pending: 1,
        submitted_at: tx.now,
        ..Job::default()
    };
    jobs::insert(tx.sql, &job, DEFAULT_PRIORITY, None)?;
    let task = Task::new(job.first_task, job.id, State::Acting, tx.now);
    let labelled = NewTask { label: Some(firing.label.clone()), ..NewTask::default() };
    tasks::insert(tx.sql, Position::default(), None, &[(task, &labelled)]).map(|()| job.key)
}

pub fn end_action(
    tx: &mut Transaction<'_>,
    job: &str,
    outcome: Result<String, TaskFailure>,
) -> Result<()> {
    let Some(job) = jobs::by_key(tx.sql, job)? else { return Ok(()) };
    let ending = outcome.map_or_else(Ending::Failed, Ending::Done);
    end_tasks(tx, Filter::of(&job), &ending).map(drop)
}

/// Notes that a firing's outcome has been written wherever it was to go.
pub fn file_firing(tx: &mut Transaction<'_>, firing: &Finished) -> Result<()> {
    let outcome = fired(tx, &firing.job, firing.at)?;
    schedules::file(tx.sql, &firing.job, outcome.as_ref())
}

pub fn record(tx: &mut Transaction<'_>, schedule: &str) -> Result<Record> {
    let last = match schedules::last(tx.sql, schedule)? {
        Some(last) if last.filed.is_none() => fired(tx, &last.job, last.at)?,
        last => last.and_then(|last| last.filed),
    };
    Ok(Record { last, skipped: schedules::skipped(tx.sql, schedule)? })
}

fn fired(tx: &mut Transaction<'_>, job: &str, at: Millis) -> Result<Option<Fired>> {
    if jobs::by_key(tx.sql, job)?.is_none() {
        return Ok(None);
    }
    let task = Listing::new(tx, &Query::job(job))?.first()?;
    Ok(task.map(|task| Fired { job: job.into(), at, status: task.status, error: task.error }))
}

/// The error of an action whose batcher stopped before the reply came.
pub fn cut_short() -> TaskFailure {
    QueueFault::ActionCutShort.into()
}
