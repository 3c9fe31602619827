//! How a tool says no.

use std::fmt::{self, Display};

use llm_batcher_base::text::excerpt;
use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock};

/// Why a call was not carried out. Any error converts into one, so tools can use `?`.
#[derive(Debug, Clone)]
pub struct Refusal {
    message: String,
    unknown_tool: bool,
}

impl Refusal {
    /// An `isError` result, which the calling model reads: name the cause and the remedy.
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), unknown_tool: false }
    }

    /// A JSON-RPC error, as the protocol asks for a tool that does not exist.
    pub fn unknown_tool(name: &str) -> Self {
        let message = format!("no tool is named `{}`; tools/list has the names", excerpt(name, 80));
        Self { message, unknown_tool: true }
    }

    pub(crate) fn into_reply(self) -> Result<CallToolResult, ErrorData> {
        if self.unknown_tool {
            Err(ErrorData::invalid_params(self.message, None))
        } else {
            Ok(CallToolResult::error(vec![ContentBlock::text(self.message)]))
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
