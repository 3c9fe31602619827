//! How many answers are known to equal asking alone, and how many can be inferred to.

use std::collections::BTreeMap;

pub use llm_batcher_base::job::Agreement;
use serde::{Deserialize, Serialize};

use super::audit::Finding;

/// The chance that a bound, or a guarantee, is wrong.
pub const RISK: f64 = 0.05;

/// How an answer from a batch of some size fared when its task was asked again alone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub finding: Finding,
    pub batch_size: u32,
}

/// Sums over answers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checks {
    answers: u64,
    /// Those that a lone request gave or confirmed.
    known: u64,
    by_batch_size: BTreeMap<u32, Stratum>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Stratum {
    unchecked: u64,
    checked: u64,
    agreed: u64,
}

impl Check {
    /// Whether the answers agreed, if there were two.
    pub fn agreed(self) -> Option<bool> {
        (self.finding != Finding::Failed).then_some(self.finding == Finding::Agreed)
    }
}

impl Checks {
    /// Counts an answer that came from a batch of this size, or from a lone request.
    pub fn count(&mut self, batch_size: u32, check: Option<Check>) {
        self.answers += 1;
        match check.and_then(|check| Some((check, check.agreed()?))) {
            Some((check, agreed)) => {
                self.known += u64::from(check.finding != Finding::Inconsistent);
                let stratum = Stratum { unchecked: 0, checked: 1, agreed: agreed.into() };
                self.add_stratum(check.batch_size, stratum);
            }
            None if batch_size > 1 => {
                self.add_stratum(batch_size, Stratum { unchecked: 1, ..Stratum::default() });
            }
            None => self.known += 1,
        }
    }

    pub fn add(&mut self, more: Self) {
        (self.answers, self.known) = (self.answers + more.answers, self.known + more.known);
        more.by_batch_size.into_iter().for_each(|(size, it)| self.add_stratum(size, it));
    }

    fn add_stratum(&mut self, batch_size: u32, more: Stratum) {
        let stratum = self.by_batch_size.entry(batch_size).or_default();
        *stratum = sum([&*stratum, &more]);
    }

    pub fn agreement(&self) -> Agreement {
        let inferred = |(size, stratum): (&u32, &Stratum)| {
            let Stratum { checked, agreed, .. } = self.evidence_for(*size);
            stratum.unchecked as f64 * lower_bound(agreed, checked)
        };
        let unchecked = self.by_batch_size.iter().filter(|(_, it)| it.unchecked > 0);
        let equal = self.known as f64 + unchecked.map(inferred).sum::<f64>();
        let Stratum { checked, agreed, .. } = sum(self.by_batch_size.values());
        let at_least = (equal / self.answers.max(1) as f64 * 1e3).floor() / 1e3;
        Agreement { checked, agreed, at_least }
    }

    /// Checks of larger batches speak for smaller ones, never the other way round. Those of about
    /// the same size speak best, since a size that was given up has fared worse.
    fn evidence_for(&self, size: u32) -> Stratum {
        let within = |sizes| sum(self.by_batch_size.range(sizes).map(|(_, stratum)| stratum));
        let similar = within(size..=size + size / 3);
        if similar.checked > 0 { similar } else { within(size..=u32::MAX) }
    }
}

fn sum<'a>(strata: impl IntoIterator<Item = &'a Stratum>) -> Stratum {
    strata.into_iter().fold(Stratum::default(), |sum, it| Stratum {
        unchecked: sum.unchecked + it.unchecked,
        checked: sum.checked + it.checked,
        agreed: sum.agreed + it.agreed,
    })
}

/// Clopper and Pearson's exact bound: the lowest rate of agreement under which so many of the
/// `checked` would still have `agreed` with a chance of [`RISK`].
fn lower_bound(agreed: u64, checked: u64) -> f64 {
    let chance_of_as_many = |rate: f64| {
        // In logarithms, since the first terms of a large sample are too small for a float.
        let (mut term, odds) = (checked as f64 * rate.ln(), (1.0 - rate) / rate);
        let terms = (0..=checked.saturating_sub(agreed)).map(|misses| {
            let chance = term.exp();
            term += (odds * (checked - misses) as f64 / (misses + 1) as f64).ln();
            chance
        });
        terms.sum::<f64>()
    };
    let (mut low, mut high) = (0.0, 1.0);
    for _ in 0..20 {
        let middle = f64::midpoint(low, high);
        *(if chance_of_as_many(middle) > RISK { &mut high } else { &mut low }) = middle;
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is so many answers, their batches' size, and what an audit found.
    fn agreement(rows: &[(u32, u32, Option<Finding>)]) -> (u64, u64, f64) {
        let mut checks = Checks::default();
        for &(count, batch_size, finding) in rows {
            let check = finding.map(|finding| Check { finding, batch_size });
            (0..count).for_each(|_| checks.count(batch_size, check));
        }
        let Agreement { checked, agreed, at_least } = checks.agreement();
        (checked, agreed, at_least)
    }

    #[test]
    fn the_bound_matches_the_exact_binomial_tables() {
        for (misses, least_checked) in [(0, 59), (1, 93), (2, 124), (5, 208)] {
            let bound = |checked| lower_bound(checked - misses, checked);
            assert!(bound(least_checked - 1) < 0.95 && bound(least_checked) >= 0.95);
        }
        assert_eq!([lower_bound(0, 0), lower_bound(0, 9)], [0.0; 2]);
        assert!((lower_bound(50_000, 100_000) - 0.4974).abs() < 1e-4);
    }

    #[test]
    fn only_lone_answers_count_where_nothing_was_checked() {
        assert_eq!(agreement(&[(40, 10, None), (10, 10, Some(Finding::Failed))]), (0, 0, 0.0));
        assert_eq!(agreement(&[(10, 10, None), (10, 1, None)]), (0, 0, 0.5));
    }

    #[test]
    fn sound_small_batches_do_not_vouch_for_large_ones() {
        let small = [(41, 2, None), (59, 2, Some(Finding::Agreed))];
        let large = [(90, 10, None), (10, 10, Some(Finding::Overturned))];
        assert_eq!(agreement(&small), (59, 59, 0.979));
        assert_eq!(agreement(&[small, large].concat()), (69, 59, 0.539));
    }
}
