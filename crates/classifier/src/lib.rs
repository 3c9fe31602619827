//! A text classifier that trains in moments and needs nothing but its examples: softmax regression on hashed
//! n-grams, fitted by stochastic gradient descent.
//!
//! The crates for regression take dense matrices, and a text has about a hundred of 260,000 features.

mod features;
mod misfits;

use std::ops::Range;

pub use features::Corpus;
use features::{BITS, Feature};
pub use misfits::{Fit, fits};

const EPOCHS: usize = 6;
/// The first step. It falls to nothing over the epochs.
const STEP: f32 = 5.0;
/// With many labels, hashes share weights, so that these take at most 64 MB.
const MOST_WEIGHTS: usize = 1 << 24;
/// Examples' features are kept between epochs up to this many, which take 48 MB. Others are worked out again.
const KEPT_FEATURES: usize = 6_000_000;
/// A constant feature, whose weights learn how common each label is.
const BIAS: Feature = (0, 0.2);

/// A text's place in its corpus, and its label in each field.
pub type Example = (usize, Vec<usize>);

/// The two likeliest labels of one field, each with its probability.
#[derive(Debug, Clone, Copy, Default)]
pub struct Guess {
    pub label: usize,
    pub chance: f32,
    pub second: usize,
    pub second_chance: f32,
}

#[derive(Debug)]
pub struct Classifier<'a> {
    corpus: &'a Corpus<'a>,
    /// The labels of each field. They are numbered from 0 through all the fields.
    fields: &'a [Range<usize>],
    labels: usize,
    /// For each slot, one for each label.
    weights: Vec<f32>,
    /// Takes a hash to its slot.
    mask: usize,
}

impl<'a> Classifier<'a> {
    /// The same arguments make the same classifier.
    pub fn train(corpus: &'a Corpus<'a>, fields: &'a [Range<usize>], examples: &[Example]) -> Self {
        let labels = fields.last().map_or(1, |field| field.end);
        let slots = 1 << (MOST_WEIGHTS / labels).max(1).ilog2().min(BITS);
        let weights = vec![0.0; slots * labels];
        let mut classifier = Self { corpus, fields, labels, weights, mask: slots - 1 };

        let mut room = KEPT_FEATURES;
        let keep = |(text, _): &Example| {
            let mut features = corpus.features(*text);
            features.shrink_to_fit();
            room = room.checked_sub(features.len())?;
            Some(features)
        };
        let kept: Vec<Vec<Feature>> = examples.iter().map_while(keep).collect();
        let mut rng = fastrand::Rng::with_seed(0);
        let mut order: Vec<usize> = (0..examples.len()).collect();
        let steps = EPOCHS * examples.len();
        for done in 0..steps {
            if done % order.len() == 0 {
                rng.shuffle(&mut order);
            }
            let at = order[done % order.len()];
            let ((text, labels), step) = (&examples[at], STEP * (1.0 - done as f32 / steps as f32));
            match kept.get(at) {
                Some(features) => classifier.descend(features, labels, step),
                None => classifier.descend(&corpus.features(*text), labels, step),
            }
        }
        classifier
    }

    /// A guess for each field of the text `at` this place in the corpus.
    pub fn guess(&self, at: usize) -> Vec<Guess> {
        let chances = self.chances(&self.corpus.features(at));
        let likeliest = |field: &Range<usize>| {
            let mut guess = Guess { label: field.start, second: field.start, ..Guess::default() };
            for (label, &chance) in field.clone().zip(&chances[field.clone()]) {
                if chance > guess.chance {
                    guess =
                        Guess { label, chance, second: guess.label, second_chance: guess.chance };
                } else if chance > guess.second_chance {
                    guess = Guess { second: label, second_chance: chance, ..guess };
                }
            }
            guess
        };
        self.fields.iter().map(likeliest).collect()
    }

    fn descend(&mut self, features: &[Feature], labels: &[usize], step: f32) {
        let mut errors = self.chances(features);
        for label in labels {
            errors[*label] -= 1.0;
        }
        for &(hash, value) in features.iter().chain([&BIAS]) {
            let slot = self.slot(hash);
            for (weight, error) in self.weights[slot].iter_mut().zip(&errors) {
                *weight -= step * value * error;
            }
        }
    }

    fn chances(&self, features: &[Feature]) -> Vec<f32> {
        let mut scores = vec![0.0; self.labels];
        for &(hash, value) in features.iter().chain([&BIAS]) {
            for (score, weight) in scores.iter_mut().zip(&self.weights[self.slot(hash)]) {
                *score += value * weight;
            }
        }
        for field in self.fields {
            softmax(&mut scores[field.clone()]);
        }
        scores
    }

    fn slot(&self, hash: u32) -> Range<usize> {
        let start = (hash as usize & self.mask) * self.labels;
        start..start + self.labels
    }
}

fn softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    for score in scores.iter_mut() {
        *score = (*score - highest).exp();
    }
    let sum: f32 = scores.iter().sum();
    for score in scores {
        *score /= sum;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Trains on half of 400 texts, each of one of `topics` among `fillers`, and counts the mistakes on the others.
    fn mistakes(topics: [&str; 4], fillers: [&str; 5], gap: &str) -> usize {
        let mut rng = fastrand::Rng::with_seed(1);
        let text = |n: usize| {
            let mut words: Vec<&str> = (0..4).map(|_| fillers[rng.usize(..5)]).collect();
            words.insert(rng.usize(..5), topics[n % 4]);
            words.join(gap)
        };
        let texts: Vec<String> = (0..400).map(text).collect();
        let labels = |n: usize| vec![n % 4, 4 + n % 2];
        let examples: Vec<Example> = (0..200).map(|n| (n, labels(n))).collect();
        let corpus = Corpus::new(texts.iter().map(String::as_str));
        let classifier = Classifier::train(&corpus, &[0..4, 4..6], &examples);
        let guessed = |n| classifier.guess(n).iter().map(|guess| guess.label).collect::<Vec<_>>();
        (200..400).filter(|n| guessed(*n) != labels(*n)).count()
    }

    #[test]
    fn it_learns_several_fields_in_any_script() {
        let english = ["please", "my", "today", "again", "help"];
        assert_eq!(mistakes(["refund", "parcel", "password", "invoice"], english, " "), 0);
        let russian = ["прошу", "мой", "сегодня", "снова", "помощь"];
        assert_eq!(mistakes(["возврат", "посылка", "пароль", "счёт"], russian, " "), 0);
        assert_eq!(
            mistakes(["退款", "包裹", "密码", "发票"], ["请", "我的", "今天", "又", "帮忙"], ""),
            0
        );
    }

    #[test]
    fn empty_texts_and_no_examples_give_even_chances() {
        let corpus = Corpus::new(["", "", "x"]);
        let guesses = Classifier::train(&corpus, &[0..2, 2..6], &[]).guess(0);
        assert_eq!([guesses[0].chance, guesses[1].chance], [0.5, 0.25]);
    }
}
