//! Requests of the batch tier: how they join a provider's batch, and who takes that batch's next step.

pub mod claims;
pub mod step;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use llm_batcher_base::config::Tier;

use super::Transaction;
use super::lease::Lease;
use crate::digest::random_id;
use crate::provider::Endpoint;
use crate::queue::TaskId;
use crate::queue::job::Job;
use crate::queue::provider_batch::{Halt, Load, Origin, ProviderBatch, Stage};
use crate::queue::task::State;
use crate::storage::jobs;
use crate::storage::tasks::{self, Filter};
use crate::storage::{Result, provider_batches, requests};

/// A provider's batch whose next step this process is to take.
#[derive(Debug, Clone)]
pub struct Claim {
    pub batch: ProviderBatch,
    pub endpoint: Arc<Endpoint>,
}

/// Moves the request of `lease`, whose line has so many `bytes`, out of its slot and into a batch.
pub fn defer(tx: &mut Transaction<'_>, lease: &Lease, bytes: usize) -> Result<()> {
    let Some(request) = requests::take(tx.sql, lease.request.id)? else { return Ok(()) };
    let input = request.ticket.cost.input;
    let load = Load {
        requests: 1,
        tasks: request.tasks.len() as i64,
        bytes: bytes as i64,
        input,
        tokens: request.reserved.tokens,
        usd: request.reserved.usd,
    };
    let first = tasks::load(tx.sql, request.tasks.first().copied())?.pop().unwrap_or_default();
    let origin = Origin {
        pool: lease.endpoint.pool.clone(),
        account: request.account,
        company: lease.company.clone(),
        group: request.group.clone(),
        spec: request.spec.clone(),
        job: jobs::by_id(tx.sql, first.job)?.filter(|job| job.is_listed).map_or(0, |job| job.id),
    };
    let mut filling = provider_batches::filling(tx.sql, &origin)?;
    if let Some(full) = filling.take_if(|batch| !batch.has_room(load)) {
        provider_batches::save(
            tx.sql,
            &ProviderBatch { stage: Stage::Sealed, due_at: tx.now, ..full },
        )?;
    }
    let mut batch = filling.unwrap_or_else(|| ProviderBatch::open(random_id(), origin, tx.now));
    batch.price = batch.price.or(lease.prices.price);
    batch.add(load, request.fallback_at, tx.now);
    provider_batches::save(tx.sql, &batch)?;
    provider_batches::insert_request(tx.sql, batch.id, &request, load, &lease.tasks)
}

/// Whether no other batch of its pool is in the provider's queue, or on its way there.
fn is_alone(tx: &Transaction<'_>, batch: &ProviderBatch) -> Result<bool> {
    let takes_room =
        |it: &ProviderBatch| it.may_be_at_provider() || it.is_unsent() && it.holder.is_some();
    let all = provider_batches::of_pool(tx.sql, &batch.origin.pool)?;
    Ok(!all.iter().any(|other| other.id != batch.id && takes_room(other)))
}

/// Cancels each batch whose every unfinished task is in `filter`. Returns the tasks that are to stay
/// running until the provider has said which of them it had finished.
pub(super) fn cancel(tx: &mut Transaction<'_>, filter: &Filter) -> Result<HashSet<TaskId>> {
    let (batches, mut spared) = (provider_batches::of_company(tx.sql, None)?, HashSet::new());
    let mut running = HashMap::new();
    if !batches.is_empty() {
        filter.clone().unfinished().each(tx.sql, |task, _| {
            if let State::Running(request) = *task.state() {
                running.insert(task.id, request);
            }
            Ok(true)
        })?;
    }
    let mut touched = HashMap::new();
    for request in running.values().collect::<HashSet<_>>() {
        touched
            .extend(provider_batches::of_request(tx.sql, *request)?.map(|batch| (batch.id, batch)));
    }
    for mut batch in touched.into_values() {
        let mut wanted = Vec::new();
        for (request, _) in provider_batches::requests(tx.sql, batch.id)? {
            let unfinished = tasks::unfinished_among(tx.sql, request.tasks.iter().copied())?;
            wanted.extend(unfinished.into_iter().map(|(task, _)| task));
        }
        if !wanted.iter().all(|task| running.contains_key(task)) {
            continue;
        }
        // Cancelling again gives up on a batch that cannot be reached.
        let has_key = tx.me.setup.endpoints.usable().any(|it| it.pool == batch.origin.pool);
        let is_given_up =
            batch.halt == Some(Halt::Cancelled) && (batch.trouble.is_some() || !has_key);
        if batch.may_be_at_provider() && !is_given_up {
            spared.extend(wanted);
        }
        if batch.stage == Stage::Filling {
            batch.stage = Stage::Sealed;
        }
        batch.stop(Halt::Cancelled, tx.now);
        provider_batches::save(tx.sql, &batch)?;
    }
    Ok(spared)
}

/// Whether `job` goes on without its submitter, as one with a provider's batch does.
pub(super) fn outlives_submitter(tx: &Transaction<'_>, job: &Job) -> Result<bool> {
    let is_deferred = tx.spec_of(job)?.is_some_and(|spec| spec.tier == Tier::Batch);
    Ok(is_deferred && (!job.is_listed || !provider_batches::of_job(tx.sql, job.id)?.is_empty()))
}

/// Has the batches of `job` looked at now, and not at their next poll.
pub(super) fn hasten(tx: &Transaction<'_>, job: &Job) -> Result<()> {
    let running =
        provider_batches::of_job(tx.sql, job.id)?.into_iter().filter(|it| it.may_be_at_provider());
    running
        .into_iter()
        .try_for_each(|it| provider_batches::save(tx.sql, &ProviderBatch { due_at: tx.now, ..it }))
}
