//! The `tasks` table, and their `inputs`.

use std::collections::HashMap;
use std::ops::RangeInclusive;

pub use filter::Filter;
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, Value, ids, values};

use super::{Result, Row, Sql, Statement};
use crate::attachment::Attachment;
use crate::failure::TaskFailure;
use crate::policy::packing::Size;
use crate::policy::retry::{History, Troubles};
use crate::policy::selector::{Answerer, Plan};
use crate::queue::admit::NewTask;
use crate::queue::job::Job;
use crate::queue::task::QueueFault;
use crate::queue::task::{Ending, State, StateName, Status, Task, Transition};
use crate::queue::{
    AccountId, GroupId, JobId, LaneId, RequestId, SenderQueueId, TaskId, cache_key,
};

/// The columns that can change, in the order of [`encode`] and [`decode`].
macro_rules! changing {
    () => {
        "state, request, finished_at, failure, answer, tokens, characters, attempts,
         batch_limit, allowance, bounded, troubles, crashes, due_at, expires_at, sent_at,
         batch_size, bill, audit, checked, answerer, proven"
    };
}

/// Selects what [`decode`] reads, and then the label.
macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT id, job, priority, ", changing!(), ", label FROM tasks WHERE ", $rest)
    };
}

// After the macros, which it uses.
pub mod earlier;
pub mod examples;
pub mod failures;
mod filter;
pub mod followers;
pub mod withheld;

fn encode(task: &Task) -> [Value<'_>; 22] {
    let (state, request, finished_at) = match task.state() {
        State::Running(request) => (StateName::Running.into(), Some(*request), None),
        State::Ended(_, at) => (task.status().name(), None, Some(*at)),
        waiting => (StateName::from(waiting).into(), None, None),
    };
    values![
        state,
        request,
        finished_at,
        task.error().or(task.note.as_ref()).map(Json),
        task.answer(),
        task.size.tokens,
        task.size.characters,
        task.history.attempts,
        task.history.batch_limit,
        task.history.allowance,
        task.history.bounded,
        Some(&task.history.troubles).filter(|it| **it != Troubles::default()).map(Json),
        task.crashes,
        task.due_at,
        task.expires_at,
        task.sent_at,
        task.batch_size,
        task.bill,
        task.audit.as_ref().map(Json),
        task.check.as_ref().map(Json),
        (!task.answerer.is_own()).then(|| u32::from(task.answerer)),
        task.audit.as_ref().filter(|answer| answer.is_proven).map(|_| true),
    ]
}

fn decode(row: &mut Row<'_>) -> Task {
    let (id, job, priority) = (row.take(), row.take(), row.take());
    let (state, note) = decode_state(row);
    let mut task = Task::new(id, job, state, 0);
    task.priority = priority;
    task.note = note;
    task.size = Size { tokens: row.take(), characters: row.take() };
    task.history = History {
        attempts: row.take(),
        batch_limit: row.take(),
        allowance: row.take(),
        bounded: row.take(),
        troubles: row.json().unwrap_or_default(),
    };
    task.crashes = row.take();
    task.due_at = row.take();
    task.expires_at = row.take();
    task.sent_at = row.take();
    task.batch_size = row.take();
    task.bill = row.take();
    task.audit = row.json();
    task.check = row.json();
    task.answerer = answerer(row);
    // The `audit` says it too.
    row.take::<Option<bool>>();
    task.damaged = row.damaged;
    task
}

fn answerer(row: &mut Row<'_>) -> Answerer {
    row.take::<Option<u32>>().unwrap_or(0).into()
}

/// Reads `answerer, batch_size`.
fn plan(row: &mut Row<'_>) -> Plan {
    Plan { answerer: answerer(row), size: row.take::<Option<u32>>().unwrap_or(1) }
}

/// The SQL condition that a task is in one of these `states`. Partial indexes need them spelt out.
fn is_in(states: &[StateName]) -> String {
    let quoted: Vec<String> =
        states.iter().map(|state| format!("'{}'", <&str>::from(state))).collect();
    match quoted.as_slice() {
        [only] => format!("state = {only}"),
        several => format!("state IN ({})", several.join(", ")),
    }
}

/// The state, and the note of a task that has not ended.
fn decode_state(row: &mut Row<'_>) -> (State, Option<TaskFailure>) {
    let (state, request, finished_at): (String, Option<RequestId>, Option<Millis>) =
        (row.take(), row.take(), row.take());
    let (note, answer): (Option<TaskFailure>, Option<String>) = (row.json(), row.take());
    let Some(at) = finished_at else {
        let state = match (state.parse(), request) {
            (Ok(StateName::Held), _) => State::Held,
            (Ok(StateName::Ready), _) => State::Ready,
            (Ok(StateName::Delayed), _) => State::Delayed,
            (Ok(StateName::Running), Some(request)) => State::Running(request),
            (Ok(StateName::Withheld), _) => State::Withheld,
            (Ok(StateName::Following), _) => State::Following,
            (Ok(StateName::Acting), _) => State::Acting,
            (other, _) => {
                row.damaged |= other != Ok(StateName::Parked);
                State::Parked
            }
        };
        return (state, note);
    };
    let ending = match (state.as_str(), answer, note) {
        ("done", Some(answer), _) => Ending::Done(answer),
        ("failed", _, Some(failure)) => Ending::Failed(failure),
        ("cancelled", ..) => Ending::Cancelled,
        ("expired", ..) => Ending::Expired,
        ("skipped", ..) => Ending::Skipped,
        _ => Ending::Failed(QueueFault::Damaged.into()),
    };
    (State::Ended(ending, at), None)
}

/// Where the tasks of one job stand in line. A scheduled action stands in none.
#[derive(Debug, Clone, Copy, Default)]
pub struct Position {
    pub lane: Option<LaneId>,
    pub sender_queue: Option<SenderQueueId>,
    pub group: Option<GroupId>,
    /// That of a superseded task.
    pub place: Option<TaskId>,
    pub first_task: TaskId,
}

pub fn insert(
    sql: Sql<'_>,
    position: Position,
    agent: Option<&str>,
    tasks: &[(Task, &NewTask)],
) -> Result<()> {
    let Position { lane, sender_queue, group, place, first_task } = position;
    let rows = tasks.iter().map(|(task, new)| {
        // Only `run` looks for a copy of an answer, and other copies would slow the search for the original.
        let is_copy = task.status() == Status::Done;
        let (label, cache_key) = (
            new.label.as_ref(),
            new.cache_key.as_ref().filter(|it| !is_copy || cache_key::is_numbered(it)),
        );
        let leader = new.repeats.filter(|_| *task.state() == State::Following);
        let place = place.unwrap_or(leader.map_or(task.id, |index| first_task + index as TaskId));
        let fixed = values![
            task.id,
            task.job,
            lane,
            sender_queue,
            group,
            label,
            agent,
            cache_key,
            task.priority,
            place
        ];
        after::<10, 32>(fixed, task)
    });
    sql.execute_set(
        concat!(
            "INSERT INTO tasks (id, job, lane, sender_queue, group_id, label, agent, cache_key, priority, place, ",
            changing!(),
            ") $rows"
        ),
        rows,
    )?;
    let waiting =
        tasks.iter().filter(|(task, _)| task.status() == Status::Queued || task.news.keeps_input);
    let inputs = waiting.map(|(task, new)| values![task.id, &new.input, listed(&new.attachments)]);
    sql.execute_set("INSERT INTO inputs (task, text, attachments) $rows", inputs)
}

fn listed(attachments: &[Attachment]) -> Option<Json<&[Attachment]>> {
    (!attachments.is_empty()).then_some(Json(attachments))
}

/// Writes all that can change about `tasks`, and deletes the inputs that are of no more use.
pub fn update(sql: Sql<'_>, tasks: &[Task]) -> Result<()> {
    let rows = tasks
        .iter()
        .map(|task| after::<4, 26>(values![task.id, task.job, task.priority, 0u8], task));
    // An insert that always meets its row. For a joined update SQLite would first build a table.
    sql.execute_set(
        concat!(
            "INSERT INTO tasks (id, job, priority, place, ",
            changing!(),
            ") $rows ON CONFLICT (id) DO UPDATE SET state = excluded.state,
            request = excluded.request, finished_at = excluded.finished_at,
            failure = excluded.failure, answer = excluded.answer,
            tokens = excluded.tokens, characters = excluded.characters,
            attempts = excluded.attempts, batch_limit = excluded.batch_limit,
            allowance = excluded.allowance, bounded = excluded.bounded,
            troubles = excluded.troubles, crashes = excluded.crashes,
            due_at = excluded.due_at, expires_at = excluded.expires_at, sent_at = excluded.sent_at,
            batch_size = excluded.batch_size, bill = excluded.bill, audit = excluded.audit,
            checked = excluded.checked, answerer = excluded.answerer, proven = excluded.proven"
        ),
        rows,
    )?;
    let ended =
        tasks.iter().filter(|task| task.news.ended_from.is_some() && !task.news.keeps_input);
    sql.execute_set("DELETE FROM inputs WHERE task IN ($rows)", ids(ended.map(|task| task.id)))
}

/// A row of some `fixed` values, and then those of `task` that can change.
fn after<'a, const FIXED: usize, const WIDTH: usize>(
    mut fixed: [Value<'a>; FIXED],
    task: &'a Task,
) -> [Value<'a>; WIDTH] {
    let mut row = [const { Value::Int(0) }; WIDTH];
    row[..FIXED].swap_with_slice(&mut fixed);
    row[FIXED..].swap_with_slice(&mut encode(task));
    row
}

pub fn load(sql: Sql<'_>, tasks: impl IntoIterator<Item = TaskId>) -> Result<Vec<Task>> {
    sql.query_set(select!("id IN ($rows)"), &[], ids(tasks), decode)
}

/// Each of `tasks`, unless it has been purged.
pub fn load_in_order(sql: Sql<'_>, tasks: &[TaskId]) -> Result<Vec<Option<Task>>> {
    let mut found: HashMap<_, _> =
        load(sql, tasks.iter().copied())?.into_iter().map(|task| (task.id, task)).collect();
    Ok(tasks.iter().map(|id| found.remove(id)).collect())
}

/// The tasks of a request whose own list is damaged. It takes a scan.
pub fn leased_to(sql: Sql<'_>, request: RequestId) -> Result<Vec<Task>> {
    sql.query(select!("request = ?1"), &values![request], decode)
}

/// Up to `most` ready tasks of a lane, in their order, from a priority down.
pub fn ready(sql: Sql<'_>, lane: LaneId, priority: u8, most: usize) -> Result<Vec<Task>> {
    let ready = select!(
        "lane = ?1 AND priority <= ?2 AND state = 'ready' ORDER BY priority DESC, place LIMIT ?3"
    );
    sql.query(ready, &values![lane, priority, most], decode)
}

/// The tasks of a lane that wait in their window, in order of arrival.
pub fn held(sql: Sql<'_>, group: GroupId, lane: LaneId) -> Result<Vec<Task>> {
    let held = select!("group_id = ?1 AND lane = ?2 AND state = 'held' ORDER BY id");
    sql.query(held, &values![group, lane], decode)
}

/// Up to `most` tasks that were to be sent by `now`.
pub fn overdue(sql: Sql<'_>, now: Millis, most: usize) -> Result<Vec<Task>> {
    sql.query(select!("expires_at <= ?1 AND request IS NULL LIMIT ?2"), &values![now, most], decode)
}

/// An agent's waiting tasks in a group, each with its place in line.
pub fn of_agent(sql: Sql<'_>, group: GroupId, agent: &str) -> Result<Vec<(Task, TaskId)>> {
    let waiting = concat!(
        "SELECT id, job, priority, ",
        changing!(),
        ", place FROM tasks
         WHERE group_id = ?1 AND agent = ?2 AND finished_at IS NULL AND request IS NULL"
    );
    sql.query(waiting, &values![group, agent], |row| (decode(row), row.take()))
}

/// Those of `tasks` that have not ended, each with the request that holds it.
pub fn unfinished_among(
    sql: Sql<'_>,
    tasks: impl IntoIterator<Item = TaskId>,
) -> Result<Vec<(TaskId, Option<RequestId>)>> {
    let unfinished = "SELECT id, request FROM tasks WHERE id IN ($rows) AND finished_at IS NULL";
    sql.query_set(unfinished, &[], ids(tasks), |row| (row.take(), row.take()))
}

pub fn forget_unanswered_cache_keys(sql: Sql<'_>, job: &Job) -> Result<()> {
    let forget = "UPDATE tasks SET cache_key = NULL WHERE id BETWEEN ?1 AND ?2 AND state != 'done'";
    sql.execute(forget, &values![job.first_task, job.last_task()])
}

/// Stands the tasks of `job` that may yet be sent in its lane, of this sender `queue`.
pub fn move_unanswered(sql: Sql<'_>, job: &Job, queue: SenderQueueId) -> Result<()> {
    let update = "UPDATE tasks SET lane = ?3, sender_queue = ?4
        WHERE id BETWEEN ?1 AND ?2 AND (finished_at IS NULL OR state = 'failed')";
    sql.execute(update, &values![job.first_task, job.last_task(), job.lane, queue])
}

pub fn save_cache_keys(sql: Sql<'_>, cache_keys: &[(TaskId, String)]) -> Result<()> {
    sql.execute_set(
        "WITH new (task, name) AS ($rows) UPDATE tasks SET cache_key = name FROM new WHERE id = task",
        cache_keys.iter().map(|(task, cache_key)| values![*task, cache_key]),
    )
}

/// What a task is to ask.
#[derive(Debug)]
pub struct Input {
    pub task: TaskId,
    pub job_key: String,
    /// In its job.
    pub index: usize,
    pub text: String,
    pub attachments: Vec<Attachment>,
    /// The job whose prompt source `text` has yet to go through.
    pub source_of: Option<JobId>,
}

/// The inputs of those `tasks` whose inputs can be read.
pub fn inputs(sql: Sql<'_>, tasks: impl IntoIterator<Item = TaskId>) -> Result<Vec<Input>> {
    // An audit must ask the same question, not a template rendered anew.
    let inputs = "SELECT task, key, task - first_task,
            CASE WHEN audit IS NULL THEN text ELSE coalesce(rendered, text) END, attachments,
            (SELECT job FROM sources WHERE sources.job = jobs.id AND (audit IS NULL OR rendered IS NULL))
        FROM inputs JOIN tasks ON tasks.id = task JOIN jobs ON jobs.id = tasks.job
        WHERE task IN ($rows)";
    let found = sql.query_set(inputs, &[], ids(tasks), |row| {
        let (task, job_key, index) = (row.take(), row.take(), row.take());
        let (text, attachments) = (row.take(), row.json().unwrap_or_default());
        let input = Input { task, job_key, index, text, attachments, source_of: row.take() };
        (!row.damaged).then_some(input)
    })?;
    Ok(found.into_iter().flatten().collect())
}

pub fn save_rendered<'a>(
    sql: Sql<'_>,
    prompts: impl Iterator<Item = (TaskId, &'a str, &'a [Attachment])>,
) -> Result<()> {
    sql.execute_set(
        "WITH new (task, prompt, attached) AS ($rows)
         UPDATE inputs SET rendered = prompt, attachments = attached FROM new WHERE inputs.task = new.task",
        prompts.map(|(task, prompt, attachments)| values![task, prompt, listed(attachments)]), )
}

/// Those of all tasks that may yet be sent. It takes a scan.
pub fn attachments(sql: Sql<'_>) -> Result<Vec<Attachment>> {
    let lists = "SELECT attachments FROM inputs WHERE attachments IS NOT NULL";
    Ok(sql.query(lists, &[], |row| row.json::<Vec<_>>().unwrap_or_default())?.concat())
}

/// Waiting tasks that are to become ready together.
#[derive(Debug, Clone, Copy)]
pub enum Release<'a> {
    Window(GroupId),
    /// The held tasks of one lane, up to a task.
    Held(GroupId, LaneId, TaskId),
    /// Those whose delay has ended.
    Due,
    Parked(&'a Filter),
    /// Those without an answer.
    Withheld(&'a Filter),
}

/// Puts tasks in line, or parks those whose job is parked. Returns the account of each.
pub fn release(sql: Sql<'_>, which: Release<'_>, now: Millis) -> Result<Vec<AccountId>> {
    let (mut params, mut rows) = (vec![Value::from(now)], Vec::new());
    let (Transition { from, to }, condition) = match which {
        Release::Window(group) => {
            params.push(group.into());
            (Transition::CLOSE_WINDOW, "group_id = ?2".into())
        }
        Release::Held(group, lane, last) => {
            params.extend(values![group, lane, last]);
            (Transition::CLOSE_WINDOW, "group_id = ?2 AND lane = ?3 AND id <= ?4".into())
        }
        Release::Due => (Transition::END_DELAY, "due_at <= ?1".into()),
        Release::Parked(filter) => (Transition::RESUME, filter.condition(&mut params)),
        Release::Withheld(filter) => {
            (Transition::END_TEST, filter.condition(&mut params) + " AND audit IS NULL")
        }
    };
    if let Release::Parked(filter) | Release::Withheld(filter) = which {
        rows = filter.rows();
    }
    let (is_waiting, to): (_, &str) = (is_in(from), to.into());
    let update = format!(
        "UPDATE tasks SET due_at = ?1, state = CASE
            WHEN EXISTS (SELECT 1 FROM jobs WHERE jobs.id = job AND parked) THEN 'parked' ELSE '{to}' END
         WHERE {is_waiting} AND {condition} RETURNING (SELECT account FROM jobs WHERE jobs.id = job)"
);
    sql.rows(Statement { sql: &update, params: &params, rows: &rows, width: 1 }, |row| row.take())
}

/// Takes those of `tasks` out of line that can make the `transition`.
pub fn hold_back(
    sql: Sql<'_>,
    transition: Transition,
    tasks: RangeInclusive<TaskId>,
) -> Result<()> {
    let (is_waiting, to): (_, &str) = (is_in(transition.from), transition.to.into());
    let update =
        format!("UPDATE tasks SET state = '{to}' WHERE id BETWEEN ?1 AND ?2 AND {is_waiting}");
    sql.execute(&update, &values![*tasks.start(), *tasks.end()])
}

/// When a window, a delay or a task's time to be sent next ends.
pub fn next_deadline(sql: Sql<'_>) -> Result<Option<Millis>> {
    let earliest = "SELECT min(at) FROM (
        SELECT min(closes_at) AS at FROM groups WHERE closes_at IS NOT NULL
        UNION ALL SELECT min(due_at) FROM tasks WHERE state = 'delayed'
        UNION ALL SELECT min(expires_at) FROM tasks WHERE expires_at IS NOT NULL AND request IS NULL
    ) AS deadlines";
    sql.value(earliest, &[])
}

pub fn last_id(sql: Sql<'_>) -> Result<TaskId> {
    Ok(sql.value("SELECT max(id) FROM tasks", &[])?.unwrap_or(0))
}

/// The first task of `group` that is unfinished, or has finished `since`.
pub fn first_recent(sql: Sql<'_>, group: GroupId, since: Millis) -> Result<Option<TaskId>> {
    // The sum keeps SQLite from walking the whole group in order of ID to find it.
    let first = "SELECT min(id) FROM (
        SELECT min(id) AS id FROM tasks WHERE group_id = ?1 AND finished_at IS NULL
        UNION ALL SELECT min(id + 0) FROM tasks WHERE group_id = ?1 AND finished_at >= ?2
    ) AS firsts";
    sql.value(first, &values![group, since])
}
