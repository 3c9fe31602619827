//! Firings across long absences and wrong clocks.

use llm_batcher_base::time::MINUTE;

use super::*;
use crate::operations::schedules;
use crate::queue::schedules::{Claim, Firing, Occasion, Work};
use crate::queue::task::Status;

/// Nothing is dispatched, so tasks stay unfinished.
fn idle() -> World {
    World { dispatching: false, ..World::plain(0) }
}

/// Fires at the start, and leaves with the task unsent.
fn abandoned() -> World {
    let mut world = idle();
    let first = world.start("m", START - MINUTE);
    world.fire(first, START);
    world.act(first, upkeep::leave);
    world
}

fn firing(now: Millis, work: Work) -> Firing {
    let [schedule, label] = ["job"; 2].map(String::from);
    let (company, occasion) = ("default".into(), Occasion::Due(now));
    Firing { schedule, label, company, output_file: None, occasion, subject: None, work }
}

impl World {
    /// A process that starts at `now`.
    fn start(&mut self, model: &str, now: Millis) -> usize {
        self.processes.push(process(json!({"providers": {"default": {"model": model}}})));
        let me = self.processes.len() - 1;
        self.now = now;
        self.upkeep(me);
        self.act(me, |tx| schedules::enrol(tx, "job", "daily"));
        me
    }

    fn fire(&mut self, me: usize, now: Millis) -> Claim {
        let entries =
            vec![Entry { label: Some("job".into()), ..Entry::new("Good morning".into()) }];
        let submission =
            Submission::new(JobSettings::default(), PromptSource::Prompts, "prompt", entries);
        let firing = firing(now, submission.into_work(&self.processes[me].setup).unwrap());
        self.now = now;
        self.act(me, |tx| schedules::fire(tx, &firing))
    }

    fn statuses(&self) -> Vec<Status> {
        let mut statuses = Vec::new();
        let keep = |_, task: TaskView| {
            statuses.push(task.status);
            true
        };
        self.read(&Query { label: Some("job".into()), ..Query::default() }, |tasks| {
            tasks.each(0, keep)
        });
        statuses
    }
}

#[test]
fn a_firing_left_unsent_is_taken_up_within_a_day() {
    let mut world = abandoned();
    let next = world.start("m", START + 5 * HOUR);
    assert!(matches!(world.fire(next, START + 6 * HOUR), Claim::Skipped(_)));
    assert_eq!(world.statuses(), [Status::Queued]);
    assert_eq!(world.rows("tasks WHERE state = 'ready'"), 1);
}

#[test]
fn a_firing_that_nobody_will_send_gives_way_to_the_next() {
    for (model, now) in [("m", START + 3 * DAY), ("another", START + MINUTE)] {
        let mut world = abandoned();
        let next = world.start(model, now);
        assert!(matches!(world.fire(next, now), Claim::Started(_)));
        assert_eq!(world.statuses(), [Status::Expired, Status::Queued]);
    }
}

#[test]
fn a_time_is_claimed_once_unless_the_clock_was_far_ahead() {
    let mut world = idle();
    let me = world.start("m", START - MINUTE);
    assert!(matches!(world.fire(me, START), Claim::Started(_)));
    assert_eq!(world.fire(me, START), Claim::Taken);
    assert_eq!(world.fire(me, START - HOUR), Claim::Taken);
    assert_ne!(world.fire(me, START - 365 * DAY), Claim::Taken);
}

#[test]
fn an_action_has_no_spec_and_no_account_and_ends_with_its_process() {
    let mut world = idle();
    let me = world.start("m", START - MINUTE);
    world.act(me, |tx| schedules::fire(tx, &firing(START, Work::Action)));
    assert_eq!(world.statuses(), [Status::Running]);
    assert_eq!(["specs", "provider_pools"].map(|table| world.rows(table)), [0, 0]);
    world.act(me, upkeep::leave);
    assert_eq!(world.statuses(), [Status::Failed]);
}
