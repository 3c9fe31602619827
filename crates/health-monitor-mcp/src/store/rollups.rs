//! Tallies by minute, hour, day and for all time. A query reads under a hundred rows for each
//! group and provider, however many tasks there were.

use std::collections::BTreeMap;
use std::ops::Range;

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSql, ToSqlOutput, ValueRef};
use rusqlite::{Connection, OptionalExtension, Result, params};

use crate::tally::Tally;

struct Tier {
    width: Millis,
    kept: Millis,
}

/// From fine to coarse. Every event is counted in each tier, and once more under [`ALL_TIME`].
const TIERS: [Tier; 3] = [
    Tier { width: MINUTE, kept: DAY + HOUR },
    Tier { width: HOUR, kept: 8 * DAY },
    Tier { width: DAY, kept: 400 * DAY },
];

/// The width of the one bucket that is never pruned. It starts at 0.
const ALL_TIME: Millis = 0;

pub fn add(db: &Connection, events: &[&Event], now: Millis) -> Result<()> {
    // Summed here first, since the events of one call mostly share their rows.
    let mut sums = BTreeMap::<_, Tally>::new();
    for event in events {
        let (group, provider) = match &event.fact {
            Fact::Request(request) => (&request.group, request.provider.as_str()),
            Fact::Tasks(tasks) => (&tasks.group, ""),
        };
        let group = group.as_deref().unwrap_or_default();
        // An event from a clock that runs ahead would stay in "the last hour" for too long.
        let at = event.at.min(now).max(0);
        let buckets = TIERS.iter().map(|tier| (tier.width, floor(at, tier.width)));
        for (width, start) in buckets.chain([(ALL_TIME, 0)]) {
            let key = (width, start, &event.company, group, provider);
            sums.entry(key).or_default().add(&event.fact);
        }
    }

    let mut read = db.prepare_cached(
        "SELECT tally FROM rollups
         WHERE (width, start, company, group_name, provider) = (?, ?, ?, ?, ?)",
    )?;
    let mut write = db.prepare_cached(
        "INSERT INTO rollups VALUES (?, ?, ?, ?, ?, ?)
         ON CONFLICT DO UPDATE SET tally = excluded.tally",
    )?;
    for (key @ (width, start, company, group, provider), mut sum) in sums {
        if let Some(earlier) = read.query_row(key, |row| row.get::<_, Tally>(0)).optional()? {
            sum += &earlier;
        }
        write.execute(params![width, start, company, group, provider, sum])?;
    }
    Ok(())
}

pub fn prune(db: &Connection, now: Millis) -> Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM rollups WHERE width = ? AND start < ?")?;
    for tier in TIERS {
        delete.execute((tier.width, floor(now - tier.kept, tier.width)))?;
    }
    Ok(())
}

pub fn by_company(
    db: &Connection,
    company: Option<&str>,
    span: Option<Millis>,
    now: Millis,
) -> Result<BTreeMap<String, Tally>> {
    let mut select = db.prepare_cached(
        "SELECT company, tally FROM rollups
         WHERE width = ?1 AND start >= ?2 AND start < ?3 AND (?4 IS NULL OR company = ?4)",
    )?;
    let mut tallies = BTreeMap::<String, Tally>::new();
    for (width, starts) in span.map_or(vec![(ALL_TIME, 0..1)], |span| cover(span, now)) {
        let mut rows = select.query((width, starts.start, starts.end, company))?;
        while let Some(row) = rows.next()? {
            *tallies.entry(row.get(0)?).or_default() += &row.get(1)?;
        }
    }
    Ok(tallies)
}

/// The buckets that hold the last `span` once: the finest still kept at its old edge, and coarser
/// ones as soon as they line up. The bucket that the edge falls in counts whole.
fn cover(span: Millis, now: Millis) -> Vec<(Millis, Range<Millis>)> {
    let mut widths =
        TIERS.iter().filter(|tier| tier.kept >= span).map(|tier| tier.width).peekable();
    let (mut from, mut cover) = (now - span, Vec::new());
    while let Some(width) = widths.next() {
        from = floor(from, width);
        let until = widths.peek().map_or(Millis::MAX, |coarser| floor(from, *coarser) + coarser);
        cover.push((width, from..until));
        from = until;
    }
    cover
}

fn floor(moment: Millis, width: Millis) -> Millis {
    moment - moment.rem_euclid(width)
}

impl ToSql for Tally {
    fn to_sql(&self) -> Result<ToSqlOutput<'_>> {
        let json = serde_json::to_string(self);
        json.map(Into::into).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
    }
}

impl FromSql for Tally {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(FromSqlError::other)
    }
}
