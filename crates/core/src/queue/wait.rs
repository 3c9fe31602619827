//! Why a task is not being sent.

use std::sync::Arc;

use llm_batcher_base::time::Millis;

use super::job::CostCap;
use crate::policy::credits;

#[derive(Debug, Clone, PartialEq)]
pub enum Wait {
    Window {
        closes_at: Millis,
    },
    Retry {
        at: Millis,
    },
    Parked,
    /// This process has no provider on its route.
    NoRoute,
    NextInLine,
    /// A batch that may be wasted must end first.
    Trial,
    /// The job's first lone requests, which its savings are measured by, must end first.
    Calibration,
    /// Another request is writing the instructions to the provider's cache.
    Warming {
        until: Millis,
    },
    /// Other answers of its job are being checked.
    Checks,
    /// An equal task is asked in its stead.
    Leader,
    /// Its job's requests have only been rejected, so they go one at a time.
    Rejections,
    /// Other templates of its company are slow to render.
    Rendering,
    /// It is suspected of crashing processes, and another such task is running.
    Quarantine,
    /// The company's requests in flight may use up its budget.
    DailyBudget,
    /// The job's requests in flight may use up its cap.
    JobCap,
    /// The job is paused, since it has spent what it may.
    CapReached(CostCap),
    /// An `llm-batch` provider has not yet told its credits.
    FirstReply,
    Slot {
        max_concurrent: u32,
    },
    /// The provider has no room for flex requests.
    Capacity {
        until: Millis,
    },
    /// The slots that are left are kept for standard work.
    FlexSlot {
        fallback_at: Option<Millis>,
    },
    /// The last slot is left to a peer whose batch comes first.
    PeersTurn,
    Credits(credits::Wait),
    /// It is to go to a cheaper provider or a fallback, which holds up no other work of the job's own.
    Elsewhere {
        provider: String,
        wait: Box<Wait>,
    },
    /// The provider is down, and is being probed.
    Outage {
        since: Millis,
        cause: Arc<str>,
        next_probe_at: Millis,
    },
}

/// Whom a wait holds up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    Lane,
    Company,
    Pool,
}

impl Wait {
    pub fn scope(&self) -> Scope {
        match self {
            Self::FirstReply
            | Self::Slot { .. }
            | Self::PeersTurn
            | Self::Credits(_)
            | Self::Outage { .. } => Scope::Pool,
            Self::DailyBudget => Scope::Company,
            _ => Scope::Lane,
        }
    }

    /// When to look again, if no request ends before then.
    pub fn until(&self) -> Option<Millis> {
        match self {
            Self::Window { closes_at: at }
            | Self::Retry { at }
            | Self::Warming { until: at }
            | Self::Capacity { until: at }
            | Self::Outage { next_probe_at: at, .. } => Some(*at),
            Self::FlexSlot { fallback_at } => *fallback_at,
            Self::Elsewhere { wait, .. } => wait.until(),
            Self::Credits(wait) => Some(wait.until),
            _ => None,
        }
    }
}
