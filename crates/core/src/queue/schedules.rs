//! Firings of scheduled tasks. Every process sees the same occasion, and the first to claim it
//! queues the task in the same transaction, so that it is neither doubled nor lost.

use llm_batcher_base::time::{HOUR, Millis};
use serde::{Deserialize, Serialize};

use super::admit::NewJob;
use super::task::Status;
use crate::task::TaskError;

/// A clock that goes back by more than this was wrong, and the firings that it timed do not count.
pub const CLOCK_CORRECTION: Millis = 3 * HOUR;
/// File systems stamp files by a clock that lags.
const STAMP_LAG: Millis = 20;

/// A schedule that is to run.
#[derive(Debug)]
pub struct Firing {
    /// The schedule's key, which is the same in every process.
    pub schedule: String,
    pub label: String,
    pub company: String,
    pub output_file: Option<String>,
    pub occasion: Occasion,
    /// The file that it is about. It is skipped only for an unfinished firing about the same.
    pub subject: Option<String>,
    pub work: Work,
}

#[derive(Debug, Clone)]
pub enum Occasion {
    Due(Millis),
    Saved(Save),
    Asked,
}

/// New content in a watched file, as one process saw it.
#[derive(Debug, Clone)]
pub struct Save {
    pub path: String,
    /// A hash.
    pub content: i64,
    pub modified_at: Millis,
    pub seen_at: Millis,
    /// When the process last knew the file to be otherwise.
    pub differed_at: Millis,
}

#[derive(Debug)]
pub enum Work {
    Prompt(Box<NewJob>),
    /// The claimant does it, and then calls `end_action`.
    Action,
    /// It cannot be done, which a failed task is to say.
    Impossible(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Claim {
    /// The key of its job.
    Started(String),
    /// The key of the job that is still unfinished.
    Skipped(String),
    /// A peer has seen to it.
    Taken,
}

/// A firing's task. It outlives the task, so that a monthly schedule still has a last run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fired {
    pub job: String,
    pub at: Millis,
    pub status: Status,
    pub error: Option<TaskError>,
}

/// A firing that has finished, and is yet to be filed.
#[derive(Debug, Clone)]
pub struct Finished {
    pub job: String,
    pub at: Millis,
    pub subject: Option<String>,
    pub output_file: Option<String>,
}

/// A schedule's past.
#[derive(Debug, Default)]
pub struct Record {
    pub last: Option<Fired>,
    pub skipped: u32,
}

impl Firing {
    /// Whether it is about a file that changed while the action last ran, from `start` to `end`.
    /// That may be the action's own doing, and would start it for ever.
    pub fn is_echo_of(&self, start: Millis, end: Millis) -> bool {
        matches!((&self.work, &self.occasion), (Work::Action, Occasion::Saved(save))
            if (start - STAMP_LAG..=end).contains(&save.modified_at))
    }
}
