//! A request in flight. It is stored whole, so that any process can settle it from its ID.

use llm_batcher_base::event;
use serde::{Deserialize, Serialize};

use super::{AccountId, RequestId, TaskId};
use crate::policy::credits::{Quota, Ticket};
use crate::policy::packing::Layout;
use crate::policy::savings::Bill;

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
    pub output_cap: u32,
    /// The provider is to enforce the answers' schema.
    pub enforced: bool,
    /// Its prompts are yet to be rendered, so nothing has been sent.
    pub rendering: bool,
    pub ticket: Ticket,
    pub quota: Quota,
    /// The service that the company was charged for it.
    pub service: f64,
    /// How many tasks it could have carried.
    pub capacity: u32,
    /// The price of its input, for the case that no reply tells more.
    pub input_usd: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Answer,
    /// All its answers are to be audited.
    Trial,
    /// Its one task has a batched answer already, and is asked again for comparison.
    Audit,
}

/// What a request in flight takes from others.
#[derive(Debug, Clone, Default)]
pub struct InFlight {
    pub pool: String,
    pub company: String,
    pub tokens: f64,
    /// The profile that a consolidated request will teach.
    pub profile: Option<String>,
    /// It holds a task that is suspected of crashing processes.
    pub suspect: bool,
}

impl Request {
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
            ..event::Request::default()
        }
    }
}
