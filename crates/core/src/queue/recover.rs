//! What becomes of a request that will never be settled.
//!
//! Mostly its host was closed, and its tasks just go again. But a task can also be what brings a
//! process down, and would then do so to every peer in turn. So each crash narrows the suspicion:
//! first a task goes without others in its batch, then without other suspects in flight, and only
//! then can it fail.

use llm_batcher_base::config::Tier;
use llm_batcher_base::event::RequestOutcome;
use llm_batcher_base::time::Millis;

use super::job::Ownership;
use super::request::Request;
use super::settle::Settlement;
use super::task::Task;
use crate::policy::usage::PriceList;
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

/// How `request` is taken to have ended, if it had left and so was probably paid for.
pub fn presumed_settlement(request: &Request) -> Option<Settlement> {
    let price = request.price.map(|price| price.times(request.premium));
    (request.has_left() && request.tier != Tier::Batch).then(|| Settlement {
        outcome: RequestOutcome::Abandoned,
        used: Some(request.expected),
        is_presumed: true,
        prices: PriceList { price, ..PriceList::default() },
        discount: request.discount,
        ..Settlement::default()
    })
}
