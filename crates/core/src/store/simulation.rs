//! The real planner and store, in memory and in simulated time, under seeded arrivals and faults.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use llm_batcher_base::config::Config;
use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::clerk::MIGRATIONS;
use super::tx::{Process, Result, Tx};
use super::{Lease, PromptSource, Query, Settlement, TaskId};
use crate::engine::{Entry, Submission};
use crate::policy::retry::Setback;
use crate::policy::savings::Usage;
use crate::setup::Setup;
use crate::task::Options;

const START: Millis = 1_800_000_000_000;

/// A provider's own limiter.
struct Bucket {
    per_minute: f64,
    capacity: f64,
    balance: f64,
    at: Millis,
}

impl Bucket {
    fn new(per_minute: f64, capacity: f64) -> Self {
        Self { per_minute, capacity, balance: capacity, at: START }
    }

    fn take(&mut self, amount: f64, now: Millis) {
        let refill = self.per_minute * (now - self.at) as f64 / MINUTE as f64;
        (self.balance, self.at) = ((self.balance + refill).min(self.capacity) - amount, now);
        assert!(self.balance > -1e-6, "overdrawn by {} at {}", -self.balance, now - START);
    }
}

struct World {
    db: Connection,
    processes: Vec<Process>,
    now: Millis,
    alarm: Millis,
    /// When each request ends, and who sent it.
    flights: Vec<(Millis, usize, Lease)>,
    /// Every lease so far.
    sent: Vec<Lease>,
    endings: HashMap<TaskId, u32>,
    submitted: usize,
}

impl World {
    fn new(provider: Value, companies: Value, processes: usize) -> Self {
        let mut config = json!({"providers": {"default": provider}, "companies": companies, "batching": {"windowMs": 700}});
        config["providers"]["default"]["model"] = "simulated".into();
        let config = Config::parse(&config.to_string(), Path::new("simulated.json")).unwrap();
        let setup = Arc::new(Setup::new(config, Path::new("no-such-folder")).unwrap());
        let db = Connection::open_in_memory().unwrap();
        db.set_prepared_statement_cache_capacity(128);
        db.execute_batch(&MIGRATIONS.concat()).unwrap();
        let processes = (0..processes).map(|_| Process::new(Arc::clone(&setup))).collect();
        let (flights, sent, endings) = Default::default();
        Self { db, processes, now: START, alarm: Millis::MAX, flights, sent, endings, submitted: 0 }
    }

    /// One transaction of a process, as its clerk would run it.
    fn act<T>(&mut self, process: usize, op: impl FnOnce(&Tx<'_>) -> Result<T>) -> T {
        let tx = Tx::begin(&self.db, &self.processes[process], "BEGIN", || self.now).unwrap();
        let value = tx.attempt(op).unwrap();
        let plan = tx.attempt(|tx| tx.advance(true)).unwrap();
        tx.commit()
            .unwrap()
            .ended
            .into_iter()
            .for_each(|task| *self.endings.entry(task).or_default() += 1);
        self.alarm = plan.alarm;
        for lease in plan.leases {
            self.flights.push((
                self.now + 20 + lease.tasks[0].id * 37 % 400,
                process,
                lease.clone(),
            ));
            self.sent.push(lease);
        }
        value
    }

    fn submit(&mut self, process: usize, options: Options, tasks: usize, words: usize) -> String {
        let entries = vec![Entry { input: "word ".repeat(words), label: None }; tasks];
        let job = Submission::new(options, PromptSource::Prompts, "prompts", entries)
            .check(&self.processes[process].setup, false);
        self.submitted += tasks;
        self.act(process, |tx| tx.submit(&job.unwrap()))
    }

    /// Moves to the next event, unless that is after `limit`.
    fn step(
        &mut self,
        limit: Millis,
        mut verdict: impl FnMut() -> Result<String, Setback>,
    ) -> bool {
        let landing = (0..self.flights.len())
            .min_by_key(|&at| self.flights[at].0)
            .filter(|&at| self.flights[at].0 <= self.alarm);
        let next = landing.map_or(self.alarm, |at| self.flights[at].0);
        if next > limit {
            return false;
        }
        self.now = self.now.max(next);
        match landing.map(|at| self.flights.swap_remove(at)) {
            None => self.act(0, |_| Ok(())),
            Some((_, process, lease)) => {
                let verdicts = vec![verdict(); lease.tasks.len()];
                let used = Some(Usage {
                    input: lease.ticket.cost.input,
                    output: lease.ticket.cost.output,
                    ..Usage::default()
                });
                self.act(process, |tx| {
                    tx.settle(&lease, &Settlement { verdicts, used, ..Default::default() }, 0.5)
                        .map(drop)
                });
            }
        }
        true
    }

    fn run_until(&mut self, limit: Millis, mut verdict: impl FnMut() -> Result<String, Setback>) {
        while self.step(limit, &mut verdict) {}
        self.now = limit;
    }
}

fn answered() -> Result<String, Setback> {
    Ok("answer".into())
}

fn of(company: &str) -> Options {
    Options { company: Some(company.into()), max_tokens: Some(20), ..Options::default() }
}

#[test]
fn under_random_faults_credits_hold_and_every_task_ends_once() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let (requests, tokens, slots) =
            (rng.u32(30..1_200) as f64, rng.u32(20_000..200_000) as f64, rng.usize(1..8));
        let provider = json!({"requestsPerMinute": requests, "tokensPerMinute": tokens, "maxConcurrent": slots});
        let mut world =
            World::new(provider, json!({"b": {"weight": 3}, "c": {"dailyTokens": 30_000}}), 3);
        let mut faults = rng.fork();
        let mut verdict = || match faults.u8(..20) {
            0 => Err(Setback::Doubt("doubt".into())),
            1 => Err(Setback::Transient { cause: "broken".into(), delay: None }),
            2 => Err(Setback::Throttled { delay: Some(faults.i64(0..3 * SECOND)) }),
            3 => Err(Setback::Oversized("large".into())),
            _ => answered(),
        };

        let mut jobs = Vec::new();
        for _ in 0..60 {
            let process = rng.usize(..3);
            let group = rng.bool().then(|| format!("group {}", rng.u8(..3)));
            let options = Options {
                supersede: group.is_some() && rng.u8(..4) == 0,
                agent: Some(format!("agent {}", rng.u8(..3))),
                priority: Some(rng.u8(..=10)),
                expires_in: (rng.u8(..5) == 0)
                    .then(|| std::time::Duration::from_millis(rng.u64(..3_000))),
                group,
                ..of(["a", "b", "c"][rng.usize(..3)])
            };
            jobs.push(world.submit(process, options, rng.usize(1..25), rng.usize(1..400)));
            match rng.u8(..12) {
                0 => world.act(process, |tx| {
                    tx.cancel(&Query::job(&jobs[rng.usize(..jobs.len())])).map(drop)
                }),
                // Its requests stay in the air, and land later as those of a late writer.
                1 => world.act(process, |tx| tx.leave()),
                _ => {}
            }
            world.run_until(world.now + rng.i64(0..600), &mut verdict);
            assert!(
                world.act(0, |tx| tx.value::<u32>("SELECT count(*) FROM requests", []))
                    <= Some(slots as u32)
            );
        }
        world.run_until(START + 600 * MINUTE, &mut verdict);

        let mut limiters =
            (Bucket::new(requests, (requests / 60.0).max(1.0)), Bucket::new(tokens, tokens));
        for ticket in world.sent.iter().map(|lease| lease.ticket) {
            limiters.0.take(1.0, ticket.at);
            limiters.1.take(ticket.cost.input + ticket.cost.output, ticket.at);
        }
        assert_eq!(world.endings.len(), world.submitted, "seed {seed}");
        assert!(world.endings.values().all(|endings| *endings == 1), "seed {seed}");
        assert_eq!(world.act(0, |tx| tx.value("SELECT unfinished FROM meta", [])), Some(0));
    }
}

#[test]
fn the_gap_in_service_between_busy_companies_stays_bounded() {
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let weights = [1.0, f64::from(rng.u8(1..4)), f64::from(rng.u8(1..4))];
        let companies = json!({"0": {}, "1": {"weight": weights[1]}, "2": {"weight": weights[2]}});
        let mut world = World::new(json!({"tokensPerMinute": 120_000}), companies, 2);
        // The first company has had the provider to itself, and floods at the top priority.
        world.submit(0, Options { priority: Some(10), ..of("0") }, 3_000, 200);
        world.run_until(START + 20 * SECOND, answered);
        for company in ["1", "2"] {
            world.submit(
                1,
                Options { priority: Some(0), ..of(company) },
                3_000,
                rng.usize(100..300),
            );
        }
        let before = world.sent.len();
        world.run_until(START + 200 * SECOND, answered);

        let tokens = |lease: &Lease| lease.ticket.cost.input + lease.ticket.cost.output;
        let largest = world.sent.iter().map(tokens).fold(0.0, f64::max);
        let mut service = [0.0f64; 3];
        for lease in &world.sent[before..] {
            let company: usize = lease.batch.company.parse().unwrap();
            service[company] += tokens(lease) / weights[company];
            let gap = service.into_iter().fold(0.0, f64::max)
                - service.into_iter().fold(f64::MAX, f64::min);
            assert!(gap <= 2.0 * largest, "seed {seed}: {service:?}");
        }
        assert!(service[0] > 10.0 * largest, "seed {seed}: too short a run to tell");
    }
}

#[test]
fn tasks_pause_ten_minutes_after_their_submitter_until_they_are_asked_for() {
    for (absence, sent_unasked) in [(9 * MINUTE, 1), (10 * MINUTE, 0)] {
        let mut world = World::new(json!({}), json!({}), 2);
        world.act(0, |tx| tx.upkeep());
        let job = world.submit(0, Options { group: Some("g".into()), ..of("a") }, 3, 5);
        world.act(0, |tx| tx.leave());

        world.now += absence;
        world.act(1, |tx| tx.upkeep());
        assert_eq!(world.sent.len(), sent_unasked);
        world.act(1, |tx| tx.resume(&Query::job(&job)));
        assert_eq!(world.sent.len(), 1);
    }
}

#[test]
fn finished_jobs_go_after_seven_days_with_all_that_only_they_used() {
    let mut world = World::new(json!({}), json!({}), 1);
    world.submit(0, Options { group: Some("g".into()), ..of("a") }, 3, 5);
    let mut rows_after = |days: Millis| {
        world.run_until(START + days * 24 * 60 * MINUTE, answered);
        world.act(0, |tx| {
            tx.upkeep()?;
            let tables = ["tasks", "jobs", "specs", "lanes", "groups", "inputs"];
            tables
                .iter()
                .map(|table| tx.value::<u32>(&format!("SELECT count(*) FROM {table}"), []))
                .sum::<Result<Option<u32>>>()
        })
    };
    assert_eq!((rows_after(7), rows_after(8)), (Some(7), Some(0)));
}

#[test]
fn a_task_that_was_in_flight_when_its_job_paused_is_not_sent_again_unasked() {
    let mut world = World::new(json!({}), json!({}), 3);
    world.act(0, |tx| tx.upkeep());
    let job = world.submit(0, of("a"), 3, 5);
    world.act(0, |tx| tx.leave());
    // A peer takes the batch over, and is still waiting for it when the ten minutes end.
    let request = world.sent.last().unwrap().request;
    world.act(1, |tx| tx.run("UPDATE requests SET process = ? WHERE id = ?", (tx.me.id, request)));
    world.now += 10 * MINUTE;
    world.act(1, |tx| tx.upkeep());

    let before = world.sent.len();
    world.act(1, |tx| tx.leave());
    assert_eq!(world.sent.len(), before);
    world.act(2, |tx| tx.resume(&Query::job(&job)));
    assert_eq!(world.sent.len(), before + 1);
}
