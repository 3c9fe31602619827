//! What every process does now and then: it writes its heartbeat, cleans up after peers that have gone,
//! and purges what is old.

use llm_batcher_base::time::{DAY, Millis};

use super::task_changes::{end_tasks, release_tasks};
use super::{Transaction, provider_batch, revive, settle};

use crate::queue::ProcessId;
use crate::queue::job::{Job, Ownership};
use crate::queue::peers::{GRACE, Liveness, Peer, RETURN, ending_without_submitter};
use crate::queue::recover::Interruption;
use crate::queue::task::Ending;
use crate::queue::task::Transition;
use crate::storage::tasks::withheld;
use crate::storage::tasks::{Filter, Release};
use crate::storage::{
    Result, events, jobs, lanes, peers, presence, profiles, provider_batches, requests, retention,
    tasks,
};

/// Tasks or events that go in one transaction, so that a purge does not hold up the queue.
const PURGE_STEP: usize = 20_000;
/// A profile that is not used for this long is forgotten, since a model's name can outlive the model.
const PROFILE_MEMORY: Millis = 30 * DAY;

/// No process has this ID.
const NOBODY: ProcessId = 0;

pub fn tend_peers(tx: &mut Transaction<'_>) -> Result<()> {
    let (me, now) = (tx.me.id(), tx.now);
    let (own, mut others): (Vec<Peer>, Vec<Peer>) =
        peers::all(tx.sql)?.into_iter().partition(|peer| peer.id == me);
    peers::save(tx.sql, Peer { id: me, seen_at: now, liveness: Liveness::Live }, tx.skew())?;
    // A peer deletes the row of one that it has long taken for dead.
    let was_known = tx.me.findings().back_at != 0;
    if own.first().map_or(was_known, |before| before.liveness != Liveness::Live) {
        come_back(tx)?;
    }

    let just_woken = own.iter().any(|before| before.has_lapsed(now));
    if own.iter().all(|before| now - before.seen_at > RETURN) {
        tx.me.findings().back_at = now;
    }
    let setup = &tx.me.setup;
    let follows_outage = setup.location.spans_machines() && now - tx.me.findings().back_at < RETURN;
    for peer in &mut others {
        let is_excused = just_woken || follows_outage && now - peer.seen_at < GRACE;
        let liveness = peer.judge(presence::exists(&setup.data_dir, peer.id), is_excused, now);
        if std::mem::replace(&mut peer.liveness, liveness) != liveness {
            let is_dead = liveness == Liveness::Dead;
            take_over(tx, *peer, if is_dead { Interruption::Crashed } else { Interruption::Left })?;
        }
    }
    // One that wakes from a sleep can lease a request before it finds that it was taken for dead.
    for holder in peers::holding_work(tx.sql)? {
        let is_live = |peer: &Peer| peer.id == holder && peer.liveness == Liveness::Live;
        if holder != me && !others.iter().any(is_live) {
            abandon_requests(tx, holder, Interruption::Left)?;
        }
    }
    // A large job's answers are given out in steps, which a death or a failed commit may have cut short.
    tx.effects.selecting_jobs.extend(withheld::selecting_jobs(tx.sql)?);
    // A silent one may have slept with the machine, and its jobs must not expire before it wakes.
    let may_return = others.iter().any(|peer| peer.liveness == Liveness::Silent);
    for peer in
        others.into_iter().filter(|it| it.liveness != Liveness::Live && now - it.seen_at >= GRACE)
    {
        // Or else as of when it would have been, had any process been running.
        park_jobs_of(tx, peer, if may_return { now } else { peer.seen_at + GRACE })?;
    }
    Ok(())
}

/// Takes up this process's jobs again, after its peers have taken it for gone.
fn come_back(tx: &mut Transaction<'_>) -> Result<()> {
    let me = tx.me.id();
    for mut job in jobs::taken_from(tx.sql, me, NOBODY)? {
        let Some(spec) = tx.spec_of(&job)? else { continue };
        (job.ownership, job.submitter) = (Ownership::Foreground, me);
        revive::move_to_own_lane(tx, &mut job, &spec.destination.route)?;
        if let Some(account) = job.account {
            tx.rows.set_busy(account, true)?;
        }
    }
    let parked = jobs::parked_of(tx.sql, me)?;
    jobs::set_parked(tx.sql, &parked, None)?;
    parked.iter().try_for_each(|job| release_tasks(tx, Release::Parked(&Filter::of(job))).map(drop))
}

/// Gives up this process's requests and its own jobs, while it can still tell the monitor.
pub fn withdraw(tx: &mut Transaction<'_>) -> Result<()> {
    let me = tx.me.id();
    abandon_requests(tx, me, Interruption::Left)?;
    end_jobs_of(tx, me)
}

/// Does for this process what a peer would do after its death.
pub fn leave(tx: &mut Transaction<'_>) -> Result<()> {
    take_over(
        tx,
        Peer { id: tx.me.id(), seen_at: tx.now, liveness: Liveness::Dead },
        Interruption::Left,
    )
}

fn take_over(tx: &mut Transaction<'_>, peer: Peer, why: Interruption) -> Result<()> {
    peers::save(tx.sql, peer, tx.skew())?;
    abandon_requests(tx, peer.id, why)?;
    if peer.liveness == Liveness::Dead {
        end_jobs_of(tx, peer.id)?;
        tx.effects.dead_processes.push(peer.id);
        lanes::delete_owned_by(tx.sql, peer.id)?;
    }
    Ok(())
}

fn abandon_requests(tx: &mut Transaction<'_>, process: ProcessId, why: Interruption) -> Result<()> {
    provider_batches::free_those_of(tx.sql, process)?;
    let requests = requests::of_process(tx.sql, process)?;
    requests.into_iter().try_for_each(|request| settle::abandon(tx, request, why))
}

fn end_jobs_of(tx: &mut Transaction<'_>, process: ProcessId) -> Result<()> {
    for mut job in jobs::owned_by(tx.sql, process)? {
        match (ending_without_submitter(&job), tx.spec_of(&job)?) {
            (None, Some(spec)) => {
                (job.ownership, job.submitter) = (Ownership::Shared, NOBODY);
                revive::move_to_own_lane(tx, &mut job, &spec.destination.route)?;
                park(tx, &job, tx.now)?;
                // One on another machine may only be cut off, and then comes back for it.
                jobs::adopt(
                    tx.sql,
                    (process != tx.me.id()).then_some(job.id).into_iter(),
                    process,
                )?;
            }
            (ending, _) => {
                _ = end_tasks(tx, Filter::of(&job), &ending.unwrap_or(Ending::Cancelled))?
            }
        }
    }
    Ok(())
}

fn park_jobs_of(tx: &mut Transaction<'_>, peer: Peer, at: Millis) -> Result<()> {
    let deserted = jobs::deserted_by(tx.sql, peer.id, tx.now - GRACE)?;
    deserted.iter().try_for_each(|job| park(tx, job, at))?;
    if peer.liveness == Liveness::Dead { peers::delete(tx.sql, peer.id) } else { Ok(()) }
}

fn park(tx: &Transaction<'_>, job: &Job, at: Millis) -> Result<()> {
    if provider_batch::outlives_submitter(tx, job)? {
        return Ok(());
    }
    jobs::set_parked(tx.sql, std::slice::from_ref(job), Some(at))?;
    tasks::hold_back(tx.sql, Transition::PARK, job.first_task..=job.last_task())
}

/// Expires jobs that have been parked, and deletes those that have been finished, for longer than
/// jobs are kept.
pub fn purge(tx: &mut Transaction<'_>) -> Result<()> {
    let kept = tx.me.setup.config.limits.retention();
    let mut expired = 0;
    while expired < PURGE_STEP
        && let Some(job) = jobs::parked_before(tx.sql, tx.now - kept)?
    {
        expired += 1 + end_tasks(tx, Filter::of(&job), &Ending::Expired)?;
        jobs::set_parked(tx.sql, &[job], None)?;
    }
    let mut purged = expired + retention::purge(tx.sql, tx.now - kept, PURGE_STEP as i64)? as usize;
    if !tx.me.setup.has_monitor {
        purged += events::delete_before(tx.sql, tx.wall - kept, PURGE_STEP)?;
    }
    tx.effects.has_purged |= purged > 0;

    crate::storage::calls::delete_tickets_before(tx.sql, tx.wall - kept)?;
    profiles::delete_unused_since(tx.sql, tx.now - PROFILE_MEMORY)
}
