//! The `requests` table: those that are in flight.

use super::sql::{Json, values};
use super::{Result, Sql};
use crate::queue::request::{InFlight, Request};
use crate::queue::{ProcessId, RequestId, TaskId};

pub fn insert<'a>(
    sql: Sql<'_>,
    process: ProcessId,
    requests: impl Iterator<Item = (&'a Request, &'a InFlight)>,
) -> Result<()> {
    sql.execute_set(
        "INSERT INTO requests (id, process, pool, company, tokens, profile, suspect, body) $rows",
        requests.map(|(request, InFlight { pool, company, tokens, profile, suspect })| {
            let (profile, body) = (profile.as_ref(), Json(request));
            values![request.id, process, pool, company, *tokens, profile, *suspect, body]
        }),
    )
}

/// Deletes a request and returns it, unless someone has done so before. One whose row is damaged
/// has no tasks.
pub fn take(sql: Sql<'_>, id: RequestId) -> Result<Option<Request>> {
    sql.one("DELETE FROM requests WHERE id = ?1 RETURNING body", &values![id], |row| Request {
        id,
        ..row.json().unwrap_or_default()
    })
}

pub fn of_process(sql: Sql<'_>, process: ProcessId) -> Result<Vec<RequestId>> {
    sql.column("SELECT id FROM requests WHERE process = ?1", &values![process])
}

pub fn in_flight(sql: Sql<'_>) -> Result<Vec<InFlight>> {
    sql.query("SELECT pool, company, tokens, profile, suspect FROM requests", &[], |row| InFlight {
        pool: row.take(),
        company: row.take(),
        tokens: row.take(),
        profile: row.take(),
        suspect: row.take(),
    })
}

/// The tasks that a company's requests left with. Some may have been cancelled since.
pub fn tasks_of(sql: Sql<'_>, company: &str) -> Result<Vec<TaskId>> {
    let bodies = "SELECT body FROM requests WHERE company = ?1";
    let requests = sql.query(bodies, &values![company], |row| row.json::<Request>())?;
    Ok(requests.into_iter().flatten().flat_map(|request| request.tasks).collect())
}
