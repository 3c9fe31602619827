//! Bursts of 429s, taken together as one spell, so that an alert about them neither flaps nor lingers.

use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

const SHORTEST_CALM: Millis = 10 * SECOND;
const LONGEST_CALM: Millis = MINUTE;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Spell {
    pub since: Millis,
    /// The end of the pause after its last 429.
    until: Millis,
    /// How long it must then be quiet: twice its longest gap so far, within bounds.
    calm: Millis,
}

impl Spell {
    pub fn ends_at(self) -> Millis {
        self.until + self.calm
    }

    /// The `last` spell after a 429 that pauses `until` some time. Only a burst that `is_long` begins or renews one.
    pub fn after(last: Option<Self>, is_long: bool, until: Millis, now: Millis) -> Option<Self> {
        match last {
            Some(last) if now < last.ends_at() || is_long && now - last.until < LONGEST_CALM => {
                let calm = (2 * (now - last.until)).clamp(last.calm, LONGEST_CALM);
                Some(Self { until: until.max(last.until), calm, ..last })
            }
            _ if is_long => Some(Self { since: now, until, calm: SHORTEST_CALM }),
            last => last,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_are_one_spell_which_ends_by_itself() {
        let burst =
            |last, is_long, at: Millis| Spell::after(last, is_long, (at + 1) * SECOND, at * SECOND);
        assert_eq!(burst(None, false, 0), None);
        let spell = [8, 20, 40].into_iter().fold(burst(None, true, 0), |last, at| {
            assert!(last.unwrap().ends_at() > at * SECOND, "{at}");
            burst(last, false, at)
        });
        assert_eq!(spell.map(|it| (it.since, it.ends_at())), Some((0, 79 * SECOND)));
        assert_eq!(burst(spell, false, 90), spell);
        assert_eq!(burst(spell, true, 200).map(Spell::ends_at), Some(211 * SECOND));
    }
}
