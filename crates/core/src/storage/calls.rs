//! What is kept of MCP calls: the `origins` of their jobs, the `open_calls`, and the `tickets` of those that go on.

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, values};
use serde_json::Value;

use super::{Result, Sql};
use crate::queue::{JobId, ProcessId};

/// A call that goes on after its reply. Only the tools know what its JSON means.
#[derive(Debug, Clone)]
pub struct Ticket {
    pub id: String,
    pub created_at: Millis,
    pub body: Value,
    pub outcome: Option<Value>,
}

pub fn insert_origin(sql: Sql<'_>, job: JobId, origin: &Value) -> Result<()> {
    sql.execute_set("INSERT INTO origins (job, body) $rows", [values![job, Json(origin)]])
}

pub fn origin(sql: Sql<'_>, job: JobId) -> Result<Option<Value>> {
    Ok(sql
        .one("SELECT body FROM origins WHERE job = ?1", &values![job], |row| row.json())?
        .flatten())
}

/// Notes that `process` owes a reply about `job` to a call with this `digest`.
pub fn open(
    sql: Sql<'_>,
    job: JobId,
    digest: &str,
    process: ProcessId,
    expires_at: Millis,
) -> Result<()> {
    let open = "INSERT INTO open_calls (job, digest, process, expires_at) $rows
        ON CONFLICT (job) DO UPDATE SET process = excluded.process, expires_at = excluded.expires_at";
    sql.execute_set(open, [values![job, digest, process, expires_at]])
}

pub fn mark_broken(sql: Sql<'_>, key: &str, expires_at: Millis) -> Result<()> {
    let mark = "UPDATE open_calls SET process = NULL, expires_at = ?2 WHERE job = (SELECT id FROM jobs WHERE key = ?1)";
    sql.execute(mark, &values![key, expires_at])
}

pub fn close(sql: Sql<'_>, key: &str) -> Result<()> {
    sql.execute(
        "DELETE FROM open_calls WHERE job = (SELECT id FROM jobs WHERE key = ?1)",
        &values![key],
    )
}

/// The job of a call with this `digest` that nobody will reply to, unless it has been cancelled since.
pub fn find_interrupted(
    sql: Sql<'_>,
    digest: &str,
    now: Millis,
) -> Result<Option<(JobId, String)>> {
    let broken = "SELECT job, key FROM open_calls JOIN jobs ON jobs.id = job
        WHERE digest = ?1 AND open_calls.expires_at > ?2
        AND NOT EXISTS (SELECT 1 FROM peers WHERE peers.id = process AND liveness = 'live')
        AND NOT EXISTS (SELECT 1 FROM tasks
            WHERE tasks.id BETWEEN first_task AND first_task + total - 1 AND state = 'cancelled')
        ORDER BY job LIMIT 1";
    sql.one(broken, &values![digest, now], |row| (row.take(), row.take()))
}

pub fn insert_ticket(sql: Sql<'_>, ticket: &Ticket, tenant: Option<&str>) -> Result<()> {
    let insert = "INSERT INTO tickets (id, tenant, created_at, body) $rows
        ON CONFLICT (id) DO UPDATE SET tenant = excluded.tenant, claimed_until = NULL, outcome = NULL";
    sql.execute_set(insert, [values![&ticket.id, tenant, ticket.created_at, Json(&ticket.body)]])
}

/// A `tenant` finds only its own.
pub fn ticket(sql: Sql<'_>, id: &str, tenant: Option<&str>) -> Result<Option<Ticket>> {
    let select = "SELECT id, created_at, body, outcome FROM tickets
        WHERE id = ?1 AND coalesce(tenant, '') = coalesce(?2, tenant, '')";
    sql.one(select, &values![id, tenant], |row| Ticket {
        id: row.take(),
        created_at: row.take(),
        body: row.json().unwrap_or_default(),
        outcome: row.json(),
    })
}

pub fn is_claimed(sql: Sql<'_>, id: &str, now: Millis) -> Result<bool> {
    let claimed = "SELECT true FROM tickets WHERE id = ?1 AND claimed_until > ?2";
    Ok(sql.value::<bool>(claimed, &values![id, now])?.is_some())
}

pub fn set_claim(sql: Sql<'_>, id: &str, until: Option<Millis>) -> Result<()> {
    sql.execute("UPDATE tickets SET claimed_until = ?2 WHERE id = ?1", &values![id, until])
}

/// The first outcome stands.
pub fn end_ticket(sql: Sql<'_>, id: &str, outcome: &Value) -> Result<()> {
    sql.execute(
        "UPDATE tickets SET outcome = ?2 WHERE id = ?1 AND outcome IS NULL",
        &values![id, Json(outcome)],
    )
}

pub fn delete_tickets_before(sql: Sql<'_>, time: Millis) -> Result<()> {
    sql.execute("DELETE FROM tickets WHERE created_at < ?1", &values![time])
}
