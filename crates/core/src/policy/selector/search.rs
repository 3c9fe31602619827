//! Looks for a cheaper plan than the one that was set, for a job with a guarantee.
//!
//! A *challenger* is a larger batch or a cheaper model. It is screened by a few checks and then takes the place of the
//! plan before it, until the checks show that to have been cheaper after all. None of this is evidence: one test then
//! covers all the job's answers, whichever plans gave them.

use super::mix::least;
use super::record::CLEAR;
use super::*;

/// The checks that a plan gets on the way up, and those that it gets if others are measured by it or it is the last.
const PASSING_CHECKS: usize = 10;
const FULL_CHECKS: usize = 30;
/// While a choice is unclear, a plan gets one check for so many rows, up to so many.
const ROWS_FOR_A_CHECK: usize = 70;
const MOST_CHECKS: usize = 300;
/// Hosted models change about so many times as many answers in hundreds as in tens.
const LARGER_HARM: f64 = 1.3;

impl Selector {
    /// The next step of the search, unless that is over.
    pub(super) fn search(&mut self, rows: &[Row], allowance: u32) -> Option<Step> {
        loop {
            let present = self.present();
            let is_unproven = present.is_challenger()
                && self.better_than(present, 0.0, rows, allowance).is_some();
            let next = self.promising(0.0, rows, allowance).filter(|_| !is_unproven);
            let is_unclear =
                is_unproven || next.is_none() && self.promising(HOPEFUL, rows, allowance).is_some();
            let wanted = match (present.is_challenger(), next) {
                _ if is_unclear => self.most_screened(),
                (true, Some(_)) => PASSING_CHECKS,
                (false, None) if !self.wants_to_learn(rows) => 0,
                _ => FULL_CHECKS,
            };
            if self.checks < wanted && !present.plan.is_alone() {
                let checks = (wanted - self.checks).min((self.checks / 2).max(FIRST_CHECKS));
                self.draw_probe(rows, checks, 3 * (self.checks + checks), usize::MAX);
                if let Some(step) = self.finish_round(rows, |_| None) {
                    return Some(step);
                }
            }
            match next {
                Some(at) => self.challenge(at),
                None => return self.learn(rows),
            }
        }
    }

    /// The checks after which a screen ends, however unclear it is.
    fn most_screened(&self) -> usize {
        (self.answers as usize / ROWS_FOR_A_CHECK).clamp(FULL_CHECKS, MOST_CHECKS)
    }

    /// The first untried plan that may save clearly more than its checks cost, or leads up to one that may. Rates are
    /// taken at their lowest within the log-likelihood ratio `hope`.
    fn promising(&self, hope: f64, rows: &[Row], allowance: u32) -> Option<usize> {
        if self.untried.is_empty() {
            return None;
        }
        let (present, rate) = (self.present(), |it: &Trial| it.record.lowest(hope));
        let mix = self.mix(rows, allowance, rate);
        let cost = mix.cheapest(present.ratio, rate(&present), present.plan.size).1;
        let is_promising = |trial: &Trial| {
            let answerer = trial.plan.answerer;
            let ladder = self.untried.iter().filter(|it| it.plan.answerer == answerer);
            let mut ladder = ladder.filter(|it| it.plan.size >= trial.plan.size).zip(1..);
            let known = self.inherited(trial).lowest(hope)
                * if answerer.is_own() { LARGER_HARM } else { 1.0 };
            let screen = if present.is_challenger() {
                0
            } else {
                2 * FULL_CHECKS - self.checks.min(FULL_CHECKS)
            };
            trial.ratio < present.ratio
                && ladder.any(|(rung, steps)| {
                    let checks = (screen + 2 * steps * PASSING_CHECKS) as f64;
                    checks + mix.cheapest(rung.ratio, known, rung.plan.size).1 < cost
                })
        };
        self.untried.iter().position(is_promising)
    }

    /// The record that an untried plan starts with. What a smaller batch has changed, a larger one is likely to.
    fn inherited(&self, trial: &Trial) -> Record {
        let smaller = self.plans.iter().find(|it| it.plan.answerer == trial.plan.answerer);
        trial.record + smaller.map(|it| it.record).filter(|it| it.changed > 0.0).unwrap_or_default()
    }

    fn challenge(&mut self, at: usize) {
        let trial = self.untried.remove(at);
        let smaller = self.plans.iter().find(|it| it.plan.answerer == trial.plan.answerer);
        let above = Some(smaller.map_or(0, |it| it.plan.size));
        self.checks = trial.record.checked as usize;
        self.alone_from = u32::MAX;
        self.plans.insert(0, Trial { above, record: self.inherited(&trial), ..trial });
    }

    /// Drops the present plan or the classifier, if the job would be cheaper without it even at a hopeful rate.
    pub(super) fn drop_beaten(&mut self, rows: &[Row], allowance: u32) -> Option<Step> {
        let classifier = self.learning.as_ref().and_then(Learning::trial);
        let challenger = Some(self.present()).filter(Trial::is_challenger);
        let hope = match self.checks {
            ..FULL_CHECKS => CLEAR,
            checks if checks < self.most_screened() || self.bet.has_begun() => PLAUSIBLE,
            _ => 0.0,
        };
        let beaten = |doubted| Some((doubted, self.better_than(doubted, hope, rows, allowance)?));
        let (doubted, (fallback, kept)) =
            classifier.into_iter().chain(challenger).find_map(beaten)?;
        let mut answered = owned(&doubted, rows);
        self.rng().shuffle(&mut answered);
        answered.drain(..kept);
        answered.sort_unstable();
        self.retired.extend(self.plans.drain(..fallback));
        self.retire(doubted, Some(Obstacle::Differs(doubted.record)));
        Some(Step::Discard(doubted, answered))
    }

    /// The place of a plan that beats the `doubted` one, if any does, and how many of that one's answers to keep.
    fn better_than(
        &self,
        doubted: Trial,
        hope: f64,
        rows: &[Row],
        allowance: u32,
    ) -> Option<(usize, usize)> {
        if doubted.record.changed <= 0.0 {
            return None;
        }
        let hopeful =
            |it: &Trial| it.record.lowest(if it.plan == doubted.plan { hope } else { 0.0 });
        let present = self.present();
        let mix = self.mix(rows, allowance, hopeful);
        let cost = mix.cheapest(present.ratio, hopeful(&present), present.plan.size).1;

        let unanswered = |row: &Row| Row { plan: row.plan.filter(|it| !doubted.owns(*it)), ..*row };
        let without: Vec<Row> = rows.iter().map(unanswered).collect();
        let mut mix = self.mix(&without, allowance, |it| it.record.rate());
        mix.needed = SPLIT_STAKE - self.next_risk().ln();
        // The classifier's answers are kept all or none, since its doubts are not stored.
        let is_classifier = doubted.plan == Plan::CLASSIFIER;
        let answered = if is_classifier { 0 } else { owned(&doubted, rows).len() };
        let fallbacks = self.plans.iter().copied().chain([self.alone()]).enumerate();
        let fallbacks = fallbacks.filter(|(at, it)| match is_classifier {
            true => *at == 0,
            false => *at == 1 || *at > 1 && it.record.checked > 0.0,
        });
        let options = fallbacks.flat_map(|(at, it)| {
            let rate = self.expected_rate(&it, &doubted);
            (0..=4).map(move |quarters| {
                let kept = answered * quarters / 4;
                let mix = mix.with_answers(kept as f64, doubted.record.bound(1.0, PLAUSIBLE));
                // With some answers that are known to differ, no bet can be bold.
                let mix = Mix { needed: mix.needed * if kept > 0 { 1.5 } else { 1.0 }, ..mix };
                ((at, kept), mix.cheapest(it.ratio, rate, it.plan.size).1)
            })
        });
        let (better, better_cost) = least(options);
        (better_cost < cost).then_some(better)
    }

    /// The rate to expect of a `fallback`, which has had few checks. Smaller batches without a difference speak for it,
    /// and a larger one that is `doubted` against it.
    fn expected_rate(&self, fallback: &Trial, doubted: &Trial) -> f64 {
        let Plan { answerer, size } = fallback.plan;
        let smaller =
            self.plans.iter().filter(|it| it.plan.answerer == answerer && it.plan.size < size);
        let clean = smaller.map(|it| it.record).filter(|it| it.changed <= 0.0);
        let record = clean.fold(fallback.record, |sum, it| sum + it);
        match answerer == doubted.plan.answerer {
            _ if fallback.plan.is_alone() => 0.0,
            true => (record + doubted.record.capped(PASSING_CHECKS as f64)).rate(),
            false => record.rate(),
        }
    }

    /// Stops using a challenger or the classifier, and tries no larger batch of the same answerer.
    pub(super) fn retire(&mut self, trial: Trial, obstacle: Option<Obstacle>) {
        self.obstacles.extend(obstacle.map(|it| (trial.plan, it)));
        self.untried.retain(|it| it.plan.answerer != trial.plan.answerer);
        self.plans.retain(|it| it.plan != trial.plan);
        self.learning.take_if(|_| trial.plan == Plan::CLASSIFIER);
        self.start_anew();
        self.checks = self.present().record.checked as usize;
    }

    /// The present plan, if it has displaced smaller batches of the same model.
    pub fn larger_size(&self) -> Option<Plan> {
        let present = self.present();
        present.above.is_some_and(|smaller| smaller > 0).then_some(present.plan)
    }

    /// Stops using the present plan, whose batches are too large to be answered. Its answers so far are as good as any.
    pub fn shrink(&mut self) {
        let present = self.present();
        self.retire(present, Some(Obstacle::TooLarge));
        self.retired.push(present);
    }

    /// Gives up on an `answerer` that has failed. Its answers so far stay in the test. Without the classifier, no
    /// cheaper model can be kept from rare labels.
    pub fn exclude(&mut self, answerer: Answerer) {
        let is_lost = |it: &Trial| {
            it.plan.answerer == answerer
                || answerer == Answerer::Classifier && !it.plan.answerer.is_own()
        };
        self.retired.extend(self.plans.extract_if(.., |it| is_lost(it)));
        self.untried.retain(|it| !is_lost(it));
        self.retire(Trial::new(Plan { answerer, size: 1 }, 1.0), None);
    }

    /// Why each cheaper plan that is not in use is not.
    pub fn obstacles(&self) -> Vec<(Plan, Obstacle)> {
        let mut obstacles = self.obstacles.clone();
        let unused = self.learning.iter().filter(|it| it.is_unused()).map(|_| Plan::CLASSIFIER);
        for plan in self.untried.iter().map(|it| it.plan).chain(unused) {
            let is_kin = |other: &Plan| other.answerer == plan.answerer;
            let mut tried =
                self.plans.iter().map(|it| &it.plan).chain(obstacles.iter().map(|it| &it.0));
            if !plan.answerer.is_own() && !tried.any(is_kin) {
                obstacles.push((plan, Obstacle::SmallSaving));
            }
        }
        obstacles
    }
}
