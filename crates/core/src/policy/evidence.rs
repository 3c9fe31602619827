//! What all the checks under one set of instructions have found, whichever job or call they were of.
//!
//! A large job proves its goal on its own rows, and only starts from this. Small jobs and live calls are too few for
//! that, so they rely on it: their answers are checked densely until it is enough, and sparsely from then on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::selector::{Consistency, Finding, Goal, MOST_FAILED, Plan, Record};

/// From so many answers on the floor is kept, be they of one job or of many.
pub const FLOOR_TASKS: usize = 20;
/// Every answer is checked until there are so many checks, unless fewer are enough.
const DENSE_CHECKS: f64 = 30.0;
/// A check fades over the answers that this many sparse checks cover, so that a model which changes is noticed.
const MEMORY: f64 = 40.0;
/// Fewer checks than this do not keep stored answers from being reused.
const FEW_CHECKS: f64 = 8.0;
const FAILED_TO_WARN: u32 = 10;
/// Misplaced answers are counted among about so many of the latest.
const PLACED_ANSWERS: f64 = 100.0;
/// So many values show whether a field is copied out of the text or freely worded.
pub const FEW_VALUES: u32 = 3;
const MOST_FIELDS: usize = 1_000;
/// Its multiples fall evenly between whole numbers, however many are taken.
const GOLDEN_RATIO: f64 = 1.618_033_988_75;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// By the [`class`] of the batch.
    by_size: BTreeMap<u32, Record>,
    /// Batched answers, and those of them that seemed to be another task's.
    misplaced: Record,
    pub consistency: Consistency,
    /// For each field of a schema, how many lone values were exact, and how many were freely worded.
    fields: BTreeMap<String, (u32, u32)>,
    /// The schema has enums, booleans or numbers.
    has_facts: bool,
    /// Batched answers, up to [`FLOOR_TASKS`].
    answers: usize,
    /// The part of a check that the answers since the last one have earned.
    due: f64,
    /// Batches that have been sampled from.
    turn: u32,
    /// Checks in a row that have failed.
    failed: u32,
}

/// Why batches are smaller than was asked, or unchecked.
#[derive(Debug, Clone, Copy)]
pub enum Concern {
    ChecksFail(u32),
    Misplaced(Record),
    Condemned { record: Record, limit: u32 },
}

/// Batch sizes whose evidence is pooled, named by the largest: 2, 5, 10, 20, 40 and so on.
fn class(size: u32) -> u32 {
    match size {
        ..=2 => size,
        _ => size.div_ceil(5).next_power_of_two().saturating_mul(5),
    }
}

/// The size to try when this one is condemned.
pub fn smaller(size: u32) -> u32 {
    class(size) / 2
}

impl Evidence {
    pub fn record(&self, size: u32) -> Record {
        self.by_size.get(&class(size)).copied().unwrap_or_default()
    }

    /// The share of the answers of such batches that differ at most. Checks of larger batches speak for smaller ones,
    /// unless these have fared worse, and never the other way round.
    pub fn at_most(&self, size: u32) -> f64 {
        let own = self.record(size);
        let bounds = self.by_size.range(class(size)..).map(|(_, record)| record.at_most());
        bounds.filter(|bound| *bound >= own.rate()).fold(own.at_most(), f64::min)
    }

    /// The largest batch that is not condemned. Without a `goal`, only misplaced answers condemn one.
    pub fn limit(&self, goal: Option<Goal>) -> u32 {
        match self.condemnation(goal) {
            Some(Concern::Condemned { limit, .. }) => limit,
            Some(_) => 1,
            None => u32::MAX,
        }
    }

    fn condemnation(&self, goal: Option<Goal>) -> Option<Concern> {
        if self.misplaced.condemns(Goal { share: 1.0, is_guarantee: true }) {
            return Some(Concern::Misplaced(self.misplaced));
        }
        let goal = goal?;
        let (size, record) = self.by_size.iter().find(|(_, record)| record.condemns(goal))?;
        Some(Concern::Condemned { record: *record, limit: smaller(*size) })
    }

    pub fn concern(&self, goal: Option<Goal>) -> Option<Concern> {
        let checks_fail = goal.is_some() && self.failed >= FAILED_TO_WARN;
        checks_fail.then_some(Concern::ChecksFail(self.failed)).or(self.condemnation(goal))
    }

    /// Whether an unchecked answer that came by this plan may still be given out. Nothing is known here of other answerers.
    pub fn lets_stand(&self, Plan { answerer, size }: Plan, goal: Option<Goal>) -> bool {
        let record = self.record(size);
        let looks_harmful =
            |goal: Goal| record.checked >= FEW_CHECKS && record.rate() > goal.most_harm();
        size <= 1
            || !answerer.is_own()
            || size <= self.limit(goal) && !goal.is_some_and(looks_harmful)
    }

    /// Takes in the `record` by which a job has condemned a `size`. Older checks of other rows must not outweigh it.
    pub fn adopt(&mut self, size: u32, record: Record, goal: Goal) {
        if record.condemns(goal) && !self.record(size).condemns(goal) {
            self.by_size.insert(class(size), record);
        }
    }

    /// The share of the answers of a batch to check, so that those of them which differ and stand stay within the goal.
    /// So many `answers` have just come, and one in `every` is checked in any case.
    pub fn share_to_check(&self, answers: usize, size: u32, goal: Goal, every: u32) -> f64 {
        let (sparse, allowed, at_most) =
            (1.0 / f64::from(every), 1.0 - goal.share, self.at_most(size));
        let is_futile = self.failed >= MOST_FAILED || self.compares_nothing();
        if self.answers + answers < FLOOR_TASKS || is_futile || at_most <= allowed {
            sparse
        } else if self.record(size).checked < DENSE_CHECKS {
            1.0
        } else {
            sparse.max(1.0 - allowed / at_most)
        }
    }

    /// Counts so many `answers` from a batch of `size`, and says of each whether it is among the `share` to check.
    pub fn sample(&mut self, answers: usize, size: u32, share: f64, every: u32) -> Vec<bool> {
        self.answers = FLOOR_TASKS.min(self.answers + answers);
        // Checks that are under way would fade before they had counted.
        if let Some(record) =
            self.by_size.get_mut(&class(size)).filter(|_| share > 0.0 && share < 1.0)
        {
            *record = record.scaled((-(answers as f64) / (MEMORY * f64::from(every))).exp());
        }
        let is_due = |_| {
            self.due += share;
            let is_due = self.due > 1.0 - 1e-9;
            self.due -= f64::from(is_due);
            is_due
        };
        let mut sampled: Vec<bool> = (0..answers).map(is_due).collect();
        if sampled.contains(&true) {
            // Places in a batch fare differently, and a fixed stride would always meet the same.
            let shift = (f64::from(self.turn) * GOLDEN_RATIO).fract();
            sampled.rotate_left((shift * answers as f64) as usize);
            self.turn = self.turn.wrapping_add(1);
        }
        sampled
    }

    /// Takes in what the check of an answer from a batch of `size` found.
    pub fn observe(&mut self, finding: Finding, size: u32, goal: Goal) {
        if finding == Finding::Failed {
            self.failed = self.failed.saturating_add(1);
            return;
        }
        self.failed = 0;
        if matches!(finding, Finding::Upheld | Finding::Inconsistent) {
            self.consistency.note_contradiction();
        }
        self.by_size.entry(class(size)).or_default().add_score(goal.score(finding));
    }

    /// Takes in a batch of so many `answers`, of which so many seemed to be another task's.
    pub fn observe_places(&mut self, answers: usize, misplaced: usize) {
        let Record { checked, changed } = self.misplaced;
        // A clean record is not written to the store again for every batch.
        let is_settled = misplaced == 0 && changed < 0.1 && checked >= PLACED_ANSWERS / 5.0;
        if !is_settled && self.limit(None) > 1 {
            let sums =
                Record { checked: checked + answers as f64, changed: changed + misplaced as f64 };
            self.misplaced = sums.capped(PLACED_ANSWERS);
        }
    }

    /// Takes in the `values` of a lone answer: each one's field, and unless it is empty, whether it is exact.
    pub fn observe_fields(&mut self, has_facts: bool, values: Vec<(String, Option<bool>)>) {
        self.has_facts = has_facts;
        for (field, is_exact) in values {
            if self.fields.len() < MOST_FIELDS || self.fields.contains_key(&field) {
                let (exact, free) = self.fields.entry(field).or_default();
                *exact = exact.saturating_add((is_exact == Some(true)).into());
                *free = free.saturating_add((is_exact == Some(false)).into());
            }
        }
    }

    pub fn has_seen_fields(&self) -> bool {
        !self.fields.is_empty()
    }

    /// Whether a field's values are mostly worded freely, so that two good ones may differ.
    pub fn is_free_text(&self, field: &str) -> bool {
        self.fields.get(field).is_some_and(|(exact, free)| free > exact)
    }

    /// The fields that checks compare.
    pub fn compared_fields(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str).filter(|field| !self.is_free_text(field))
    }

    pub fn compares_nothing(&self) -> bool {
        let is_free = |(exact, free): &(u32, u32)| *free >= exact.saturating_add(FEW_VALUES);
        self.has_seen_fields() && !self.has_facts && self.fields.values().all(is_free)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const FLOOR: Goal = Goal { share: 0.9, is_guarantee: false };

    /// Sends so many `batches` of ten calls. Returns how many were checked, and how many stood although they differ.
    fn serve(evidence: &mut Evidence, batches: usize, harm: f64, rng: &mut Rng) -> (usize, usize) {
        let (mut checked, mut wrong) = (0, 0);
        for _ in 0..batches {
            if evidence.limit(Some(FLOOR)) < 10 {
                break;
            }
            let share = evidence.share_to_check(10, 10, FLOOR, 50);
            for is_checked in evidence.sample(10, 10, share, 50) {
                let differs = rng.f64() < harm;
                if is_checked {
                    evidence.observe(
                        if differs { Finding::Overturned } else { Finding::Agreed },
                        10,
                        FLOOR,
                    );
                }
                checked += usize::from(is_checked);
                wrong += usize::from(differs && !is_checked);
            }
        }
        (checked, wrong)
    }

    #[test]
    fn calls_are_checked_densely_from_the_twentieth_and_then_one_in_fifty() {
        let (mut evidence, rng) = (Evidence::default(), &mut Rng::with_seed(0));
        let checked = [1, 3, 1_000].map(|batches| serve(&mut evidence, batches, 0.0, rng).0);
        assert_eq!(checked, [0, 30, 200]);
        assert!(evidence.at_most(3) < 0.1 && evidence.at_most(50) == 1.0);
    }

    #[test]
    fn a_stream_of_calls_keeps_the_floor_whatever_the_harm() {
        for (seed, harm) in (0..200).zip([0.05, 0.11, 0.14, 0.19, 0.4].into_iter().cycle()) {
            let wrong = serve(&mut Evidence::default(), 200, harm, &mut Rng::with_seed(seed)).1;
            assert!(wrong <= 230, "seed {seed}, harm {harm}: {wrong}");
        }
    }

    #[test]
    fn a_model_that_turns_bad_is_condemned_however_long_it_was_sound() {
        let (mut evidence, rng) = (Evidence::default(), &mut Rng::with_seed(0));
        serve(&mut evidence, 10_000, 0.0, rng);
        assert!(serve(&mut evidence, 1_000, 0.75, rng).1 < 150);
        assert_eq!(evidence.limit(Some(FLOOR)), 5);
        assert!(
            !evidence.lets_stand(Plan::own(7), Some(FLOOR))
                && evidence.lets_stand(Plan::own(5), Some(FLOOR))
        );
    }

    #[test]
    fn sizes_fall_by_classes() {
        assert_eq!([100, 11, 10, 6, 5, 3, 2, 1].map(smaller), [80, 10, 5, 5, 2, 2, 1, 0]);
    }
}
