//! A round of checks: which rows are drawn, what they still need, and what they have shown.

use std::collections::BTreeSet;

use super::*;

const MOST_CHECKS_IN_A_ROUND: usize = 500;

/// A row that is to be checked in this round.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Draw {
    pub index: u32,
    weight: u32,
    /// The answers that it was drawn from, or 0 in a probe.
    among: u32,
}

impl Selector {
    /// Draws so many `checks` from the present plan's answers. If it has fewer than are `wanted`, up to so many `batches`
    /// more are sent. Returns how many are.
    pub(super) fn draw_probe(
        &mut self,
        rows: &[Row],
        checks: usize,
        wanted: usize,
        batches: usize,
    ) -> usize {
        let (present, mut rng) = (self.present(), self.rng());
        let size = present.plan.size as usize;
        let is_own = |row: &&Row| row.plan.is_some_and(|plan| present.owns(plan));
        let mut pool: Vec<&Row> = rows.iter().filter(is_own).collect();
        let mut unsent: Vec<&Row> = self.unsent_in_test(rows).collect();
        let batches = wanted.saturating_sub(pool.len()).div_ceil(size).min(batches);
        rng.shuffle(&mut unsent);
        unsent.truncate(batches * size);
        self.probed = unsent.iter().map(|row| row.index).collect();
        pool.append(&mut unsent);
        rng.shuffle(&mut pool);
        let draw = |row: &Row| Draw { index: row.index, weight: row.weight, among: 0 };
        self.round = pool.into_iter().take(checks).map(draw).collect();
        batches
    }

    /// Draws uniformly from all the answers in the test, unless so few are left that all may differ.
    pub(super) fn draw_test(&mut self, rows: &[Row], allowance: u32, shortfall: f64) {
        let mut tested: Vec<Row> = rows.iter().copied().filter(|row| self.is_tested(row)).collect();
        let mut among: u32 = tested.iter().map(|row| row.weight).sum();
        let mix = self.mix(&tested, allowance, |it| it.record.rate());
        let rate = mix.with_answers(mix.unsent, self.present().record.rate()).rate();
        let needed = checks_needed(among.into(), rate, allowance, shortfall) as usize;
        let most = (self.checks / 2).clamp(FIRST_CHECKS, MOST_CHECKS_IN_A_ROUND);
        // With luck the test is passed sooner, so a long way is taken by halves.
        let checks = needed.min(FIRST_CHECKS + needed / 2).clamp(1 + most / 10, most);
        let heaviest = tested.iter().map(|row| row.weight).max().unwrap_or(1);
        let mut rng = self.rng();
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

    /// What the drawn rows still need, if anything: an answer by the plan, and then a lone one.
    pub(super) fn finish_round(
        &self,
        rows: &[Row],
        check: impl Fn(u32) -> Option<Check>,
    ) -> Option<Step> {
        let is_open = |index: &u32| {
            rows.binary_search_by_key(index, |row| row.index).is_ok() && check(*index).is_none()
        };
        let open: BTreeSet<u32> = self.drawn().filter(is_open).collect();
        if open.is_empty() {
            return None;
        }
        let unsent = self.unsent_in_test(rows).map(|row| row.index);
        let unsent: Vec<u32> =
            unsent.filter(|index| self.probed.is_empty() || self.probed.contains(index)).collect();
        let plan = self.present().plan;
        let batches = unsent.chunks(plan.size as usize);
        let wanted = batches.filter(|batch| batch.iter().any(|index| open.contains(index)));
        let wanted: Vec<u32> = wanted.flatten().copied().collect();
        Some(if wanted.is_empty() {
            Step::Check(open.into_iter().collect())
        } else {
            Step::Send(plan, wanted)
        })
    }

    pub(super) fn observe(&mut self, check: impl Fn(u32) -> Option<Check>) {
        self.probed.clear();
        for Draw { index, weight, among } in std::mem::take(&mut self.round) {
            // A row without a finding was asked alone anyway, or has no answer, so it does not differ. Nor does a misplaced
            // one, which is mended whether it is drawn or not. That counts against a plan only in a probe, or if it is a
            // challenger.
            let is_mended =
                check(index).is_some_and(|it| among > 0 && it.finding == Finding::Misplaced);
            let found = check(index).filter(|_| !is_mended || self.present().is_challenger());
            let score = found.map_or(0, |found| self.goal.score(found.finding));
            self.bet.observe(among, if is_mended { 0 } else { score }, weight);
            self.checks += 1;
            match found {
                Some(Check { finding: Finding::Failed, .. }) => self.failed += weight,
                Some(Check { plan, .. }) => {
                    self.record_of(plan).into_iter().for_each(|it| it.add_score(score))
                }
                None => {}
            }
        }
    }

    /// The record that the check of an answer by this `plan` belongs in.
    fn record_of(&mut self, plan: Plan) -> Option<&mut Record> {
        if plan.answerer == Answerer::Classifier {
            return self.learning.as_mut().map(Learning::record_mut);
        }
        self.retired
            .iter_mut()
            .chain(&mut self.plans)
            .find(|it| it.owns(plan))
            .map(|it| &mut it.record)
    }
}
