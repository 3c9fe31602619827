//! What becomes of a request that will never be settled.
//!
//! Mostly its host was closed, and its tasks just go again. But a task can also be what brings a
//! process down, and would then do so to every peer in turn. So each crash narrows the suspicion:
//! first a task goes without others in its batch, then without other suspects in flight, and only
//! then can it fail.

use llm_batcher_base::config::Tier;
use llm_batcher_base::event::{self, RequestOutcome};
use llm_batcher_base::time::Millis;

use super::job::Ownership;
use super::request::{Purpose, Request};
use super::task::Task;
use crate::cost::bill::Bill;
use crate::policy::packing::Layout;
use crate::policy::usage::Usage;
use crate::queue::task::QueueFault;

/// Hosts kill their servers without notice, so one crash means nothing.
const CRASHES_TO_GO_ALONE: u32 = 2;
const CRASHES_TO_SUSPECT: u32 = 3;
/// Two as the only suspect in flight.
const CRASHES_TO_FAIL: u32 = CRASHES_TO_SUSPECT + 2;
/// The first may have been another task's doing, and the machine's the second.
const STALLS_TO_FAIL: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Interruption {
    /// Its process left in good order, or is stuck.
    Left,
    Crashed,
    /// Its prompts were not built in time.
    Stalled,
    /// The code that handled it panicked.
    Panicked,
}

pub fn is_suspect(task: &Task) -> bool {
    task.crashes >= CRASHES_TO_SUSPECT
}

/// Returns one of the tasks of `request` to the queue, or ends it.
pub fn take_back(
    task: &mut Task,
    request: &Request,
    why: Interruption,
    ownership: Ownership,
    max_attempts: u32,
    now: Millis,
) {
    let counts = matches!(why, Interruption::Crashed | Interruption::Stalled);
    task.crashes += u32::from(counts);
    // It may have emitted commands, which must not be repeated.
    let is_unrepeatable = ownership == Ownership::Attended && request.has_left();
    match why {
        Interruption::Panicked if request.tasks.len() == 1 || is_unrepeatable => {
            task.fail(QueueFault::Panicked, now);
        }
        _ if is_unrepeatable => task.fail(QueueFault::OwnerLost, now),
        Interruption::Stalled if task.crashes >= STALLS_TO_FAIL => {
            task.fail(QueueFault::Stalled, now)
        }
        _ if counts && task.crashes >= CRASHES_TO_FAIL.max(max_attempts) => {
            task.fail(QueueFault::Crashed(task.crashes), now);
        }
        _ => {
            let is_doubted = matches!(why, Interruption::Stalled | Interruption::Panicked);
            if is_doubted || task.crashes >= CRASHES_TO_GO_ALONE {
                task.history.batch_limit = Some(1);
            }
            task.requeue(0, now);
        }
    }
}

/// The bill of `request` if it had left, and so was probably paid for, and the monitor's fact.
pub fn presumed_bill(request: &Request, used: Usage) -> Option<(Bill, event::Request)> {
    if !request.has_left() || request.tier == Tier::Batch {
        return None;
    }
    let price = request.price.map(|price| price.times(request.premium));
    let is_overhead = request.layout == Layout::Envelope
        || matches!(request.purpose, Purpose::Audit | Purpose::Probe);
    let bill = match is_overhead {
        true => Bill::overhead(used, price),
        false => Bill::without_saving(used, price),
    };
    let bill = bill.discounted(request.discount).at_most(request.at_most);
    Some((bill, event::Request { outcome: RequestOutcome::Abandoned, ..request.fact(bill, false) }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::usage::tests::PRICE;

    #[test]
    fn a_lost_flex_request_has_only_the_discount_that_its_provider_gives() {
        for (discount, usd) in [(0.0, 1.0), (0.5, 0.5)] {
            let price = Some(PRICE);
            let request =
                Request { tier: Tier::Flex, price, premium: 1.0, discount, ..Request::default() };
            let used = Usage { input: 1e6, ..Usage::default() };
            assert_eq!(presumed_bill(&request, used).unwrap().0.usd, usd);
        }
    }
}
