//! Sends the head of a lane by its job's plan: to the job's own model, to a cheaper one, or to train a classifier.
//!
//! A job's tasks stand in its own provider's line whatever their plan, so changing that moves none of them.

use std::sync::Arc;

use llm_batcher_base::time::{Millis, SECOND, spell};

use super::fallback::JOB_PATIENCE;
use super::{CompanyTurn, Dispatch, Step};
use crate::failure::{Code, TaskFailure};
use crate::operations::task_changes::save_tasks;
use crate::operations::training;
use crate::operations::{control, selection};
use crate::policy::fairness;
use crate::policy::health::{Condition, Sendable};
use crate::policy::selector::Plan;
use crate::queue::AccountId;
use crate::queue::job::Job;
use crate::queue::job_health::Stop;
use crate::queue::request::Phase;
use crate::queue::task::Task;
use crate::queue::turn::Turn;
use crate::queue::wait::Wait;
use crate::queue::{audit, recover};
use crate::spec::Spec;
use crate::storage::jobs;
use crate::storage::{Result, accounts, tasks};

/// The job's own model can take over, so a cheaper provider's outage is not waited out.
const CHEAPER_PATIENCE: Millis = 10 * SECOND;

impl Dispatch<'_, '_> {
    pub(super) fn lease_by_plan(
        &mut self,
        company: CompanyTurn,
        turn: Turn,
        job: &Job,
        spec: Arc<Spec>,
    ) -> Result<Step> {
        let plan = job.plan().unwrap_or(Plan::ALONE);
        let planned = match plan {
            Plan::CLASSIFIER => Arc::clone(&spec),
            _ => self.tx.spec(&spec.hash_under(plan))?.unwrap_or_else(|| Arc::clone(&spec)),
        };
        if plan.answerer.is_own() {
            return self.lease_under(company, turn, job, planned);
        }
        match tasks::load(self.tx.sql, [turn.head.task])?.pop().filter(|task| !task.damaged) {
            Some(task) if plan == Plan::CLASSIFIER => self.train(job, spec, task),
            Some(task) if task.follows_plan() => {
                self.lease_cheaper(company, turn, job, planned, task)
            }
            _ => self.lease_under(company, turn, job, spec),
        }
    }

    fn train(&mut self, job: &Job, spec: Arc<Spec>, task: Task) -> Result<Step> {
        let Some(endpoint) =
            self.tx.me.setup.on_route(&spec.destination.route, &spec.destination.provider)
        else {
            return Ok(Step::Wait(Wait::NoRoute));
        };
        if recover::is_suspect(&task) {
            let cause = "batchers kept dying while it was trained, perhaps for want of memory";
            training::let_go(self.tx, job.clone(), task, Some(cause))?;
        } else {
            self.dispatched.leases.push(training::lease(
                self.tx,
                job,
                spec,
                Arc::clone(endpoint),
                task,
            )?);
        }
        Ok(Step::Moved)
    }

    fn lease_cheaper(
        &mut self,
        own: CompanyTurn,
        turn: Turn,
        job: &Job,
        spec: Arc<Spec>,
        mut first: Task,
    ) -> Result<Step> {
        let (pool, now) = (&spec.destination.pool, self.tx.now);
        let account = accounts::find_or_open(self.tx.sql, pool, &job.company)?;
        match self.availability(job, &spec, account)? {
            Availability::Usable => {}
            Availability::Unclear(wait) => {
                return Ok(Step::Wait(Wait::Elsewhere {
                    provider: spec.destination.provider.clone(),
                    wait: wait.into(),
                }));
            }
            Availability::Lost(cause) => {
                audit::hand_back(&mut first, Some(cause), &spec, now);
                save_tasks(self.tx, vec![first])?;
                return selection::advance(self.tx).map(|_| Step::Moved);
            }
        }
        self.lease_elsewhere(own, account, turn, job, spec, first.priority)
    }

    /// Leases from a lane of this pool under the `spec` of another, at which its company has this `account`.
    pub(super) fn lease_elsewhere(
        &mut self,
        own: CompanyTurn,
        account: AccountId,
        turn: Turn,
        job: &Job,
        spec: Arc<Spec>,
        priority: u8,
    ) -> Result<Step> {
        let (pool, now, before) =
            (&spec.destination.pool, self.tx.now, self.dispatched.leases.len());
        // Those who stand in that provider's own line are left room.
        let rival = self.tx.rows.next_contender(pool, None)?.filter(|_| pool != self.pool);
        let behind = rival.is_some_and(|it| !self.sendable_heads(&it).is_empty());
        let provider = spec.destination.provider.clone();
        match self.lease_under(
            CompanyTurn { account, behind, unrivalled: false },
            turn,
            job,
            spec,
        )? {
            Step::Wait(wait) => Ok(Step::Wait(Wait::Elsewhere { provider, wait: wait.into() })),
            step => {
                if let Some(mut accounts) = self.tx.rows.accounts(own.account)? {
                    accounts.company.turns.serve(&[priority], turn.in_order, now);
                    // Or one company would have the fallback to itself.
                    for lease in self.dispatched.leases[before..]
                        .iter()
                        .filter(|it| it.spec.serving.is_some())
                    {
                        fairness::charge(
                            &mut accounts.company.service,
                            &mut accounts.pool.clock,
                            lease.request.service,
                            1.0,
                        );
                    }
                    self.tx.rows.save_accounts(accounts);
                }
                Ok(step)
            }
        }
    }

    /// Whether `job` can count on the cheaper provider of `spec`, at which its company has this `account`.
    fn availability(&mut self, job: &Job, spec: &Spec, account: AccountId) -> Result<Availability> {
        let Some(terms) = self.tx.terms(spec) else {
            if job.submitter != self.tx.me.id() && jobs::is_attended(self.tx.sql, job)? {
                return Ok(Availability::Unclear(Wait::NoRoute));
            }
            let cause = format!(
                "provider `{}` is no longer configured as it was",
                spec.destination.provider
            );
            return Ok(Availability::Lost(Code::ProviderError.because(cause)));
        };
        let (mut accounts, now) =
            (self.tx.rows.accounts(account)?.unwrap_or_default(), self.tx.now);
        let pause = accounts.pool.credits.pause(now).unwrap_or(0);
        let health = &mut accounts.pool.health;
        // Trouble that nobody has met lately may be over.
        let is_recent = now - health.troubled_at <= CHEAPER_PATIENCE + pause;
        match &health.condition {
            _ if !is_recent => {}
            Condition::Unusable { cause, .. } if !cause.is_of_provider() => {
                return Ok(Availability::Lost(Code::ProviderError.because(cause.summary())));
            }
            _ if health.is_throttled_past(pause, JOB_PATIENCE, now) => {
                let cause =
                    format!("it limits requests (HTTP 429) for over {}", spell(JOB_PATIENCE));
                return Ok(Availability::Lost(Code::RateLimited.because(cause)));
            }
            _ => {}
        }
        let Sendable::GiveUp(cause, span) =
            health.sendable(terms.outage_ms.min(CHEAPER_PATIENCE), now)
        else {
            return Ok(Availability::Usable);
        };
        if self
            .in_flight
            .iter()
            .any(|it| it.pool == spec.destination.pool && it.phase == Phase::Probe)
        {
            return Ok(Availability::Unclear(Wait::NextInLine));
        }
        // An outage that nobody has met lately is probed first.
        if now - health.troubled_at > CHEAPER_PATIENCE {
            return Ok(Availability::Usable);
        }
        let failure = TaskFailure::from(Stop::Outage(cause.clone(), span));
        if matches!(health.sendable(terms.outage_ms, now), Sendable::GiveUp(..)) {
            health.give_up(&cause, now);
            self.tx.rows.save_accounts(accounts);
            control::stop_waiting_for(self.tx, &spec.destination.pool, &[], &failure)?;
        }
        Ok(Availability::Lost(failure))
    }
}

enum Availability {
    Usable,
    Unclear(Wait),
    Lost(TaskFailure),
}
