//! The most that a request can cost, against what is left of a cap or a budget.

use llm_batcher_base::config::Price;
use serde::{Deserialize, Serialize};

/// The most that today's large models write when they are given no cap.
pub const LONGEST_OUTPUT: u32 = 128_000;
/// Writing to Anthropic's cache for an hour costs this many times the input's price.
pub const HOUR_CACHE_FACTOR: f64 = 2.0;
const USUAL_PRIORITY_FACTOR: f64 = 2.0;
const ULTRAFAST_FACTOR: f64 = 6.0;
/// A provider's own tools have no bound. We allow for so many readings of the whole context, and so much in fees.
const TOOL_ROUNDS: f64 = 4.0;
const TOOL_FEES_USD: f64 = 10.0;

/// Tokens, and their price.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub tokens: f64,
    pub usd: f64,
}

/// A provider's `service_tier` for a live request, the cheapest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Flex,
    #[default]
    Standard,
    /// Also Anthropic's fast mode.
    Priority,
    Ultrafast,
}

impl Service {
    pub fn named(name: &str) -> Self {
        match name {
            "flex" => Self::Flex,
            "priority" | "fast" => Self::Priority,
            "ultrafast" => Self::Ultrafast,
            _ => Self::Standard,
        }
    }

    /// How many times the `price` it costs. A discount is counted apart, as a saving.
    pub fn premium(self, price: Price) -> f64 {
        match self {
            Self::Flex | Self::Standard => 1.0,
            Self::Priority => price.priority.unwrap_or(USUAL_PRIORITY_FACTOR),
            Self::Ultrafast => ULTRAFAST_FACTOR,
        }
    }
}

/// The part of a request whose cost only its reply can tell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    #[default]
    Nothing,
    /// Such as a PDF, or a file at a URL.
    Input,
    /// Those that the provider runs, such as a search.
    Tools,
}

/// What a body asks for, besides its text and its cap, that adds to its cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Demands {
    /// Its `n`. Each choice has the whole output cap.
    pub choices: u32,
    /// An output cap that takes the place of ours.
    pub fixed_cap: u32,
    /// What its pictures can take beyond what is planned for them.
    pub picture_tokens: u32,
    pub service: Service,
    pub caches_for_an_hour: bool,
    pub unknown: Unknown,
}

impl Demands {
    /// Those of a body that has both.
    pub fn and(self, more: Self) -> Self {
        Self {
            choices: self.choices.max(more.choices),
            fixed_cap: self.fixed_cap.max(more.fixed_cap),
            picture_tokens: self.picture_tokens.saturating_add(more.picture_tokens),
            service: self.service.max(more.service),
            caches_for_an_hour: self.caches_for_an_hour || more.caches_for_an_hour,
            unknown: self.unknown.max(more.unknown),
        }
    }

    /// Whether its tokens cost what any other request's do.
    pub fn is_plain(self) -> bool {
        self.service == Service::Standard
            && self.unknown != Unknown::Tools
            && !self.caches_for_an_hour
    }

    pub fn choices(self) -> f64 {
        self.choices.max(1).into()
    }
}

/// Works out the most that requests of one kind can take.
#[derive(Debug, Clone, Copy, Default)]
pub struct WorstCase {
    /// `None` is dearer than any amount.
    pub price: Option<Price>,
    /// Input that a request has beyond what packing counts, such as a schema.
    pub more_input: f64,
    pub demands: Demands,
}

impl WorstCase {
    /// Of a request with so much `input` and this output `cap`. Its input may all be written to the cache.
    pub fn of(self, input: f64, cap: u32) -> Amount {
        let input = self.all_input(input);
        let output = self.demands.choices() * f64::from(cap.max(self.demands.fixed_cap));
        let usd = |(per_input, per_output)| input * per_input + output * per_output;
        Amount { tokens: input + output, usd: self.rates(input).map_or(f64::INFINITY, usd) }
    }

    /// The same with its unknown part at its most, for a model with so many tokens of `context`.
    pub fn with_unknown(self, input: f64, cap: u32, context: u32) -> Amount {
        let context = input.max(context.into());
        match self.demands.unknown {
            Unknown::Nothing => self.of(input, cap),
            Unknown::Input => self.of(context, cap),
            Unknown::Tools => {
                let rounds = self.of(TOOL_ROUNDS * context, cap);
                Amount { usd: rounds.usd + TOOL_FEES_USD, ..rounds }
            }
        }
    }

    fn all_input(self, input: f64) -> f64 {
        input + self.more_input + f64::from(self.demands.picture_tokens)
    }

    /// The most dollars for a token of input, and of output, in a request with so much `input`.
    fn rates(self, input: f64) -> Option<(f64, f64)> {
        let price = self.price?.for_input(input);
        let factor = if self.demands.caches_for_an_hour { HOUR_CACHE_FACTOR } else { 1.0 };
        Some((price.written().max(factor * price.input) / 1e6, price.output / 1e6))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    Tokens,
    Usd,
}

/// What is left of one cap or budget.
#[derive(Debug, Clone, Copy)]
pub struct Funds {
    pub unit: Unit,
    pub left: f64,
    /// The part of it that requests in flight may yet take.
    pub reserved: f64,
    pub worst: WorstCase,
}

impl Funds {
    /// The largest output cap that they pay for besides `input`.
    pub fn output_beside(self, input: u32) -> u32 {
        let (input, demands) = (self.worst.all_input(input.into()), self.worst.demands);
        let rates = match self.unit {
            Unit::Tokens => Some((1.0, 1.0)),
            Unit::Usd => self.worst.rates(input),
        };
        let Some((per_input, per_output)) = rates else { return 0 };
        let left = self.left - self.reserved - input * per_input;
        // Free output makes this infinite, which saturates.
        let cap = (left / per_output / demands.choices()) as u32;
        if cap < demands.fixed_cap { 0 } else { cap }
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::config::PriceStep;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_cap_that_funds_pay_for_is_the_largest_that_fits(
            left in 0.0..2.0, input in 0..200_000u32, choices in 0..5u32, caches_for_an_hour: bool,
        ) {
            let step = Some(PriceStep { above_tokens: 100_000, input: 5.0, output: 25.0 });
            let price = Some(Price { input: 1.0, output: 5.0, step, ..Price::default() });
            let demands = Demands { choices, caches_for_an_hour, ..Demands::default() };
            let worst = WorstCase { price, more_input: 50.0, demands };
            let cap = Funds { unit: Unit::Usd, left, reserved: 0.0, worst }.output_beside(input);
            prop_assert!(cap == 0 || worst.of(input.into(), cap).usd <= left + 1e-12);
            prop_assert!(worst.of(input.into(), cap + 1).usd > left - 1e-12);
        }
    }
}
