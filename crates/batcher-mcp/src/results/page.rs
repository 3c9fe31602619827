//! Cuts a list of tasks into results that a host will show its model whole.

use std::collections::{BTreeMap, VecDeque};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use llm_batcher_base::job::{LabelFigures, PlanFigures};
use llm_batcher_base::text::excerpt;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Agreement, Engine, GuaranteeView, Listing, Query, Savings, Status, Tally, TallyCache, TaskId,
    TaskView, Wait,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::score::is_right;
use crate::rows::{parse_json, snake_case};

/// This leaves room for a tool's own fields.
pub const PAGE_BYTES: usize = llm_batcher_mcp_kit::LONGEST_RESULT - 2_000;
/// However much the rest of a result takes, a page makes progress.
const LEAST_ROOM: usize = 4_000;
/// Of the counts by choice, so that they leave room for tasks.
const MOST_COUNT_BYTES: usize = 10_000;
const KEPT_CENSUSES: usize = 16;
const RAISE_CAP: &str = "; get_results with a higher `max_cost_usd` goes on";

/// Of long lists, so that their later pages need not count them again.
static TALLY_CACHES: Mutex<VecDeque<(Query, TallyCache)>> = Mutex::new(VecDeque::new());

/// A place in a list.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    #[serde(flatten)]
    pub query: Query,
    pub status: Option<Status>,
    pub answer: Option<String>,
    /// The next task, and how many characters of its answer have been given.
    at: (TaskId, usize),
}

impl From<Query> for Cursor {
    fn from(query: Query) -> Self {
        Self { query, ..Self::default() }
    }
}

impl Cursor {
    pub fn decode(text: &str) -> Result<Self, Error> {
        let json = URL_SAFE_NO_PAD.decode(text.trim()).ok();
        json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
            Error::argument(
                "cursor",
                "is not one that was given out; pass a `next_cursor` unchanged",
            )
        })
    }

    pub fn is_at_start(&self) -> bool {
        self.at == (0, 0)
    }

    fn encode(&self, at: (TaskId, usize)) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(&Self { at, ..self.clone() }).unwrap_or_default())
    }

    pub fn admits(&self, task: &TaskView) -> bool {
        let has =
            |wanted: &String| task.answer.as_ref().is_some_and(|answer| has_answer(answer, wanted));
        self.status.is_none_or(|status| status == task.status)
            && self.answer.as_ref().is_none_or(has)
    }
}

/// Whether `answer` is the `wanted` one, or has the value that `FIELD=VALUE` names.
fn has_answer(answer: &str, wanted: &str) -> bool {
    let in_field = || {
        let ((name, wanted), object) = (wanted.split_once('=')?, parse_json(answer).ok()?);
        let (_, value) =
            object.as_object()?.iter().find(|(field, _)| snake_case(field) == snake_case(name))?;
        let mut values = value.as_array().into_iter().flatten().chain([value]);
        Some(values.any(|value| is_right(value, wanted.trim())))
    };
    answer.to_lowercase() == wanted.trim().to_lowercase() || in_field() == Some(true)
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct List {
    pub tasks: Vec<Part>,
    pub pending: u64,
    /// By status and by choice.
    pub counts: BTreeMap<String, u64>,
    pub savings: Option<Savings>,
    pub audit: Option<Agreement>,
    pub trust: Option<String>,
    pub guarantee: Option<GuaranteeView>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub plans: Vec<PlanFigures>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<LabelFigures>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub job_id: Option<String>,
    pub next_cursor: Option<String>,
}

/// A task, with all or part of its answer.
#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Part {
    #[serde(flatten)]
    task: TaskView,
    /// For an answer that comes in parts: where this part starts, in characters.
    answer_offset: Option<usize>,
    answer_complete: Option<bool>,
}

/// One page of tasks, with figures over all of them. Without `inline`, only a cursor to them.
/// The caller's own `warnings` come first, and so many bytes are `kept_free`.
pub async fn list(
    engine: &Engine,
    cursor: Cursor,
    inline: bool,
    mut warnings: Vec<String>,
    kept_free: usize,
) -> Result<List, Error> {
    // The key of a kept cache, which must not reach another company.
    let company = engine.tenant().map(String::from).or(cursor.query.company.clone());
    let key = Query { company, ..cursor.query.clone() };
    let list = engine.list(cursor.query.clone(), move |tasks| {
        let tally = tally(tasks, key, cursor.at.0 > 0)?;
        warnings.extend(cursor.answer.as_deref().and_then(|wanted| unknown_field(wanted, &tally)));
        warnings.extend(tally.cap_reached.clone().map(|why| why + RAISE_CAP));
        let mut list = List {
            tasks: Vec::new(),
            pending: tally.pending(),
            counts: counts(&tally),
            savings: tally.savings,
            audit: tally.audit,
            trust: tally.trust,
            guarantee: tally.guarantee,
            warnings: [warnings, tally.warnings].concat(),

            plans: tally.plans,
            labels: tally.labels,

            job_id: cursor.query.job.clone(),
            next_cursor: Some(cursor.encode(cursor.at)),
        };
        if inline {
            fill(&mut list, tasks, &cursor, kept_free)?;
        }
        Ok(list)
    });
    list.await
}

/// Up to `most` tasks with their whole answers. Moves `cursor` past them, except that with
/// `until_pending` it stops at the first unfinished one, which is then the last returned.
pub async fn read(
    engine: &Engine,
    cursor: &mut Cursor,
    most: usize,
    until_pending: bool,
) -> Result<Vec<TaskView>, Error> {
    let start = cursor.clone();
    let read = engine.list(start.query.clone(), move |listing| {
        let (mut tasks, mut next) = (Vec::new(), start.at.0);
        listing.each(next, |id, task| {
            let stops = until_pending && task.status.is_pending();
            tasks.extend(Some(with_remedy(task)).filter(|task| start.admits(task)));
            next = id + TaskId::from(!stops);
            tasks.len() < most && !stops
        })?;
        Ok((tasks, next))
    });
    let (tasks, next) = read.await?;
    cursor.at = (next, 0);
    Ok(tasks)
}

fn tally(tasks: &mut Listing<'_, '_>, key: Query, is_later_page: bool) -> Result<Tally, Error> {
    let kept = || TALLY_CACHES.lock();
    let earlier = kept().iter().find(|(query, _)| is_later_page && *query == key).cloned();
    let (tally, cache) = tasks.tally_after(earlier.map(|(_, cache)| cache))?;
    if cache.is_worth_keeping() {
        let mut kept = kept();
        kept.retain(|(query, _)| *query != key);
        kept.push_front((key, cache));
        kept.truncate(KEPT_CENSUSES);
    }
    Ok(tally)
}

/// Says so if a filter, which then matches nothing, names none of the answers' fields.
fn unknown_field(wanted: &str, tally: &Tally) -> Option<String> {
    let names: Vec<&str> = tally.fields.iter().map(|field| field.name.as_str()).collect();
    let named = wanted.split_once('=').map(|(name, _)| snake_case(name));
    let is_known =
        wanted.starts_with('{') || names.iter().any(|name| named == Some(snake_case(name)));
    let all = names.join(", ");
    (!names.is_empty() && !is_known).then(|| {
        format!("`answer` names no field; give FIELD=VALUE, with one of {}", excerpt(&all, 500))
    })
}

/// A choice that is named like a status is prefixed, and the rarest of very many are summed.
fn counts(tally: &Tally) -> BTreeMap<String, u64> {
    let mut counts: BTreeMap<String, u64> =
        tally.statuses.iter().map(|(status, count)| (status.name().into(), *count)).collect();
    let mut choices: Vec<_> = tally.choices.iter().collect();
    choices.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let mut bytes = 0;
    for (choice, count) in choices {
        bytes += json_length(&(choice, count));
        // A choice had the name `skipped` before a status did, and keeps it where it can.
        let is_taken = |status: &Status| *status != Status::Skipped || tally.count(*status) > 0;
        let name = match Status::ALL.iter().any(|it| it.name() == choice && is_taken(it)) {
            _ if bytes > MOST_COUNT_BYTES => "(other choices)".into(),
            true => format!("choice:{choice}"),
            false => choice.clone(),
        };
        *counts.entry(name).or_default() += count;
    }
    counts
}

fn fill(
    list: &mut List,
    tasks: &Listing<'_, '_>,
    cursor: &Cursor,
    kept_free: usize,
) -> Result<(), Error> {
    let mut room = PAGE_BYTES.saturating_sub(json_length(list) + kept_free).max(LEAST_ROOM);
    let mut next = None;
    tasks.each(cursor.at.0, |id, task| {
        if !cursor.admits(&task) {
            return true;
        }
        let mut part = Part { task: with_remedy(task), answer_offset: None, answer_complete: None };
        let offset = if id == cursor.at.0 { cursor.at.1 } else { 0 };
        let mut length = json_length(&part);
        if offset > 0 || list.tasks.is_empty() && length > room {
            next = cut(&mut part, offset, room).map(|offset| (id, offset));
            length = json_length(&part);
        } else if length > room {
            next = Some((id, 0));
            return false;
        }
        room = room.saturating_sub(length + 1);
        list.tasks.push(part);
        next.is_none()
    })?;
    list.next_cursor = next.map(|at| cursor.encode(at));
    Ok(())
}

/// Names the tool that ends a task's wait, if one does.
fn with_remedy(mut task: TaskView) -> TaskView {
    let remedy = match &task.wait {
        Some(Wait::Window { .. }) => "; flush_group sends it now",
        Some(Wait::Parked) => "; get_results with `resume`, or flush_group, sends it",
        Some(Wait::CapReached(_)) => RAISE_CAP,
        _ => "",
    };
    task.waiting_reason.iter_mut().for_each(|reason| reason.push_str(remedy));
    task
}

/// Keeps as much of the answer from `offset` on as fits `room`. Returns where the rest starts.
fn cut(part: &mut Part, offset: usize, room: usize) -> Option<usize> {
    let answer = part.task.answer.replace(String::new()).unwrap_or_default();
    (part.answer_offset, part.answer_complete) = (Some(offset), Some(false));
    let mut room = room.saturating_sub(json_length(part)).max(LEAST_ROOM / 2);
    let mut rest = answer.chars().skip(offset).peekable();
    let mut text = String::new();
    while let Some(c) = rest.next_if(|c| escaped_length(*c) <= room) {
        room -= escaped_length(c);
        text.push(c);
    }
    let next = rest.peek().map(|_| offset + text.chars().count());
    (part.task.answer, part.answer_complete) = (Some(text), Some(next.is_none()));
    next
}

fn escaped_length(c: char) -> usize {
    match c {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        '\0'..' ' => 6,
        _ => c.len_utf8(),
    }
}

fn json_length(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
