//! One bad task, row or request fails by itself.

use llm_batcher_base::config::Mode;
use llm_batcher_base::time::{MINUTE, SECOND};

use super::*;
use crate::policy::retry::Setback;
use crate::queue::recover::Interruption;
use crate::queue::task::Status;
use crate::storage::events;

fn error_codes(world: &World, job: &str) -> Vec<String> {
    world.tasks(job).into_iter().filter_map(|task| Some(task.error?.code)).collect()
}

#[test]
fn a_task_that_keeps_crashing_its_process_fails_and_those_in_flight_with_it_do_not() {
    let mut world = World::plain(1);
    let job = world.submit(0, of("a"), 400, 5);
    let mut crashes = 0;
    while world.tally(&job).pending() > 0 {
        if world.in_flight.iter().any(|(.., lease)| lease.request.tasks.contains(&25)) {
            crashes += 1;
            let lost = std::mem::take(&mut world.in_flight);
            let abandon =
                |tx: &mut Transaction<'_>, id| settle::abandon(tx, id, Interruption::Crashed);
            world.act(0, |tx| lost.iter().try_for_each(|(.., it)| abandon(tx, it.request.id)));
        } else {
            assert!(world.step(START + DAY, answered));
        }
    }
    assert_eq!((crashes, world.tally(&job).count(Status::Done)), (5, 399));
    assert_eq!(world.tasks(&job)[24].error.as_ref().unwrap().code, "internal_error");
}

#[test]
fn hosts_that_leave_in_good_order_never_count_against_a_task() {
    let mut world = World::plain(1);
    let job = world.submit(0, of("a"), 10, 5);
    for _ in 0..20 {
        world.now += SECOND;
        let (.., lease) = world.in_flight.pop().unwrap();
        world.act(0, |tx| settle::abandon(tx, lease.request.id, Interruption::Left));
    }
    world.run_until(START + MINUTE, answered);
    assert!(world.tasks(&job).iter().all(|task| task.batch_size == Some(10)));
    assert_eq!(world.tally(&job).count(Status::Done), 10);
}

#[test]
fn a_template_fails_for_its_own_stalls_and_not_for_a_host_that_ends_while_it_renders() {
    use Interruption::{Crashed, Left, Stalled};
    for (why, times, failed) in [(Left, 20, 0), (Crashed, 4, 0), (Stalled, 2, 0), (Stalled, 3, 1)] {
        let mut world = World::plain(1);
        let source = PromptSource::Template { source: "{{ 1 }}".into(), vars: json!({}) };
        let job =
            world.submit_as(0, Submission::single(of("a"), source, Entry::new(String::new())));
        for _ in 0..times {
            world.now += SECOND;
            let (.., lease) = world.in_flight.pop().unwrap();
            assert!(lease.request.rendering);
            world.act(0, |tx| settle::abandon(tx, lease.request.id, why));
        }
        assert_eq!(error_codes(&world, &job), vec!["render_failed"; failed], "{why:?}");
    }
}

#[test]
fn a_task_that_two_requests_list_gets_the_answer_of_the_one_that_holds_it() {
    for order in [[0, 1], [1, 0]] {
        let mut world = World::plain(1);
        let job = world.submit(0, of("a"), 10, 5);
        world.sql("UPDATE tasks SET state = 'ready', request = NULL WHERE id = 3");
        world.sql("UPDATE company_accounts SET busy = true");
        world.now += SECOND;
        world.act(0, |_| Ok(()));
        let answer = |at: usize| outcome(world.in_flight[at].2.clone(), Ok(at.to_string()));
        world.settle(0, &order.map(answer));

        let answers: String = world.tasks(&job).into_iter().flat_map(|task| task.answer).collect();
        assert_eq!((&*answers, world.tally(&job).count(Status::Done)), ("0010000000", 10));
    }
}

#[test]
fn failures_on_either_side_of_an_answer_are_not_in_a_row_though_settled_together() {
    let mut world = World::new(json!({"maxConcurrent": 101}), json!({}), 1);
    let job = world.submit(0, JobSettings { mode: Some(Mode::Separate), ..of("a") }, 300, 5);
    while world.in_flight.len() < 101 {
        assert!(world.step(START + MINUTE, answered));
    }
    let failure = Err(Setback::Final(Code::ProviderError.because("it failed")));
    let verdict = |at| if at == 50 { Ok("answer".into()) } else { failure.clone() };
    let ended = world.in_flight.drain(..).enumerate();
    let outcomes: Vec<_> = ended.map(|(at, (.., lease))| outcome(lease, verdict(at))).collect();
    world.settle(0, &outcomes);
    world.run_until(START + HOUR, answered);
    assert_eq!(world.tally(&job).count(Status::Done), 200);
}

#[test]
fn a_row_that_cannot_be_decoded_fails_only_the_work_that_needs_it() {
    let anywhere = [
        ("UPDATE tasks SET audit = '{' WHERE id = 2", 1),
        ("UPDATE specs SET body = '{' WHERE body LIKE '%doomed%'", 30),
        ("UPDATE jobs SET counts = '{', ownership = '7'", 0),
        ("UPDATE provider_pools SET credits = '{'", 0),
        ("INSERT INTO ledger VALUES ('a', 20000, 'text')", 0),
    ];
    let mistyped = [
        ("UPDATE tasks SET tokens = 'many' WHERE id = 2", 1),
        ("UPDATE tasks SET lane = 'none' WHERE id = 1", 1),
        ("UPDATE company_accounts SET turns = x'ff'", 0),
    ];
    // PostgreSQL stores no value of the wrong type.
    let mistyped = mistyped.into_iter().filter(|_| scratch::server().is_none());
    for (damage, failed) in anywhere.into_iter().chain(mistyped) {
        let mut world = World { dispatching: false, ..World::plain(2) };
        let doomed =
            world.submit(1, JobSettings { system: Some("doomed".into()), ..of("a") }, 30, 5);
        let sound = world.submit(1, of("a"), 30, 5);
        world.sql(damage);
        (world.dispatching, world.alarm) = (true, START);
        world.run_until(START + MINUTE, answered);

        assert_eq!(error_codes(&world, &doomed), vec!["internal_error"; failed], "{damage}");
        let done = [doomed, sound].map(|job| world.tally(&job).count(Status::Done));
        assert_eq!(done, [30 - failed as u64, 30], "{damage}");
    }
}

#[test]
fn the_tasks_of_a_damaged_request_go_again_and_a_damaged_event_blocks_no_other() {
    let mut world = World::plain(1);
    let job = world.submit(0, of("a"), 10, 5);
    world.sql("UPDATE requests SET body = '{'");
    world.run_until(START + MINUTE, answered);
    assert_eq!((world.tally(&job).count(Status::Done), world.sent.len()), (10, 2));

    world.sql("UPDATE events SET body = '{' WHERE id = 1");
    let outbox = world.act(0, |tx| events::oldest(tx.sql));
    assert_eq!(outbox.events.len() as i64, world.rows("events") - 1);
    world.act(0, |tx| events::delete(tx.sql, &outbox.receipt));
    assert_eq!(world.rows("events"), 0);
}

#[test]
fn a_late_receipt_deletes_no_event_that_came_after_it() {
    let mut world = World::plain(1);
    let mut receipts = Vec::new();
    for _ in 0..2 {
        receipts.iter().for_each(|receipt| world.act(0, |tx| events::delete(tx.sql, receipt)));
        world.submit(0, of("a"), 1, 5);
        world.run_until(world.now + MINUTE, answered);
        receipts.push(world.act(0, |tx| events::oldest(tx.sql)).receipt);
    }
    world.act(0, |tx| events::delete(tx.sql, &receipts[0]));
    assert_eq!(world.rows("events"), 3, "of the second request, its task and its job");
}

#[test]
fn two_refusals_with_a_sleep_between_them_are_not_a_day_of_refusals() {
    let mut world = World::plain(1);
    let job = world.submit(0, of("a"), 1, 5);
    let refusal = || Err(Setback::Throttled { delay: Some(2 * SECOND) });
    world.land(0, refusal());
    world.now += DAY;
    world.act(0, |_| Ok(()));
    world.land(0, refusal());
    world.run_until(world.now + 3 * SECOND, answered);
    assert_eq!(world.tally(&job).count(Status::Done), 1);
}

#[test]
fn a_request_is_settled_from_its_id_by_a_process_that_never_saw_it() {
    let mut world = World::plain(1);
    let job = world.submit(0, of("a"), 10, 5);
    world.processes.push(process(json!({"providers": {"default": {"model": "another"}}})));
    world.in_flight[0].1 = 1;
    world.land(0, Ok("answer".into()));
    assert_eq!(world.tally(&job).count(Status::Done), 10);
}

#[test]
fn an_account_whose_service_is_damaged_stops_nobody() {
    let mut world = World { dispatching: false, ..World::plain(1) };
    let jobs = ["a", "b"].map(|company| world.submit(0, of(company), 30, 5));
    let damage = if world.postgres.is_some() { "NaN" } else { "x" };
    world.sql(&format!("UPDATE company_accounts SET service = '{damage}' WHERE company = 'a'"));
    world.dispatching = true;
    world.upkeep(0);
    world.run_until(START + HOUR, answered);
    assert_eq!(jobs.map(|job| world.tally(&job).count(Status::Done)), [30, 30]);
}

#[test]
fn a_submission_that_runs_twice_is_queued_once() {
    let mut world = World::plain(1);
    let entries = vec![Entry::new("word".into())];
    let submission = Submission::new(of("a"), PromptSource::Prompts, "prompts", entries);
    let job = submission.into_job(&world.processes[0].setup).unwrap();
    let keys = [(); 2].map(|()| world.act(0, |tx| submit::submit(tx, &job)?));
    assert_eq!((&keys[0], world.rows("tasks")), (&keys[1], 1));
}
