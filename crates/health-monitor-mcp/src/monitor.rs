//! All that the monitor can be asked, whether through a tool, a command or a route.

use std::sync::Arc;

use llm_batcher_base::config::Timeline;
use llm_batcher_base::event::Event;
use llm_batcher_base::job::JobSummary;
use llm_batcher_base::time::{Millis, now};
use llm_batcher_store::{Location, StoreError};
use tokio::sync::Mutex;

use crate::alerts::{self, Evidence, FAILURE_SPAN, LOSS_SPAN, STALL_SPAN};
use crate::health::Health;
use crate::history::History;
use crate::job_pages::{JobFilter, JobPage};
use crate::metrics::{Scope, Summary};
use crate::paths::{Flags, Paths};
use crate::present::Present;
use crate::prometheus::{MOST_COMPANIES, Scrape};
use crate::store::{MOST_SESSIONS, Store, View};
use crate::timeline::{self, Expand, Page, Rules, Session, Step};

const SESSIONS_LISTED: i64 = 20;

/// Enough to tell whether tasks fail often.
const JOBS_WEIGHED: u32 = 300;

pub struct Monitor {
    location: Location,
    rules: Rules,
    paths: Paths,
    /// Opened on first use. A host shows a refused call's message, but seldom a dead server's.
    store: Arc<Mutex<Option<Store>>>,
}

impl Monitor {
    pub fn new(location: Location, timeline: &Timeline, paths: Paths) -> Self {
        Self { location, rules: Rules::new(timeline), paths, store: Arc::default() }
    }

    /// Returns how many of `events` were new.
    pub async fn record(&self, events: Vec<Event>) -> Result<usize, StoreError> {
        self.with_store(move |store| store.record(&events, now())).await
    }

    /// Adds each step to the timeline of the session that it comes with.
    pub async fn append(
        &self,
        company: String,
        steps: Vec<(String, Step)>,
    ) -> Result<(), StoreError> {
        self.with_store(move |store| store.append(&company, &steps, now())).await
    }

    pub async fn summarise(
        &self,
        scope: Scope,
        group: Option<String>,
    ) -> Result<Summary, StoreError> {
        self.read(scope, move |view, span| {
            let mut period = view.breakdown(span)?;
            period.0.retain(|key, _| group.as_ref().is_none_or(|group| *group == key.group));
            Ok(Summary::new(&period))
        })
        .await
    }

    pub async fn jobs(&self, scope: Scope, filter: JobFilter) -> Result<JobPage, StoreError> {
        let paths = self.paths_for(&scope);
        self.read(scope, move |view, span| {
            Ok(filter.page_of(
                view.jobs(None, span, filter.depth())?,
                &flags(paths.as_ref(), view.present()?.as_ref()),
            ))
        })
        .await
    }

    pub async fn job(&self, scope: Scope, id: String) -> Result<Option<JobSummary>, StoreError> {
        self.read(scope, move |view, _| {
            Ok(view
                .jobs(id.trim().split('-').next(), None, 1)?
                .pop()
                .map(|job| JobSummary { launch: None, ..job }))
        })
        .await
    }

    /// All that are kept, the most recent first.
    pub async fn sessions(&self, scope: Scope) -> Result<Vec<Session>, StoreError> {
        self.read(scope, |view, _| view.sessions(None, MOST_SESSIONS)).await
    }

    pub async fn health(&self, scope: Scope) -> Result<Health, StoreError> {
        let paths = self.paths_for(&scope);
        self.read(scope, move |view, span| {
            Ok(Health::new(&view.breakdown(span)?, evidence(view, paths.as_ref())?))
        })
        .await
    }

    /// With a `group`, the points are that group's alone.
    pub async fn history(
        &self,
        scope: Scope,
        group: Option<String>,
    ) -> Result<History, StoreError> {
        self.read(scope, move |view, span| {
            Ok(History::new(view.series(group.as_deref(), span)?, &view.breakdown(span)?))
        })
        .await
    }

    /// A page of `session`, or else of the most recent one.
    pub async fn timeline(
        &self,
        scope: Scope,
        session: Option<String>,
        before: Option<i64>,
        expand: Expand,
    ) -> Result<Page, StoreError> {
        let rules = self.rules.clone();
        let name =
            session.filter(|name| !name.trim().is_empty()).map(|name| timeline::identifier(&name));
        self.read(scope, move |view, _| {
            let mut page =
                Page { sessions: view.sessions(None, SESSIONS_LISTED)?, ..Page::default() };
            if let Some(session) = view.sessions(name.as_deref(), 1)?.into_iter().next() {
                let calls = view.calls(&session.session)?;
                page.calls_dropped = Some(session.calls - calls.len() as i64).filter(|n| *n > 0);
                page.session = Some(session.session);
                page.fill(&calls, &rules, before, &expand);
            }
            Ok(page)
        })
        .await
    }

    pub async fn scrape(&self, scope: Scope) -> Result<Scrape, StoreError> {
        self.read(scope, |view, _| {
            let evidence = evidence(view, None)?;
            Ok(Scrape {
                named: view.first_companies(MOST_COMPANIES)?,
                all_time: view.breakdown(None)?,
                alerts: alerts::raise(&evidence),
                present: evidence.present,
            })
        })
        .await
    }

    fn paths_for(&self, scope: &Scope) -> Option<Paths> {
        (!scope.has_token).then(|| self.paths.clone())
    }

    /// Hands `work` what `scope`'s company may see, and its span.
    async fn read<T: Send + 'static>(
        &self,
        scope: Scope,
        work: impl FnOnce(&View, Option<Millis>) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.with_store(move |store| {
            store.view(scope.company(), now(), |view| work(view, scope.span()))
        })
        .await
    }

    /// Runs `work` on a thread that may block. Calls take their turns in order of arrival.
    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (location, mut slot) =
            (self.location.clone(), Arc::clone(&self.store).lock_owned().await);
        let turn = tokio::task::spawn_blocking(move || {
            let is_current = |store: &Store| {
                store.check_in_place().inspect_err(|error| tracing::warn!("{error}")).is_ok()
            };
            let mut store =
                slot.take().filter(is_current).map_or_else(|| Store::open(&location), Ok)?;
            let result = work(&mut store)?;
            // Not kept after a failure, so that the next call finds a repaired or replaced store.
            *slot = Some(store);
            Ok(result)
        });
        turn.await.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
    }
}

fn flags(paths: Option<&Paths>, present: Option<&Present>) -> Flags {
    Flags::new(paths.cloned(), present.map(|it| &it.snapshot.launch))
}

/// Without `paths` it names no file of the server.
fn evidence(view: &View, paths: Option<&Paths>) -> Result<Evidence, StoreError> {
    let mut present = view.present()?;
    present.iter_mut().filter(|_| paths.is_none()).for_each(Present::drop_paths);
    Ok(Evidence {
        flags: flags(paths, present.as_ref()),
        losses: view.breakdown(Some(LOSS_SPAN))?,
        lately: view.breakdown(Some(FAILURE_SPAN))?,
        jobs: view.jobs(None, Some(FAILURE_SPAN), JOBS_WEIGHED)?,
        progress: view.breakdown(Some(STALL_SPAN))?,
        present,
    })
}
