//! Scheduled tasks: prompts and tool calls that a clock or a saved file starts.
//!
//! No process leads. Each keeps its own clock and watches, and brings what it sees to the store,
//! where the first claim wins. `cron`, `timetable` and `debounce` decide, with time as an argument;
//! `driver`, `watcher`, `actions` and `outcomes` touch the world.

mod actions;
mod contents;
mod cron;
mod debounce;
mod definition;
mod driver;
mod outcomes;
mod status;
mod target;
mod timetable;
mod watcher;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use actions::Servers;
use definition::Schedule;
use driver::Driver;
use llm_batcher_base::places::{self, STARTED_BY_BATCHER};
use llm_batcher_base::text::{closest, excerpt};
use llm_batcher_base::time::now;
use llm_batcher_core::Error;
use llm_batcher_core::internal::Engine;
use llm_batcher_core::internal::schedules::{Claim, Occasion, cut_short};
use parking_lot::{Mutex, MutexGuard};
pub use status::{Overview, ScheduleStatus};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How often to look for finished firings, which any process may have started.
const FILING: Duration = Duration::from_secs(1);
/// A little more than watches are given to start.
const SETTLING: Duration = Duration::from_millis(2_500);
const STARTED_BY_ANOTHER: &str = "this batcher was started by a batcher, so it runs no schedules";

/// A schedule, and why it is to fire.
type Cue = (Arc<Schedule>, Occasion);

pub struct Scheduler {
    engine: Arc<Engine>,
    state: Mutex<State>,
    servers: Servers,
    actions: TaskTracker,
    /// Each is cancelled in its turn: once triggers are in place, when nothing more is to fire,
    /// and when actions have had their time.
    settled: CancellationToken,
    stopping: CancellationToken,
    giving_up: CancellationToken,
}

#[derive(Default)]
struct State {
    schedules: Vec<Arc<Schedule>>,
    /// Whether this process has run any schedule. Until it has, it leaves the store alone.
    active: bool,
    broken_edit: Option<String>,
    trouble: Option<String>,
    /// By `outputFile`.
    unwritable: HashMap<String, String>,
}

/// What came of [`Scheduler::run_now`].
pub struct Run {
    pub job: String,
    /// The job is an earlier firing, which is still unfinished.
    pub skipped: bool,
    /// Its task waits for a group's window.
    pub grouped: bool,
}

impl Scheduler {
    /// Reads the definitions. Triggers run if this process is one that stays, and no batcher's child.
    pub fn start(engine: Arc<Engine>) -> Result<Arc<Self>, Error> {
        let schedules = definition::load(&engine, &engine.setup.config)
            .map_err(|error| Error::Setup(error.to_string()))?;
        let scheduler = Arc::new(Self {
            engine,
            state: Mutex::new(State { schedules, ..State::default() }),
            servers: Servers::default(),
            actions: TaskTracker::new(),
            settled: CancellationToken::new(),
            stopping: CancellationToken::new(),
            giving_up: CancellationToken::new(),
        });
        if scheduler.engine.setup.sends_for_peers && !is_child() {
            scheduler.spawn(Driver::new(Arc::clone(&scheduler)).run());
        } else {
            scheduler.settled.cancel();
        }
        Ok(scheduler)
    }

    /// The schedules of one `company`, or of all. Warnings name files, so one company gets none.
    pub async fn status(&self, company: Option<&str>) -> Result<Overview, Error> {
        let settled = self.stopping.run_until_cancelled(self.settled.cancelled());
        // Putting them in force takes a write, which a stuck peer can block.
        let _ = tokio::time::timeout(SETTLING, settled).await;
        let schedules = self.schedules_of(company);
        let keys = schedules.iter().map(|schedule| schedule.key.clone()).collect();
        let records =
            if schedules.is_empty() { Vec::new() } else { self.engine.records(keys).await? };

        let state = self.state();
        let problem = |schedule: &Schedule| {
            let file = schedule.output_file.as_ref().and_then(|file| file.to_str());
            let unwritable = file.and_then(|file| state.unwritable.get(file)).cloned();
            let refusal = schedule.work(&self.engine, None).err();
            refusal.map(|error| error.to_string()).or(unwritable)
        };
        let idle = (is_child() && !schedules.is_empty()).then(|| STARTED_BY_ANOTHER.to_owned());
        let warnings = [state.broken_edit.clone(), state.trouble.clone(), idle];
        Ok(Overview {
            schedules: (schedules.iter().zip(records))
                .map(|(it, record)| ScheduleStatus::new(it, record, problem(it), now()))
                .collect(),
            warnings: warnings.into_iter().flatten().filter(|_| company.is_none()).collect(),
        })
    }

    /// Fires a schedule, even a disabled one. With a `company`, no other's schedules exist.
    pub async fn run_now(self: &Arc<Self>, id: &str, company: Option<&str>) -> Result<Run, Error> {
        if is_child() {
            return Err(Error::Setup(format!("{STARTED_BY_ANOTHER}; ask the first one")));
        }
        self.stopping.run_until_cancelled(self.settled.cancelled()).await;
        let schedules = self.schedules_of(company);
        let schedule = schedules.iter().find(|schedule| schedule.definition.id == id);
        let schedule = schedule.ok_or_else(|| unknown(id, &schedules))?;
        schedule.work(&self.engine, None)?;
        let grouped = schedule.action.is_none() && schedule.definition.batching_group.is_some();
        match self.fire(vec![(Arc::clone(schedule), Occasion::Asked)]).await?.pop() {
            Some(Claim::Started(job)) => Ok(Run { job, skipped: false, grouped }),
            Some(Claim::Skipped(job)) => Ok(Run { job, skipped: true, grouped }),
            Some(Claim::Taken) | None => Err(Error::Stopped),
        }
    }

    /// Writes finished firings to their `outputFile`s now, not at the next round.
    pub async fn file_outcomes(&self) {
        if !self.state().active {
            return;
        }
        // The store reports its own errors.
        let Ok(unwritable) = outcomes::file_all(&self.engine).await else { return };
        let mut state = self.state();
        let news = unwritable.iter().filter(|(file, _)| !state.unwritable.contains_key(*file));
        news.for_each(|(_, problem)| tracing::warn!("{problem}"));
        state.unwritable = unwritable;
    }

    /// Fires nothing more, gives running actions `grace` to end, and ends their servers.
    pub async fn stop(&self, grace: Duration) {
        self.stopping.cancel();
        self.actions.close();
        let _ = tokio::time::timeout(grace, self.actions.wait()).await;
        self.giving_up.cancel();
        let _ = tokio::time::timeout(Duration::from_millis(200), self.actions.wait()).await;
        self.servers.close().await;
    }

    fn put_in_force(self: &Arc<Self>, schedules: Vec<Arc<Schedule>>) {
        let actions = || schedules.iter().filter_map(|schedule| schedule.action.as_ref());
        self.servers.retain(|server| actions().any(|action| action.server == *server));
        let mut state = self.state();
        if !schedules.is_empty() && !std::mem::replace(&mut state.active, true) {
            let scheduler = Arc::clone(self);
            self.spawn(async move {
                loop {
                    scheduler.file_outcomes().await;
                    tokio::time::sleep(FILING).await;
                }
            });
        }
        state.schedules = schedules;
    }

    /// Claims all of `cues` at once, and starts the actions that this process has won.
    async fn fire(self: &Arc<Self>, cues: Vec<Cue>) -> Result<Vec<Claim>, Error> {
        if self.stopping.is_cancelled() {
            return Err(Error::Stopped);
        }
        let firings = cues.iter().map(|(it, occasion)| it.firing(&self.engine, occasion.clone()));
        let claims = self.engine.fire(firings.collect()).await?;
        for ((schedule, _), claim) in cues.into_iter().zip(&claims) {
            if let Claim::Started(job) = claim
                && schedule.action.is_some()
            {
                self.actions.spawn(Arc::clone(self).act(schedule, job.clone()));
            }
        }
        Ok(claims)
    }

    async fn act(self: Arc<Self>, schedule: Arc<Schedule>, job: String) {
        let Some(action) = &schedule.action else { return };
        let call = self.servers.call(action, &self.engine.setup.config);
        let outcome = self.giving_up.run_until_cancelled(call).await;
        let outcome = outcome.unwrap_or_else(|| Err(cut_short()));
        // Until the outcome is recorded, every later firing would be skipped.
        while let Err(Error::Store(_) | Error::Unreachable(_)) =
            self.engine.end_action(job.clone(), outcome.clone()).await
        {
            tokio::time::sleep(FILING).await;
        }
    }

    fn schedules_of(&self, company: Option<&str>) -> Vec<Arc<Schedule>> {
        let mut schedules = self.state().schedules.clone();
        schedules.retain(|schedule| company.is_none_or(|company| company == schedule.company()));
        schedules
    }

    /// Runs `work` until the scheduler stops.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    fn note_trouble(&mut self, trouble: Option<String>) {
        if trouble != self.trouble {
            trouble.iter().for_each(|trouble| tracing::warn!("{trouble}"));
        }
        self.trouble = trouble;
    }
}

/// `mcpServers` may name the batcher itself, which would otherwise start itself without end.
fn is_child() -> bool {
    places::variable(STARTED_BY_BATCHER).is_some()
}

fn unknown(id: &str, schedules: &[Arc<Schedule>]) -> Error {
    let ids: Vec<&str> = schedules.iter().map(|schedule| schedule.definition.id.as_str()).collect();
    let remedy = match closest(id, ids.iter().copied()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if ids.is_empty() => "add one under `tasks` in the configuration".into(),
        None => format!("use one of: {}", excerpt(&ids.join(", "), 500)),
    };
    Error::argument("id", format!("names `{}`, which is not scheduled; {remedy}", excerpt(id, 60)))
}
