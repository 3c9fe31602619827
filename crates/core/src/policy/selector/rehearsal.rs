//! Runs a selector without sending anything, for a forecast.

use std::collections::BTreeMap;

use super::{Check, Finding, Plan, Reason, Row, Selector, Step};

#[derive(Debug, Clone, Default)]
pub struct Rehearsal {
    /// How many rows each plan answers during the test, and how many are checked.
    pub sent: BTreeMap<Plan, usize>,
    pub checks: usize,
    /// The share of the checks that was taken to differ.
    pub rate: f64,
    /// That of the other rows, up to this index.
    pub plan: Plan,
    pub alone_from: u32,
    /// Why every row goes alone, if it does.
    pub reason: Option<Reason>,
}

impl Selector {
    /// How the test goes if checks differ as often as earlier ones have, and otherwise never. Nothing is learnt.
    pub fn rehearse(mut self, mut rows: Vec<Row>) -> Rehearsal {
        let mut rehearsal =
            Rehearsal { rate: self.present().record.rate(), ..Rehearsal::default() };
        let mut checks = BTreeMap::new();
        self.learning = None;
        loop {
            let step = self.next(&rows, 0, |index| checks.get(&index).copied());
            let is_among = |row: &&mut Row, some: &[u32]| some.binary_search(&row.index).is_ok();
            match step {
                Step::Send(plan, sent) => {
                    *rehearsal.sent.entry(plan).or_default() += sent.len();
                    for row in rows.iter_mut().filter(|row| is_among(row, &sent)) {
                        row.plan = Some(plan);
                    }
                }
                Step::Check(checked) => {
                    for row in rows.iter_mut().filter(|row| is_among(row, &checked)) {
                        let differing = |checks: usize| (rehearsal.rate * checks as f64).round();
                        let differs = differing(rehearsal.checks + 1) > differing(rehearsal.checks);
                        let finding = if differs { Finding::Overturned } else { Finding::Agreed };
                        checks.insert(
                            row.index,
                            Check { finding, plan: row.plan.unwrap_or_default() },
                        );
                        rehearsal.checks += 1;
                    }
                    rows.retain(|row| !checks.contains_key(&row.index));
                }
                Step::Discard(trial, discarded) if trial.is_challenger() => {
                    let sent = rehearsal.sent.entry(trial.plan).or_default();
                    *sent = sent.saturating_sub(discarded.len());
                    for row in rows.iter_mut().filter(|row| is_among(row, &discarded)) {
                        row.plan = None;
                    }
                }
                Step::Release { plan, alone_from } => {
                    return Rehearsal { plan, alone_from, ..rehearsal };
                }
                Step::GiveUp(reason) => {
                    return Rehearsal { reason: Some(reason), ..Rehearsal::default() };
                }
                Step::Discard(..) | Step::StopChecking => {
                    return Rehearsal {
                        reason: Some(Reason::Disagreement),
                        ..Rehearsal::default()
                    };
                }
            }
        }
    }
}
