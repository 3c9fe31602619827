//! The latest snapshot from any batcher.

use llm_batcher_base::snapshot::{Provider, Snapshot};
use llm_batcher_base::time::Millis;
use rusqlite::{Connection, OptionalExtension, Result};

pub fn save(db: &Connection, snapshot: &Snapshot, at: Millis, now: Millis) -> Result<()> {
    let (at, mut snapshot) = (at.clamp(0, now), snapshot.clone());
    if let Some((kept_at, kept)) = load(db)? {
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
    let json = serde_json::json!(snapshot).to_string();
    db.prepare_cached("REPLACE INTO snapshot VALUES (1, ?, ?)")?.execute((at, json)).map(drop)
}

/// The snapshot, and when it was taken. One that cannot be read is as good as none.
pub fn load(db: &Connection) -> Result<Option<(Millis, Snapshot)>> {
    let mut select = db.prepare_cached("SELECT at, snapshot FROM snapshot")?;
    let row: Option<(Millis, String)> = select.query_row([], |row| row.try_into()).optional()?;
    Ok(row.and_then(|(at, json)| Some((at, serde_json::from_str(&json).ok()?))))
}
