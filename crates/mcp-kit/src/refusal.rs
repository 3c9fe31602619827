//! How a tool says no.

use std::fmt::{self, Display};

use llm_batcher_base::text::excerpt;
use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock};

/// Why a call was not carried out. Any error converts into one, so tools can use `?`.
#[derive(Debug, Clone)]
pub struct Refusal {
    message: String,
    /// It names a tool or a task that does not exist.
    is_unknown: bool,
}

impl Refusal {
    /// An `isError` result, which the calling model reads: name the cause and the remedy.
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), is_unknown: false }
    }

    /// A JSON-RPC error, as the protocol asks for a tool that does not exist.
    pub fn unknown_tool(name: &str) -> Self {
        let message = format!("no tool is named `{}`; tools/list has the names", excerpt(name, 80));
        Self { message, is_unknown: true }
    }

    pub fn unknown_task(id: &str) -> Self {
        let message = format!(
            "no task has the ID `{}`; it may have expired, and list_jobs shows what is kept",
            excerpt(id, 80)
        );
        Self { message, is_unknown: true }
    }

    pub(crate) fn into_reply(self) -> Result<CallToolResult, ErrorData> {
        match self.is_unknown {
            true => Err(self.into_error()),
            false => Ok(CallToolResult::error(vec![ContentBlock::text(self.message)])),
        }
    }

    pub(crate) fn into_error(self) -> ErrorData {
        match self.is_unknown {
            true => ErrorData::invalid_params(self.message, None),
            false => ErrorData::internal_error(self.message, None),
        }
    }
}

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
