//! The running batcher: it takes submissions to the store, and flies the requests that come back.

mod billing;
mod flight;
mod forecast;
mod listener;
mod nesting;
mod page;
mod render;
mod reply;
mod schedules;
mod submission;
mod tenancy;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

pub use forecast::Forecast;
pub use listener::Listener;
use llm_batcher_base::event::Fact;
use llm_batcher_base::time::{Millis, now};
pub use page::{Cursor, List};
pub use render::{PromptFn, Template};
pub use submission::{Entry, Submission};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::consolidation::envelope::Prompt;
use crate::policy::credits::{Allowance, Cost};
use crate::provider::{Call, End, Endpoint, Http, Piece};
use crate::setup::Setup;
use crate::store::{Outbox, Query, Status, Store, TaskView};
use crate::task::Error;

/// What only the submitting process has of a job.
#[derive(Clone, Default)]
struct Attendant {
    closure: Option<PromptFn>,
    listener: Weak<Listener>,
}

pub struct Engine {
    pub setup: Arc<Setup>,
    store: Store,
    http: Arc<Http>,
    attendants: Arc<Mutex<HashMap<String, Attendant>>>,
    flights: TaskTracker,
    stopped: CancellationToken,
}

impl Engine {
    /// Starts at once; the store is opened in the background. Needs a Tokio runtime.
    pub fn start(setup: Setup) -> Result<Arc<Self>, Error> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::Setup("start the batcher inside a Tokio runtime".into()))?;
        let setup = Arc::new(setup);
        let (leases, mut leased) = tokio::sync::mpsc::unbounded_channel();
        let engine = Arc::new(Self {
            store: Store::start(Arc::clone(&setup), move |lease| drop(leases.send(lease)))?,
            setup,
            http: Arc::default(),
            attendants: Arc::default(),
            flights: TaskTracker::new(),
            stopped: CancellationToken::new(),
        });
        let weak = Arc::downgrade(&engine);
        runtime.spawn(async move {
            while let (Some(lease), Some(engine)) = (leased.recv().await, weak.upgrade()) {
                let flight = engine
                    .stopped
                    .clone()
                    .run_until_cancelled_owned(flight::fly(Arc::clone(&engine), lease));
                engine.flights.spawn(flight);
            }
        });
        Ok(engine)
    }

    /// Sends nothing more, and gives requests in flight `grace` to end.
    pub async fn drain(&self, grace: Duration) {
        self.store.stop_dispatching();
        self.flights.close();
        // A round trip, so that leases made before the stop have arrived.
        let _ = tokio::time::timeout(grace, async {
            let _ = self.ready().await;
            tokio::task::yield_now().await;
            self.flights.wait().await;
        })
        .await;
    }

    /// Drops requests still in flight, and leaves their tasks for another process.
    pub async fn stop(&self) {
        self.stopped.cancel();
        self.store.close().await;
    }

    /// Whether the store can be used.
    pub async fn ready(&self) -> Result<(), Error> {
        self.store.write(|_| Ok(())).await
    }

    /// Commits a job and returns its key. Its events go to `listener` for as long as that lives.
    pub async fn submit(
        self: &Arc<Self>,
        mut submission: Submission,
        listener: Option<&Arc<Listener>>,
    ) -> Result<String, Error> {
        submission.options.company = self.confine(submission.options.company)?;
        let attendant = Attendant {
            closure: submission.closure.clone(),
            listener: listener.map_or(Weak::new(), Arc::downgrade),
        };
        let attended = attendant.closure.is_some() || listener.is_some();
        let job = submission.check(&self.setup, attended)?;
        let key = job.key.clone();
        if attended {
            // Before the commit, which may already lease the task.
            self.attendants().insert(key.clone(), attendant);
        }
        let submitted = self.store.write(move |tx| tx.submit(&job));
        if attended {
            let (attendants, store) = (Arc::downgrade(&self.attendants), self.store.clone());
            tokio::spawn(async move {
                let _ = wait(&store, &Query::job(&key)).await;
                attendants.upgrade()?.lock().unwrap_or_else(PoisonError::into_inner).remove(&key)
            });
        }
        submitted.await
    }

    /// What `submission`, whose entries must be prompts, would take. Nothing is sent.
    pub async fn forecast(&self, mut submission: Submission) -> Result<Forecast, Error> {
        submission.options.company = self.confine(submission.options.company)?;
        let job = submission.check(&self.setup, false)?;
        let endpoint = self.setup.endpoints.get(Some(&job.spec.provider))?;
        let (answers, prospects, job) = self
            .store
            .read(move |tx| {
                Ok((
                    tx.earlier_answers(&job)?,
                    tx.prospects(&job.spec, job.tasks.len() as u32)?,
                    job,
                ))
            })
            .await?;
        let due: Vec<_> = job
            .tasks
            .iter()
            .zip(answers)
            .filter_map(|(task, answer)| answer.is_none().then_some(task))
            .collect();
        Ok(forecast::forecast(&job, &due, endpoint, prospects))
    }

    /// Checks `query`, and fixes which tasks it means.
    pub async fn select(&self, query: Query) -> Result<Query, Error> {
        let query = self.confine_query(query)?;
        self.store.read(|tx| tx.pin(query)).await
    }

    /// Returns when no task of `query` is unfinished.
    pub async fn wait(&self, query: &Query) -> Result<(), Error> {
        wait(&self.store, &self.confine_query(query.clone())?).await
    }

    /// One page of tasks, with figures over all of them. Without `inline`, only a cursor to them.
    pub async fn list(&self, mut cursor: Cursor, inline: bool) -> Result<List, Error> {
        cursor.query = self.confine_query(cursor.query)?;
        self.store.read(move |tx| page::list(tx, &cursor, inline)).await
    }

    /// Up to `most` tasks with their whole answers. Moves `cursor` past them, except that with
    /// `until_pending` it stops at the first unfinished one, which is then the last returned.
    pub async fn read(
        &self,
        cursor: &mut Cursor,
        most: usize,
        until_pending: bool,
    ) -> Result<Vec<TaskView>, Error> {
        let mut start = cursor.clone();
        start.query = self.confine_query(start.query)?;
        let (tasks, next) =
            self.store.read(move |tx| page::read(tx, start, most, until_pending)).await?;
        *cursor = next;
        Ok(tasks)
    }

    pub async fn pending(&self, job: &str) -> Result<u32, Error> {
        let (job, query) = (job.to_owned(), self.confine_query(Query::job(job))?);
        self.store.read(move |tx| tx.pin(query).and_then(|_| tx.pending(&job))).await
    }

    /// How many tasks of a job took the answers of an earlier run.
    pub async fn reused(&self, job: &str) -> Result<u32, Error> {
        let query = self.confine_query(Query::job(job))?;
        self.store.read(move |tx| tx.reused(&query)).await
    }

    /// Closes a group's window. Returns how many tasks that released, and the query for those that
    /// are unfinished or finished within `recent`.
    pub async fn flush(
        &self,
        company: String,
        group: String,
        agent: Option<String>,
        recent: Millis,
    ) -> Result<(usize, Query), Error> {
        let company = self.company(Some(company))?;
        let flush = self.store.write(move |tx| {
            let flushed = tx.flush(&company, &group)?;
            let since = Some(tx.now.saturating_sub(recent));
            Ok((
                flushed,
                tx.pin(Query {
                    company: Some(company),
                    group: Some(group),
                    agent,
                    since,
                    ..Query::default()
                })?,
            ))
        });
        flush.await
    }

    pub async fn resume(&self, query: Query) -> Result<usize, Error> {
        let query = self.confine_query(query)?;
        self.store.write(move |tx| tx.resume(&query)).await
    }

    pub async fn cancel(&self, query: Query) -> Result<usize, Error> {
        let query = self.confine_query(query)?;
        self.store.write(move |tx| tx.cancel(&query)).await
    }

    pub async fn set_state(
        &self,
        company: String,
        key: String,
        value: Option<serde_json::Value>,
    ) -> Result<(), Error> {
        let company = self.company(Some(company))?;
        submission::check_name("company", Some(&company))?;
        submission::check_name("key", Some(&key))?;
        let json = value.map(|value| value.to_string());
        submission::check_size("value", json.as_deref().unwrap_or_default(), &self.setup)?;
        self.store.write(move |tx| tx.set_state(&company, &key, json.as_deref())).await
    }

    pub async fn status(&self, company: Option<String>) -> Result<Status, Error> {
        let company = self.confine(company)?;
        self.store.read(move |tx| tx.status(company.as_deref())).await
    }

    /// What the default provider allows now, where one credit takes `unit` of it.
    pub async fn allowance(&self, unit: Cost) -> Result<Allowance, Error> {
        let provider = self.setup.config.batching.provider.as_deref();
        let endpoint = Arc::clone(self.setup.endpoints.get(provider)?);
        self.store.read(move |tx| tx.allowance(&endpoint, unit)).await
    }

    /// Puts an event in the outbox, without waiting for that.
    pub fn emit(&self, company: String, fact: Fact) {
        let company = self.tenant().map_or(company, String::from);
        drop(self.store.write(move |tx| tx.emit(&company, fact)));
    }

    pub async fn outbox(&self) -> Result<Outbox, Error> {
        self.store.read(|tx| tx.outbox()).await
    }

    pub async fn clear_outbox(&self, mark: i64) -> Result<(), Error> {
        self.store.write(move |tx| tx.clear_outbox(mark)).await
    }

    /// Returns when this process has put events in the outbox since it last did.
    pub async fn has_events(&self) {
        self.store.signals.events.notified().await;
    }

    /// Tries a provider with a very small request, and says how long it took or what went wrong.
    pub async fn try_provider(&self, endpoint: &Endpoint) -> Result<Millis, String> {
        let prompt = Prompt { user: "Reply with the word OK.".into(), ..Prompt::default() };
        let (call, started, mut end) =
            (Call { prompts: vec![prompt], output_cap: 16, schema: None }, now(), None);
        let limit = self.setup.config.limits.max_event_bytes.get();
        let mut note_end = |piece| {
            if let Piece::End(_, found) = piece {
                end = Some(found);
            }
        };
        let result = self.http.call(endpoint, &call, limit, &mut note_end).await;
        match reply::final_end(end, &result) {
            End::Failed(failure) => Err(failure.describe(endpoint, true)),
            End::Stopped | End::CutOff => Ok(now() - started),
        }
    }

    fn attendants(&self) -> MutexGuard<'_, HashMap<String, Attendant>> {
        self.attendants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn wait(store: &Store, query: &Query) -> Result<(), Error> {
    let mut query = query.clone();
    loop {
        let watched = query.clone();
        let Some((task, ended)) = store.read(move |tx| tx.watch(&watched)).await? else {
            return Ok(());
        };
        let _ = ended.await;
        query.last = Some(task);
    }
}
