//! Runs a selector without sending anything, for a forecast.

use std::collections::BTreeMap;

use super::{Finding, Reason, Row, Selector, Step};

#[derive(Debug, Clone, Copy, Default)]
pub struct Rehearsal {
    /// The rows that are batched during the test, and those that are checked.
    pub batched: usize,
    pub checks: usize,
    /// The share of the checks that was taken to differ.
    pub rate: f64,
    pub size: u32,
    pub alone_from: u32,
    /// Why every row goes alone, if it does.
    pub reason: Option<Reason>,
}

impl Selector {
    /// How the test goes if checks differ as often as earlier ones have, and otherwise never.
    pub fn rehearse(mut self, mut rows: Vec<Row>) -> Rehearsal {
        let (mut rehearsal, mut findings) = (Rehearsal::default(), BTreeMap::new());
        loop {
            let step = self.next(&rows, 0, |index| findings.get(&index).copied());
            if rehearsal.checks == 0 {
                rehearsal.rate = self.plans.first().map_or(0.0, |plan| plan.record.rate());
            }
            rehearsal.size = self.size();
            match step {
                Step::Batch(sent) => {
                    rehearsal.batched += sent.len();
                    for row in &mut rows {
                        row.is_batched |= sent.binary_search(&row.index).is_ok();
                    }
                }
                Step::Check(checked) => {
                    for index in checked {
                        let differing = |checks: usize| (rehearsal.rate * checks as f64).round();
                        let differs = differing(rehearsal.checks + 1) > differing(rehearsal.checks);
                        findings.insert(
                            index,
                            if differs { Finding::Overturned } else { Finding::Agreed },
                        );
                        rehearsal.checks += 1;
                    }
                    rows.retain(|row| !findings.contains_key(&row.index));
                }
                Step::Release { alone_from } => return Rehearsal { alone_from, ..rehearsal },
                Step::GiveUp(reason) => {
                    return Rehearsal { reason: Some(reason), ..Rehearsal::default() };
                }
                Step::Discard(_) | Step::StopChecking => {
                    return Rehearsal {
                        reason: Some(Reason::Disagreement),
                        ..Rehearsal::default()
                    };
                }
            }
        }
    }
}
