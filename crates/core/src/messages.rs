//! The queue's reasons, in words for users.

use jiff::Timestamp;
use llm_batcher_base::snapshot::Warning;
use llm_batcher_base::terminal::dollars;
use llm_batcher_base::time::{Millis, SECOND, spell};

use crate::cost::TradeOff;
use crate::failure::{Code, TaskFailure};
use crate::policy::credits;
use crate::policy::evidence::Concern;
use crate::profile::{ModelProfile, Profiles};
use crate::queue::job::CostCap;
use crate::queue::job_health::{INVALID_ANSWERS, Stop};
use crate::queue::task::QueueFault;
use crate::queue::wait::Wait;
use crate::spec::Spec;
use crate::trust;

impl From<QueueFault> for TaskFailure {
    fn from(cause: QueueFault) -> Self {
        match cause {
            QueueFault::OwnerLost => Code::OwnerLost
                .because(
                    "only the process that submitted this task could send it, as it streams or \
                     has a closure, and that process has gone",
                )
                .remedy("submit it again"),
            QueueFault::Stalled => Code::RenderFailed
                .because("building the prompt outlasted the provider's `timeoutMs` three times")
                .remedy("simplify the closure or the template, and submit again"),
            QueueFault::Crashed(times) => Code::InternalError
                .because(format!(
                    "the batcher died {times} times while this task was being sent, so it may be \
                     the cause"
                ))
                .remedy("look at the log and at the memory that is free, then submit it again"),
            QueueFault::Panicked => Code::InternalError
                .because("this task met a bug in the batcher")
                .remedy("report it with the log"),
            QueueFault::Damaged => Code::InternalError
                .because("what the store holds of this task is damaged")
                .remedy("run `batcher-mcp check`, and submit it again"),
            QueueFault::ActionCutShort => Code::Interrupted
                .because(
                    "the batcher stopped during the call, which may or may not have taken effect. \
                     An action is never retried",
                )
                .remedy("check, and run the schedule again if it did not"),
        }
    }
}

impl From<Stop> for TaskFailure {
    fn from(stop: Stop) -> Self {
        let (why, mut cause) = match stop {
            Stop::Account(cause) => ("its requests were all refused".into(), cause),
            Stop::Settings(cause) => ("requests failed whatever their task".into(), cause),
            Stop::InvalidAnswers(cause) => (
                format!("its first {INVALID_ANSWERS} tasks had no valid answer. One of them"),
                cause,
            ),
            Stop::Outage(cause, span) => {
                (format!("the provider had not answered for {}", spell(span)), cause)
            }
        };
        cause.parts.stopped_as = why;
        cause
    }
}

/// A time of the wall clock, to the second.
pub fn timestamp(time: Millis) -> String {
    Timestamp::from_second(time / SECOND).unwrap_or_default().to_string()
}

/// Why a task for provider `name` waits. The queue's clock is `skew` ahead of the wall's.
pub fn waiting(wait: &Wait, name: &str, now: Millis, skew: Millis) -> String {
    let span = spell(wait.until().unwrap_or(now) - now);
    match wait {
        Wait::Window { .. } => format!("the group's window closes in {span}"),
        Wait::Retry { .. } => format!("retrying in {span}"),
        Wait::Parked => "paused since its submitter left".into(),
        Wait::NoRoute => format!(
            "only a batcher with the URL, model, key and roots that provider `{name}` had at \
             submission may send it, and if it reads files, only on that machine (see \
             BATCHER_MACHINE); start one, or cancel and submit again"
        ),
        Wait::Elsewhere { provider, wait } => waiting(wait, provider, now, skew),
        Wait::NextInLine => "next in line".into(),
        Wait::Trial => {
            "waiting for a trial batch to show whether the model batches these tasks well".into()
        }
        Wait::Calibration => {
            "waiting for a few lone requests, to measure what batching saves".into()
        }
        Wait::Warming { .. } => {
            "waiting for one request to put the instructions in the provider's cache".into()
        }
        Wait::Checks => "waiting for a sample of the job to be checked against asking alone".into(),
        Wait::Leader => "waiting for the answer to an equal prompt of the job".into(),
        Wait::Rejections => {
            "the job's last requests were all rejected, so single tasks are being tried".into()
        }
        Wait::Rendering => {
            "other templates of this company are slow to render, and must end first".into()
        }
        Wait::Outage { since, cause, .. } => format!(
            "paused for an outage since {} ({}), until the provider answers a probe: {cause}",
            timestamp(since - skew),
            spell(now - since)
        ),
        Wait::Quarantine => {
            "batchers have died while sending it, so it waits until no such task is running".into()
        }
        Wait::DailyBudget => "the company's requests in flight may use up its daily budget".into(),
        Wait::JobCap => "the job's requests in flight may use up its cap on cost".into(),
        Wait::CapReached(cap) => cap_reached(*cap),
        Wait::FirstReply => {
            format!("waiting for the first reply of provider `{name}`, which tells its credits")
        }
        Wait::Slot { max_concurrent } => format!(
            "waiting for a slot: provider `{name}` is at its concurrency limit (`maxConcurrent` \
             {max_concurrent})"
        ),
        Wait::Capacity { .. } => {
            format!(
                "provider `{name}` has no capacity at the flex tier, and is asked again in {span}"
            )
        }
        Wait::FlexSlot { .. } => {
            format!(
                "waiting for a slot: provider `{name}` keeps a quarter of `maxConcurrent` for standard work"
            )
        }
        Wait::PeersTurn => {
            format!("waiting for a slot at provider `{name}`: it is another process's turn")
        }
        Wait::Credits(wait) => match wait.cause {
            credits::Cause::Throttled => format!(
                "provider `{name}` is paused for {span} after a rate limit refusal (HTTP 429)"
            ),
            credits::Cause::LimitsUnknown => {
                format!("requests are spaced until provider `{name}` has told its rate limits")
            }
            credits::Cause::Limit(meter) => format!(
                "waiting for credits: the {meter} rate limit of provider `{name}` allows the next \
                 batch in {span}"
            ),
        },
    }
}

/// What is wrong with provider `name`. Only throttling has no `cause` of its own.
pub fn trouble(cause: Option<&TaskFailure>, name: &str) -> String {
    let throttled = || {
        format!(
            "provider `{name}` refuses every request for its rate limit (HTTP 429); the tasks wait, \
             for up to ten minutes"
        )
    };
    cause.map_or_else(throttled, TaskFailure::to_string)
}

pub const WRONG_FORM: &str = "the answer did not have the form asked for";

/// What a lone retry tells the model of its last answer. Only a lone answer is quoted: any other `failure` is
/// about a batch, which the new prompt knows nothing of.
pub fn correction(failure: &TaskFailure) -> String {
    if failure.parts.quote.is_empty() { WRONG_FORM.into() } else { failure.account() }
}

/// Why batches of `spec` are smaller than was asked, if they are.
pub fn batch_warning(profile: &ModelProfile, spec: &Spec) -> Option<Warning> {
    // A larger size that a guarantee has tried is no loss to anyone.
    let is_felt = |it: &Concern| !matches!(it, Concern::Condemned { limit, .. } if *limit >= spec.usual_tasks);
    let audited = profile.evidence.concern(spec.goal).filter(is_felt).map(trust::concern);
    let warning = audited.or_else(|| profile.sizing.warning(spec.usual_tasks))?;
    Some(Warning {
        message: format!("provider `{}`: {warning}", spec.destination.provider),
        ..Warning::default()
    })
}

/// That the provider does not enforce the schema of `spec`, if it has rejected that.
pub fn schema_warning(profiles: &Profiles, spec: &Spec) -> Option<Warning> {
    let words = profiles.schema_rejection(spec)?;
    let words = if words.is_empty() { "it gave no reason" } else { words };
    let message = format!(
        "provider `{}` rejected a schema ({words}), so it is not enforced; answers are still checked \
         against it here, and more may need a retry",
        spec.destination.provider
    );
    Some(Warning {
        message,
        schema_rejected_by: Some(spec.destination.provider.clone()),
        ..Warning::default()
    })
}

pub fn cap_reached(CostCap { usd, spent, unconfirmed, .. }: CostCap) -> String {
    let perhaps = match unconfirmed > 0.0 {
        true => {
            format!(" (and up to {} more, on requests that were cut short)", dollars(unconfirmed))
        }
        false => String::new(),
    };
    format!(
        "paused at its cap on cost: {} of ${usd} is spent{perhaps}, and the next request could take more than is left",
        dollars(spent)
    )
}

/// What mode `consolidate` would change for a job that waits for the request limit.
pub fn trade_off(TradeOff { sooner, usd_alone, usd_batched }: TradeOff) -> String {
    format!(
        "the tasks go one by one, which is cheaper but waits for the provider's limit on requests; mode \
         `consolidate` would finish about {} sooner, for about {} in place of {}",
        spell(sooner),
        dollars(usd_batched),
        dollars(usd_alone)
    )
}
