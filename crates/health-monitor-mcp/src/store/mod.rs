//! The monitor's own SQLite file, which any number of monitors may share. It keeps no events: only
//! which ones it has seen, and what they add up to.

mod rollups;
mod seen;

use std::collections::BTreeMap;
use std::path::Path;

use llm_batcher_base::database::{self, StoreError};
use llm_batcher_base::event::Event;
use llm_batcher_base::time::Millis;
use rusqlite::{Connection, Result, TransactionBehavior};

use crate::tally::Tally;

const MIGRATIONS: &[&str] = &["
    -- Every number from `low` to `high` of this source has been recorded.
    CREATE TABLE seen (
        source TEXT NOT NULL,
        low INTEGER NOT NULL,
        high INTEGER NOT NULL,
        PRIMARY KEY (source, low)
    ) STRICT, WITHOUT ROWID;

    -- The events of the `width` milliseconds from `start`; width 0 holds those of all time.
    -- An empty group or provider means none.
    CREATE TABLE rollups (
        width INTEGER NOT NULL,
        start INTEGER NOT NULL,
        company TEXT NOT NULL,
        group_name TEXT NOT NULL,
        provider TEXT NOT NULL,
        tally TEXT NOT NULL,
        PRIMARY KEY (width, start, company, group_name, provider)
    ) STRICT;
"];

pub struct Store(Connection);

impl Store {
    pub fn open(file: &Path) -> Result<Self, StoreError> {
        database::open(file, MIGRATIONS).map(Self)
    }

    /// Counts the events that are new, and returns how many were. One transaction both marks and
    /// counts them, so neither a crash nor a peer with the same events can count one twice.
    pub fn record(&mut self, events: &[Event], now: Millis) -> Result<usize> {
        let tx = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut new = Vec::new();
        for event in events {
            if seen::insert(&tx, &event.id)? {
                new.push(event);
            }
        }
        rollups::add(&tx, &new, now)?;
        rollups::prune(&tx, now)?;
        tx.commit()?;
        Ok(new.len())
    }

    /// Each company's tally over the last `span`, or over all time.
    pub fn tallies(
        &mut self,
        company: Option<&str>,
        span: Option<Millis>,
        now: Millis,
    ) -> Result<BTreeMap<String, Tally>> {
        let snapshot = self.0.transaction()?;
        rollups::by_company(&snapshot, company, span, now)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use llm_batcher_base::event::{Fact, Tasks};
    use llm_batcher_base::time::{DAY, HOUR, MINUTE};

    use super::*;

    const NOW: Millis = 20_000 * DAY + 13 * HOUR + 27 * MINUTE + 5_000;

    fn store() -> Store {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(&MIGRATIONS.concat()).unwrap();
        Store(db)
    }

    fn task(id: impl ToString, at: Millis) -> Event {
        let fact = Fact::Tasks(Tasks { done: 1, ..Tasks::default() });
        Event { id: id.to_string(), at, company: "acme".into(), fact }
    }

    fn done(store: &mut Store, span: Option<Millis>, now: Millis) -> usize {
        let tallies = store.tallies(None, span, now).unwrap();
        tallies.values().map(|tally| tally.tasks.done.0 as usize).sum()
    }

    fn rows(store: &Store, table: &str) -> i64 {
        store.0.query_one(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    }

    #[test]
    fn ids_in_any_order_count_once_and_end_as_one_range_a_source() {
        let (mut store, mut random) = (store(), fastrand::Rng::with_seed(1));
        let mut known = BTreeSet::new();
        while known.len() < 200 {
            let id = format!("{}:{}", random.char('a'..='b'), random.u8(..100));
            let recorded = store.record(&[task(&id, NOW)], NOW).unwrap();
            assert_eq!(recorded == 1, known.insert(id));
        }
        assert_eq!((done(&mut store, None, NOW), rows(&store, "seen")), (200, 2));
    }

    #[test]
    fn ids_that_only_look_alike_are_distinct() {
        let ids =
            ["s", "s:", "s:0", "s:1", "s:01", "s:+1", "s:-1", "s:1:1", "", "s:9223372036854775807"];
        let (mut store, events) = (store(), ids.map(|id| task(id, NOW)));
        assert_eq!(store.record(&events, NOW).unwrap(), ids.len());
        assert_eq!(store.record(&events, NOW).unwrap(), 0);
    }

    #[test]
    fn a_timeframe_holds_its_events_and_at_most_one_bucket_more() {
        let (mut store, mut random) = (store(), fastrand::Rng::with_seed(2));
        let events: Vec<Event> = (0..2000)
            .map(|n| {
                task(format!("s:{n}"), NOW - random.i64(0..[2 * HOUR, 2 * DAY, 9 * DAY][n % 3]))
            })
            .collect();
        store.record(&events, NOW).unwrap();
        for now in [NOW, NOW + 33 * MINUTE, NOW + 11 * HOUR] {
            for (span, precision) in [(HOUR, MINUTE), (DAY, MINUTE), (7 * DAY, HOUR)] {
                let from = (now - span) / precision * precision;
                let expected = events.iter().filter(|event| event.at >= from).count();
                assert_eq!(done(&mut store, Some(span), now), expected, "{span}");
            }
        }
    }

    #[test]
    fn old_buckets_go_but_the_total_stays() {
        let mut store = store();
        store
            .record(&[task("s:1", NOW), task("s:2", Millis::MIN), task("s:3", Millis::MAX)], NOW)
            .unwrap();
        let later = NOW + 1000 * DAY;
        store.record(&[], later).unwrap();
        assert_eq!((done(&mut store, None, later), rows(&store, "rollups")), (3, 1));
    }
}
