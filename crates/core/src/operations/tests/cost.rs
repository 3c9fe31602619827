//! What operations cost, counted in statements and in the steps of the database's machine.

use llm_batcher_base::time::SECOND;
use llm_batcher_store::Effort;

use super::*;
use crate::operations::query;
use crate::queue::task::Status;

fn effort_of(world: &mut World, work: impl FnOnce(&mut World)) -> Effort {
    let before = world.db.borrow().effort();
    work(world);
    let after = world.db.borrow().effort();
    Effort {
        statements: after.statements - before.statements,
        steps: after.steps - before.steps,
        round_trips: after.round_trips - before.round_trips,
    }
}

/// Only SQLite counts its steps.
fn on_sqlite(world: World) -> World {
    World { db: scratch::in_memory(&schemas::BATCHER).into(), ..world }
}

/// One request at a time, of so many tasks.
fn batching_by(size: usize) -> World {
    let provider =
        json!({"maxConcurrent": 1, "contextTokens": 10_000_000, "maxOutputTokens": 1_000_000});
    let batching = json!({"maxTasks": size, "auditEvery": 0});
    on_sqlite(World::configured(
        &json!({"providers": {"default": provider}, "batching": batching}),
        1,
    ))
}

/// Ends the request in flight, and expects the same transaction to lease the next.
fn settle_and_lease(world: &mut World, size: usize) -> Effort {
    world.now += SECOND;
    let effort = effort_of(world, |world| world.land(0, Ok("answer".into())));
    assert_eq!(world.in_flight[0].2.tasks.len(), size);
    effort
}

#[test]
fn settling_and_leasing_a_batch_takes_at_most_25_statements_whatever_its_size() {
    let of_one_job = |size| {
        let mut world = batching_by(size);
        world.submit(
            0,
            JobSettings { choices: Some(vec!["answer".into(), "other".into()]), ..of("a") },
            3 * size,
            5,
        );
        [(); 2].map(|()| settle_and_lease(&mut world, size).statements)
    };
    let of_single_prompts = |size| {
        let mut world = batching_by(size);
        // The first answers under new instructions are counted in their profile.
        world.submit(0, of("a"), 20, 5);
        world.run_until(START + 10 * SECOND, answered);
        for _ in 0..3 * size {
            let entries = vec![Entry::new("word".into())];
            let single = Submission::new(in_group("g"), PromptSource::Prompts, "prompt", entries);
            world.submit_as(0, Submission { is_listed: false, ..single });
        }
        [(); 2].map(|()| settle_and_lease(&mut world, size).statements)
    };
    for [ten, thousand] in [[10, 1_000].map(of_one_job), [10, 1_000].map(of_single_prompts)] {
        assert_eq!(ten, thousand);
        assert!(ten.iter().all(|statements| *statements <= 25), "{ten:?}");
    }
}

#[test]
fn requests_that_end_together_are_settled_with_the_statements_of_one() {
    let [one, eight] = [1, 8].map(|slots| {
        let mut world = on_sqlite(World::new(json!({"maxConcurrent": slots}), json!({}), 1));
        let job = world.submit(0, of("a"), 1_000, 5);
        world.run_until(START + SECOND, answered);
        world.dispatching = false;
        let ended = world.in_flight.drain(..).map(|(_, _, it)| outcome(it, Ok("answer".into())));
        let (outcomes, before): (Vec<_>, _) = (ended.collect(), world.endings.len());
        let effort = effort_of(&mut world, |world| world.settle(0, &outcomes));
        assert_eq!((world.endings.len() - before, world.rows("requests")), (10 * slots, 0));
        assert_eq!(world.tally(&job).count(Status::Done) as usize, world.endings.len());
        effort.statements
    });
    assert_eq!(one, eight);
}

#[test]
fn each_listed_job_that_ends_takes_four_statements_more() {
    let [ten, hundred] = [10, 100].map(|size| {
        let mut world = batching_by(size);
        (0..3 * size).for_each(|_| drop(world.submit(0, in_group("g"), 1, 5)));
        settle_and_lease(&mut world, size).statements
    });
    assert!(hundred - ten <= 4 * 90, "{ten}, {hundred}");
}

#[test]
fn a_backlog_makes_no_operation_dearer() {
    let [short, long] = [200, 10_000].map(|backlog| {
        let mut world = batching_by(10);
        world.submit(0, in_group("g"), backlog, 5);
        let agent =
            Submission { agent: Some("x".into()), supersede: true, ..words(in_group("g"), 1, 5) };
        [
            settle_and_lease(&mut world, 10),
            effort_of(&mut world, |world| drop(world.submit_as(0, agent))),
            effort_of(&mut world, |world| world.upkeep(0)),
        ]
        .map(|effort| effort.steps)
    });
    assert_eq!(short, long);
}

#[test]
fn a_page_of_a_large_job_or_its_group_costs_what_one_of_a_small_job_does() {
    for is_finished in [false, true] {
        let [small, large] = [1_000, 5_000].map(|tasks| {
            let mut world = batching_by(500);
            let job = world.submit(0, in_group("g"), tasks, 5);
            if is_finished {
                world.run_until(START + HOUR, answered);
            }
            let group =
                Query { company: Some("a".into()), group: Some("g".into()), ..Query::default() };
            [Query::job(&job), group].map(|query| {
                let page = |world: &mut World| {
                    world.act(0, |tx| query::last_unfinished(tx, &query));
                    world
                        .read(&query, |tasks| tasks.tally().and(tasks.each(600, |id, _| id < 700)));
                };
                effort_of(&mut world, page).steps
            })
        });
        assert_eq!(small, large);
    }
}

#[test]
fn a_later_tally_reads_only_what_was_unfinished_and_comes_to_the_same() {
    let mut world = on_sqlite(World::plain(1));
    for job in 0..30 {
        // The last is large enough to keep count.
        world.submit(0, in_group("g"), if job == 29 { 300 } else { 95 }, 5);
    }
    let query = Query { company: Some("a".into()), group: Some("g".into()), ..Query::default() };
    let (mut cache, mut steps) = (None, Vec::new());
    while steps.len() < 2 || world.step(START + HOUR, answered) {
        (0..20).for_each(|_| _ = world.step(START + HOUR, answered));
        let before = world.db.borrow().effort().steps;
        let (later, next) = world.read(&query, |tasks| tasks.tally_after(cache.take()));
        steps.push(world.db.borrow().effort().steps - before);
        assert_eq!(later.statuses, world.read(&query, |tasks| tasks.tally()).statuses);
        cache = Some(next);
    }
    assert!(steps[steps.len() - 1] * 20 < steps[0], "{steps:?}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_single_prompt_takes_few_round_trips() {
    let mut world = World { now: llm_batcher_base::time::now(), ..World::plain(1) };
    let submit = |world: &mut World| {
        let single = Submission::single(of("a"), PromptSource::Prompts, Entry::new("word".into()));
        effort_of(world, |world| drop(world.submit_as(0, single))).round_trips
    };
    let trips = [(); 3].map(|()| {
        [
            submit(&mut world),
            effort_of(&mut world, |it| it.land(0, Ok("answer".into()))).round_trips,
        ]
    });
    // The first ones prepare their statements.
    assert!(trips[2].iter().sum::<u32>() <= 10, "{trips:?}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn listed_jobs_that_end_together_share_their_round_trips() {
    let mut world = World { now: llm_batcher_base::time::now(), ..World::plain(1) };
    let trips = [(); 2].map(|()| {
        (0..10).for_each(|_| drop(world.submit(0, in_group("g"), 1, 5)));
        effort_of(&mut world, |world| world.land(0, Ok("answer".into()))).round_trips
    });
    assert!(trips[1] <= 6 && world.endings.len() == 20, "{trips:?}");
}

#[test]
fn a_job_that_is_tested_and_watched_costs_no_more_for_each_task_when_it_is_larger() {
    let [small, large] = [1_000, 5_000].map(|tasks| {
        let mut world = on_sqlite(World::plain(1));
        let choices = Some(vec!["answer".into(), "other".into()]);
        let effort = effort_of(&mut world, |world| {
            world.submit(0, JobSettings { choices, ..of("a") }, tasks, 5);
            world.run_until(START + HOUR, answered);
        });
        assert_eq!(world.endings.len(), tasks);
        effort.steps as f64 / tasks as f64
    });
    assert!(large < 1.2 * small, "{small}, {large}");
}
