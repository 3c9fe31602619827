//! What checks have found, and how sure that makes us.

use serde::{Deserialize, Serialize};

/// The chance that a bound, or a promise, is wrong.
pub const RISK: f64 = 0.05;
/// A plan that changes more of the answers than this is condemned, unless the goal allows as many.
const MOST_HARM: f64 = 0.2;
/// The log-likelihood ratio that condemns a plan. Chance alone reaches it about once in 80 looks.
pub const CLEAR: f64 = 2.5;

/// The share of a job's answers that must equal asking alone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    pub share: f64,
    /// A guarantee counts every difference. The default floor forgives those that the model also makes alone.
    pub is_guarantee: bool,
}

impl Goal {
    /// How many of so many `answers` may differ.
    pub fn allowance(self, answers: u32) -> u32 {
        ((1.0 - self.share) * f64::from(answers) + 1e-9) as u32
    }

    /// The share of changed answers above which a plan is condemned.
    pub fn most_harm(self) -> f64 {
        MOST_HARM.max(1.0 - self.share)
    }

    /// How a finding counts against batching.
    ///
    /// A model that is merely inconsistent overturns a batched answer as often as it upholds one. So the mean score
    /// is how much less often a batched answer equals a lone one than two lone ones equal each other.
    pub fn score(self, finding: Finding) -> i32 {
        match finding {
            Finding::Agreed => 0,
            _ if self.is_guarantee => 1,
            Finding::Overturned | Finding::Misplaced | Finding::Failed => 1,
            Finding::Upheld => -1,
            Finding::Inconsistent => 0,
        }
    }
}

/// How a batched answer fared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Agreed,
    /// The lone answer differed. If a second was asked for, that repeated the first.
    Overturned,
    /// The lone answer differed, but a second equalled the batched one.
    Upheld,
    /// All three differed.
    Inconsistent,
    /// It was thrown away unchecked: it seemed to belong to another task of its batch, or a cheaper model gave none.
    Misplaced,
    /// Asking alone brought no answer.
    Failed,
}

/// Sums over the checks of one plan. They are fractions, since old checks fade.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    derive_more::Add,
    derive_more::Sub
)]
pub struct Record {
    pub checked: f64,
    /// The sum of their [scores](Goal::score).
    pub changed: f64,
}

impl Record {
    pub fn add_score(&mut self, score: i32) {
        self.checked += 1.0;
        self.changed += f64::from(score);
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { checked: self.checked * factor, changed: self.changed * factor }
    }

    /// The same with the weight of at most so many `checks`.
    pub fn capped(self, checks: f64) -> Self {
        if self.checked > checks { self.scaled(checks / self.checked) } else { self }
    }

    /// The share of answers that the plan is seen to change.
    pub fn rate(self) -> f64 {
        if self.checked > 0.0 { (self.changed / self.checked).clamp(0.0, 1.0) } else { 0.0 }
    }

    /// The share that it changes at most, but for [`RISK`]. This is Chernoff's bound.
    pub fn at_most(self) -> f64 {
        self.bound(1.0, -RISK.ln())
    }

    /// The lowest rate against which it has at most this log-likelihood `ratio`.
    pub fn lowest(self, ratio: f64) -> f64 {
        if ratio > 0.0 && self.changed > 0.0 { self.bound(0.0, ratio) } else { self.rate() }
    }

    pub fn condemns(self, goal: Goal) -> bool {
        // The bound is never above the rate, so most records need no search.
        self.rate() > goal.most_harm() && self.lowest(CLEAR) > goal.most_harm()
    }

    /// The rate furthest towards `end`, which is 0 or 1, against which the record has at most this log-likelihood
    /// `ratio`.
    pub fn bound(self, end: f64, ratio: f64) -> f64 {
        let (mut near, mut far) = (self.rate(), end);
        for _ in 0..20 {
            let middle = f64::midpoint(near, far);
            if self.checked * divergence(self.rate(), middle) > ratio {
                far = middle;
            } else {
                near = middle;
            }
        }
        far
    }
}

/// Kullback and Leibler's divergence: how much one check is expected to speak against the rate `supposed`.
pub fn divergence(rate: f64, supposed: f64) -> f64 {
    let term = |own: f64, other: f64| if own > 0.0 { own * (own / other).ln() } else { 0.0 };
    term(rate, supposed) + term(1.0 - rate, 1.0 - supposed)
}

/// Whether a model repeats itself when it is asked the same twice.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Consistency {
    /// Lone answers that have differed from batched ones, since the model last contradicted itself.
    streak: u32,
    /// How long a streak must be to show that the model is consistent.
    patience: u32,
}

impl Default for Consistency {
    fn default() -> Self {
        Self { streak: 0, patience: 3 }
    }
}

impl Consistency {
    /// Whether to ask a second time, now that a lone answer has differed from a batched one. That costs a request,
    /// so a model that keeps repeating itself is seldom asked. Its difference then counts against batching.
    pub fn asks_twice(&mut self) -> bool {
        self.streak = self.streak.saturating_add(1);
        self.streak <= self.patience || self.streak.is_multiple_of(8)
    }

    pub fn has_contradicted_itself(self) -> bool {
        self.patience > Self::default().patience
    }

    pub fn note_contradiction(&mut self) {
        *self = Self { streak: 0, patience: 20 };
    }
}
