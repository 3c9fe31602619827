//! Tests whether a job may be batched, so that enough of its answers equal asking alone.
//!
//! Tasks are drawn uniformly from all that are unanswered. Each is sent in the batch that it would
//! be in anyway, and then alone. The other answers of those batches are withheld until the verdict.
//!
//! The test is a bet against "too many answers differ". If that is so, the bettor's wealth cannot be
//! expected to grow, and so reaches 1/δ with a chance of at most δ, however often one looks (Ville's
//! inequality). The sizes that are tried share [`RISK`] between them.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::agreement::RISK;

/// What is left of the wealth after a disagreement. Less would certify a perfect model sooner, and
/// a nearly perfect one much later.
const KEPT_ON_LOSS: f64 = 0.4;
/// Of the risk that is left, each size but the last takes this much.
const RISK_SHARE: f64 = 0.6;
/// A size is given up when the logarithm of the wealth falls to this, about three disagreements
/// behind; or after so many times the checks that a perfect model needs.
const HOPELESS: f64 = -2.5;
const MOST_PATIENCE: f64 = 6.0;
/// A test is begun only if batching would pay for this many times the fewest checks.
const CAUTION: f64 = 1.5;
/// Draws between two looks. The first few find gross harm before much is spent.
const FIRST_DRAWS: u32 = 10;
const MOST_DRAWS: u32 = 500;

type TaskId = i64;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Testing,
    Certified,
    Alone(Reason),
}

/// Why the tasks go alone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// They would have without a guarantee too.
    Unbatched,
    /// The test would take at least so many checks.
    TooSmall(u32),
    Disagreement,
    /// The job was stopped.
    Cut,
}

/// A batch size to try, and what its batches cost as a share of asking alone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub size: u32,
    pub ratio: f64,
}

/// A task of the job that has not ended.
#[derive(Debug, Clone, Copy)]
pub struct Unanswered {
    pub id: TaskId,
    /// The task whose answer it will have: itself, or an equal one.
    pub asked_as: TaskId,
    /// It has an answer from a batch, which is withheld.
    pub is_batched: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Send these in batches, and withhold their answers.
    Batch(Vec<TaskId>),
    /// Ask these again alone.
    Check(Vec<TaskId>),
    /// The size has failed: forget the withheld answers.
    Discard,
    /// The test is over: the withheld answers stand, and the other tasks may go.
    Release,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Guarantee {
    pub target: f64,
    pub stage: Stage,
    /// The most tasks that a request may hold.
    pub size: u32,
    /// The answers that the job will have, unless more tasks fail.
    answers: u32,
    seed: u64,
    /// The present one, and those to try next.
    plans: Vec<Plan>,
    risk_left: f64,
    /// What the discarded batches cost, counted in lone requests.
    wasted: f64,
    bet: Bet,
    /// Draws whose outcome is awaited.
    drawn: Vec<TaskId>,
}

/// The test of one size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Bet {
    /// Logarithms: of the wealth, of that which certifies, and of what an agreement wins now.
    wealth: f64,
    goal: f64,
    gain: f64,
    checks: u32,
    most_checks: u32,
}

impl Bet {
    /// The checks still needed, if all agree.
    fn needed(self) -> u32 {
        ((self.goal - self.wealth) / self.gain).ceil().max(0.0) as u32
    }
}

/// The sizes to try, from `largest` down.
pub fn sizes(largest: u32) -> impl Iterator<Item = u32> {
    let halve = |size: &u32| Some(size.div_ceil(2));
    std::iter::successors(Some(largest), halve).take_while(|size| *size > 1)
}

impl Guarantee {
    /// For a job of so many `answers`, of which `distinct` ones must be asked for.
    pub fn new(target: f64, answers: u32, distinct: u32, plans: Vec<Plan>, seed: u64) -> Self {
        let mut guarantee = Self {
            target,
            stage: Stage::Testing,
            size: 1,
            answers,
            seed,
            plans,
            risk_left: RISK,
            wasted: 0.0,
            bet: Bet::default(),
            drawn: Vec::new(),
        };
        if let Err(reason) = guarantee.begin(answers, distinct) {
            guarantee.give_up(reason);
        }
        guarantee
    }

    /// The same as if its test, if it has one, had passed at the present size.
    pub fn passed(self) -> Self {
        Self { stage: if self.is_testing() { Stage::Certified } else { self.stage }, ..self }
    }

    pub fn is_testing(&self) -> bool {
        self.stage == Stage::Testing
    }

    /// The checks that the test has yet to make, if all agree.
    pub fn checks_needed(&self) -> u32 {
        if self.is_testing() { self.bet.needed() } else { 0 }
    }

    pub fn give_up(&mut self, reason: Reason) {
        (self.stage, self.size) = (Stage::Alone(reason), 1);
        self.drawn.clear();
    }

    /// Begins to test the first plan, if that can pay.
    fn begin(&mut self, unanswered: u32, distinct: u32) -> Result<(), Reason> {
        let plan = self.plans.first().filter(|plan| plan.ratio < 1.0).ok_or(Reason::Unbatched)?;
        let risk = self.risk_left * if self.plans.len() > 1 { RISK_SHARE } else { 1.0 };
        let bet = Bet { goal: -risk.ln(), gain: self.gain(unanswered), ..Bet::default() };
        let checks = f64::from(bet.needed());
        if CAUTION * checks + self.wasted >= f64::from(distinct) * (1.0 - plan.ratio) {
            return Err(Reason::TooSmall(bet.needed().min(distinct)));
        }
        (self.size, self.risk_left) = (plan.size, self.risk_left - risk);
        self.bet = Bet { most_checks: (MOST_PATIENCE * checks) as u32, ..bet };
        Ok(())
    }

    /// The fair gain, if just too many of the `unanswered` tasks differ. Those that have their
    /// answers were asked alone, and leave the whole allowance to the others.
    fn gain(&self, unanswered: u32) -> f64 {
        let allowed = ((1.0 - self.target) * f64::from(self.answers) + 1e-9).floor();
        let rate = ((allowed + 1.0) / f64::from(unanswered)).min(0.99);
        ((1.0 - KEPT_ON_LOSS * rate) / (1.0 - rate)).ln()
    }

    /// Takes in that `task` has ended; and whether batching gave what asking alone does, if that showed.
    pub fn observe(&mut self, task: TaskId, has_answer: bool, agreed: Option<bool>) {
        self.answers = self.answers.saturating_sub((!has_answer).into());
        let draws = self.drawn.extract_if(.., |drawn| *drawn == task).count() as u32;
        if let Some(agreed) = agreed {
            let change = if agreed { self.bet.gain } else { KEPT_ON_LOSS.ln() };
            self.bet.wealth += f64::from(draws) * change;
            self.bet.checks += draws;
        }
    }

    /// What to do next with the job's unanswered `tasks`, given in order. All that the last step sent
    /// must be back: replies that differ may be slower, and must not miss the look.
    pub fn next(&mut self, tasks: &[Unanswered]) -> Step {
        self.drawn.retain(|id| tasks.binary_search_by_key(id, |task| task.id).is_ok());
        if self.is_testing() && self.drawn.is_empty() {
            self.bet.gain = self.gain(tasks.len() as u32);
            let Bet { wealth, goal, checks, most_checks, .. } = self.bet;
            if wealth >= goal {
                self.stage = Stage::Certified;
            } else if wealth <= HOPELESS
                || checks >= most_checks
                || self.bet.needed() as usize >= tasks.len()
            {
                self.try_smaller(tasks);
                return Step::Discard;
            } else {
                self.draw(tasks);
            }
        }
        if !self.is_testing() {
            return Step::Release;
        }
        let drawn: BTreeSet<TaskId> = self.drawn.iter().copied().collect();
        let unsent = tasks.iter().filter(|task| task.id == task.asked_as && !task.is_batched);
        let unsent: Vec<TaskId> = unsent.map(|task| task.id).collect();
        let batches = unsent.chunks(self.size as usize);
        let wanted = batches.filter(|batch| batch.iter().any(|id| drawn.contains(id)));
        match wanted.flatten().copied().collect::<Vec<_>>() {
            none if none.is_empty() => Step::Check(drawn.into_iter().collect()),
            some => Step::Batch(some),
        }
    }

    fn draw(&mut self, tasks: &[Unanswered]) {
        let draws = self.bet.needed().min((2 * self.bet.checks).clamp(FIRST_DRAWS, MOST_DRAWS));
        let mut rng = Rng::with_seed(self.seed);
        self.drawn = rng.choose_multiple(tasks.iter().map(|task| task.asked_as), draws as usize);
        self.seed = rng.u64(..);
    }

    fn try_smaller(&mut self, tasks: &[Unanswered]) {
        let count = |is: fn(&&Unanswered) -> bool| tasks.iter().filter(is).count() as u32;
        let failed = self.plans.drain(..self.plans.len().min(1));
        self.wasted +=
            failed.map(|plan| plan.ratio).sum::<f64>() * f64::from(count(|it| it.is_batched));
        if self.begin(tasks.len() as u32, count(|it| it.id == it.asked_as)).is_err() {
            self.give_up(Reason::Disagreement);
        }
    }
}

#[cfg(test)]
mod tests;
