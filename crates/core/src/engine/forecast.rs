//! What a dry run tells its caller.

use std::collections::BTreeMap;

use llm_batcher_base::config::Tier;
use llm_batcher_base::text::excerpt;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::consolidation::length::Length;
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::cost::plans::Workload;
use crate::messages;
use crate::policy::credits::Credits;
use crate::policy::selector::Options;
use crate::policy::usage::Usage;
use crate::provider::Endpoint;
use crate::queue::admit::{NewJob, NewTask};
use crate::queue::dry_run::DryRun;
use crate::queue::sources::{AnswerSource, Sources};
use crate::trust;
use llm_batcher_base::job::{DedupeSavings, Savings};

pub(super) const SHOWN_CHARACTERS: usize = 2_000;
/// In a large batch most tokens are keys and signs, which some providers count as this share of our estimate.
const LEAST_OF_ESTIMATE: f64 = 0.75;

#[skip_serializing_none]
#[derive(Debug, Default, Serialize)]
pub struct Forecast {
    pub dry_run: bool,
    pub tasks: usize,
    /// Of the tasks, those that an earlier run has answered, and those that cannot be sent.
    pub already_done: usize,
    pub too_large: usize,
    pub skipped: Option<usize>,
    /// Those whose file cannot be read.
    pub unreadable: Option<usize>,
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
    /// The least and the most, while the answers' length is a guess or cheaper plans are yet to be tested.
    pub tokens_range: Option<[i64; 2]>,
    pub estimated_cost_range_usd: Option<[f64; 2]>,
    /// What `dedupe` has taken off these figures; or would, if it is off.
    #[serde(flatten)]
    pub dedupe: Option<DedupeSavings>,
    pub dedupe_would_save: Option<DedupeSavings>,
    /// What these figures assume of the test: for the default floor, or for a guarantee.
    pub audit: Option<String>,
    pub guarantee: Option<String>,
    /// What batches would change, if `auto` sends the tasks alone and they wait for the request limit.
    pub consolidate: Option<String>,
    /// What `learn` and `cheaper` might save.
    pub hint: Option<String>,
    /// The first task's.
    pub prompt: String,
}

impl Forecast {
    /// The main figures of two jobs together.
    pub fn plus(self, more: Self) -> Self {
        let add = |a: Option<f64>, b: Option<f64>| a.zip(b).map(|(a, b)| a + b);
        let span = |it: &Self| it.tokens_range.unwrap_or([it.tokens; 2]);
        let cost_span =
            |it: &Self| it.estimated_cost_range_usd.or(it.estimated_cost_usd.map(|usd| [usd; 2]));
        Self {
            dry_run: true,
            tasks: self.tasks + more.tasks,
            already_done: self.already_done + more.already_done,
            too_large: self.too_large + more.too_large + more.unreadable.unwrap_or(0),
            requests: self.requests + more.requests,
            tokens: self.tokens + more.tokens,
            output_tokens: self.output_tokens + more.output_tokens,
            tokens_saved_via_batching: self.tokens_saved_via_batching
                + more.tokens_saved_via_batching,
            estimated_cost_usd: add(self.estimated_cost_usd, more.estimated_cost_usd),
            estimated_savings_usd: add(self.estimated_savings_usd, more.estimated_savings_usd),
            tokens_range: Some([0, 1].map(|end| span(&self)[end] + span(&more)[end])),
            estimated_cost_range_usd: cost_span(&self)
                .zip(cost_span(&more))
                .map(|(a, b)| [a[0] + b[0], a[1] + b[1]]),
            prompt: self.prompt,
            ..Self::default()
        }
    }
}

/// The forecast for `job`, whose inputs must be prompts. Its answers come from `all` these sources,
/// or with `dedupe` from the `distinct` ones.
pub(super) fn forecast(
    job: &NewJob,
    [all, distinct]: [&Sources; 2],
    options: &Options,
    cost_model: CostModel<'_>,
    endpoint: &Endpoint,
    credits: &Credits,
) -> Forecast {
    let repeats =
        all.count(AnswerSource::is_asked).saturating_sub(distinct.count(AnswerSource::is_asked));
    let whole = DryRun::of(job, all, options, cost_model, credits);
    let deduped = (repeats > 0).then(|| DryRun::of(job, distinct, options, cost_model, credits));
    let dedupe = deduped.as_ref().and_then(|deduped| {
        let (repeat_tokens, repeat_usd) =
            (whole.bill.tokens - deduped.bill.tokens, whole.bill.usd - deduped.bill.usd);
        let bill = Bill { repeats: repeats as f64, repeat_tokens, repeat_usd, ..Bill::default() };
        Savings::from(bill).dedupe
    });
    let run = deduped.filter(|_| job.settings.dedupe).unwrap_or(whole);
    let discount = |tier| endpoint.discount(tier) * run.share_at(tier);
    let at = |tier, bill: Bill| Savings::from(bill.discounted(discount(tier)));
    let savings = at(job.spec.tier, run.bill);
    let Length { least, usual, most } = cost_model.answer(job.settings.max_tokens);
    let sources = if job.settings.dedupe { distinct } else { all };
    let load = job.workload(sources);
    let by_plans = range_of_plans(&run, options, load, cost_model, |usual| {
        DryRun::of(job, sources, usual, cost_model, credits)
    });
    let range = (least < most && run.answers > 0.0 || by_plans.is_some()).then(|| {
        let [low, high] = by_plans.unwrap_or([run.bill; 2]);
        [(low, least), (high, most)].map(|(bill, length)| {
            let more = Usage { output: run.answers * (length - usual), ..Usage::default() };
            let share =
                if run.bill.tokens > 0.0 { (bill.tokens / run.bill.tokens).min(1.0) } else { 0.0 };
            at(job.spec.tier, bill + Bill::without_saving(more, cost_model.price()) * share)
        })
    });
    let assumed = job.spec.goal.zip(run.rehearsal.as_ref());
    let assumed = assumed.map(|(goal, test)| trust::assumption(goal, test, by_plans.is_some()));
    let count = |is: fn(&NewTask) -> bool| {
        Some(job.tasks.iter().filter(|task| is(task)).count()).filter(|it| *it > 0)
    };
    Forecast {
        dry_run: true,
        tasks: job.tasks.len(),
        already_done: all.count(AnswerSource::has_answer),
        skipped: count(|task| task.is_skipped && task.fault.is_none()),
        unreadable: count(|task| task.fault.is_some()),
        too_large: run.too_large,
        requests: savings.requests_total,
        tokens: savings.total_tokens,
        output_tokens: run.output_tokens.round() as i64,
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
        audit: assumed.clone().filter(|_| job.spec.guarantee.is_none()),
        guarantee: assumed.filter(|_| job.spec.guarantee.is_some()),
        consolidate: cost_model
            .trade_off(run.sent_alone, credits)
            .filter(|_| job.settings.group.is_none())
            .map(messages::trade_off),
        hint: cost_model.unused_saving(load).map(|(share, alone)| trust::hint(share, alone.into())),
        prompt: (job.tasks.iter().find(|task| !task.is_skipped))
            .map_or_else(String::new, |task| excerpt(&task.input, SHOWN_CHARACTERS).into()),
    }
}

/// The bill if all goes well with every plan among the `options`, and if only the usual batches pass; unless `run` has
/// no other plans to try. `rerun` makes a dry run of other options.
fn range_of_plans(
    run: &DryRun,
    options: &Options,
    load: Workload,
    model: CostModel<'_>,
    rerun: impl Fn(&Options) -> DryRun,
) -> Option<[Bill; 2]> {
    let test = run.rehearsal.as_ref()?;
    if test.plan.size <= model.spec.max_tasks && !model.spec.search.mixes_plans() {
        return None;
    }
    let alone = model.alone(load);
    let least = alone * model.least(options, load);
    let is_less =
        if alone.usd > 0.0 { least.usd < run.bill.usd } else { least.tokens < run.bill.tokens };
    let usual = rerun(&Options { challengers: Vec::new(), ..options.clone() }).bill;
    Some([
        (if is_less { least } else { run.bill }) * LEAST_OF_ESTIMATE,
        usual + alone * model.search_share(options, load),
    ])
}
