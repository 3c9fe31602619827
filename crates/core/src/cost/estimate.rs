//! What tasks will cost, alone and consolidated: an estimate, corrected by real requests.

use crate::policy::calibration::{Calibration, Sample, Work};
use crate::policy::usage::{PriceList, Usage};

/// What a batch adds to each task.
#[derive(Debug, Clone, Copy)]
pub struct Wrapping {
    /// Before the tasks: its key in the schema.
    pub prefix: f64,
    pub input: f64,
    pub output: f64,
}

impl Wrapping {
    /// As measured with real tokenizers.
    pub const TAGS: Self = Self { prefix: 0.0, input: 11.0, output: 11.0 };
    pub const KEYS: Self = Self { prefix: 0.0, input: 8.0, output: 3.0 };
}

/// All that is known of one set of instructions at one provider, in tokens.
#[derive(Debug, Clone, Copy)]
pub struct UsageEstimator {
    /// What a lone request carries besides its task, and what a batch carries besides its tasks.
    pub lone_frame: f64,
    pub batch_frame: f64,
    /// What a lone reply holds besides its answer.
    pub lone_key: f64,
    pub wrapping: Wrapping,
    /// What a request is taken to spend on reasoning, until both kinds have been seen.
    pub reasoning: f64,
    pub calibration: Calibration,
    pub prices: PriceList,
}

/// What lies ahead if batches are sent.
#[derive(Debug, Clone, Copy)]
pub struct BatchesAhead {
    pub batches: f64,
    /// Tasks that would be asked again alone.
    pub audits: f64,
    /// The cache has yet to be written.
    pub lone_is_cold: bool,
    pub batch_is_cold: bool,
}

impl UsageEstimator {
    /// The usage to expect of one request each, once the cache is warm.
    pub fn alone(&self, work: Work) -> Usage {
        let estimate = |work: Work| Usage {
            input: self.lone_frame + work.text.total(),
            output: self.lone_key + work.answers.total() + 1.0,
            ..Usage::default()
        };
        let sample = &self.calibration.lone;
        self.corrected(estimate, sample, work.of_one(), self.lone_frame) * work.tasks
    }

    /// The same for one request that holds them all.
    pub fn consolidated(&self, work: Work) -> Usage {
        let Wrapping { prefix, input, output } = self.wrapping;
        let frame = |work: Work| self.batch_frame + work.tasks * prefix;
        let estimate = |work: Work| Usage {
            input: frame(work) + work.tasks * input + work.text.total(),
            output: work.tasks * output + work.answers.total() + 1.0,
            ..Usage::default()
        };
        self.corrected(estimate, &self.calibration.batch, work, frame(work))
    }

    /// The estimate for one request, plus what that of the `sample` fell short by.
    fn corrected(
        &self,
        estimate: impl Fn(Work) -> Usage,
        sample: &Sample,
        work: Work,
        frame: f64,
    ) -> Usage {
        let mut usage = Usage { reasoning: self.reasoning, ..estimate(work) };
        if let Some(Sample { work: seen, used, .. }) = sample.fit_for(work, frame) {
            let (guess, scale) = (estimate(*seen), work.tasks / seen.tasks);
            usage.input = (usage.input + used.input - guess.input).max(1.0);
            usage.output += scale * (used.output - used.reasoning - guess.output);
            if self.has_seen_both() {
                usage.reasoning = scale * used.reasoning;
            }
        }
        let cached = sample.cached().unwrap_or(self.prices.discounted(frame));
        let output = usage.output.max(1.0) + usage.reasoning;
        Usage { cached: cached.min(usage.input), output, ..usage }
    }

    /// What `work` would use alone, for comparison with a batch that `used` so much. `starts_cold`: the first lone
    /// request would have to write the cache.
    pub fn in_place_of(&self, used: Usage, work: Work, starts_cold: bool) -> Usage {
        let mut alone = self.alone(work);
        if starts_cold {
            alone.written = self.alone(work.of_one()).cached;
            alone.cached -= alone.written;
        }
        if !self.has_seen_both() {
            // As on a real bill, batching is not yet taken to save any reasoning.
            alone.output += used.reasoning - alone.reasoning;
        }
        alone
    }

    fn has_seen_both(&self) -> bool {
        !self.calibration.lone.is_empty() && !self.calibration.batch.is_empty()
    }

    /// What batches like `work` would cost, as a share of asking their tasks alone.
    pub fn ratio(&self, work: Work, ahead: BatchesAhead) -> f64 {
        let cost = |usage: Usage| self.prices.cost(usage);
        let first = |usage: Usage, is_cold: bool| match is_cold {
            true => cost(usage.cold()) - cost(usage),
            false => 0.0,
        };
        // Once lone requests have shown their reasoning, a batch is hoped to need no more than one of them. The first
        // batch then shows whether it does.
        let this =
            if self.calibration.lone.is_empty() { Self { reasoning: 0.0, ..*self } } else { *self };
        let (lone, batch) = (this.alone(work.of_one()), this.consolidated(work));
        let lone_warming = first(lone, ahead.lone_is_cold);
        let batched = ahead.batches * cost(batch)
            + first(batch, ahead.batch_is_cold)
            + ahead.audits * cost(lone)
            + ahead.audits.min(1.0).floor() * lone_warming;
        batched / (ahead.batches * work.tasks * cost(lone) + lone_warming)
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::config::Price;

    use super::*;
    use crate::policy::tokens::Estimate;
    use crate::policy::usage::tests::PRICE;

    const STEADY: BatchesAhead =
        BatchesAhead { batches: 1.0, audits: 0.0, lone_is_cold: false, batch_is_cold: false };

    fn sharing(tokens: f64, price: Option<Price>) -> UsageEstimator {
        UsageEstimator {
            lone_frame: tokens,
            lone_key: 0.0,
            batch_frame: tokens + 100.0,
            wrapping: Wrapping::TAGS,
            reasoning: 0.0,
            calibration: Calibration::default(),
            prices: PriceList { price, cache_minimum: 1_024.0 },
        }
    }

    fn ten() -> Work {
        Work { tasks: 10.0, text: Estimate::exactly(200.0), answers: Estimate::exactly(20.0) }
    }

    #[test]
    fn consolidating_pays_only_for_enough_shared_text_at_its_real_price() {
        let pays = |shared, price| sharing(shared, price).ratio(ten(), STEADY) < 1.0;
        assert!(!pays(10.0, None) && pays(50.0, None));
        assert!(!pays(50.0, Some(PRICE)) && pays(500.0, Some(PRICE)));
        assert!(!pays(1_100.0, Some(Price { cached_input: Some(0.02), ..PRICE })));
    }

    #[test]
    fn audits_and_a_cold_cache_count_against_a_few_batches_and_hardly_against_many() {
        for (shared, burden) in [
            (200.0, BatchesAhead { audits: 10.0, ..STEADY }),
            (5_000.0, BatchesAhead { batch_is_cold: true, ..STEADY }),
        ] {
            let ratio = |batches| {
                sharing(shared, Some(PRICE)).ratio(ten(), BatchesAhead { batches, ..burden })
            };
            assert!(ratio(1.0) > 1.0 && ratio(100.0) < 0.6, "{} {}", ratio(1.0), ratio(100.0));
        }
    }

    #[test]
    fn real_usage_overrules_the_estimate() {
        let mut estimator = sharing(200.0, Some(PRICE));
        let wordy = Usage { input: 610.0, output: 600.0, ..Usage::default() };
        estimator.calibration.batch.observe(ten(), 300.0, wordy);
        assert_eq!(estimator.consolidated(ten()), wordy);
        assert!(estimator.ratio(ten(), STEADY) > 1.0);
    }
}
