//! Records how a request ended: answers, retries, credits and the bill, in one transaction.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use llm_batcher_base::event;
use llm_batcher_base::event::Fact;
use llm_batcher_base::time::{DAY, now};

use super::Transaction;
use super::lease::Lease;
use super::task_changes::{save_tasks, save_tasks_and_jobs};
use crate::policy::credits::Report;
use crate::policy::packing::Layout;
use crate::queue::billing::Billing;
use crate::queue::recover::{self, Interruption};
use crate::queue::request::{Purpose, Request};
use crate::queue::settle::{Fate, Settlement, Settler};
use crate::queue::task::{Ending, Task};
use crate::queue::{RequestId, TaskId};
use crate::storage::{Result, Sql, accounts, jobs, profiles, requests, tasks};

/// How a request of this process has ended.
pub struct EndedRequest {
    pub lease: Arc<Lease>,
    pub settlement: Settlement,
    /// Gets the fate of each task, unless a peer has taken the request over.
    pub after_commit: Box<dyn Fn(Vec<Fate>) + Send + Sync>,
}

/// Settles `outcomes` with as many statements as one of them would take.
pub fn settle(tx: &mut Transaction<'_>, outcomes: &[Arc<EndedRequest>]) -> Result<()> {
    // A task may have left a request and joined another. Then each must see the other's changes.
    let mut seen = HashSet::new();
    if outcomes.len() > 1 && !task_ids(outcomes).all(|task| seen.insert(task)) {
        return outcomes.chunks(1).try_for_each(|one| settle(tx, one));
    }
    tx.sql.prefetch(|sql| own_reads(sql, outcomes));
    let stored = requests::load(tx.sql, request_ids(outcomes))?;
    let (outcomes, ended): (Vec<_>, Vec<_>) = outcomes
        .iter()
        .filter_map(|it| {
            Some((Arc::clone(it), (stored.get(&it.lease.request.id)?, &it.settlement)))
        })
        .unzip();
    let all_fates = apply(tx, &ended)?;
    // Only now, since a write drops what has been prefetched.
    requests::delete(tx.sql, request_ids(&outcomes))?;
    for (outcome, fates) in outcomes.into_iter().zip(all_fates) {
        tx.effects.after_commit(move || (outcome.after_commit)(fates));
    }
    Ok(())
}

/// What [`settle`] starts with.
pub fn prefetch_reads(sql: Sql<'_>, outcomes: &[Arc<EndedRequest>]) -> Result<()> {
    let Some(Lease { request, spec, company, tasks: leased, .. }) =
        outcomes.first().map(|it| &*it.lease)
    else {
        return Ok(());
    };
    own_reads(sql, outcomes)?;
    accounts::load(sql, request.account, now() / DAY)?;
    profiles::load(sql, &spec.profile_keys(company))?;
    jobs::load(sql, leased.iter().map(|task| task.job_id).collect::<BTreeSet<_>>()).map(drop)
}

/// Those of the first reads that nothing else in the transaction can have made.
fn own_reads(sql: Sql<'_>, outcomes: &[Arc<EndedRequest>]) -> Result<()> {
    requests::load(sql, request_ids(outcomes))?;
    tasks::load(sql, task_ids(outcomes)).map(drop)
}

fn request_ids(outcomes: &[Arc<EndedRequest>]) -> impl Iterator<Item = RequestId> {
    outcomes.iter().map(|it| it.lease.request.id)
}

fn task_ids(outcomes: &[Arc<EndedRequest>]) -> impl Iterator<Item = TaskId> {
    outcomes.iter().flat_map(|it| it.lease.request.tasks.iter().copied())
}

/// Settles requests that have no task in common, and returns the fates of each one's tasks. The
/// caller takes the requests out of the store.
pub(super) fn apply(
    tx: &mut Transaction<'_>,
    ended: &[(&Request, &Settlement)],
) -> Result<Vec<Vec<Fate>>> {
    // A job counts failures in a row, so it must hear of each before the next answer.
    let mut all_fates = Vec::new();
    for run in ended.split_inclusive(|(_, it)| it.verdicts.iter().any(Result::is_err)) {
        all_fates.append(&mut apply_together(tx, run)?);
    }
    Ok(all_fates)
}

fn apply_together(
    tx: &mut Transaction<'_>,
    ended: &[(&Request, &Settlement)],
) -> Result<Vec<Vec<Fate>>> {
    let ids: Vec<TaskId> = ended.iter().flat_map(|(it, _)| it.tasks.iter().copied()).collect();
    let mut tasks = tasks::load_in_order(tx.sql, &ids)?;
    let mut jobs = jobs::by_ids(tx.sql, tasks.iter().flatten().map(|task| task.job))?;
    let (mut all_fates, mut hopeless, mut damaged) = (Vec::new(), Vec::new(), Vec::new());
    let mut rest = tasks.as_mut_slice();
    for &(request, settlement) in ended {
        let own = rest.split_off_mut(..request.tasks.len()).unwrap_or_default();
        let (Some(spec), Some(mut accounts)) =
            (tx.spec(&request.spec)?, tx.rows.accounts(request.account)?)
        else {
            damaged.push(request);
            all_fates.push(Vec::new());
            continue;
        };
        let is_outage =
            settlement.may_be_outage && accounts.pool.health.was_working(request.ticket.at);
        let settlement = if is_outage { &settlement.as_outage() } else { settlement };
        let (company, pool) = (accounts.company.company.clone(), accounts.pool.key.clone());
        let mut profiles = tx.rows.profiles(&spec, &company)?;
        // Batching was given up for these instructions while it was in flight.
        let is_muddled =
            request.layout == Layout::Envelope && profiles.instructions.evidence.limit(None) == 1;
        let settlement = if is_muddled { &settlement.as_muddled() } else { settlement };
        let mut settling = Settler {
            request,
            spec: &spec,
            accounts: &mut accounts,
            profiles: &mut profiles,
            report: on_queue_clock(tx, &settlement.report),
            now: tx.now,
        };
        if let Some((spec, why)) = settling.observe_health(settlement, own.iter().flatten().next())
        {
            hopeless.push((pool, spec, why));
        }
        let (fates, mut fact) = settling.settle(own, settlement);
        settling.tell_jobs(&mut jobs, own, settlement);
        let delay = settlement.ended_at.map_or(0, |at| (tx.wall - at).max(0));
        fact.latency_ms = (fact.latency_ms - delay).max(0);

        tx.effects.emit(tx.wall, &company, Fact::Request(fact));
        tx.rows.save_profiles(&spec, &company, profiles);
        tx.rows.save_accounts(accounts);
        all_fates.push(fates);
    }
    save_tasks_and_jobs(tx, tasks.into_iter().flatten().collect(), jobs)?;
    for request in damaged {
        take_back(tx, request, Interruption::Left)?;
    }
    for (pool, spec, why) in hopeless {
        jobs::stop_all(tx.sql, &pool, &spec, &why.into())?;
    }
    Ok(all_fates)
}

/// Records an answer that is complete while others of its request are still being written.
pub fn answer_early(
    tx: &mut Transaction<'_>,
    request: RequestId,
    task: TaskId,
    answer: &str,
) -> Result<()> {
    let mut tasks = tasks::load(tx.sql, [task])?;
    tasks.retain(|task| task.is_leased_to(request));
    tasks.iter_mut().for_each(|task| task.end(Ending::Done(answer.into()), tx.now));
    save_tasks(tx, tasks)
}

/// Passes on what the provider said at the start of its reply, and whether it `accepted`.
pub fn report_limits(
    tx: &mut Transaction<'_>,
    request: &Request,
    report: &Report,
    accepted: bool,
) -> Result<()> {
    let Some(mut accounts) = tx.rows.accounts(request.account)? else { return Ok(()) };
    let (credits, report) = (&mut accounts.pool.credits, on_queue_clock(tx, report));
    match accepted {
        true => credits.on_accepted(&request.ticket, &report, tx.now),
        false => credits.observe(&request.ticket, &report, tx.now),
    }
    tx.rows.save_accounts(accounts);
    Ok(())
}

/// Lets the requests go that have waited for that of `lease` to warm the cache.
pub fn report_warm(tx: &mut Transaction<'_>, lease: &Lease) -> Result<()> {
    let mut profiles = tx.rows.profiles(&lease.spec, &lease.company)?;
    if let Some(prefix) = lease.request.prefix {
        profiles.instructions.cache.on_read(prefix, tx.now);
    }
    tx.rows.save_profiles(&lease.spec, &lease.company, profiles);
    Ok(())
}

/// Whether any task still waits for the reply to `request`.
pub fn is_wanted(tx: &Transaction<'_>, request: &Request) -> Result<bool> {
    let unfinished = tasks::unfinished_among(tx.sql, request.tasks.iter().copied())?;
    Ok(unfinished.iter().any(|(_, holder)| *holder == Some(request.id)))
}

/// Takes back a request that will never be settled.
pub fn abandon(tx: &mut Transaction<'_>, id: RequestId, why: Interruption) -> Result<()> {
    requests::take(tx.sql, id)?.map_or(Ok(()), |request| take_back(tx, &request, why))
}

fn take_back(tx: &mut Transaction<'_>, request: &Request, why: Interruption) -> Result<()> {
    let mut tasks = tasks_of(tx, request)?;
    let jobs = jobs::by_ids(tx.sql, tasks.iter().map(|task| task.job))?;
    // A damaged request names no spec, but its tasks have the same.
    let hash = jobs.values().find_map(|job| job.spec.as_ref()).filter(|_| request.spec.is_empty());
    let spec = tx.spec(hash.unwrap_or(&request.spec))?;
    let mut billed = None;
    if let (Some(spec), Some(mut accounts)) = (&spec, tx.rows.accounts(request.account)?) {
        let company = accounts.company.company.clone();
        let mut profiles = tx.rows.profiles(spec, &company)?;
        request.give_up_warming(&mut profiles.instructions.cache);
        if let Some(settlement) = &recover::presumed_settlement(request) {
            let before: Vec<Option<Task>> = tasks.iter().cloned().map(Some).collect();
            let (bill, _) =
                Billing { request, spec, tasks: &before, settlement }.bill(&mut profiles);
            accounts.today += bill;
            billed = Some((company.clone(), bill, settlement.outcome));
        }
        tx.rows.save_profiles(spec, &company, profiles);
        tx.rows.save_accounts(accounts);
    }
    let max_attempts = spec.map_or(0, |spec| spec.max_attempts);
    for task in tasks.iter_mut().filter(|task| task.is_leased_to(request.id)) {
        let ownership = jobs.get(&task.job).map(|job| job.ownership).unwrap_or_default();
        recover::take_back(task, request, why, ownership, max_attempts, tx.now);
    }
    if let Some((company, bill, outcome)) = billed {
        let share = bill * (1.0 / tasks.len() as f64);
        tasks.iter_mut().for_each(|task| task.charge(share));
        let retried = tasks.iter().filter(|task| task.status().is_pending()).count() as u32;
        let fact = event::Request { outcome, retried, ..request.fact(bill, false) };
        tx.effects.emit(tx.wall, &company, Fact::Request(fact));
    }
    save_tasks_and_jobs(tx, tasks, jobs)
}

pub(super) fn tasks_leased_to(tx: &Transaction<'_>, request: &Request) -> Result<Vec<Task>> {
    let mut tasks = tasks_of(tx, request)?;
    tasks.retain(|task| task.is_leased_to(request.id));
    Ok(tasks)
}

/// Those that it left with; or, if its row was damaged, those that it still holds.
fn tasks_of(tx: &Transaction<'_>, request: &Request) -> Result<Vec<Task>> {
    match request.tasks.is_empty() && request.purpose != Purpose::Probe {
        true => tasks::leased_to(tx.sql, request.id),
        false => tasks::load(tx.sql, request.tasks.iter().copied()),
    }
}

/// A provider's times are the wall clock's.
fn on_queue_clock(tx: &Transaction<'_>, report: &Report) -> Report {
    let mut report = report.clone();
    report.values_mut().flat_map(|meter| &mut meter.resets_at).for_each(|at| *at += tx.skew());
    report
}
