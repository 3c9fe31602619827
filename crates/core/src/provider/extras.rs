//! What a provider bills besides the tokens of a reply's usage.

use llm_batcher_base::config::Price;

use crate::policy::spending::HOUR_CACHE_FACTOR;
use crate::policy::usage::Usage;

/// In dollars for 1,000.
const USUAL_WEB_SEARCHES: f64 = 10.0;
const FILE_SEARCHES: f64 = 2.5;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Extras {
    /// Every run of a model for this request. Empty if the usage tells all.
    pub runs: Vec<ModelRun>,
    pub web_searches: f64,
    pub file_searches: f64,
    /// The whole cost in dollars, where the provider states it.
    pub stated_usd: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ModelRun {
    /// If it may be another than the request's.
    pub model: Option<String>,
    pub usage: Usage,
    /// The part of what it wrote to the cache that is kept for an hour.
    pub written_for_an_hour: f64,
}

impl Extras {
    pub fn fees_usd(&self, price: Price) -> f64 {
        let web = self.web_searches * price.searches.unwrap_or(USUAL_WEB_SEARCHES);
        (web + self.file_searches * FILE_SEARCHES) / 1e3
    }
}

impl ModelRun {
    pub fn of(usage: Usage) -> Self {
        Self { usage, ..Self::default() }
    }

    pub fn usd(&self, price: Price) -> f64 {
        let price = price.for_input(self.usage.input);
        let surcharge = (HOUR_CACHE_FACTOR * price.input - price.written()).max(0.0);
        self.usage.usd(price) + self.written_for_an_hour * surcharge / 1e6
    }
}
