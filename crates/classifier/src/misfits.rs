//! Finds the examples whose labels are unlike those of similar texts.

use std::ops::Range;

use super::{Classifier, Corpus, Example};

/// Each example is judged by a classifier that was trained on the other folds.
const FOLDS: usize = 5;
/// More would take longer, and change little.
const MOST_EXAMPLES: usize = 20_000;

/// How an example's least likely label fares.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fit {
    /// Its chance less that of its rival, from -1 to 1.
    pub margin: f32,
    /// The likeliest other label of its field.
    pub rival: usize,
}

/// One for each of `examples`.
pub fn fits(corpus: &Corpus<'_>, fields: &[Range<usize>], examples: &[Example]) -> Vec<Fit> {
    let mut order: Vec<usize> = (0..examples.len()).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    let mut fits = vec![Fit::default(); examples.len()];
    for fold in 0..FOLDS {
        let others = order.iter().enumerate().filter(|(place, _)| place % FOLDS != fold);
        let taught: Vec<Example> =
            others.take(MOST_EXAMPLES).map(|(_, at)| examples[*at].clone()).collect();
        let classifier = Classifier::train(corpus, fields, &taught);
        for &at in order.iter().skip(fold).step_by(FOLDS) {
            let (text, labels) = &examples[at];
            let chances = classifier.chances(&corpus.features(*text));
            let fit = |(field, &own): (&Range<usize>, &usize)| {
                let rival = field
                    .clone()
                    .filter(|label| *label != own)
                    .max_by(|a, b| chances[*a].total_cmp(&chances[*b]))?;
                Some(Fit { margin: chances[own] - chances[rival], rival })
            };
            let worst = fields
                .iter()
                .zip(labels)
                .filter_map(fit)
                .min_by(|a, b| a.margin.total_cmp(&b.margin));
            fits[at] = worst.unwrap_or(Fit { margin: 1.0, rival: 0 });
        }
    }
    fits
}
