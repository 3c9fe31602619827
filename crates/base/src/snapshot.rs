//! A batcher's state at one moment. It is the part of `get_status` that the monitor needs, under
//! the same names; its spans count from the moment that it was taken.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::job::JobSummary;
use crate::time::{Millis, SECOND};

/// While work is pending, a batcher sends a snapshot at least this often.
pub const HEARTBEAT: Millis = 5 * SECOND;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    /// Queued or running, also in the queues that are too short to be listed.
    pub pending: u64,
    pub queues: Vec<Queue>,
    /// The newest of the unfinished ones.
    pub jobs: Vec<JobSummary>,
    pub providers: Vec<Provider>,
    pub budgets: Vec<Budget>,
    /// `None` from a batcher that runs no triggers, and so knows nothing of them.
    pub schedules: Option<Vec<Schedule>>,
    /// What keeps schedules from running as written. They name files, so no company sees them.
    pub schedule_warnings: Vec<String>,
    pub warnings: Vec<Warning>,
    pub launch: Launch,
    /// Its batcher stopped while a Batch API still had work.
    pub is_parting: bool,
}

/// What a batcher was started with, for the commands that alerts suggest. No token's holder may see it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub config_file: Option<PathBuf>,
    /// Those given as `--root`.
    pub roots: Vec<PathBuf>,
}

impl Launch {
    pub fn new(config_file: Option<&Path>, roots: &[PathBuf]) -> Self {
        // JSON can hold only a path that is text.
        let whole = |path: &Path| std::path::absolute(path).ok().filter(|it| it.to_str().is_some());
        Self {
            config_file: config_file.and_then(whole),
            roots: roots.iter().filter_map(|it| whole(it)).collect(),
        }
    }
}

impl Snapshot {
    /// Whether a batcher should be at work, so that silence from it means trouble.
    pub fn is_busy(&self) -> bool {
        self.queues.iter().any(|queue| queue.active() > 0)
    }

    /// Whether a Batch API has work whose answers a batcher must collect.
    pub fn awaits_provider(&self) -> bool {
        self.queues.iter().any(|queue| queue.at_provider > 0)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub company: String,
    pub group: Option<String>,
    pub pending: u64,
    /// Only for `get_status`.
    #[serde(skip_deserializing, skip_serializing_if = "BTreeMap::is_empty")]
    pub by_priority: BTreeMap<u8, u64>,
    /// Of those pending, the ones that wait for someone to resume them.
    pub paused: u64,
    /// And the ones that a provider's Batch API is working on.
    pub at_provider: u64,
    pub oldest_ms: Millis,
    /// How long its tasks are meant to wait for each other.
    pub window_ms: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_closes_in_ms: Option<Millis>,
}

impl Queue {
    pub fn active(&self) -> u64 {
        self.pending.saturating_sub(self.paused).saturating_sub(self.at_provider)
    }
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provider {
    pub name: String,
    pub model: String,
    pub in_flight: u32,
    pub max_concurrent: u32,
    /// With requests in flight, the time since one last left or was answered.
    pub silent_for_ms: Option<Millis>,
    /// By what is rationed: `requests`, `tokens` and so on.
    pub credits: BTreeMap<String, Balance>,
    pub paused_for_ms: Option<Millis>,
    pub waiting_reason: Option<String>,
    pub trouble: Option<Trouble>,
    pub throttling: Option<Throttling>,
    /// Why it cannot be used as it is configured.
    pub error: Option<String>,
}

/// A spell of 429s, which may have gaps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Throttling {
    /// In RFC 3339.
    pub since: String,
    /// Unless there are more.
    pub ends_at: Millis,
}

/// Why a provider's requests have been failing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub state: TroubleKind,
    /// In RFC 3339.
    pub since: String,
    pub cause: String,
    /// When work last met it.
    #[serde(default)]
    pub last_met_at: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TroubleKind {
    /// Its tasks wait, and it is being probed.
    Down,
    /// Its tasks have failed. New ones are tried.
    Unusable,
    /// It has been refusing every request with a 429.
    Throttled,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Balance {
    pub available: i64,
    pub limit: Option<i64>,
    /// How fast it refills, where that is known.
    pub per_minute: Option<i64>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    pub company: String,
    pub daily_tokens: Option<u64>,
    pub used_today: u64,
    pub daily_usd: Option<f64>,
    /// Given with `daily_usd`.
    pub used_today_usd: Option<f64>,
    /// What requests that were hung up on may have taken besides. The budget has that much less left.
    pub unconfirmed_tokens: Option<u64>,
    pub unconfirmed_usd: Option<f64>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Schedule {
    pub id: String,
    pub company: String,
    pub last_run: Option<String>,
    pub next_run: Option<String>,
    /// Why its last run failed, or why it cannot run.
    pub error: Option<String>,
}

/// That batches have been made smaller, or that a schema is not enforced.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Warning {
    pub company: String,
    pub message: String,
    /// The name of the provider, if that is what it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_rejected_by: Option<String>,
}

impl Warning {
    /// Takes out the provider's words, which may quote a request.
    pub fn drop_quote(&mut self) {
        if let Some(provider) = &self.schema_rejected_by {
            self.message =
                format!("provider `{provider}` rejected a schema, so it is not enforced.");
        }
    }
}
