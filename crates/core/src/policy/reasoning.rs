//! How much of a request's output cap to leave for hidden reasoning.
//!
//! Providers count reasoning inside the cap, and bill a reply that it cuts off. Room that is not used
//! costs nothing but some rate limit, so it is generous, and grows in a few large steps.

use serde::{Deserialize, Serialize};

/// After a cut-off, the model is taken to need twice the cap, and at least this. Recorded replies
/// of GPT-5 took up to 1,600 tokens.
const LEAST_AFTER_CUT_OFF: f64 = 2_048.0;
/// The room is this many times the recent peak, and this much more.
const FACTOR: f64 = 2.0;
const MARGIN: f64 = 512.0;
/// Each reply moves the peak this far down towards itself, so that a rare long one is remembered.
const DECAY: f64 = 0.02;

/// What one reply spent on reasoning.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Spent {
    pub tokens: f64,
    /// It left the answer too little of the cap.
    pub cut_off: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reasoning {
    /// Near the most that a request has lately needed.
    peak: f64,
    /// What the last request used.
    last: f64,
    /// The last request was cut off.
    is_short: bool,
}

impl Reasoning {
    /// Of a model that has not been seen to reason.
    pub const NONE: Self = Self { peak: 0.0, last: 0.0, is_short: false };

    pub fn observe(&mut self, Spent { tokens, cut_off }: Spent) {
        let needed = if cut_off { (2.0 * tokens).max(LEAST_AFTER_CUT_OFF) } else { tokens };
        self.peak = needed.max(self.peak + DECAY * (needed - self.peak)).floor();
        (self.last, self.is_short) = (tokens.round(), cut_off);
    }

    /// The room to add to a request's cap.
    pub fn room(self) -> u32 {
        if self.peak > 0.0 { (FACTOR * self.peak + MARGIN) as u32 } else { 0 }
    }

    /// What the next request will probably use.
    pub fn expected(self) -> u32 {
        self.last as u32
    }

    /// Whether batches should go one at a time, since the room may still be too small.
    pub fn is_wary(self) -> bool {
        self.is_short
    }
}
