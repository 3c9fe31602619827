//! The `requests` table: those that are in flight.

use std::collections::HashMap;

use llm_batcher_store::{Json, ids, values};

use super::{Result, Sql};
use crate::policy::spending::Amount;
use crate::queue::request::{InFlight, Phase, Request};
use crate::queue::{ProcessId, RequestId, TaskId};

pub fn insert<'a>(
    sql: Sql<'_>,
    process: ProcessId,
    requests: impl Iterator<Item = (&'a Request, &'a InFlight)>,
) -> Result<()> {
    sql.execute_set(
        "INSERT INTO requests (id, process, pool, company, tokens, usd, profile, suspect, job,
            phase, rendering_since, body) $rows",
        requests.map(|(request, it)| {
            let (phase, since) = match it.phase {
                Phase::Rendering(since) => ("rendering", Some(since)),
                Phase::AwaitingSlot => ("awaiting_slot", None),
                Phase::Sent | Phase::Deferred => ("sent", None),
                Phase::Flex => ("flex", None),
                Phase::Probe => ("probe", None),
                Phase::Training => ("training", None),
            };
            let InFlight { pool, company, reserved, profile, suspect, job, .. } = it;
            let (profile, body) = (profile.as_ref(), Json(request));
            values![
                request.id,
                process,
                pool,
                company,
                reserved.tokens,
                reserved.usd,
                profile,
                *suspect,
                *job,
                phase,
                since,
                body
            ]
        }),
    )
}

/// False if the request is gone.
pub fn mark_sent(sql: Sql<'_>, id: RequestId) -> Result<bool> {
    Ok(sql.count("UPDATE requests SET phase = 'sent' WHERE id = ?1 RETURNING id", &values![id])?
        > 0)
}

/// Those that nobody has settled or taken. One whose row is damaged has no tasks.
pub fn load(
    sql: Sql<'_>,
    requests: impl IntoIterator<Item = RequestId>,
) -> Result<HashMap<RequestId, Request>> {
    let bodies = "SELECT id, phase = 'awaiting_slot', body FROM requests WHERE id IN ($rows)";
    let found = sql.query_set(bodies, &[], ids(requests), |row| {
        let id = row.take();
        (id, Request { id, awaits_slot: row.take(), ..row.json().unwrap_or_default() })
    })?;
    Ok(found.into_iter().collect())
}

pub fn delete(sql: Sql<'_>, requests: impl IntoIterator<Item = RequestId>) -> Result<()> {
    sql.execute_set("DELETE FROM requests WHERE id IN ($rows)", ids(requests))
}

pub fn take(sql: Sql<'_>, id: RequestId) -> Result<Option<Request>> {
    load(sql, [id])?.remove(&id).map(|request| delete(sql, [id]).map(|()| request)).transpose()
}

pub fn of_process(sql: Sql<'_>, process: ProcessId) -> Result<Vec<RequestId>> {
    sql.column("SELECT id FROM requests WHERE process = ?1", &values![process])
}

pub fn in_flight(sql: Sql<'_>) -> Result<Vec<InFlight>> {
    // The condition has PostgreSQL use the index, and not read every row that has yet to be vacuumed.
    let all = "SELECT pool, company, tokens, usd, profile, suspect, job, phase, rendering_since
        FROM requests WHERE id > 0
        UNION ALL SELECT pool, company, tokens, usd, NULL, false, job, 'deferred', NULL FROM provider_batches";
    sql.query(all, &[], |row| InFlight {
        pool: row.take(),
        company: row.take(),
        reserved: Amount { tokens: row.take(), usd: row.take() },
        profile: row.take(),
        suspect: row.take(),
        job: row.take(),
        phase: match (row.take::<String>().as_str(), row.take()) {
            ("rendering", Some(since)) => Phase::Rendering(since),
            ("awaiting_slot", _) => Phase::AwaitingSlot,
            ("probe", _) => Phase::Probe,
            ("training", _) => Phase::Training,
            ("flex", _) => Phase::Flex,
            ("deferred", _) => Phase::Deferred,
            _ => Phase::Sent,
        },
    })
}

/// The tasks that a company's requests left with. Some may have been cancelled since.
pub fn tasks_of(sql: Sql<'_>, company: &str) -> Result<Vec<TaskId>> {
    let bodies = "SELECT body FROM requests WHERE company = ?1";
    let requests = sql.query(bodies, &values![company], |row| row.json::<Request>())?;
    Ok(requests.into_iter().flatten().flat_map(|request| request.tasks).collect())
}
