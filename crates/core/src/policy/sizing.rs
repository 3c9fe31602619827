//! How large a batch a model can keep the format of, and how long its answers run.
//!
//! Sizes fall fast and rise slowly: too small a batch loses a saving, too large a one wastes a request.

use serde::{Deserialize, Serialize};

/// Bad replies in a row that halve the size.
const STRIKES: u32 = 3;
/// Tasks that must go well before a larger size is tried. It doubles with each try that fails.
const PATIENCE: u32 = 50;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sizing {
    limit: Option<u32>,
    strikes: u32,
    /// The limit has changed, and no batch of its size has gone well since.
    untried: bool,
    /// The limit to return to if the larger one that is being tried fails.
    fallback: Option<u32>,
    failed_tries: u32,
    good_tasks: u32,
    /// Near the most output that a task has lately used.
    output: Option<f64>,
}

impl Sizing {
    pub fn limit(&self, max_tasks: u32) -> u32 {
        self.limit.map_or(max_tasks, |limit| limit.min(max_tasks))
    }

    /// Whether batches should go one at a time, since the next may well be wasted too.
    pub fn is_wary(&self) -> bool {
        self.untried || self.strikes >= STRIKES - 1
    }

    /// Learns from a reply to so many `tasks`, of which so many `failed` in form or were cut off.
    pub fn observe(&mut self, tasks: u32, failed: u32, max_tasks: u32) {
        let limit = self.limit(max_tasks);
        // Larger batches left before the limit fell. Smaller ones are retries of awkward tasks.
        if tasks > limit || tasks <= limit / 2 {
            return;
        }
        if tasks > 1 && failed * 3 >= tasks {
            return self.strike(tasks);
        }
        (self.strikes, self.untried, self.fallback) = (0, false, None);
        self.good_tasks = if limit < max_tasks { self.good_tasks + tasks - failed } else { 0 };
        if self.good_tasks >= PATIENCE << self.failed_tries.min(6) {
            let larger = limit + (limit / 2).max(1);
            (self.limit, self.fallback) = ((larger < max_tasks).then_some(larger), Some(limit));
            (self.untried, self.good_tasks) = (true, 0);
        }
    }

    fn strike(&mut self, tasks: u32) {
        (self.strikes, self.good_tasks) = (self.strikes + 1, 0);
        self.failed_tries += u32::from(self.fallback.is_some());
        if let Some(limit) = self.fallback.take().or((self.strikes >= STRIKES).then_some(tasks / 2))
        {
            (self.limit, self.strikes, self.untried) = (Some(limit), 0, true);
        }
    }

    /// Learns that a task used about so many `tokens` of output, less any reasoning.
    pub fn observe_output(&mut self, tokens: f64) {
        self.output = Some(
            self.output.map_or(tokens, |before| tokens.max(0.7 * before + 0.3 * tokens)).round(),
        );
    }

    pub fn output(&self) -> Option<f64> {
        self.output
    }

    pub fn warning(&self, max_tasks: u32) -> Option<String> {
        let limit = self.limit(max_tasks);
        (limit < max_tasks).then(|| {
            format!(
                "replies to larger batches kept failing or being cut off, so batches with these \
                 instructions hold {limit} in place of {max_tasks} for now; a stronger model, or a \
                 higher `maxOutputTokens`, would save more"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of `requests` full batches to a model that fails above `able`.
    fn sizes(sizing: &mut Sizing, able: u32, requests: usize) -> Vec<u32> {
        let mut send = || {
            let size = sizing.limit(10);
            sizing.observe(size, if size > able { size } else { 0 }, 10);
            size
        };
        (0..requests).map(|_| send()).collect()
    }

    #[test]
    fn the_size_falls_to_what_the_model_can_do_and_is_retried_ever_more_rarely() {
        let sizes = sizes(&mut Sizing::default(), 1, 1_000);
        assert_eq!(sizes[..10], [10, 10, 10, 5, 5, 5, 2, 2, 2, 1]);
        assert_eq!(sizes[10..].iter().filter(|size| **size > 1).count(), 4);
    }

    #[test]
    fn it_recovers_slowly_and_never_above_the_configured_size() {
        let mut sizing = Sizing::default();
        sizes(&mut sizing, 1, 9);
        let mut steps = sizes(&mut sizing, 100, 200);
        steps.dedup();
        assert_eq!((steps, sizing.warning(10)), (vec![1, 2, 3, 4, 6, 9, 10], None));
    }

    #[test]
    fn one_awkward_task_does_not_shrink_batches() {
        let mut sizing = Sizing::default();
        [10, 5, 2].into_iter().for_each(|size| sizing.observe(size, size, 10));
        assert_eq!((sizing.limit(10), sizing.is_wary()), (10, false));
    }
}
