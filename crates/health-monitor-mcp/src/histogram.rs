//! A distribution of durations that stays small however many it holds, and merges exactly.

use std::collections::BTreeMap;
use std::num::Saturating;
use std::ops::AddAssign;

use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Histogram {
    counts: BTreeMap<u32, u64>,
    sum: Saturating<u64>,
    max: u64,
}

impl Histogram {
    pub fn add(&mut self, span: Millis) {
        // Negative when the clock was set back.
        let span = span.max(0).unsigned_abs();
        *self.counts.entry(bucket(span)).or_default() += 1;
        self.sum += span;
        self.max = self.max.max(span);
    }

    pub fn count(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn sum(&self) -> u64 {
        self.sum.0
    }

    pub fn max(&self) -> u64 {
        self.max
    }

    /// Exact, not read from the buckets. Zero when empty.
    pub fn mean(&self) -> f64 {
        self.sum.0 as f64 / self.count().max(1) as f64
    }

    /// The span that `percent` of all do not exceed, to within an eighth. Zero when empty.
    pub fn percentile(&self, percent: u64) -> u64 {
        let (rank, mut seen) = ((self.count() * percent).div_ceil(100), 0);
        let found = self.counts.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        });
        found.map_or(0, |(bucket, _)| middle(*bucket).min(self.max))
    }

    /// How many are shorter than `span`. Exact where that is a power of two.
    pub fn below(&self, span: u64) -> u64 {
        self.counts.range(..bucket(span)).map(|(_, count)| count).sum()
    }
}

impl AddAssign<&Self> for Histogram {
    fn add_assign(&mut self, other: &Self) {
        for (bucket, count) in &other.counts {
            *self.counts.entry(*bucket).or_default() += count;
        }
        self.sum += other.sum;
        self.max = self.max.max(other.max);
    }
}

/// Four buckets to each doubling, so a bucket's middle is within an eighth of all that it holds.
/// These numbers are stored, so their meaning must never change.
fn bucket(span: u64) -> u32 {
    let shift = span.max(4).ilog2() - 2;
    4 * shift + (span >> shift) as u32
}

fn middle(bucket: u32) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    (u64::from(bucket - 4 * shift) << shift) + (1 << shift) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(spans: &[Millis]) -> Histogram {
        let mut histogram = Histogram::default();
        spans.iter().for_each(|span| histogram.add(*span));
        histogram
    }

    #[test]
    fn buckets_widen_without_gaps() {
        assert_eq!([0, 7, 8, 9, 10, 15, 16, 1000].map(bucket), [0, 7, 8, 8, 9, 11, 12, 35]);
        assert!((0..100_000).all(|span| bucket(span + 1) - bucket(span) <= 1));
    }

    #[test]
    fn percentiles_are_within_an_eighth() {
        let spans: Vec<Millis> = (1..=100).map(|n| n * n * n).collect();
        let histogram = of(&spans);
        for (percent, exact) in (1..).zip(spans) {
            let (found, exact) = (histogram.percentile(percent), exact as u64);
            assert!(found.abs_diff(exact) <= exact / 8, "{percent}: {found}");
        }
        assert_eq!((histogram.below(64), histogram.below(128)), (3, 5));
    }

    #[test]
    fn merging_equals_adding_one_by_one() {
        let mut merged = of(&[-5, 100]);
        merged += &of(&[101, 999]);
        assert_eq!(merged, of(&[0, 100, 101, 999]));
        assert_eq!((merged.mean(), of(&[]).mean()), (300.0, 0.0));
    }
}
