//! Calls tools on other MCP servers, each started when it is first needed and then kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::{Config, McpServer, ToolCall};
use llm_batcher_base::places::STARTED_BY_BATCHER;
use llm_batcher_base::text::excerpt;

use llm_batcher_core::internal::schedules::{Code, TaskFailure};
use llm_batcher_mcp_kit::{CallError, Client};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::child;

const LONGEST_ERROR: usize = 2_000;

pub struct Action {
    pub server: McpServer,
    pub call: ToolCall,
    /// For the server to start, and again for it to reply.
    pub timeout: Duration,
}

/// Locked while its server starts, so that actions which are due together start one.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Client>>>>;

#[derive(Default)]
pub struct Servers(Mutex<HashMap<McpServer, Slot>>);

impl Servers {
    pub async fn call(&self, action: &Action, config: &Config) -> Result<String, TaskFailure> {
        let ToolCall { server, tool, arguments } = &action.call;
        let slot = Arc::clone(self.0.lock().entry(action.server.clone()).or_default());
        let client = connect(&slot, action, config).await.map_err(|cause| {
            Code::ActionFailed.because(format!("server `{server}` was not called")).quote(cause)
        })?;
        match client.call(tool, arguments.clone().into(), action.timeout).await {
            Ok(Value::String(text)) => Ok(text),
            Ok(result) => Ok(result.to_string()),
            Err(CallError::Refused(cause)) => {
                let cause = excerpt(&cause, LONGEST_ERROR);
                Err(Code::ActionFailed
                    .because(format!("`{tool}` of `{server}` failed"))
                    .quote(cause))
            }
            Err(CallError::Lost(cause)) => {
                // It may be stuck. It ends once its other calls have, and the next starts another.
                slot.lock().await.take_if(|current| Arc::ptr_eq(current, &client));
                let remedy = "it may or may not have taken effect. An action is never retried; if it \
                              needs longer, raise `timeoutMs`";
                let lost =
                    Code::Interrupted.because(format!("`{tool}` of `{server}` gave no result"));
                Err(lost.detail(cause).remedy(remedy))
            }
        }
    }

    /// Lets the other servers go.
    pub fn retain(&self, wanted: impl Fn(&McpServer) -> bool) {
        self.0.lock().retain(|server, _| wanted(server));
    }

    pub async fn close(&self) {
        let slots = std::mem::take(&mut *self.0.lock());
        let clients = slots.values().filter_map(|slot| slot.try_lock().ok()?.take());
        let closing: JoinSet<()> = clients.filter_map(Arc::into_inner).map(Client::close).collect();
        closing.join_all().await;
    }
}

async fn connect(slot: &Slot, action: &Action, config: &Config) -> Result<Arc<Client>, String> {
    let mut slot = slot.lock().await;
    if let Some(client) = &*slot
        && tokio::time::timeout(Duration::ZERO, client.exited()).await.is_err()
    {
        return Ok(Arc::clone(client));
    }
    let McpServer { command, args, env, cwd } = &action.server;
    let mut command = child::command(command, config);
    let env = env.iter().filter(|(name, _)| *name != STARTED_BY_BATCHER);
    command.args(args).envs(env).current_dir(cwd);
    let client = Client::spawn(command, action.timeout).await?;
    Ok(Arc::clone(slot.insert(Arc::new(client))))
}
