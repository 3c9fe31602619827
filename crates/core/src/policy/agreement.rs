//! How many of a list's answers are known to equal asking alone, and how many can be inferred to.

use std::collections::BTreeMap;

use derive_more::{AddAssign, Sum};
pub use llm_batcher_base::job::Agreement;
use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use super::selector::{Check, Plan, Record};

/// Sums over answers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checks {
    answers: u64,
    /// Those that a lone request gave or confirmed.
    known: u64,
    by_batch_size: BTreeMap<u32, Stratum>,
}

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    derive_more::Add,
    AddAssign,
    Sum
)]
struct Stratum {
    unchecked: u64,
    checked: u64,
    agreed: u64,
}

impl Checks {
    /// Counts an answer that came by this `plan`, perhaps from a fallback.
    pub fn count(&mut self, plan: Plan, check: Option<Check>, is_of_fallback: bool) {
        // Other answerers count as size 0, since their checks say nothing of any batch.
        let size_of =
            |plan: Plan| if plan.answerer.is_own() && !is_of_fallback { plan.size } else { 0 };
        self.answers += 1;
        if plan.is_alone() || check.is_some_and(Check::confirms) {
            self.known += 1;
        } else {
            self.by_batch_size.entry(size_of(plan)).or_default().unchecked += 1;
        }
        if let Some((check, agreed)) = check.and_then(|check| Some((check, check.agreed()?))) {
            *self.by_batch_size.entry(size_of(check.plan)).or_default() +=
                Stratum { unchecked: 0, checked: 1, agreed: agreed.into() };
        }
    }

    pub fn add(&mut self, more: Self) {
        self.answers += more.answers;
        self.known += more.known;
        for (size, stratum) in more.by_batch_size {
            *self.by_batch_size.entry(size).or_default() += stratum;
        }
    }

    /// The share of the answers that are left if so many of the unchecked ones are taken away.
    pub fn share_besides(&self, unchecked: u32) -> f64 {
        self.share(self.known.max(self.answers.saturating_sub(unchecked.into())) as f64)
    }

    fn share(&self, answers: f64) -> f64 {
        (answers * 1e3 / self.answers.max(1) as f64).floor() / 1e3
    }

    pub fn has_unchecked(&self) -> bool {
        self.known < self.answers
    }

    /// Unchecked answers are judged by the `evidence` of all jobs if that is given, and else by these checks.
    pub fn agreement(&self, evidence: Option<&Evidence>) -> Agreement {
        let inferred = |(size, stratum): (&u32, &Stratum)| {
            let at_most = evidence
                .filter(|_| *size > 0)
                .map_or_else(|| self.record_for(*size).at_most(), |it| it.at_most(*size));
            stratum.unchecked as f64 * (1.0 - at_most)
        };
        let equal = self.known as f64 + self.by_batch_size.iter().map(inferred).sum::<f64>();
        let Stratum { checked, agreed, .. } = self.by_batch_size.values().copied().sum();
        Agreement { checked, agreed, at_least: self.share(equal) }
    }

    /// Checks of larger batches speak for smaller ones, never the other way round. Those of about
    /// the same size speak best, since a size that was given up has fared worse.
    fn record_for(&self, size: u32) -> Record {
        let within = |sizes| self.by_batch_size.range(sizes).map(|(_, it)| *it).sum::<Stratum>();
        let similar = within(size..=size + size / 3);
        let Stratum { checked, agreed, .. } =
            if similar.checked > 0 || size == 0 { similar } else { within(size..=u32::MAX) };
        Record { checked: checked as f64, changed: (checked - agreed) as f64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::selector::Finding;

    #[test]
    fn unchecked_answers_get_the_bound_of_the_checks_of_their_size_or_a_larger_one() {
        let mut checks = Checks::default();
        (0..15).for_each(|_| {
            checks.count(
                Plan::own(10),
                Some(Check { finding: Finding::Agreed, plan: Plan::own(10) }),
                false,
            )
        });
        (0..285).for_each(|_| checks.count(Plan::own(8), None, false));
        // Fifteen are known, and 0.05^(1/15) of the others.
        assert_eq!(checks.agreement(None), Agreement { checked: 15, agreed: 15, at_least: 0.828 });
        (0..300).for_each(|_| checks.count(Plan::own(20), None, false));
        assert_eq!(checks.agreement(None).at_least, 0.414);
    }
}
