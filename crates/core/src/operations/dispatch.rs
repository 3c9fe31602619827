//! Does what has come due, then leases whatever can be sent: for the company with the least
//! service first. Every step is an index lookup, so a backlog costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use llm_batcher_base::time::Millis;

use super::lease::{self, Lease, Reserved};
use super::process::Waits;
use super::{Transaction, control};
use crate::policy::packing::Layout;
use crate::queue::LaneId;
use crate::queue::choose::{Choice, Head, Planner, Recourse, Turn, next_turn, take_members};
use crate::queue::job::{Job, PromptSource};
use crate::queue::request::{InFlight, Phase, Purpose, slots_taken};
use crate::queue::task::{Ending, State, Task};
use crate::queue::wait::{Reach, Wait};
use crate::queue::{AccountId, audit};
use crate::spec::Spec;
use crate::storage::lanes::{self, Contender};
use crate::storage::tasks::{self, Filter, Release};
use crate::storage::{MOST_ROWS, Result, jobs, requests};
use crate::task::{Cause, TaskError};

/// Steps in one transaction, so that a long run of failing tasks does not hold the lock.
const MOST_STEPS: usize = 512;
/// Waiting lanes that are looked past in one transaction. Each costs a few statements.
const MOST_PASSED: usize = 64;

pub struct Plan {
    pub leases: Vec<Lease>,
    pub waits: Waits,
    /// When to look again, if nothing else happens first.
    pub alarm: Millis,
}

pub fn advance(tx: &mut Transaction<'_>, dispatching: bool) -> Result<Plan> {
    let mut deadline = tasks::next_deadline(tx.sql)?;
    if deadline.is_some_and(|deadline| deadline <= tx.now) {
        meet_deadlines(tx)?;
        deadline = tasks::next_deadline(tx.sql)?;
    }
    let alarm = deadline.unwrap_or(Millis::MAX);
    let mut plan = Plan { leases: Vec::new(), waits: Waits::default(), alarm };
    if !dispatching {
        return Ok(plan);
    }
    let mut slots: BTreeMap<&str, u32> = BTreeMap::new();
    for endpoint in tx.me.setup.endpoints.usable() {
        let most = slots.entry(&endpoint.pool).or_default();
        *most = endpoint.terms.max_concurrent.max(*most);
    }
    let mut in_flight = requests::in_flight(tx.sql)?;
    for (pool, max_concurrent) in slots {
        let (plan, in_flight) = (&mut plan, &mut in_flight);
        Dispatch { tx, plan, pool, in_flight, passed: Vec::new(), charged: false }
            .run(max_concurrent)?;
    }
    let started =
        plan.leases.iter().filter(|it| it.request.rendering).map(|_| Phase::Rendering(tx.now));
    let lapses =
        in_flight.iter().map(|it| it.phase).chain(started).filter_map(Phase::slot_lapses_at);
    plan.alarm = lapses.filter(|at| *at > tx.now).fold(plan.alarm, Millis::min);
    Ok(plan)
}

fn meet_deadlines(tx: &mut Transaction<'_>) -> Result<()> {
    loop {
        let mut overdue = tasks::overdue(tx.sql, tx.now, MOST_ROWS)?;
        let has_more = overdue.len() == MOST_ROWS;
        for task in &mut overdue {
            task.end(Ending::Expired, tx.now);
            task.expires_at = None;
        }
        tx.save_tasks(overdue)?;
        if !has_more {
            break;
        }
    }
    for group in lanes::windows_due(tx.sql, tx.now)? {
        control::close_window(tx, group)?;
    }
    tx.release(Release::Due).map(drop)
}

/// The dispatch of one pool.
struct Dispatch<'a, 'tx> {
    tx: &'a mut Transaction<'tx>,
    plan: &'a mut Plan,
    pool: &'a str,
    in_flight: &'a mut Vec<InFlight>,
    /// Lanes that must wait, and hold up no other.
    passed: Vec<LaneId>,
    /// The last step charged one of several busy accounts.
    charged: bool,
}

enum Step {
    /// Tasks were leased or failed, and the line has moved.
    Moved,
    Wait(Wait),
    Idle,
}

/// How a company's turn stands towards all others.
#[derive(Clone, Copy)]
struct Company {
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
                    self.plan.alarm = self.plan.alarm.min(wait.until().unwrap_or(Millis::MAX));
                    self.plan.waits.pools.insert(self.pool.into(), wait);
                    return Ok(());
                }
            }
        }
        self.plan.alarm = self.tx.now;
        Ok(())
    }

    fn step(&mut self) -> Result<Step> {
        self.tx.flush_line(std::mem::take(&mut self.charged))?;
        let (mut last, mut behind, mut seen) = (None::<Contender>, false, BTreeSet::new());
        while !last.as_ref().is_some_and(|last| last.is_alone)
            && let Some(contender) = lanes::next_contender(self.tx.sql, self.pool, last.as_ref())?
            // One whose service is damaged would come round for ever.
            && seen.insert(contender.account)
        {
            if contender.heads.is_empty() {
                self.tx.set_busy(contender.account, false)?;
            }
            let heads = self.sendable_heads(&contender);
            let is_peers = !heads.is_empty() && heads.iter().all(|head| !head.mine);
            let unrivalled = contender.is_alone && heads.len() == 1;
            let company = Company { account: contender.account, behind, unrivalled };
            match self.serve(company, heads)? {
                Step::Idle => (behind, last) = (behind || is_peers, Some(contender)),
                step => {
                    self.charged = !contender.is_alone;
                    return Ok(step);
                }
            }
        }
        Ok(Step::Idle)
    }

    /// The heads that this process or a live peer can send.
    fn sendable_heads(&self, contender: &Contender) -> Vec<Head> {
        let (me, setup) = (self.tx.me.id(), &self.tx.me.setup);
        let heads = contender.heads.iter().filter_map(|(senders, head)| {
            let on_route = || setup.endpoints.on_route(&senders.route, "").is_some();
            let mine =
                senders.owner.map_or(setup.sends_for_peers && on_route(), |owner| owner == me);
            (mine || senders.has_live_one).then_some(Head { mine, ..*head })
        });
        heads.collect()
    }

    /// Sends from the company's most urgent lane that need not wait. `Idle` leaves the turn to others.
    fn serve(&mut self, company: Company, mut heads: Vec<Head>) -> Result<Step> {
        let accounts = if heads.is_empty() { None } else { self.tx.accounts(company.account)? };
        let Some(turns) = accounts.map(|accounts| accounts.company.turns) else {
            return Ok(Step::Idle);
        };
        while let Some(turn) = next_turn(&heads, &turns, self.tx.now) {
            let lane = turn.head.lane;
            if !self.passed.contains(&lane) {
                match self.send_from(company, turn)? {
                    Step::Wait(wait)
                        if wait.reach() == Reach::Lane && self.passed.len() < MOST_PASSED =>
                    {
                        self.plan.waits.lanes.insert(lane, wait);
                        self.passed.push(lane);
                    }
                    Step::Wait(wait) if wait.reach() != Reach::Pool => {
                        self.plan.waits.accounts.insert(company.account, wait);
                        break;
                    }
                    step => return Ok(step),
                }
            }
            // The whole job is in that lane, and its places are its IDs.
            let head = turn.head;
            let job = self.tx.job(head.job)?.filter(|_| head.place == head.task);
            let after = job.map_or(head.place, |job| job.last_task());
            heads.retain(|other| other.task != head.task);
            heads.extend(lanes::next_head(self.tx.sql, &head, after, &self.passed)?);
        }
        Ok(Step::Idle)
    }

    fn send_from(&mut self, company: Company, turn: Turn) -> Result<Step> {
        let (tx, head) = (&mut *self.tx, turn.head);
        let job = tx.job(head.job)?.cloned().unwrap_or_default();
        let (Some(spec), Some(accounts)) = (tx.spec_of(&job)?, tx.accounts(company.account)?)
        else {
            return fail_damaged(tx, Filter::range(head.task..=job.last_task().max(head.task)));
        };
        if let Some(error) = &job.stopped {
            return fail_stopped(tx, &job, &spec, &head, error);
        }
        let Some(endpoint) = tx.me.setup.endpoints.on_route(&spec.route, &spec.provider) else {
            return Ok(Step::Wait(Wait::NoRoute));
        };
        let mut planner = Planner {
            behind: company.behind || turn.outranked,
            ..lease::planner(tx, &spec, endpoint, accounts, self.in_flight)?
        };
        if let Some(recourse) = planner.face_outage() {
            let mut probes = Vec::new();
            match recourse {
                Recourse::Wait(wait) => return Ok(Step::Wait(wait)),
                Recourse::GiveUp(why) => tx.stop_jobs(self.pool, why)?,
                Recourse::Probe(probe) => {
                    probes.push(Reserved::new(tx, &mut planner, &probe, Vec::new()))
                }
            }
            tx.save_accounts(planner.accounts);
            self.plan.leases.extend(lease::grant(tx, &job, &spec, Arc::clone(endpoint), probes)?);
            return Ok(Step::Moved);
        }
        if planner.is_slow_to_render() && !jobs::sources(tx.sql, [job.id])?.is_empty() {
            return Ok(Step::Wait(Wait::Rendering));
        }
        let batches = match planner.free_slots() {
            Ok(free) if company.unrivalled => free,
            Ok(_) => 1,
            Err(wait) => return Ok(Step::Wait(wait)),
        };
        // Twice a batch, since retries and fresh tasks do not mix.
        let alone = spec.layout(&planner.terms) == Layout::Alone;
        let (batch, reach) =
            if alone { (1, 1) } else { (spec.max_tasks as usize, 2 * spec.max_tasks as usize) };
        let wanted = reach + ((batches - 1) * batch).min(MOST_ROWS);
        let (mut front, is_whole) = front_of_lane(tx, &head, wanted, alone)?;
        let misplaced = front.is_empty().then_some(head.task);
        if let Some(task) = front.iter().find(|task| task.damaged).map(|task| task.id).or(misplaced)
        {
            return fail_damaged(tx, Filter::range(task..=task));
        }
        if tx.me.setup.render_worker.is_none() && !leave_templates(tx, &mut front)? {
            return Ok(Step::Wait(Wait::NoRoute));
        }
        let spent = planner.review(&mut front);
        if !spent.is_empty() {
            return tx.save_tasks(spent).map(|()| Step::Moved);
        }
        let mut auditing =
            planner.is_on_trial(&job) && tasks::has_audits_under_way(tx.sql, head.lane)?;

        let (mut reserved, mut failed) = (Vec::new(), Vec::new());
        let step = loop {
            let first_job = if front[0].job == job.id {
                &job
            } else {
                &tx.job(front[0].job)?.cloned().unwrap_or_default()
            };
            match planner.choose(first_job, &front[..reach.min(front.len())], auditing) {
                Choice::Wait(wait) => break Step::Wait(wait),
                Choice::Fail(misfit) => {
                    let (mut task, findings) = (front.remove(0), &mut planner.profiles.own.audit);
                    audit::give_up(&mut task, misfit.into(), &spec, &mut findings.clone(), tx.now);
                    failed.push(task);
                }
                Choice::Send(batch) => {
                    auditing |= batch.purpose == Purpose::Audit;
                    let members = take_members(&mut front, &batch.packed);
                    let priorities: Vec<u8> = members.iter().map(|task| task.priority).collect();
                    planner.accounts.company.turns.serve(&priorities, turn.in_order, tx.now);
                    reserved.push(Reserved::new(tx, &mut planner, &batch, members));
                }
            }
            // The next head is known only while it is of the same job.
            let goes_on =
                front.first().is_some_and(|next| next.job == job.id && next.state == State::Ready);
            let can_fill = is_whole || front.len() >= reach;
            if !(goes_on && can_fill && reserved.len() < batches && planner.free_slots().is_ok()) {
                break Step::Moved;
            }
        };
        tx.save_accounts(planner.accounts);
        tx.save_tasks(failed)?;
        self.plan.leases.extend(lease::grant(tx, &job, &spec, Arc::clone(endpoint), reserved)?);
        Ok(step)
    }
}

/// Up to `wanted` ready tasks of the lane, and whether those are all. If so, the held ones follow,
/// which a leaving batch can take along.
fn front_of_lane(
    tx: &Transaction<'_>,
    head: &Head,
    wanted: usize,
    alone: bool,
) -> Result<(Vec<Task>, bool)> {
    let mut front = tasks::ready(tx.sql, head.lane, head.level.priority, wanted)?;
    let is_whole = front.len() < wanted;
    if let Some(group) = head.group.filter(|_| is_whole && !alone && !front.is_empty()) {
        let mut held = tasks::held(tx.sql, group, head.lane)?;
        held.sort_by_key(|task| std::cmp::Reverse(task.priority));
        front.append(&mut held);
    }
    Ok((front, is_whole))
}

/// Takes out the tasks that have a template, which only a peer can render. False if the first has.
fn leave_templates(tx: &Transaction<'_>, front: &mut Vec<Task>) -> Result<bool> {
    let mut sources =
        jobs::sources(tx.sql, front.iter().map(|task| task.job).collect::<BTreeSet<_>>())?;
    sources.retain(|(_, source)| *source != PromptSource::Closure);
    let has_template = |task: &Task| sources.iter().any(|(job, _)| *job == task.job);
    let can_start = !has_template(&front[0]);
    front.retain(|task| !has_template(task));
    Ok(can_start)
}

/// Fails the ready tasks of a job that has been stopped, from `head` on. The others follow when they
/// are ready, and those in flight may yet be answered.
fn fail_stopped(
    tx: &mut Transaction<'_>,
    job: &Job,
    spec: &Spec,
    head: &Head,
    error: &TaskError,
) -> Result<Step> {
    let mut tasks = tasks::ready(tx.sql, head.lane, head.level.priority, MOST_ROWS)?;
    tasks.retain(|task| task.job == job.id);
    if tasks.is_empty() {
        return fail_damaged(tx, Filter::range(head.task..=head.task));
    }
    let mut findings = tx.profiles(spec, &job.company)?.own.audit;
    for task in &mut tasks {
        audit::give_up(task, error.clone(), spec, &mut findings, tx.now);
    }
    tx.save_tasks(tasks).map(|()| Step::Moved)
}

fn fail_damaged(tx: &mut Transaction<'_>, tasks: Filter) -> Result<Step> {
    tx.end_tasks(tasks, &Ending::Failed(Cause::Damaged.into())).map(|_| Step::Moved)
}
