//! What callers say about a task, and what they get back.

use std::fmt;
use std::time::Duration;

use llm_batcher_base::config::{Mode, Tier};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) const DEFAULT_PRIORITY: u8 = 5;

/// How a task is to be sent. Start from `Options::default()` and set what you need.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Options {
    /// The tenant. Tasks of different companies never share a prompt.
    pub company: Option<String>,
    /// Wait for this group's window, to share a request with its other tasks.
    pub group: Option<String>,
    /// A name from the configuration's `providers`.
    pub provider: Option<String>,
    /// Whether tasks share a prompt.
    pub mode: Option<Mode>,
    /// A slower and cheaper way to be answered. [`Tier::Batch`] takes no closure and no stream.
    pub tier: Option<Tier>,
    /// What a cheaper tier has not finished after this long goes at the standard price.
    pub fallback_after: Option<Duration>,
    /// Instructions shared by a batch; they replace the group's.
    pub system: Option<String>,
    /// The output allowance.
    pub max_tokens: Option<u32>,
    /// The answer must be one of these.
    pub choices: Option<Vec<String>>,
    /// The answer must be JSON that is valid against this schema.
    pub schema: Option<Value>,
    /// From 0 to 10, higher first; 5 if not given.
    pub priority: Option<u8>,
    /// A task still unsent after this long expires.
    pub expires_in: Option<Duration>,
    /// A name to find the task by.
    pub label: Option<String>,
    /// Who asks, for `supersede`.
    pub agent: Option<String>,
    /// Cancel this agent's task that still waits in the group, and take its place in line.
    pub supersede: bool,
    /// Report the answer as [`Event`]s while it is being written.
    #[serde(skip)]
    pub stream: bool,
}

/// How a task ended.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// Its answer.
    Done(String),
    /// Why it has none.
    Failed(TaskError),
    /// It was cancelled or superseded.
    Cancelled,
    /// It was not sent in time.
    Expired,
}

/// News of a task that was enqueued with [`Options::stream`].
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// More of the answer. Provisional until the task is done.
    Delta {
        /// The text to append.
        text: String,
    },
    /// Forget the deltas so far: the answer starts again.
    Reset,
    /// A top-level JSON object of the answer. Final: the task will not be asked again.
    Command {
        /// The object.
        value: Value,
    },
    /// The listener fell so far behind that events were dropped. The outcome is whole.
    Lagged,
}

/// Why a task failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct TaskError {
    /// A word for programs, such as `too_large` or `provider_error`. More may be added.
    pub code: String,
    /// The cause and the remedy, for people.
    pub message: String,
}

impl TaskError {
    #[doc(hidden)]
    pub fn new(code: &str, message: String) -> Self {
        Self { code: code.into(), message }
    }
}

/// Why a call was refused. Nothing was queued or changed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option or argument cannot be used.
    #[error("`{name}` {problem}")]
    Argument {
        /// Its name.
        name: &'static str,
        /// What is wrong with it, and the remedy.
        problem: String,
    },
    /// The configuration is bad, or names no usable provider.
    #[error("{0}")]
    Setup(String),
    /// The data directory or the database cannot be used.
    #[error("{0}")]
    Store(String),
    /// The shared database is away, and the call can be repeated when it is back. If the message says
    /// so, the call may have taken effect.
    #[error("{0}")]
    Unreachable(String),
    /// The batcher has been shut down.
    #[error("the batcher is shutting down; call again when it has restarted")]
    Stopped,
}

impl Error {
    #[doc(hidden)]
    pub fn argument(name: &'static str, problem: impl fmt::Display) -> Self {
        Self::Argument { name, problem: problem.to_string() }
    }
}
