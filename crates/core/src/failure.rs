//! Why a task has no answer. The parts are kept apart, and joined into a sentence only for a reader.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::task::TaskError;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    TooLarge,
    RenderFailed,
    InvalidAnswer,
    Refused,
    RateLimited,
    QuotaExhausted,
    BudgetExceeded,
    ProviderError,
    Interrupted,
    OwnerLost,
    InternalError,
    ActionFailed,
    NotSubmitted,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskFailure {
    pub code: Code,
    /// Boxed, so that results and tasks stay small.
    #[serde(flatten)]
    pub parts: Box<Parts>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parts {
    /// What went wrong, in the batcher's own words. It quotes no prompt and no answer.
    pub cause: String,
    /// More of it, such as the HTTP status or a validator's complaint.
    pub detail: String,
    /// The words of a provider, a model or a template, which may hold a user's text. Failures that were stored as
    /// one `message` are read as a quote.
    #[serde(alias = "message")]
    pub quote: String,
    pub remedy: String,
    /// The HTTP status of the provider's reply.
    pub status: Option<u64>,
    /// The provider found the request invalid, which is no fault of the provider's.
    pub is_rejection: bool,
    /// Why the task's job was stopped, if this is the failure of another task that stopped it.
    pub stopped_as: String,
}

impl Code {
    pub fn because(self, cause: impl Display) -> TaskFailure {
        let parts = Parts { cause: cause.to_string(), ..Parts::default() };
        TaskFailure { code: self, parts: parts.into() }
    }
}

impl TaskFailure {
    pub fn detail(mut self, detail: impl Display) -> Self {
        self.parts.detail = detail.to_string();
        self
    }

    pub fn quote(mut self, quote: impl Display) -> Self {
        self.parts.quote = quote.to_string();
        self
    }

    pub fn remedy(mut self, remedy: impl Display) -> Self {
        self.parts.remedy = remedy.to_string();
        self
    }

    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Whether the provider's state was to blame, and not the task.
    pub fn is_of_provider(&self) -> bool {
        matches!(self.code, Code::QuotaExhausted | Code::RateLimited | Code::ProviderError)
            && !self.parts.is_rejection
    }

    /// What went wrong, without the remedy.
    pub fn account(&self) -> String {
        let Parts { cause, detail, quote, .. } = &*self.parts;
        match detail.is_empty() {
            true => join(cause, ": ", quote),
            false => format!("{cause} ({})", join(detail, ": ", quote)),
        }
    }

    /// The cause and the remedy in words that quote nobody, for the monitor and for lists of jobs.
    pub fn summary(&self) -> String {
        let Parts { cause, status, remedy, .. } = &*self.parts;
        let cause = if cause.is_empty() { "`jobs show` has its message" } else { cause };
        let status = status.map_or(String::new(), |status| format!(" (HTTP {status})"));
        join(&format!("{cause}{status}"), "; ", remedy)
    }
}

impl Display for TaskFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.parts.stopped_as.is_empty() {
            write!(f, "the job was stopped, as {}: ", self.parts.stopped_as)?;
        }
        f.write_str(&join(&self.account(), "; ", &self.parts.remedy))
    }
}

impl From<&TaskFailure> for TaskError {
    fn from(failure: &TaskFailure) -> Self {
        Self { code: <&str>::from(failure.code).into(), message: failure.to_string() }
    }
}

fn join(first: &str, gap: &str, second: &str) -> String {
    [first, if first.is_empty() || second.is_empty() { "" } else { gap }, second].concat()
}
