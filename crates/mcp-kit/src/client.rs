//! Starts an MCP server as a child process and calls its tools.

use std::process::Stdio;
use std::time::Duration;

use llm_batcher_base::time::{Millis, spell};
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ClientCapabilities, ClientConfig, Implementation,
};
use rmcp::service::{RunningService, serve_client};
use rmcp::{RoleClient, ServiceError};
use serde_json::Value;
use tokio::process::{Child, Command};
use tokio_util::sync::{CancellationToken, DropGuard};

/// How long a server has to leave by itself once its stdin is closed.
const TIME_TO_LEAVE: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The server said no, and still works.
    #[error("{0}")]
    Refused(String),
    /// No reply came, so the call may or may not have taken effect.
    #[error("{0}")]
    Lost(String),
}

/// A running server. Dropping this kills it.
pub struct Client {
    service: RunningService<RoleClient, ClientConfig>,
    kill: DropGuard,
    exited: CancellationToken,
}

impl Client {
    /// Starts `command` and waits up to `timeout` for its greeting.
    pub async fn spawn(mut command: Command, timeout: Duration) -> Result<Self, String> {
        let program = command.as_std().get_program().display().to_string();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::inherit());
        // Ctrl-C in a terminal must not reach the server: its client may have last words for it.
        #[cfg(unix)]
        command.process_group(0);
        let mut child = command.kill_on_drop(true).spawn().map_err(|error| {
            format!("cannot start {program}: {error}; check that it is installed and executable")
        })?;
        let pipes = child.stdout.take().zip(child.stdin.take()).expect("both are piped");

        let (kill, exited) = (CancellationToken::new(), CancellationToken::new());
        tokio::spawn(supervise(child, kill.clone(), exited.clone().drop_guard()));
        let kill = kill.drop_guard();

        let us = Implementation::new("llm-batcher", env!("CARGO_PKG_VERSION"));
        let greeting = serve_client(ClientConfig::new(ClientCapabilities::default(), us), pipes);
        let cause = match tokio::time::timeout(timeout, greeting).await {
            Ok(Ok(service)) => return Ok(Self { service, kill, exited }),
            Ok(Err(error)) => error.to_string(),
            Err(_) => no_reply(timeout),
        };
        Err(format!(
            "{program} did not start as an MCP server ({cause}); run it by hand to see why"
        ))
    }

    /// The tool's structured result, or else its text as a JSON string.
    pub async fn call(
        &self,
        tool: &str,
        arguments: Value,
        timeout: Duration,
    ) -> Result<Value, CallError> {
        let request = CallToolRequestParams::new(tool.to_owned());
        let request = match arguments {
            Value::Object(arguments) => request.with_arguments(arguments),
            Value::Null => request,
            _ => return Err(CallError::Refused("a tool's arguments must be an object".into())),
        };
        match tokio::time::timeout(timeout, self.service.call_tool(request)).await {
            Ok(Ok(result)) => outcome(result),
            Ok(Err(ServiceError::McpError(error))) => Err(CallError::Refused(error.message.into())),
            Ok(Err(error)) => Err(CallError::Lost(error.to_string())),
            Err(_) => Err(CallError::Lost(no_reply(timeout))),
        }
    }

    /// Resolves once the process has ended.
    pub async fn exited(&self) {
        self.exited.cancelled().await;
    }

    /// Closes the server's stdin, and kills it if it does not leave at once.
    pub async fn close(self) {
        let Self { service, kill, exited } = self;
        let leave = async {
            let _ = service.cancel().await;
            exited.cancelled().await;
        };
        let _ = tokio::time::timeout(TIME_TO_LEAVE, leave).await;
        drop(kill);
        exited.cancelled().await;
    }
}

/// Owns the child, so that it is reaped however it ends.
async fn supervise(mut child: Child, kill: CancellationToken, _exited: DropGuard) {
    if kill.run_until_cancelled(child.wait()).await.is_none() {
        let _ = child.kill().await;
    }
}

fn outcome(result: CallToolResult) -> Result<Value, CallError> {
    let text = || {
        let parts = result.content.iter().filter_map(|block| Some(block.as_text()?.text.as_str()));
        parts.collect::<Vec<_>>().join("\n")
    };
    match result.is_error {
        Some(true) => Err(CallError::Refused(text())),
        _ => Ok(result.structured_content.unwrap_or_else(|| text().into())),
    }
}

fn no_reply(timeout: Duration) -> String {
    format!("no reply within {}", spell(timeout.as_millis().try_into().unwrap_or(Millis::MAX)))
}
