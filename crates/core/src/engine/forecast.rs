//! What a job would take, by the same packing and the same sums as the real thing.

use std::collections::BTreeMap;

use llm_batcher_base::config::Tier;
use llm_batcher_base::text::excerpt;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::consolidation::length::Length;
use crate::messages;
use crate::policy::calibration::Work;
use crate::policy::credits::Credits;
use crate::policy::guarantee::Guarantee;
use crate::policy::packing::{Candidate, Layout, Packed};
use crate::policy::savings::{Bill, DedupeSavings, Savings, Usage};
use crate::policy::tokens::Estimate;
use crate::provider::Endpoint;
use crate::queue::admit::{NewJob, Source};
use crate::queue::pricing::{Horizon, Pricing};
use crate::queue::profile::Profiles;

pub(super) const SHOWN_CHARACTERS: usize = 2_000;

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct Forecast {
    pub dry_run: bool,
    pub tasks: usize,
    /// Of the tasks, those that an earlier run has answered, and those that cannot be sent.
    pub already_done: usize,
    pub too_large: usize,
    pub skipped: Option<usize>,
    pub requests: i64,
    pub tokens: i64,
    /// The part of `tokens` that rests on a guess at the answers' length.
    pub output_tokens: i64,
    pub tokens_saved_via_batching: i64,
    pub estimated_cost_usd: Option<f64>,
    pub estimated_savings_usd: Option<f64>,
    pub tier_savings_usd: Option<f64>,
    /// At each tier that the provider has.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cost_by_tier_usd: BTreeMap<Tier, f64>,
    /// The least and the most, while the answers' length is a guess.
    pub tokens_range: Option<[i64; 2]>,
    pub estimated_cost_range_usd: Option<[f64; 2]>,
    /// What `dedupe` has taken off these figures; or would, if it is off.
    #[serde(flatten)]
    pub dedupe: Option<DedupeSavings>,
    pub dedupe_would_save: Option<DedupeSavings>,
    /// What these figures assume of the guarantee's test.
    pub guarantee: Option<String>,
    /// What batches would change, if `auto` sends the tasks alone and they wait for the request limit.
    pub consolidate: Option<String>,
    /// The first task's.
    pub prompt: String,
}

/// The forecast for `job`, whose inputs must be prompts. Its answers come from `all` these sources,
/// or with `dedupe` from the `distinct` ones.
pub(super) fn forecast(
    job: &NewJob,
    all: &[Source],
    distinct: &[Source],
    pricing: Pricing<'_>,
    endpoint: &Endpoint,
    credits: &Credits,
) -> Forecast {
    let asked = |sources: &[Source]| sources.iter().filter(|source| source.is_asked()).count();
    let repeats = asked(all) - asked(distinct);
    let whole = DryRun::of(job, all, pricing);
    let deduped = (repeats > 0).then(|| DryRun::of(job, distinct, pricing));
    let dedupe = deduped.as_ref().and_then(|deduped| {
        let (repeat_tokens, repeat_usd) =
            (whole.bill.tokens - deduped.bill.tokens, whole.bill.usd - deduped.bill.usd);
        let bill = Bill { repeats: repeats as f64, repeat_tokens, repeat_usd, ..Bill::default() };
        Savings::from(bill).dedupe
    });
    let run = deduped.filter(|_| job.settings.dedupe).unwrap_or(whole);
    let discount = |tier| endpoint.discount(tier) * run.discounted_share(tier);
    let at = |tier, bill: Bill| Savings::from(bill.discounted(discount(tier)));
    let savings = at(job.spec.tier, run.bill);
    let Length { least, usual, most } = pricing.answer(job.settings.max_tokens);
    let range = (least < most && run.answers > 0.0).then(|| {
        [least, most].map(|length| {
            let more = Usage { output: run.answers * (length - usual), ..Usage::default() };
            at(job.spec.tier, run.bill + Bill::new(more, more, 1.0, pricing.price()))
        })
    });
    Forecast {
        dry_run: true,
        tasks: job.tasks.len(),
        already_done: all.iter().filter(|source| source.has_answer()).count(),
        skipped: Some(job.tasks.iter().filter(|task| task.is_skipped).count()).filter(|it| *it > 0),
        too_large: run.too_large,
        requests: savings.requests_total,
        tokens: savings.total_tokens,
        output_tokens: run.output.round() as i64,
        tokens_saved_via_batching: savings.tokens_saved_via_batching,
        estimated_cost_usd: savings.estimated_cost_usd,
        estimated_savings_usd: savings.estimated_savings_usd,
        tier_savings_usd: savings.tier_savings_usd,
        cost_by_tier_usd: (endpoint.tiers.iter())
            .filter_map(|tier| Some((*tier, at(*tier, run.bill).estimated_cost_usd?)))
            .collect(),
        tokens_range: range.map(|range| range.map(|savings| savings.total_tokens)),
        estimated_cost_range_usd: range
            .and_then(|[low, high]| Some([low.estimated_cost_usd?, high.estimated_cost_usd?])),
        dedupe: dedupe.filter(|_| job.settings.dedupe),
        dedupe_would_save: dedupe.filter(|_| !job.settings.dedupe),
        guarantee: run.guarantee.as_ref().map(messages::guarantee_plan),
        consolidate: pricing
            .trade_off(run.sent_alone, credits)
            .filter(|_| job.settings.group.is_none())
            .map(messages::trade_off),
        prompt: (job.tasks.iter().find(|task| !task.is_skipped))
            .map_or_else(String::new, |task| excerpt(&task.input, SHOWN_CHARACTERS).into()),
    }
}

/// Sends a job's requests one after another, in thought.
struct DryRun<'a> {
    job: &'a NewJob,
    pricing: Pricing<'a>,
    /// With the cache as the requests so far would leave it.
    profiles: Profiles,
    guarantee: Option<Guarantee>,
    has_trial: bool,
    /// Batched answers since the last that was audited.
    unsampled: usize,
    /// At the standard tier.
    bill: Bill,
    /// Its parts for the trial or the guarantee's test, and for later audits.
    test_usd: f64,
    audit_usd: f64,
    output: f64,
    /// Those that are written, of checks too.
    answers: f64,
    sent_alone: Work,
    too_large: usize,
}

impl<'a> DryRun<'a> {
    fn of(job: &'a NewJob, sources: &[Source], pricing: Pricing<'a>) -> Self {
        let audit = &pricing.profiles.own.audit;
        let mut run = Self {
            job,
            pricing,
            profiles: pricing.profiles.clone(),
            guarantee: job.guarantee(sources, pricing),
            has_trial: job.spec.audits && audit.demands_trial(job.tasks.len() as u32),
            unsampled: 0,
            bill: Bill::default(),
            test_usd: 0.0,
            audit_usd: 0.0,
            output: 0.0,
            answers: 0.0,
            sent_alone: Work::default(),
            too_large: 0,
        };
        let mut queue: Vec<usize> =
            (0..sources.len()).filter(|at| sources[*at].is_asked()).collect();
        queue.sort_by_key(|index| job.goes_alone(*index));
        run.send_all(&mut queue);
        run
    }

    /// `queue` holds the indexes of the tasks to ask.
    fn send_all(&mut self, queue: &mut [usize]) {
        let (job, Pricing { spec, terms, .. }) = (self.job, self.pricing);
        let (credits, tasks) = (Credits::default(), queue.len());
        let mut limits = self.profiles.limits(spec, terms, &credits, 0);
        if let (Some(guarantee), Layout::Envelope) = (&self.guarantee, limits.layout) {
            limits.tasks = limits.tasks.min(guarantee.size);
        }
        let candidate = |index: &usize| Candidate {
            size: job.tasks[*index].size,
            allowance: job.settings.max_tokens.unwrap_or(self.pricing.profiles.own.allowance(spec)),
            bounded: job.settings.max_tokens.is_some(),
            batch_limit: job.goes_alone(*index).then_some(1),
        };
        let mut candidates: Vec<Candidate> = queue.iter().map(candidate).collect();
        let mut start = 0;
        // A backlog drains the request limit's burst, unless it all fits into that.
        let worth_a_loss = |_| {
            spec.trades_cost_for_time(terms, job.settings.group.is_some())
                && credits.is_short_of(terms.quota, tasks, 0)
        };
        while start < tasks {
            let front = start..tasks.min(start + spec.max_tasks as usize);
            let work =
                |packed: &Packed| self.work(packed.members.iter().map(|at| queue[start + at]));
            let to_come = job.settings.group.is_none().then_some(tasks - start);
            let horizon = Horizon { tasks: to_come, has_trial: self.has_trial };
            let pricing = Pricing { profiles: &self.profiles, ..self.pricing };
            let pays = |packed: &Packed| pricing.ratio(work(packed), horizon) < 1.0;
            let Ok(packed) = spec.pack(&candidates[front], &limits, terms, pays, worth_a_loss)
            else {
                (self.too_large, start) = (self.too_large + 1, start + 1);
                continue;
            };
            let work = work(&packed);
            self.send(packed.layout, work, start == 0);
            // Those passed over stay in line.
            for (to, at) in packed.members.iter().enumerate() {
                queue.swap(start + to, start + at);
                candidates.swap(start + to, start + at);
            }
            start += packed.members.len();
        }
    }

    fn work(&self, indexes: impl ExactSizeIterator<Item = usize>) -> Work {
        let tokens = |index: usize| {
            let task = &self.job.tasks[index];
            task.estimate.unwrap_or_else(|| Estimate::of(&task.input).total())
        };
        self.pricing.work(indexes.len(), indexes.map(tokens).sum(), self.job.settings.max_tokens)
    }

    /// Bills one request, and the checks that it leads to.
    fn send(&mut self, layout: Layout, work: Work, is_first: bool) {
        let (outlook, spec) = (self.pricing.outlook(), self.pricing.spec);
        let (mut alone, lone) = (outlook.alone(work), outlook.alone(work.of_one()));
        if layout != Layout::Envelope {
            self.sent_alone = self.sent_alone + work;
            let used = self.through_cache(layout, 1, alone);
            return self.charge(used, used, work.tasks);
        }
        let starts_cold = self.profiles.own.cache.is_idle(self.pricing.now);
        let used = self.through_cache(layout, work.tasks as usize, outlook.consolidated(work));
        if starts_cold {
            (alone.cached, alone.written) = (alone.cached - lone.cached, lone.cached);
        }
        if !outlook.has_seen_both() {
            // Nor does the bill claim that batching saves any reasoning.
            alone.output += used.reasoning - alone.reasoning;
        }
        let (is_test, before) =
            (self.has_trial || is_first && self.guarantee.is_some(), self.bill.usd);
        self.charge(used, alone, work.tasks);
        let unchecked = self.bill.usd;

        let checks = match &self.guarantee {
            Some(guarantee) if is_first => guarantee.checks_needed() as usize,
            _ if !spec.audits => 0,
            _ if std::mem::take(&mut self.has_trial) => work.tasks as usize,
            _ => {
                let answers = self.unsampled + work.tasks as usize;
                self.unsampled = answers % spec.audit_every as usize;
                answers / spec.audit_every as usize
            }
        };
        for _ in 0..checks {
            let used = self.through_cache(Layout::Alone, 1, lone);
            self.charge(used, Usage::default(), 0.0);
        }
        match is_test {
            true => self.test_usd += self.bill.usd - before,
            false => self.audit_usd += self.bill.usd - unchecked,
        }
    }

    /// The share of the cost that would go at `tier`, and not at the standard one.
    fn discounted_share(&self, tier: Tier) -> f64 {
        let standard = self.test_usd + if tier == Tier::Batch { self.audit_usd } else { 0.0 };
        if self.bill.usd > 0.0 { 1.0 - standard / self.bill.usd } else { 0.0 }
    }

    /// The usage of a request that would have `used` so much with a warm cache.
    fn through_cache(&mut self, layout: Layout, tasks: usize, used: Usage) -> Usage {
        let (prefix, now) =
            (self.pricing.prefix(self.pricing.enforces(layout), tasks), self.pricing.now);
        if prefix.is_some_and(|prefix| self.profiles.own.cache.on_sent(prefix, now)) {
            used.cold()
        } else {
            used
        }
    }

    fn charge(&mut self, used: Usage, alone: Usage, requests: f64) {
        self.bill += Bill::new(used, alone, requests, self.pricing.price());
        (self.output, self.answers) = (self.output + used.output, self.answers + requests.max(1.0));
    }
}
