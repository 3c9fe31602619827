//! Alerts about tasks that fail, stand still or are paused. Each remedy names a job, so it can be run as it is.

use std::collections::BTreeMap;

use llm_batcher_base::job::{Failures, JobState, JobSummary};
use llm_batcher_base::snapshot::{Provider, Queue};
use llm_batcher_base::terminal::thousands;
use llm_batcher_base::time::spell;
use serde_json::json;

use super::{Alert, Evidence, STALL_SPAN, count, tasks_of, tool_call, verb};
use crate::present::Present;

/// Fewer failures than this, or a smaller share, show among the jobs and raise no alert.
const LEAST_FAILURES: u64 = 3;
const LEAST_SHARE: f64 = 0.2;

/// One for each group whose recent jobs fail often. What a provider did is over once it works again.
pub fn failing(evidence: &Evidence, providers: &[Provider]) -> Vec<Alert> {
    let is_troubled =
        |name: &str| providers.iter().any(|it| it.name == name && it.trouble.is_some());
    let mut groups: BTreeMap<_, Vec<(&JobSummary, &Failures)>> = BTreeMap::new();
    let mut ended: BTreeMap<_, u64> = BTreeMap::new();
    for job in
        evidence.jobs.iter().filter(|job| !evidence.jobs.iter().any(|it| makes_up_for(it, job)))
    {
        let key = (job.company.as_str(), job.group.as_deref().unwrap_or_default());
        let current =
            job.failures.iter().filter(|it| !it.of_provider || is_troubled(&job.provider));
        groups.entry(key).or_default().extend(current.map(|failures| (job, failures)));
        *ended.entry(key).or_default() +=
            job.total.saturating_sub(job.pending()).min(u32::MAX.into());
    }
    let lately = evidence.lately.by_group();
    let alert = |(key, failures): ((&str, &str), Vec<(&JobSummary, &Failures)>)| {
        let (job, commonest) = failures.iter().rev().max_by_key(|(_, failures)| failures.count)?;
        let failed = failures.iter().map(|(_, it)| it.count).fold(0, u64::saturating_add);
        // Single tasks that went well are no jobs.
        let total = lately.get(&key).map_or(0, |it| it.tasks.total()).max(ended[&key]).max(failed);
        let message = format!(
            "Of {}, {} of {} have lately ended without an answer. In job {}: {commonest}.",
            tasks_of(key.1),
            thousands(failed),
            thousands(total),
            job.job_id
        );
        let is_often = failed >= LEAST_FAILURES && failed as f64 >= LEAST_SHARE * total as f64;
        is_often.then(|| Alert::error("tasks_failing", message, &remedy(job, commonest)).of(key.0))
    };
    groups.into_iter().filter_map(alert).collect()
}

/// Whether `later` looks like the same work again, and has gone well.
fn makes_up_for(later: &JobSummary, job: &JobSummary) -> bool {
    (&later.company, &later.group, later.total) == (&job.company, &job.group, job.total)
        && job.total > 1
        && job.finished_at.is_some_and(|at| at <= later.submitted_at)
        && later.count("done") + later.count("skipped") == later.total
}

fn remedy(
    JobSummary { job_id, can_retry, .. }: &JobSummary,
    Failures { code, .. }: &Failures,
) -> String {
    let status = if code == "expired" { code } else { "failed" };
    let call = tool_call("get_results", json!({"job_id": job_id, "status": status}));
    let then = match *can_retry && status == "failed" {
        true => {
            format!(
                "Once it is mended, `batcher-mcp jobs retry {job_id}` asks the same prompts again; submit changed ones anew."
            )
        }
        false => "Once it is mended, submit them again.".into(),
    };
    format!("`batcher-mcp jobs show {job_id}`, or {call}, gives the details. {then}")
}

pub fn silent_batcher(present: &Present) -> Option<Alert> {
    let pending = present.snapshot.pending;
    let message = format!(
        "No batcher has reported for {}, and {} {} unfinished then.",
        spell(present.age_ms),
        count(pending, "task"),
        verb(pending, "was", "were")
    );
    let remedy = "Start your host or `batcher-mcp serve` on this data directory. The tasks are kept; if they \
        have been paused by then, another alert says how to resume them.";
    (present.stale && present.snapshot.is_busy())
        .then(|| Alert::error("batcher_silent", message, remedy))
}

/// For a queue in which no task has ended within [`STALL_SPAN`].
pub fn stalled(queue: &Queue, providers: &[Provider], jobs: &[JobSummary]) -> Option<Alert> {
    let is_patient = queue.at_provider > 0
        || job_in(queue, jobs, JobState::Running).is_some_and(|job| !job.tier.is_standard());
    if is_patient
        || queue.active() == 0
        || queue.oldest_ms.saturating_sub(queue.window_ms) < STALL_SPAN
    {
        return None;
    }
    let mut message = format!(
        "None of {} has finished in {}; the oldest of {} came {} ago.",
        tasks_of(queue.group.as_deref().unwrap_or_default()),
        spell(STALL_SPAN),
        queue.active(),
        spell(queue.oldest_ms)
    );
    for Provider { name, waiting_reason, .. } in providers {
        message
            .extend(waiting_reason.iter().map(|reason| format!(" Provider `{name}`: {reason}.")));
    }
    let remedy = match job_in(queue, jobs, JobState::Running) {
        Some(JobSummary { job_id, .. }) => format!(
            "`batcher-mcp jobs show {job_id}`, or {}, says what it waits for. Raise the limit that it names, \
             or end it with `batcher-mcp jobs cancel {job_id}`.",
            tool_call("list_jobs", json!({"job_id": job_id}))
        ),
        None => {
            "`batcher-mcp jobs --all` lists them, and `get_status` says what they wait for.".into()
        }
    };
    Some(Alert::error("queue_stalled", message, &remedy).of(&queue.company))
}

/// For a job whose batch cannot be created or collected.
pub fn stuck_batch(job: &JobSummary) -> Option<Alert> {
    let (id, trouble) =
        (&job.job_id, job.provider_batches.iter().find_map(|it| it.trouble.as_ref())?);
    let message = format!("Calls about the batch of job {id} are failing: {trouble}.");
    let remedy = format!(
        "They are tried again by themselves. `batcher-mcp jobs show {id}` says how it stands."
    );
    Some(Alert::warning("provider_batch_failing", message, &remedy).of(&job.company))
}

/// For a job that goes on at a Batch API after its command has ended.
pub fn uncollected(job: &JobSummary, present: &Present) -> Option<Alert> {
    let id = &job.job_id;
    let message = format!(
        "Job {id} waits to be collected: the provider goes on with its batch, but its command has ended."
    );
    let remedy = format!(
        "If it came from a file, repeat that command. Otherwise run `batcher-mcp jobs resume {id}`, which waits for the answers."
    );
    let is_left = (job.state == JobState::Paused || present.lacks_collector())
        && !job.cap_reached
        && job.provider_batches.iter().any(|it| it.is_at_provider());
    is_left.then(|| Alert::warning("batch_uncollected", message, &remedy).of(&job.company))
}

pub fn paused(queue: &Queue, jobs: &[JobSummary]) -> Option<Alert> {
    let job = job_in(queue, jobs, JobState::Paused);
    let is_capped = job.is_some_and(|job| job.cap_reached);
    let message = format!(
        "{} of {} {} paused, as {}.",
        thousands(queue.paused),
        tasks_of(queue.group.as_deref().unwrap_or_default()),
        verb(queue.paused, "is", "are"),
        if is_capped {
            "a job has reached its cap on cost"
        } else {
            "whoever submitted them has left"
        }
    );
    let remedy = job.map_or("`batcher-mcp jobs` lists the jobs that are paused.".into(), |job| {
        let id = &job.job_id;
        let go_on = match is_capped {
            true => format!("call get_results with `job_id` {id} and a higher `max_cost_usd`"),
            false => format!(
                "run `batcher-mcp jobs resume {id}`, or call {}",
                tool_call("get_results", json!({"job_id": id, "resume": true}))
            ),
        };
        format!(
            "If they came from a file, repeat that command. Otherwise {go_on}. To end them, run \
             `batcher-mcp jobs cancel {id}`."
        )
    });
    (queue.paused > 0).then(|| Alert::warning("tasks_paused", message, &remedy).of(&queue.company))
}

fn job_in<'a>(queue: &Queue, jobs: &'a [JobSummary], state: JobState) -> Option<&'a JobSummary> {
    jobs.iter()
        .rfind(|job| job.state == state && job.company == queue.company && job.group == queue.group)
}
