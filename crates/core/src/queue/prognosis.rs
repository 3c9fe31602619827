//! Whether a job is worth going on with. One that cannot succeed is stopped after a few requests,
//! whatever its size.

use serde::{Deserialize, Serialize};

use crate::policy::health::Signal;
use crate::task::{Code, TaskError};

/// Refusals of the account in a row. One may be a gateway's slip.
const REFUSALS: u32 = 3;
/// Rejections before any answer, and how many of them must be of a task alone. Splitting a batch
/// to find one bad task takes fewer.
const REJECTIONS: u32 = 20;
const LONE_REJECTIONS: u32 = 4;
/// From here on requests go one at a time, which gets to the lone ones soonest.
const REJECTIONS_TO_DOUBT: u32 = 3;
pub const INVALID_ANSWERS: u32 = 30;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prognosis {
    has_answer: bool,
    refusals: u32,
    rejections: u32,
    lone_rejections: u32,
    invalid: u32,
}

/// Why the unsent tasks of a job fail, with the failure that showed it.
#[derive(Debug, Clone, PartialEq)]
pub enum Stop {
    Account(TaskError),
    Settings(TaskError),
    InvalidAnswers(TaskError),
    /// The provider has been down for so many milliseconds.
    Outage(TaskError, i64),
}

impl Prognosis {
    pub fn new(has_answer: bool) -> Self {
        Self { has_answer, ..Self::default() }
    }

    /// Takes in the end of a request, and whether it brought the job a valid answer.
    pub fn observe(&mut self, signal: &Signal, is_lone: bool, has_answer: bool) -> Option<Stop> {
        self.has_answer |= has_answer;
        match signal {
            Signal::Answered => (self.refusals, self.rejections, self.lone_rejections) = (0, 0, 0),
            Signal::Refused(cause) => {
                self.refusals += 1;
                return (self.refusals >= REFUSALS).then(|| Stop::Account(cause.clone()));
            }
            Signal::Rejected(cause) if !self.has_answer => {
                self.rejections += 1;
                self.lone_rejections += u32::from(is_lone);
                let is_hopeless =
                    self.rejections >= REJECTIONS && self.lone_rejections >= LONE_REJECTIONS;
                return is_hopeless.then(|| Stop::Settings(cause.clone()));
            }
            _ => {}
        }
        None
    }

    /// Takes in the failure of one of the job's tasks.
    pub fn observe_failure(&mut self, error: &TaskError) -> Option<Stop> {
        if self.has_answer || error.code != Code::InvalidAnswer.because("").code {
            return None;
        }
        self.invalid += 1;
        (self.invalid >= INVALID_ANSWERS).then(|| Stop::InvalidAnswers(error.clone()))
    }

    pub fn is_doubtful(&self) -> bool {
        !self.has_answer && self.rejections >= REJECTIONS_TO_DOUBT
    }
}
