//! What a model costs, from the configuration or from the price table.

use serde::{Deserialize, Serialize};

/// Tokens are priced in US dollars per million.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub cached_input: Option<f64>,
    pub cache_write: Option<f64>,
    pub output: f64,
    pub step: Option<PriceStep>,
    /// How many times as much the priority tier costs.
    pub priority: Option<f64>,
    /// Dollars for 1,000 web searches.
    pub searches: Option<f64>,
}

/// The prices of every token of a request whose input is longer than `above_tokens`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PriceStep {
    pub above_tokens: u32,
    pub input: f64,
    pub output: f64,
}

impl Price {
    pub fn cached(&self) -> f64 {
        self.cached_input.unwrap_or(self.input)
    }

    pub fn written(&self) -> f64 {
        self.cache_write.unwrap_or(self.input)
    }

    pub fn is_free(&self) -> bool {
        self.input + self.output == 0.0
    }

    /// The flat price of a request with so many `tokens` of input. The cache's prices rise with the input's.
    pub fn for_input(self, tokens: f64) -> Self {
        let flat = Self { step: None, ..self };
        match self.step {
            Some(PriceStep { above_tokens, input, output }) if tokens > above_tokens.into() => {
                let rise = if self.input > 0.0 { input / self.input } else { 1.0 };
                Self { input, output, ..flat.times(rise) }
            }
            _ => flat,
        }
    }

    /// With every token at `factor` times its price.
    pub fn times(self, factor: f64) -> Self {
        let step = |step: PriceStep| PriceStep {
            input: step.input * factor,
            output: step.output * factor,
            ..step
        };
        Self {
            input: self.input * factor,
            cached_input: self.cached_input.map(|usd| usd * factor),
            cache_write: self.cache_write.map(|usd| usd * factor),
            output: self.output * factor,
            step: self.step.map(step),
            ..self
        }
    }

    pub(super) fn is_sound(self) -> bool {
        let long = self.for_input(f64::MAX);
        let tokens =
            [self.input, self.cached(), self.written(), self.output, long.input, long.output];
        tokens.into_iter().chain(self.priority).chain(self.searches).all(|figure| figure >= 0.0)
    }
}
