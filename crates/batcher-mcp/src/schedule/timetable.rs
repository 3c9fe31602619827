//! Decides when a cron schedule fires, and what becomes of the firings that it slept through.

use llm_batcher_base::time::{DAY, Millis, SECOND};
use llm_batcher_core::internal::schedules::CLOCK_CORRECTION;

use super::cron::Cron;

/// A firing that is noticed later than this was slept through.
const PUNCTUAL: Millis = 10 * SECOND;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Due {
    Fire(Millis),
    Missed,
}

/// Call [`Self::due`], act on it, and then [`Self::advance`] with the same time.
pub struct Timetable {
    cron: Cron,
    catches_up: bool,
    /// What was due before this process started was missed, however narrowly.
    started_at: Millis,
    covered_to: Millis,
    next: Option<Millis>,
}

impl Timetable {
    pub fn new(cron: Cron, catches_up: bool, started_at: Millis, covered_to: Millis) -> Self {
        Self { next: cron.next(covered_to), cron, catches_up, started_at, covered_to }
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.next
    }

    /// Of all the firings that have come due, only the latest can run.
    pub fn due(&self, now: Millis) -> Option<Due> {
        self.next.filter(|next| *next <= now)?;
        let runs = |at: &Millis| self.catches_up || *at >= self.started_at && now - at <= PUNCTUAL;
        let latest = self.cron.latest(self.covered_to.max(now - DAY), now);
        Some(latest.filter(runs).map_or(Due::Missed, Due::Fire))
    }

    pub fn advance(&mut self, now: Millis) {
        let corrected = now < self.covered_to - CLOCK_CORRECTION;
        if corrected || self.next.is_some_and(|next| next <= now) {
            (self.covered_to, self.next) = (now, self.cron.next(now));
            self.started_at = self.started_at.min(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::time::{HOUR, MINUTE};

    use super::super::cron::tests::{at, berlin};
    use super::*;

    /// The firings of a process that is awake throughout, and does not catch up.
    fn firings(expression: &str, from: &str, to: &str) -> Vec<Millis> {
        let mut timetable = Timetable::new(berlin(expression), false, at(from), at(from));
        let mut fired = Vec::new();
        for now in (at(from) + 3..at(to)).step_by(MINUTE as usize) {
            match timetable.due(now) {
                Some(Due::Fire(at)) => fired.push(at),
                due => assert_eq!(due, None),
            }
            timetable.advance(now);
        }
        fired
    }

    #[test]
    fn a_time_that_the_spring_change_skips_runs_once_when_the_gap_ends() {
        let fired = firings("15 2 * * *", "2027-03-27T12:00Z", "2027-03-29T12:00Z");
        assert_eq!(fired, [at("2027-03-28T03:00+02:00"), at("2027-03-29T02:15+02:00")]);
    }

    #[test]
    fn in_the_repeated_autumn_hour_a_daily_task_runs_once_and_an_hourly_one_twice() {
        let (from, to) = ("2027-10-31T00:00Z", "2027-10-31T02:00Z");
        let [first, second] = [at("2027-10-31T00:15Z"), at("2027-10-31T01:15Z")];
        assert_eq!(firings("15 2 * * *", from, to), [first]);
        assert_eq!(firings("15 * * * *", from, to), [first, second]);
        let restarted = Timetable::new(berlin("15 2 * * *"), true, second - MINUTE, first);
        assert_eq!(restarted.due(second + SECOND), None);
    }

    #[test]
    fn after_a_sleep_only_the_latest_firing_runs_and_only_if_it_catches_up() {
        let (asleep, awake) = (at("2026-12-21T10:00+01:00"), at("2026-12-25T11:30+01:00"));
        let due = |expression, catches_up| {
            Timetable::new(berlin(expression), catches_up, asleep, asleep).due(awake)
        };
        assert_eq!(due("0 9 * * *", true), Some(Due::Fire(at("2026-12-25T09:00+01:00"))));
        assert_eq!(due("* * * * * *", true), Some(Due::Fire(awake)));
        assert_eq!(due("0 9 * * *", false), Some(Due::Missed));
        assert_eq!(due("0 9 * * THU", true), Some(Due::Missed), "over a day old");
        assert_eq!(due("0 9 * * SAT", true), None);
    }

    #[test]
    fn what_was_due_just_before_the_start_was_missed() {
        let nine = at("2026-12-25T09:00+01:00");
        let timetable = Timetable::new(berlin("0 9 * * *"), false, nine + SECOND, nine - HOUR);
        assert_eq!(timetable.due(nine + SECOND), Some(Due::Missed));
    }

    #[test]
    fn a_clock_set_back_repeats_nothing_unless_it_was_far_wrong() {
        let nine = at("2026-12-25T09:00+01:00");
        let mut timetable = Timetable::new(berlin("0 9 * * *"), false, nine, nine);
        timetable.advance(nine - HOUR);
        assert_eq!(timetable.due(nine), None);
        timetable.advance(nine - 30 * DAY - HOUR);
        assert_eq!(timetable.due(nine - 30 * DAY), Some(Due::Fire(nine - 30 * DAY)));
    }
}
