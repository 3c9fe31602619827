//! Does what has come due, then leases whatever can be sent: for the company with the least
//! service first. Every step is an index lookup, so a backlog costs nothing.

mod fallback;
mod lane;
mod plan;
pub mod recheck;

use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::time::Millis;

use super::lease::Lease;
use super::process::Waits;
use super::provider_batch::{self, Claim};
use super::{Transaction, control, selection};
use crate::operations::task_changes::{release_tasks, save_tasks};
use crate::policy::credits::Cause;
use crate::queue::request::{InFlight, Phase, slots_taken};
use crate::queue::task::Ending;
use crate::queue::turn::{Head, next_turn};
use crate::queue::wait::{Scope, Wait};
use crate::queue::{AccountId, LaneId};
use crate::setup::Setup;
use crate::storage::jobs;
use crate::storage::lanes::{self, Contender};
use crate::storage::tasks::{self, Release};
use crate::storage::{MOST_ROWS, Result, Sql, requests};

/// Steps in one transaction, so that a long run of failing tasks does not hold the lock.
const MOST_STEPS: usize = 512;
/// Waiting lanes that are looked past in one transaction. Each costs a few statements.
const MOST_PASSED: usize = 64;
/// The work that a dispatch has taken on for this process, and why the rest waits.
#[derive(Default)]
pub struct Dispatched {
    pub leases: Vec<Lease>,
    pub claims: Vec<Claim>,
    pub waits: Waits,
    /// When to look again, if nothing else happens first.
    pub alarm: Millis,
}

/// What [`advance`] starts with.
pub fn prefetch_reads(sql: Sql<'_>, setup: &Setup) -> Result<()> {
    tasks::next_deadline(sql)?;
    requests::in_flight(sql)?;
    setup.endpoints.usable().try_for_each(|it| lanes::next_contender(sql, &it.pool, None).map(drop))
}

/// Meets the deadlines that have come, and if `dispatching`, leases what can be sent.
pub fn advance(tx: &mut Transaction<'_>, dispatching: bool) -> Result<Dispatched> {
    tx.sql.prefetch(|sql| prefetch_reads(sql, &tx.me.setup));
    let mut deadline = tasks::next_deadline(tx.sql)?;
    let mut in_flight = requests::in_flight(tx.sql)?;
    if deadline.is_some_and(|deadline| deadline <= tx.now) {
        meet_deadlines(tx)?;
        deadline = tasks::next_deadline(tx.sql)?;
    }
    tx.effects.selecting_jobs.append(&mut tx.me.findings().postponed_jobs);
    selection::advance(tx)?;
    let mut dispatched =
        Dispatched { alarm: deadline.unwrap_or(Millis::MAX), ..Dispatched::default() };
    if !tx.effects.postponed_jobs.is_empty() {
        dispatched.alarm = tx.now;
    }
    if !dispatching {
        return Ok(dispatched);
    }
    let mut slots: BTreeMap<&str, u32> = BTreeMap::new();
    for endpoint in tx.me.setup.endpoints.usable() {
        let most = slots.entry(&endpoint.pool).or_default();
        *most = endpoint.terms.max_concurrent.max(*most);
    }
    if in_flight.iter().any(|it| it.phase == Phase::Deferred) {
        let (claims, next_due) = provider_batch::claims::take_due(tx)?;
        dispatched.claims = claims;
        dispatched.alarm = dispatched.alarm.min(next_due);
    }
    for (pool, max_concurrent) in slots {
        let (dispatched, in_flight) = (&mut dispatched, &mut in_flight);

        Dispatch { tx, dispatched, pool, in_flight, passed: Vec::new() }.run(max_concurrent)?;
    }
    // Tasks that fail unsent can end a step of a test too.
    if selection::advance(tx)? {
        dispatched.alarm = tx.now;
    }
    let started = dispatched
        .leases
        .iter()
        .filter(|it| it.request.rendering)
        .map(|_| Phase::Rendering(tx.now));
    let lapses =
        in_flight.iter().map(|it| it.phase).chain(started).filter_map(Phase::slot_lapses_at);
    dispatched.alarm = lapses.filter(|at| *at > tx.now).fold(dispatched.alarm, Millis::min);
    Ok(dispatched)
}

fn meet_deadlines(tx: &mut Transaction<'_>) -> Result<()> {
    loop {
        let mut overdue = tasks::overdue(tx.sql, tx.now, MOST_ROWS)?;
        let has_more = overdue.len() == MOST_ROWS;
        for task in &mut overdue {
            task.end(Ending::Expired, tx.now);
            task.expires_at = None;
        }
        save_tasks(tx, overdue)?;
        if !has_more {
            break;
        }
    }
    for group in lanes::windows_due(tx.sql, tx.now)? {
        control::close_window(tx, group)?;
    }
    release_tasks(tx, Release::Due).map(drop)
}

/// The dispatch of one pool.
struct Dispatch<'a, 'tx> {
    tx: &'a mut Transaction<'tx>,
    dispatched: &'a mut Dispatched,
    pool: &'a str,
    in_flight: &'a mut Vec<InFlight>,
    /// Lanes that must wait, and hold up no other.
    passed: Vec<LaneId>,
}

enum Step {
    /// Tasks were leased or failed, and the line has moved.
    Moved,
    Wait(Wait),
    Idle,
}

/// The company that is being served, and whether anyone competes with it.
#[derive(Clone, Copy)]
struct CompanyTurn {
    account: AccountId,
    /// A peer has a batch that comes first.
    behind: bool,
    /// No other company, priority or peer is in line, so a job may send batch after batch.
    unrivalled: bool,
}

impl Dispatch<'_, '_> {
    fn run(mut self, max_concurrent: u32) -> Result<()> {
        for _ in 0..MOST_STEPS {
            let is_full =
                slots_taken(self.in_flight, self.pool, self.tx.now) >= max_concurrent as usize;
            match if is_full { Step::Wait(Wait::Slot { max_concurrent }) } else { self.step()? } {
                Step::Moved => {}
                Step::Idle => return Ok(()),
                Step::Wait(wait) => {
                    self.dispatched.alarm =
                        self.dispatched.alarm.min(wait.until().unwrap_or(Millis::MAX));
                    self.dispatched.waits.pools.insert(self.pool.into(), wait);
                    return Ok(());
                }
            }
        }
        self.dispatched.alarm = self.tx.now;
        Ok(())
    }

    fn step(&mut self) -> Result<Step> {
        let (mut last, mut behind, mut seen) = (None::<Contender>, false, BTreeSet::new());
        while !last.as_ref().is_some_and(|last| last.is_alone)
            && let Some(contender) = self.tx.rows.next_contender(self.pool, last.as_ref())?
            // One whose service is damaged would come round for ever.
            && seen.insert(contender.account)
        {
            if contender.heads.is_empty() {
                self.tx.rows.set_busy(contender.account, false)?;
            }
            let heads = self.sendable_heads(&contender);
            let is_peers = !heads.is_empty() && heads.iter().all(|head| !head.mine);
            let unrivalled = contender.is_alone && heads.len() == 1;
            let company = CompanyTurn { account: contender.account, behind, unrivalled };
            match self.serve(company, heads)? {
                Step::Idle => (behind, last) = (behind || is_peers, Some(contender)),
                step => return Ok(step),
            }
        }
        Ok(Step::Idle)
    }

    /// The heads that this process or a live peer can send.
    fn sendable_heads(&self, contender: &Contender) -> Vec<Head> {
        let (me, setup) = (self.tx.me.id(), &self.tx.me.setup);
        let heads = contender.heads.iter().filter_map(|(senders, head)| {
            let on_route = || setup.on_route(&senders.route, "").is_some();
            let mine =
                senders.owner.map_or(setup.sends_for_peers && on_route(), |owner| owner == me);
            (mine || senders.has_live_one).then_some(Head { mine, ..*head })
        });
        heads.collect()
    }

    /// Whether others may go while one lane has this `wait`. If the provider is out, they may have a fallback.
    fn may_pass(&self, wait: &Wait) -> bool {
        let setup = &self.tx.me.setup;
        let has_fallback = || {
            setup
                .endpoints
                .usable()
                .any(|it| it.pool == self.pool && setup.fallbacks(it).next().is_some())
        };
        match wait {
            Wait::Outage { .. } => has_fallback(),
            Wait::Credits(wait) => wait.cause == Cause::Throttled && has_fallback(),
            _ => wait.scope() == Scope::Lane,
        }
    }

    /// Sends from the company's most urgent lane that need not wait. `Idle` leaves the turn to others.
    fn serve(&mut self, company: CompanyTurn, mut heads: Vec<Head>) -> Result<Step> {
        let accounts =
            if heads.is_empty() { None } else { self.tx.rows.accounts(company.account)? };
        let Some(turns) = accounts.map(|accounts| accounts.company.turns) else {
            return Ok(Step::Idle);
        };
        while let Some(turn) = next_turn(&heads, &turns, self.tx.now) {
            let lane = turn.head.lane;
            if !self.passed.contains(&lane) {
                match self.lease_from(company, turn)? {
                    Step::Wait(wait) if self.may_pass(&wait) && self.passed.len() < MOST_PASSED => {
                        if wait.scope() == Scope::Pool {
                            self.dispatched.waits.pools.insert(self.pool.into(), wait.clone());
                        }
                        self.dispatched.alarm =
                            self.dispatched.alarm.min(wait.until().unwrap_or(Millis::MAX));
                        self.dispatched.waits.lanes.insert(lane, wait);
                        self.passed.push(lane);
                    }
                    Step::Wait(wait) if wait.scope() != Scope::Pool => {
                        self.dispatched.waits.accounts.insert(company.account, wait);
                        break;
                    }
                    step => return Ok(step),
                }
            }
            // Skips the rest of the job, which shares that lane. That works only where places in line are task IDs.
            let head = turn.head;
            let job = jobs::by_id(self.tx.sql, head.job)?.filter(|_| head.place == head.task);
            let after = job.map_or(head.place, |job| job.last_task());
            heads.retain(|other| other.task != head.task);
            heads.extend(lanes::next_head(self.tx.sql, &head, after, &self.passed)?);
        }
        Ok(Step::Idle)
    }
}
