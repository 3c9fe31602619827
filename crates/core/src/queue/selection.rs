//! How a job stands with its goal: the selector's outcome, what that has cost, and the watch that is kept afterwards.
//!
//! The test covers all the job's rows, but not a model that changes while the job runs. So some later answers are
//! checked too, and each batched answer is withheld until the check of a later one has agreed.

use llm_batcher_base::config::Mode;
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};

use super::task::{State, Status, Task};
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::policy::credits::Credits;
use crate::policy::selector::{Finding, Goal, Reason, Rehearsal, Row, Selector};

/// Page's cumulative sum, of how much likelier the later checks are if half the answers differ than if 15% do.
const DIFFERED: f64 = 0.5 / 0.15;
const AGREED: f64 = 0.5 / 0.85;
/// The rest of the job is tested anew after about four differences in a row, or two if no more checks will come.
const ALARM: f64 = 100.0;
const LAST_ALARM: f64 = 6.0;
/// After a difference, so many times as many answers are checked.
const VIGILANCE: f64 = 5.0;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Testing,
    Certified,
    Alone(Reason),
    /// It is batched without a promise, as its answers have nothing to compare or asking alone fails.
    Unchecked,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub goal: Goal,
    pub stage: Stage,
    /// The most tasks that a request may hold.
    pub size: u32,
    /// Checks, and batches whose answers were discarded.
    pub cost: Bill,
    /// The batches whose answers the test withholds.
    pub at_stake: Bill,
    /// Tasks that go alone, although others are batched.
    #[serde(default)]
    pub alone: u32,
    /// Tasks that ended without an answer during the test.
    #[serde(default)]
    pub lost: u32,
    /// The logarithm of the cumulative sum.
    #[serde(default)]
    suspicion: f64,
    /// The withheld answers that came before this time may be given out.
    #[serde(default)]
    pub cleared: Option<Millis>,
}

impl Selection {
    pub fn new(goal: Goal) -> Self {
        Self {
            goal,
            stage: Stage::Testing,
            size: 1,
            cost: Bill::default(),
            at_stake: Bill::default(),
            alone: 0,
            lost: 0,
            suspicion: 0.0,
            cleared: None,
        }
    }

    /// As it would be after a test that went as rehearsed.
    pub fn rehearsed(goal: Goal, test: Rehearsal) -> Self {
        let stage = test.reason.map_or(Stage::Certified, Stage::Alone);
        Self { stage, size: test.size.max(1), ..Self::new(goal) }
    }

    /// The same at the start of another test.
    pub fn renewed(&self) -> Self {
        Self { cost: self.cost, ..Self::new(self.goal) }
    }

    pub fn is_testing(&self) -> bool {
        self.stage == Stage::Testing
    }

    /// The share of its batched answers to check, in a job of so many `tasks`, unless that is left to the evidence of
    /// all jobs. One in `every` is checked after the test; for a guarantee, one for as many as may differ.
    pub fn checked_share(&self, tasks: u32, every: u32) -> Option<f64> {
        let interval =
            if self.goal.is_guarantee { every.max(self.goal.allowance(tasks)) } else { every };
        match self.stage {
            Stage::Unchecked => None,
            Stage::Certified if every > 0 => {
                let vigilance = if self.suspicion > 0.0 { VIGILANCE } else { 1.0 };
                Some((vigilance / f64::from(interval)).min(1.0))
            }
            _ => Some(0.0),
        }
    }

    /// Whether the later checks have gone so badly that the rest must be tested anew. `is_over`: no more will come.
    pub fn is_alarmed(&self, is_over: bool) -> bool {
        self.suspicion >= if is_over { LAST_ALARM } else { ALARM }.ln()
    }

    /// Counts the withheld answers as lost money.
    pub fn write_off(&mut self) {
        self.cost += std::mem::take(&mut self.at_stake);
    }

    /// Counts what has happened to one of the job's tasks.
    pub fn note_change(&mut self, task: &Task) {
        let check = task.check.filter(|check| check.finding != Finding::Misplaced);
        if check.is_some() || task.audit.as_ref().is_some_and(|it| it.first_lone.is_some()) {
            self.cost += task.news.billed;
        } else if self.is_testing() && *task.state() == State::Withheld {
            self.at_stake += task.news.billed;
        }
        if task.news.ended_from.is_none() {
            return;
        }
        self.lost += u32::from(self.is_testing() && task.status() != Status::Done);
        if let Some(check) =
            check.filter(|it| self.stage == Stage::Certified && it.agreed().is_some())
        {
            let ratio = if self.goal.score(check.finding) > 0 { DIFFERED } else { AGREED };
            self.suspicion = (self.suspicion + ratio.ln()).max(0.0);
            self.cleared = if self.suspicion == 0.0 {
                self.cleared.max(Some(task.news.batched_at))
            } else {
                None
            };
        }
    }
}

/// A selector for `rows`, each of about so many `tokens`.
pub fn selector(
    goal: Goal,
    rows: &[Row],
    tokens: f64,
    model: CostModel<'_>,
    credits: &Credits,
    seed: u64,
) -> Selector {
    let is_limited = model.profiles.instructions.evidence.limit(Some(goal)) < model.spec.max_tasks;
    let reason = if is_limited && model.spec.mode != Mode::Separate {
        Reason::Disagreement
    } else {
        Reason::Unbatched
    };
    let answers = rows.iter().map(|row| row.weight).sum();
    Selector::new(goal, answers, model.plans(rows.len(), tokens, credits), reason, seed)
}
