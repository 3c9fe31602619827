//! Puts a job in the queue: all of it, or none.

use std::collections::HashMap;

use super::query::Query;
use super::{Transaction, control, quota};
use crate::queue::admit::{self, EarlierAnswer, NewJob, Window};
use crate::queue::job::{Job, Ownership, PromptSource};
use crate::queue::prognosis::Prognosis;
use crate::queue::task::{Ending, State, Task};
use crate::queue::{GroupId, LaneId, SenderQueueId, TaskId};
use crate::storage::tasks::{self, Position, Release};
use crate::storage::{Result, accounts, jobs, lanes};
use crate::task::Error;

/// Tasks inserted at a time, so that a large job is not in memory twice, nor a vast statement made.
const INSERT_STEP: usize = 100;

/// Queues `new`, and returns its key; or the key of the job that it repeats.
pub fn submit(tx: &mut Transaction<'_>, new: &NewJob) -> Result<String> {
    try_submit(tx, new)?
}

/// The inner error is a refusal, after which nothing has changed.
pub(super) fn try_submit(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Result<String>> {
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
    let answers = earlier_answers(tx, new)?;
    let pending = answers.iter().filter(|answer| answer.is_none()).count();
    let vacancy = jobs::vacancy(tx.sql, &new.key, Some(&new.spec.hash))?;
    // An operation runs again if the store's log went missing just as it was committed.
    if vacancy.has_key {
        return Ok(Ok(new.key.clone()));
    }
    let unfinished = vacancy.unfinished + tx.unflushed_tasks();
    if let Some(refusal) = quota::refuse_tasks(tx, &new.company, unfinished, pending as i64)? {
        return Ok(Err(refusal));
    }
    if !vacancy.has_spec {
        jobs::insert_spec(tx.sql, &new.spec)?;
    }
    tx.me.cache_spec(&new.spec);

    let (me, account) = (tx.me.id(), accounts::find_or_open(tx.sql, &new.spec.pool, &new.company)?);
    let owner = (new.ownership != Ownership::Shared).then_some(me);
    let queue = lanes::sender_queue(tx.sql, account, &new.spec.route, owner, me)?;
    let entry = match &new.group {
        Some(name) => enter_group(tx, new, name, queue, pending)?,
        None => Entry { group: None, lane: -vacancy.job, place: None, ready: pending },
    };
    let job = Job {
        id: vacancy.job,
        key: new.key.clone(),
        company: new.company.clone(),
        group: new.group.clone(),
        spec: Some(new.spec.hash.clone()),
        account: Some(account),
        lane: Some(entry.lane),
        ownership: new.ownership,
        submitter: me,
        first_task: vacancy.first_task,
        total: new.tasks.len() as u32,
        pending: pending as u32,
        submitted_at: tx.now,
        finished_at: (pending == 0).then_some(tx.now),
        counts: new.counts(&answers, tx.now),
        prognosis: Prognosis::new(pending < answers.len()),
        ..Job::default()
    };
    jobs::insert(tx.sql, &job, new.priority, new.idempotency.as_ref())?;
    if new.source != PromptSource::Prompts {
        jobs::insert_source(tx.sql, job.id, &new.source)?;
    }
    insert_tasks(tx, new, &job, &answers, &entry, queue)?;
    tx.count_unfinished(account, pending as i64)?;
    if entry.ready > 0 {
        tx.set_busy(account, true)?;
    }
    if let Some(group) = entry.group.filter(|_| new.source == PromptSource::Prompts) {
        release_full_by_size(tx, new, group, entry.lane)?;
    }
    tx.keep_job(job);
    Ok(Ok(new.key.clone()))
}

/// For each task of `job`, an answer that it may reuse.
pub fn earlier_answers(tx: &Transaction<'_>, job: &NewJob) -> Result<Vec<Option<EarlierAnswer>>> {
    let memos =
        job.tasks.iter().filter_map(|task| task.memo.as_ref()).filter(|_| job.reuses_answers);
    let mut found: HashMap<_, _> = tasks::earlier_answers(tx.sql, memos)?.into_iter().collect();
    Ok(job.tasks.iter().map(|task| found.remove(task.memo.as_ref()?)).collect())
}

/// Where a job's tasks stand in line.
struct Entry {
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
) -> Result<Entry> {
    let group = lanes::open_window(tx.sql, &new.company, name, tx.now + new.window)?;
    let lane = lanes::lane(tx.sql, &new.spec.hash, group, queue)?;

    let superseded = match new.agent.as_ref().filter(|_| new.supersede) {
        Some(agent) => tasks::of_agent(tx.sql, group, agent)?,
        None => Vec::new(),
    };
    let (mut superseded, places): (Vec<Task>, Vec<TaskId>) = superseded.into_iter().unzip();
    let was_leaving = superseded.iter().any(|task| task.state == State::Ready);
    superseded.iter_mut().for_each(|task| task.end(Ending::Cancelled, tx.now));
    tx.save_tasks(superseded)?;

    let (held, less_urgent_leave) = lanes::occupancy(tx.sql, group, lane, new.priority)?;
    let window = Window { held, overtakes: was_leaving || less_urgent_leave };
    let (held_leave, ready) = window.release(arriving, new.spec.max_tasks);
    if held_leave {
        tx.release(Release::Held(group, lane, TaskId::MAX))?;
    }
    Ok(Entry { group: Some(group), lane, place: places.into_iter().min(), ready })
}

fn insert_tasks(
    tx: &Transaction<'_>,
    new: &NewJob,
    job: &Job,
    answers: &[Option<EarlierAnswer>],
    entry: &Entry,
    queue: SenderQueueId,
) -> Result<()> {
    let Entry { group, lane, place, ready } = *entry;
    let position = Position { lane: Some(lane), sender_queue: Some(queue), group, place };
    let mut tasks = NewJob::states(answers, ready, tx.now).enumerate().map(|(index, state)| {
        let batch_size = answers[index].as_ref().and_then(|earlier| earlier.batch_size);
        let id = job.first_task + index as TaskId;
        (Task { id, job: job.id, batch_size, ..new.task(index, state, tx.now) }, &new.tasks[index])
    });
    for _ in 0..new.tasks.len().div_ceil(INSERT_STEP) {
        let part: Vec<_> = tasks.by_ref().take(INSERT_STEP).collect();
        tasks::insert(tx.sql, position, new.agent.as_deref(), &part)?;
    }
    Ok(())
}

/// A batch is also full when the next task would not fit the model.
fn release_full_by_size(
    tx: &mut Transaction<'_>,
    new: &NewJob,
    group: GroupId,
    lane: LaneId,
) -> Result<()> {
    let Some(endpoint) = tx.me.setup.endpoints.on_route(&new.spec.route, &new.spec.provider) else {
        return Ok(());
    };
    let mut held = tasks::held(tx.sql, group, lane)?;
    held.retain(|task| task.history.batch_limit.is_none());
    if let Some(last) = admit::full_by_size(&held, &new.spec, &endpoint.terms, tx.now) {
        tx.release(Release::Held(group, lane, last))?;
    }
    Ok(())
}
