//! What requests used, what that cost, and what it saved.

use derive_more::{Add, AddAssign, Mul, Sub, Sum};
use llm_batcher_base::config::Price;
pub use llm_batcher_base::job::{DedupeSavings, Savings};
use serde::{Deserialize, Serialize};

use super::spending::Amount;
use super::tokens::Estimate;

/// Tokens that the chat format adds to each message.
pub const MESSAGE_FRAME: Estimate = Estimate::special(5.0);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Add, Mul, Sum)]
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

    /// The same request, as the one that writes the cache.
    pub fn cold(self) -> Self {
        Self { cached: 0.0, written: self.cached + self.written, ..self }
    }

    /// As one request.
    pub fn usd(self, price: Price) -> f64 {
        let price = price.for_input(self.input);
        let fresh = (self.input - self.cached - self.written).max(0.0);
        let input =
            fresh * price.input + self.cached * price.cached() + self.written * price.written();
        (input + self.output * price.output) / 1e6
    }
}

/// How a provider charges.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tariff {
    pub price: Option<Price>,
    /// The shortest prefix that it caches, in tokens.
    pub cache_minimum: f64,
}

impl Tariff {
    /// Whether a prefix of so many `tokens` may be cheaper the second time.
    pub fn may_discount(self, tokens: f64) -> bool {
        tokens >= self.cache_minimum && self.price.is_none_or(|price| price.cached() < price.input)
    }

    /// The tokens of a prefix that are known to be cheaper the second time.
    pub fn discounted(self, tokens: f64) -> f64 {
        if self.price.is_some() && self.may_discount(tokens) { tokens } else { 0.0 }
    }

    /// In money; or in tokens, where those are free or have no known price.
    pub fn cost(self, usage: Usage) -> f64 {
        let priced = self.price.filter(|price| !price.is_free());
        priced.map_or(usage.tokens(), |price| usage.usd(price))
    }
}

/// What some tasks took, and what batching saved them. Savings can be negative.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[derive(Serialize, Deserialize, Add, AddAssign, Sub, Mul, Sum)]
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
    /// Tasks that took the answer of an equal one, and what asking them again would have taken.
    pub repeats: f64,
    pub repeat_tokens: f64,
    pub repeat_usd: f64,
    /// What a cheaper tier took off `usd`. The other savings are at the standard price.
    pub discount_usd: f64,
    /// What requests that were hung up on may have taken beyond their estimates. It is in no other figure,
    /// but counts against caps and budgets.
    pub unconfirmed_tokens: f64,
    pub unconfirmed_usd: f64,
}

impl Bill {
    /// The bill of one request that `used` so much, in place of `requests` that would have used `alone`.
    pub fn new(used: Usage, alone: Usage, requests: f64, price: Option<Price>) -> Self {
        let alone_usd = |price: Price| alone.usd(price.for_input(alone.input / requests.max(1.0)));
        Self {
            requests: 1.0,
            requests_saved: requests - 1.0,
            tokens: used.tokens(),
            tokens_saved: alone.tokens() - used.tokens(),
            usd: price.map_or(0.0, |price| used.usd(price)),
            usd_saved: price.map_or(0.0, |price| alone_usd(price) - used.usd(price)),
            unpriced: if price.is_some() { 0.0 } else { used.tokens() },
            ..Self::default()
        }
    }

    /// The bill of a task that was not asked, and would have `used` so much.
    pub fn of_repeat(used: Usage, price: Option<Price>) -> Self {
        let repeat_usd = price.map_or(0.0, |price| used.usd(price));
        Self { repeats: 1.0, repeat_tokens: used.tokens(), repeat_usd, ..Self::default() }
    }

    /// The same with this `share` taken off its cost.
    pub fn discounted(self, share: f64) -> Self {
        Self { usd: self.usd * (1.0 - share), discount_usd: self.usd * share, ..self }
    }

    /// The same with an `extra` charge, which saves nothing.
    pub fn with_extra(self, extra: Amount) -> Self {
        let unpriced = if self.unpriced > 0.0 { self.unpriced + extra.tokens } else { 0.0 };
        Self { tokens: self.tokens + extra.tokens, usd: self.usd + extra.usd, unpriced, ..self }
    }

    /// The same as an estimate of a request that may have taken as much as `most`.
    pub fn at_most(self, most: Amount) -> Self {
        Self {
            unconfirmed_tokens: (most.tokens - self.tokens).max(0.0),
            unconfirmed_usd: (most.usd - self.usd).max(0.0),
            ..self
        }
    }

    /// In the order in which they are stored, so a new one comes last.
    pub fn figures(self) -> [f64; 13] {
        [
            self.requests,
            self.requests_saved,
            self.tokens,
            self.tokens_saved,
            self.usd,
            self.usd_saved,
            self.unpriced,
            self.repeats,
            self.repeat_tokens,
            self.repeat_usd,
            self.discount_usd,
            self.unconfirmed_tokens,
            self.unconfirmed_usd,
        ]
    }

    pub fn from_figures(figures: [f64; 13]) -> Self {
        let mut figures = figures.into_iter();
        let mut next = || figures.next().unwrap_or_default();
        Self {
            requests: next(),
            requests_saved: next(),
            tokens: next(),
            tokens_saved: next(),
            usd: next(),
            usd_saved: next(),
            unpriced: next(),
            repeats: next(),
            repeat_tokens: next(),
            repeat_usd: next(),
            discount_usd: next(),
            unconfirmed_tokens: next(),
            unconfirmed_usd: next(),
        }
    }
}

/// Dollars as they are shown.
pub fn rounded(usd: f64) -> f64 {
    (usd * 1e8).round() / 1e8
}

impl From<Bill> for Savings {
    fn from(bill: Bill) -> Self {
        let usd = |usd: f64| (bill.unpriced == 0.0 && bill.tokens > 0.0).then(|| rounded(usd));
        let dedupe = DedupeSavings {
            deduplicated_tasks: bill.repeats.round() as i64,
            tokens_saved_via_dedupe: bill.repeat_tokens.round() as i64,
            dedupe_savings_usd: (bill.repeat_usd > 0.0).then(|| rounded(bill.repeat_usd)),
        };
        Self {
            // Part of a request still took a request.
            requests_total: (bill.requests - 1e-6).ceil() as i64,
            requests_saved: bill.requests_saved.round() as i64,
            total_tokens: bill.tokens.round() as i64,
            tokens_saved_via_batching: bill.tokens_saved.round() as i64,
            estimated_cost_usd: usd(bill.usd),
            estimated_savings_usd: usd(bill.usd_saved),
            tier_savings_usd: usd(bill.discount_usd).filter(|usd| *usd > 0.0),
            dedupe: (bill.repeats > 0.0).then_some(dedupe),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRICE: Price = Price {
        input: 1.0,
        cached_input: Some(0.1),
        cache_write: Some(1.25),
        output: 5.0,
        step: None,
        priority: None,
        searches: None,
    };

    #[test]
    fn cached_and_written_tokens_have_their_own_prices() {
        let usage = Usage { input: 4e6, cached: 1e6, written: 2e6, output: 1e6, reasoning: 0.0 };
        assert!((usage.usd(PRICE) - 8.6).abs() < 1e-9);
    }
}
