//! A test, by betting, that few enough of a job's unchecked answers differ from asking alone.
//!
//! Each check is drawn uniformly from the unchecked answers, and we bet that it agrees, at the odds that would be
//! fair if the promise were just broken. If it is broken, the stake cannot be expected to grow. So it reaches 1/risk
//! with a chance of at most the risk, however often we look (Ville's inequality).
//!
//! The promise is broken if more than the allowance of the answers that are still unchecked differ. At any earlier
//! draw those differed too, and so did all that have been found since. That holds however many answers have left the
//! test meanwhile, so rows may be taken out at any time. None may be added.

use serde::{Deserialize, Serialize};

use super::record::{Record, divergence};

/// The stake is split between bettors, who each keep this share of theirs when a check differs. The first wins
/// soonest against a perfect model, and the last against one that is only just good enough.
const KEPT_ON_LOSS: [f64; 3] = [0.0, 0.45, 0.72];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bet {
    pub risk: f64,
    /// Each bettor's share of the stake.
    shares: [f64; 3],
    /// Scales what the others keep. A small job ends before a cautious bettor could win.
    caution: f64,
    checks: Vec<Check>,
}

/// The answers that it was drawn from, or 0 if it was not drawn uniformly; its score; and how many equal tasks share
/// its answer. A tuple, since thousands are stored.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Check(u32, i32, u32);

impl Bet {
    pub fn new(risk: f64) -> Self {
        Self { risk, shares: [0.0, 0.5, 0.5], caution: 1.0, checks: Vec::new() }
    }

    pub fn has_begun(&self) -> bool {
        self.checks.iter().any(|Check(among, ..)| *among > 0)
    }

    /// Sets the bets by what the own model's `record` leads us to expect. Without one, others answer too, and a few
    /// differences are all but certain. It is too late once a check has been bet on.
    pub fn stake(&mut self, record: Option<Record>, allowance: u32) {
        if self.has_begun() {
            return;
        }
        self.caution = f64::from(allowance + 1) / f64::from(allowance + 10);
        self.shares = record.map_or([0.0, 0.85, 0.15], |Record { checked, changed }| {
            let bold = if changed <= 0.0 { checked / (checked + 10.0) } else { 0.0 };
            [bold, (1.0 - bold) / 2.0, (1.0 - bold) / 2.0]
        });
    }

    /// Takes in a check that was drawn `among` so many answers, and that settles so many of them.
    pub fn observe(&mut self, among: u32, score: i32, settles: u32) {
        self.checks.push(Check(among, score, settles));
    }

    /// The logarithm of how many times the stake must yet grow. The test is passed at 0.
    pub fn shortfall(&self, allowance: u32) -> f64 {
        let wealth =
            |(kept, share): (f64, f64)| share * self.growth(kept * self.caution, allowance);
        -(self.risk * KEPT_ON_LOSS.into_iter().zip(self.shares).map(wealth).sum::<f64>()).ln()
    }

    fn growth(&self, kept: f64, allowance: u32) -> f64 {
        let (mut differing, mut growth) = (f64::from(allowance) + 1.0, 0.0);
        for &Check(among, score, settles) in self.checks.iter().rev() {
            differing += f64::from(score) * f64::from(settles);
            if among > 0 {
                let odds = (differing / f64::from(among)).clamp(0.0, 0.99);
                growth += (kept + (1.0 - kept) * f64::from(1 - score) / (1.0 - odds)).ln();
            }
        }
        growth.exp()
    }
}

/// About how many of so many `answers` must be checked to make up a `shortfall`, if this `rate` of them differ.
pub fn checks_needed(answers: f64, rate: f64, allowance: u32, shortfall: f64) -> f64 {
    let too_many = f64::from(allowance) + 1.0;
    let evidence = |checks: f64| {
        let (rest, supposed) = (answers - checks, (too_many + rate * checks) / answers);
        if supposed <= rate {
            return 0.0;
        }
        checks * divergence(rate, supposed) + rest * divergence(too_many / rest, supposed)
    };
    // With no more answers left than may differ, nothing needs showing.
    let (mut few, mut enough) = (0.0, (answers - too_many + 1.0).max(0.0));
    while enough - few > 1.0 {
        let middle = f64::midpoint(few, enough).floor().max(few + 1.0);
        if evidence(middle) >= shortfall {
            enough = middle;
        } else {
            few = middle;
        }
    }
    enough
}
