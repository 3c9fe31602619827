//! The tokens that a request uses, and their prices.

use derive_more::{Add, Mul, Sum};
use llm_batcher_base::config::Price;
use serde::{Deserialize, Serialize};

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
pub struct PriceList {
    pub price: Option<Price>,
    /// The shortest prefix that it caches, in tokens.
    pub cache_minimum: f64,
}

impl PriceList {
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

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const PRICE: Price = Price {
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
