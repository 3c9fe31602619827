//! Whether a job is worth going on with. One that cannot succeed is stopped after a few requests,
//! whatever its size.
//!
//! Rejections do not tell a bad setting from a run of bad tasks. So after a few, single tasks from
//! all over the job are tried, and it is stopped only if those fail too.

use std::ops::RangeInclusive;

use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};

use super::TaskId;
use super::media_support::MediaSupport;
use crate::failure::{Code, TaskFailure};
use crate::policy::health::Signal;

/// Refusals of the account in a row. One may be a gateway's slip.
const REFUSALS: u32 = 3;
/// Rejections in a row that start the sampling. Finding the one bad task of ten takes five.
const REJECTIONS_TO_DOUBT: u32 = 6;
/// Those that stop the job, provided that so many tasks have failed.
const REJECTIONS: u32 = 30;
const REJECTED_TASKS: u32 = 8;
/// Tasks in a row that have used up their attempts on a provider which is not down.
const UNANSWERED_TASKS: u32 = 100;
pub const INVALID_ANSWERS: u32 = 30;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobHealth {
    has_answer: bool,
    invalid: u32,
    /// These three count since the provider last answered.
    refusals: u32,
    rejections: u32,
    failed_tasks: u32,
    first_rejection_at: Millis,
    /// The provider will not serve it at its tier, so there is no point in waiting for its fallback.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_tier_refused: bool,
    #[serde(skip_serializing_if = "MediaSupport::is_unknown")]
    pub media: MediaSupport,
}

/// Why the unsent tasks of a job fail, with the failure that showed it.
#[derive(Debug, Clone, PartialEq)]
pub enum Stop {
    Account(TaskFailure),
    Settings(TaskFailure),
    InvalidAnswers(TaskFailure),
    /// The provider has been down for so long.
    Outage(TaskFailure, Millis),
}

impl JobHealth {
    pub fn new(has_answer: bool) -> Self {
        Self { has_answer, ..Self::default() }
    }

    /// Takes in the end of a request that left at `sent_at`, and whether it brought the job a valid answer.
    pub fn observe(
        &mut self,
        signal: &Signal,
        has_answer: bool,
        sent_at: Millis,
        now: Millis,
    ) -> Option<Stop> {
        self.has_answer |= has_answer;
        match signal {
            // It was under way when the rejections began.
            Signal::Answered if self.rejections > 0 && sent_at < self.first_rejection_at => {}
            Signal::Answered => (self.refusals, self.rejections, self.failed_tasks) = (0, 0, 0),
            Signal::Refused(cause) => {
                self.refusals += 1;
                return (self.refusals >= REFUSALS).then(|| Stop::Account(cause.clone()));
            }
            Signal::Rejected(cause) | Signal::Declined(cause) => {
                if self.rejections == 0 {
                    self.first_rejection_at = now;
                }
                self.rejections += 1;
                let is_hopeless =
                    self.rejections >= REJECTIONS && self.failed_tasks >= REJECTED_TASKS;
                return is_hopeless.then(|| Stop::Settings(cause.clone()));
            }
            _ => {}
        }
        None
    }

    /// Takes in the failure of a task that has been sent.
    pub fn observe_failure(&mut self, error: &TaskFailure) -> Option<Stop> {
        if error.code == Code::InvalidAnswer {
            self.invalid += u32::from(!self.has_answer);
            return (self.invalid >= INVALID_ANSWERS).then(|| Stop::InvalidAnswers(error.clone()));
        }
        self.failed_tasks += 1;
        let is_hopeless =
            self.failed_tasks >= UNANSWERED_TASKS && error.code == Code::ProviderError;
        is_hopeless.then(|| Stop::Settings(error.clone()))
    }

    /// While the job is in doubt, where among `tasks` to take the next one from. Each place is far
    /// from all before it, and stays until its task has failed.
    pub fn sample(&self, tasks: RangeInclusive<TaskId>) -> Option<TaskId> {
        let share = f64::from(self.failed_tasks.reverse_bits()) / f64::from(u32::MAX);
        let back = (share * (tasks.end() - tasks.start()) as f64) as TaskId;
        self.is_doubtful().then_some(tasks.end() - back)
    }

    pub fn is_doubtful(&self) -> bool {
        self.rejections >= REJECTIONS_TO_DOUBT
    }
}
