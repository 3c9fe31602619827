//! Whose turn it is: between companies by weighted service, within one by priority.

use std::collections::BTreeMap;

use llm_batcher_base::time::{Millis, SECOND};
use serde::{Deserialize, Serialize};

/// How long a priority level may be passed over before it gets a batch.
const PATIENCE: Millis = 5 * SECOND;

/// Charges a company for a request. The busy company with the least `service` goes next.
///
/// `clock` is the service of the company served last. Starting from there keeps a company from
/// banking the time it was idle (Sheng et al., arXiv 2401.00588).
pub fn charge(service: &mut f64, clock: &mut f64, worth: f64, weight: f64) {
    *clock = clock.max(*service);
    *service = *clock + worth / weight;
}

/// A priority at which a company has work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Level {
    pub priority: u8,
    /// When its first task became ready.
    pub since: Millis,
}

/// When each of a company's priority levels was last served.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Turns {
    served: BTreeMap<u8, Millis>,
    /// The priority of the last batch, unless that went out of turn.
    last_in_turn: Option<u8>,
}

impl Turns {
    /// Which of `levels`, given highest first, sends next.
    pub fn choose(&self, levels: &[Level], now: Millis) -> usize {
        let unserved_since =
            |level: &Level| level.since.max(self.served.get(&level.priority).copied().unwrap_or(0));
        let passed_over =
            |level: &Level| self.last_in_turn.is_some_and(|last| last > level.priority);
        (1..levels.len())
            .filter(|&at| passed_over(&levels[at]) && now - unserved_since(&levels[at]) >= PATIENCE)
            .min_by_key(|&at| unserved_since(&levels[at]))
            .unwrap_or(0)
    }

    /// Notes a batch with these `priorities`, highest first.
    pub fn serve(&mut self, priorities: &[u8], in_turn: bool, now: Millis) {
        self.served.extend(priorities.iter().map(|&priority| (priority, now)));
        self.last_in_turn = priorities.first().copied().filter(|_| in_turn);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The priority served each second while all of `priorities` have work.
    fn order(turns: &mut Turns, priorities: &[u8], seconds: std::ops::Range<Millis>) -> Vec<u8> {
        let levels: Vec<Level> =
            priorities.iter().map(|&priority| Level { priority, since: 0 }).collect();
        let mut serve = |second| {
            let chosen = turns.choose(&levels, second * SECOND);
            turns.serve(&[levels[chosen].priority], chosen == 0, second * SECOND);
            levels[chosen].priority
        };
        seconds.map(&mut serve).collect()
    }

    #[test]
    fn starved_levels_get_a_batch_each_but_never_two_in_a_row() {
        let served = order(&mut Turns::default(), &[10, 5, 0], 0..11);
        assert_eq!(served, [10, 10, 10, 10, 10, 5, 10, 0, 10, 10, 5]);
    }

    #[test]
    fn urgent_work_goes_before_a_backlog_that_was_only_slow() {
        let mut turns = Turns::default();
        order(&mut turns, &[5], 0..1);
        assert_eq!(order(&mut turns, &[10, 5], 60..61), [10]);
    }

    #[test]
    fn idle_time_is_not_banked() {
        let (mut clock, mut busy, mut idle) = (0.0, 0.0, 0.0);
        (0..100).for_each(|_| charge(&mut busy, &mut clock, 1.0, 1.0));
        charge(&mut idle, &mut clock, 1.0, 1.0);
        assert_eq!(idle, busy);
    }
}
