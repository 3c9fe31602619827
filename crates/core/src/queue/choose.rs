//! Chooses a lane's next batch: as many of its tasks as fit, if nothing makes them wait.

use llm_batcher_base::config::{Mode, Tier};
use llm_batcher_base::time::Millis;

use super::accounts::Accounts;
use super::admit::needs_calibration;
use super::audit;
use super::job::Job;
use super::job_health::Stop;
use super::recover;
use super::request::{InFlight, Phase, Purpose, slots_taken};
use super::task::{QueueFault, Task};
use super::wait::Wait;
use crate::cost::CostModel;
use crate::policy::cache::{Prefix, Warmth};
use crate::policy::credits::RateCost;
use crate::policy::health::{Outage, Sendable};
use crate::policy::packing::{Layout, Misfit, Packed};
use crate::policy::spending::Amount;
use crate::policy::terms::ProviderTerms;
use crate::profile::Profiles;
use crate::spec::Spec;

const MOST_SLOW_RENDERINGS: usize = 2;
/// A batch that is expected to cost more than this share of asking alone may turn out a loss.
pub const THIN_SAVING: f64 = 0.75;

#[derive(Debug)]
pub enum Choice {
    Send(Batch),
    /// The first task can never be sent.
    Fail(Misfit),
    /// Its job has spent what it may.
    Pause,
    Wait(Wait),
}

#[derive(Debug)]
pub struct Batch {
    pub packed: Packed,
    pub purpose: Purpose,
    pub checked_share: Option<f64>,
    /// Of caps and budgets: what it holds in flight, and what it takes if it is hung up on.
    pub reserved: Amount,
    pub at_most: Amount,
    pub tier: Tier,
    pub fallback_at: Option<Millis>,
}

impl Batch {
    fn probe() -> Self {
        Self {
            packed: Packed::probe(),
            purpose: Purpose::Probe,
            checked_share: None,
            reserved: Amount::default(),
            at_most: Amount::default(),
            tier: Tier::Standard,
            fallback_at: None,
        }
    }
}

/// What is done in place of sending tasks to a provider that is down.
#[derive(Debug)]
pub enum OutageAction {
    Probe(Batch),
    Wait(Wait),
    GiveUp(Stop),
}

/// All that decides what a lane may send now.
#[derive(Debug)]
pub struct Planner<'a> {
    pub spec: &'a Spec,
    pub terms: ProviderTerms,
    pub accounts: Accounts,
    pub profiles: Profiles,
    pub in_flight: &'a mut Vec<InFlight>,
    pub daily_tokens: Option<u64>,
    pub daily_usd: Option<f64>,
    /// A peer has a batch that comes before ours, and we leave room for it.
    pub behind: bool,
    pub now: Millis,
}

impl Planner<'_> {
    /// How many of a lane's first tasks a batch is chosen from: twice a batch, since retries and fresh tasks do not mix.
    pub fn lookahead(&self) -> usize {
        if self.spec.layout(&self.terms) == Layout::Alone {
            1
        } else {
            2 * self.spec.max_tasks as usize
        }
    }

    /// How many more requests may be in flight.
    pub fn free_slots(&self) -> Result<usize, Wait> {
        let (pool, max_concurrent) = (&self.accounts.pool, self.terms.max_concurrent);
        let in_flight = slots_taken(self.in_flight, &pool.key, self.now);
        match (max_concurrent as usize).saturating_sub(in_flight) {
            _ if self.terms.multiplexes && in_flight > 0 && !self.knows_limits() => {
                Err(Wait::FirstReply)
            }
            0 => Err(Wait::Slot { max_concurrent }),
            1 if self.behind => Err(Wait::PeersTurn),
            free => Ok(free),
        }
    }

    /// Whether so many of the company's templates are slow that it may start no more.
    pub fn is_slow_to_render(&self) -> bool {
        let own = self.in_flight.iter().filter(|it| it.company == self.accounts.company.company);
        own.filter(|it| it.phase.is_slow_to_render(self.now)).count() >= MOST_SLOW_RENDERINGS
    }

    /// What to do about a provider that is down, if it is.
    pub fn face_outage(&mut self) -> Option<OutageAction> {
        let (health, now) = (&self.accounts.pool.health, self.now);
        let action = match health.sendable(self.terms.outage_ms, now) {
            Sendable::Work => return None,
            Sendable::Wait(next_probe_at, Outage { since, cause, .. }) => {
                OutageAction::Wait(Wait::Outage {
                    since: *since,
                    cause: cause.to_string().into(),
                    next_probe_at,
                })
            }
            Sendable::GiveUp(cause, span) => {
                self.accounts.pool.health.give_up(&cause, now);
                OutageAction::GiveUp(Stop::Outage(cause, span))
            }
            Sendable::Probe => match self.lacks_credits(Packed::probe().cost) {
                Some(wait) => OutageAction::Wait(wait),
                None => {
                    self.accounts.pool.health.start_probe(now);
                    OutageAction::Probe(Batch::probe())
                }
            },
        };
        Some(action)
    }

    /// A probe of a provider in trouble that no work is asking, if one is due.
    pub fn recheck(&mut self) -> Option<Batch> {
        let can_go = self.lacks_credits(Packed::probe().cost).is_none();
        (can_go && self.accounts.pool.health.start_recheck(self.now)).then(Batch::probe)
    }

    /// A probe of a provider whose work goes to a fallback, if one is due.
    pub fn probe_aside(&mut self) -> Option<Batch> {
        let can_go = self.lacks_credits(Packed::probe().cost).is_none();
        (can_go && self.accounts.pool.health.start_probe_aside(self.now)).then(Batch::probe)
    }

    /// Reviews the failures of `tasks` now that the provider works. Takes out those that must fail.
    pub fn remove_failed(&self, tasks: &mut Vec<Task>) -> Vec<Task> {
        let health = &self.accounts.pool.health;
        let mut failed: Vec<Task> =
            tasks.extract_if(.., |task| !task.history.review(health)).collect();
        for task in &mut failed {
            let error = task.note.take().unwrap_or_else(|| QueueFault::Damaged.into());
            audit::give_up(task, error, self.spec, &self.profiles.instructions.evidence, self.now);
        }
        failed
    }

    pub fn knows_limits(&self) -> bool {
        self.accounts.pool.credits.knows_limits(self.now)
    }

    /// What to do about `tasks`, the front of a lane whose first task is of `job`.
    pub fn choose(&self, job: &Job, tasks: &[Task]) -> Choice {
        let packed = match self.fit(job, tasks) {
            Ok(Ok(packed)) => packed,
            // In a job without a test, a check is given up, so that the answer that was paid for is not lost.
            Ok(Err(Misfit::JobCap)) if tasks[0].audit.is_none() || job.selection.is_some() => {
                return Choice::Pause;
            }
            Ok(Err(misfit)) => return Choice::Fail(misfit),
            Err(wait) => return Choice::Wait(wait),
        };
        let consolidated = packed.layout == Layout::Envelope;
        let purpose = self.purpose(job, &tasks[0], packed.layout);
        match self.tier(job, purpose) {
            // This tier skips the waits below, since an earlier request's reply could take hours.
            Tier::Batch => return Choice::Send(self.batch(job, packed, purpose)),
            Tier::Flex if let Some(wait) = self.lacks_flex_room(job) => return Choice::Wait(wait),
            _ => {}
        }
        let is_like_ours = |other: &InFlight| other.profile.as_ref() == Some(&self.spec.profile);
        if consolidated
            && self.sends_one_at_a_time(job, tasks, &packed)
            && self.in_flight.iter().any(is_like_ours)
        {
            return Choice::Wait(Wait::Trial);
        }
        if consolidated && self.is_calibrating(job) {
            return Choice::Wait(Wait::Calibration);
        }
        if let Some(prefix) = self.prefix(packed.layout, &tasks[0], packed.members.len())
            && let Warmth::Warming(until) =
                self.profiles.instructions.cache.warmth(prefix, self.now)
        {
            return Choice::Wait(Wait::Warming { until });
        }
        let is_in_flight =
            || self.in_flight.iter().any(|it| it.job == job.id && it.phase != Phase::Deferred);
        if job.health.is_doubtful() && is_in_flight() {
            return Choice::Wait(Wait::Rejections);
        }
        // The first reply shows how the provider counts.
        if job.cost_cap.is_some_and(|cap| cap.spent == 0.0 && !self.is_free()) && is_in_flight() {
            return Choice::Wait(Wait::JobCap);
        }
        if recover::is_suspect(&tasks[0]) && self.in_flight.iter().any(|other| other.suspect) {
            return Choice::Wait(Wait::Quarantine);
        }
        match self.lacks_credits(packed.cost) {
            Some(wait) => Choice::Wait(wait),
            None => Choice::Send(self.batch(job, packed, purpose)),
        }
    }

    /// What a request of this `layout` is for, if this is its `first` task.
    pub(super) fn purpose(&self, job: &Job, first: &Task, layout: Layout) -> Purpose {
        let is_alone = layout != Layout::Envelope && self.spec.answerer.is_own();
        match first.audit {
            Some(_) => Purpose::Audit,
            None if !is_alone && job.withholds(self.spec) => Purpose::Provisional,
            None => Purpose::Answer,
        }
    }

    pub(super) fn batch(&self, job: &Job, packed: Packed, purpose: Purpose) -> Batch {
        let tier = self.tier(job, purpose);
        Batch {
            reserved: self.reservation(job, &packed, tier),
            at_most: self.at_most(job, &packed),
            tier,
            fallback_at: self.fallback_at(job).filter(|_| !tier.is_standard()),
            checked_share: job
                .selection
                .as_ref()
                .and_then(|it| it.checked_share(job.total, self.spec.audit_every)),
            packed,
            purpose,
        }
    }

    /// Whether batches should go one at a time, since the next may be wasted or a loss.
    fn sends_one_at_a_time(&self, job: &Job, tasks: &[Task], packed: &Packed) -> bool {
        let profile = &self.profiles.instructions;
        let is_unpriced = self.spec.mode == Mode::Auto && profile.calibration.batch.is_empty();
        profile.sizing.is_wary()
            || profile.reasoning.is_wary()
            || is_unpriced && profile.calibration.lone.used.reasoning > 0.0
            || is_unpriced
                && (THIN_SAVING..1.0).contains(&self.batch_cost_ratio(job, tasks, packed))
    }

    /// Whether the first lone requests of `job` are under way, which its savings will be measured by.
    fn is_calibrating(&self, job: &Job) -> bool {
        job.pending == job.total
            && needs_calibration(job.total as usize, self.spec, &self.terms)
            && self.in_flight.iter().any(|other| other.job == job.id && other.profile.is_none())
    }

    fn is_free(&self) -> bool {
        self.terms.prices.price.is_some_and(|price| price.is_free())
    }

    pub(super) fn cost_model(&self) -> CostModel<'_> {
        CostModel { spec: self.spec, terms: &self.terms, profiles: &self.profiles, now: self.now }
    }

    /// What consolidating the `packed` ones of `tasks` would cost, as a share of asking alone.
    fn batch_cost_ratio(&self, job: &Job, tasks: &[Task], packed: &Packed) -> f64 {
        let (cost_model, size) = (self.cost_model(), packed.members.len());
        let text = packed.members.iter().map(|&at| f64::from(tasks[at].size.tokens)).sum();
        // What is left over at the end, or is retried, has a size that will not come again.
        let recurs = tasks[0].history.batch_limit.is_none()
            && (size < tasks.len() || size >= self.profiles.batch_limit(self.spec) as usize);
        let to_come = if recurs { job.pending as usize } else { size };
        let ahead = job.group.is_none().then_some(to_come);
        cost_model.ratio(cost_model.work(size, text, tasks[0].history.allowance), ahead)
    }

    /// Whether a request whose `first` task is this one is to have its schema enforced.
    pub(super) fn enforces(&self, layout: Layout, first: &Task) -> bool {
        self.cost_model().enforces(layout)
            || first.history.troubles.was_invalid
                && self.profiles.can_enforce(self.spec, &self.terms, layout)
    }

    fn prefix(&self, layout: Layout, first: &Task, tasks: usize) -> Option<Prefix> {
        self.cost_model().prefix(self.enforces(layout, first), tasks)
    }

    /// Packs `tasks`, of which the first is of `job`, unless the outcome depends on requests that are
    /// yet to be settled.
    pub fn fit(&self, job: &Job, tasks: &[Task]) -> Result<Result<Packed, Misfit>, Wait> {
        let (spec, profile, credits) =
            (self.spec, &self.profiles.instructions, &self.accounts.pool.credits);
        let allowance = profile.allowance(spec);
        let candidates: Vec<_> = tasks.iter().map(|task| task.candidate(allowance)).collect();
        let mut limits = self.cost_model().limits(credits);
        if limits.layout == Layout::Envelope {
            limits.tasks = limits.tasks.min(job.batch_limit());
        }
        // A test batches even at a loss, so that the planned size is the one tested.
        let pays = |packed: &Packed| {
            job.is_under_test() || self.batch_cost_ratio(job, tasks, packed) < 1.0
        };
        let worth_a_loss = |requests| {
            spec.trades_cost_for_time(&self.terms, job.group.is_some())
                && credits.is_short_of(self.terms.quota, requests, self.now)
        };
        self.pack_or_wait_for_funds(job, self.with_funds(job, limits), |limits| {
            spec.pack(&candidates, limits, &self.terms, pays, worth_a_loss)
        })
    }

    pub fn lacks_credits(&self, cost: RateCost) -> Option<Wait> {
        let credits = &self.accounts.pool.credits;
        credits.wait_for(self.terms.quota, cost, self.behind.into(), self.now).map(Wait::Credits)
    }

    /// Packs again the `tasks` of a request, now that their true sizes are known. Returns what may
    /// go. The others have failed, or are back in their places.
    pub fn refit(
        &self,
        job: &Job,
        tasks: &mut Vec<Task>,
        purpose: Purpose,
    ) -> Option<(Batch, Vec<Task>)> {
        let mut first = 0;
        let packed = loop {
            match (first < tasks.len()).then(|| self.fit(job, &tasks[first..])) {
                // With its true size, a task may yet go to another than this fallback.
                Some(Ok(Err(misfit)))
                    if misfit != Misfit::JobCap && self.spec.serving.is_none() =>
                {
                    let evidence = &self.profiles.instructions.evidence;
                    audit::give_up(&mut tasks[first], misfit.into(), self.spec, evidence, self.now);
                }
                Some(Ok(Ok(packed)))
                    if self.tier(job, purpose) == Tier::Batch
                        || self.lacks_credits(packed.cost).is_none() =>
                {
                    break Some(packed);
                }
                _ => break None,
            }
            first += 1;
        };
        let mut rest = tasks.split_off(first);
        let going = packed.map(|packed| {
            let members = take_members(&mut rest, &packed);
            (self.batch(job, packed, purpose), members)
        });
        rest.iter_mut().for_each(|task| task.requeue(0, self.now));
        tasks.append(&mut rest);
        going
    }
}

/// Takes the tasks that were `packed` out of the candidates.
pub fn take_members(candidates: &mut Vec<Task>, packed: &Packed) -> Vec<Task> {
    let (mut members, mut positions) = (packed.members.iter().peekable(), 0..);
    let is_member = |_: &mut Task| members.next_if_eq(&&positions.next().unwrap_or(0)).is_some();
    candidates.extract_if(.., is_member).collect()
}
