//! What a job would take, by the same packing and the same sums as the real thing.

use llm_batcher_base::text::excerpt;
use serde::Serialize;

use crate::consolidation::envelope::{Prompt, task_id};
use crate::policy::credits::Credits;
use crate::policy::packing::{Candidate, Layout, pack};
use crate::policy::savings::{Bill, Usage};
use crate::policy::tokens::Estimate;
use crate::provider::Endpoint;
use crate::store::{Draft, NewJob, Savings};

/// The length assumed of an answer that is not one of some choices.
const USUAL_ANSWER: f64 = 100.0;
const RESPONSE_TAGS: f64 = 12.0;
const SHOWN_CHARACTERS: usize = 2_000;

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
pub(super) fn forecast(job: &NewJob, due: &[&Draft], endpoint: &Endpoint) -> Forecast {
    let spec = &job.spec;
    let room = spec.room(endpoint, &Credits::default(), 0);
    let answer = match &spec.choices {
        Some(choices) => {
            1.0 + choices.iter().map(|choice| Estimate::of(choice).total()).sum::<f64>()
                / choices.len() as f64
        }
        None => job.max_tokens.map_or(USUAL_ANSWER, |most| USUAL_ANSWER.min(most.into())),
    };
    let candidate = |task: &&Draft| Candidate {
        size: task.size,
        allowance: job.max_tokens.unwrap_or(spec.allowance()),
        bounded: job.max_tokens.is_some(),
        batch_limit: task.alone.then_some(1),
    };
    let shared = Prompt::lone(&spec.system, &spec.constraint, "").size().total();

    let mut queue = due.to_vec();
    queue.sort_by_key(|task| task.alone);
    let (mut bill, mut output, mut too_large, mut start) = (Bill::default(), 0.0, 0, 0);
    while start < queue.len() {
        let front = &queue[start..queue.len().min(start + spec.max_tasks as usize)];
        let Ok(packed) = pack(&front.iter().map(candidate).collect::<Vec<_>>(), &room) else {
            (too_large, start) = (too_large + 1, start + 1);
            continue;
        };
        let texts: Vec<&str> = packed.members.iter().map(|&at| front[at].input.as_str()).collect();
        let count = texts.len() as f64;
        let input =
            count * shared + texts.iter().map(|text| Estimate::of(text).total()).sum::<f64>();
        let alone = Usage { input, output: count * answer, ..Usage::default() };
        let used = if packed.layout == Layout::Envelope {
            let id = task_id(start);
            let prompt = Prompt::batch(
                &spec.system,
                &spec.constraint,
                texts.iter().map(|text| (id.as_str(), *text)),
            );
            Usage {
                input: prompt.size().total(),
                output: count * (answer + RESPONSE_TAGS),
                ..alone
            }
        } else {
            alone
        };
        bill += Bill::new(used, alone, count, endpoint.price);
        output += used.output;
        // Those passed over stay in line.
        for (to, &at) in packed.members.iter().enumerate() {
            queue.swap(start + to, start + at);
        }
        start += packed.members.len();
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
