//! The latest snapshot from any batcher.

use llm_batcher_base::snapshot::{Provider, Snapshot};
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, Result, Sql, values};

pub fn save(sql: Sql<'_>, snapshot: &Snapshot, at: Millis, now: Millis) -> Result<()> {
    let (at, mut snapshot) = (at.clamp(0, now), snapshot.clone());
    if let Some((kept_at, kept)) = load(sql)? {
        // One from the future means that the clock was set back, and must not block the rest.
        if at < kept_at && kept_at <= now {
            return Ok(());
        }
        // A passing command knows no schedules, and perhaps not every provider.
        if snapshot.schedules.is_none() {
            let is_new = |old: &Provider| snapshot.providers.iter().all(|new| new.name != old.name);
            let others: Vec<_> = kept.providers.into_iter().filter(is_new).collect();
            snapshot.providers.extend(others);
            snapshot.schedules = kept.schedules;
            snapshot.schedule_warnings = kept.schedule_warnings;
        }
    }
    sql.execute(
        "INSERT INTO snapshot VALUES (1, ?1, ?2) ON CONFLICT (id) DO UPDATE SET at = ?1, snapshot = ?2",
        &values![at, Json(snapshot)],
    )
}

/// The snapshot, and when it was taken. One that cannot be read is as good as none.
pub fn load(sql: Sql<'_>) -> Result<Option<(Millis, Snapshot)>> {
    let found =
        sql.one("SELECT at, snapshot FROM snapshot", &[], |row| Some((row.take(), row.json()?)));
    found.map(Option::flatten)
}
