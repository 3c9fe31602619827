//! What the end of a request means for its tasks, its credits and the model's profile.

use std::collections::BTreeMap;

use llm_batcher_base::config::{Mode, Tier};
use llm_batcher_base::event::{self, RequestOutcome};
use llm_batcher_base::time::Millis;

use super::JobId;
use super::accounts::Accounts;
use super::audit;
use super::billing::Billing;
use super::job::Job;
use super::job_health::Stop;
use super::media_support::MediaRefusal;
use super::request::{Purpose, Request};
use super::task::{Ending, State, Task};
use crate::attachment::Media;
use crate::cost::baseline::TokenEstimates;
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::credits::{RateCost, Report};
use crate::policy::health::{Blame, Signal, Try};
use crate::policy::packing::Layout;
use crate::policy::reasoning::Spent;
use crate::policy::retry::{Attempt, Next, Setback, THROTTLE_PATIENCE, WAIT_BEFORE_FALLBACK};
use crate::policy::selector::Check;
use crate::policy::selector::Finding;
use crate::policy::spending::Amount;
use crate::policy::usage::{PriceList, Usage};
use crate::profile::{Lesson, Profiles};
use crate::spec::Spec;

/// One task's result from one reply: a valid answer, or why there is none.
pub type Verdict = Result<String, Setback>;

/// What came of a request, which is the input to settling it.
#[derive(Debug, Clone, Default)]
pub struct Settlement {
    /// For each of its tasks, in order.
    pub verdicts: Vec<Verdict>,
    /// The text of its task, if it is a check. Strings of the answer may be copied out of that.
    pub prompt: String,
    pub outcome: RequestOutcome,
    /// It had one task, whose reply reached the output cap.
    pub is_cut_off: bool,
    /// On the wall clock. It is settled later if the store is away.
    pub ended_at: Option<Millis>,
    /// `None` if the provider did not take the request.
    pub used: Option<Usage>,
    /// `used` is the provider's count, not our estimate.
    pub reported: bool,
    /// We hung up before the model had written anything, so `used` is only what was expected.
    pub is_presumed: bool,
    pub estimates: TokenEstimates,
    /// With the price at which it was served.
    pub prices: PriceList,
    /// The price paid, as a multiple of the list price. `None` if later requests cannot expect the same.
    pub premium: Option<f64>,
    /// What it was billed besides `used`.
    pub extra: Amount,
    /// The share of the price that its tier takes off.
    pub discount: f64,
    /// The provider had no capacity for flex, and may have said how long to wait.
    pub shortage: Option<Option<Millis>>,
    /// The failure costs no attempt, since other lines of the same provider batch succeeded.
    pub is_providers_fault: bool,
    pub report: Report,
    pub signal: Signal,
    /// The cause of `signal` for other companies to read, if that could quote a task.
    pub public_cause: Option<TaskFailure>,
    /// The provider's HTTP status, if it refused the request.
    pub status: Option<u64>,
    /// The refusal is an outage if the provider was working until now.
    pub may_be_outage: bool,
    /// What the request carried besides text, and any sign that the model takes no such thing.
    pub attached: Vec<Media>,
    pub media_refusal: Option<MediaRefusal>,
    pub lesson: Option<Lesson>,
    /// The tokens spent on reasoning, if the reply showed that.
    pub reasoning: Option<Spent>,
    /// From 0 to 1, to spread retries.
    pub jitter: f64,
}

impl Settlement {
    /// Whether the provider is known to have taken the request.
    fn was_accepted(&self) -> bool {
        self.used.is_some() && !self.is_presumed
    }

    /// The same, with none of its answers trusted to be under the right ID.
    pub fn as_muddled(&self) -> Self {
        let doubt =
            |verdict: &Verdict| verdict.clone().and(Err(Setback::Misplaced { is_seen: false }));
        Self { verdicts: self.verdicts.iter().map(doubt).collect(), ..self.clone() }
    }

    /// The same, with its refusal taken for an outage.
    pub fn as_outage(&self) -> Self {
        let Signal::Refused(cause) = &self.signal else { return self.clone() };
        let verdict = Err(Setback::Transient { cause: cause.clone(), delay: None });
        Self {
            signal: Signal::Silent(cause.clone()),
            verdicts: vec![verdict; self.verdicts.len()],
            ..self.clone()
        }
    }
}

/// What a settlement did to one task.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Done(String),
    Retried,
    /// It has an answer, and is to be asked again alone.
    Audited,
    /// It failed, or was no longer this request's to settle.
    Over,
}

impl Fate {
    /// Of a task that is not to be retried.
    fn of(task: &Task) -> Self {
        match task.state() {
            State::Ended(Ending::Done(answer), _) => Self::Done(answer.clone()),
            State::Ended(..) => Self::Over,
            _ => Self::Audited,
        }
    }
}

/// Applies a [`Settlement`] to the rows that it changes.
#[derive(Debug)]
pub struct Settler<'a> {
    pub request: &'a Request,
    pub spec: &'a Spec,
    pub accounts: &'a mut Accounts,
    pub profiles: &'a mut Profiles,
    /// What the provider said of its rate limits, converted to the queue's clock.
    pub report: Report,
    pub now: Millis,
}

impl Settler<'_> {
    /// Tells the pool how the provider is, given the request's `first` task. Returns a spec whose
    /// jobs cannot succeed, and why, if a probe shows that.
    pub fn observe_health(
        &mut self,
        settlement: &Settlement,
        first: Option<&Task>,
    ) -> Option<(String, Stop)> {
        let (request, health, now) = (self.request, &mut self.accounts.pool.health, self.now);
        let signal = match (&settlement.signal, &settlement.public_cause) {
            // Its task has been accepted before, in a batch.
            (Signal::Rejected(_), _) if request.purpose == Purpose::Audit => Signal::Responded,
            // A probe holds no task to quote.
            (signal, Some(cause)) if request.purpose != Purpose::Probe => {
                signal.because(cause.clone())
            }
            (signal, _) => signal.clone(),
        };
        match settlement.shortage {
            Some(delay) => health.flex.refuse(request.ticket.at, delay, now),
            None if request.tier == Tier::Flex && signal == Signal::Answered => {
                health.flex.accept()
            }
            None => {}
        }
        // A Batch API's result may be a day old, so only a refusal of the account bears on health.
        if request.tier == Tier::Batch && !matches!(signal, Signal::Refused(_)) {
            return None;
        }
        if request.purpose == Purpose::Probe {
            let cause = health.observe_probe(&signal, request.ticket.at, now)?;
            return Some((std::mem::take(&mut health.rejected_spec), Stop::Settings(cause)));
        }
        if matches!(signal, Signal::Rejected(_)) {
            health.rejected_spec.clone_from(&request.spec);
        }
        let kind =
            first.map_or(Try::Smaller, |task| task.history.kind_of_try(request.tasks.len() as u32));
        health.observe_try(&signal, kind, now);
        health.observe(&signal, request.ticket.at, now);
        if !self.spec.fallbacks.is_empty() && matches!(signal, Signal::Silent(_)) {
            health.doubt_early(request.ticket.at, now);
        }
        None
    }

    /// Applies `settlement` to the request's `tasks`. Returns their fates, and the monitor's fact.
    pub fn settle(
        &mut self,
        tasks: &mut [Option<Task>],
        settlement: &Settlement,
    ) -> (Vec<Fate>, event::Request) {
        if self.request.tier != Tier::Batch {
            self.settle_credits(settlement);
        }
        self.learn(settlement);
        let (request, spec) = (self.request, self.spec);
        let (bill, saving) = Billing { request, spec, tasks, settlement }.bill(self.profiles);
        self.accounts.today += bill;

        let share = bill * (1.0 / tasks.len() as f64);
        let answers = settlement.verdicts.iter().flatten().count();
        let mut sample =
            audit::sample(answers, request, spec, &mut self.profiles.instructions.evidence)
                .into_iter();

        let settle = |(task, verdict): (&mut Option<Task>, &Verdict)| {
            let is_sampled = verdict.is_ok() && sample.next() == Some(true);
            let Some(task) = task else { return Fate::Over };
            task.charge(share);
            if !task.is_leased_to(request.id) {
                return Fate::Over;
            }
            match verdict {
                Ok(answer) => {
                    task.history.troubles.is_cut_off = settlement.is_cut_off;
                    self.take_answer(task, answer, &settlement.prompt, is_sampled, saving)
                }
                Err(setback) => self.take_setback(task, setback, settlement),
            }
        };
        let fates: Vec<Fate> = tasks.iter_mut().zip(&settlement.verdicts).map(settle).collect();
        let fact = event::Request {
            outcome: settlement.outcome,
            retried: fates.iter().filter(|fate| **fate == Fate::Retried).count() as u32,
            latency_ms: self.now - self.request.ticket.at,
            has_system: !spec.instructions.system.is_empty(),
            is_apart: spec.mode != Mode::Consolidate
                && request.layout != Layout::Envelope
                && request.purpose == Purpose::Answer,
            ..self.request.fact(bill, settlement.reported)
        };
        (fates, fact)
    }

    /// Tells the `jobs` of its `tasks` how the request ended, which may stop them.
    pub fn tell_jobs(
        &self,
        jobs: &mut BTreeMap<JobId, Job>,
        tasks: &[Option<Task>],
        settlement: &Settlement,
    ) {
        // An audit's task has been accepted before, so its failure says nothing of the job.
        if self.request.purpose == Purpose::Audit {
            return;
        }
        // Nor does an account's refusal, while there are others to try.
        let goes_on = tasks.iter().flatten().all(|task| task.error().is_none());
        if goes_on
            && !self.spec.fallbacks.is_empty()
            && matches!(settlement.signal, Signal::Refused(_))
        {
            return;
        }
        let mut has_answer: BTreeMap<JobId, bool> = BTreeMap::new();
        for (task, verdict) in tasks.iter().zip(&settlement.verdicts) {
            if let Some(task) = task {
                *has_answer.entry(task.job).or_default() |= verdict.is_ok();
            }
        }
        for (id, has_answer) in has_answer {
            let Some(job) = jobs.get_mut(&id) else { continue };
            job.health.is_tier_refused |= settlement.lesson == Some(Lesson::TierRefused);
            // The job can do without a cheaper provider.
            if !self.request.answerer.is_own() {
                continue;
            }
            if self.spec.serving.is_none() {
                job.health.media.observe(
                    &settlement.attached,
                    &settlement.signal,
                    settlement.media_refusal,
                );
            }
            let why = job.health.observe(
                &settlement.signal,
                has_answer,
                self.request.ticket.at,
                self.now,
            );
            job.stop(why);
        }
    }

    fn settle_credits(&mut self, settlement: &Settlement) {
        let Request { ticket, quota, service, .. } = self.request;
        let (credits, now) = (&mut self.accounts.pool.credits, self.now);
        let used = match settlement.used {
            Some(usage) => RateCost { input: usage.input, output: usage.output, ..ticket.cost },
            None => RateCost { requests: 1.0, ..RateCost::default() },
        };
        credits.settle(*quota, ticket, used, &self.report, now);
        let throttled = settlement.verdicts.iter().find_map(|verdict| match verdict {
            Err(Setback::Throttled { delay }) => Some(*delay),
            _ => None,
        });
        match throttled {
            // A longer wait fails the tasks, and must not shut out an account that is topped up.
            Some(delay) => {
                credits.throttle(ticket, delay.map(|it| it.min(THROTTLE_PATIENCE)), now);
                let until = now + credits.pause(now).unwrap_or(0);
                self.accounts.pool.health.observe_throttling(until, now);
            }
            None if settlement.was_accepted() => credits.on_accepted(ticket, &Report::new(), now),
            None => {}
        }
        self.accounts.company.service += credits.worth(*quota, used) / self.spec.weight - service;
    }

    fn learn(&mut self, settlement: &Settlement) {
        let (request, profiles) = (self.request, &mut *self.profiles);
        let is_answered = settlement.signal == Signal::Answered;
        let unexplained =
            (request.tests_schema && is_answered).then(|| Lesson::SchemaRejected(String::new()));
        for lesson in settlement.lesson.clone().into_iter().chain(unexplained) {
            profiles.learn(lesson, self.spec, request.tasks.len() as u32);
        }
        profiles.instructions.schema_has_worked |= request.enforced && is_answered;
        if let Some(premium) = settlement.premium {
            // Rounded, or a stated cost would be news for the store at every reply.
            profiles.model.premium = Some((premium * 20.0).round().max(20.0) / 20.0);
        }
        match request.prefix {
            Some(prefix) if settlement.was_accepted() => {
                profiles.instructions.cache.on_read(prefix, self.now)
            }
            _ => request.give_up_warming(&mut profiles.instructions.cache),
        }
        if let Some(spent) = settlement.reasoning {
            profiles.instructions.reasoning = profiles.reasoning();
            profiles.instructions.reasoning.observe(spent);
            profiles.model.reasoning.observe(spent);
        }
        self.learn_sizes(settlement);
    }

    fn learn_sizes(&mut self, settlement: &Settlement) {
        let count = |kind: fn(&Verdict) -> bool| {
            settlement.verdicts.iter().filter(|verdict| kind(verdict)).count() as u32
        };
        let (tasks, answered) = (self.request.tasks.len() as u32, count(Result::is_ok));
        let misplaced = count(|verdict| matches!(verdict, Err(Setback::Misplaced { .. })));
        // What a larger size mixes up must not end the usual one.
        let is_usual = self.request.layout == Layout::Envelope && tasks <= self.spec.usual_tasks;
        if is_usual && self.spec.instructions.choices.is_none() {
            let seen = count(|verdict| *verdict == Err(Setback::Misplaced { is_seen: true }));
            self.profiles
                .instructions
                .evidence
                .observe_places((answered + misplaced) as usize, seen as usize);
        }
        let cut_off = count(|verdict| matches!(verdict, Err(Setback::CutOff(_))));
        let failed = cut_off + count(|verdict| matches!(verdict, Err(Setback::Doubt(_))));
        // Outages and refusals say nothing of the model.
        if answered + failed < tasks.max(1) || self.request.layout == Layout::Multiplexed {
            return;
        }
        let sizing = &mut self.profiles.instructions.sizing;
        sizing.observe(tasks, failed, self.spec.max_tasks);
        if let Some(used) = settlement.used.filter(|_| failed == 0 || cut_off > 0 && answered > 0) {
            let reasoning = settlement.reasoning.map_or(0.0, |spent| spent.tokens);
            sizing.observe_output((used.output - reasoning).max(0.0) / f64::from(answered));
        }
    }

    fn take_answer(
        &mut self,
        task: &mut Task,
        answer: &str,
        prompt: &str,
        is_sampled: bool,
        saving: Bill,
    ) -> Fate {
        let (spec, evidence) = (self.spec, &mut self.profiles.instructions.evidence);
        match task.audit.take() {
            Some(batched) => {
                audit::compare(task, batched, answer, prompt, spec, evidence, self.now)
            }
            None => audit::accept(task, answer, self.request, is_sampled, saving, self.now),
        }
        Fate::of(task)
    }

    fn take_setback(
        &mut self,
        task: &mut Task,
        setback: &Setback,
        settlement: &Settlement,
    ) -> Fate {
        let (request, spec, now) = (self.request, self.spec, self.now);
        let doubts_schema = matches!(settlement.signal, Signal::Rejected(_))
            && request.enforced
            && !self.profiles.instructions.schema_has_worked;
        let has_worked = self.profiles.instructions.sizing.output().is_some();
        let health = &mut self.accounts.pool.health;
        let attempt = Attempt {
            tasks: request.tasks.len() as u32,
            consolidated: request.layout == Layout::Envelope,
            input: request.ticket.cost.input as u32,
            output_cap: request.cap.answers,
            max_attempts: spec.max_attempts,
            since_last: now - task.due_at,
            blame: match settlement.signal {
                _ if settlement.is_providers_fault => Blame::Provider,
                _ if request.tier == Tier::Batch => Blame::Task,
                Signal::Silent(_) => match health.blame(
                    request.ticket.at,
                    task.history.troubles.failed_at,
                    has_worked,
                ) {
                    // A probe must show that the provider is up, or else a fallback answers.
                    Blame::Task if !spec.fallbacks.is_empty() => Blame::Unclear,
                    blame => blame,
                },
                _ => Blame::Task,
            },
            now,
            jitter: settlement.jitter,
        };
        let setback = match setback {
            Setback::Rejected(_) if doubts_schema => Setback::SchemaDoubted,
            Setback::Transient { cause, delay } if !spec.fallbacks.is_empty() => {
                let delay = delay.map(|it| it.min(WAIT_BEFORE_FALLBACK));
                Setback::Transient { cause: cause.clone(), delay }
            }
            other => other.clone(),
        };
        if let Setback::Misplaced { .. } = setback {
            task.check = Some(Check { finding: Finding::Misplaced, plan: request.plan() });
        }
        let next = task.history.on_failure(setback, &attempt);
        // Once it has been sent in earnest, a task no longer expires.
        task.expires_at = task.expires_at.filter(|_| task.history.attempts == 0);
        let (after, note) = match next {
            Next::Fail(error)
                if !spec.fallbacks.is_empty()
                    && error.is_of_provider()
                    && health.trouble().is_some()
                    && task.history.pass_on(spec.fallbacks.len() + 1) =>
            {
                (0, Some(error))
            }
            Next::Fail(error) => {
                audit::fail(task, error, spec, &mut self.profiles.instructions.evidence, now);
                return Fate::of(task);
            }
            Next::Retry { after, note } => (after, note),
            Next::AwaitProbe { note } => {
                if let Some(cause) = &settlement.public_cause {
                    health.doubt(cause, request.ticket.at, now);
                }
                (0, Some(note))
            }
        };
        if !spec.answerer.is_own() && !task.follows_plan() {
            audit::hand_back(task, None, spec, now);
            return Fate::Retried;
        }
        task.note = note.or(task.note.take());
        task.requeue(after, now);
        Fate::Retried
    }
}
