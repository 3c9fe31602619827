//! Takes one step of a provider's batch: creates it, looks for it, polls it, collects it or clears it away.

mod creation;
mod results;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::compose::compose;
use super::request::persist;
use super::{Engine, raw};
use crate::failure::TaskFailure;
use crate::operations::Transaction;
use crate::operations::lease::Lease;
use crate::operations::provider_batch::{self, Claim, step};
use crate::provider::batch_api::{self, BatchApi};
use crate::provider::{self, Class, Failure};
use crate::queue::RequestId;
use crate::queue::provider_batch::{ProviderBatch, Stage};
use crate::task::Error;

/// Requests that are read from the store, or settled, at a time.
const GROUP: usize = 100;
/// After these, files are left for the provider to expire.
const MOST_CLEARINGS: u32 = 10;
/// How often a lone request is offered to a queue that has no room: for most of a day.
const MOST_REFUSALS: u32 = 1_000;

/// Why a step has ended early.
enum Break {
    /// It is to be taken again later.
    Failed(Failure),
    /// Another process has the batch now, or the store cannot be used.
    Lost,
}

impl From<Failure> for Break {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

struct Collector<'a> {
    engine: &'a Engine,
    api: BatchApi<'a>,
    claim: &'a Claim,
    /// As of its last change.
    batch: ProviderBatch,
}

/// Puts the request of `lease` in the batch that is being filled.
pub(super) async fn defer(engine: &Engine, lease: Arc<Lease>) {
    let tag = ProviderBatch::default().tag();
    let bytes = line(&lease, &tag).len() + 1;
    persist(engine, move |tx| provider_batch::defer(tx, &lease, bytes)).await;
}

fn line(lease: &Lease, tag: &str) -> String {
    let body = match lease.spec.raw() {
        // The provider rejects a damaged one, which fails its task.
        Some(raw) => raw::compose(lease, raw)
            .and_then(|call| serde_json::from_str(&call.body).ok())
            .unwrap_or_default(),
        None => provider::body(&lease.endpoint, &compose(lease).0),
    };
    batch_api::line(&lease.endpoint, body, tag, lease.request.id)
}

pub(super) async fn advance(engine: Arc<Engine>, claim: Claim) {
    let api = BatchApi { http: &engine.http, endpoint: &claim.endpoint };
    let mut collector =
        Collector { engine: &engine, api, claim: &claim, batch: claim.batch.clone() };
    let cause = match AssertUnwindSafe(collector.step()).catch_unwind().await {
        Ok(Ok(())) => return,
        Ok(Err(Break::Failed(failure))) => Some(collector.public_cause(&failure).to_string()),
        Ok(Err(Break::Lost)) | Err(_) => None,
    };
    if let Some(cause) = &cause {
        let (provider, company) = (&claim.endpoint.name, &claim.batch.origin.company);
        tracing::info!(provider, company, "a call to the Batch API failed: {cause}");
    }
    let _ = collector
        .change(move |tx, batch| {
            cause.iter().for_each(|cause| batch.note_trouble(cause, tx.now));
            batch.wait(tx.now);
            Ok(())
        })
        .await;
}

impl Collector<'_> {
    async fn step(&mut self) -> Result<(), Break> {
        match self.batch.stage.clone() {
            Stage::Filling | Stage::Sealed => self.create().await,
            Stage::Creating(search) => self.look_for(search).await,
            Stage::Running(id) => self.poll(&id).await,
            Stage::Clearing(_) => self.clear().await,
        }
    }

    /// Ends the batch in one transaction with `last`, and deletes these `leftovers` and its upload.
    async fn close(
        &mut self,
        leftovers: Vec<String>,
        last: impl Fn(&mut Transaction<'_>, &mut ProviderBatch) -> Result<(), Error>
        + Send
        + Sync
        + 'static,
    ) -> Result<(), Break> {
        self.change(move |tx, batch| {
            last(tx, batch)?;
            let upload = batch.input_file.as_deref().map(batch_api::file_path);
            batch.enter(Stage::Clearing(leftovers.iter().cloned().chain(upload).collect()));
            Ok(())
        })
        .await?;
        self.clear().await
    }

    async fn clear(&mut self) -> Result<(), Break> {
        let Stage::Clearing(mut paths) = self.batch.stage.clone() else { return Ok(()) };
        // From here on, the store has the only copy of the answers.
        self.flush().await?;
        if self.batch.uploads > self.batch.input_file.is_some().into() {
            paths.extend(self.api.uploads(&self.batch.tag()).await.unwrap_or_default());
            paths.sort();
            paths.dedup();
        }
        let mut results =
            join_all(paths.iter().map(|path| self.api.delete(path))).await.into_iter();
        paths.retain(|_| {
            results.next().is_some_and(|it| it.is_err_and(|it| it.class != Class::NotFound))
        });
        if self.batch.tries >= MOST_CLEARINGS && !paths.is_empty() {
            let (name, paths) = (&self.claim.endpoint.name, std::mem::take(&mut paths).join(", "));
            tracing::warn!(
                "provider `{name}` does not delete {paths}; delete them there, or let them expire"
            );
        }
        self.change(move |tx, batch| {
            batch.stage = Stage::Clearing(paths.clone());
            batch.wait(tx.now);
            Ok(())
        })
        .await
    }

    async fn change(
        &mut self,
        change: impl Fn(&mut Transaction<'_>, &mut ProviderBatch) -> Result<(), Error>
        + Send
        + Sync
        + 'static,
    ) -> Result<(), Break> {
        let claimed = self.claim.batch.clone();
        let changed = persist(self.engine, move |tx| step::change(tx, &claimed, &change)).await;
        self.batch = changed.flatten().ok_or(Break::Lost)?;
        Ok(())
    }

    async fn flush(&self) -> Result<(), Break> {
        self.engine.store.flush().await.map_err(|error| {
            tracing::error!("a provider's batch waits for the store: {error}");
            Break::Lost
        })
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Transaction<'_>, &Claim) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Break> {
        let claim = self.claim.clone();
        self.engine.store.read(move |tx| read(tx, &claim)).await.map_err(|_| Break::Lost)
    }

    async fn unsettled(&self) -> Result<Vec<RequestId>, Break> {
        self.read(|tx, claim| step::request_ids(tx, claim.batch.id)).await
    }

    async fn leases(&self, ids: Vec<RequestId>) -> Result<Vec<Option<Lease>>, Break> {
        self.read(move |tx, claim| ids.into_iter().map(|id| step::lease(tx, claim, id)).collect())
            .await
    }

    /// It is being tried with another key than it was made under.
    fn has_other_key(&self) -> bool {
        self.claim.endpoint.pool != self.batch.origin.pool
    }

    fn public_cause(&self, failure: &Failure) -> TaskFailure {
        self.error(failure).quote("")
    }

    fn error(&self, failure: &Failure) -> TaskFailure {
        let mut error = failure.of_task(&self.claim.endpoint);
        let is_of_model =
            failure.report.as_ref().is_some_and(|it| it.1["code"] == "model_not_found");
        if failure.class != Class::NotFound || is_of_model {
            return error;
        }
        let (what, remedy) = match self.batch.stage {
            Stage::Running(_) => (
                "does not know the batch",
                "use a key of the project that it was made in, or cancel the job twice to give it up",
            ),
            _ => ("has no Batch API", "use another `tier`"),
        };
        error.parts.cause = format!("provider `{}` {what}", self.claim.endpoint.name);
        error.quote("").remedy(remedy)
    }
}
