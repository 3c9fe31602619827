//! Whether batching changes a model's answers, as found by asking some tasks again alone.
//!
//! A lone answer that differs is asked for once more. If the second confirms the first, batching
//! may be to blame; if not, the model is merely inconsistent. An inconsistent model also confirms
//! some differences by chance, about as many as it fails to, so only the excess counts.

use serde::{Deserialize, Serialize};

/// A job this large has new instructions tried out first.
const TRIAL_JOB: u32 = 50;
/// Audits that are enough for a verdict when all agree, when some do not, and in any case. The
/// first is one batch of the usual size.
const FEW: u32 = 10;
const SOME: u32 = 20;
const MANY: u32 = 60;
/// Overturned answers that need no more evidence: were nine in ten right, twenty audits would find
/// as many about once in 400 trials.
const PLAINLY_HARMFUL: u32 = 7;
/// The sign test's thresholds, in standard deviations. Chance alone passes them once in 740 looks
/// and once in 160. The test looks after every audit, so only the last look may be the lenient one.
const EARLY_DEVIATIONS: f64 = 3.0;
const FINAL_DEVIATIONS: f64 = 2.5;
/// So many failed audits in a row end a trial that cannot come to a verdict.
const MOST_FAILED: u32 = 30;
/// Its multiples fall evenly between whole numbers, however many are taken.
const GOLDEN_RATIO: f64 = 1.618_033_988_75;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Agreed,
    /// Two lone answers agreed with each other, and not with the batched one.
    Overturned,
    /// Two lone answers differed.
    Inconsistent,
    /// Asking alone brought no answer, which is evidence of nothing.
    Failed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    #[default]
    New,
    /// Every batched answer is audited, until there is a verdict.
    OnTrial,
    Trusted,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Audit {
    standing: Standing,
    limit: Option<u32>,
    /// Findings at the present limit.
    audited: u32,
    overturned: u32,
    inconsistent: u32,
    /// Answers since the last one that was sampled.
    unsampled: u32,
    /// Batches that have been sampled from.
    turn: u32,
    /// Audits in a row that have failed.
    failed: u32,
    /// The audits that last lowered the limit, and how many of them were overturned.
    evidence: (u32, u32),
}

impl Audit {
    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(u32::MAX)
    }

    /// Whether a job of so many tasks must send one batch, and have all of it audited, before more.
    pub fn demands_trial(&self, job_tasks: u32) -> bool {
        match self.standing {
            _ if self.failed >= MOST_FAILED => false,
            Standing::New => job_tasks >= TRIAL_JOB,
            Standing::OnTrial => true,
            Standing::Trusted => false,
        }
    }

    /// Counts so many `answers` from a batch of `size`, and says of each whether to audit it.
    pub fn sample(&mut self, answers: usize, size: u32, on_trial: bool, every: u32) -> Vec<bool> {
        // It left before the limit fell, at a size now known to be unsound.
        if on_trial || self.demands_trial(0) || size > self.limit() {
            return vec![true; answers];
        }
        let is_due = |_| {
            self.unsampled = (self.unsampled + 1) % every;
            self.unsampled == 0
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

    /// Takes in what the audit of an answer from a batch of `size` found.
    pub fn record(&mut self, finding: Finding, size: u32, min_agreement: f64) {
        self.failed = if finding == Finding::Failed { self.failed.saturating_add(1) } else { 0 };
        if size > self.limit() || finding == Finding::Failed {
            return;
        }
        self.audited += 1;
        self.overturned += u32::from(finding == Finding::Overturned);
        self.inconsistent += u32::from(finding == Finding::Inconsistent);

        let excess = self.overturned.saturating_sub(self.inconsistent);
        let agreement = 1.0 - f64::from(excess) / f64::from(self.audited);
        if agreement < min_agreement - 1e-9 {
            self.standing = match self.audited {
                _ if self.is_beyond_chance(excess) => return self.halve(size),
                MANY.. => Standing::Trusted,
                _ => Standing::OnTrial,
            };
        } else if self.audited >= if excess == 0 { FEW } else { SOME } {
            self.standing = Standing::Trusted;
        }
        // Old findings fade, so that a model which changes is noticed.
        if self.standing == Standing::Trusted && self.audited >= MANY / 2 {
            [&mut self.audited, &mut self.overturned, &mut self.inconsistent]
                .into_iter()
                .for_each(|count| *count /= 2);
        }
    }

    fn is_beyond_chance(&self, excess: u32) -> bool {
        if self.inconsistent == 0 {
            return excess >= PLAINLY_HARMFUL || self.audited >= SOME;
        }
        let deviations = f64::from(excess) / f64::from(self.overturned + self.inconsistent).sqrt();
        deviations >= if self.audited >= MANY { FINAL_DEVIATIONS } else { EARLY_DEVIATIONS }
    }

    fn halve(&mut self, size: u32) {
        let evidence = (self.audited, self.overturned);
        *self = Self {
            standing: Standing::OnTrial,
            limit: Some(size / 2),
            evidence,
            ..Self::default()
        };
    }

    pub fn warning(&self) -> Option<String> {
        if self.failed >= FEW {
            return Some(format!(
                "the last {} audits failed, as asking alone brought no answer, so batched answers \
                 are going unchecked; try a few tasks in mode `separate` to see why",
                self.failed
            ));
        }
        let (audited, overturned) = self.evidence;
        let now = match self.limit? {
            1 => "tasks with these instructions now go alone".into(),
            limit => format!("batches with these instructions now hold at most {limit}"),
        };
        Some(format!(
            "the audit found that batching changes answers: {overturned} of {audited} differed from \
             asking alone, so {now}. Audited answers were corrected; earlier batched ones that were \
             not audited may be wrong. A stronger model would batch better"
        ))
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// The batch size and the number of audits after 300 tasks. `finding` gets the size.
    fn job(mut finding: impl FnMut(u32) -> Finding) -> (u32, u32) {
        let (mut audit, mut audits, mut left) = (Audit::default(), 0, 300u32);
        while left > 0 && audit.limit() > 1 {
            let (size, on_trial) = (audit.limit().min(10), audit.demands_trial(300));
            let sample = audit.sample(size as usize, size, on_trial, 50);
            let sampled = sample.iter().filter(|is_sampled| **is_sampled).count() as u32;
            (0..sampled).for_each(|_| audit.record(finding(size), size, 0.9));
            (audits, left) = (audits + sampled, left.saturating_sub(size));
        }
        (audit.limit().min(10), audits)
    }

    #[test]
    fn a_sound_model_costs_one_batch_of_audits_and_then_one_in_fifty() {
        assert_eq!(job(|_| Finding::Agreed), (10, 15));
    }

    #[test]
    fn failed_audits_earn_no_trust_and_are_not_tried_for_ever() {
        let mut failures = 0..10;
        let late = |size| match failures.next() {
            Some(_) => Finding::Failed,
            None if size > 1 => Finding::Overturned,
            None => Finding::Agreed,
        };
        assert_eq!(job(late).0, 1);
        assert_eq!(job(|_| Finding::Failed), (10, 35));
    }

    #[test]
    fn every_place_in_a_batch_is_sampled_alike() {
        let (mut audit, mut counts) = (Audit::default(), [0; 10]);
        for _ in 0..500 {
            let sample = audit.sample(10, 10, false, 50);
            counts.iter_mut().zip(sample).for_each(|(count, it)| *count += u32::from(it));
        }
        assert!(counts.iter().all(|count| (9..=11).contains(count)), "{counts:?}");
    }

    #[test]
    fn the_size_halves_until_answers_hold() {
        for seed in 0..200 {
            let mut rng = Rng::with_seed(seed);
            let (size, _) = job(|size| {
                if size > 3 && rng.u8(..4) > 0 { Finding::Overturned } else { Finding::Agreed }
            });
            assert_eq!(size, 2, "seed {seed}");
        }
    }

    #[test]
    fn a_model_that_answers_at_random_is_seldom_blamed() {
        for choices in [2, 3, 5] {
            let mut rng = Rng::with_seed(choices.into());
            let mut finding = |_| match [(); 3].map(|()| rng.u8(..choices)) {
                [batched, first, _] if batched == first => Finding::Agreed,
                [_, first, second] if first == second => Finding::Overturned,
                _ => Finding::Inconsistent,
            };
            let blamed = (0..1_000).filter(|_| job(&mut finding).0 < 10).count();
            assert!(blamed <= 20, "{blamed} of 1,000 with {choices} choices");
        }
    }
}
