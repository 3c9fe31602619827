//! What the holder of a provider's batch records. A request leaves the store in the transaction that
//! settles it, so reading results again after a crash bills nothing twice.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Claim, is_alone};
use crate::digest::random_id;
use crate::failure::TaskFailure;
use crate::operations::lease::{Lease, Leased};
use crate::operations::task_changes::save_tasks;
use crate::operations::{Transaction, settle};
use crate::policy::health::Signal;
use crate::policy::usage::PriceList;
use crate::queue::RequestId;
use crate::queue::audit;
use crate::queue::provider_batch::{Halt, Load, ProviderBatch, Stage};
use crate::queue::request::Request;
use crate::queue::settle::Settlement;
use crate::queue::task::{Ending, Task};
use crate::storage::{Result, jobs, provider_batches, tasks};

/// Gives `change` the batch as it is now, and saves it. `None` if another has taken the `claim` over.
pub fn change(
    tx: &mut Transaction<'_>,
    claim: &ProviderBatch,
    change: impl FnOnce(&mut Transaction<'_>, &mut ProviderBatch) -> Result<()>,
) -> Result<Option<ProviderBatch>> {
    let found = provider_batches::load(tx.sql, claim.id)?;
    let Some(mut batch) = found.filter(|it| it.holder.is_some() && it.claim == claim.claim) else {
        return Ok(None);
    };
    change(tx, &mut batch)?;
    match &batch.stage {
        Stage::Clearing(left) if left.is_empty() && batch.holder.is_none() => {
            provider_batches::delete(tx.sql, batch.id)?;
        }
        _ => provider_batches::save(tx.sql, &batch)?,
    }
    Ok(Some(batch))
}

/// Those that are yet to be settled, in the order of the batch's file.
pub fn request_ids(tx: &Transaction<'_>, batch: i64) -> Result<Vec<RequestId>> {
    Ok(provider_batches::requests(tx.sql, batch)?.iter().map(|(request, _)| request.id).collect())
}

/// The provider's IDs of the batches that the store knows in `pool`.
pub fn known_ids(tx: &Transaction<'_>, pool: &str) -> Result<HashSet<String>> {
    let batches = provider_batches::of_pool(tx.sql, pool)?;
    Ok(batches.iter().filter_map(|batch| batch.progress()?.id).collect())
}

/// A request as it was leased, unless it is settled or damaged.
pub fn lease(tx: &mut Transaction<'_>, claim: &Claim, id: RequestId) -> Result<Option<Lease>> {
    let found = provider_batches::request::<Vec<Leased>>(tx.sql, claim.batch.id, id)?;
    let found =
        found.filter(|(request, tasks)| !tasks.is_empty() && tasks.len() == request.tasks.len());
    Ok(found.zip(tx.spec(&claim.batch.origin.spec)?).map(|((request, tasks), spec)| Lease {
        prices: PriceList { price: claim.batch.price, ..claim.endpoint.terms.prices },
        request,
        company: claim.batch.origin.company.clone(),
        endpoint: Arc::clone(&claim.endpoint),
        spec,
        tests_limits: false,
        tasks,
    }))
}

/// Before an upload, takes out what nobody wants, and gives what is over its limit a batch of its own.
pub fn trim(tx: &mut Transaction<'_>, batch: &mut ProviderBatch) -> Result<()> {
    let (mut room, mut over) = (batch.token_limit.unwrap_or(f64::MAX), Vec::new());
    let mut is_first = true;
    for (request, load) in provider_batches::requests(tx.sql, batch.id)? {
        if !settle::is_wanted(tx, &request)? {
            release(tx, batch, request.id, None)?;
            continue;
        }
        room -= load.input;
        if !std::mem::take(&mut is_first) && room < 0.0 {
            over.push((request, load));
        }
    }
    hand_on(tx, batch, &over)
}

/// Moves all its requests to a smaller batch, since the provider's queue had no room for them. `stated`
/// is the limit, if the provider named one.
pub fn shrink(
    tx: &mut Transaction<'_>,
    batch: &mut ProviderBatch,
    stated: Option<f64>,
) -> Result<()> {
    batch.token_limit = Some(batch.smaller_limit(stated, is_alone(tx, batch)?));
    let all = provider_batches::requests(tx.sql, batch.id)?;
    hand_on(tx, batch, &all)
}

fn hand_on(
    tx: &Transaction<'_>,
    from: &mut ProviderBatch,
    requests: &[(Request, Load)],
) -> Result<()> {
    if requests.is_empty() {
        return Ok(());
    }
    let mut next = ProviderBatch {
        stage: Stage::Sealed,
        halt: from.halt,
        fallback_at: from.fallback_at,
        token_limit: from.token_limit,
        price: from.price,
        // What cannot be made smaller waits for others' batches to leave the queue.
        refusals: if from.load.requests == 1 { from.refusals + 1 } else { 0 },
        ..ProviderBatch::open(random_id(), from.origin.clone(), tx.now)
    };
    next.tries = next.refusals;
    next.wait(tx.now);
    for (_, load) in requests {
        next.load += *load;
        from.load -= *load;
    }
    provider_batches::move_requests(
        tx.sql,
        requests.iter().map(|(request, _)| request.id),
        next.id,
    )?;
    provider_batches::save(tx.sql, &next)
}

pub fn settle(
    tx: &mut Transaction<'_>,
    batch: &mut ProviderBatch,
    id: RequestId,
    settlement: &Settlement,
) -> Result<()> {
    let Some(request) = take(tx, batch, id)? else { return Ok(()) };
    settle::apply(tx, &[(&request, settlement)])?;
    if batch.halt != Some(Halt::Cancelled) {
        return Ok(());
    }
    // A task that awaits its audit has an answer.
    let mut unanswered = tasks::load(tx.sql, request.tasks.iter().copied())?;
    unanswered.retain(|task| task.status().is_pending() && task.audit.is_none());
    unanswered.iter_mut().for_each(|task| task.end(Ending::Cancelled, tx.now));
    save_tasks(tx, unanswered)
}

/// Takes out a request that was never run, and so costs nothing. Its tasks go again, or fail with `error`.
pub fn release(
    tx: &mut Transaction<'_>,
    batch: &mut ProviderBatch,
    id: RequestId,
    error: Option<&TaskFailure>,
) -> Result<()> {
    let Some(request) = take(tx, batch, id)? else { return Ok(()) };
    let mut tasks = settle::tasks_leased_to(tx, &request)?;
    let cheaper = tx.spec(&request.spec)?.filter(|spec| !spec.answerer.is_own());
    let let_go = |task: &mut Task| match error {
        _ if batch.halt == Some(Halt::Cancelled) => task.end(Ending::Cancelled, tx.now),
        Some(error) => match &cheaper {
            Some(spec) => audit::hand_back(task, Some(error.clone()), spec, tx.now),
            None => task.fail(error.clone(), tx.now),
        },
        None => task.requeue(0, tx.now),
    };
    tasks.iter_mut().for_each(let_go);
    save_tasks(tx, tasks)
}

pub fn release_all(
    tx: &mut Transaction<'_>,
    batch: &mut ProviderBatch,
    error: Option<&TaskFailure>,
) -> Result<()> {
    request_ids(tx, batch.id)?.into_iter().try_for_each(|id| release(tx, batch, id, error))
}

/// Sends its tasks at the standard tier, and the rest of their jobs too.
pub fn fall_back(tx: &mut Transaction<'_>, batch: &mut ProviderBatch) -> Result<()> {
    for (request, _) in provider_batches::requests(tx.sql, batch.id)? {
        let tasks = settle::tasks_leased_to(tx, &request)?;
        let mut jobs = jobs::by_ids(tx.sql, tasks.iter().map(|task| task.job))?;
        jobs.values_mut().for_each(|job| job.health.is_tier_refused = true);
        jobs::save_progress(tx.sql, jobs.values())?;
    }
    release_all(tx, batch, None)
}

/// Tells the pool what the provider has said of its account.
pub fn observe(tx: &mut Transaction<'_>, batch: &ProviderBatch, signal: &Signal) -> Result<()> {
    if let Some(mut accounts) = tx.rows.accounts(batch.origin.account)? {
        accounts.pool.health.observe(signal, tx.now, tx.now);
        tx.rows.save_accounts(accounts);
    }
    Ok(())
}

fn take(tx: &Transaction<'_>, batch: &mut ProviderBatch, id: RequestId) -> Result<Option<Request>> {
    Ok(provider_batches::take_request(tx.sql, batch.id, id)?.map(|(request, load)| {
        batch.load -= load;
        request
    }))
}
