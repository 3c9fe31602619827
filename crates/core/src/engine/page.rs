//! Cuts a list of tasks into results that a host will show its model whole.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::store::{Fault, Query, Tally, TaskId, TaskView, Tx};
use crate::task::Error;

/// Hosts turn results over 45,000 characters into files. This leaves room for a tool's own fields.
const PAGE_BYTES: usize = 43_000;
/// However much the rest of a result takes, a page makes progress.
const LEAST_ROOM: usize = 4_000;

/// A place in a list.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    #[serde(flatten)]
    pub query: Query,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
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

    fn encode(&self, at: (TaskId, usize)) -> String {
        URL_SAFE_NO_PAD.encode(serde_json::to_vec(&Self { at, ..self.clone() }).unwrap_or_default())
    }

    fn admits(&self, task: &TaskView) -> bool {
        let same = |wanted: &String| {
            task.answer
                .as_ref()
                .is_some_and(|answer| answer.to_lowercase() == wanted.trim().to_lowercase())
        };
        self.status.as_ref().is_none_or(|status| status == task.status)
            && self.answer.as_ref().is_none_or(same)
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct List {
    pub tasks: Vec<TaskView>,
    #[serde(flatten)]
    pub tally: Tally,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_cursor: Option<String>,
}

pub(super) fn list(tx: &Tx<'_>, cursor: &Cursor, inline: bool) -> Result<List, Fault> {
    let (tally, job_id) = (tx.tally(&cursor.query)?, cursor.query.job.clone());
    let mut list =
        List { tasks: Vec::new(), tally, job_id, next_cursor: Some(cursor.encode(cursor.at)) };
    if !inline {
        return Ok(list);
    }
    let mut room = PAGE_BYTES.saturating_sub(json_length(&list)).max(LEAST_ROOM);
    let mut next = None;
    tx.views(&cursor.query, cursor.at.0, |id, mut task| {
        if !cursor.admits(&task) {
            return true;
        }
        let offset = if id == cursor.at.0 { cursor.at.1 } else { 0 };
        if offset > 0 || list.tasks.is_empty() && json_length(&task) > room {
            next = cut(&mut task, offset, room).map(|offset| (id, offset));
        } else if json_length(&task) > room {
            next = Some((id, 0));
            return false;
        }
        room = room.saturating_sub(json_length(&task) + 1);
        list.tasks.push(task);
        next.is_none()
    })?;
    list.next_cursor = next.map(|at| cursor.encode(at));
    Ok(list)
}

pub(super) fn read(
    tx: &Tx<'_>,
    mut cursor: Cursor,
    most: usize,
    until_pending: bool,
) -> Result<(Vec<TaskView>, Cursor), Fault> {
    let (mut tasks, mut next) = (Vec::new(), cursor.at.0);
    tx.views(&cursor.query, next, |id, task| {
        let stops = until_pending && task.is_pending();
        tasks.extend(Some(task).filter(|task| cursor.admits(task)));
        next = id + TaskId::from(!stops);
        tasks.len() < most && !stops
    })?;
    cursor.at = (next, 0);
    Ok((tasks, cursor))
}

/// Keeps as much of the answer from `offset` on as fits `room`. Returns where the rest starts.
fn cut(task: &mut TaskView, offset: usize, room: usize) -> Option<usize> {
    let answer = task.answer.replace(String::new()).unwrap_or_default();
    (task.answer_offset, task.answer_complete) = (Some(offset), Some(false));
    let mut room = room.saturating_sub(json_length(task)).max(LEAST_ROOM / 2);
    let mut rest = answer.chars().skip(offset).peekable();
    let mut part = String::new();
    while let Some(c) = rest.next_if(|c| escaped_length(*c) <= room) {
        room -= escaped_length(c);
        part.push(c);
    }
    let next = rest.peek().map(|_| offset + part.chars().count());
    (task.answer, task.answer_complete) = (Some(part), Some(next.is_none()));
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
