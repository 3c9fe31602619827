//! Takes back the answers of a batch that seem to be under another task's ID.

use crate::consolidation::neighbours::{self, Passage};
use crate::operations::lease::Lease;
use crate::policy::packing::Layout;
use crate::policy::retry::Setback;
use crate::queue::settle::Verdict;

pub(super) fn doubt(lease: &Lease, verdicts: &mut [Verdict]) {
    let spec = &lease.spec;
    if lease.request.layout != Layout::Envelope || spec.instructions.choices.is_some() {
        return;
    }
    let mut strings: Vec<(usize, String)> = Vec::new();
    for (task, verdict) in verdicts.iter().enumerate() {
        match (verdict, &spec.shape) {
            (Ok(answer), Some(shape)) => {
                strings.extend(shape.strings(answer).into_iter().map(|text| (task, text)));
            }
            (Ok(answer), None) => strings.push((task, answer.clone())),
            (Err(_), _) => {}
        }
    }
    if strings.is_empty() {
        return;
    }
    let is_field = spec.shape.is_some();
    let passages: Vec<Passage<'_>> =
        strings.iter().map(|(task, text)| Passage { task: *task, text, is_field }).collect();
    let texts: Vec<&str> = lease.tasks.iter().map(|task| task.input.as_str()).collect();
    let misplaced = neighbours::misplaced(&texts, &passages, &spec.instructions.system);

    let count = misplaced.iter().filter(|is_misplaced| **is_misplaced).count();
    let is_muddled = neighbours::is_muddled(count, verdicts.iter().flatten().count());
    for (verdict, is_seen) in verdicts.iter_mut().zip(misplaced) {
        if verdict.is_ok() && (is_seen || is_muddled) {
            *verdict = Err(Setback::Misplaced { is_seen });
        }
    }
}
