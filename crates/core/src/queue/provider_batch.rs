//! Requests that go together to a provider's Batch API.
//!
//! Neither vendor takes an idempotency key, and a batch that is created twice is paid for twice. So the
//! intent to create one is stored first, and a create whose outcome is unknown is looked for, not repeated.

use derive_more::{AddAssign, SubAssign};
use llm_batcher_base::config::Price;
use llm_batcher_base::job::{BatchProgress, BatchStage};
use llm_batcher_base::time::{MINUTE, Millis};
use serde::{Deserialize, Serialize};

use super::{AccountId, JobId, ProcessId};
use crate::policy::tiers::POLLS;

/// OpenAI's limit, which is half of Anthropic's.
const MOST_REQUESTS: i64 = 50_000;
/// Half of OpenAI's limit, and that of its imitators. The file is built in memory.
const MOST_BYTES: i64 = 100_000_000;
/// It leaves when no request has come for this long, or when it has been filling for that long.
const QUIET: Millis = 750;
const LONGEST_FILLING: Millis = MINUTE;
/// A longer time between two failures was one in which no process ran.
const LONGEST_GAP: Millis = 5 * MINUTE;
/// Of a stated limit on queued tokens, since ours are estimates.
const MARGIN: f64 = 0.9;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProviderBatch {
    #[serde(skip)]
    pub id: i64,
    pub origin: Origin,
    /// Of the requests that are yet to be settled.
    pub load: Load,
    pub stage: Stage,
    pub halt: Option<Halt>,
    pub opened_at: Millis,
    pub fallback_at: Option<Millis>,
    /// When its next step is due.
    pub due_at: Millis,
    /// Who is taking a step, and a number for that step.
    #[serde(skip)]
    pub holder: Option<ProcessId>,
    pub claim: i64,
    /// Polls or failures in this stage.
    pub tries: u32,
    pub trouble: Option<Trouble>,
    /// The input that the provider's queue takes, once it has refused more.
    pub token_limit: Option<f64>,
    /// How often the queue has had no room for its only request.
    pub refusals: u32,
    /// How often its results have had fewer replies than the provider counts.
    pub short_reads: u32,
    /// As it was when its first request was built.
    pub price: Option<Price>,
    /// More than one may have left a file that is not known.
    pub uploads: u32,
    pub input_file: Option<String>,
    /// As the provider last said.
    pub status: Option<String>,
    pub finished: u64,
}

/// Why its steps have been failing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    /// It quotes no task.
    cause: String,
    /// Without the time in which no process ran.
    lasted: Millis,
    met_at: Millis,
}

/// What the requests of a batch have in common.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub pool: String,
    pub account: AccountId,
    pub company: String,
    pub group: Option<String>,
    pub spec: String,
    /// 0 for single prompts, which share a batch.
    pub job: JobId,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, AddAssign, SubAssign)]
#[serde(default)]
pub struct Load {
    pub requests: i64,
    pub tasks: i64,
    pub bytes: i64,
    pub input: f64,
    /// What is reserved of budgets and caps.
    pub tokens: f64,
    pub usd: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Filling,
    /// It takes no more requests, and the provider has no such batch.
    Sealed,
    /// The provider may or may not have it.
    Creating(Search),
    /// Under this ID of the provider's.
    Running(String),
    /// All is settled, and these are to be deleted at the provider.
    Clearing(Vec<String>),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// When a listing first lacked it.
    pub missed_at: Option<Millis>,
    /// Batches of the same size that have turned out to be others'.
    pub strangers: Vec<String>,
}

/// Why it is being cancelled.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Halt {
    Cancelled,
    /// What is unfinished goes at the standard tier.
    Fallback,
}

impl ProviderBatch {
    pub fn open(id: i64, origin: Origin, now: Millis) -> Self {
        Self { id, origin, opened_at: now, due_at: now, ..Self::default() }
    }

    /// Marks it at the provider, and starts the ID of each of its requests.
    pub fn tag(&self) -> String {
        format!("lb{:016x}", self.id)
    }

    pub fn has_room(&self, more: Load) -> bool {
        self.load.requests < MOST_REQUESTS && self.load.bytes + more.bytes <= MOST_BYTES
    }

    pub fn add(&mut self, more: Load, fallback_at: Option<Millis>, now: Millis) {
        self.load += more;
        self.fallback_at = self.fallback_at.into_iter().chain(fallback_at).min();
        self.due_at = (now + QUIET).min(self.opened_at + LONGEST_FILLING);
    }

    pub fn is_unsent(&self) -> bool {
        matches!(self.stage, Stage::Filling | Stage::Sealed)
    }

    pub fn may_be_at_provider(&self) -> bool {
        matches!(self.stage, Stage::Creating(_) | Stage::Running(_))
    }

    pub fn hold(&mut self, holder: ProcessId, claim: i64, now: Millis) {
        (self.holder, self.claim) = (Some(holder), claim);
        if self.stage == Stage::Filling {
            self.stage = Stage::Sealed;
        }
        if self.fallback_at.is_some_and(|at| at <= now) {
            self.stop(Halt::Fallback, now);
        }
    }

    pub fn stop(&mut self, why: Halt, now: Millis) {
        if self.halt.is_none() || why == Halt::Cancelled {
            (self.halt, self.due_at, self.tries) = (Some(why), now, 0);
        }
    }

    /// Ends a step, with the next one after a pause that grows.
    pub fn wait(&mut self, now: Millis) {
        let deadline = self.fallback_at.filter(|_| self.halt.is_none()).unwrap_or(Millis::MAX);
        (self.holder, self.due_at) = (None, (now + POLLS.after(self.tries)).min(deadline));
        self.tries = self.tries.saturating_add(1);
    }

    pub fn note_trouble(&mut self, cause: &str, now: Millis) {
        let lasted =
            self.trouble.as_ref().map_or(0, |it| it.lasted + (now - it.met_at).min(LONGEST_GAP));
        self.trouble = Some(Trouble { cause: cause.into(), lasted, met_at: now });
    }

    pub fn has_failed_for(&self, span: Millis) -> bool {
        self.trouble.as_ref().is_some_and(|trouble| trouble.lasted >= span)
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.stage, self.tries, self.trouble) = (stage, 0, None);
    }

    /// Takes in a listing without it. Two that are `lag` apart show that it was never created.
    pub fn miss(&mut self, lag: Millis, now: Millis) {
        let Stage::Creating(search) = &mut self.stage else { return };
        let certain_at = *search.missed_at.get_or_insert(now) + lag;
        self.wait(now);
        self.due_at = self.due_at.min(certain_at);
        if now >= certain_at {
            self.stage = Stage::Sealed;
        }
    }

    /// What to try next, after the provider's queue has refused it. `is_alone`: we had no other batch there.
    pub fn smaller_limit(&self, stated: Option<f64>, is_alone: bool) -> f64 {
        match stated.map(|limit| MARGIN * limit) {
            Some(limit) if limit < self.load.input || !is_alone => limit,
            _ if is_alone => self.load.input / 2.0,
            _ => self.load.input,
        }
    }

    /// Takes in results that lack replies which were paid for. Ends the step if they are to be read again:
    /// for some seconds if they had `any`, and else for some minutes.
    pub fn read_again(&mut self, any: bool, now: Millis) {
        if self.short_reads < if any { 3 } else { 8 } {
            (self.tries, self.short_reads) = (3 * self.short_reads, self.short_reads + 1);
            self.wait(now);
        }
    }

    pub fn progress(&self) -> Option<BatchProgress> {
        let (stage, id) = match &self.stage {
            _ if self.load.requests <= 0 => return None,
            Stage::Filling | Stage::Sealed if self.token_limit.is_some() => {
                (BatchStage::AwaitingRoom, None)
            }
            Stage::Filling | Stage::Sealed => (BatchStage::Preparing, None),
            Stage::Creating(_) => (BatchStage::Creating, None),
            Stage::Running(id) if self.halt.is_some() => (BatchStage::Cancelling, Some(id.clone())),
            Stage::Running(id) => (BatchStage::Running, Some(id.clone())),
            Stage::Clearing(_) => return None,
        };
        Some(BatchProgress {
            stage,
            id,
            status: self.status.clone(),
            requests: self.load.requests.max(0) as u64,
            finished: self.finished.min(self.load.requests.max(0) as u64),
            tasks: self.load.tasks.max(0) as u64,
            trouble: self.trouble.as_ref().map(|trouble| trouble.cause.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::time::{HOUR, SECOND};

    use super::*;

    #[test]
    fn polls_start_within_two_seconds_back_off_to_a_minute_and_meet_the_fallback() {
        let mut batch = ProviderBatch { fallback_at: Some(HOUR + 7), ..ProviderBatch::default() };
        let mut gaps = Vec::new();
        while batch.halt.is_none() {
            let now = batch.due_at;
            batch.hold(1, 1, now);
            batch.wait(now);
            gaps.push(batch.due_at - now);
        }
        assert!(gaps[..3].iter().all(|gap| *gap < 2 * SECOND));
        assert_eq!((gaps.iter().max(), batch.due_at), (Some(&MINUTE), HOUR + 7 + SECOND));
    }

    #[test]
    fn a_create_is_repeated_only_after_two_listings_that_are_far_apart() {
        let mut batch =
            ProviderBatch { stage: Stage::Creating(Search::default()), ..ProviderBatch::default() };
        for (now, is_unsent) in [(HOUR, false), (HOUR + MINUTE - 1, false), (HOUR + MINUTE, true)] {
            batch.miss(MINUTE, now);
            assert_eq!(batch.is_unsent(), is_unsent);
        }
    }

    #[test]
    fn a_batch_keeps_to_the_vendors_limits() {
        let has_room = |requests, bytes| {
            let batch = ProviderBatch {
                load: Load { requests, bytes, ..Load::default() },
                ..ProviderBatch::default()
            };
            batch.has_room(Load { requests: 1, bytes: 1_000, ..Load::default() })
        };
        assert!(has_room(49_999, 99_999_000) && !has_room(50_000, 0) && !has_room(1, 99_999_001));
    }
}
