//! The monitor's own store, which any number of monitors may share. It keeps no events: only
//! which ones it has seen, what they add up to, the latest snapshot, and recent jobs and tool calls.

mod calls;
mod jobs;
mod rollups;
mod seen;
mod snapshot;

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::job::JobSummary;
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Access, Database, LOCK_PATIENCE, Location, Result, Sql, schemas};

pub use self::calls::MOST_SESSIONS;
use self::jobs::Wanted;
use self::seen::Seen;
use crate::history::Series;
use crate::present::Present;
use crate::tally::Breakdown;
use crate::timeline::{Call, Session, Step};

pub struct Store(Box<dyn Database>);

/// The store at one moment, as one company or everyone sees it.
pub struct View<'a> {
    sql: Sql<'a>,
    company: Option<&'a str>,
    now: Millis,
}

impl Store {
    pub fn open(location: &Location) -> Result<Self> {
        location.open(&schemas::MONITOR, LOCK_PATIENCE).map(Self)
    }

    /// Fails if the store has been deleted or replaced since it was opened.
    pub fn check_in_place(&self) -> Result<()> {
        self.0.check_in_place()
    }

    /// Counts the events that are new, and returns how many were. One transaction both marks and
    /// counts them, so neither a crash nor a peer with the same events can count one twice.
    pub fn record(&mut self, events: &[Event], now: Millis) -> Result<usize> {
        self.transact(Access::Write, |sql| {
            let numbered = events.iter().filter(|event| !matches!(event.fact, Fact::Snapshot(_)));
            let (mut seen, mut new) = (Seen::around(sql, numbered.map(|it| &*it.id))?, Vec::new());
            for event in events {
                match &event.fact {
                    Fact::Snapshot(taken) => snapshot::save(sql, taken, event.at, now)?,
                    _ if !seen.insert(&event.id) => continue,
                    Fact::ToolCalls(made) => {
                        for run in made.calls.chunk_by(|a, b| a.company == b.company) {
                            let steps = run.iter().map(Step::from);
                            calls::append(sql, &run[0].company, &made.session, steps, now)?;
                        }
                    }
                    Fact::Job { summary } => jobs::save(sql, summary, event.at, now)?,
                    Fact::Request(_) | Fact::Tasks(_) => {}
                }
                new.push(event);
            }
            seen.save(sql)?;
            rollups::add(sql, &new, now)?;
            rollups::prune(sql, now).map(|()| new.len())
        })
    }

    /// Adds each step to the timeline of the session that it comes with.
    pub fn append(&mut self, company: &str, steps: &[(String, Step)], now: Millis) -> Result<()> {
        self.transact(Access::Write, |sql| {
            steps.chunk_by(|a, b| a.0 == b.0).try_for_each(|run| {
                calls::append(
                    sql,
                    company,
                    &run[0].0,
                    run.iter().map(|(_, step)| step.clone()),
                    now,
                )
            })
        })
    }

    pub fn view<T>(
        &mut self,
        company: Option<&str>,
        now: Millis,
        look: impl FnOnce(&View<'_>) -> Result<T>,
    ) -> Result<T> {
        self.transact(Access::Read, |sql| look(&View { sql, company, now }))
    }

    fn sql(&self) -> Sql<'_> {
        Sql::new(&*self.0)
    }

    fn transact<T>(
        &mut self,
        access: Access,
        work: impl FnOnce(Sql<'_>) -> Result<T>,
    ) -> Result<T> {
        let done = self.0.begin(access, &|_| ()).and_then(|_| work(self.sql()));
        done.and_then(|value| self.0.commit().map(|()| value)).inspect_err(|_| self.0.rollback())
    }
}

impl View<'_> {
    /// The tallies of the last `span`, or of all time.
    pub fn breakdown(&self, span: Option<Millis>) -> Result<Breakdown> {
        rollups::breakdown(self.sql, self.company, span, self.now)
    }

    pub fn series(&self, group: Option<&str>, span: Option<Millis>) -> Result<Series> {
        rollups::series(self.sql, self.company, group, span, self.now)
    }

    pub fn first_companies(&self, most: u32) -> Result<Vec<String>> {
        rollups::first_companies(self.sql, self.company, most)
    }

    pub fn present(&self) -> Result<Option<Present>> {
        let latest = snapshot::load(self.sql)?;
        Ok(latest.map(|(at, snapshot)| Present::new(snapshot, at, self.company, self.now)))
    }

    /// The unfinished jobs, and then the newest of those that ended in the last `span`: at `most` so many,
    /// and as many single tasks. With a `key`, only that one.
    pub fn jobs(
        &self,
        key: Option<&str>,
        span: Option<Millis>,
        most: u32,
    ) -> Result<Vec<JobSummary>> {
        let since = span.map_or(0, |span| self.now - span);
        let mut ended =
            jobs::latest(self.sql, &Wanted { company: self.company, key, since, most })?;
        let present = self.present()?.unwrap_or_default();
        let (taken_at, mut unfinished) = (self.now - present.age_ms, present.snapshot.jobs);
        unfinished.retain(|job| key.is_none_or(|key| key == job.job_id));
        // A job can end after the snapshot, and be retried after its end.
        let ends = jobs::ends(self.sql, &unfinished)?;
        unfinished.retain(|job| ends.get(&job.job_id) < Some(&taken_at));
        ended.retain(|(_, job)| unfinished.iter().all(|other| other.job_id != job.job_id));
        ended.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        Ok(unfinished.into_iter().chain(ended.into_iter().map(|(_, job)| job)).collect())
    }

    /// The most recent sessions first; with a `name`, only that one.
    pub fn sessions(&self, name: Option<&str>, most: i64) -> Result<Vec<Session>> {
        calls::sessions(self.sql, self.company, name, most)
    }

    pub fn calls(&self, session: &str) -> Result<Vec<Call>> {
        calls::read(self.sql, self.company, session)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use llm_batcher_base::event::Tasks;
    use llm_batcher_base::time::{DAY, HOUR, MINUTE};
    use llm_batcher_store::scratch::{self, Scratch};

    use super::*;

    pub const NOW: Millis = 20_000 * DAY + 13 * HOUR + 27 * MINUTE + 5_000;

    pub fn store() -> (Store, Option<Scratch>) {
        let (db, database) = scratch::store(&schemas::MONITOR);
        (Store(db), database)
    }

    fn task(id: impl ToString, at: Millis) -> Event {
        let fact = Fact::Tasks(Tasks { done: 1, ..Tasks::default() });
        Event { id: id.to_string(), at, company: "acme".into(), fact }
    }

    fn done(store: &mut Store, span: Option<Millis>, now: Millis) -> usize {
        store.view(None, now, |it| it.breakdown(span)).unwrap().total().tasks.done.0 as usize
    }

    pub fn rows(sql: Sql<'_>, table: &str) -> i64 {
        sql.value(&format!("SELECT count(*) FROM {table}"), &[]).unwrap().unwrap()
    }

    fn stored(store: &mut Store, table: &str) -> i64 {
        store.view(None, NOW, |view| Ok(rows(view.sql, table))).unwrap()
    }

    #[test]
    fn ids_in_any_order_count_once_and_end_as_one_range_a_source() {
        let ((mut store, _database), mut random) = (store(), fastrand::Rng::with_seed(1));
        let mut known = BTreeSet::new();
        while known.len() < 200 {
            let id = format!("{}:{}", random.char('a'..='b'), random.u8(..100));
            let recorded = store.record(&[task(&id, NOW)], NOW).unwrap();
            assert_eq!(recorded == 1, known.insert(id));
        }
        assert_eq!((done(&mut store, None, NOW), stored(&mut store, "seen")), (200, 2));
    }

    #[test]
    fn ids_that_only_look_alike_are_distinct() {
        let ids =
            ["s", "s:", "s:0", "s:1", "s:01", "s:+1", "s:-1", "s:1:1", "", "s:9223372036854775807"];
        let ((mut store, _database), events) = (store(), ids.map(|id| task(id, NOW)));
        assert_eq!(store.record(&events, NOW).unwrap(), ids.len());
        assert_eq!(store.record(&events, NOW).unwrap(), 0);
    }

    #[test]
    fn a_timeframe_holds_its_events_and_at_most_one_bucket_more() {
        let ((mut store, _database), mut random) = (store(), fastrand::Rng::with_seed(2));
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
                let series = store.view(None, now, |it| it.series(None, Some(span))).unwrap();
                let charted = series.tallies.range(series.from..).map(|(_, sum)| sum.tasks.total());
                assert_eq!(charted.sum::<u64>(), expected as u64, "{span}");
            }
        }
    }

    #[test]
    fn a_chart_of_all_time_reaches_back_to_the_first_event() {
        for (age, step_ms) in
            [(MINUTE, MINUTE), (20 * HOUR, HOUR), (3 * DAY, HOUR), (50 * DAY, DAY)]
        {
            let (mut store, _database) = store();
            store.record(&[task("s:1", NOW - age), task("s:2", NOW)], NOW).unwrap();
            let series = store.view(None, NOW, |it| it.series(None, None)).unwrap();
            assert_eq!((series.step_ms, series.tallies.len()), (step_ms, 2));
        }
    }

    #[test]
    fn endless_group_names_share_a_row_and_still_count() {
        let in_own_group = |number: usize| {
            let tasks = Tasks { group: Some(number.to_string()), done: 1, ..Tasks::default() };
            Event { fact: Fact::Tasks(tasks), ..task(format!("s:{number}"), NOW) }
        };
        let (mut store, _database) = store();
        store.record(&(0..500).map(in_own_group).collect::<Vec<_>>(), NOW).unwrap();
        assert_eq!((done(&mut store, None, NOW), stored(&mut store, "rollups")), (500, 5 * 201));
    }

    #[test]
    fn old_buckets_go_but_the_total_stays() {
        let (mut store, _database) = store();
        store
            .record(&[task("s:1", NOW), task("s:2", Millis::MIN), task("s:3", Millis::MAX)], NOW)
            .unwrap();
        let later = NOW + 1000 * DAY;
        store.record(&[], later).unwrap();
        assert_eq!((done(&mut store, None, later), stored(&mut store, "rollups")), (3, 1));
    }
}
