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
use crate::policy::selector::{Answerer, Obstacle, Options, Plan};
use crate::policy::selector::{Finding, Goal, Reason, Rehearsal, Row, Selector};

use crate::spec::Serving;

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
    /// The plan for tasks without an answer: the most that a request may hold, and who answers.
    pub size: u32,
    #[serde(default)]
    pub answerer: Answerer,
    /// The model that is tested, and that answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub serving: Serving,
    /// Why cheaper plans are not in use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub obstacles: Vec<(Plan, Obstacle)>,
    /// An answerer that has just failed, and the cause.
    #[serde(default)]
    pub failure: Option<(Answerer, String)>,
    /// A few tasks have gone alone, to show what that costs.
    #[serde(default)]
    pub is_calibrated: bool,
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
            answerer: Answerer::Own,
            serving: None,
            obstacles: Vec::new(),
            failure: None,
            is_calibrated: false,
            cost: Bill::default(),
            at_stake: Bill::default(),
            alone: 0,
            lost: 0,
            suspicion: 0.0,
            cleared: None,
        }
    }

    /// As it would be after a test that went as rehearsed.
    pub fn rehearsed(goal: Goal, test: &Rehearsal) -> Self {
        let stage = test.reason.map_or(Stage::Certified, Stage::Alone);
        Self { stage, size: test.plan.size, ..Self::new(goal) }
    }

    /// The same at the start of another test.
    pub fn renewed(&self) -> Self {
        let has_failed =
            |(_, obstacle): &&(Plan, Obstacle)| matches!(obstacle, Obstacle::Failed(_));
        let obstacles = self.obstacles.iter().filter(has_failed).cloned().collect();
        Self { cost: self.cost, serving: self.serving, obstacles, ..Self::new(self.goal) }
    }

    pub fn plan(&self) -> Plan {
        Plan { answerer: self.answerer, size: self.size }
    }

    pub fn set_plan(&mut self, plan: Plan) {
        self.answerer = plan.answerer;
        self.size = plan.size;
    }

    pub fn has_failed(&self, answerer: Answerer) -> bool {
        self.obstacles
            .iter()
            .any(|(plan, it)| plan.answerer == answerer && matches!(it, Obstacle::Failed(_)))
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

    /// Counts this `share` of the withheld answers as lost money.
    pub fn write_off(&mut self, share: f64) {
        self.cost += self.at_stake * share;
        self.at_stake = self.at_stake * (1.0 - share);
    }

    /// Counts what has happened to one of the job's tasks.
    pub fn note_change(&mut self, task: &Task) {
        if let Some((answerer, cause)) = task.news.failed_by.zip(task.note.as_ref()) {
            self.failure = Some((answerer, cause.summary()));
        }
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

/// A selector for `rows`, with these `options` of the job's own `model`.
pub fn selector(
    goal: Goal,
    rows: &[Row],
    options: Options,
    model: CostModel<'_>,
    seed: u64,
) -> Selector {
    let is_limited = model.profiles.instructions.evidence.limit(Some(goal)) < model.spec.max_tasks;
    let reason = if is_limited && model.spec.mode != Mode::Separate {
        Reason::Disagreement
    } else if model.spec.mode == Mode::Auto
        && model.spec.max_tasks > 1
        && !model.spec.has_attachments
    {
        Reason::NoSaving
    } else {
        Reason::Unbatched
    };
    let answers = rows.iter().map(|row| row.weight).sum();
    Selector::new(goal, answers, options, reason, seed)
}
