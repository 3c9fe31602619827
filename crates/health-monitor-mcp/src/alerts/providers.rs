//! Alerts about providers. They come from the state that the batcher acts on, so they end when it does.

use llm_batcher_base::job::JobSummary;
use llm_batcher_base::snapshot::{Provider, TroubleKind};
use llm_batcher_base::time::{Millis, SECOND, spell};

use super::{Alert, count};
use crate::tally::RequestTally;

/// A provider is silent when it has taken this many times its slowest recent reply, and this long. Fewer
/// replies than these do not show what is usual.
const SILENCE_FACTOR: Millis = 5;
const LEAST_SILENCE: Millis = 5 * SECOND;
const LEAST_REPLIES: u64 = 20;

/// `jobs` are the recent ones.
pub fn troubled(provider: &Provider, jobs: &[JobSummary]) -> Option<Alert> {
    let Some(trouble) = provider.trouble.as_ref().filter(|it| it.state != TroubleKind::Throttled)
    else {
        return throttling(provider);
    };
    let message = format!("Since {}, {}.", trouble.since, trouble.cause);
    let has_lost_tasks = |job: &&JobSummary| {
        job.can_retry
            && job.provider == provider.name
            && job.failures.iter().any(|failures| failures.of_provider)
    };
    let then = match jobs.iter().find(has_lost_tasks) {
        Some(job) => {
            format!(
                "Then `batcher-mcp jobs retry {}` asks the failed tasks again, and `batcher-mcp jobs --failed` lists any others.",
                job.job_id
            )
        }
        None => "Tasks that are waiting go on by themselves.".into(),
    };
    let remedy = format!(
        "Mend that, and confirm with `batcher-mcp check`, which ends this alert. A changed key or setting needs a restart of the \
         batcher. {then}"
    );
    Some(Alert::error("provider_failing", message, &remedy))
}

fn throttling(Provider { name, throttling, .. }: &Provider) -> Option<Alert> {
    let message = format!(
        "Since {}, provider `{name}` has been refusing requests with HTTP 429.",
        throttling.as_ref()?.since
    );
    let remedy = "Set its `requestsPerMinute` and `tokensPerMinute` to your account's limits, less what other programs \
        use of them, and restart the batcher. If they are right, raise the limits with the provider.";
    Some(Alert::warning("provider_throttling", message, remedy))
}

/// A provider that hangs fails no request until `idleTimeoutMs` has passed.
pub fn silent(provider: &Provider, lately: &RequestTally) -> Option<Alert> {
    let silent_for = provider.silent_for_ms.filter(|_| provider.trouble.is_none())?;
    let slowest = Millis::try_from(lately.latency.max()).ok()?;
    let message = format!(
        "Provider `{}` has finished none of {} in {}; its slowest recent reply took {}.",
        provider.name,
        count(provider.in_flight.into(), "request"),
        spell(silent_for),
        spell(slowest)
    );
    let remedy = "`batcher-mcp check` shows whether it answers at all. Requests that stay silent for its \
        `idleTimeoutMs` are sent again.";
    let is_unusual = silent_for >= LEAST_SILENCE.max(slowest.saturating_mul(SILENCE_FACTOR));
    (lately.replied.0 >= LEAST_REPLIES && is_unusual)
        .then(|| Alert::warning("provider_silent", message, remedy))
}

pub fn unusable(provider: &Provider) -> Option<Alert> {
    let (error, opening) =
        (provider.error.as_ref()?, format!("provider `{}` cannot be used: ", provider.name));
    let message = format!(
        "Provider `{}` cannot be used: {}",
        provider.name,
        error.trim_start_matches(&opening)
    );
    let remedy = "Correct its settings, confirm with `batcher-mcp check`, and restart the batcher.";
    Some(Alert::error("provider_unusable", message, remedy))
}
