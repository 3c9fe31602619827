//! What a job would take, by the same packing and the same sums as the real thing.

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::now;
use serde::Serialize;

use crate::policy::credits::Credits;
use crate::policy::packing::{Candidate, Layout, Packed};
use crate::policy::savings::{Bill, Outlook, Savings, Usage};
use crate::policy::tokens::Estimate;
use crate::provider::Endpoint;
use crate::queue::admit::{NewJob, NewTask};
use crate::queue::profile::Profiles;

/// The length assumed of an answer that is not one of some choices, until some have been seen.
const USUAL_ANSWER: f64 = 100.0;
pub(super) const SHOWN_CHARACTERS: usize = 2_000;

#[derive(Debug, Default, Serialize)]
pub struct Forecast {
    pub dry_run: bool,
    pub tasks: usize,
    /// Of the tasks, those that an earlier run has answered, and those that cannot be sent.
    pub already_done: usize,
    pub too_large: usize,
    pub requests: i64,
    pub tokens: i64,
    /// The part of `tokens` that rests on a guess at the answers' length.
    pub output_tokens: i64,
    pub tokens_saved_via_batching: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_savings_usd: Option<f64>,
    /// The first task's.
    pub prompt: String,
}

/// The forecast for `job`, whose inputs must be prompts, if only `due` of its tasks are sent.
pub(super) fn forecast(
    job: &NewJob,
    due: &[&NewTask],
    endpoint: &Endpoint,
    profiles: &Profiles,
) -> Forecast {
    let (terms, profile) = (&endpoint.terms_at(now()), &profiles.own);
    let (spec, price, credits) = (&job.spec, terms.price, Credits::default());
    let limits = profiles.limits(spec, terms, &credits, 0);
    let reasoning = f64::from(limits.reasoning.expected());
    let with_reasoning = |usage: Usage| Usage { output: usage.output + reasoning, ..usage };
    let answer = match &spec.choices {
        Some(choices) => {
            1.0 + choices.iter().map(|choice| Estimate::of(choice).total()).sum::<f64>()
                / choices.len() as f64
        }
        None => profile
            .sizing
            .output()
            .unwrap_or(USUAL_ANSWER)
            .min(job.max_tokens.map_or(f64::MAX, f64::from)),
    };
    let candidate = |task: &&NewTask| Candidate {
        size: task.size,
        allowance: job.max_tokens.unwrap_or(profile.allowance(spec)),
        bounded: job.max_tokens.is_some(),
        batch_limit: task.alone.then_some(1),
    };
    // A backlog drains the request limit's burst, unless it all fits into that.
    let requests_bind = |_| credits.is_short_of(terms.quota, due.len(), 0);

    let mut queue = due.to_vec();
    queue.sort_by_key(|task| task.alone);
    let (mut bill, mut output, mut audits, mut too_large, mut start) =
        (Bill::default(), 0.0, 0.0, 0, 0);
    while start < queue.len() {
        let front = &queue[start..queue.len().min(start + spec.max_tasks as usize)];
        let candidates: Vec<Candidate> = front.iter().map(candidate).collect();
        let Ok(Packed { members, layout, .. }) =
            spec.pack(&candidates, &limits, terms, requests_bind)
        else {
            (too_large, start) = (too_large + 1, start + 1);
            continue;
        };
        let tokens =
            |task: &NewTask| task.estimate.unwrap_or_else(|| Estimate::of(&task.input).total());
        let text = members.iter().map(|&at| tokens(front[at])).sum();
        let outlook = spec.outlook(members.len(), text, answer);
        let alone = outlook.alone(price);
        let used = if layout == Layout::Envelope { outlook.consolidated(price) } else { alone };
        // The bill does not claim that batching saves any reasoning.
        let (used, alone) = (with_reasoning(used), with_reasoning(alone));
        bill += Bill::new(used, alone, outlook.tasks, price);
        output += used.output;
        if layout == Layout::Envelope && spec.audits {
            let share = if start == 0 && profile.audit.demands_trial(job.tasks.len() as u32) {
                1.0
            } else {
                1.0 / f64::from(spec.audit_every)
            };
            let before: f64 = audits;
            audits += share * outlook.tasks;
            let one = Outlook { tasks: 1.0, text: text / outlook.tasks, ..outlook }.alone(price);
            bill += Bill::new(with_reasoning(one), Usage::default(), 0.0, price)
                .times((audits + 1e-6).floor() - (before + 1e-6).floor());
        }
        // Those passed over stay in line.
        members.iter().enumerate().for_each(|(to, &at)| queue.swap(start + to, start + at));
        start += members.len();
    }
    let savings = Savings::from(bill);
    Forecast {
        dry_run: true,
        tasks: job.tasks.len(),
        already_done: job.tasks.len() - due.len(),
        too_large,
        requests: savings.requests_total,
        tokens: savings.total_tokens,
        output_tokens: output.round() as i64,
        tokens_saved_via_batching: savings.tokens_saved_via_batching,
        estimated_cost_usd: savings.estimated_cost_usd,
        estimated_savings_usd: savings.estimated_savings_usd,
        prompt: job
            .tasks
            .first()
            .map_or_else(String::new, |task| excerpt(&task.input, SHOWN_CHARACTERS).into()),
    }
}
