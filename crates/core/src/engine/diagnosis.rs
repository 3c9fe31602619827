//! What a provider's failure means: for the tasks of the request, for the account, and for the
//! requests to come.

use llm_batcher_base::config::Tier;
use llm_batcher_base::event::RequestOutcome;
use llm_batcher_base::text::excerpt;

use crate::api_call::Refusal;
use crate::failure::TaskFailure;
use crate::policy::health::Signal;
use crate::policy::optional::Optional;
use crate::policy::retry::Setback;
use crate::profile::Lesson;
use crate::provider::{Call, Class, End, Endpoint, Failure, Objection};
use crate::queue::settle::Settlement;
use crate::spec::Spec;

/// How a prompt's reply ended, given how the whole call did.
pub(super) fn final_end(own: Option<End>, call: &Result<(), Failure>) -> End {
    let early = || Failure::new(Class::Broken, "the stream ended early");
    own.unwrap_or_else(|| End::Failed(call.clone().err().unwrap_or_else(early)))
}

pub(super) fn outcome(failure: &Failure) -> RequestOutcome {
    match failure.class {
        Class::Throttled => RequestOutcome::Throttled,
        _ => RequestOutcome::Failed,
    }
}

/// Notes in `settlement` what anyone may know of the `failure` of its whole request.
pub(super) fn note(settlement: &mut Settlement, failure: &Failure, endpoint: &Endpoint) {
    (settlement.outcome, settlement.status) = (outcome(failure), failure.status());
    settlement.public_cause = Some(public_cause(failure, endpoint));
}

pub(super) fn setback(failure: &Failure, endpoint: &Endpoint) -> Setback {
    let (error, delay) = (failure.of_task(endpoint), failure.delay);
    match failure.class {
        _ if failure.settled => Setback::Final(error),
        Class::Throttled => Setback::Throttled { delay },
        Class::Oversized => Setback::Oversized(error),
        Class::Content | Class::BadRequest => Setback::Rejected(error),
        _ if failure.is_silence() => Setback::Transient { cause: error, delay },
        _ => Setback::Final(error),
    }
}

pub(super) fn signal(failure: &Failure, endpoint: &Endpoint) -> Signal {
    match failure.class {
        _ if failure.settled => Signal::Responded,
        Class::Throttled | Class::Media => Signal::Responded,
        Class::Oversized | Class::Content => Signal::Declined(failure.of_task(endpoint)),
        Class::BadRequest => Signal::Rejected(failure.of_task(endpoint)),
        _ if failure.is_silence() => Signal::Silent(failure.of_task(endpoint)),
        _ => Signal::Refused(failure.of_task(endpoint)),
    }
}

/// What the caller of a request's only task is told of it, besides the task's error.
pub(super) fn refusal(failure: &Failure, endpoint: &Endpoint) -> Option<Refusal> {
    match failure.class {
        Class::Throttled => Some(Refusal::Throttled { delay: failure.delay }),
        Class::Oversized | Class::Content | Class::BadRequest => failure.as_invalid(endpoint),
        _ => None,
    }
}

/// The cause without the provider's words, which may quote a task in ways that no search finds.
pub(super) fn public_cause(failure: &Failure, endpoint: &Endpoint) -> TaskFailure {
    failure.of_task(endpoint).quote("")
}

/// What to change after `call` was turned down. A probe has no `spec`.
pub(super) fn lesson(
    failure: &Failure,
    call: &Call,
    endpoint: &Endpoint,
    spec: Option<&Spec>,
) -> Option<Lesson> {
    let words = || excerpt(&endpoint.redact(&failure.quote), 300).into_owned();
    let omit = |part| (!call.omitted.contains(&part)).then_some(Lesson::Omit(part));
    if failure.is_of_batch_deployment() {
        return omit(Optional::LiveRequests)
            .filter(|_| spec.is_some_and(|spec| spec.tier == Tier::Batch));
    }
    match failure.objection? {
        // A job is never answered at another temperature than was configured.
        Objection::Field(Optional::Temperature) => omit(Optional::Temperature).filter(|_| {
            call.temperature.is_some() && spec.is_some_and(|spec| spec.instructions.call.is_some())
        }),
        Objection::Field(Optional::Store) => {
            omit(Optional::Store).filter(|_| call.settings.contains_key("store"))
        }
        Objection::Field(Optional::CapName) => {
            omit(Optional::CapName).or(Some(Lesson::Restore(Optional::CapName)))
        }
        Objection::Field(part) => omit(part),
        Objection::Tier => (call.tier == Tier::Flex && spec?.fallback_after.is_some())
            .then_some(Lesson::TierRefused),
        _ if call.schema.is_none() => None,
        Objection::Schemas => Some(Lesson::SchemasUnsupported(words())),
        Objection::ThisSchema => Some(Lesson::SchemaRejected(words())),
        Objection::SchemaSize => Some(Lesson::SchemaTooLarge(words())),
    }
}
