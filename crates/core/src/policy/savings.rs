//! What a request took, and what its answers would have taken one request each.

use std::iter::Sum;
use std::ops::AddAssign;

use llm_batcher_base::config::Price;
use serde::{Deserialize, Serialize};

use super::tokens::Estimate;

/// Tokens that the chat format adds to each message, and that end a reply.
pub const MESSAGE_FRAME: Estimate = Estimate::special(5.0);
const END_OF_REPLY: Estimate = Estimate::special(1.0);
/// The shortest text that the main vendors cache.
pub const CACHEABLE_TOKENS: f64 = 1_024.0;
/// A task's pair of tags, or its answer's.
const TAGS: f64 = 11.0;
/// How much more an estimate errs outside ASCII, where tokenizers differ severalfold.
const OTHER_DOUBT: f64 = 32.0;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// All input, of which some was read from the prompt cache and some written to it.
    pub input: f64,
    pub cached: f64,
    pub written: f64,
    /// All output, of which some was reasoning.
    pub output: f64,
    pub reasoning: f64,
}

impl Usage {
    pub fn tokens(self) -> f64 {
        self.input + self.output
    }

    /// Gives `count` lone requests the prompt cache that they would have had for their `shared`
    /// text. The first fares as the `batch` did, and the others find it cached.
    fn with_cache(self, batch: Usage, shared: f64, count: f64, price: Option<Price>) -> Self {
        let cacheable = match batch.cached + batch.written {
            0.0 => {
                if is_cached(shared, price) {
                    shared
                } else {
                    0.0
                }
            }
            // The rest is the error of our estimate, which must not pass for a saving.
            seen if seen > 0.75 * shared => shared,
            seen => seen,
        };
        let first = count.min(1.0) * cacheable / (batch.cached + batch.written).max(1.0);
        Self {
            cached: first * batch.cached + (count - 1.0).max(0.0) * cacheable,
            written: first * batch.written,
            ..self
        }
    }

    pub fn usd(self, price: Price) -> f64 {
        let fresh = (self.input - self.cached - self.written).max(0.0);
        let input =
            fresh * price.input + self.cached * price.cached() + self.written * price.written();
        (input + self.output * price.output) / 1e6
    }
}

/// Whether a provider with this price will serve so many `shared` tokens from its cache.
fn is_cached(shared: f64, price: Option<Price>) -> bool {
    shared >= CACHEABLE_TOKENS && price.is_some_and(|price| price.cached() < price.input)
}

/// What is known of some tasks before they are sent, in tokens.
#[derive(Debug, Clone, Copy)]
pub struct Outlook {
    pub tasks: f64,
    /// The tasks' own text, together.
    pub text: f64,
    /// What a lone request carries besides its task, and what a batch carries besides its tasks.
    pub lone_frame: f64,
    pub batch_frame: f64,
    pub answer: f64,
}

impl Outlook {
    /// The usage to expect of one request each, once the cache is warm.
    pub fn alone(self, price: Option<Price>) -> Usage {
        let cached =
            if is_cached(self.lone_frame, price) { self.tasks * self.lone_frame } else { 0.0 };
        Usage {
            input: self.tasks * self.lone_frame + self.text,
            cached,
            output: self.tasks * self.answer,
            ..Usage::default()
        }
    }

    pub fn consolidated(self, price: Option<Price>) -> Usage {
        Usage {
            input: self.batch_frame + self.tasks * TAGS + self.text,
            cached: if is_cached(self.lone_frame, price) { self.lone_frame } else { 0.0 },
            output: self.tasks * (self.answer + TAGS),
            ..Usage::default()
        }
    }

    /// Whether one request costs less than many: in money, or in tokens if no price is known.
    pub fn pays(self, price: Option<Price>) -> bool {
        let priced = price.filter(|price| price.input + price.output > 0.0);
        let cost = |usage: Usage| priced.map_or(usage.tokens(), |price| usage.usd(price));
        cost(self.consolidated(price)) < cost(self.alone(price))
    }
}

/// Estimates of the parts of a consolidated request and its reply.
#[derive(Debug, Clone, Default)]
pub struct Anatomy {
    /// All that was sent.
    pub request: Estimate,
    /// What a lone request would carry besides its task.
    pub shared: Estimate,
    /// All that came back.
    pub reply: Estimate,
    /// The text of each task that was answered, and its answer.
    pub answered: Vec<(Estimate, Estimate)>,
}

impl Anatomy {
    /// What the answered tasks would have used alone, scaled to what the request `used`.
    pub fn alone(&self, used: Usage, price: Option<Price>) -> Usage {
        let (input, output) = self.scales(used);
        // Output far above the reply's length is reasoning that the provider did not itemise.
        let output = if output.ascii > 2.0 * input.ascii { input } else { output };
        let reasoning = (used.output - output.apply(self.reply + END_OF_REPLY)).max(0.0);

        let count = self.answered.len() as f64;
        let prompts: Estimate = self.answered.iter().map(|(prompt, _)| *prompt).sum();
        let answers: Estimate = self.answered.iter().map(|(_, answer)| *answer).sum();
        let shared = input.apply(self.shared);
        let alone = Usage {
            input: count * shared + input.apply(prompts),
            // Alone, the tasks would have reasoned at least as much between them.
            output: output.apply(answers)
                + count * output.apply(END_OF_REPLY)
                + reasoning * count.min(1.0),
            ..Usage::default()
        };
        alone.with_cache(used, shared, count, price)
    }

    /// A request is mostly prose and its reply mostly tags, and the two ways of counting differ on
    /// those. So the provider's way is the blend that explains both totals with one scale.
    fn scales(&self, used: Usage) -> (Scale, Scale) {
        let fit = |step: u8| {
            let lean = f64::from(step) / 10.0;
            (
                Scale::fit(self.request, lean, used.input),
                Scale::fit(self.reply + END_OF_REPLY, lean, used.output - used.reasoning),
            )
        };
        let misfit = |(input, output): &(Scale, Scale)| {
            let disagreement = (output.ascii / input.ascii).clamp(0.5, 2.0).ln();
            disagreement.powi(2) + input.ascii.ln().powi(2) / 4.0
        };
        (0..=10).map(fit).min_by(|a, b| misfit(a).total_cmp(&misfit(b))).unwrap_or_else(|| fit(0))
    }
}

/// Turns estimates into a provider's tokens.
#[derive(Debug, Clone, Copy)]
struct Scale {
    lean: f64,
    ascii: f64,
    other: f64,
}

impl Scale {
    /// The scale at which `estimate` comes to `reported`. The less certain part moves more.
    fn fit(estimate: Estimate, lean: f64, reported: f64) -> Self {
        let count = estimate.blend(lean);
        if count.total() <= 0.0 {
            return Self { lean, ascii: 1.0, other: 1.0 };
        }
        let step = (reported - count.total()) / (count.ascii + OTHER_DOUBT * count.other);
        let even = reported.max(0.0) / count.total();
        match (1.0 + step, 1.0 + OTHER_DOUBT * step) {
            (ascii, other) if count.other > 0.0 && (0.2..5.0).contains(&other) => {
                Self { lean, ascii, other }
            }
            _ => Self { lean, ascii: even, other: even },
        }
    }

    fn apply(self, estimate: Estimate) -> f64 {
        let count = estimate.blend(self.lean);
        self.ascii * count.ascii + self.other * count.other
    }
}

/// What some tasks took, and what batching saved them. Savings can be negative.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bill {
    pub requests: f64,
    pub requests_saved: f64,
    pub tokens: f64,
    pub tokens_saved: f64,
    pub usd: f64,
    pub usd_saved: f64,
    /// Tokens whose price is unknown, and so missing from the dollars.
    pub unpriced: f64,
}

impl Bill {
    /// The bill of one request that `used` so much, in place of `requests` that would have used `alone`.
    pub fn new(used: Usage, alone: Usage, requests: f64, price: Option<Price>) -> Self {
        Self {
            requests: 1.0,
            requests_saved: requests - 1.0,
            tokens: used.tokens(),
            tokens_saved: alone.tokens() - used.tokens(),
            usd: price.map_or(0.0, |price| used.usd(price)),
            usd_saved: price.map_or(0.0, |price| alone.usd(price) - used.usd(price)),
            unpriced: if price.is_some() { 0.0 } else { used.tokens() },
        }
    }

    pub fn times(self, factor: f64) -> Self {
        Self::from_figures(self.figures().map(|figure| figure * factor))
    }

    /// In the order in which they are stored, so a new one comes last.
    pub fn figures(self) -> [f64; 7] {
        let Self { requests, requests_saved, tokens, tokens_saved, usd, usd_saved, unpriced } =
            self;
        [requests, requests_saved, tokens, tokens_saved, usd, usd_saved, unpriced]
    }

    pub fn from_figures(figures: [f64; 7]) -> Self {
        let [requests, requests_saved, tokens, tokens_saved, usd, usd_saved, unpriced] = figures;
        Self { requests, requests_saved, tokens, tokens_saved, usd, usd_saved, unpriced }
    }
}

impl AddAssign for Bill {
    fn add_assign(&mut self, more: Self) {
        let (a, b) = (self.figures(), more.figures());
        *self = Self::from_figures(std::array::from_fn(|at| a[at] + b[at]));
    }
}

impl Sum for Bill {
    fn sum<I: Iterator<Item = Self>>(bills: I) -> Self {
        let mut total = Self::default();
        bills.for_each(|bill| total += bill);
        total
    }
}

/// A bill, under the names of the monitor's metrics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Savings {
    pub requests_total: i64,
    pub requests_saved: i64,
    pub total_tokens: i64,
    pub tokens_saved_via_batching: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_savings_usd: Option<f64>,
}

impl From<Bill> for Savings {
    fn from(bill: Bill) -> Self {
        let usd = |usd: f64| {
            (bill.unpriced == 0.0 && bill.tokens > 0.0).then(|| (usd * 1e8).round() / 1e8)
        };
        Self {
            // Part of a request still took a request.
            requests_total: (bill.requests - 1e-6).ceil() as i64,
            requests_saved: bill.requests_saved.round() as i64,
            total_tokens: bill.tokens.round() as i64,
            tokens_saved_via_batching: bill.tokens_saved.round() as i64,
            estimated_cost_usd: usd(bill.usd),
            estimated_savings_usd: usd(bill.usd_saved),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::policy::tokens::Count;

    /// ASCII text of so many tokens by pieces, and so many by length.
    fn text(pieces: f64, length: f64) -> Estimate {
        Estimate {
            pieces: Count { ascii: pieces, other: 0.0 },
            length: Count { ascii: length, other: 0.0 },
        }
    }

    fn ten_tasks(shared: Estimate) -> Anatomy {
        Anatomy {
            request: shared + text(200.0, 150.0) + text(200.0, 200.0),
            shared,
            reply: text(119.0, 80.0),
            answered: vec![(text(20.0, 20.0), text(2.0, 2.0)); 10],
        }
    }

    fn used(input: f64, output: f64) -> Usage {
        Usage { input, output, ..Usage::default() }
    }

    #[test]
    fn the_baseline_follows_however_the_provider_counts() {
        let anatomy = ten_tasks(text(400.0, 500.0));
        for (usage, truth) in [
            (used(800.0, 120.0), 4_230.0),
            (used(850.0, 80.0), 5_220.0),
            (used(1_700.0, 160.0), 10_440.0),
        ] {
            let alone = anatomy.alone(usage, None).tokens();
            assert!((alone / truth - 1.0).abs() < 0.01, "{alone} against {truth}");
        }
    }

    #[test]
    fn nothing_shared_is_a_loss() {
        assert!(ten_tasks(MESSAGE_FRAME).alone(used(405.0, 120.0), None).tokens() < 525.0);
    }

    #[test]
    fn a_costly_script_is_not_blamed_on_the_wrapper() {
        let alone = ten_tasks(Estimate::of(&"я".repeat(1_000))).alone(used(1_400.0, 120.0), None);
        assert!((alone.input / 10_200.0 - 1.0).abs() < 0.05, "{alone:?}");
    }

    #[test]
    fn hidden_reasoning_is_neither_a_saving_nor_a_loss() {
        let anatomy = ten_tasks(text(400.0, 500.0));
        let saved = |output| anatomy.alone(used(800.0, output), None).tokens() - 800.0 - output;
        assert_eq!(saved(3_120.0), saved(120.0));
    }

    const PRICE: Price =
        Price { input: 1.0, cached_input: Some(0.1), cache_write: Some(1.25), output: 5.0 };

    #[test]
    fn the_baseline_gets_the_cache_discount_too() {
        let used = Usage { cached: 4_000.0, ..used(4_400.0, 120.0) };
        let alone = ten_tasks(text(4_000.0, 5_000.0)).alone(used, Some(PRICE));
        assert_eq!((alone.cached, alone.input), (40_000.0, 40_200.0));
    }

    #[test]
    fn consolidating_pays_only_for_enough_shared_text_at_its_real_price() {
        let outlook = |shared: f64| Outlook {
            tasks: 10.0,
            text: 200.0,
            lone_frame: shared,
            batch_frame: shared + 100.0,
            answer: 2.0,
        };
        assert!(!outlook(10.0).pays(None) && outlook(50.0).pays(None));
        assert!(!outlook(50.0).pays(Some(PRICE)) && outlook(500.0).pays(Some(PRICE)));
        assert!(!outlook(1_100.0).pays(Some(Price { cached_input: Some(0.02), ..PRICE })));
    }

    #[test]
    fn cached_and_written_tokens_have_their_own_prices() {
        let usage = Usage { input: 4e6, cached: 1e6, written: 2e6, output: 1e6, reasoning: 0.0 };
        assert!((usage.usd(PRICE) - 8.6).abs() < 1e-9);
    }
}
