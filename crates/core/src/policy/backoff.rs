//! Waits that grow with each failure in a row.

use llm_batcher_base::time::Millis;

pub struct Backoff {
    pub first: Millis,
    pub factor: f64,
    pub longest: Millis,
}

impl Backoff {
    /// The wait that follows so many `earlier` ones.
    pub fn after(&self, earlier: u32) -> Millis {
        ((self.first as f64 * self.factor.powf(earlier.into())) as Millis).min(self.longest)
    }
}
