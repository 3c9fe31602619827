//! A running batcher with its link to the monitor: what every command but `check` works on.

use std::sync::Arc;
use std::time::Duration;

use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Setup};

use crate::monitor::MonitorLink;
use crate::schedule::{Overview, Run, Scheduler};

pub struct Service {
    pub engine: Arc<Engine>,
    pub monitor: MonitorLink,
    /// Private, so that it is asked only on behalf of the engine's tenant.
    scheduler: Arc<Scheduler>,
}

impl Service {
    pub fn start(setup: Setup) -> Result<Arc<Self>, Error> {
        let engine = Engine::start(setup)?;
        let scheduler = Scheduler::start(Arc::clone(&engine))?;
        let monitor = MonitorLink::start(Arc::clone(&engine), Arc::clone(&scheduler));
        Ok(Arc::new(Self { engine, monitor, scheduler }))
    }

    /// The same service, as a caller with `company`'s token sees it.
    pub fn confined_to(&self, company: &str) -> Arc<Self> {
        Arc::new(Self {
            engine: self.engine.confined_to(company),
            monitor: self.monitor.clone(),
            scheduler: Arc::clone(&self.scheduler),
        })
    }

    pub async fn schedules(&self) -> Result<Overview, Error> {
        self.scheduler.status(self.engine.tenant()).await
    }

    pub async fn run_schedule(&self, id: &str) -> Result<Run, Error> {
        self.scheduler.run_now(id, self.engine.tenant()).await
    }

    /// Writes finished firings to their `outputFile`s now.
    pub async fn file_outcomes(&self) {
        self.scheduler.file_outcomes().await;
    }

    /// Gives requests in flight `grace` to end, and the monitor its own to hear of them.
    pub async fn stop(&self, grace: Duration, monitor_grace: Duration) {
        tokio::join!(self.scheduler.stop(grace), self.engine.drain(grace));
        // The store may be locked by a stuck peer; whoever comes next cleans up then.
        let patience = Duration::from_millis(200).max(grace / 2);
        // Before the monitor's last snapshot, which would otherwise show work that nobody is doing.
        let _ = tokio::time::timeout(patience, self.engine.withdraw()).await;
        let filed = tokio::time::timeout(monitor_grace, self.scheduler.file_outcomes());
        let _ = tokio::join!(filed, self.monitor.stop(monitor_grace));
        let _ = tokio::time::timeout(patience, self.engine.stop()).await;
    }
}
