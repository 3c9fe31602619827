//! Credits, fairness and order, under seeded arrivals and faults.

use std::collections::BTreeMap;

use fastrand::Rng;
use llm_batcher_base::time::{MINUTE, SECOND};

use super::*;
use crate::operations::control;
use crate::policy::retry::Setback;
use crate::queue::task::Status;
use crate::queue::wait::Wait;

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

fn assert_counts_as_its_tasks_do(world: &World, job: &str) {
    let mut counted = BTreeMap::new();
    world.tasks(job).iter().for_each(|task| *counted.entry(task.status).or_default() += 1);
    assert_eq!(world.tally(job).statuses, counted);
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
        let mut verdict = |_: &Lease| match faults.u8(..20) {
            0 => Err(Setback::Doubt(Code::InvalidAnswer.because("doubt"))),
            1 => Err(Setback::Transient {
                cause: Code::ProviderError.because("broken"),
                delay: None,
            }),
            2 => Err(Setback::Throttled { delay: Some(faults.i64(0..3 * SECOND)) }),
            3 => Err(Setback::Oversized(Code::TooLarge.because("large"))),
            _ => Ok("answer".into()),
        };

        let mut jobs = Vec::new();
        for _ in 0..60 {
            let process = rng.usize(..3);
            let group = rng.bool().then(|| format!("group {}", rng.u8(..3)));
            let supersede = group.is_some() && rng.u8(..4) == 0;
            let agent = Some(format!("agent {}", rng.u8(..3)));
            let settings = JobSettings {
                priority: Some(rng.u8(..=10)),
                expires_in_ms: (rng.u8(..5) == 0).then(|| rng.u64(..3_000)),
                group,
                ..of(["a", "b", "c"][rng.usize(..3)])
            };
            let tasks = if rng.u8(..20) == 0 { 200 } else { rng.usize(1..25) };
            let submission = words(settings, tasks, rng.usize(1..400));
            jobs.push(world.submit_as(process, Submission { agent, supersede, ..submission }));
            match rng.u8(..12) {
                0 => world.act(process, |tx| {
                    control::cancel(tx, &Query::job(&jobs[rng.usize(..jobs.len())])).map(drop)
                }),
                // Its requests go on, and end later as those of a late writer.
                1 => world.act(process, upkeep::leave),
                _ => {}
            }
            world.run_until(world.now + rng.i64(0..600), &mut verdict);
            assert_counts_as_its_tasks_do(&world, &jobs[rng.usize(..jobs.len())]);
            assert!(world.rows("requests") <= slots as i64);
        }
        world.run_until(START + 600 * MINUTE, &mut verdict);

        let mut limiters =
            (Bucket::new(requests, (requests / 60.0).max(1.0)), Bucket::new(tokens, tokens));
        for ticket in world.sent.iter().map(|lease| lease.request.ticket) {
            limiters.0.take(1.0, ticket.at);
            limiters.1.take(ticket.cost.input + ticket.cost.output, ticket.at);
        }
        assert_eq!(world.endings.len(), world.submitted, "seed {seed}");
        assert!(world.endings.values().all(|endings| *endings == 1), "seed {seed}");
        for counted in ["provider_pools", "company_accounts"] {
            assert_eq!(world.rows(&format!("{counted} WHERE unfinished != 0")), 0, "seed {seed}");
        }
        assert_eq!(world.rows("inputs"), world.rows("tasks WHERE state = 'failed'"), "seed {seed}");
        assert_eq!(world.rows("jobs WHERE pending > 0"), 0);
        for job in &jobs {
            assert_counts_as_its_tasks_do(&world, job);
        }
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
        world.submit(0, JobSettings { priority: Some(10), ..of("0") }, 3_000, 200);
        world.run_until(START + 20 * SECOND, answered);
        for company in ["1", "2"] {
            world.submit(
                1,
                JobSettings { priority: Some(0), ..of(company) },
                3_000,
                rng.usize(100..300),
            );
        }
        let before = world.sent.len();
        world.run_until(START + 200 * SECOND, answered);

        let tokens =
            |lease: &Lease| lease.request.ticket.cost.input + lease.request.ticket.cost.output;
        let largest = world.sent.iter().map(tokens).fold(0.0, f64::max);
        let mut service = [0.0f64; 3];
        for lease in &world.sent[before..] {
            let company: usize = lease.company.parse().unwrap();
            service[company] += tokens(lease) / weights[company];
            let gap = service.into_iter().fold(0.0, f64::max)
                - service.into_iter().fold(f64::MAX, f64::min);
            assert!(gap <= 2.0 * largest, "seed {seed}: {service:?}");
        }
        assert!(service[0] > 10.0 * largest, "seed {seed}: too short a run to tell");
    }
}

#[test]
fn a_lane_that_waits_for_its_test_holds_up_no_other_of_its_company() {
    let mut world = World::plain(1);
    let choosing = JobSettings {
        choices: Some(vec!["answer".into(), "other".into()]),
        priority: Some(9),
        ..of("a")
    };
    let tested = world.submit(0, choosing, 500, 5);
    // Its first batch never ends.
    world.in_flight.clear();
    let others = [9, 5].map(|priority| {
        world.submit(0, JobSettings { priority: Some(priority), ..of("a") }, 30, 5)
    });
    world.run_until(START + MINUTE, answered);

    assert_eq!(others.map(|job| world.tally(&job).count(Status::Done)), [30, 30]);
    assert_eq!(world.tally(&tested).count(Status::Running), 10);
    let waiting = world.tasks(&tested).into_iter().filter(|task| task.wait == Some(Wait::Checks));
    assert_eq!(waiting.count(), 490);
}

#[test]
fn a_tested_job_ends_whatever_happens_to_it() {
    for seed in 0..20 {
        let (mut world, mut rng) = (World::plain(2), Rng::with_seed(seed));
        let settings = JobSettings {
            choices: Some(vec!["answer".into(), "other".into()]),
            guarantee: rng.bool().then_some(0.9),
            dedupe: rng.bool(),
            ..of("a")
        };
        let entries =
            (0..rng.usize(20..300)).map(|row| Entry::new(format!("row {}", row % 170))).collect();
        let job = world
            .submit_as(0, Submission::new(settings, PromptSource::Prompts, "prompts", entries));
        let (mut faults, harm, sound_for) = (rng.fork(), rng.u8(..40), rng.usize(..30));
        let mut batches = 0;
        let mut verdict = |lease: &Lease| {
            batches += usize::from(lease.tasks.len() > 1);
            match faults.u8(..100) {
                0..3 => Err(Setback::Final(Code::Refused.because("refused"))),
                3..6 => Err(Setback::Doubt(Code::InvalidAnswer.because("doubt"))),
                draw if lease.tasks.len() > 1 && batches > sound_for && draw >= 100 - 2 * harm => {
                    Ok("other".into())
                }
                _ => Ok("answer".into()),
            }
        };
        for _ in 0..20 {
            world.run_until(world.now + rng.i64(0..900), &mut verdict);
            let one = Query {
                ids: Some(vec![format!("{job}-{}", rng.usize(1..=20))]),
                ..Query::default()
            };
            match rng.u8(..6) {
                0 => drop(world.act(1, |tx| control::cancel(tx, &one))),
                1 => world.act(0, |tx| control::pause_at_cap(tx, 1)),
                2 => drop(world.act(0, |tx| control::resume(tx, &one))),
                _ => {}
            }
        }
        world.act(0, |tx| control::resume(tx, &Query::job(&job)));
        world.run_until(START + 9 * MINUTE, &mut verdict);
        assert_eq!(
            (world.tally(&job).pending(), world.endings.len()),
            (0, world.submitted),
            "seed {seed}"
        );
        assert!(world.endings.values().all(|endings| *endings == 1), "seed {seed}");
        assert_counts_as_its_tasks_do(&world, &job);
    }
}
