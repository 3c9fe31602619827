//! What a provider's failure means for a task of the request.

use crate::policy::retry::Setback;
use crate::provider::{Class, Endpoint, Failure};
use crate::task::Code;

pub(super) fn of(failure: &Failure, endpoint: &Endpoint, alone: bool) -> Setback {
    let code = match failure.class {
        Class::DailyQuota | Class::Billing => Code::QuotaExhausted,
        Class::Throttled => Code::RateLimited,
        Class::Oversized => Code::TooLarge,
        Class::Content => Code::Refused,
        _ => Code::ProviderError,
    };
    if failure.settled {
        return Setback::Final(code.because(failure.relay(endpoint)));
    }
    let (cause, delay) = (failure.describe(endpoint, alone), failure.delay);
    match failure.class {
        Class::Unreachable => Setback::Unreachable(cause),
        Class::Timeout | Class::Broken | Class::Server => Setback::Transient { cause, delay },
        Class::Throttled => Setback::Throttled { delay },
        Class::Oversized => Setback::Oversized(cause),
        Class::Content | Class::BadRequest => Setback::Rejected(code.because(cause)),
        Class::DailyQuota
        | Class::Billing
        | Class::Unauthorised
        | Class::NotFound
        | Class::Hopeless => Setback::Final(code.because(cause)),
    }
}
