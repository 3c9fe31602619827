//! The ways in which a row can be answered, and what is known of each.

use serde::{Deserialize, Serialize};

use super::record::{Finding, Goal, Record};

/// Who answers a row. It is stored as a number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "u32", into = "u32")]
pub enum Answerer {
    /// The job's own model, whose lone answers are the reference.
    #[default]
    Own,
    Classifier,
    /// The provider at this place in the job's `cheaper`.
    Cheaper(u32),
}

impl Answerer {
    pub fn is_own(&self) -> bool {
        *self == Self::Own
    }
}

impl From<u32> for Answerer {
    fn from(number: u32) -> Self {
        match number {
            0 => Self::Own,
            1 => Self::Classifier,
            _ => Self::Cheaper(number - 2),
        }
    }
}

impl From<Answerer> for u32 {
    fn from(answerer: Answerer) -> Self {
        match answerer {
            Answerer::Own => 0,
            Answerer::Classifier => 1,
            Answerer::Cheaper(place) => place + 2,
        }
    }
}

/// Who answers, and how many rows at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Plan {
    #[serde(default, skip_serializing_if = "Answerer::is_own")]
    pub answerer: Answerer,
    #[serde(rename = "batch_size")]
    pub size: u32,
}

impl Plan {
    pub const ALONE: Self = Self::own(1);
    pub const CLASSIFIER: Self = Self { answerer: Answerer::Classifier, size: 1 };

    pub const fn own(size: u32) -> Self {
        Self { answerer: Answerer::Own, size }
    }

    /// Whether its answers are the reference, and so need no check.
    pub fn is_alone(self) -> bool {
        self.answerer.is_own() && self.size <= 1
    }
}

impl Default for Plan {
    fn default() -> Self {
        Self::ALONE
    }
}

/// How an answer of some plan fared.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub finding: Finding,
    #[serde(flatten)]
    pub plan: Plan,
}

impl Check {
    /// Whether the answer equalled the first lone one, if it was compared with that.
    pub fn agreed(self) -> Option<bool> {
        let was_compared = !matches!(self.finding, Finding::Failed | Finding::Misplaced);
        was_compared.then_some(self.finding == Finding::Agreed)
    }

    /// Whether a lone request gave the same answer.
    pub fn confirms(self) -> bool {
        matches!(self.finding, Finding::Agreed | Finding::Upheld)
    }
}

/// A plan that a selector may use.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Trial {
    pub plan: Plan,
    /// What it costs, as a share of asking alone.
    pub ratio: f64,
    /// It is wanted for the requests that it spares, even at a loss of tokens.
    pub spares_requests: bool,
    pub record: Record,
    /// The part of the record that is from other jobs.
    #[serde(default)]
    pub earlier: Record,
    /// Given if it has displaced a dearer plan: the size of the same model's batches until then, or 0.
    pub above: Option<u32>,
}

impl Trial {
    pub fn new(plan: Plan, ratio: f64) -> Self {
        Self { plan, ratio, ..Self::default() }
    }

    /// Easier rows of other jobs must not hide what the plan does to this one's.
    pub fn is_condemned(&self, goal: Goal) -> bool {
        self.record.condemns(goal) || self.own_record().condemns(goal)
    }

    pub fn own_record(&self) -> Record {
        self.record - self.earlier
    }

    pub fn is_challenger(&self) -> bool {
        self.above.is_some()
    }

    /// Whether an answer that came by this `plan` is one of its own. Limits can make a batch smaller than was planned.
    pub fn owns(&self, plan: Plan) -> bool {
        plan.answerer == self.plan.answerer && plan.size > self.above.unwrap_or(0)
    }
}

/// Why a cheaper plan is not used, or not for all the rows that it might have answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// It would not save what trying it costs.
    SmallSaving,
    Differs(Record),
    /// Replies to batches of its size kept failing.
    TooLarge,
    /// After so many examples, the classifier was sure of too few rows.
    Unsure(u32),
    /// Its provider, or its training, failed for this cause.
    Failed(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_good_record_from_other_jobs_does_not_save_a_plan_that_harms_this_one() {
        let goal = Goal { share: 0.9, is_guarantee: false };
        let earlier = Record { checked: 40.0, changed: 0.0 };
        let after = |changed| Trial {
            record: earlier + Record { checked: 18.0, changed },
            earlier,
            ..Trial::default()
        };
        assert!(after(11.0).is_condemned(goal) && !after(11.0).record.condemns(goal));
        assert!(!after(4.0).is_condemned(goal));
    }
}
