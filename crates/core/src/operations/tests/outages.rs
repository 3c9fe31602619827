//! Providers that are down, and requests that are slow to render.

use llm_batcher_base::time::{MINUTE, SECOND};

use super::*;
use crate::operations::lease::{self, Rendered};
use crate::policy::packing::Size;
use crate::queue::recover;
use crate::queue::request::Purpose;
use crate::queue::task::Status;
use crate::storage::requests;

fn unanswered(_: &Lease) -> Verdict {
    Err(Setback::Transient { cause: Code::ProviderError.because("HTTP 503"), delay: None })
}

/// A job of 5,000 tasks that has been under way for two seconds.
fn under_way(provider: Value) -> (World, String) {
    let mut world = World::new(provider, json!({}), 1);
    let job = world.submit(0, of("a"), 5_000, 5);
    world.run_until(START + 2 * SECOND, answered);
    (world, job)
}

#[test]
fn a_job_lives_through_two_minutes_of_outage_and_wastes_few_requests() {
    for max_concurrent in [1, 8, 32] {
        let (mut world, job) = under_way(json!({"maxConcurrent": max_concurrent}));
        world.run_until(world.now + 2 * MINUTE, unanswered);
        world.run_until(world.now + 10 * MINUTE, answered);

        assert_eq!(world.tally(&job).count(Status::Done), 5_000);
        assert!(world.tasks(&job).iter().all(|task| task.attempts == Some(1)));
        assert!(world.sent.len() - 500 < 100, "{} requests", world.sent.len());
    }
}

#[test]
fn probes_are_at_most_ten_seconds_apart_and_end_after_an_hour() {
    let (mut world, job) = under_way(json!({}));
    world.run_until(world.now + 59 * MINUTE, unanswered);
    assert_eq!(world.tally(&job).count(Status::Failed), 0);
    world.run_until(world.now + 2 * MINUTE, unanswered);
    assert_eq!(world.tally(&job).pending(), 0);

    let probes = world.sent.iter().filter(|it| it.request.purpose == Purpose::Probe);
    let times: Vec<Millis> = probes.map(|it| it.request.ticket.at).collect();
    assert!(times.len() > 360 && times.windows(2).all(|pair| pair[1] - pair[0] <= 10 * SECOND));
}

#[test]
fn a_provider_that_last_answered_over_ten_minutes_ago_is_not_waited_for() {
    for (quiet, failed) in [(9 * MINUTE, 0), (11 * MINUTE, 1_000)] {
        let mut world = World::plain(1);
        world.submit(0, of("a"), 1, 5);
        world.run_until(START + quiet, answered);
        let job = world.submit(0, of("a"), 1_000, 5);
        world.run_until(world.now + 10 * SECOND, unanswered);
        assert_eq!(world.tally(&job).count(Status::Failed), failed);
    }
}

#[test]
fn slow_templates_give_up_their_slots_and_never_exceed_the_limit_when_they_are_done() {
    let mut world = World::new(json!({"maxConcurrent": 2}), json!({}), 1);
    world.submit(0, of("a"), 1, 5);
    world.run_until(START + SECOND, answered);
    let source = PromptSource::Template { source: "slow".into(), vars: json!({}) };
    let entries = vec![Entry::new("1".into()); 100];
    world.submit_as(0, Submission::new(of("a"), source, "items", entries));
    let rendering: Vec<Lease> = world.in_flight.drain(..).map(|(.., lease)| lease).collect();
    world.submit(0, of("b"), 20, 5);
    assert_eq!((rendering.len(), world.in_flight.len()), (2, 0));

    world.run_until(world.now + SECOND, answered);
    assert_eq!(world.in_flight.iter().map(|it| &it.2.company).collect::<Vec<_>>(), ["b", "b"]);
    let sizes = vec![Ok(Rendered { size: Size::of("slow"), alone: false }); 10];
    let ready = world.act(0, |tx| lease::refit(tx, &rendering[0], &sizes)).unwrap();
    assert!(ready.request.awaits_slot);
    let owed = |world: &mut World| {
        let stored = world.act(0, |tx| requests::load(tx.sql, [ready.request.id]));
        recover::presumed_settlement(&stored[&ready.request.id]).and_then(|it| it.used)
    };
    assert_eq!(owed(&mut world), None);
    assert_eq!(world.act(0, |tx| lease::take_slot(tx, &ready)), lease::Slot::NoneFree);
    world.land(0, Ok("answer".into()));
    assert_eq!(world.act(0, |tx| lease::take_slot(tx, &ready)), lease::Slot::Taken);
    // A crash would now lose the whole batch.
    let lost = owed(&mut world).unwrap();
    assert!(lost.tokens() > 0.0, "{lost:?}");
}

#[test]
fn a_provider_that_fails_only_some_requests_fails_no_task() {
    for (seed, percent) in (0..6).zip([30, 50, 70].into_iter().cycle()) {
        let (mut world, job) = under_way(json!({}));
        let mut rng = fastrand::Rng::with_seed(seed);
        let flaky = |lease: &Lease| {
            if rng.u8(..100) < percent { unanswered(lease) } else { answered(lease) }
        };
        world.run_until(world.now + 2 * MINUTE, flaky);
        world.run_until(world.now + 10 * MINUTE, answered);
        assert_eq!(world.tally(&job).count(Status::Done), 5_000, "{percent}%, seed {seed}");
    }
}

#[test]
fn a_provider_that_answers_only_probes_is_waited_for_too() {
    let (mut world, job) = under_way(json!({}));
    let overloaded =
        |lease: &Lease| if lease.tasks.is_empty() { answered(lease) } else { unanswered(lease) };
    world.run_until(world.now + 2 * MINUTE, overloaded);
    world.run_until(world.now + 10 * MINUTE, answered);
    assert_eq!(world.tally(&job).count(Status::Done), 5_000);
    assert!(world.sent.len() < 1_000, "{} requests", world.sent.len());
}

#[test]
fn tasks_that_always_draw_a_500_fail_alone_and_soon_however_many_they_are() {
    for every in [7, 50, 1_000] {
        let mut world = World::plain(1);
        let job = world.submit(0, of("a"), 1_000, 5);
        let poisoned = |lease: &Lease| match lease.tasks.iter().any(|task| task.id % every == 0) {
            true => unanswered(lease),
            false => answered(lease),
        };
        world.run_until(START + 5 * MINUTE, poisoned);
        let (tally, poison) = (world.tally(&job), 1_000 / every as u64);
        assert_eq!(
            [Status::Failed, Status::Done].map(|it| tally.count(it)),
            [poison, 1_000 - poison]
        );
    }
}
