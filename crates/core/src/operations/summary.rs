//! Sums jobs up, for lists of them and for the monitor.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use llm_batcher_base::config::Tier;
use llm_batcher_base::event::Fact;
use llm_batcher_base::job::{Example, Failures, JobState, JobSummary, Score};
use llm_batcher_base::text::excerpt;

use super::listing::{self, Listing};
use super::query::{self, Query};
use super::{Transaction, revive};
use crate::failure::TaskFailure;
use crate::queue::job::Job;
use crate::queue::task::Status;
pub use crate::storage::jobs::JobFilter;
use crate::storage::tasks::{self, Filter, failures};
use crate::storage::{Result, jobs, provider_batches};

/// The characters of an example's prompt, and of its error.
const PROMPT_SHOWN: usize = 200;
const MESSAGE_SHOWN: usize = 700;
const BATCHES_SHOWN: usize = 20;
const EXPIRED: &str = "not sent within its `expires_in_ms`, or paused for longer than `retentionDays`; \
                       submit it again";
/// Jobs whose reads are fetched together. The answers of small ones are among those.
const JOBS_AHEAD: usize = 16;

/// The jobs of `filter`, unfinished ones first and then the newest, with so many `examples` of each cause.
pub fn list(
    tx: &mut Transaction<'_>,
    filter: &JobFilter,
    examples: usize,
) -> Result<Vec<JobSummary>> {
    summarise_all(tx, &jobs::list(tx.sql, filter)?, examples)
}

fn summarise_all(
    tx: &mut Transaction<'_>,
    jobs: &[Job],
    examples: usize,
) -> Result<Vec<JobSummary>> {
    let mut summaries = Vec::new();
    for jobs in jobs.chunks(JOBS_AHEAD) {
        prefetch(tx, jobs)?;
        for job in jobs {
            summaries.push(summarise(tx, job, examples)?);
        }
    }
    Ok(summaries)
}

/// Without `examples` it quotes no task.
pub fn summarise(tx: &mut Transaction<'_>, job: &Job, examples: usize) -> Result<JobSummary> {
    let tally = Listing::new(tx, &Query::job(&job.key))?.tally()?;
    let ended = tally.count(Status::Done) + tally.count(Status::Failed);
    let has_failures = tally.count(Status::Failed) + tally.count(Status::Expired) > 0;
    let waiting = match examples > 0 && job.pending > 0 {
        true => tasks::load(tx.sql, Filter::of(job).unfinished().last_id(tx.sql)?)?.pop(),
        false => None,
    };
    let waiting = waiting.map(|task| listing::view(tx, job, task, None)).transpose()?;
    let tier = tx.spec_of(job)?.map(|spec| spec.tier).unwrap_or_default();
    let batches =
        if tier == Tier::Batch { provider_batches::of_job(tx.sql, job.id)? } else { Vec::new() };
    Ok(JobSummary {
        tier,
        model: tx.spec_of(job)?.and_then(|spec| spec.destination.chosen_model.clone()),
        provider_batches: batches
            .iter()
            .filter_map(|batch| batch.progress())
            .take(BATCHES_SHOWN)
            .collect(),
        job_id: job.key.clone(),
        company: job.company.clone(),
        group: job.group.clone(),
        launch: None,
        provider: tx
            .spec_of(job)?
            .map(|spec| spec.destination.provider.clone())
            .unwrap_or_default(),
        state: match job.pending {
            0 => JobState::Finished,
            _ if job.parked => JobState::Paused,
            _ => JobState::Running,
        },
        cap_reached: job.reached_cap().is_some(),
        can_retry: tally.count(Status::Failed) > 0 && revive::is_retriable(tx, job)?,
        submitted_at: job.submitted_at - tx.skew(),
        finished_at: job.finished_at.map(|at| at - tx.skew()),
        total: job.total.into(),
        counts: tally
            .statuses
            .iter()
            .map(|(status, count)| (status.name().into(), *count))
            .collect(),
        batched: tally.batched,
        avg_duration_ms: (tally.end_times / ended.max(1) as i64 - job.submitted_at).max(0),
        savings: tally.savings,
        audit: tally.audit,
        trust: tally.trust.clone(),
        guarantee: tally.guarantee.clone(),
        plans: tally.plans.clone(),
        labels: if examples > 0 { tally.labels.clone() } else { Vec::new() },
        scores: jobs::scores(tx.sql, job.id)?,
        failures: if has_failures { by_cause(tx, job, examples)? } else { Vec::new() },
        waiting_reason: waiting.and_then(|task| task.waiting_reason),
    })
}

fn by_cause(tx: &Transaction<'_>, job: &Job, examples: usize) -> Result<Vec<Failures>> {
    // Causes name sizes and spans, which differ from task to task. What to do about them does not.
    let kind = |it: &TaskFailure| (it.code, it.parts.status, it.parts.remedy.clone());
    let (mut by_kind, mut shown) = (BTreeMap::new(), Vec::new());
    failures::each(tx.sql, job, |task, label| {
        let error = task.error();
        let failures = by_kind.entry(error.map(kind)).or_insert_with(|| no_failures_like(error));
        failures.count += 1;
        if let Some(error) = error.filter(|_| failures.examples.len() < examples) {
            let message = excerpt(&error.to_string(), MESSAGE_SHOWN).into();
            failures.examples.push(Example {
                id: job.name_of(task.id),
                label,
                prompt: None,
                message,
            });
            shown.push(task.id);
        }
    })?;
    let mut found: Vec<Failures> = by_kind.into_values().collect();
    found.sort_by_key(|failures| Reverse(failures.count));
    let inputs = tasks::inputs(tx.sql, shown)?;
    for example in found.iter_mut().flat_map(|failures| &mut failures.examples) {
        let input = inputs.iter().find(|input| job.name_of(input.task) == example.id);
        example.prompt = input.map(|input| excerpt(&input.text, PROMPT_SHOWN).into());
    }
    Ok(found)
}

/// An empty count of tasks that have this `error`, or else have expired.
fn no_failures_like(error: Option<&TaskFailure>) -> Failures {
    Failures {
        code: error.map_or("expired", |error| error.code.into()).into(),
        cause: error.map_or(EXPIRED.into(), TaskFailure::summary),
        of_provider: error.is_some_and(TaskFailure::is_of_provider),
        ..Failures::default()
    }
}

/// Fetches what [`summarise`] reads of `jobs`, in one round trip.
fn prefetch(tx: &Transaction<'_>, jobs: &[Job]) -> Result<()> {
    jobs.iter().try_for_each(|job| {
        tx.sql.prefetch(|sql| jobs::by_key(sql, &job.key).and(jobs::scores(sql, job.id)).map(drop));
        listing::prefetch(tx, job, &Filter::of(job))
    })
}

/// Tells the monitor and the log of `jobs` that have just ended.
pub(super) fn report_ends(tx: &mut Transaction<'_>, jobs: &[Job]) -> Result<()> {
    let summaries = summarise_all(tx, jobs, 0)?;
    jobs.iter().zip(summaries).for_each(|(job, summary)| report_end(tx, job, summary));
    Ok(())
}

fn report_end(tx: &mut Transaction<'_>, job: &Job, summary: JobSummary) {
    let (key, company, counts) = (job.key.clone(), job.company.clone(), summary.counts.clone());
    let cause = summary.failures.first().map(|failures| failures.cause.clone());
    tx.effects.after_commit(move || {
        let [done, failed, cancelled, expired] = ["done", "failed", "cancelled", "expired"]
            .map(|status| counts.get(status).unwrap_or(&0));
        tracing::info!(job = key, company, done, failed, cancelled, expired, cause, "job ended");
    });
    if job.is_listed {
        tell_monitor(tx, summary);
    }
}

fn tell_monitor(tx: &mut Transaction<'_>, summary: JobSummary) {
    let company = summary.company.clone();
    let summary = JobSummary { launch: Some(tx.me.setup.launch.clone()), ..summary };
    tx.effects.emit(tx.wall, &company, Fact::Job { summary: summary.into() });
}

pub fn set_scores(tx: &mut Transaction<'_>, key: &str, scores: &[Score]) -> Result<()> {
    let job = query::job(tx, key, None)?;
    jobs::set_scores(tx.sql, job.id, scores)?;
    if job.pending == 0 {
        let summary = summarise(tx, &job, 0)?;
        tell_monitor(tx, summary);
    }
    Ok(())
}
