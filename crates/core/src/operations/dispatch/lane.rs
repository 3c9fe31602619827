//! Leases batches from the lane whose turn it is, or says why it must wait.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{CompanyTurn, Dispatch, Step, fallback};
use crate::failure::TaskFailure;
use crate::operations::lease::{self, Reserved};
use crate::operations::task_changes::{end_tasks, save_tasks};
use crate::operations::{Transaction, control};
use crate::policy::packing::Layout;
use crate::queue::audit;
use crate::queue::choose::{Choice, OutageAction, Planner, take_members};
use crate::queue::job::{Job, PromptSource};
use crate::queue::task::QueueFault;
use crate::queue::task::{Ending, State, Task};
use crate::queue::turn::{Head, Turn};
use crate::queue::wait::Wait;
use crate::spec::{Fallback, Spec};
use crate::storage::tasks::{self, Filter};
use crate::storage::{MOST_ROWS, Result, Sql, jobs};

impl Dispatch<'_, '_> {
    /// Leases as many batches as the lane at the head of `turn` may send now.
    pub(super) fn lease_from(&mut self, company: CompanyTurn, turn: Turn) -> Result<Step> {
        let (tx, head) = (&mut *self.tx, turn.head);
        let job = jobs::by_id(tx.sql, head.job)?.unwrap_or_default();
        let spec = tx.spec_of(&job)?.filter(|spec| !spec.is_blanked());
        let Some(spec) = spec else { return fail_job(tx, &job, &head) };
        if let Some(error) = &job.stopped {
            return fail_stopped(tx, &job, &spec, &head, error);
        }
        match spec.fallbacks.is_empty() {
            true => self.lease_by_plan(company, turn, &job, spec),
            false => self.lease_with_fallbacks(company, turn, &job, spec),
        }
    }

    /// The same for the head's `job`, whose tasks are to go under this `spec`.
    pub(super) fn lease_under(
        &mut self,
        company: CompanyTurn,
        turn: Turn,
        job: &Job,
        spec: Arc<Spec>,
    ) -> Result<Step> {
        let (tx, head) = (&mut *self.tx, turn.head);
        let Some(accounts) = tx.rows.accounts(company.account)? else {
            return fail_job(tx, job, &head);
        };
        let Some(endpoint) =
            tx.me.setup.on_route(&spec.destination.route, &spec.destination.provider)
        else {
            return Ok(Step::Wait(Wait::NoRoute));
        };
        let mut planner = Planner {
            behind: company.behind || turn.outranked,
            ..lease::planner(tx, &spec, endpoint, accounts, self.in_flight)?
        };
        if let Some(action) = planner.face_outage() {
            let mut probes = Vec::new();
            match action {
                OutageAction::Wait(wait) => return Ok(Step::Wait(wait)),
                OutageAction::GiveUp(why) => {
                    let is_here =
                        |it: &&Fallback| tx.me.setup.on_route(&it.destination.route, "").is_some();
                    let tried: Vec<_> = spec
                        .fallbacks
                        .iter()
                        .filter(is_here)
                        .filter(|_| spec.serving.is_none())
                        .collect();
                    let error = why.into();
                    jobs::stop_all(tx.sql, &endpoint.pool, &spec.hash, &error)?;
                    control::stop_waiting_for(tx, &endpoint.pool, &tried, &error)?
                }
                OutageAction::Probe(probe) => {
                    probes.push(Reserved::new(tx, &mut planner, &probe, Vec::new()))
                }
            }
            lease::save_planner(tx, planner);
            let leases = lease::grant(tx, job, &spec, Arc::clone(endpoint), probes, Vec::new())?;
            self.dispatched.leases.extend(leases);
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

        let lookahead = planner.lookahead();
        let (mut front, is_whole) = load_candidates(tx, &planner, job, &head, batches)?;
        let misplaced = front.is_empty().then_some(head.task);
        if let Some(task) = front.iter().find(|task| task.damaged).map(|task| task.id).or(misplaced)
        {
            return fail_damaged(tx, Filter::range(task..=task));
        }
        if tx.me.setup.render_worker.is_none() && !leave_templates(tx, &mut front)? {
            return Ok(Step::Wait(Wait::NoRoute));
        }
        if !spec.fallbacks.is_empty() && fallback::take_over(tx, job, &spec, &mut front)? {
            return Ok(Step::Moved);
        }
        let exhausted = planner.remove_failed(&mut front);
        if !exhausted.is_empty() {
            return save_tasks(tx, exhausted).map(|()| Step::Moved);
        }
        let (mut reserved, mut failed, mut is_at_cap) = (Vec::new(), Vec::new(), false);
        let step = loop {
            let first_job = if front[0].job == job.id {
                job
            } else {
                &jobs::by_id(tx.sql, front[0].job)?.unwrap_or_default()
            };
            match planner.choose(first_job, &front[..lookahead.min(front.len())]) {
                Choice::Wait(wait) => break Step::Wait(wait),
                Choice::Pause => {
                    is_at_cap = true;
                    break Step::Moved;
                }
                Choice::Fail(misfit) => {
                    let mut task = front.remove(0);
                    let evidence = &planner.profiles.instructions.evidence;
                    audit::give_up(&mut task, misfit.into(), &spec, evidence, tx.now);
                    failed.push(task);
                }
                Choice::Send(batch) => {
                    let members = take_members(&mut front, &batch.packed);
                    let priorities: Vec<u8> = members.iter().map(|task| task.priority).collect();
                    planner.accounts.company.turns.serve(&priorities, turn.in_order, tx.now);
                    reserved.push(Reserved::new(tx, &mut planner, &batch, members));
                }
            }
            // The next head is known only while it is of the same job.
            let goes_on = front
                .first()
                .is_some_and(|next| next.job == job.id && *next.state() == State::Ready);
            let can_fill = is_whole || front.len() >= lookahead;
            if !(goes_on && can_fill && reserved.len() < batches && planner.free_slots().is_ok()) {
                break Step::Moved;
            }
        };
        let inputs = tasks::inputs(tx.sql, reserved.iter().flat_map(Reserved::task_ids))?;
        let is_drained =
            company.unrivalled && planner.accounts.company.unfinished == inputs.len() as i64;
        lease::save_planner(tx, planner);
        save_tasks(tx, failed)?;
        self.dispatched.leases.extend(lease::grant(
            tx,
            job,
            &spec,
            Arc::clone(endpoint),
            reserved,
            inputs,
        )?);
        if is_at_cap {
            control::pause_at_cap(tx, job.id)?;
        }
        // Spares the round trip that would find nothing more.
        if is_drained {
            return tx.rows.set_busy(company.account, false).map(|()| Step::Idle);
        }
        Ok(step)
    }
}

/// The tasks to choose so many `batches` from, and whether the lane has no others to offer.
fn load_candidates(
    tx: &Transaction<'_>,
    planner: &Planner<'_>,
    job: &Job,
    head: &Head,
    batches: usize,
) -> Result<(Vec<Task>, bool)> {
    // A test sends tasks out of order, and holds back the others.
    let first = if job.is_under_test() { job.first_task } else { head.task };
    let is_own = planner.spec.answerer.is_own();
    if let Some(place) = job.health.sample(first..=job.last_task()).filter(|_| is_own) {
        let sampled = Filter::range(first..=place).last_unsent(tx.sql)?.unwrap_or(head.task);
        return Ok((tasks::load(tx.sql, [sampled])?, true));
    }
    let alone = planner.spec.layout(&planner.terms) == Layout::Alone;
    let batch = if alone { 1 } else { planner.spec.max_tasks as usize };
    let wanted = match planner.lookahead() + ((batches - 1) * batch).min(MOST_ROWS) {
        // One more shows that these are all.
        most if job.has_own_lane() && most >= job.total as usize => job.total as usize + 1,
        most => most,
    };
    let (mut front, is_whole) = front_of_lane(tx, job, head, wanted, alone)?;
    // A cheaper model checks nothing, and the job's own has only what that leaves.
    if job.plan().is_some_and(|plan| !plan.answerer.is_own()) {
        front.retain(|task| task.damaged || task.follows_plan() != is_own);
    }
    Ok((front, is_whole))
}

/// Up to `wanted` ready tasks of the lane, and whether those are all. If so, the held ones follow,
/// which a leaving batch can take along.
fn front_of_lane(
    tx: &Transaction<'_>,
    job: &Job,
    head: &Head,
    wanted: usize,
    alone: bool,
) -> Result<(Vec<Task>, bool)> {
    let ready = |sql: Sql<'_>| tasks::ready(sql, head.lane, head.level.priority, wanted);
    if job.total == 1 && job.has_own_lane() {
        tx.sql.prefetch(|sql| ready(sql).and(tasks::inputs(sql, [head.task])).map(drop));
    }
    let mut front = ready(tx.sql)?;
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
    error: &TaskFailure,
) -> Result<Step> {
    let mut tasks = Filter::of(job).starting_at(head.task).unfinished().first(tx.sql, MOST_ROWS)?;
    tasks.retain(|task| *task.state() == State::Ready);
    if tasks.is_empty() {
        return fail_damaged(tx, Filter::range(head.task..=head.task));
    }
    let evidence = tx.rows.profiles(spec, &job.company)?.instructions.evidence;
    for task in &mut tasks {
        audit::give_up(task, error.clone(), spec, &evidence, tx.now);
    }
    save_tasks(tx, tasks).map(|()| Step::Moved)
}

fn fail_job(tx: &mut Transaction<'_>, job: &Job, head: &Head) -> Result<Step> {
    fail_damaged(tx, Filter::range(head.task..=job.last_task().max(head.task)))
}

fn fail_damaged(tx: &mut Transaction<'_>, tasks: Filter) -> Result<Step> {
    end_tasks(tx, tasks, &Ending::Failed(QueueFault::Damaged.into())).map(|_| Step::Moved)
}
