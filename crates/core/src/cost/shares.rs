//! Divides a request's usage among its tasks in whole tokens, so that the shares add up to it.
//! This is the usage that an SDK's caller is told. Bills are split equally, in `queue/settle.rs`.

use crate::policy::usage::Usage;

/// The share of each task, given the estimated tokens of its own text and of its answer. What the
/// tasks have in common, such as instructions, tags and reasoning, is divided equally.
pub fn divide(used: Usage, own: &[(f64, f64)]) -> Vec<Usage> {
    let [input, cached, written, output, reasoning] =
        [used.input, used.cached, used.written, used.output, used.reasoning].map(f64::round);
    let (texts, answers): (Vec<f64>, Vec<f64>) = own.iter().copied().unzip();
    let equal = vec![0.0; own.len()];
    let fresh = apportion((input - cached - written).max(0.0), &texts);
    let shown = apportion((output - reasoning).max(0.0), &answers);
    let [cached, written, reasoning] =
        [cached.min(input), written.min((input - cached).max(0.0)), reasoning.min(output)]
            .map(|total| apportion(total, &equal));
    let share = |at: usize| Usage {
        input: fresh[at] + cached[at] + written[at],
        cached: cached[at],
        written: written[at],
        output: shown[at] + reasoning[at],
        reasoning: reasoning[at],
    };
    (0..own.len()).map(share).collect()
}

/// Whole parts of `total`: each its `own`, and an equal part of the rest.
fn apportion(total: f64, own: &[f64]) -> Vec<f64> {
    let claimed: f64 = own.iter().sum();
    let scale = if claimed > total { total / claimed } else { 1.0 };
    let common = (total - scale * claimed).max(0.0) / own.len() as f64;
    // Rounding the running sum keeps errors from adding up.
    let (mut exact, mut given) = (0.0_f64, 0.0);
    let part = |own: &f64| {
        exact += scale * own + common;
        exact.round() - std::mem::replace(&mut given, exact.round())
    };
    own.iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_task_pays_for_its_own_text_and_an_equal_part_of_the_instructions() {
        let used = Usage { input: 1_110.0, cached: 800.0, output: 30.0, ..Usage::default() };
        let shares = divide(used, &[(10.0, 20.0), (100.0, 0.0)]);
        let figures: Vec<_> = shares.iter().map(|it| (it.input, it.cached, it.output)).collect();
        assert_eq!(figures, [(510.0, 400.0, 25.0), (600.0, 400.0, 5.0)]);
    }

    proptest! {
        #[test]
        fn shares_are_whole_and_add_up(
            figures in proptest::array::uniform5(0..100_000u32),
            own in proptest::collection::vec((0.0..9e3, 0.0..9e3), 1..30),
        ) {
            let [input, cached, written, output, reasoning] = figures.map(f64::from);
            let shares = divide(Usage { input, cached, written, output, reasoning }, &own);
            let sum: Usage = shares.iter().copied().sum();
            prop_assert_eq!((sum.input, sum.output, sum.cached), (input, output, cached.min(input)));
            for Usage { input, cached, written, output, .. } in shares {
                prop_assert!(input.fract() == 0.0 && output >= 0.0 && cached + written <= input);
            }
        }
    }
}
