//! The timeline's calls, by session. A session whose calls are for several companies has a row for
//! each, so that a company can be shown its own part.

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{DAY, Millis};
use llm_batcher_store::{Result, Row, Sql, ids, values};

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
    sql: Sql<'_>,
    company: &str,
    session: &str,
    steps: impl IntoIterator<Item = Step>,
    now: Millis,
) -> Result<()> {
    let (session, company) = (timeline::identifier(session), excerpt(company, LONGEST_COMPANY));
    let (key, mut steps) = (values![&session, &*company], steps.into_iter().peekable());
    let find = "SELECT id, calls, failed, last_at, after_message FROM sessions
                WHERE name = ?1 AND company = ?2";
    let found = sql.one(find, &key, |row| Tail {
        id: row.take(),
        calls: row.take(),
        failed: row.take(),
        last_at: row.take(),
        after_message: row.take(),
    })?;
    let mut tail = match found {
        Some(tail) => tail,
        None => {
            // A session begins with its first call.
            while steps.next_if_eq(&Step::Message).is_some() {}
            if steps.peek().is_none() {
                return Ok(());
            }
            let create = "INSERT INTO sessions (name, company) VALUES (?1, ?2) RETURNING id";
            let id = sql.value(create, &key)?.unwrap_or_default();
            Tail { id, calls: 0, failed: 0, last_at: 0, after_message: false }
        }
    };

    let prunings = |calls: i64| (calls - 1).div_euclid(PRUNE_EVERY);
    let pruned = prunings(tail.calls);
    for step in steps {
        match step {
            Step::Call(update) => {
                tail.apply(sql, Update { at: update.at.clamp(0, now), ..update })?
            }
            Step::Message => tail.after_message = true,
        }
    }
    sql.execute(
        "UPDATE sessions SET calls = ?1, failed = ?2, last_at = ?3, after_message = ?4 WHERE id = ?5",
        &values![tail.calls, tail.failed, tail.last_at, tail.after_message, tail.id],
    )?;
    if prunings(tail.calls) > pruned { prune(sql, tail.id, now) } else { Ok(()) }
}

impl Tail {
    fn apply(&mut self, sql: Sql<'_>, update: Update) -> Result<()> {
        let Update { at, duration_ms, status, .. } = update;
        let call_id = update.call_id.as_deref().map(timeline::identifier);
        let tool = update.tool.as_deref().map(timeline::name);
        let summary = update.summary.as_deref().map(timeline::summary);
        self.last_at = self.last_at.max(at);

        let known: Option<(i64, Status, Millis)> = match &call_id {
            None => None,
            Some(call_id) => sql.one(
                "SELECT id, status, at FROM calls WHERE session = ?1 AND call_id = ?2",
                &values![self.id, call_id],
                |row| (row.take(), take_status(row), row.take()),
            )?,
        };
        let Some((id, was, began)) = known else {
            let status = status.unwrap_or(Status::Running);
            let after_message = std::mem::take(&mut self.after_message);
            self.calls += 1;
            self.failed += i64::from(status == Status::Failed);
            return sql.execute(
                "INSERT INTO calls (session, call_id, tool, summary, status, at, duration_ms, after_message)
                 VALUES (?1, ?2, coalesce(?3, 'other'), coalesce(?4, ''), ?5, ?6, ?7, ?8)",
                &values![self.id, call_id, tool, summary, name_of(status), at, duration_ms, after_message],
            );
        };

        // Hooks run side by side, so the news that a call began can come after its end.
        if status == Some(Status::Running) && was != Status::Running {
            return Ok(());
        }
        let status = status.unwrap_or(was);
        let ends = was == Status::Running && status != Status::Running;
        let duration_ms = duration_ms.or(ends.then(|| (at - began).max(0)));
        self.failed += i64::from(status == Status::Failed) - i64::from(was == Status::Failed);
        sql.execute(
            "UPDATE calls SET tool = coalesce(?1, tool), summary = coalesce(?2, summary),
                status = ?3, duration_ms = coalesce(?4, duration_ms) WHERE id = ?5",
            &values![tool, summary, name_of(status), duration_ms, id],
        )
    }
}

/// Drops the earliest calls of `session`, and whole sessions from the least recent on.
fn prune(sql: Sql<'_>, session: i64, now: Millis) -> Result<()> {
    sql.execute(
        "DELETE FROM calls WHERE session = ?1
         AND id <= (SELECT id FROM calls WHERE session = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
        &values![session, MOST_CALLS_A_SESSION],
    )?;
    let surplus = sql.column(
        "SELECT id FROM (
             SELECT id, last_at, count(*) OVER newer AS rank,
                    sum(CASE WHEN calls < ?1 THEN calls ELSE ?1 END) OVER newer AS kept
             FROM sessions WINDOW newer AS (ORDER BY last_at DESC, id DESC)) AS ranked
         WHERE rank > ?2 OR kept > ?3 OR last_at < ?4",
        &values![MOST_CALLS_A_SESSION, MOST_SESSIONS, MOST_CALLS, now - KEPT],
    )?;
    sql.execute_set("DELETE FROM sessions WHERE id IN ($rows)", ids(surplus))
}

/// The most recent sessions first; with a `name`, only that one.
pub fn sessions(
    sql: Sql<'_>,
    company: Option<&str>,
    name: Option<&str>,
    most: i64,
) -> Result<Vec<Session>> {
    sql.query(
        "SELECT name, CAST(sum(calls) AS BIGINT), CAST(sum(failed) AS BIGINT), max(last_at) FROM sessions
         WHERE company = coalesce(?1, company) AND name = coalesce(?2, name)
         GROUP BY name ORDER BY 4 DESC, max(id) DESC LIMIT ?3",
        &values![company, name, most],
        |row| Session { session: row.take(), calls: row.take(), failed: row.take(), last_at: row.take() },
    )
}

/// A session's calls, in order of arrival.
pub fn read(sql: Sql<'_>, company: Option<&str>, session: &str) -> Result<Vec<Call>> {
    sql.query(
        "SELECT id, tool, after_message, summary, status, at, duration_ms FROM calls WHERE session IN
         (SELECT id FROM sessions WHERE name = ?1 AND company = coalesce(?2, company)) ORDER BY id",
        &values![session, company],
        |row| Call {
            id: row.take(),
            tool: row.take(),
            after_message: row.take(),
            summary: row.take(),
            status: take_status(row),
            at: row.take(),
            duration_ms: row.take(),
        },
    )
}

fn name_of(status: Status) -> &'static str {
    match status {
        Status::Running => "running",
        Status::Ok => "ok",
        Status::Failed => "failed",
    }
}

fn take_status(row: &mut Row<'_>) -> Status {
    let name: String = row.take();
    [Status::Running, Status::Ok]
        .into_iter()
        .find(|it| name_of(*it) == name)
        .unwrap_or(Status::Failed)
}

#[cfg(test)]
mod tests {
    use llm_batcher_store::Access;

    use super::*;
    use crate::store::tests::{NOW, rows, store};

    fn calls(count: i64, at: Millis) -> impl Iterator<Item = Step> {
        let failed = Update { status: Some(Status::Failed), at, ..Update::default() };
        (0..count).map(move |_| Step::Call(failed.clone()))
    }

    #[test]
    fn a_flood_drops_its_own_earliest_calls_and_keeps_its_counts() {
        let (mut store, _database) = store();
        store.0.begin(Access::Write, &|_| ()).unwrap();
        append(store.sql(), "acme", "quiet", calls(1, NOW - 1), NOW).unwrap();
        append(store.sql(), "acme", "flood", calls(12_000, NOW), NOW).unwrap();
        assert_eq!(rows(store.sql(), "calls"), MOST_CALLS_A_SESSION + 1);
        let flood = &sessions(store.sql(), None, None, 1).unwrap()[0];
        assert_eq!((flood.calls, flood.failed), (12_000, 12_000));
    }

    #[test]
    fn surplus_and_old_sessions_go_with_their_calls() {
        let (mut store, _database) = store();
        store.0.begin(Access::Write, &|_| ()).unwrap();
        for number in 0..MOST_SESSIONS + 5 {
            append(store.sql(), "acme", &number.to_string(), calls(1, NOW), NOW).unwrap();
        }
        assert_eq!((rows(store.sql(), "sessions"), rows(store.sql(), "calls")), (1_000, 1_000));

        let later = NOW + KEPT + 1;
        append(store.sql(), "acme", "new", calls(1, later), later).unwrap();
        assert_eq!((rows(store.sql(), "sessions"), rows(store.sql(), "calls")), (1, 1));
    }
}
