//! The queue's clock. It follows the wall clock forwards but never back, so that setting the time
//! stretches no pause, window or lease.

use std::time::{Duration, Instant};

use llm_batcher_base::time::{self, Millis};
use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Moment {
    /// For every deadline and span. It is ahead of `wall` after that has been set back.
    pub now: Millis,
    /// For what people and other programs see: days, schedules, events.
    pub wall: Millis,
}

#[derive(Debug)]
pub struct Clock {
    started: Instant,
    /// The queue's time less the time since `started`, in microseconds. It only ever grows.
    origin: Mutex<i64>,
}

impl Clock {
    pub fn new() -> Self {
        Self { started: Instant::now(), origin: Mutex::new(0) }
    }

    /// The time, which is no earlier than the `latest` that any peer has stored.
    pub fn read(&self, latest: Option<Moment>) -> Moment {
        self.read_at(time::now(), self.started.elapsed(), latest)
    }

    fn read_at(&self, wall: Millis, elapsed: Duration, latest: Option<Moment>) -> Moment {
        let elapsed = elapsed.as_micros() as i64;
        let mut origin = self.origin.lock();
        // A process that starts also counts the time in which none was running.
        let since = |then: Moment| if *origin == 0 { (wall - then.wall).max(0) } else { 0 };
        let latest = latest.map_or(0, |then| then.now.saturating_add(since(then)));
        *origin = (*origin).max(wall.max(latest).saturating_mul(1_000) - elapsed);
        Moment { now: origin.saturating_add(elapsed) / 1_000, wall }
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::time::{DAY, HOUR, SECOND};

    use super::*;

    const NOON: Millis = 20_000 * DAY + 12 * HOUR;

    #[test]
    fn a_wait_keeps_its_length_when_the_wall_clock_goes_back_and_is_over_after_a_sleep() {
        let clock = Clock::new();
        let at = |wall, seconds| clock.read_at(wall, Duration::from_secs(seconds), None).now;
        assert_eq!(at(NOON, 0), NOON);
        assert_eq!(at(NOON - HOUR + 2 * SECOND, 2), NOON + 2 * SECOND);
        // Set right again, which is no jump for the queue.
        assert_eq!(at(NOON + 3 * SECOND, 3), NOON + 3 * SECOND);
        // The time since the start stands still in a sleep.
        assert_eq!(at(NOON + DAY, 4), NOON + DAY);
    }

    #[test]
    fn a_process_that_starts_after_the_clock_went_back_goes_on_from_its_peers_time() {
        let (clock, latest) = (Clock::new(), Some(Moment { now: NOON, wall: NOON }));
        assert_eq!(clock.read_at(NOON - HOUR, Duration::ZERO, latest).now, NOON);
        let later = clock.read_at(NOON - HOUR + SECOND, Duration::from_secs(1), latest);
        assert_eq!(later.now, NOON + SECOND);
    }

    #[test]
    fn time_passes_while_no_process_runs_even_after_the_wall_clock_was_once_far_ahead() {
        let latest = Some(Moment { now: NOON + 365 * DAY, wall: NOON });
        let start = Clock::new().read_at(NOON + 6 * HOUR, Duration::ZERO, latest);
        assert_eq!(start.now, NOON + 365 * DAY + 6 * HOUR);
    }
}
