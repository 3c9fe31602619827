//! Tells the monitor how queues, credits and schedules stand. Only the latest matters, so snapshots
//! do not pass through the outbox.

use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::places::{self, STARTED_BY_BATCHER};
use llm_batcher_base::snapshot::{Schedule, Snapshot, Warning};
use llm_batcher_base::time::now;
use llm_batcher_core::internal::{Engine, JobFilter};
use tokio::time::Instant;

use crate::failure::Failure;
use crate::schedule::{ScheduleStatus, Scheduler};

const LEAST_PAUSE: Duration = Duration::from_secs(1);
const MOST_PAUSE: Duration = Duration::from_secs(5);
/// A very long queue is slow to count, and is then counted less often.
const PAUSE_PER_EFFORT: u32 = 20;
const MOST_JOBS: usize = 50;

pub struct Snapshots {
    engine: Arc<Engine>,
    scheduler: Arc<Scheduler>,
    sent: Option<Snapshot>,
    next_at: Instant,
    /// Something may have changed since the last one was taken.
    owed: bool,
}

impl Snapshots {
    pub fn new(engine: Arc<Engine>, scheduler: Arc<Scheduler>) -> Self {
        Self { engine, scheduler, sent: None, next_at: Instant::now(), owed: false }
    }

    /// Resolves when a snapshot that was put off may be taken.
    pub async fn due(&self) {
        if !self.owed {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep_until(self.next_at).await;
    }

    /// Makes the next one count as news, since a peer's may have replaced ours meanwhile.
    pub fn forget_sent(&mut self) {
        self.sent = None;
    }

    /// The event to send, unless it is too soon for one or an idle batcher has nothing new to say.
    pub async fn take(&mut self, is_last: bool) -> Result<Option<Event>, String> {
        let (began, at) = (Instant::now(), now());
        self.owed = began < self.next_at && !is_last;
        if self.owed {
            return Ok(None);
        }
        let mut snapshot = self.look().await.map_err(|error| error.to_string())?;
        snapshot.is_parting = is_last && snapshot.awaits_provider();
        self.next_at = began + (began.elapsed() * PAUSE_PER_EFFORT).clamp(LEAST_PAUSE, MOST_PAUSE);
        let is_idle = !snapshot.is_busy() && !snapshot.awaits_provider();
        if is_idle && self.sent.as_ref() == Some(&snapshot) {
            return Ok(None);
        }
        self.sent = Some(snapshot.clone());
        let fact = Fact::Snapshot(snapshot);
        Ok(Some(Event { id: String::new(), at, company: String::new(), fact }))
    }

    async fn look(&self) -> Result<Snapshot, Failure> {
        let setup = &self.engine.setup;
        let status = self.engine.status(None).await?;
        let unfinished =
            JobFilter { only_unfinished: true, most: MOST_JOBS, ..JobFilter::default() };
        let mut snapshot = Snapshot {
            pending: status.pending,
            queues: status.queues,
            jobs: self.engine.jobs(unfinished, 0).await?,
            providers: status.providers,
            budgets: status.budgets,
            warnings: status.warnings,
            launch: setup.launch.clone(),
            ..Snapshot::default()
        };
        snapshot.warnings.iter_mut().for_each(Warning::drop_quote);
        if setup.sends_for_peers && places::variable(STARTED_BY_BATCHER).is_none() {
            let overview = self.scheduler.status(None).await?;
            let enabled = overview.schedules.into_iter().filter(|schedule| schedule.enabled);
            snapshot.schedules = Some(enabled.map(schedule).collect());
            snapshot.schedule_warnings = overview.warnings;
        } else {
            // An operator's shell may lack a key that the server has.
            snapshot.providers.retain(|provider| provider.error.is_none());
        }
        Ok(snapshot)
    }
}

fn schedule(status: ScheduleStatus) -> Schedule {
    let ScheduleStatus { id, company, last_run, next_run, last_error, problem, .. } = status;
    // The code alone: the message may quote a prompt or a tool's output.
    let failure = last_error.map(|error| format!("its last run ended in `{}`.", error.code));
    Schedule { id, company, last_run, next_run, error: problem.or(failure) }
}
