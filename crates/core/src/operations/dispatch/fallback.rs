//! Chooses the model that serves a job with fallbacks: the first whose provider is not out.

use std::sync::Arc;

use llm_batcher_base::time::{MINUTE, Millis, SECOND};

use super::{CompanyTurn, Dispatch, Step};
use crate::operations::lease::{self, Reserved};
use crate::operations::task_changes::save_tasks;
use crate::operations::{Transaction, selection};
use crate::policy::packing::Packed;
use crate::provider::Endpoint;
use crate::queue::job::Job;
use crate::queue::task::Task;
use crate::queue::turn::Turn;
use crate::queue::wait::Wait;
use crate::queue::{AccountId, audit};
use crate::spec::Spec;
use crate::storage::{Result, accounts, tasks};

/// How much throttling is borne. Large jobs meet a limit of each minute all the time.
const CALL_PATIENCE: Millis = 10 * SECOND;
pub(super) const JOB_PATIENCE: Millis = MINUTE;

struct Provider {
    spec: Arc<Spec>,
    endpoint: Arc<Endpoint>,
    account: AccountId,
    is_out: bool,
    is_worth_waiting_for: bool,
    is_too_small: bool,
}

impl Dispatch<'_, '_> {
    pub(super) fn lease_with_fallbacks(
        &mut self,
        company: CompanyTurn,
        turn: Turn,
        job: &Job,
        own: Arc<Spec>,
    ) -> Result<Step> {
        let Some(first) =
            tasks::load(self.tx.sql, [turn.head.task])?.pop().filter(|task| !task.damaged)
        else {
            return self.lease_under(company, turn, job, own);
        };
        let (spec, account) = self
            .choose_provider(job, &own, &first)?
            .map_or((own, company.account), |it| (it.spec, it.account));
        if job.selection.as_ref().is_some_and(|it| it.serving != spec.serving) {
            // The answers that are on their way belong to the last test.
            if self.in_flight.iter().any(|it| it.job == job.id) {
                return Ok(Step::Wait(Wait::Checks));
            }
            return selection::change_model(self.tx, job, &spec).map(|()| Step::Moved);
        }
        match spec.serving {
            None => self.lease_under(company, turn, job, spec),
            Some(_) => self.lease_elsewhere(company, account, turn, job, spec, first.priority),
        }
    }

    /// Those that it passes over are probed, so that work returns to them. `None` if all are past waiting for.
    fn choose_provider(&mut self, job: &Job, own: &Spec, first: &Task) -> Result<Option<Provider>> {
        // A test that is under way is worth finishing.
        let tested = job.selection.as_ref().filter(|it| it.is_testing()).map(|it| it.serving);
        let places = [None].into_iter().chain((0..own.fallbacks.len() as u8).map(Some));
        let order = tested.into_iter().chain(places.filter(|place| Some(*place) != tested));
        let (mut passed, mut chosen) = (Vec::new(), None);
        for serving in order {
            match self
                .tx
                .spec(&own.hash_served_by(serving))?
                .map(|spec| self.provider(job, spec, first))
                .transpose()?
                .flatten()
            {
                Some(provider) if provider.is_out || provider.is_too_small => passed.push(provider),
                Some(provider) => {
                    chosen = Some(provider);
                    break;
                }
                None => {}
            }
        }
        let chosen = chosen
            .or_else(|| {
                passed.extract_if(.., |it| it.is_worth_waiting_for && !it.is_too_small).next()
            })
            // There the task fails, and holds up no other.
            .or_else(|| passed.extract_if(.., |it| !it.is_out).next());
        passed
            .iter()
            .filter(|it| it.is_out)
            .try_for_each(|provider| self.probe_aside(job, provider))?;
        Ok(chosen)
    }

    /// How it stands for the job's `first` task. `None` if this process does not have it.
    fn provider(&mut self, job: &Job, spec: Arc<Spec>, first: &Task) -> Result<Option<Provider>> {
        let (tx, destination) = (&mut *self.tx, &spec.destination);
        let Some(endpoint) =
            tx.me.setup.on_route(&destination.route, &destination.provider).cloned()
        else {
            return Ok(None);
        };
        // A job with a test changes its model as a whole.
        let is_too_small = spec.serving.is_some()
            && job.selection.is_none()
            && first.size.tokens.saturating_add(spec.shared.tokens)
                >= endpoint.terms.context_tokens;
        let account = accounts::find_or_open(tx.sql, &destination.pool, &job.company)?;
        let (pool, terms) = (tx.rows.accounts(account)?.unwrap_or_default().pool, &endpoint.terms);
        let pause = pool
            .credits
            .wait_for(terms.quota, Packed::probe().cost, 0, tx.now)
            .map_or(0, |it| it.until - tx.now);
        let patience = match spec.is_live_call() {
            true => {
                CALL_PATIENCE.min(Millis::from(tx.me.setup.config.limits.call_wait_ms.get()) / 2)
            }
            false => first.expires_at.map_or(JOB_PATIENCE, |at| JOB_PATIENCE.min(at - tx.now)),
        };
        let is_out = pool.health.is_out(pause, patience, tx.now);
        let is_worth_waiting_for = pool.health.is_worth_waiting_for(terms.outage_ms, tx.now);
        Ok(Some(Provider { spec, endpoint, account, is_out, is_worth_waiting_for, is_too_small }))
    }

    fn probe_aside(
        &mut self,
        job: &Job,
        Provider { spec, endpoint, account, .. }: &Provider,
    ) -> Result<()> {
        let tx = &mut *self.tx;
        let accounts = tx.rows.accounts(*account)?.unwrap_or_default();
        let mut planner = lease::planner(tx, spec, endpoint, accounts, self.in_flight)?;
        let Some(probe) = planner.probe_aside() else { return Ok(()) };
        let probe = Reserved::new(tx, &mut planner, &probe, Vec::new());
        lease::save_planner(tx, planner);
        self.dispatched.leases.extend(lease::grant(
            tx,
            job,
            spec,
            Arc::clone(endpoint),
            vec![probe],
            Vec::new(),
        )?);
        Ok(())
    }
}

/// Readies the `front` of a lane for the model of `spec`, which cannot check another's answers. Each of those stands
/// if its own model's evidence lets it, or is asked anew. Returns whether there were any.
pub(super) fn take_over(
    tx: &mut Transaction<'_>,
    job: &Job,
    spec: &Spec,
    front: &mut Vec<Task>,
) -> Result<bool> {
    let mut unchecked: Vec<Task> = front
        .extract_if(.., |task| task.audit.is_some() && task.serving() != spec.serving)
        .collect();
    for task in &mut unchecked {
        let Some(giver) = tx.spec(&spec.hash_served_by(task.serving()))? else { continue };
        let evidence = tx.rows.profiles(&giver, &job.company)?.instructions.evidence;
        let stands = |plan| !job.is_under_test() && evidence.lets_stand(plan, giver.goal);
        if task.audit.take_if(|it| it.first_lone.is_none() && !stands(it.plan)).is_none() {
            audit::release(task, tx.now);
        }
    }
    front.iter_mut().for_each(|task| task.history.turn_to(spec.serving));
    if unchecked.is_empty() { Ok(false) } else { save_tasks(tx, unchecked).map(|()| true) }
}
