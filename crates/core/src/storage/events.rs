//! The outbox of `events` for the monitor. Each is written with the change that it tells of, and
//! deleted once it is recorded.

use std::collections::BTreeMap;

use llm_batcher_base::event::Event;
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, values};

use super::{Result, Sql, Statement};

/// Of the events in one call to the monitor.
const MOST_BYTES: usize = 256 << 10;

/// The oldest events.
#[derive(Debug, Default)]
pub struct Outbox {
    pub events: Vec<Event>,
    pub receipt: Receipt,
    pub has_more: bool,
}

/// Says which events were read. A row's ID alone would not: once deleted, it is used again.
#[derive(Debug, Default)]
pub struct Receipt {
    last_row: i64,
    last_by_source: BTreeMap<String, i64>,
}

impl Receipt {
    pub fn is_empty(&self) -> bool {
        self.last_by_source.is_empty()
    }
}

/// Adds `events`, numbered from `first` on.
pub fn insert(sql: Sql<'_>, source: &str, first: i64, events: &[Event]) -> Result<()> {
    let rows =
        events.iter().zip(first..).map(|(it, number)| values![source, number, it.at, Json(it)]);
    sql.execute_set("INSERT INTO events (source, number, at, body) $rows", rows)
}

/// An event that cannot be read is left out, and is deleted with the others.
pub fn oldest(sql: Sql<'_>) -> Result<Outbox> {
    let (mut outbox, mut bytes) = (Outbox::default(), 0);
    let all = "SELECT id, source, number, length(body), body FROM events ORDER BY id";
    sql.scan(Statement::new(all, &[]), |row| {
        outbox.receipt.last_row = row.take();
        let (source, number): (String, i64) = (row.take(), row.take());
        bytes += row.take::<usize>();
        outbox.events.extend(row.json().map(|it| Event { id: format!("{source}:{number}"), ..it }));
        outbox.receipt.last_by_source.insert(source, number);
        outbox.has_more = bytes >= MOST_BYTES;
        Ok(!outbox.has_more)
    })?;
    Ok(outbox)
}

pub fn delete(sql: Sql<'_>, receipt: &Receipt) -> Result<()> {
    let delete = "WITH recorded (source, last) AS ($rows) DELETE FROM events WHERE id <= ?1
        AND number <= (SELECT last FROM recorded WHERE recorded.source = events.source)";
    let rows = receipt.last_by_source.iter().map(|(source, last)| values![source, *last]);
    sql.execute_with(delete, &values![receipt.last_row], rows)
}

/// Deletes those of the first `most` events that happened before `time`, and counts them.
pub fn delete_before(sql: Sql<'_>, time: Millis, most: usize) -> Result<usize> {
    let delete = "DELETE FROM events WHERE at < ?1
        AND id < (SELECT id + ?2 FROM events WHERE at < ?1 AND id = (SELECT min(id) FROM events))
        RETURNING id";
    sql.count(delete, &values![time, most])
}
