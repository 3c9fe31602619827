//! A running batcher with its link to the monitor: what every command but `check` works on.

use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::Config;
use llm_batcher_base::places::STARTED_BY_BATCHER;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Setup};
use tokio::process::Command;

use crate::monitor::MonitorLink;

pub struct Service {
    pub engine: Arc<Engine>,
    pub monitor: MonitorLink,
}

impl Service {
    pub fn start(setup: Setup) -> Result<Arc<Self>, Error> {
        let engine = Engine::start(setup)?;
        Ok(Arc::new(Self { monitor: MonitorLink::start(Arc::clone(&engine)), engine }))
    }

    /// Gives requests in flight `grace` to end, and the monitor its own to hear of them.
    pub async fn stop(&self, grace: Duration, monitor_grace: Duration) {
        self.engine.drain(grace).await;
        self.monitor.stop(monitor_grace).await;
        // The store may be locked by a stuck peer; whoever comes next cleans up then.
        let _ = tokio::time::timeout(Duration::from_millis(200).max(grace / 2), self.engine.stop())
            .await;
    }
}

/// A command for a program that the batcher starts. It gets no provider's key and no company's token.
pub fn child(program: impl AsRef<std::ffi::OsStr>, config: &Config) -> Command {
    let keys = config.providers.values().filter_map(|provider| provider.api_key_env.as_deref());
    let tokens = config.companies.values().filter_map(|company| company.token_env.as_deref());
    let mut command = Command::new(program);
    for secret in keys.chain(tokens).chain(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"]) {
        command.env_remove(secret);
    }
    command.env(STARTED_BY_BATCHER, "1");
    command
}
