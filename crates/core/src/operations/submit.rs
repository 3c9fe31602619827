//! Puts a job in the queue: all of it, or none.

use super::query::Query;
use super::reuse::{cancel_paused, paused_tasks, sources_among, take_over_test};
use super::task_changes::{release_tasks, save_tasks};
use super::{Transaction, control, quota};
use crate::cost::CostModel;
use crate::queue::admit::{self, COUNTED_JOB, NewJob, OpenCall, Window};
use crate::queue::job::{CostCap, Counts, Job, PromptSource};
use crate::queue::job_health::JobHealth;
use crate::queue::selection::Selection;
use crate::queue::sources::{AnswerSource, EarlierAnswer};
use crate::queue::task::{Ending, State, Task};
use crate::queue::{GroupId, JobId, LaneId, SenderQueueId, TaskId};
use crate::storage::tasks::earlier;
use crate::storage::tasks::{self, Position, Release};
use crate::storage::{Result, Sql, accounts, calls, jobs, lanes, profiles};
use crate::task::Error;

/// Tasks inserted at a time, so that a large job is not in memory twice, nor a vast statement made.
const INSERT_STEP: usize = 100;

/// What [`submit`] starts with.
pub fn prefetch_reads(sql: Sql<'_>, new: &NewJob) -> Result<()> {
    if let Some(idempotency) = &new.idempotency {
        jobs::by_idempotency(sql, &new.company, &idempotency.key)?;
    }
    jobs::next_ids(sql, &new.key, Some(&new.spec.hash))?;
    accounts::find(sql, &new.spec.destination.pool, &new.company)?;
    profiles::load(sql, &new.spec.profile_keys(&new.company)).map(drop)
}

/// Queues `new`, and returns its key, or that of the job that it repeats. The inner error is a refusal, after which nothing has changed.
pub fn submit(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Result<String>> {
    if let Some(idempotency) = &new.idempotency
        && let Some((key, fingerprint)) =
            jobs::by_idempotency(tx.sql, &new.company, &idempotency.key)?
    {
        if fingerprint != idempotency.fingerprint {
            let problem =
                "was already used with other arguments; repeat that call exactly, or use a new key";
            return Ok(Err(Error::argument("idempotency_key", problem)));
        }
        return control::resume(tx, &Query::job(&key)).map(|_| Ok(key));
    }
    if let Some(call) = &new.open_call
        && let Some((job, key)) = calls::find_interrupted(tx.sql, &call.digest, tx.now)?
    {
        open_call(tx, job, call)?;
        return control::resume(tx, &Query::job(&key)).map(|_| Ok(key));
    }
    let paused = paused_tasks(tx, new)?;
    let sources = sources_among(tx, new, &paused)?;
    let (pending, asked) =
        (sources.count(AnswerSource::is_pending), sources.count(AnswerSource::is_asked));
    let next = tx.rows.next_ids(&new.key, Some(&new.spec.hash))?;
    // An operation runs again if the store's log went missing just as it was committed.
    if next.has_key {
        return Ok(Ok(new.key.clone()));
    }

    if let Some(refusal) = quota::refuse_tasks(tx, &new.company, next.unfinished, pending as i64)? {
        return Ok(Err(refusal));
    }
    let mut selection = sources.goal.map(Selection::new);
    if let Some(selection) = &mut selection {
        take_over_test(tx, new, &sources, &paused, next.job, selection)?;
    }
    cancel_paused(tx, &paused)?;
    if !next.has_spec {
        jobs::insert_spec(tx.sql, &new.spec)?;
    }
    tx.me.cache_spec(&new.spec);

    let (me, account) =
        (tx.me.id(), accounts::find_or_open(tx.sql, &new.spec.destination.pool, &new.company)?);
    tx.sql.prefetch(|sql| accounts::load(sql, account, tx.today()).map(drop));
    let queue =
        lanes::sender_queue(tx.sql, account, &new.spec.destination.route, new.owner(me), me)?;
    // Before the first write, which drops what has been prefetched.
    tx.rows.load_accounts(account)?;

    let (terms, profiles) = (tx.terms(&new.spec), tx.rows.profiles(&new.spec, &new.company)?);
    let cost_model = terms.as_ref().map(|terms| CostModel {
        spec: &new.spec,
        terms,
        profiles: &profiles,
        now: tx.now,
    });

    // A job's own lane is its negated ID, which cannot clash with that of a group's lane.
    let own_lane = Placement { group: None, lane: -next.job, place: None, ready: asked };
    let placement = match &new.settings.group.as_ref().map(|group| new.window_name(group)) {
        None => own_lane,
        // A test would not hold for a batch with other jobs' tasks, and a cap could not be held to.
        Some(name) if selection.is_some() || new.settings.max_cost_usd.is_some() => {
            let group = lanes::open_window(tx.sql, &new.company, name, tx.now + new.window)?;
            Placement { group: Some(group), ..own_lane }
        }
        Some(name) => enter_group(tx, new, name, queue, asked)?,
    };
    let mut job = Job {
        id: next.job,
        key: new.key.clone(),
        company: new.company.clone(),
        group: new.settings.group.clone(),
        spec: Some(new.spec.hash.clone()),
        account: Some(account),
        lane: Some(placement.lane),
        ownership: new.ownership,
        submitter: me,
        is_listed: new.is_listed,
        first_task: next.first_task,
        total: new.tasks.len() as u32,
        pending: pending as u32,
        submitted_at: tx.now,
        finished_at: (pending == 0).then_some(tx.now),
        counts: (new.tasks.len() >= COUNTED_JOB).then(|| Counts::of(Some(&new.spec))),
        health: JobHealth::new(sources.count(AnswerSource::has_answer) > 0),
        selection,
        has_followers: sources.count(|source| matches!(source, AnswerSource::Follows(_))) > 0,
        question: (new.prompt_source != PromptSource::Prompts).then(|| new.question.clone()),
        cost_cap: new.settings.max_cost_usd.map(|usd| CostCap { usd, ..CostCap::default() }),
        ..Job::default()
    };
    let position = Position {
        lane: Some(placement.lane),
        sender_queue: Some(queue),
        group: placement.group,
        place: placement.place,
        first_task: job.first_task,
    };
    insert_tasks(tx, new, &mut job, &sources.of_tasks, position, placement.ready, cost_model)?;
    jobs::insert(tx.sql, &job, new.priority(), new.idempotency.as_ref())?;
    if new.prompt_source != PromptSource::Prompts {
        jobs::insert_source(tx.sql, job.id, &new.prompt_source)?;
    }
    new.origin.iter().try_for_each(|origin| calls::insert_origin(tx.sql, job.id, origin))?;
    new.open_call.iter().try_for_each(|call| open_call(tx, job.id, call))?;
    tx.rows.count_unfinished(account, pending as i64)?;
    if placement.ready > 0 {
        tx.rows.set_busy(account, true)?;
    }
    if let Some(group) = placement.group.filter(|_| new.prompt_source == PromptSource::Prompts) {
        release_full_by_size(tx, new, group, placement.lane)?;
    }
    tx.effects.log_start(&job, job.total);
    tx.effects.note_job(&job);
    Ok(Ok(new.key.clone()))
}

fn open_call(tx: &Transaction<'_>, job: JobId, call: &OpenCall) -> Result<()> {
    calls::open(tx.sql, job, &call.digest, tx.me.id(), tx.now + call.wait + OpenCall::RESENT_WITHIN)
}

/// Queues `new` and returns its key, or else the oldest running job that is asking some of its prompts. That is one
/// transaction, so of two runs that start together, one finds the other.
pub fn submit_unless_asked(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Result<String, Job>> {
    if tx.rows.next_ids("", None)?.unfinished > 0 {
        let cache_keys = new.tasks.iter().filter_map(|task| task.cache_key.as_ref());
        let asking = jobs::load(tx.sql, earlier::jobs_asking(tx.sql, cache_keys)?)?.into_iter();
        if let Some(other) =
            asking.filter(|job| !job.parked && job.key != new.key).min_by_key(|job| job.id)
        {
            return Ok(Err(other));
        }
    }
    Ok(Ok(submit(tx, new)??))
}

/// Where a job's tasks stand in line.
struct Placement {
    group: Option<GroupId>,
    lane: LaneId,
    place: Option<TaskId>,
    /// How many of them need not wait for the window.
    ready: usize,
}

fn enter_group(
    tx: &mut Transaction<'_>,
    new: &NewJob,
    name: &str,
    queue: SenderQueueId,
    arriving: usize,
) -> Result<Placement> {
    let group = lanes::open_window(tx.sql, &new.company, name, tx.now + new.window)?;
    let lane = lanes::lane(tx.sql, &new.spec.hash, group, queue)?;

    let superseded = match new.agent.as_ref().filter(|_| new.supersede) {
        Some(agent) => tasks::of_agent(tx.sql, group, agent)?,
        None => Vec::new(),
    };
    let (mut superseded, places): (Vec<Task>, Vec<TaskId>) = superseded.into_iter().unzip();
    let was_leaving = superseded.iter().any(|task| *task.state() == State::Ready);
    superseded.iter_mut().for_each(|task| task.end(Ending::Cancelled, tx.now));
    save_tasks(tx, superseded)?;

    let (held, less_urgent_leave) = lanes::occupancy(tx.sql, group, lane, new.priority())?;
    let window = Window { held, overtakes: was_leaving || less_urgent_leave };
    let (held_leave, ready) = window.release(arriving, new.spec.max_tasks);
    if held_leave {
        release_tasks(tx, Release::Held(group, lane, TaskId::MAX))?;
    }
    Ok(Placement { group: Some(group), lane, place: places.into_iter().min(), ready })
}

/// Stores the tasks of `job`, so many of them `ready`, and counts those that are done already.
fn insert_tasks(
    tx: &mut Transaction<'_>,
    new: &NewJob,
    job: &mut Job,
    sources: &[AnswerSource],
    position: Position,
    mut ready: usize,
    cost_model: Option<CostModel<'_>>,
) -> Result<()> {
    let saving = |task: &Task, kept: &EarlierAnswer| {
        let repeat =
            |it: CostModel<'_>| it.dedupe_saving(task.size.tokens, &kept.answer, kept.plan);
        cost_model.map(repeat).unwrap_or_default()
    };
    let mut part = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        let state = match ready {
            _ if job.is_under_test() => State::Withheld,
            0 => State::Held,
            _ => State::Ready,
        };
        ready = ready.saturating_sub(source.is_asked().into());
        let task = new.task(job, index, source, state, saving, tx.now);
        if let Some(counts) = job.counts.as_mut().filter(|_| !source.is_pending()) {
            counts.add_task(&task, Some(&new.spec));
        }
        if matches!(source, AnswerSource::Duplicate(_)) && !source.is_pending()
            || task.error().is_some()
        {
            tx.effects.count_task(job, &task, tx.now);
        }
        if part.len() == INSERT_STEP {
            tasks::insert(tx.sql, position, new.agent.as_deref(), &part)?;
            part.clear();
        }
        part.push((task, &new.tasks[index]));
    }
    tasks::insert(tx.sql, position, new.agent.as_deref(), &part)
}

/// A batch is also full when the next task would not fit the model.
fn release_full_by_size(
    tx: &mut Transaction<'_>,
    new: &NewJob,
    group: GroupId,
    lane: LaneId,
) -> Result<()> {
    let Some(endpoint) =
        tx.me.setup.on_route(&new.spec.destination.route, &new.spec.destination.provider)
    else {
        return Ok(());
    };
    let mut held = tasks::held(tx.sql, group, lane)?;
    held.retain(|task| task.history.batch_limit.is_none());
    if let Some(last) = admit::full_by_size(&held, &new.spec, &endpoint.terms, tx.now) {
        release_tasks(tx, Release::Held(group, lane, last))?;
    }
    Ok(())
}
