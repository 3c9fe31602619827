//! The timeline's calls, by session. A session whose calls are for several companies has a row for
//! each, so that a company can be shown its own part.

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{DAY, Millis};
use rusqlite::types::{FromSql, FromSqlResult, ToSql, ToSqlOutput, ValueRef};
use rusqlite::{Connection, OptionalExtension, Result, params};

use crate::timeline::{self, Call, Session, Status, Step, Update};

const KEPT: Millis = 30 * DAY;
pub const MOST_SESSIONS: i64 = 1_000;
const MOST_CALLS: i64 = 200_000;
/// So that one busy session does not push out all the others.
const MOST_CALLS_A_SESSION: i64 = 10_000;
/// Pruning takes a scan, so it is done for a session's first call and then once in this many.
const PRUNE_EVERY: i64 = 1_000;
/// The batcher accepts no longer name.
const LONGEST_COMPANY: usize = 1_000;

/// A row of `sessions`, while it is being added to.
struct Tail {
    id: i64,
    calls: i64,
    failed: i64,
    last_at: Millis,
    after_message: bool,
}

pub fn append(
    db: &Connection,
    company: &str,
    session: &str,
    steps: impl IntoIterator<Item = Step>,
    now: Millis,
) -> Result<()> {
    let key = (timeline::identifier(session), excerpt(company, LONGEST_COMPANY));
    let mut steps = steps.into_iter().peekable();
    let find = "SELECT id, calls, failed, last_at, after_message FROM sessions
                WHERE name = ? AND company = ?";
    let found = db.prepare_cached(find)?.query_row(key.clone(), |row| row.try_into()).optional()?;
    let mut tail = match found {
        Some((id, calls, failed, last_at, after_message)) => {
            Tail { id, calls, failed, last_at, after_message }
        }
        None => {
            // A session begins with its first call.
            while steps.next_if_eq(&Step::Message).is_some() {}
            if steps.peek().is_none() {
                return Ok(());
            }
            let create = "INSERT INTO sessions (name, company) VALUES (?, ?)";
            let id = db.prepare_cached(create)?.insert(key)?;
            Tail { id, calls: 0, failed: 0, last_at: 0, after_message: false }
        }
    };

    let prunings = |calls: i64| (calls - 1).div_euclid(PRUNE_EVERY);
    let pruned = prunings(tail.calls);
    for step in steps {
        match step {
            Step::Call(update) => {
                tail.apply(db, Update { at: update.at.clamp(0, now), ..update })?
            }
            Step::Message => tail.after_message = true,
        }
    }
    db.prepare_cached(
        "UPDATE sessions SET calls = ?, failed = ?, last_at = ?, after_message = ? WHERE id = ?",
    )?
    .execute((tail.calls, tail.failed, tail.last_at, tail.after_message, tail.id))?;
    if prunings(tail.calls) > pruned { prune(db, tail.id, now) } else { Ok(()) }
}

impl Tail {
    fn apply(&mut self, db: &Connection, update: Update) -> Result<()> {
        let Update { at, duration_ms, status, .. } = update;
        let call_id = update.call_id.as_deref().map(timeline::identifier);
        let tool = update.tool.as_deref().map(timeline::name);
        let summary = update.summary.as_deref().map(timeline::summary);
        self.last_at = self.last_at.max(at);

        let known: Option<(i64, Status, Millis)> = match &call_id {
            None => None,
            Some(call_id) => db
                .prepare_cached(
                    "SELECT id, status, at FROM calls WHERE session = ? AND call_id = ?",
                )?
                .query_row((self.id, call_id), |row| row.try_into())
                .optional()?,
        };
        let Some((id, was, began)) = known else {
            let status = status.unwrap_or(Status::Running);
            let after_message = std::mem::take(&mut self.after_message);
            self.calls += 1;
            self.failed += i64::from(status == Status::Failed);
            let sql = "INSERT INTO calls
                       VALUES (NULL, ?, ?, coalesce(?, 'other'), coalesce(?, ''), ?, ?, ?, ?)";
            let row = (self.id, call_id, tool, summary, status, at, duration_ms, after_message);
            return db.prepare_cached(sql)?.execute(row).map(drop);
        };

        // Hooks run side by side, so the news that a call began can come after its end.
        if status == Some(Status::Running) && was != Status::Running {
            return Ok(());
        }
        let status = status.unwrap_or(was);
        let ends = was == Status::Running && status != Status::Running;
        let duration_ms = duration_ms.or(ends.then(|| (at - began).max(0)));
        self.failed += i64::from(status == Status::Failed) - i64::from(was == Status::Failed);
        let sql = "UPDATE calls SET tool = coalesce(?, tool), summary = coalesce(?, summary),
                   status = ?, duration_ms = coalesce(?, duration_ms) WHERE id = ?";
        db.prepare_cached(sql)?.execute(params![tool, summary, status, duration_ms, id]).map(drop)
    }
}

/// Drops the earliest calls of `session`, and whole sessions from the least recent on.
fn prune(db: &Connection, session: i64, now: Millis) -> Result<()> {
    db.prepare_cached(
        "DELETE FROM calls WHERE session = ?1
         AND id <= (SELECT id FROM calls WHERE session = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
    )?
    .execute((session, MOST_CALLS_A_SESSION))?;
    db.prepare_cached(
        "DELETE FROM sessions WHERE id IN (
             SELECT id FROM (
                 SELECT id, last_at, count(*) OVER newer AS rank,
                        sum(min(calls, ?1)) OVER newer AS kept
                 FROM sessions WINDOW newer AS (ORDER BY last_at DESC, id DESC))
             WHERE rank > ?2 OR kept > ?3 OR last_at < ?4)",
    )?
    .execute((MOST_CALLS_A_SESSION, MOST_SESSIONS, MOST_CALLS, now - KEPT))
    .map(drop)
}

/// The most recent sessions first; with a `name`, only that one.
pub fn sessions(
    db: &Connection,
    company: Option<&str>,
    name: Option<&str>,
    most: i64,
) -> Result<Vec<Session>> {
    db.prepare_cached(
        "SELECT name, sum(calls), sum(failed), max(last_at) FROM sessions
         WHERE company = coalesce(?, company) AND name = coalesce(?, name)
         GROUP BY name ORDER BY 4 DESC, max(id) DESC LIMIT ?",
    )?
    .query_map((company, name, most), |row| {
        let (session, calls, failed, last_at) = row.try_into()?;
        Ok(Session { session, calls, failed, last_at })
    })?
    .collect()
}

/// A session's calls, in order of arrival.
pub fn read(db: &Connection, company: Option<&str>, session: &str) -> Result<Vec<Call>> {
    db.prepare_cached(
        "SELECT id, tool, after_message, summary, status, at, duration_ms FROM calls WHERE session IN
         (SELECT id FROM sessions WHERE name = ? AND company = coalesce(?, company)) ORDER BY id",
    )?
    .query_map((session, company), |row| {
        let (id, tool, after_message, summary, status, at, duration_ms) = row.try_into()?;
        Ok(Call { id, tool, after_message, summary, status, at, duration_ms })
    })?
    .collect()
}

impl ToSql for Status {
    fn to_sql(&self) -> Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::from(match self {
            Self::Running => "running",
            Self::Ok => "ok",
            Self::Failed => "failed",
        }))
    }
}

impl FromSql for Status {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Ok(match value.as_str()? {
            "running" => Self::Running,
            "ok" => Self::Ok,
            _ => Self::Failed,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::{NOW, rows, store};

    fn calls(count: i64, at: Millis) -> impl Iterator<Item = Step> {
        let failed = Update { status: Some(Status::Failed), at, ..Update::default() };
        (0..count).map(move |_| Step::Call(failed.clone()))
    }

    #[test]
    fn a_flood_drops_its_own_earliest_calls_and_keeps_its_counts() {
        let store = store();
        append(&store.0, "acme", "quiet", calls(1, NOW - 1), NOW).unwrap();
        append(&store.0, "acme", "flood", calls(12_000, NOW), NOW).unwrap();
        assert_eq!(rows(&store, "calls"), MOST_CALLS_A_SESSION + 1);
        let flood = &sessions(&store.0, None, None, 1).unwrap()[0];
        assert_eq!((flood.calls, flood.failed), (12_000, 12_000));
    }

    #[test]
    fn surplus_and_old_sessions_go_with_their_calls() {
        let store = store();
        for number in 0..MOST_SESSIONS + 5 {
            append(&store.0, "acme", &number.to_string(), calls(1, NOW), NOW).unwrap();
        }
        assert_eq!((rows(&store, "sessions"), rows(&store, "calls")), (1_000, 1_000));

        let later = NOW + KEPT + 1;
        append(&store.0, "acme", "new", calls(1, later), later).unwrap();
        assert_eq!((rows(&store, "sessions"), rows(&store, "calls")), (1, 1));
    }
}
