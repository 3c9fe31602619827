//! How a reply's output divides between reasoning and the answer.

use crate::policy::packing::OutputCap;
use crate::policy::reasoning::Spent;
use crate::policy::tokens::Estimate;
use crate::policy::usage::Usage;

/// Output beyond this many times the answer's estimate, and this much more, cannot be the answer's.
const HIDDEN_FACTOR: f64 = 3.0;
const HIDDEN_MARGIN: f64 = 48.0;

#[derive(Debug)]
pub(super) struct Output {
    /// The reply, less any reasoning in it.
    pub answer: Estimate,
    pub used: Usage,
    /// The reply showed reasoning, or nothing at all.
    pub shows_reasoning: bool,
    pub is_cut_off: bool,
}

impl Output {
    pub fn reasoning(&self, cap: OutputCap) -> Spent {
        let answer = f64::from(self.answer.at_most());
        // A provider that reports no usage has still used the whole cap.
        let output = match self.is_cut_off && self.shows_reasoning {
            true => self.used.output.max(cap.total.into()),
            false => self.used.output,
        };
        let is_hidden = output > HIDDEN_FACTOR * answer + HIDDEN_MARGIN;
        let tokens = match self.used.reasoning {
            itemised if itemised > 0.0 => itemised,
            _ if self.shows_reasoning || is_hidden => (output - answer).max(0.0),
            _ => 0.0,
        };
        Spent { tokens, cut_off: self.is_cut_off && tokens > f64::from(cap.total - cap.answers) }
    }

    /// Whether the answer took room that was meant for reasoning, and so passed its caller's bound.
    pub fn overruns(&self, cap: OutputCap) -> bool {
        cap.is_bound && cap.total > cap.answers && self.answer.at_least() > f64::from(cap.answers)
    }
}
