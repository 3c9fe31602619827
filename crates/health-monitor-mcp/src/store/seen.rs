//! Remembers every event ID exactly. A batcher numbers its events, so its IDs merge into one row.

use rusqlite::{Connection, OptionalExtension, Result};

/// Stands for the number of an ID that has none. It is next to no real number, so it never merges.
const UNNUMBERED: i64 = -2;

/// Remembers `id`, and says whether it was new.
pub fn insert(db: &Connection, id: &str) -> Result<bool> {
    let (source, number) = split(id).unwrap_or((id, UNNUMBERED));
    let before: Option<(i64, i64)> = db
        .prepare_cached(
            "SELECT low, high FROM seen WHERE source = ? AND low <= ? ORDER BY low DESC LIMIT 1",
        )?
        .query_row((source, number), |row| row.try_into())
        .optional()?;
    let low = match before {
        Some((_, high)) if high >= number => return Ok(false),
        Some((low, high)) if high + 1 == number => low,
        _ => number,
    };
    let high = db
        .prepare_cached("DELETE FROM seen WHERE source = ? AND low = ? RETURNING high")?
        .query_row((source, number + 1), |row| row.get(0))
        .optional()?
        .unwrap_or(number);
    db.prepare_cached("REPLACE INTO seen VALUES (?, ?, ?)")?.execute((source, low, high))?;
    Ok(true)
}

/// Reads `SOURCE:N`, with `N` in its one plain spelling: `s:01` is another ID than `s:1`.
fn split(id: &str) -> Option<(&str, i64)> {
    let (source, digits) = id.rsplit_once(':')?;
    let number: i64 = digits.parse().ok()?;
    ((0..i64::MAX).contains(&number) && number.to_string() == digits).then_some((source, number))
}
