//! Sets a job going again: its failed tasks, or those that were paused.

use std::collections::{BTreeMap, HashSet};

use llm_batcher_base::event::{self, Fact};
use llm_batcher_base::time::{MINUTE, Millis};

use super::query::{self, Query};
use super::{Transaction, control, provider_batch, quota};
use crate::consolidation::envelope::mentions_envelope;
use crate::policy::evidence::FLOOR_TASKS;
use crate::queue::TaskId;
use crate::queue::job::{Counts, Job, Ownership, PromptSource};
use crate::queue::job_health::JobHealth;
use crate::queue::selection::Stage;
use crate::queue::task::{State, Status};
use crate::spec::{Destination, Spec, SpecBody};
use crate::storage::tasks::failures::{self, Retriable};
use crate::storage::tasks::withheld;
use crate::storage::tasks::{self, Filter};
use crate::storage::{Result, accounts, jobs, lanes};
use crate::task::Error;

/// Which job, for whom, and who is to send it if nobody else is.
#[derive(Debug, Clone)]
pub struct Revival {
    pub job: String,
    pub company: Option<String>,
    pub ownership: Ownership,
}

/// Asks the failed tasks again, in their own job. Returns how many there were.
pub fn retry(tx: &mut Transaction<'_>, revival: &Revival) -> Result<usize> {
    let mut job = query::job(tx, &revival.job, revival.company.as_deref())?;
    let counts = count_tasks(tx, &job)?;
    let failed = counts.statuses.get(&Status::Failed).copied().unwrap_or(0);
    if failed == 0 {
        return Ok(0);
    }
    refuse_retry(tx, &job)?.map_or(Ok(()), |problem| Err(Error::argument("job_id", problem)))?;
    let unfinished = tx.rows.next_ids("", None)?.unfinished;
    quota::refuse_tasks(tx, &job.company, unfinished, failed as i64)?.map_or(Ok(()), Err)?;
    take_over(tx, &mut job, revival.ownership)?;

    // So many tasks get a test of their own, unless the others had none. Otherwise a lone answer keeps the goal.
    let is_tested = job.pending == 0 && failed as usize >= FLOOR_TASKS;
    if let Some(selection) =
        job.selection.as_mut().filter(|it| is_tested && it.stage != Stage::Unchecked)
    {
        *selection = selection.renewed();
        withheld::delete_selector(tx.sql, job.id)?;
    }
    let reopened = reopen(tx, &job)?;
    let count: u32 = reopened.values().sum();
    job.pending += count;
    job.finished_at = None;
    job.stopped = None;
    job.health = JobHealth::new(counts.statuses.contains_key(&Status::Done));
    job.counts = job.counts.is_some().then(|| count_tasks(tx, &job)).transpose()?;
    tx.effects.note_job(&job);
    jobs::save_progress(tx.sql, [&job])?;
    jobs::set_scores(tx.sql, job.id, &[])?;
    if let Some(account) = job.account {
        tx.rows.count_unfinished(account, count.into())?;
        tx.rows.set_busy(account, true)?;
    }
    // Dated as the failures were, so that a task counts once in every timeframe.
    for (minute, reopened) in reopened {
        let fact = event::Tasks { group: job.group.clone(), reopened, ..event::Tasks::default() };
        tx.effects.emit(minute, &job.company, Fact::Tasks(fact));
    }
    tx.effects.log_start(&job, count);
    Ok(count as usize)
}

/// The counts that `job` would have kept.
fn count_tasks(tx: &Transaction<'_>, job: &Job) -> Result<Counts> {
    let mut counts = Counts::of(tx.spec_of(job)?.as_deref());
    Filter::of(job).each(tx.sql, |task, _| {
        counts.bill += task.bill;
        if !task.status().is_pending() {
            counts.count(&task);
        }
        Ok(true)
    })?;
    Ok(counts)
}

/// Whether any process could ask its tasks again.
pub(super) fn is_retriable(tx: &Transaction<'_>, job: &Job) -> Result<bool> {
    let has_closure =
        jobs::sources(tx.sql, [job.id])?.iter().any(|it| it.1 == PromptSource::Closure);
    Ok(!has_closure && tx.spec_of(job)?.is_some_and(|spec| !spec.is_live_call()))
}

fn refuse_retry(tx: &Transaction<'_>, job: &Job) -> Result<Option<String>> {
    let problem = match () {
        () if job.spec.is_none() => "names a scheduled action; run its schedule again",
        () if !is_retriable(tx, job)? => {
            "names a task that only its caller could send; make that call again"
        }
        () if job.pending > 0 && job.parked => {
            "names a job that is paused; resume or cancel it first"
        }
        () if job.pending > 0 && job.is_under_test() => {
            "names a job whose batches are being tested; retry it when that has ended"
        }
        () if failures::retriable(tx.sql, job, job.first_task)?.is_empty() => {
            "names a job whose failed rows have no prompts: a later run has answered them, their files could not be \
             read, or they failed under an earlier release; repeat its command"
        }
        () => return Ok(None),
    };
    Ok(Some(problem.into()))
}

/// Puts the failed tasks in line. Returns how many had failed in each minute of the wall clock.
fn reopen(tx: &mut Transaction<'_>, job: &Job) -> Result<BTreeMap<Millis, u32>> {
    let (mut reopened, mut next) = (BTreeMap::new(), job.first_task);
    let mut places: HashSet<TaskId> = HashSet::new();
    loop {
        let mut tasks = Vec::new();
        for Retriable { mut task, place, input } in failures::retriable(tx.sql, job, next)? {
            if let State::Ended(_, at) = *task.state() {
                *reopened.entry((at - tx.skew()) / MINUTE * MINUTE).or_default() += 1;
            }
            task.reopen(job.is_certified() || mentions_envelope(&input), tx.now);
            if job.is_under_test() {
                task.withhold(tx.now);
            }
            if job.has_followers && !places.insert(place) {
                task.follow_leader();
            }
            tasks.push(task);
        }
        let Some(last) = tasks.last() else { return Ok(reopened) };
        next = last.id + 1;
        tasks::update(tx.sql, &tasks)?;
    }
}

/// Sends the unfinished tasks of a job that is paused, or that nobody attends. Returns their count.
pub fn resume(tx: &mut Transaction<'_>, revival: &Revival) -> Result<usize> {
    let mut job = query::job(tx, &revival.job, revival.company.as_deref())?;
    if job.pending > 0 && job.ownership == Ownership::Shared {
        control::wake(tx, std::slice::from_ref(&job), &Filter::of(&job).unfinished())?;
        job.parked = false;
        provider_batch::hasten(tx, &job)?;
        take_over(tx, &mut job, revival.ownership)?;
        control::resume(tx, &Query::job(&job.key))?;
    }
    Ok(job.pending as usize)
}

/// Whether no process is sending the job of this `key`, since it is paused or its submitter has gone.
pub fn is_idle(tx: &mut Transaction<'_>, key: &str) -> Result<bool> {
    let job = query::job(tx, key, None)?;
    Ok(job.parked || job.ownership == Ownership::Shared && !jobs::is_attended(tx.sql, &job)?)
}

/// Makes `job` this process's, unless it is running under a live one. It goes to its provider as that is
/// now configured, since a new key or URL is the usual remedy.
fn take_over(tx: &mut Transaction<'_>, job: &mut Job, ownership: Ownership) -> Result<()> {
    let Some(old) = tx.spec_of(job)? else { return Ok(()) };
    let source = jobs::sources(tx.sql, [job.id])?.pop().map_or(PromptSource::Prompts, |it| it.1);
    let needs_files = source.may_read_files() || old.has_attachments;
    let is_foreign = needs_files && !tx.me.setup.is_here(&old.destination.route);
    if (job.pending > 0 || is_foreign) && jobs::is_attended(tx.sql, job)? {
        return Ok(());
    }
    if is_foreign {
        let problem = "names a job that reads the files of another machine; go on with it there";
        return Err(Error::argument("job_id", problem));
    }
    let endpoint = tx.me.setup.endpoints.get(Some(&old.destination.provider))?;
    if let Some(model) =
        old.destination.chosen_model.as_ref().filter(|model| **model != endpoint.model)
    {
        let problem =
            format!("names a job of `run --model {model}`; go on with it by `batcher-mcp jobs`");
        return Err(Error::argument("job_id", problem));
    }
    let chosen_model = old.destination.chosen_model.clone();
    let destination =
        Destination { chosen_model, ..tx.me.setup.destination(endpoint, needs_files) };
    let mut body = SpecBody { destination, ..old.body.clone() };
    for cheaper in &mut body.search.cheaper {
        // Another model under the same name has not been tested. If the old one is gone, the job goes on without it.
        let now = tx.me.setup.cheaper(&cheaper.destination.provider, old.tier).ok();
        if let Some(now) = now.filter(|now| now.destination.model == cheaper.destination.model) {
            *cheaper = now;
        }
    }
    for fallback in &mut body.fallbacks {
        let now = tx.me.setup.cheaper(&fallback.destination.provider, old.tier).ok();
        if let Some(now) = now.filter(|now| now.destination.model == fallback.destination.model) {
            fallback.destination = now.destination;
        }
    }
    let spec = Spec::new(body)?;
    if !tx.rows.next_ids("", Some(&spec.hash))?.has_spec {
        jobs::insert_spec(tx.sql, &spec)?;
    }
    if spec.destination.model != old.destination.model {
        // Or a later job would take this model's answers for the other's.
        tasks::forget_unanswered_cache_keys(tx.sql, job)?;
        job.question = None;
    }
    let account = accounts::find_or_open(tx.sql, &spec.destination.pool, &job.company)?;
    if let Some(before) = job.account.replace(account) {
        tx.rows.count_unfinished(before, -i64::from(job.pending))?;
        tx.rows.count_unfinished(account, job.pending.into())?;
    }
    job.spec = Some(spec.hash.clone());
    job.ownership = ownership;
    job.submitter = tx.me.id();
    move_to_own_lane(tx, job, &spec.destination.route)?;
    jobs::delete_spec_if_unused(tx.sql, &old.hash)?;
    tx.rows.set_busy(account, true)
}

/// Stores who sends `job`, and stands its tasks in that line.
pub(super) fn move_to_own_lane(tx: &Transaction<'_>, job: &mut Job, route: &str) -> Result<()> {
    let Some(account) = job.account else { return Ok(()) };
    let owner = (job.ownership != Ownership::Shared).then_some(job.submitter);
    let queue = lanes::sender_queue(tx.sql, account, route, owner, job.submitter)?;
    job.lane = Some(-job.id);
    jobs::save_sender(tx.sql, job)?;
    tasks::move_unanswered(tx.sql, job, queue)
}
