//! What requests cost, and what they saved.

use derive_more::{Add, AddAssign, Mul, Sub, Sum};
use llm_batcher_base::config::Price;
use llm_batcher_base::job::{DedupeSavings, Savings};
use serde::{Deserialize, Serialize};

use crate::policy::spending::Amount;
use crate::policy::usage::Usage;

/// What some tasks took, and what batching saved them. Savings can be negative.
#[serde_with::apply(f64 => #[serde(skip_serializing_if = "is_zero")])]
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
    /// What the tasks that a classifier answered would have taken. That is no part of `tokens_saved`.
    pub classifier_tokens: f64,
}

fn is_zero(figure: &f64) -> bool {
    *figure == 0.0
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

    /// The bill of a request that would have been the same without batching.
    pub fn without_saving(used: Usage, price: Option<Price>) -> Self {
        Self::new(used, used, 1.0, price)
    }

    /// The bill of a request that would not have been made without batching, and so is all loss.
    pub fn overhead(used: Usage, price: Option<Price>) -> Self {
        Self::new(used, Usage::default(), 0.0, price)
    }

    /// The bill of a task that was not asked, and would have `used` so much.
    pub fn of_repeat(used: Usage, price: Option<Price>) -> Self {
        let repeat_usd = price.map_or(0.0, |price| used.usd(price));
        Self { repeats: 1.0, repeat_tokens: used.tokens(), repeat_usd, ..Self::default() }
    }

    /// The bill of a task that a classifier answered, and that would have `used` so much alone.
    pub fn of_classifier(used: Usage, price: Option<Price>) -> Self {
        let usd_saved = price.map_or(0.0, |price| used.usd(price));
        Self { requests_saved: 1.0, usd_saved, classifier_tokens: used.tokens(), ..Self::default() }
    }

    /// What its tasks would have cost alone.
    pub fn usd_alone(self) -> f64 {
        self.usd + self.discount_usd + self.usd_saved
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

    /// Marks this as an estimate, of a request that may have taken as much as `most`.
    pub fn with_unconfirmed(self, most: Amount) -> Self {
        Self {
            unconfirmed_tokens: (most.tokens - self.tokens).max(0.0),
            unconfirmed_usd: (most.usd - self.usd).max(0.0),
            ..self
        }
    }

    /// In the order in which they are stored, so a new one comes last.
    pub fn figures(self) -> [f64; 14] {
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
            self.classifier_tokens,
        ]
    }

    pub fn from_figures(figures: [f64; 14]) -> Self {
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
            classifier_tokens: next(),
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
            tokens_saved_via_classifier: Some(bill.classifier_tokens.round() as i64)
                .filter(|it| *it > 0),
            estimated_cost_usd: usd(bill.usd),
            estimated_savings_usd: usd(bill.usd_saved),
            tier_savings_usd: usd(bill.discount_usd).filter(|usd| *usd > 0.0),
            dedupe: (bill.repeats > 0.0).then_some(dedupe),
        }
    }
}
