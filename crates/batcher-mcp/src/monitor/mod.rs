//! Starts the monitor and sends it the outbox, as an MCP client. Batching never waits for this.

mod journal;
mod snapshots;

use std::env::consts::EXE_SUFFIX;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use journal::Entry;
use journal::Journal;
use llm_batcher_base::event::Event;
use llm_batcher_base::places;
use llm_batcher_base::snapshot::HEARTBEAT;
use llm_batcher_core::internal::Engine;
use llm_batcher_mcp_kit::Client;
use serde::Serialize;
use serde_json::json;
use snapshots::Snapshots;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::child;
use crate::schedule::Scheduler;

pub const MISSING: &str = "health-monitor-mcp was not found beside batcher-mcp or on PATH; install it \
    to see metrics. Events are kept until then";

const TIMEOUT: Duration = Duration::from_secs(10);
/// Events that come within this long of each other go in one call.
const GATHER: Duration = Duration::from_millis(100);
/// How often to look for events that another process left behind, and for a change of state.
const SWEEP: Duration = Duration::from_millis(HEARTBEAT as u64);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, Serialize)]
pub struct LinkState {
    connected: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Clone)]
pub struct MonitorLink {
    pub journal: Arc<Journal>,
    /// Closed when the link's task has ended.
    state: watch::Receiver<LinkState>,
    stopping: CancellationToken,
}

impl MonitorLink {
    pub fn start(engine: Arc<Engine>, scheduler: Arc<Scheduler>) -> Self {
        let (report, state) = watch::channel(LinkState::default());
        let stopping = CancellationToken::new();
        let link = Self { journal: Arc::new(Journal::new()), state, stopping: stopping.clone() };
        let (journal, snapshots) =
            (Arc::clone(&link.journal), Snapshots::new(Arc::clone(&engine), scheduler));
        tokio::spawn(Forwarder { engine, journal, snapshots, report, stopping }.run());
        link
    }

    pub fn state(&self) -> LinkState {
        self.state.borrow().clone()
    }

    /// Sends what is left, if that takes no longer than `grace`, and ends the monitor.
    pub async fn stop(&self, grace: Duration) {
        self.stopping.cancel();
        let _ = tokio::time::timeout(grace, self.state.clone().wait_for(|_| false)).await;
    }
}

/// The monitor's program: as BATCHER_MONITOR says, else beside this one, else on PATH.
pub fn locate() -> Option<PathBuf> {
    if let Some(program) = places::variable("BATCHER_MONITOR") {
        return Some(PathBuf::from(program)).filter(|program| program.is_file());
    }
    let beside = std::env::current_exe().ok().and_then(|own| Some(own.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = beside
        .into_iter()
        .chain(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    folders
        .map(|folder| folder.join(format!("health-monitor-mcp{EXE_SUFFIX}")))
        .find(|program| program.is_file())
}

struct Forwarder {
    engine: Arc<Engine>,
    journal: Arc<Journal>,
    snapshots: Snapshots,
    report: watch::Sender<LinkState>,
    stopping: CancellationToken,
}

impl Forwarder {
    async fn run(mut self) {
        let mut pause = FIRST_RETRY;
        loop {
            let last_try = self.stopping.is_cancelled();
            let Err(error) = self.serve_one_monitor().await else { return };
            let before = self
                .report
                .send_replace(LinkState { connected: false, error: Some(error.clone()) });
            let told = [before.error, self.engine.store_trouble().map(|it| it.to_string())];
            if !told.iter().flatten().any(|told| *told == error) {
                tracing::warn!("monitor: {error}");
            }
            if last_try {
                return;
            }
            pause = if before.connected { FIRST_RETRY } else { (pause * 2).min(LAST_RETRY) };
            self.stopping.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// Returns when told to stop, or with the reason that this monitor is of no more use.
    async fn serve_one_monitor(&mut self) -> Result<(), String> {
        let setup = &self.engine.setup;
        let mut command = child::command(locate().ok_or(MISSING)?, &setup.config);
        command.arg("--data-dir").arg(&setup.data_dir);
        if let Some(file) = &setup.config.file {
            command.arg("--config").arg(file);
        }
        // BATCHER_MONITOR may name it otherwise.
        let url =
            setup.config.database.variable().and_then(|name| Some((name, places::variable(name)?)));
        command.envs(url);
        let monitor = Client::spawn(command, TIMEOUT).await?;
        self.snapshots.forget_sent();
        loop {
            let last = self.stopping.is_cancelled();
            self.journal.post(&self.engine).await.map_err(|error| error.to_string())?;
            self.deliver(&monitor).await?;
            if let Some(snapshot) = self.snapshots.take(last).await? {
                record(&monitor, &[snapshot]).await?;
            }
            self.report.send_replace(LinkState { connected: true, error: None });
            if last {
                monitor.close().await;
                return Ok(());
            }
            let news = async {
                tokio::select! {
                    () = self.engine.has_events() => {}
                    () = self.journal.has_news() => {}
                    () = self.snapshots.due() => {}
                    () = tokio::time::sleep(SWEEP) => {}
                }
                tokio::time::sleep(GATHER).await;
            };
            tokio::select! {
                () = news => {}
                () = self.stopping.cancelled() => {}
                () = monitor.exited() => return Err("it exited, and is being started again".into()),
            }
        }
    }

    /// Events are cleared only once recorded; the monitor ignores any that come twice.
    async fn deliver(&mut self, monitor: &Client) -> Result<(), String> {
        loop {
            let outbox = self.engine.outbox().await.map_err(|error| error.to_string())?;
            if outbox.receipt.is_empty() {
                return Ok(());
            }
            record(monitor, &outbox.events).await?;
            self.snapshots.forget_sent();
            self.engine.clear_outbox(outbox.receipt).await.map_err(|error| error.to_string())?;
            if !outbox.has_more {
                return Ok(());
            }
        }
    }
}

async fn record(monitor: &Client, events: &[Event]) -> Result<(), String> {
    let recorded = monitor.call("record_events", json!({"events": events}), TIMEOUT).await;
    recorded.map(drop).map_err(|error| error.to_string())
}
