//! The `peers` table: the processes that use the store, and when each was last seen.

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Database, StoreError, values};

use super::{Moment, Result, Sql};
use crate::queue::ProcessId;
use crate::queue::peers::{Liveness, Peer};

pub fn all(sql: Sql<'_>) -> Result<Vec<Peer>> {
    sql.query("SELECT id, seen_at, liveness FROM peers", &[], |row| Peer {
        id: row.take(),
        seen_at: row.take(),
        liveness: row.take::<String>().parse().unwrap_or(Liveness::Live),
    })
}

/// The processes that have a request in flight, or are taking a step of a provider's batch.
pub fn holding_work(sql: Sql<'_>) -> Result<Vec<ProcessId>> {
    let holders = "SELECT process FROM requests WHERE id > 0
        UNION SELECT holder FROM provider_batches WHERE holder IS NOT NULL";
    sql.column(holders, &[])
}

pub fn save(sql: Sql<'_>, peer: Peer, skew: Millis) -> Result<()> {
    sql.execute_set(
        "INSERT INTO peers (id, seen_at, skew, liveness) $rows ON CONFLICT (id) DO UPDATE
         SET seen_at = excluded.seen_at, skew = excluded.skew, liveness = excluded.liveness",
        [values![peer.id, peer.seen_at, skew, <&str>::from(peer.liveness)]],
    )
}

pub fn delete(sql: Sql<'_>, process: ProcessId) -> Result<()> {
    sql.execute("DELETE FROM peers WHERE id = ?1", &values![process])
}

pub(super) fn latest_sighting(db: &dyn Database) -> Result<Option<Moment>, StoreError> {
    let sql = llm_batcher_store::Sql::<StoreError>::new(db);
    let latest = "SELECT seen_at, seen_at - skew FROM peers ORDER BY seen_at DESC LIMIT 1";
    let found = sql.one(latest, &[], |row| Moment { now: row.take(), wall: row.take() })?;
    Ok(found.filter(|moment| moment.wall > 0))
}
