//! What real requests under one set of instructions have used, alone and in batches.

use derive_more::{Add, Mul};
use serde::{Deserialize, Serialize};

use super::packing::Layout;
use super::tokens::Estimate;
use super::usage::Usage;

/// About so many requests make the mean, and older ones fade.
const MEMORY: u32 = 16;
/// So many requests that never touched the cache show that it does not take their prefix.
const UNCACHED: u32 = 4;
/// The error of an estimate grows with its text, so much longer tasks say little of shorter ones.
const MUCH_LONGER: f64 = 3.0;
/// Tokens by which short texts may differ besides.
const SLACK: f64 = 10.0;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Calibration {
    pub lone: Sample,
    pub batch: Sample,
}

/// Some tasks, with estimates of their texts and of their answers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Add, Mul)]
pub struct Work {
    pub tasks: f64,
    pub text: Estimate,
    pub answers: Estimate,
}

/// The mean of some requests that were answered in full.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    count: u32,
    pub work: Work,
    /// Its `cached` is the mean of only those that touched the cache.
    pub used: Usage,
}

impl Calibration {
    pub fn of(&self, layout: Layout) -> &Sample {
        if layout == Layout::Envelope { &self.batch } else { &self.lone }
    }
}

impl Work {
    pub fn of_one(self) -> Self {
        self * (1.0 / self.tasks.max(1.0))
    }
}

impl Sample {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether one more request would hardly move it.
    pub fn is_ample(&self) -> bool {
        self.count >= MEMORY
    }

    /// Takes in a request that carried a `frame` of about so many tokens besides its `work`.
    pub fn observe(&mut self, work: Work, frame: f64, used: Usage) {
        if self.fit_for(work, frame).is_none() {
            *self = Self::default();
        }
        self.count = MEMORY.min(self.count + 1);
        let weight = 1.0 / f64::from(self.count);
        let mean = |old: f64, new: f64| old + weight * (new - old);
        let (old, touched) = (self.used, used.cached + used.written);
        self.work = self.work * (1.0 - weight) + work * weight;
        self.used = Usage {
            input: mean(old.input, used.input),
            cached: match old.cached.min(touched) {
                0.0 => old.cached.max(touched),
                _ => mean(old.cached, touched),
            },
            written: 0.0,
            output: mean(old.output, used.output),
            reasoning: mean(old.reasoning, used.reasoning),
        };
    }

    /// The sample, if it speaks for `work` in requests that carry a `frame` of so many tokens.
    pub fn fit_for(&self, work: Work, frame: f64) -> Option<&Self> {
        let (own, other) = (self.work.of_one(), work.of_one());
        let is_comparable = |own: f64, other: f64| own <= MUCH_LONGER * other + SLACK;
        (!self.is_empty()
            && is_comparable(frame + own.text.total(), frame + other.text.total())
            && is_comparable(own.answers.total(), other.answers.total()))
        .then_some(self)
    }

    /// What the cache serves such a request once it is warm, if that has shown.
    pub fn cached(&self) -> Option<f64> {
        (self.used.cached > 0.0 || self.count >= UNCACHED).then_some(self.used.cached)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(count: usize) -> Work {
        Work { tasks: 1.0, text: Estimate::of(&"word ".repeat(count)), ..Work::default() }
    }

    #[test]
    fn a_miss_of_the_cache_does_not_lower_what_a_hit_is_worth() {
        let mut sample = Sample::default();
        let cached = [0.0, 2_000.0, 0.0, 2_000.0].map(|cached| {
            sample.observe(words(5), 2_000.0, Usage { input: 2_010.0, cached, ..Usage::default() });
            sample.cached()
        });
        assert_eq!(cached, [None, Some(2_000.0), Some(2_000.0), Some(2_000.0)]);
    }

    #[test]
    fn long_tasks_do_not_speak_for_short_ones() {
        let mut sample = Sample::default();
        sample.observe(words(2_000), 20.0, Usage::default());
        let fits = [10, 1_000, 50_000].map(|count| sample.fit_for(words(count), 20.0).is_some());
        assert_eq!(fits, [false, true, true]);
    }
}
