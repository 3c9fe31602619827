//! What the rest of a job will cost, in lone requests, if some rows go by a plan and the others alone.

use super::bet::checks_needed;

/// A job as its test finds it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mix {
    /// The withheld answers: their rows, the tasks that share them, and how many of those are thought to differ.
    pub rows: f64,
    pub answers: f64,
    pub differing: f64,
    /// The rows without an answer, and their tasks.
    pub unsent: f64,
    pub unsent_answers: f64,
    pub allowance: u32,
    /// The evidence that the test lacks, and the checks of a probe that must come first.
    pub needed: f64,
    pub probe: f64,
    /// What a cheaper tier takes off the rows that go alone, but not off checks.
    pub discount: f64,
}

impl Mix {
    /// The same once so many unsent `rows` have answers, of which this `rate` differ.
    pub fn with_answers(self, rows: f64, rate: f64) -> Self {
        let answers = rows * self.unsent_answers / self.unsent.max(1.0);
        Self {
            rows: self.rows + rows,
            answers: self.answers + answers,
            differing: self.differing + rate * answers,
            unsent: self.unsent - rows,
            unsent_answers: self.unsent_answers - answers,
            ..self
        }
    }

    /// The share of the withheld answers that is thought to differ.
    pub fn rate(self) -> f64 {
        self.differing / self.answers.max(1.0)
    }

    /// With all the unsent rows asked alone.
    fn cost(self) -> f64 {
        let probed = self.probe.min(self.answers);
        let tested = checks_needed(self.answers - probed, self.rate(), self.allowance, self.needed);
        (probed + tested).min(self.rows) + (1.0 - self.discount) * self.unsent
    }

    /// How many rows are best given to a plan of this `ratio` and `rate`, in batches of `size`; and the cost then.
    pub fn cheapest(self, ratio: f64, rate: f64, size: u32) -> (usize, f64) {
        let unsent = self.unsent.round() as usize;
        let option = |step: usize| {
            let rows = (unsent * step / 50).next_multiple_of(size as usize).min(unsent);
            (rows, ratio * rows as f64 + self.with_answers(rows as f64, rate).cost())
        };
        least((0..=50).map(option))
    }
}

/// The first of the cheapest `options`, with its cost.
pub fn least<T: Default>(options: impl Iterator<Item = (T, f64)>) -> (T, f64) {
    options.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((T::default(), f64::INFINITY))
}
