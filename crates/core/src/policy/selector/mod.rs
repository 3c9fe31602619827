//! Chooses how many of a job's rows are batched, and at what size, so that enough answers equal asking alone.
//!
//! It works in rounds, and no batched answer is given out before the last.
//!
//! 1. A *probe* checks answers from a few batches. That wastes little if the plan proves bad, and a plan that changes
//!    too many answers is condemned: its answers are discarded, and a smaller size is probed.
//! 2. The *test* draws rows uniformly, sends each in the batch that it would be in anyway, and asks it again alone.
//!    See [`bet`].
//! 3. If the plan changes more answers than may differ, the last rows leave the test and go alone. So the outcome is
//!    a mix, whose cost rises smoothly with the harm.

mod bet;
mod record;
mod rehearsal;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use bet::{Bet, checks_needed};
pub use record::{Consistency, Finding, Goal, RISK, Record};
pub use rehearsal::Rehearsal;

/// The checks of a first round. Later rounds grow with what is known.
const FIRST_CHECKS: usize = 10;
const MOST_CHECKS_IN_A_ROUND: usize = 500;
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
/// The share of the risk that is kept for smaller sizes, in case one is condemned after its test has begun.
const SPARE_RISK: f64 = 0.1;

/// A batch size, and what its batches cost as a share of asking alone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub size: u32,
    pub ratio: f64,
    pub record: Record,
}

/// A task that has not ended, and is not waiting for an equal one.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// In its job.
    pub index: u32,
    /// The tasks that will have its answer, itself included.
    pub weight: u32,
    /// It has a batched answer, which is withheld.
    pub is_batched: bool,
}

#[derive(Debug)]
pub enum Step {
    /// Send these rows in batches, and withhold their answers.
    Batch(Vec<u32>),
    /// Ask these rows again alone.
    Check(Vec<u32>),
    /// The plan is condemned. Forget its withheld answers.
    Discard(Plan),
    /// The withheld answers stand. The other rows are batched up to this index, and go alone from there.
    Release { alone_from: u32 },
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
    /// The test would take at least so many checks.
    TooSmall(u32),
    Disagreement,
    /// The answers have turned out to be all free text.
    NothingToCompare,
    /// The job was stopped.
    Cut,
}

/// A row that is to be checked in this round.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Draw {
    index: u32,
    weight: u32,
    /// The answers that it was drawn from, or 0 in a probe.
    among: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Selector {
    goal: Goal,
    /// The answers that the goal is about.
    answers: u32,
    /// Those whose check has failed. Without a guarantee they stand, and may differ.
    failed: u32,
    seed: u64,
    /// The present one, and smaller ones.
    plans: Vec<Plan>,
    /// Why the last plan was dropped.
    reason: Reason,
    /// The batches that probes may still send, and the checks after which a plan is probed no more.
    probes_left: usize,
    most_probed: usize,
    /// The checks that this job has made of the present plan.
    checks: usize,
    bet: Bet,
    /// Rows from this index on have left the test, unless they have a batched answer.
    alone_from: u32,
    round: Vec<Draw>,
    /// Rows to batch for this round besides those that were drawn, if it is a probe.
    probed: Vec<u32>,
}

impl Selector {
    /// For so many `answers`. `plans` are those that are not condemned, the largest first, and `reason` says why there
    /// are no others.
    pub fn new(goal: Goal, answers: u32, mut plans: Vec<Plan>, reason: Reason, seed: u64) -> Self {
        for plan in &mut plans {
            plan.record = plan.record.capped(EARLIER_CHECKS);
        }
        let probes = (answers as usize / ROWS_FOR_A_PROBE).clamp(PROBES.0, PROBES.1);
        Self {
            goal,
            answers,
            failed: 0,
            seed,
            plans,
            reason,
            probes_left: probes,
            most_probed: probes * FIRST_CHECKS,
            checks: 0,
            bet: Bet::new(RISK * (1.0 - SPARE_RISK)),
            alone_from: u32::MAX,
            round: Vec::new(),
            probed: Vec::new(),
        }
    }

    /// The size of the present plan's batches.
    pub fn size(&self) -> u32 {
        self.plans.first().map_or(1, |plan| plan.size)
    }

    /// The rows whose findings [`Self::next`] needs.
    pub fn drawn(&self) -> impl Iterator<Item = u32> {
        self.round.iter().map(|draw| draw.index)
    }

    /// The next step for `rows`, given in order. `lost` tasks have ended without an answer. All that the last step sent
    /// must be back: replies that differ may be slower, and must not miss the look.
    pub fn next(
        &mut self,
        rows: &[Row],
        lost: u32,
        finding: impl Fn(u32) -> Option<Finding>,
    ) -> Step {
        if let Some(step) = self.finish_round(rows, &finding) {
            return step;
        }
        self.observe(&finding);
        let Some(&plan) = self.plans.first() else { return Step::GiveUp(self.reason) };
        if plan.record.condemns(self.goal) {
            return self.condemn();
        }
        let Some(allowance) = self.allowance(lost) else {
            return if self.goal.is_guarantee { self.condemn() } else { Step::StopChecking };
        };
        self.bet.stake(plan.record, allowance);
        let shortfall = self.bet.shortfall(allowance);
        if shortfall > 0.0 {
            self.narrow(rows, plan, allowance, shortfall);
        }

        let is_tested = |row: &Row| row.is_batched || row.index < self.alone_from;
        let tested: Vec<Row> = rows.iter().copied().filter(is_tested).collect();
        if tested.is_empty() && !self.bet.has_begun() {
            return self.give_up(rows, plan, allowance, shortfall);
        }
        let may_be_harmful = plan.record.bound(1.0, PLAUSIBLE) > self.goal.most_harm();
        if may_be_harmful && self.most_probed > 0 {
            self.draw_probe(&tested, plan);
            if self.round.is_empty() {
                // From here on much is spent on batches, and only clear evidence is worth losing them for.
                if plan.record.rate() > self.goal.most_harm() {
                    return self.condemn();
                }
                self.most_probed = 0;
            }
        }
        if self.round.is_empty() && shortfall > 0.0 {
            self.draw_test(tested, plan, allowance, shortfall);
        }
        self.finish_round(rows, |_| None).unwrap_or(Step::Release { alone_from: self.alone_from })
    }

    /// How many unchecked answers may differ. `None` if too many checks fail for a test to be passed.
    fn allowance(&self, lost: u32) -> Option<u32> {
        if self.failed >= MOST_FAILED && 2 * self.failed as usize > self.checks {
            return None;
        }
        let standing = if self.goal.is_guarantee { 0 } else { self.failed };
        self.goal.allowance(self.answers.saturating_sub(lost)).checked_sub(standing)
    }

    /// Drops the present plan, whatever its record.
    pub fn condemn(&mut self) -> Step {
        if self.plans.is_empty() {
            return Step::GiveUp(self.reason);
        }
        let plan = self.plans.remove(0);
        if self.probes_left == 0 || self.most_probed == 0 {
            self.plans.clear();
        }
        let share = if self.bet.has_begun() { SPARE_RISK } else { 1.0 };
        self.bet = Bet::new(self.bet.risk * share);
        self.reason = Reason::Disagreement;
        self.checks = 0;
        self.alone_from = u32::MAX;
        self.round.clear();
        self.probed.clear();
        Step::Discard(plan)
    }

    fn give_up(&mut self, rows: &[Row], plan: Plan, allowance: u32, shortfall: f64) -> Step {
        if plan.record.changed > 0.0 {
            self.reason = Reason::Disagreement;
        } else if self.reason == Reason::Unbatched && plan.ratio < 1.0 {
            let needed = shortfall + SPLIT_STAKE;
            self.reason =
                Reason::TooSmall(checks_needed(weight_of(rows), 0.0, allowance, needed) as u32);
        }
        self.plans.clear();
        Step::GiveUp(self.reason)
    }

    /// What the drawn rows still need, if anything: a batched answer, and then a lone one.
    fn finish_round(&self, rows: &[Row], finding: impl Fn(u32) -> Option<Finding>) -> Option<Step> {
        let is_open = |index: &u32| {
            rows.binary_search_by_key(index, |row| row.index).is_ok() && finding(*index).is_none()
        };
        let open: BTreeSet<u32> = self.drawn().filter(is_open).collect();
        let unsent = rows.iter().filter(|row| !row.is_batched && row.index < self.alone_from);
        let mut unsent: Vec<u32> = unsent.map(|row| row.index).collect();
        if !self.probed.is_empty() {
            unsent.retain(|index| self.probed.contains(index));
        }
        let batches = unsent.chunks(self.size() as usize);
        let wanted = batches.filter(|batch| batch.iter().any(|index| open.contains(index)));
        match wanted.flatten().copied().collect::<Vec<_>>() {
            _ if open.is_empty() => None,
            none if none.is_empty() => Some(Step::Check(open.into_iter().collect())),
            some => Some(Step::Batch(some)),
        }
    }

    fn observe(&mut self, finding: impl Fn(u32) -> Option<Finding>) {
        self.probed.clear();
        for Draw { index, weight, among } in std::mem::take(&mut self.round) {
            // A row without a finding was asked alone anyway, or has no answer, so it does not differ. Nor does a misplaced
            // one, which is mended whether it is drawn or not. Only a probe holds that against the plan.
            let found = finding(index).filter(|found| among == 0 || *found != Finding::Misplaced);
            let score = found.map_or(0, |found| self.goal.score(found));
            self.bet.observe(among, score, weight);
            match (found, self.plans.first_mut()) {
                (Some(Finding::Failed), _) => self.failed += weight,
                (Some(_), Some(plan)) => plan.record.add(score),
                _ => {}
            }
            self.checks += 1;
        }
    }

    /// Takes the last unsent rows out of the test, as far as that makes the job cheaper.
    fn narrow(&mut self, rows: &[Row], plan: Plan, allowance: u32, shortfall: f64) {
        let unsent = rows.iter().filter(|row| !row.is_batched && row.index < self.alone_from);
        let unsent: Vec<Row> = unsent.copied().collect();
        let batched: Vec<Row> = rows.iter().copied().filter(|row| row.is_batched).collect();
        let rate = plan.record.bound(0.0, HOPEFUL);
        let needed = shortfall + SPLIT_STAKE;
        // A first probe is paid for, but is no evidence.
        let probe = if plan.record.checked == 0.0 { FIRST_CHECKS as f64 } else { 0.0 };
        // In lone requests, against sending all the unsent rows alone.
        let cost = |kept: usize| {
            let answers = weight_of(&batched) + weight_of(&unsent[..kept]);
            let probed = probe.min(answers);
            let checks = probed + checks_needed(answers - probed, rate, allowance, needed);
            checks.min((batched.len() + kept) as f64) - (1.0 - plan.ratio) * kept as f64
        };
        let size = plan.size as usize;
        let options = (0..=50).map(|step| (unsent.len() * step / 50).next_multiple_of(size));
        let options = options.map(|kept| kept.min(unsent.len())).map(|kept| (kept, cost(kept)));
        let kept = options.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(kept, _)| kept);
        if let Some(first) = unsent.get(kept) {
            self.alone_from = first.index;
        }
    }

    /// Draws from the withheld answers, and from a few more batches if those may be sent.
    fn draw_probe(&mut self, tested: &[Row], plan: Plan) {
        let mut rng = self.rng();
        let checks =
            self.checks.max(FIRST_CHECKS).min(self.most_probed.saturating_sub(self.checks));
        let size = plan.size as usize;
        let (mut pool, mut unsent): (Vec<Row>, Vec<Row>) =
            tested.iter().partition(|row| row.is_batched);
        // Harm often strikes whole batches, so a job that can afford it spreads its checks thinly.
        let wanted = if self.probes_left > 5 { 3 * checks } else { checks };
        let batches = wanted.saturating_sub(pool.len()).div_ceil(size).min(self.probes_left);
        self.probes_left -= batches;
        rng.shuffle(&mut unsent);
        unsent.truncate(batches * size);
        self.probed = unsent.iter().map(|row| row.index).collect();
        pool.append(&mut unsent);
        rng.shuffle(&mut pool);
        let draw = |row: &Row| Draw { index: row.index, weight: row.weight, among: 0 };
        self.round = pool.iter().take(checks).map(draw).collect();
    }

    /// Draws uniformly from all the answers in the test, unless so few are left that all may differ.
    fn draw_test(&mut self, mut tested: Vec<Row>, plan: Plan, allowance: u32, shortfall: f64) {
        let mut among = weight_of(&tested) as u32;
        let needed = checks_needed(among.into(), plan.record.rate(), allowance, shortfall) as usize;
        let most = (self.checks / 2).clamp(FIRST_CHECKS, MOST_CHECKS_IN_A_ROUND);
        let checks = needed.clamp(1 + most / 10, most);
        let (mut rng, heaviest) =
            (self.rng(), tested.iter().map(|row| row.weight).max().unwrap_or(1));
        while self.round.len() < checks && among > allowance {
            // Rejection sampling, so that a row is drawn as often as its answer is given.
            let at = rng.usize(..tested.len());
            if rng.u32(..heaviest) < tested[at].weight {
                let Row { index, weight, .. } = tested.swap_remove(at);
                self.round.push(Draw { index, weight, among });
                among -= weight;
            }
        }
    }

    fn rng(&mut self) -> Rng {
        let mut rng = Rng::with_seed(self.seed);
        self.seed = rng.u64(..);
        rng
    }
}

fn weight_of(rows: &[Row]) -> f64 {
    rows.iter().map(|row| f64::from(row.weight)).sum()
}
