//! What the cheaper tiers save, and how they are waited for.

use super::backoff::Backoff;

use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

/// The share of the price that either takes off.
pub const DISCOUNT: f64 = 0.5;

/// The waits between polls of a provider's batch, and between tries at the flex tier.
pub const POLLS: Backoff = Backoff { first: SECOND, factor: 1.3, longest: MINUTE };

/// How many of a provider's slots flex may take. Its requests last minutes, and standard work must pass.
pub fn flex_slots(max_concurrent: u32) -> usize {
    (max_concurrent - max_concurrent.div_ceil(4)).max(1) as usize
}

/// Whether a provider has room for flex requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    refusals: u32,
    paused_until: Millis,
}

impl Capacity {
    pub fn pause(&self, now: Millis) -> Option<Millis> {
        Some(self.paused_until).filter(|until| *until > now)
    }

    /// Requests that were in flight together are refused together, and count once.
    pub fn refuse(&mut self, sent_at: Millis, asked: Option<Millis>, now: Millis) {
        if sent_at >= self.paused_until {
            let wait = asked.unwrap_or(0).clamp(POLLS.after(2 * self.refusals), 10 * MINUTE);
            (self.refusals, self.paused_until) = ((self.refusals + 1).min(20), now + wait);
        }
    }

    pub fn accept(&mut self) {
        self.refusals = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_in_a_row_lengthen_the_pause_to_a_minute_and_an_answer_ends_that() {
        let (mut capacity, mut now, mut pauses) = (Capacity::default(), 0, Vec::new());
        for round in 0..12 {
            if round == 11 {
                capacity.accept();
            }
            (0..5).for_each(|_| capacity.refuse(now, None, now));
            pauses.push(capacity.pause(now).unwrap() - now);
            now = capacity.paused_until;
        }
        assert!(pauses[..11].is_sorted());
        assert_eq!([pauses[0], pauses[10], pauses[11]], [SECOND, MINUTE, SECOND]);
    }
}
