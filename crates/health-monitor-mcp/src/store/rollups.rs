//! Tallies by minute, ten minutes, hour, day and for all time. A sum reads a few dozen rows for
//! each group and provider, however many tasks there were.

use std::collections::BTreeMap;
use std::ops::Range;

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis};
use llm_batcher_store::{Json, Result, Row, Sql, Statement, StoreError, values};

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

/// So that a list of prefetched reads stays short.
const READ_AT_ONCE: usize = 100;

/// A row's width, start, company, group and provider.
type RowKey<'a> = (Millis, Millis, &'a str, &'a str, &'a str);

pub fn add(sql: Sql<'_>, events: &[&Event], now: Millis) -> Result<()> {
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
            let key = (width, start, event.company.as_str(), group, provider);
            sums.entry(key).or_default().add(&event.fact, at);
        }
    }

    let read = |sql: Sql<'_>, (width, start, company, group, provider): RowKey<'_>| {
        let read = "SELECT tally FROM rollups
            WHERE width = ?1 AND start = ?2 AND company = ?3 AND group_name = ?4 AND provider = ?5";
        sql.one(read, &values![width, start, company, group, provider], decode)?.transpose()
    };
    let mut earlier = Vec::new();
    for keys in sums.keys().collect::<Vec<_>>().chunks(READ_AT_ONCE) {
        sql.prefetch(|sql| keys.iter().try_for_each(|key| read(sql, **key).map(drop)));
        keys.iter().try_for_each(|key| read(sql, **key).map(|found| earlier.push(found)))?;
    }
    // Rows that are there go first, as what they hold has been read and `OTHER`'s may yet change.
    let mut sums: Vec<_> = sums.into_iter().zip(earlier).collect();
    sums.sort_by_key(|(_, earlier)| earlier.is_none());
    for (((width, start, company, mut group, provider), mut sum), mut earlier) in sums {
        let count = "SELECT count(*) FROM rollups WHERE width = ?1 AND start = ?2 AND company = ?3";
        if earlier.is_none() {
            if sql.value(count, &values![width, start, company])? >= Some(MOST_ROWS) {
                group = OTHER;
            }
            if group == OTHER {
                earlier = read(sql, (width, start, company, group, provider))?;
            }
        }
        sum += &earlier.unwrap_or_default();
        sql.execute(
            "INSERT INTO rollups (width, start, company, group_name, provider, tally)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6)
             ON CONFLICT (width, start, company, group_name, provider) DO UPDATE SET tally = ?6",
            &values![width, start, company, group, provider, Json(sum)],
        )?;
    }
    Ok(())
}

pub fn prune(sql: Sql<'_>, now: Millis) -> Result<()> {
    TIERS.iter().try_for_each(|tier| {
        let start = floor(now - tier.kept, tier.width);
        sql.execute(
            "DELETE FROM rollups WHERE width = ?1 AND start < ?2",
            &values![tier.width, start],
        )
    })
}

/// The tallies of the last `span`, or of all time.
pub fn breakdown(
    sql: Sql<'_>,
    company: Option<&str>,
    span: Option<Millis>,
    now: Millis,
) -> Result<Breakdown> {
    let buckets = span.map_or(vec![(ALL_TIME, 0..1)], |span| cover(span, DAY, now));
    let mut breakdown = Breakdown::default();
    each(sql, company, buckets, |_, key, tally| *breakdown.0.entry(key).or_default() += &tally)?;
    Ok(breakdown)
}

/// The last `span` in steps that suit it. Without one, as far back as there is anything to show.
pub fn series(
    sql: Sql<'_>,
    company: Option<&str>,
    group: Option<&str>,
    span: Option<Millis>,
    now: Millis,
) -> Result<Series> {
    let span = span.map_or_else(|| chart_span(sql, company, now), Ok)?;
    let step_ms = match span {
        ..=HOUR => MINUTE,
        span if span <= 7 * DAY => HOUR,
        _ => DAY,
    };
    let mut tallies = BTreeMap::<Millis, Tally>::new();
    each(sql, company, cover(span, step_ms, now), |start, key, tally| {
        if group.is_none_or(|group| group == key.group) {
            *tallies.entry(floor(start, step_ms)).or_default() += &tally;
        }
    })?;
    Ok(Series { from: floor(now - span, step_ms), until: now, step_ms, tallies })
}

fn chart_span(sql: Sql<'_>, company: Option<&str>, now: Millis) -> Result<Millis> {
    let earliest =
        "SELECT min(start) FROM rollups WHERE width = ?1 AND company = coalesce(?2, company)";
    // Each finer tier tells the age more exactly, if it still reaches back that far.
    let mut age = 0;
    for tier in TIERS.iter().rev() {
        if age <= tier.kept {
            let start: Option<Millis> = sql.value(earliest, &values![tier.width, company])?;
            age = start.map_or(age, |start| now - start);
        }
    }
    Ok(CHART_SPANS.into_iter().find(|span| *span >= age).unwrap_or(365 * DAY))
}

/// The `most` companies that were first heard of.
pub fn first_companies(sql: Sql<'_>, company: Option<&str>, most: u32) -> Result<Vec<String>> {
    sql.column(
        "SELECT company FROM rollups WHERE width = ?1 AND company = coalesce(?2, company)
         GROUP BY company ORDER BY min(rowid) LIMIT ?3",
        &values![ALL_TIME, company, most],
    )
}

/// Widths, each with the starts of its buckets.
type Buckets = Vec<(Millis, Range<Millis>)>;

fn each(
    sql: Sql<'_>,
    company: Option<&str>,
    buckets: Buckets,
    mut visit: impl FnMut(Millis, Key, Tally),
) -> Result<()> {
    let select = "SELECT start, company, group_name, provider, tally FROM rollups
        WHERE width = ?1 AND start >= ?2 AND start < ?3 AND (?4 IS NULL OR company = ?4)";
    buckets.into_iter().try_for_each(|(width, starts)| {
        sql.scan(
            Statement::new(select, &values![width, starts.start, starts.end, company]),
            |row| {
                let start = row.take();
                let key = Key { company: row.take(), group: row.take(), provider: row.take() };
                visit(start, key, decode(row)?);
                Ok(true)
            },
        )
    })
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

/// A figure that leaves a row out would be untrue, so one that cannot be read is an error.
fn decode(row: &mut Row<'_>) -> Result<Tally> {
    let (store, cause) = ("the monitor's store", "a row of its sums cannot be read");
    row.json().ok_or_else(|| StoreError::Damaged { store: store.into(), cause: cause.into() })
}
