//! The running batcher: it takes submissions to the store, and sends the requests that come back.

mod calls;
mod checks;
mod compose;
mod diagnosis;
mod forecast;
mod jobs;
mod limits;
mod listener;
mod misplaced;
mod output;
mod probe;
mod provider_batch;
mod raw;
mod receipt;
mod render;
mod reply;
mod request;
mod resolve;
mod schedules;
mod submission;
mod sweep;
mod tenancy;
mod training;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use checks::is_usable_schema;
pub use forecast::Forecast;
use futures_util::FutureExt;
pub use jobs::CheckedRun;
pub use listener::Listener;
use llm_batcher_base::event::Fact;
use llm_batcher_base::time::{Millis, now};
use parking_lot::{Mutex, MutexGuard};
pub use render::{Content, Flaw, ItemUse, PromptFn, Template, WORKER_COMMAND, run_worker};
pub use submission::{Entry, Reuse, Submission};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cost::CostModel;
use crate::operations::listing::{Listing, TaskView};
use crate::operations::plans;
use crate::operations::query::{self, Query};
use crate::operations::reuse;
use crate::operations::status::{self, Overview};
use crate::operations::{control, quota, upkeep};
use crate::policy::credits::{Allowance, RateCost};
use crate::provider::Http;
use crate::queue::admit::NewJob;
use crate::queue::job::Ownership;
use crate::runtime::{Assignment, Store};
use crate::setup::Setup;
use crate::spec::Spec;
use crate::storage::events::{self, Outbox, Receipt};
use crate::task::Error;

const CAP_POLL: Duration = Duration::from_millis(200);

/// What only the submitting process has of a job.
#[derive(Clone)]
struct LocalJob {
    /// Keeps it in memory, since the store may have only part of it.
    _spec: Arc<Spec>,
    closure: Option<PromptFn>,
    listener: Weak<Listener>,
    /// Its only task's input at each fallback, if it is a call.
    inputs: Arc<HashMap<String, String>>,
}

pub struct Engine {
    pub setup: Arc<Setup>,
    store: Store,
    http: Arc<Http>,
    /// By their keys.
    local_jobs: Arc<Mutex<HashMap<String, LocalJob>>>,
    workers: Arc<render::Pool>,
    requests: TaskTracker,
    stopped: CancellationToken,
}

impl Engine {
    /// Starts at once; the store is opened in the background. Needs a Tokio runtime.
    pub fn start(setup: Setup) -> Result<Arc<Self>, Error> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::Setup("start the batcher inside a Tokio runtime".into()))?;
        let setup = Arc::new(setup);
        let (leases, mut leased) = tokio::sync::mpsc::unbounded_channel();
        let send = move |lease| drop(leases.send(lease));
        let store = Store::start(Arc::clone(&setup), send)?;
        let engine = Arc::new(Self::new(setup, store));
        let weak = Arc::downgrade(&engine);
        runtime.spawn(sweep::keep_sweeping(weak.clone()));
        runtime.spawn(async move {
            while let (Some(work), Some(engine)) = (leased.recv().await, weak.upgrade()) {
                let work = match work {
                    Assignment::Request(lease) => {
                        request::send(Arc::clone(&engine), *lease).boxed()
                    }
                    Assignment::ProviderBatch(claim) => {
                        provider_batch::advance(Arc::clone(&engine), *claim).boxed()
                    }
                };
                engine.requests.spawn(engine.stopped.clone().run_until_cancelled_owned(work));
            }
        });
        Ok(engine)
    }

    fn new(setup: Arc<Setup>, store: Store) -> Self {
        let (http, local_jobs, workers, requests, stopped) = Default::default();
        Self { setup, store, http, local_jobs, workers, requests, stopped }
    }

    /// Sends nothing more, and gives requests in flight `grace` to end.
    pub async fn drain(&self, grace: Duration) {
        self.store.stop_dispatching();
        self.requests.close();
        // A round trip, so that leases made before the stop have arrived.
        let _ = tokio::time::timeout(grace, async {
            let _ = self.ready().await;
            tokio::task::yield_now().await;
            self.requests.wait().await;
        })
        .await;
    }

    /// Drops requests still in flight, and pauses or ends the jobs that only this process may send.
    pub async fn withdraw(&self) -> Result<(), Error> {
        self.store.stop_dispatching();
        self.stopped.cancel();
        self.store.write(upkeep::withdraw).await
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

    /// Returns once all that has been committed would survive a power cut.
    pub async fn flush_to_disk(&self) -> Result<(), Error> {
        self.store.flush().await
    }

    /// Why the store could not be used at the last try. It has been logged, or given to a command.
    pub fn store_trouble(&self) -> Option<Error> {
        self.store.trouble()
    }

    /// Commits a job and returns its key. Its events go to `listener` for as long as that lives.
    pub async fn submit(
        self: &Arc<Self>,
        mut submission: Submission,
        listener: Option<&Arc<Listener>>,
    ) -> Result<String, Error> {
        submission.settings.company = self.confine(submission.settings.company)?;
        let closure = submission.closure.clone();
        let is_local = closure.is_some() || listener.is_some();
        // Without a closure, nothing is left to keep once the listener has gone.
        let unheard = listener.filter(|_| closure.is_none()).map(|it| it.dropped());
        if is_local {
            submission.ownership = Ownership::Attended;
        }
        let input = |it: &Submission| {
            Some((it.settings.provider.clone()?, it.entries.first()?.input.clone()))
        };
        let inputs = Arc::new(submission.at_fallbacks.iter().filter_map(input).collect());
        let job = submission.into_job(&self.setup)?;
        let key = job.key.clone();
        if is_local {
            let listener = listener.map_or(Weak::new(), Arc::downgrade);
            let local =
                LocalJob { _spec: self.store.hold_spec(&job.spec), closure, listener, inputs };
            // Before the commit, which may already lease the task.
            self.local_jobs().insert(key.clone(), local);
        }
        let submitted = self.store.submit(job);
        if !is_local {
            return submitted.await;
        }
        // In a task of its own, which forgets the job at its end even if the caller has left.
        let (local_jobs, store) = (Arc::downgrade(&self.local_jobs), self.store.clone());
        let (caller, reply) = oneshot::channel();
        tokio::spawn(async move {
            let _ = caller.send(submitted.await);
            match unheard {
                Some(unheard) => unheard.cancelled().await,
                None => drop(store.wait(Query::job(&key)).await),
            }
            local_jobs.upgrade()?.lock().remove(&key)
        });
        reply.await.unwrap_or(Err(Error::Stopped))
    }

    /// What `submission`, whose entries must be prompts, would take. Nothing is sent.
    pub async fn forecast(&self, mut submission: Submission) -> Result<Forecast, Error> {
        submission.settings.company = self.confine(submission.settings.company)?;
        self.forecast_job(submission.into_job(&self.setup)?).await
    }

    async fn forecast_job(&self, mut job: NewJob) -> Result<Forecast, Error> {
        let endpoint = Arc::clone(self.setup.endpoints.get(Some(&job.spec.destination.provider))?);
        let terms = endpoint.terms_at(now());
        let forecast = self.store.read(move |tx| {
            let profiles = tx.rows.profiles(&job.spec, &job.company)?;
            let (spec, dedupes) = (Arc::clone(&job.spec), job.settings.dedupe);
            let cost_model =
                CostModel { spec: &spec, terms: &terms, profiles: &profiles, now: tx.now };
            // Both ways, to say what `dedupe` saves or would save.
            let mut sources = |dedupes| {
                job.settings.dedupe = dedupes;
                reuse::sources(tx, &job)
            };
            let (all, distinct) = (sources(false)?, sources(true)?);
            job.settings.dedupe = dedupes;
            let credits = status::credits(tx, &endpoint.pool)?;
            let load = job.workload(if dedupes { &distinct } else { &all });
            let options = plans::options(tx, &spec, &job.company, load)?;
            Ok(forecast::forecast(
                &job,
                [&all, &distinct],
                &options,
                cost_model,
                &endpoint,
                &credits,
            ))
        });
        forecast.await
    }

    /// Checks `query`, and fixes which tasks it means.
    pub async fn select(&self, query: Query) -> Result<Query, Error> {
        let query = self.confine_query(query)?;
        self.store.read(move |tx| query::pin(tx, &query)).await
    }

    /// Returns when no task of `query` is unfinished, or the job that it names has reached its cap.
    pub async fn wait(&self, query: &Query) -> Result<(), Error> {
        let query = self.confine_query(query.clone())?;
        tokio::select! {
            biased;
            ended = self.store.wait(query.clone()) => ended,
            Ok(true) = self.reaches_cap(query) => Ok(()),
        }
    }

    /// For each task of `job`, what returns when it has ended.
    pub async fn wait_each(
        &self,
        job: &str,
    ) -> Result<Vec<impl Future<Output = Result<(), Error>> + use<>>, Error> {
        self.store.wait_each(job.into(), self.confine(None)?).await
    }

    /// No task ends when a job is paused, so this looks now and then. False if there is no cap.
    async fn reaches_cap(&self, query: Query) -> Result<bool, Error> {
        let Some(key) = query.job else { return Ok(false) };
        loop {
            tokio::time::sleep(CAP_POLL).await;
            let (key, company) = (key.clone(), query.company.clone());
            let job = self.store.read(move |tx| query::job(tx, &key, company.as_deref())).await?;
            if job.cost_cap.is_none() || job.reached_cap().is_some() {
                return Ok(job.cost_cap.is_some());
            }
        }
    }

    /// Gives `read` the tasks of `query`, as they are at one moment.
    pub async fn list<T: Send + 'static>(
        &self,
        query: Query,
        read: impl FnOnce(&mut Listing<'_, '_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.store.list(self.confine_query(query)?, read).await
    }

    /// The first task of `query`.
    pub async fn task(&self, query: Query) -> Result<TaskView, Error> {
        self.list(query, |tasks| Ok(tasks.first()?.unwrap_or_default())).await
    }

    /// How many tasks of a job are unfinished.
    pub async fn pending(&self, job: &str) -> Result<u32, Error> {
        let (job, company) = (job.to_owned(), self.confine(None)?);
        self.store.read(move |tx| Ok(query::job(tx, &job, company.as_deref())?.pending)).await
    }

    /// Closes a group's window. Returns how many tasks that released.
    pub async fn close_window(&self, company: String, group: String) -> Result<usize, Error> {
        let company = self.company(Some(company))?;
        self.store.write(move |tx| control::flush(tx, &company, &group)).await
    }

    /// Closes a group's window and resumes its tasks. Returns how many tasks that released, and
    /// the query for those that are unfinished or finished within `recent`.
    pub async fn flush(
        &self,
        company: String,
        group: String,
        agent: Option<String>,
        recent: Millis,
    ) -> Result<(usize, Query), Error> {
        let company = self.company(Some(company))?;
        let all = Query {
            company: Some(company.clone()),
            group: Some(group.clone()),
            ..Query::default()
        };
        let flush = self.store.write(move |tx| {
            let flushed = control::flush(tx, &company, &group)? + control::resume(tx, &all)?;
            let (agent, since) = (agent.clone(), Some(tx.now.saturating_sub(recent)));
            Ok((flushed, query::pin(tx, &Query { agent, since, ..all.clone() })?))
        });
        flush.await
    }

    pub async fn resume(&self, query: Query) -> Result<usize, Error> {
        let query = self.confine_query(query)?;
        self.store.write(move |tx| control::resume(tx, &query)).await
    }

    /// Gives the jobs of `query` that have a cap on cost another one.
    pub async fn set_cap(&self, query: Query, usd: f64) -> Result<(), Error> {
        checks::check_cap(usd)?;
        let query = self.confine_query(query)?;
        self.store.write(move |tx| control::set_cap(tx, &query, usd)).await
    }

    pub async fn cancel(&self, query: Query) -> Result<usize, Error> {
        let query = self.confine_query(query)?;
        self.store.write(move |tx| control::cancel(tx, &query)).await
    }

    pub async fn set_state(
        &self,
        company: String,
        key: String,
        value: Option<serde_json::Value>,
    ) -> Result<(), Error> {
        let company = self.company(Some(company))?;
        checks::check_name("company", Some(&company))?;
        checks::check_name("key", Some(&key))?;
        let json = value.map(|value| value.to_string());
        checks::check_size("value", json.as_deref().unwrap_or_default(), &self.setup)?;
        self.store.write(move |tx| quota::set_state(tx, &company, &key, json.as_deref())).await?
    }

    pub async fn status(&self, company: Option<String>) -> Result<Overview, Error> {
        let company = self.confine(company)?;
        self.store.read(move |tx| status::overview(tx, company.as_deref())).await
    }

    /// What the default provider allows now, where one credit takes `unit` of it.
    pub async fn allowance(&self, unit: RateCost) -> Result<Allowance, Error> {
        let provider = self.setup.config.batching.provider.as_deref();
        let endpoint = Arc::clone(self.setup.endpoints.get(provider)?);
        self.store.read(move |tx| status::allowance(tx, &endpoint, unit)).await
    }

    /// Puts events in the outbox. Each names its own companies.
    pub async fn emit(&self, facts: Vec<Fact>) -> Result<(), Error> {
        let emit = self.store.write(move |tx| {
            facts.iter().for_each(|fact| tx.effects.emit(tx.wall, "", fact.clone()));
            Ok(())
        });
        emit.await
    }

    pub async fn outbox(&self) -> Result<Outbox, Error> {
        self.store.read(|tx| events::oldest(tx.sql)).await
    }

    pub async fn clear_outbox(&self, receipt: Receipt) -> Result<(), Error> {
        self.store.write(move |tx| events::delete(tx.sql, &receipt)).await
    }

    /// Returns when this process has put events in the outbox since it last did.
    pub async fn has_events(&self) {
        self.store.events().notified().await;
    }

    fn local_jobs(&self) -> MutexGuard<'_, HashMap<String, LocalJob>> {
        self.local_jobs.lock()
    }
}
