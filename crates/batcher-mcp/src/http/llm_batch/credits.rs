//! The `credits` event: what the provider behind us allows, in the protocol's unit.
//!
//! Providers ration requests and tokens, not credits. The batch at hand gives the rate of exchange.

use llm_batcher_core::internal::{Allowance, CHARACTERS_PER_CREDIT, Engine, RateCost};
use serde_json::{Map, Value, json};

/// Stand in for usage until the provider has reported it.
const CHARACTERS_PER_TOKEN: f64 = 4.0;
const TOKENS_PER_ANSWER: f64 = 64.0;

/// What a batch takes.
pub struct Demand(RateCost);

impl Demand {
    pub fn of<'a>(prompts: impl Iterator<Item = &'a str>) -> Self {
        let per_credit = CHARACTERS_PER_CREDIT as usize;
        let mut lengths: Vec<usize> = prompts.map(|prompt| prompt.chars().count()).collect();
        if lengths.is_empty() {
            lengths.push(per_credit);
        }
        let requests = lengths.len() as f64;
        let credits = lengths.iter().map(|length| length.div_ceil(per_credit));
        Self(RateCost {
            requests,
            input: lengths.iter().sum::<usize>() as f64 / CHARACTERS_PER_TOKEN,
            output: requests * TOKENS_PER_ANSWER,
            credits: credits.sum::<usize>() as f64,
        })
    }

    /// Corrects the estimate to the `tokens` that the batch did take.
    pub fn took(&mut self, tokens: f64) {
        self.0.input = self.0.input.min(tokens);
        self.0.output = tokens - self.0.input;
    }

    pub fn credits(&self) -> f64 {
        self.0.credits
    }

    /// The event, with `owed` credits counted as spent already.
    pub async fn event(&self, engine: &Engine, owed: f64) -> Value {
        let RateCost { requests, input, output, credits } = self.0;
        let [requests, input, output] = [requests, input, output].map(|total| total / credits);
        let unit = RateCost { requests, input, output, credits: 1.0 };
        // Without a provider there are no limits, and each request's error says what is wrong.
        let Allowance { available, max, per_second, next_at } =
            engine.allowance(unit).await.unwrap_or_default();
        let figures = [
            ("available", available.map(|available| (available - owed).max(0.0))),
            // Any one request can go, if it waits long enough.
            ("max", max.map(|max| max.ceil().max(1.0))),
            ("refreshRate", per_second.map(|rate| rate.max(0.001))),
            ("nextAvailableAt", next_at.map(|at| at as f64)),
        ];
        let known =
            figures.into_iter().filter_map(|(name, figure)| Some((name.into(), tidy(figure?))));
        json!({"type": "credits", "credits": known.collect::<Map<_, _>>()})
    }
}

/// Fractions stay, because a client of a slow provider would lose most of a credit to each rounding.
fn tidy(figure: f64) -> Value {
    match (figure * 1e3).round() / 1e3 {
        whole if whole.fract() == 0.0 => json!(whole as i64),
        fraction => json!(fraction),
    }
}
