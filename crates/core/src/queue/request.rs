//! A request in flight. It is stored whole, so that any process can settle it from its ID.

use llm_batcher_base::config::{Price, Tier};
use llm_batcher_base::event;
use llm_batcher_base::time::{Millis, SECOND};
use serde::{Deserialize, Serialize};

use super::{AccountId, JobId, RequestId, TaskId};
use crate::cost::bill::Bill;
use crate::policy::cache::{Prefix, PromptCache};
use crate::policy::calibration::Calibration;
use crate::policy::credits::{Quota, Ticket};
use crate::policy::optional::Omitted;
use crate::policy::packing::{Layout, OutputCap};
use crate::policy::selector::{Answerer, Plan};
use crate::policy::spending::Amount;
use crate::policy::usage::Usage;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    #[serde(skip)]
    pub id: RequestId,
    pub account: AccountId,
    /// The hash of its tasks' spec.
    pub spec: String,
    pub provider: String,
    pub group: Option<String>,
    pub tasks: Vec<TaskId>,
    /// What the tasks are called in an envelope.
    pub wire_ids: Vec<String>,
    pub layout: Layout,
    pub purpose: Purpose,
    #[serde(skip_serializing_if = "Answerer::is_own")]
    pub answerer: Answerer,
    /// That of the job's own model, if another answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_price: Option<Price>,
    /// The share of its answers to check, if its job decides that and not the evidence of all jobs.
    pub checked_share: Option<f64>,
    pub cap: OutputCap,
    pub omitted: Omitted,
    /// The provider is to enforce the answers' schema.
    pub enforced: bool,
    /// It goes unenforced, to see whether the schema is why it was rejected before.
    pub tests_schema: bool,
    /// What the provider may cache of it.
    pub prefix: Option<Prefix>,
    /// It writes its prefix to the cache, and others wait for that.
    pub warms: bool,
    /// A lone request would have found the cache empty too.
    pub starts_cold: bool,
    /// Its prompts are yet to be rendered, so nothing has been sent.
    pub rendering: bool,
    /// It has been rendered, but is not sent until a slot is free. The store keeps this as its phase.
    #[serde(skip)]
    pub awaits_slot: bool,
    /// Its reservation under the rate limits, whose time counts as that of sending.
    pub ticket: Ticket,
    pub quota: Quota,
    /// The service that the company was charged for it.
    pub service: f64,
    /// How many tasks it could have carried.
    pub capacity: u32,
    /// The estimated usage. If the request is abandoned, this is billed at `premium` times `price`.
    pub expected: Usage,
    pub price: Option<Price>,
    pub premium: f64,
    /// The share of the price that its tier takes off at its provider.
    pub discount: f64,
    /// No request like it had been answered when it left, so the output in `expected` is a guess.
    pub is_output_guessed: bool,
    /// The worst-case charge to caps and budgets, if the request is abandoned.
    pub at_most: Amount,
    /// The amount of caps and budgets that is reserved while it is in flight.
    pub reserved: Amount,
    pub tier: Tier,
    /// When it is given up for the standard tier.
    pub fallback_at: Option<Millis>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Answer,

    /// Its answers are withheld until checks have spoken for them.
    Provisional,
    /// Its one task has a batched answer already, and is asked again for comparison.
    Audit,
    /// It holds no task, and asks whether the provider works.
    Probe,
    /// It goes to no provider, but trains its job's classifier. It holds one task, so that it is taken over as any other
    /// request is.
    Training,
}

/// A summary of a request in flight, from which dispatch counts slots and reserved funds.
#[derive(Debug, Clone, Default)]
pub struct InFlight {
    pub pool: String,
    pub company: String,
    /// What it holds of caps and budgets.
    pub reserved: Amount,
    /// The profile that a consolidated request will teach.
    pub profile: Option<String>,
    /// It holds a task that is suspected of crashing processes.
    pub suspect: bool,
    /// The job of its first task.
    pub job: JobId,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Phase {
    /// Its prompts have been rendering since this time.
    Rendering(Millis),
    /// It gave up its slot while it was rendering, and gets the next.
    AwaitingSlot,
    #[default]
    Sent,
    /// Sent at the flex tier.
    Flex,
    Probe,
    Training,
    /// It stands for all the requests of a provider's batch.
    Deferred,
}

impl Phase {
    /// When it gives up its slot, so that slow templates cannot keep others from the provider.
    pub fn slot_lapses_at(self) -> Option<Millis> {
        match self {
            Self::Rendering(since) => Some(since + SECOND),
            _ => None,
        }
    }

    pub fn is_slow_to_render(self, now: Millis) -> bool {
        self.slot_lapses_at().is_some_and(|at| at <= now)
    }

    pub fn takes_slot(self, now: Millis) -> bool {
        !matches!(self, Self::Probe | Self::Training | Self::Deferred)
            && !self.is_slow_to_render(now)
    }
}

/// How many of the slots of `pool` are taken or promised.
pub fn slots_taken(in_flight: &[InFlight], pool: &str, now: Millis) -> usize {
    in_flight.iter().filter(|it| it.pool == pool && it.phase.takes_slot(now)).count()
}

impl Request {
    pub fn has_left(&self) -> bool {
        !self.rendering && !self.awaits_slot && self.purpose != Purpose::Training
    }
    /// An `estimate` of its usage, with any guess at the output replaced by what others like it have written since.
    pub fn revised(&self, estimate: Usage, calibration: &Calibration) -> Usage {
        let seen = calibration.of(self.layout);
        if !self.is_output_guessed || seen.is_empty() {
            return estimate;
        }
        let share = self.tasks.len() as f64 / seen.work.tasks;
        let output = (share * seen.used.output).min(self.cap.total.into());
        Usage { output, reasoning: (share * seen.used.reasoning).min(output), ..estimate }
    }

    /// Whether its answers do not count yet.
    pub fn withholds(&self) -> bool {
        self.purpose == Purpose::Provisional && !self.plan().is_alone()
    }

    pub fn plan(&self) -> Plan {
        let size = if self.layout == Layout::Envelope { self.tasks.len() as u32 } else { 1 };
        Plan { answerer: self.answerer, size }
    }

    /// Lets another request warm the cache, since this one has not.
    pub fn give_up_warming(&self, cache: &mut PromptCache) {
        if self.warms
            && let Some(prefix) = self.prefix
        {
            cache.on_unread(prefix);
        }
    }

    /// What the monitor is told of it. `reported`: the provider counted the tokens of `bill`.
    pub fn fact(&self, bill: Bill, reported: bool) -> event::Request {
        let (tokens, priced) = (bill.tokens.round() as u64, bill.unpriced == 0.0);
        event::Request {
            group: self.group.clone(),
            provider: self.provider.clone(),
            tasks: self.tasks.len() as u32,
            capacity: self.capacity,
            reported_tokens: if reported { tokens } else { 0 },
            unreported_tokens: if reported { 0 } else { tokens },
            tokens_saved: bill.tokens_saved,
            requests_saved: bill.requests_saved.round() as i64,
            cost_usd: priced.then_some(bill.usd).filter(|_| tokens > 0),
            savings_usd: priced.then_some(bill.usd_saved).filter(|_| tokens > 0),
            tier: self.tier,
            tier_savings_usd: Some(bill.discount_usd).filter(|usd| *usd > 0.0),
            ..event::Request::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::calibration::Work;

    #[test]
    fn a_guessed_output_gives_way_to_what_like_requests_have_written() {
        let mut request = Request {
            tasks: vec![0; 5],
            layout: Layout::Envelope,
            is_output_guessed: true,
            ..Request::default()
        };
        request.cap.total = 1_000;
        let guess = Usage { input: 400.0, output: 300.0, ..Usage::default() };
        let mut calibration = Calibration::default();
        assert_eq!(request.revised(guess, &calibration), guess);

        let ten = Work { tasks: 10.0, ..Work::default() };
        calibration.batch.observe(ten, 300.0, Usage { output: 80.0, ..guess });
        assert_eq!(request.revised(guess, &calibration), Usage { output: 40.0, ..guess });
    }
}
