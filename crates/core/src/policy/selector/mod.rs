//! Chooses the plan by which each of a job's rows is answered, so that enough answers equal asking alone.
//!
//! It works in rounds, and no unchecked answer is given out before the last.
//!
//! 1. A *probe* checks answers from a few batches. That wastes little if the plan proves bad, and a plan that changes
//!    too many answers is condemned: its answers are discarded, and a smaller size is probed.
//! 2. A job with a guarantee then looks for cheaper plans. See [`search`] and [`learning`].
//! 3. The *test* draws rows uniformly, sends each in the batch that it would be in anyway, and asks it again alone.
//!    See [`bet`].
//! 4. If the plan changes more answers than may differ, the last rows leave the test and go alone. So the outcome is
//!    a [`mix`], whose cost rises smoothly with the harm.

mod bet;
mod draw;
mod learning;
mod mix;
mod plan;
mod record;
mod rehearsal;
mod search;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use bet::{Bet, checks_needed};
use draw::Draw;
pub use learning::{Learning, Text};
use mix::Mix;
pub use plan::{Answerer, Check, Obstacle, Plan, Trial};
pub use record::{CLEAR, Consistency, Finding, Goal, RISK, Record};
pub use rehearsal::Rehearsal;

/// The checks of a first round. Later rounds grow with what is known.
const FIRST_CHECKS: usize = 10;
/// What earlier jobs found weighs as much as so many checks, since this job's rows may be of another kind.
const EARLIER_CHECKS: f64 = 20.0;
/// Probes may send one batch for so many rows of the job, within these bounds.
const ROWS_FOR_A_PROBE: usize = 100;
const PROBES: (usize, usize) = (1, 30);
/// Log-likelihood ratios. A probe goes on while a harmful rate is within the first. Rows leave the test only if they
/// would at the lowest rate within the second, since they cannot come back.
const PLAUSIBLE: f64 = 1.5;
const HOPEFUL: f64 = 0.8;
/// About what splitting the stake between bettors adds to the evidence that is needed.
const SPLIT_STAKE: f64 = 1.0;
/// So many failed checks end a test, if they are most of its checks.
pub const MOST_FAILED: u32 = 30;
/// The share of the risk that is kept for other plans, in case one is dropped after its test has begun.
const SPARE_RISK: f64 = 0.1;

/// A task that has not ended, and is not waiting for an equal one.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// In its job.
    pub index: u32,
    /// The tasks that will have its answer, itself included.
    pub weight: u32,
    /// That of its answer, if one is withheld.
    pub plan: Option<Plan>,
}

#[derive(Debug)]
pub enum Step {
    /// Send these rows by this plan, and withhold their answers. A row that is sent to the classifier has that trained,
    /// and [`Selector::train`] then says which rows it answers.
    Send(Plan, Vec<u32>),
    /// Ask these rows again alone.
    Check(Vec<u32>),
    /// Forget the withheld answers of these rows. The record of their plan is evidence for other jobs.
    Discard(Trial, Vec<u32>),
    /// The withheld answers stand. The other rows go by this plan up to this index, and alone from there.
    Release { plan: Plan, alone_from: u32 },
    /// No plan is left, so every row goes alone.
    GiveUp(Reason),
    /// Asking alone brings no answers, so nothing can be shown. The withheld answers stand, and the rest is batched.
    StopChecking,
}

/// Why all the tasks of a job go alone.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// They would have without a goal too.
    Unbatched,
    /// Mode `auto` expects batches to cost no less.
    NoSaving,
    /// The test would take at least so many checks.
    TooSmall(u32),
    Disagreement,
    /// The answers have turned out to be all free text.
    NothingToCompare,
    /// The job was stopped.
    Cut,
}

/// The plans that a job may use.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// The batch size that was set and the smaller ones, less those that are condemned.
    pub plans: Vec<Trial>,
    /// Cheaper ones, in the order in which to try them.
    pub challengers: Vec<Trial>,
    pub learning: Option<Learning>,
    /// What the job's tier takes off the price of the rows that go after the test. The plans' ratios allow for it.
    pub discount: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selector {
    goal: Goal,
    /// The answers that the goal is about.
    answers: u32,
    /// Those whose check has failed. Without a guarantee they stand, and may differ.
    failed: u32,
    seed: u64,
    discount: f64,
    /// The present one, and those to fall back on.
    plans: Vec<Trial>,
    /// Challengers: those to come, and those that have gone but left answers.
    untried: Vec<Trial>,
    retired: Vec<Trial>,
    learning: Option<Learning>,
    obstacles: Vec<(Plan, Obstacle)>,
    /// Why the last of the job's own sizes was dropped.
    reason: Reason,
    /// The batches that probes may still send, and the checks after which a plan is probed no more.
    probes_left: usize,
    most_probed: usize,
    /// The checks that have been made under the present plan.
    checks: usize,
    bet: Bet,
    /// Rows from this index on have left the test, unless they have an answer.
    alone_from: u32,
    round: Vec<Draw>,
    /// The rows to send for this round, if it is a probe.
    probed: BTreeSet<u32>,
}

impl Selector {
    /// For so many `answers`. `reason` says why the `options` have no other batch sizes.
    pub fn new(goal: Goal, answers: u32, options: Options, reason: Reason, seed: u64) -> Self {
        let Options { mut plans, challengers: mut untried, learning, discount } = options;
        for trial in plans.iter_mut().chain(&mut untried) {
            trial.record = trial.record.capped(EARLIER_CHECKS);
            trial.earlier = trial.record;
        }
        let probes = (answers as usize / ROWS_FOR_A_PROBE).clamp(PROBES.0, PROBES.1);
        Self {
            goal,
            answers,
            failed: 0,
            seed,
            discount,
            plans,
            untried,
            retired: Vec::new(),
            learning,
            obstacles: Vec::new(),
            reason,
            probes_left: probes,
            most_probed: probes * FIRST_CHECKS,
            checks: 0,
            bet: Bet::new(RISK * (1.0 - SPARE_RISK)),
            alone_from: u32::MAX,
            round: Vec::new(),
            probed: BTreeSet::new(),
        }
    }

    /// The plan for the rows that have no answer yet.
    pub fn present(&self) -> Trial {
        self.plans.first().copied().unwrap_or(self.alone())
    }

    fn alone(&self) -> Trial {
        Trial::new(Plan::ALONE, 1.0 - self.discount)
    }

    /// The rows whose checks [`Self::next`] needs.
    pub fn drawn(&self) -> impl Iterator<Item = u32> {
        self.round.iter().map(|draw| draw.index)
    }

    /// The next step for `rows`, given in order. `lost` tasks have ended without an answer. All that the last step sent
    /// must be back: replies that differ may be slower, and must not miss the look.
    pub fn next(&mut self, rows: &[Row], lost: u32, check: impl Fn(u32) -> Option<Check>) -> Step {
        if let Some(step) = self.finish_round(rows, &check) {
            return step;
        }
        self.observe(&check);
        if self.present().is_condemned(self.goal) {
            return self.condemn(rows);
        }
        let Some(allowance) = self.allowance(lost) else {
            return if self.goal.is_guarantee {
                Step::GiveUp(Reason::Disagreement)
            } else {
                Step::StopChecking
            };
        };
        if self.bet.shortfall(allowance) > 0.0
            && let Some(step) = self.drop_beaten(rows, allowance)
        {
            return step;
        }
        if !self.bet.has_begun()
            && let Some(step) = self.search(rows, allowance)
        {
            return step;
        }
        self.test(rows, allowance)
    }

    fn test(&mut self, rows: &[Row], allowance: u32) -> Step {
        let present = self.present();
        let mut plans = rows.iter().filter_map(|row| row.plan).chain([present.plan]);
        self.bet
            .stake(plans.all(|plan| plan.answerer.is_own()).then_some(present.record), allowance);
        let shortfall = self.bet.shortfall(allowance);
        if shortfall > 0.0 {
            self.narrow(rows, allowance);
        }
        if !rows.iter().any(|row| self.is_tested(row)) && !self.bet.has_begun() {
            return self.give_up(rows, allowance, shortfall);
        }
        let may_be_harmful = present.record.bound(1.0, PLAUSIBLE) > self.goal.most_harm();
        if may_be_harmful && self.most_probed > 0 && !present.plan.is_alone() {
            let checks =
                self.checks.max(FIRST_CHECKS).min(self.most_probed.saturating_sub(self.checks));
            // Harm often strikes whole batches, so a job that can afford it spreads its checks thinly.
            let wanted = if self.probes_left > 5 { 3 * checks } else { checks };
            self.probes_left -= self.draw_probe(rows, checks, wanted, self.probes_left);
            if self.round.is_empty() {
                // From here on much is spent on batches, and only clear evidence is worth losing them for. A size that
                // follows a condemned one gets no benefit of the doubt.
                if self.reason == Reason::Disagreement
                    || present.record.rate() > self.goal.most_harm()
                {
                    return self.condemn(rows);
                }
                self.probed.clear();
                self.most_probed = 0;
            }
        }
        if self.round.is_empty() && shortfall > 0.0 {
            self.draw_test(rows, allowance, shortfall);
        }
        // So few answers need no test, but they cost little to ask again, so a likely harm is enough to drop them.
        let at_stake: u32 =
            rows.iter().filter(|row| self.is_tested(row)).map(|row| row.weight).sum();
        if self.round.is_empty()
            && (1..=allowance).contains(&at_stake)
            && present.own_record().rate() > self.goal.most_harm()
        {
            self.most_probed = 0;
            return self.condemn(rows);
        }
        let release = Step::Release { plan: present.plan, alone_from: self.alone_from };
        self.finish_round(rows, |_| None).unwrap_or(release)
    }

    /// How many unchecked answers may differ. `None` if too many checks fail for a test to be passed.
    fn allowance(&self, lost: u32) -> Option<u32> {
        if self.failed >= MOST_FAILED && 2 * self.failed as usize > self.checks {
            return None;
        }
        let standing = if self.goal.is_guarantee { 0 } else { self.failed };
        self.goal.allowance(self.answers.saturating_sub(lost)).checked_sub(standing)
    }

    /// Drops the present plan and all its answers, whatever its record.
    pub fn condemn(&mut self, rows: &[Row]) -> Step {
        let present = self.present();
        if present.is_challenger() {
            self.retire(present, Some(Obstacle::Differs(present.record)));
        } else if self.plans.is_empty() {
            return Step::GiveUp(self.reason);
        } else {
            self.plans.remove(0);
            self.untried.retain(|it| !it.plan.answerer.is_own());
            if self.probes_left == 0 || self.most_probed == 0 {
                self.plans.clear();
            }
            self.reason = Reason::Disagreement;
            self.start_anew();
        }
        Step::Discard(present, owned(&present, rows))
    }

    /// Other plans are about to give other answers, of which the checks so far say nothing.
    fn start_anew(&mut self) {
        self.bet = Bet::new(self.next_risk());
        self.checks = 0;
        self.alone_from = u32::MAX;
        self.round.clear();
        self.probed.clear();
    }

    fn next_risk(&self) -> f64 {
        self.bet.risk * if self.bet.has_begun() { SPARE_RISK } else { 1.0 }
    }

    fn give_up(&mut self, rows: &[Row], allowance: u32, shortfall: f64) -> Step {
        let present = self.present();
        if present.record.changed > 0.0 {
            self.reason = Reason::Disagreement;
        } else if matches!(self.reason, Reason::Unbatched | Reason::NoSaving)
            && (present.spares_requests || present.ratio < self.alone().ratio)
        {
            let answers = rows.iter().map(|row| f64::from(row.weight)).sum();
            self.reason =
                Reason::TooSmall(
                    checks_needed(answers, 0.0, allowance, shortfall + SPLIT_STAKE) as u32
                );
        }
        self.plans.clear();
        Step::GiveUp(self.reason)
    }

    /// Takes the last unsent rows out of the test, as far as that makes the job cheaper.
    fn narrow(&mut self, rows: &[Row], allowance: u32) {
        let Trial { plan, ratio, spares_requests, record, .. } = self.present();
        let tested: Vec<Row> = rows.iter().copied().filter(|row| self.is_tested(row)).collect();
        // One round of checks sends most batches of a small job, so it cannot wait for better evidence.
        let is_small = unsent(&tested).count() <= 2 * FIRST_CHECKS * plan.size.min(10) as usize;
        let rate = |it: &Trial| it.record.lowest(if is_small { 0.0 } else { HOPEFUL });
        // Nor does it stake its tokens on sparing requests, once an answer has differed.
        let counts_requests = spares_requests && !(is_small && record.changed > 0.0);
        let ratio = if counts_requests { ratio.min(1.0 / f64::from(plan.size)) } else { ratio };
        // A first probe is paid for, but is no evidence.
        let probe = if record.checked == 0.0 { FIRST_CHECKS as f64 } else { 0.0 };
        let mix = Mix { probe, ..self.mix(&tested, allowance, rate) };
        let (kept, _) = mix.cheapest(ratio, rate(&self.present()), plan.size);
        if let Some(first) = unsent(&tested).nth(if plan.is_alone() { 0 } else { kept }) {
            self.alone_from = first.index;
        }
    }

    /// How `rows` stand, if the answers of each plan differ at this `rate`.
    fn mix(&self, rows: &[Row], allowance: u32, rate: impl Fn(&Trial) -> f64) -> Mix {
        let classifier = self.learning.as_ref().and_then(Learning::trial);
        let trials = self.retired.iter().chain(&self.plans).chain(&classifier);
        let rates: Vec<(&Trial, f64)> = trials.map(|it| (it, rate(it))).collect();
        let needed = self.bet.shortfall(allowance) + SPLIT_STAKE;
        let mut mix = Mix { allowance, needed, discount: self.discount, ..Mix::default() };
        for row in rows {
            let weight = f64::from(row.weight);
            if let Some(plan) = row.plan {
                mix.rows += 1.0;
                mix.answers += weight;
                mix.differing +=
                    weight * rates.iter().find(|it| it.0.owns(plan)).map_or(0.0, |it| it.1);
            } else {
                mix.unsent += 1.0;
                mix.unsent_answers += weight;
            }
        }
        mix
    }

    fn is_tested(&self, row: &Row) -> bool {
        row.plan.is_some() || row.index < self.alone_from
    }

    fn unsent_in_test<'a>(&self, rows: &'a [Row]) -> impl Iterator<Item = &'a Row> + use<'a> {
        let alone_from = self.alone_from;
        unsent(rows).take_while(move |row| row.index < alone_from)
    }

    fn rng(&mut self) -> Rng {
        let mut rng = Rng::with_seed(self.seed);
        self.seed = rng.u64(..);
        rng
    }
}

fn unsent(rows: &[Row]) -> impl Iterator<Item = &Row> {
    rows.iter().filter(|row| row.plan.is_none())
}

/// The `rows` that have an answer by the plan of this `trial`.
fn owned(trial: &Trial, rows: &[Row]) -> Vec<u32> {
    rows.iter()
        .filter(|row| row.plan.is_some_and(|plan| trial.owns(plan)))
        .map(|row| row.index)
        .collect()
}
