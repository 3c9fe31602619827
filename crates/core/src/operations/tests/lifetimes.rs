//! How long jobs are sent, parked and kept.

use llm_batcher_base::time::{MINUTE, SECOND};

use super::*;
use crate::operations::control;
use crate::queue::task::Status;
use crate::queue::wait::Wait;

/// Nothing is sent, so that tasks stay waiting.
fn idle(processes: usize) -> World {
    let mut world = World { dispatching: false, ..World::plain(processes) };
    (0..processes).for_each(|process| world.upkeep(process));
    world
}

impl World {
    /// Lets `span` pass, in which only the `living` have a heartbeat.
    fn pass(&mut self, span: Millis, living: &[usize]) {
        self.now += span;
        // Twice, since one that has just woken gives the others a moment.
        living.iter().chain(living).for_each(|process| self.upkeep(*process));
    }

    fn is_parked(&self, job: &str) -> bool {
        self.tasks(job)[0].wait == Some(Wait::Parked)
    }
}

#[test]
fn tasks_pause_ten_minutes_after_their_submitter_until_they_are_asked_for() {
    for (absence, sent_unasked) in [(9 * MINUTE, 1), (10 * MINUTE, 0)] {
        let mut world = World::plain(2);
        world.upkeep(0);
        let job = world.submit(0, in_group("g"), 3, 5);
        world.act(0, upkeep::leave);

        world.pass(absence, &[1]);
        assert_eq!(world.sent.len(), sent_unasked);
        world.act(1, |tx| control::resume(tx, &Query::job(&job)));
        assert_eq!(world.sent.len(), 1);
    }
}

#[test]
fn the_request_of_a_process_that_was_already_taken_for_dead_or_never_seen_is_taken_over() {
    for was_seen in [true, false] {
        let mut world = World::plain(2);
        world.pass(0, if was_seen { &[0, 1] } else { &[1] });
        (0..10).for_each(|_| world.pass(2 * SECOND, &[1]));
        let job = world.submit(0, of("a"), 3, 5);
        assert_eq!(world.in_flight.drain(..).count(), 1);

        world.pass(2 * SECOND, &[1]);
        world.run_until(world.now + SECOND, answered);
        assert_eq!(world.tally(&job).count(Status::Done), 3);
    }
}

#[test]
fn a_task_that_was_in_flight_when_its_job_paused_is_not_sent_again_unasked() {
    let mut world = World::plain(3);
    world.upkeep(0);
    let job = world.submit(0, of("a"), 3, 5);
    world.act(0, upkeep::leave);
    // A peer takes the batch over, and is still waiting for it when the ten minutes end.
    world.sql(&format!("UPDATE requests SET process = {}", world.processes[1].id()));
    world.pass(10 * MINUTE, &[1]);

    let before = world.sent.len();
    world.act(1, upkeep::leave);
    assert_eq!(world.sent.len(), before);
    world.act(2, |tx| control::resume(tx, &Query::job(&job)));
    assert_eq!(world.sent.len(), before + 1);
}

#[test]
fn a_job_is_parked_only_when_its_submitter_and_whoever_resumed_it_have_both_gone() {
    for (first_to_leave, last_to_leave) in [(1, 0), (0, 1)] {
        let mut world = idle(3);
        let job = world.submit(0, in_group("g"), 3, 5);
        world.act(1, |tx| control::resume(tx, &Query::job(&job)));

        world.act(first_to_leave, upkeep::leave);
        world.pass(HOUR, &[last_to_leave, 2]);
        assert!(!world.is_parked(&job));
        world.act(last_to_leave, upkeep::leave);
        world.pass(10 * MINUTE, &[2]);
        assert!(world.is_parked(&job));
    }
}

#[test]
fn parked_tasks_expire_after_seven_days_and_make_room() {
    let mut world = idle(2);
    let job = world.submit(0, of("a"), 300, 5);
    world.act(0, upkeep::leave);
    world.pass(7 * DAY, &[1]);
    assert!(world.is_parked(&job));

    world.pass(11 * MINUTE, &[1]);
    assert_eq!(world.tally(&job).count(Status::Expired), 300);
    assert_eq!(world.sql("SELECT unfinished FROM provider_pools"), [0]);
}

#[test]
fn tasks_left_long_ago_expire_as_soon_as_the_store_is_opened() {
    let mut world = idle(2);
    let job = world.submit(0, of("a"), 3, 5);
    world.act(0, upkeep::leave);
    world.now += 400 * DAY;
    world.upkeep(1);
    assert_eq!(world.tally(&job).count(Status::Expired), 3);
}

#[test]
fn a_job_goes_after_seven_days_with_all_that_only_it_used_even_if_the_queue_is_never_idle() {
    let mut world = World::plain(1);
    for half_hours in 0..10 * 48 {
        let name = half_hours.to_string();
        world.submit(0, JobSettings { system: Some(name.clone()), ..in_group(&name) }, 1, 5);
        world.submit(0, in_group("steady"), 1, 5);
        world.run_until(world.now + HOUR / 2, answered);
        world.upkeep(0);
    }
    let kept = 7 * 48;
    assert_eq!(["specs", "groups", "lanes"].map(|table| world.rows(table)), [kept + 1; 3]);
    assert_eq!(["jobs", "tasks"].map(|table| world.rows(table)), [2 * kept; 2]);
    // Nothing takes the events of a process without a monitor.
    assert_eq!(world.rows("events"), 6 * kept);

    world.pass(8 * DAY, &[0]);
    let tables = ["tasks", "jobs", "specs", "lanes", "groups", "inputs", "events"];
    assert_eq!(tables.map(|table| world.rows(table)), [0; 7]);
}

#[test]
fn every_process_that_resumed_a_job_keeps_it_going() {
    let mut world = idle(4);
    let job = world.submit(0, in_group("g"), 3, 5);
    world.act(0, upkeep::leave);
    [1, 2]
        .into_iter()
        .for_each(|it| _ = world.act(it, |tx| control::resume(tx, &Query::job(&job))));
    world.act(1, upkeep::leave);
    world.pass(HOUR, &[2, 3]);
    assert!(!world.is_parked(&job));
}

#[test]
fn a_long_sleep_loses_no_job_of_a_living_process_whoever_wakes_first() {
    let mut world = idle(3);
    let job = world.submit(0, in_group("g"), 3, 5);
    world.act(1, |tx| control::resume(tx, &Query::job(&job)));
    world.act(1, upkeep::leave);
    world.now += 8 * DAY;
    [2, 0].into_iter().for_each(|process| world.upkeep(process));
    assert_eq!((world.tally(&job).pending(), world.is_parked(&job)), (3, false));
}

#[test]
fn the_rest_of_a_job_that_was_resumed_in_part_still_expires() {
    let mut world = idle(2);
    let job = world.submit(0, of("a"), 3, 5);
    world.act(0, upkeep::leave);
    world.pass(HOUR, &[1]);
    world.dispatching = true;
    let first = Query { ids: Some(vec![format!("{job}-1")]), ..Query::default() };
    assert_eq!(world.act(1, |tx| control::resume(tx, &first)), 1);
    world.run_until(world.now + HOUR, answered);
    world.pass(8 * DAY, &[1]);
    assert_eq!([Status::Done, Status::Expired].map(|it| world.tally(&job).count(it)), [1, 2]);
}
