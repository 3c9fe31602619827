//! A round of training for a job's classifier. It is leased like a request, and runs outside any transaction.
//!
//! Nothing that was learnt is stored: each round trains anew on the job's answers.

use std::sync::Arc;

use llm_batcher_base::text::excerpt;

use super::Transaction;
use super::lease::Lease;
use super::task_changes::{save_tasks, save_tasks_and_jobs};
use crate::cost::CostModel;
use crate::digest::random_id;
use crate::policy::selector::{Answerer, Plan, Row, Selector, Text};
use crate::policy::tokens::Estimate;
use crate::provider::Endpoint;
use crate::queue::job::Job;
use crate::queue::request::{InFlight, Phase, Purpose, Request};
use crate::queue::task::{BatchedAnswer, State, Task};
use crate::spec::Spec;
use crate::storage::tasks::{self, examples, withheld};
use crate::storage::{Result, jobs, requests};

/// The characters that are read of each end of a long text.
const READ_OF_EACH_END: usize = 1_000;

/// What a round starts from.
pub struct Round {
    pub job: Job,
    pub selector: Selector,
    pub rows: Vec<Row>,
    pub texts: Vec<Text>,
    /// The tokens of each of the `texts`, uncut.
    pub tokens: Vec<f64>,
}

/// The classifier's answer to the task at this index of its job, whose text has so many tokens.
pub type Answer = (u32, String, f64);

/// Leases a round to this process. It holds `task`, which stands for the whole `job`.
pub(super) fn lease(
    tx: &mut Transaction<'_>,
    job: &Job,
    spec: Arc<Spec>,
    endpoint: Arc<Endpoint>,
    mut task: Task,
) -> Result<Lease> {
    let request = Request {
        id: random_id(),
        account: job.account.unwrap_or_default(),
        spec: spec.hash.clone(),
        tasks: vec![task.id],
        purpose: Purpose::Training,
        ..Request::default()
    };
    let (pool, company) = (endpoint.pool.clone(), job.company.clone());
    let in_flight = InFlight {
        pool,
        company: company.clone(),
        job: job.id,
        phase: Phase::Training,
        ..InFlight::default()
    };
    requests::insert(tx.sql, tx.me.id(), [(&request, &in_flight)].into_iter())?;
    task.stand_for_training(request.id);
    save_tasks(tx, vec![task])?;
    let prices = endpoint.terms.prices;
    Ok(Lease { request, company, endpoint, spec, tests_limits: false, prices, tasks: Vec::new() })
}

/// The task of `lease` and its job, unless the round has been cancelled or taken over.
fn holder(tx: &Transaction<'_>, lease: &Lease) -> Result<Option<(Task, Job)>> {
    let task = tasks::load(tx.sql, lease.request.tasks.iter().copied())?.pop();
    let Some(task) = task.filter(|task| task.is_leased_to(lease.request.id)) else {
        return Ok(None);
    };
    Ok(jobs::by_id(tx.sql, task.job)?.map(|job| (task, job)))
}

/// A round without its texts.
pub fn begin(tx: &Transaction<'_>, lease: &Lease) -> Result<Option<Round>> {
    let Some((_, job)) = holder(tx, lease)? else { return Ok(None) };
    let Some(selector) = withheld::selector(tx.sql, job.id)? else { return Ok(None) };
    let waiting = withheld::waiting(tx.sql, &job)?;
    let rows = waiting.iter().filter(|it| !it.is_proven).map(|it| it.row).collect();
    Ok(Some(Round { job, selector, rows, texts: Vec::new(), tokens: Vec::new() }))
}

/// Adds to `round` the texts of so many `tasks`, from the `first` index of its job on.
pub fn read_texts(
    tx: &Transaction<'_>,
    spec: &Spec,
    round: &mut Round,
    first: u32,
    tasks: u32,
) -> Result<()> {
    let job = &round.job;
    let range = job.task_at(first)..=job.task_at(first + tasks - 1).min(job.last_task());
    examples::each(tx.sql, range, |example| {
        let labels = example.answer.map(|answer| spec.labels.read(&answer));
        if labels != Some(None) {
            round.tokens.push(Estimate::of(&example.text).total());
            let (index, labels) = (job.index_of(example.task), labels.flatten());
            round.texts.push(Text { index, text: both_ends(example.text), labels });
        }
    })
}

/// A template's own words may fill either end of a prompt.
pub fn both_ends(text: String) -> String {
    if text.len() <= 2 * READ_OF_EACH_END {
        return text;
    }
    let end = &text[text.ceil_char_boundary(text.len() - READ_OF_EACH_END)..];
    format!("{} {end}", &text[..text.floor_char_boundary(READ_OF_EACH_END)])
}

/// Withholds some of the classifier's `answers`. Returns false if the round is no longer this lease's.
pub fn store_answers(tx: &mut Transaction<'_>, lease: &Lease, answers: &[Answer]) -> Result<bool> {
    let Some((_, job)) = holder(tx, lease)? else { return Ok(false) };
    let ids: Vec<_> = answers.iter().map(|(index, ..)| job.task_at(*index)).collect();
    let price = |model: CostModel<'_>| {
        answers
            .iter()
            .map(|(_, answer, tokens)| model.classifier_saving(*tokens, answer))
            .collect::<Vec<_>>()
    };
    let savings = tx.price(&job, price)?.unwrap_or_default();
    let mut changed = Vec::new();
    for ((task, (_, answer, _)), saving) in
        tasks::load_in_order(tx.sql, &ids)?.into_iter().zip(answers).zip(savings)
    {
        let is_open =
            |task: &Task| *task.state() == State::Withheld || task.is_leased_to(lease.request.id);
        let Some(mut task) = task.filter(is_open) else { continue };
        let answer = BatchedAnswer::new(answer, Plan::CLASSIFIER, saving);
        task.set_audit(BatchedAnswer { answered_at: tx.now, ..answer });
        task.expires_at = None;
        changed.push(task);
    }
    save_tasks(tx, changed).map(|()| true)
}

/// Ends a round, with the selector that it has made or the cause of its failure.
pub fn end(
    tx: &mut Transaction<'_>,
    lease: &Lease,
    outcome: &Result<Selector, String>,
) -> Result<()> {
    requests::delete(tx.sql, [lease.request.id])?;
    let Some((task, job)) = holder(tx, lease)? else { return Ok(()) };
    if let Ok(selector) = outcome {
        withheld::save_selector(tx.sql, job.id, selector)?;
    }
    let_go(tx, job, task, outcome.as_ref().err().map(String::as_str))
}

/// Has the `task` that a round held wait again, so that its `job` takes the next step.
pub(super) fn let_go(
    tx: &mut Transaction<'_>,
    mut job: Job,
    mut task: Task,
    failure: Option<&str>,
) -> Result<()> {
    if let Some((selection, cause)) = job.selection.as_mut().zip(failure) {
        selection.failure = Some((Answerer::Classifier, excerpt(cause, 300).into()));
    }
    task.end_training(tx.now);
    save_tasks_and_jobs(tx, vec![task], [(job.id, job)].into())
}
