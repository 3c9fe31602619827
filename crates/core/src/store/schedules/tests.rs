//! Firings across long absences and wrong clocks, in simulated time.

use llm_batcher_base::config::Config;
use llm_batcher_base::database;
use llm_batcher_base::time::MINUTE;
use rusqlite::Connection;
use tempfile::TempDir;

use super::super::clerk::MIGRATIONS;
use super::super::tx::Process;
use super::*;
use crate::engine::{Entry, Submission};
use crate::setup::Setup;
use crate::task::Options;

const NINE: Millis = 20_000 * DAY + 9 * HOUR;

struct Rig {
    db: Connection,
    dir: TempDir,
}

impl Rig {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { db: database::open(&dir.path().join("batcher.db"), &MIGRATIONS).unwrap(), dir }
    }

    /// A process that starts at `now`. Nothing is dispatched, so its tasks stay unfinished.
    fn start(&self, model: &str, now: Millis) -> Process {
        let provider = serde_json::json!({"baseUrl": "http://127.0.0.1:1/v1", "model": model});
        let text = serde_json::json!({"providers": {"default": provider}}).to_string();
        let config = Config::parse(&text, &self.dir.path().join("config.json")).unwrap();
        let process = Process::new(Arc::new(Setup::new(config, self.dir.path()).unwrap()));
        self.at(&process, now, |tx| tx.upkeep().and_then(|()| tx.enrol("job", "daily")));
        process
    }

    fn at<T>(&self, me: &Process, now: Millis, op: impl FnOnce(&Tx<'_>) -> Result<T>) -> T {
        let tx = Tx::begin(&self.db, me, "BEGIN", || now).unwrap();
        let value = tx.attempt(op).unwrap();
        tx.commit().unwrap();
        value
    }

    fn fire(&self, me: &Process, now: Millis) -> Claim {
        let entries = vec![Entry { input: "Good morning".into(), label: None }];
        let submission =
            Submission::new(Options::default(), PromptSource::Prompts, "prompt", entries);
        let firing = Firing {
            schedule: "job".into(),
            label: "job".into(),
            company: "default".into(),
            output_file: None,
            occasion: Occasion::Due(now),
            subject: None,
            work: submission.into_work(&me.setup).unwrap(),
        };
        self.at(me, now, |tx| tx.fire(&firing))
    }

    /// Fires at nine, and leaves with the task unsent.
    fn abandoned() -> Self {
        let rig = Self::new();
        let first = rig.start("m", NINE - MINUTE);
        rig.fire(&first, NINE);
        rig.at(&first, NINE, |tx| tx.leave());
        rig
    }

    fn states(&self, me: &Process) -> Vec<String> {
        self.at(me, NINE, |tx| tx.column("SELECT state FROM tasks ORDER BY id", []))
    }
}

#[test]
fn a_firing_left_unsent_is_taken_up_within_a_day() {
    let rig = Rig::abandoned();
    let next = rig.start("m", NINE + 5 * HOUR);
    assert!(matches!(rig.fire(&next, NINE + 6 * HOUR), Claim::Skipped(_)));
    assert_eq!(rig.states(&next), ["ready"]);
}

#[test]
fn a_firing_that_nobody_will_send_gives_way_to_the_next() {
    for (model, now) in [("m", NINE + 3 * DAY), ("another", NINE + MINUTE)] {
        let rig = Rig::abandoned();
        let next = rig.start(model, now);
        assert!(matches!(rig.fire(&next, now), Claim::Started(_)));
        assert_eq!(rig.states(&next), ["expired", "ready"]);
    }
}

#[test]
fn a_time_is_claimed_once_unless_the_clock_was_far_ahead() {
    let rig = Rig::new();
    let me = rig.start("m", NINE - MINUTE);
    assert!(matches!(rig.fire(&me, NINE), Claim::Started(_)));
    assert_eq!(rig.fire(&me, NINE), Claim::Taken);
    assert_eq!(rig.fire(&me, NINE - HOUR), Claim::Taken);
    assert_ne!(rig.fire(&me, NINE - 365 * DAY), Claim::Taken);
}
