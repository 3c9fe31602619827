//! Tallies by minute, ten minutes, hour, day and for all time. A sum reads a few dozen rows for
//! each group and provider, however many tasks there were.

use std::collections::BTreeMap;
use std::ops::Range;

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSql, ToSqlOutput, ValueRef};
use rusqlite::{Connection, OptionalExtension, Result, params};

use crate::history::Series;
use crate::tally::{Breakdown, Key, OTHER, Tally};

struct Tier {
    width: Millis,
    kept: Millis,
}

/// From fine to coarse. Every event is counted in each tier, and once more under [`ALL_TIME`].
const TIERS: [Tier; 4] = [
    Tier { width: MINUTE, kept: DAY + HOUR },
    Tier { width: 10 * MINUTE, kept: DAY + HOUR },
    Tier { width: HOUR, kept: 8 * DAY },
    Tier { width: DAY, kept: 400 * DAY },
];

/// The width of the one bucket that is never pruned. It starts at 0.
const ALL_TIME: Millis = 0;

/// Callers invent the names of groups. Once a company has this many rows in a bucket, its further
/// groups share one there.
const MOST_ROWS: u32 = 200;

/// The spans that a chart of all time may take, so long as one holds everything.
const CHART_SPANS: [Millis; 6] = [HOUR, DAY, 7 * DAY, 30 * DAY, 90 * DAY, 365 * DAY];

pub fn add(db: &Connection, events: &[&Event], now: Millis) -> Result<()> {
    // Summed here first, since the events of one call mostly share their rows.
    let mut sums = BTreeMap::<_, Tally>::new();
    for event in events {
        let (group, provider) = match &event.fact {
            Fact::Request(request) => (&request.group, request.provider.as_str()),
            Fact::Tasks(tasks) => (&tasks.group, ""),
            Fact::Job { .. } | Fact::ToolCalls(_) | Fact::Snapshot(_) => continue,
        };
        let group = group.as_deref().unwrap_or_default();
        // An event from a clock that runs ahead would stay in "the last hour" for too long.
        let at = event.at.min(now).max(0);
        let buckets = TIERS.iter().map(|tier| (tier.width, floor(at, tier.width)));
        for (width, start) in buckets.chain([(ALL_TIME, 0)]) {
            let key = (width, start, &event.company, group, provider);
            sums.entry(key).or_default().add(&event.fact, at);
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
    let mut count = db
        .prepare_cached("SELECT count(*) FROM rollups WHERE (width, start, company) = (?, ?, ?)")?;
    for ((width, start, company, mut group, provider), mut sum) in sums {
        let mut read = |group: &str| {
            let key = (width, start, company, group, provider);
            read.query_row(key, |row| row.get::<_, Tally>(0)).optional()
        };
        let mut earlier = read(group)?;
        if earlier.is_none()
            && count.query_row((width, start, company), |row| row.get::<_, u32>(0))? >= MOST_ROWS
        {
            (group, earlier) = (OTHER, read(OTHER)?);
        }
        sum += &earlier.unwrap_or_default();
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

/// The tallies of the last `span`, or of all time.
pub fn breakdown(
    db: &Connection,
    company: Option<&str>,
    span: Option<Millis>,
    now: Millis,
) -> Result<Breakdown> {
    let buckets = span.map_or(vec![(ALL_TIME, 0..1)], |span| cover(span, DAY, now));
    let mut breakdown = Breakdown::default();
    each(db, company, buckets, |_, key, tally| *breakdown.0.entry(key).or_default() += &tally)?;
    Ok(breakdown)
}

/// The last `span` in steps that suit it. Without one, as far back as there is anything to show.
pub fn series(
    db: &Connection,
    company: Option<&str>,
    group: Option<&str>,
    span: Option<Millis>,
    now: Millis,
) -> Result<Series> {
    let span = span.map_or_else(|| chart_span(db, company, now), Ok)?;
    let step_ms = match span {
        ..=HOUR => MINUTE,
        span if span <= 7 * DAY => HOUR,
        _ => DAY,
    };
    let mut tallies = BTreeMap::<Millis, Tally>::new();
    each(db, company, cover(span, step_ms, now), |start, key, tally| {
        if group.is_none_or(|group| group == key.group) {
            *tallies.entry(floor(start, step_ms)).or_default() += &tally;
        }
    })?;
    Ok(Series { from: floor(now - span, step_ms), until: now, step_ms, tallies })
}

fn chart_span(db: &Connection, company: Option<&str>, now: Millis) -> Result<Millis> {
    let mut earliest = db.prepare_cached(
        "SELECT min(start) FROM rollups WHERE width = ? AND company = coalesce(?, company)",
    )?;
    // Each finer tier tells the age more exactly, if it still reaches back that far.
    let mut age = 0;
    for tier in TIERS.iter().rev() {
        if age <= tier.kept {
            let start: Option<Millis> =
                earliest.query_row((tier.width, company), |row| row.get(0))?;
            age = start.map_or(age, |start| now - start);
        }
    }
    Ok(CHART_SPANS.into_iter().find(|span| *span >= age).unwrap_or(365 * DAY))
}

/// The `most` companies that were first heard of.
pub fn first_companies(db: &Connection, company: Option<&str>, most: u32) -> Result<Vec<String>> {
    db.prepare_cached(
        "SELECT company FROM rollups WHERE width = ? AND company = coalesce(?, company)
         GROUP BY company ORDER BY min(rowid) LIMIT ?",
    )?
    .query_map((ALL_TIME, company, most), |row| row.get(0))?
    .collect()
}

/// Widths, each with the starts of its buckets.
type Buckets = Vec<(Millis, Range<Millis>)>;

fn each(
    db: &Connection,
    company: Option<&str>,
    buckets: Buckets,
    mut visit: impl FnMut(Millis, Key, Tally),
) -> Result<()> {
    let mut select = db.prepare_cached(
        "SELECT start, company, group_name, provider, tally FROM rollups
         WHERE width = ?1 AND start >= ?2 AND start < ?3 AND (?4 IS NULL OR company = ?4)",
    )?;
    for (width, starts) in buckets {
        let mut rows = select.query((width, starts.start, starts.end, company))?;
        while let Some(row) = rows.next()? {
            let (start, company, group, provider, tally) = row.try_into()?;
            visit(start, Key { company, group, provider }, tally);
        }
    }
    Ok(())
}

/// The buckets that hold the last `span` once: the finest still kept at its old edge, and coarser
/// ones up to `widest` as soon as they line up. The bucket that the edge falls in counts whole.
fn cover(span: Millis, widest: Millis, now: Millis) -> Buckets {
    let usable = TIERS.iter().filter(|tier| tier.kept >= span && tier.width <= widest);
    let mut widths = usable.map(|tier| tier.width).peekable();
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
