//! What a dry run tells its caller.

use std::collections::BTreeMap;

use llm_batcher_base::config::Tier;
use llm_batcher_base::text::excerpt;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::consolidation::length::Length;
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::messages;
use crate::policy::credits::Credits;
use crate::policy::usage::Usage;
use crate::provider::Endpoint;
use crate::queue::admit::NewJob;
use crate::queue::dry_run::DryRun;
use crate::queue::sources::{AnswerSource, Sources};
use crate::trust;
use llm_batcher_base::job::{DedupeSavings, Savings};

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
    /// What these figures assume of the test: for the default floor, or for a guarantee.
    pub audit: Option<String>,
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
    all: &Sources,
    distinct: &Sources,
    cost_model: CostModel<'_>,
    endpoint: &Endpoint,
    credits: &Credits,
) -> Forecast {
    let repeats =
        all.count(AnswerSource::is_asked).saturating_sub(distinct.count(AnswerSource::is_asked));
    let whole = DryRun::of(job, all, cost_model, credits);
    let deduped = (repeats > 0).then(|| DryRun::of(job, distinct, cost_model, credits));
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
    let range = (least < most && run.answers > 0.0).then(|| {
        [least, most].map(|length| {
            let more = Usage { output: run.answers * (length - usual), ..Usage::default() };
            at(job.spec.tier, run.bill + Bill::without_saving(more, cost_model.price()))
        })
    });
    let assumed =
        job.spec.goal.zip(run.rehearsal).map(|(goal, test)| trust::assumption(goal, test));
    Forecast {
        dry_run: true,
        tasks: job.tasks.len(),
        already_done: all.count(AnswerSource::has_answer),
        skipped: Some(job.tasks.iter().filter(|task| task.is_skipped).count()).filter(|it| *it > 0),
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
        prompt: (job.tasks.iter().find(|task| !task.is_skipped))
            .map_or_else(String::new, |task| excerpt(&task.input, SHOWN_CHARACTERS).into()),
    }
}
