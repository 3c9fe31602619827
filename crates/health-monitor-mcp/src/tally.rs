//! The sum of any number of events. Tallies add up in any order, which is what makes roll-ups work.

use std::collections::BTreeMap;
use std::num::Saturating;
use std::ops::AddAssign;

use llm_batcher_base::event::PlanShare;
use llm_batcher_base::event::{Fact, Request, RequestOutcome, Tasks};
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};

use crate::histogram::Histogram;

type Count = Saturating<u64>;

/// Stands for the groups or companies that are too many to be told apart.
pub const OTHER: &str = "(other)";

/// What a tally is of. An empty group or provider means none; tasks have no provider.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub company: String,
    pub group: String,
    pub provider: String,
}

/// The tallies of one span of time.
#[derive(Debug, Clone, Default)]
pub struct Breakdown(pub BTreeMap<Key, Tally>);

/// Stored as JSON, so a field added later needs no migration, and none may be renamed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    // A stored row mostly has only one of the two.
    #[serde(skip_serializing_if = "is_empty")]
    pub requests: RequestTally,
    #[serde(skip_serializing_if = "is_empty")]
    pub tasks: TaskTally,
}

fn is_empty<T: Default + PartialEq>(tally: &T) -> bool {
    *tally == T::default()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestTally {
    pub replied: Count,
    pub throttled: Count,
    pub failed: Count,
    pub abandoned: Count,
    pub tasks: Count,
    pub capacity: Count,
    pub retried: Count,
    /// Of replies only: quick refusals would make a failing provider look fast.
    pub latency: Histogram,
    pub reported_tokens: Count,
    pub unreported_tokens: Count,
    pub tokens_saved: f64,
    pub saved: Saturating<i64>,
    pub cost: Money,
    pub savings: Money,
    pub tier_savings_usd: f64,
    /// When the last batch was asked without a system text and with one, and the last task apart by its mode.
    pub bare_batch_at: Millis,
    pub instructed_batch_at: Millis,
    pub apart_at: Millis,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskTally {
    pub done: Count,
    /// Also those that were `reopened`, and so count again when they end.
    pub failed: Count,
    pub reopened: Count,
    pub expired: Count,
    pub batched: Count,
    pub durations: Histogram,
    pub waits: Histogram,
    pub audited: Count,
    pub stood: Count,
    pub deduplicated: Count,
    pub dedupe_tokens: f64,
    pub dedupe_usd: f64,
    #[serde(skip_serializing_if = "PlanShare::is_empty")]
    pub cheaper: PlanShare,
    #[serde(skip_serializing_if = "PlanShare::is_empty")]
    pub classifier: PlanShare,
}

/// A sum of dollars that knows whether it is the whole sum.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Money {
    usd: f64,
    priced: bool,
    incomplete: bool,
}

impl Breakdown {
    /// Adds up the tallies that `name` gives the same name, and leaves out those it gives none.
    pub fn sum_by<'a, N: Ord>(&'a self, name: impl Fn(&'a Key) -> Option<N>) -> BTreeMap<N, Tally> {
        let mut sums = BTreeMap::<N, Tally>::new();
        for (name, tally) in self.0.iter().filter_map(|(key, tally)| Some((name(key)?, tally))) {
            *sums.entry(name).or_default() += tally;
        }
        sums
    }

    pub fn by_company(&self) -> BTreeMap<&str, Tally> {
        self.sum_by(|key| Some(key.company.as_str()))
    }

    /// By company and group.
    pub fn by_group(&self) -> BTreeMap<(&str, &str), Tally> {
        self.sum_by(|key| Some((key.company.as_str(), key.group.as_str())))
    }

    pub fn by_provider(&self) -> BTreeMap<&str, Tally> {
        self.sum_by(|key| Some(key.provider.as_str()).filter(|name| !name.is_empty()))
    }

    pub fn total(&self) -> Tally {
        self.sum_by(|_| Some(())).remove(&()).unwrap_or_default()
    }
}

impl Tally {
    pub fn add(&mut self, fact: &Fact, at: Millis) {
        match fact {
            Fact::Request(request) => self.requests.add(request, at),
            Fact::Tasks(tasks) => {
                self.tasks.add(tasks);
                self.requests.saved += tasks.requests_saved;
                self.requests.tokens_saved += tasks.tokens_saved;
                self.requests.savings.usd += tasks.savings_usd;
            }
            Fact::Job { .. } | Fact::ToolCalls(_) | Fact::Snapshot(_) => {}
        }
    }
}

impl RequestTally {
    pub fn total(&self) -> u64 {
        (self.replied + self.throttled + self.failed + self.abandoned).0
    }

    pub fn add(&mut self, request: &Request, at: Millis) {
        let last = match request {
            Request { is_apart: true, .. } => Some(&mut self.apart_at),
            Request { tasks: 2.., has_system: true, .. } => Some(&mut self.instructed_batch_at),
            Request { tasks: 2.., .. } => Some(&mut self.bare_batch_at),
            _ => None,
        };
        last.into_iter().for_each(|last| *last = at.max(*last));
        match request.outcome {
            RequestOutcome::Replied => {
                self.replied += 1;
                // The cheaper tiers are slow by agreement.
                if request.tier.is_standard() {
                    self.latency.add(request.latency_ms);
                }
            }
            RequestOutcome::Throttled => self.throttled += 1,
            RequestOutcome::Failed => self.failed += 1,
            RequestOutcome::Abandoned => self.abandoned += 1,
        }
        self.tasks += u64::from(request.tasks);
        self.capacity += u64::from(request.capacity);
        self.retried += u64::from(request.retried);
        self.reported_tokens += request.reported_tokens;
        self.unreported_tokens += request.unreported_tokens;
        self.tokens_saved += request.tokens_saved;
        self.saved += request.requests_saved;
        self.tier_savings_usd += request.tier_savings_usd.unwrap_or(0.0);

        let used_tokens = request.reported_tokens > 0 || request.unreported_tokens > 0;
        self.cost.add(request.cost_usd, used_tokens);
        self.savings.add(request.savings_usd, used_tokens || request.tokens_saved != 0.0);
    }
}

impl TaskTally {
    pub fn total(&self) -> u64 {
        self.done.0.saturating_add(self.still_failed())
    }

    pub fn still_failed(&self) -> u64 {
        (self.failed - self.reopened).0
    }

    pub fn add(&mut self, tasks: &Tasks) {
        self.done += u64::from(tasks.done);
        self.failed += u64::from(tasks.failed);
        self.reopened += u64::from(tasks.reopened);
        self.expired += u64::from(tasks.expired);
        self.batched += u64::from(tasks.batched);
        tasks.durations_ms.iter().for_each(|span| self.durations.add(*span));
        tasks.waits_ms.iter().for_each(|span| self.waits.add(*span));
        self.audited += u64::from(tasks.audited);
        self.stood += u64::from(tasks.stood);
        self.deduplicated += u64::from(tasks.deduplicated);
        self.dedupe_tokens += tasks.dedupe_tokens;
        self.dedupe_usd += tasks.dedupe_usd;
        self.cheaper += tasks.cheaper;
        self.classifier += tasks.classifier;
    }
}

impl Money {
    /// `None` unless every token has a price: part of a sum would pass for all of it.
    pub fn usd(&self) -> Option<f64> {
        (self.priced && !self.incomplete).then_some(self.usd)
    }

    fn add(&mut self, usd: Option<f64>, for_tokens: bool) {
        self.usd += usd.unwrap_or_default();
        self.priced |= usd.is_some();
        self.incomplete |= usd.is_none() && for_tokens;
    }
}

impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        self.requests += &other.requests;
        self.tasks += &other.tasks;
    }
}

impl AddAssign<&Self> for RequestTally {
    fn add_assign(&mut self, other: &Self) {
        self.replied += other.replied;
        self.throttled += other.throttled;
        self.failed += other.failed;
        self.abandoned += other.abandoned;
        self.tasks += other.tasks;
        self.capacity += other.capacity;
        self.retried += other.retried;
        self.latency += &other.latency;
        self.reported_tokens += other.reported_tokens;
        self.unreported_tokens += other.unreported_tokens;
        self.tokens_saved += other.tokens_saved;
        self.saved += other.saved;
        self.cost += &other.cost;
        self.savings += &other.savings;
        self.tier_savings_usd += other.tier_savings_usd;
        self.bare_batch_at = self.bare_batch_at.max(other.bare_batch_at);
        self.instructed_batch_at = self.instructed_batch_at.max(other.instructed_batch_at);
        self.apart_at = self.apart_at.max(other.apart_at);
    }
}

impl AddAssign<&Self> for TaskTally {
    fn add_assign(&mut self, other: &Self) {
        self.done += other.done;
        self.failed += other.failed;
        self.reopened += other.reopened;
        self.expired += other.expired;
        self.batched += other.batched;
        self.durations += &other.durations;
        self.waits += &other.waits;
        self.audited += other.audited;
        self.stood += other.stood;
        self.deduplicated += other.deduplicated;
        self.dedupe_tokens += other.dedupe_tokens;
        self.dedupe_usd += other.dedupe_usd;
        self.cheaper += other.cheaper;
        self.classifier += other.classifier;
    }
}

impl AddAssign<&Self> for Money {
    fn add_assign(&mut self, other: &Self) {
        self.usd += other.usd;
        self.priced |= other.priced;
        self.incomplete |= other.incomplete;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tally(facts: &[Fact]) -> Tally {
        let mut tally = Tally::default();
        facts.iter().for_each(|fact| tally.add(fact, 0));
        tally
    }

    #[test]
    fn merging_loses_no_field() {
        let request = |outcome| {
            json!({"type": "request", "outcome": outcome, "tasks": 1, "capacity": 2, "retried": 3,
                   "latency_ms": 4, "reported_tokens": 5, "unreported_tokens": 6,
                   "tokens_saved": 7.5, "requests_saved": -8, "cost_usd": 0.5})
        };
        let tasks = json!({"type": "tasks", "done": 1, "failed": 2, "batched": 3,
                           "durations_ms": [4], "waits_ms": [5], "audited": 6, "stood": 7,
                           "deduplicated": 8, "dedupe_tokens": 9.5, "dedupe_usd": 0.25});
        let requests = ["replied", "throttled", "failed", "abandoned"].map(request);
        let facts = requests.into_iter().chain([tasks]).map(serde_json::from_value);
        let facts: Vec<Fact> = facts.collect::<Result<_, _>>().unwrap();

        let mut merged = Tally::default();
        merged += &tally(&facts);
        assert_eq!(merged, tally(&facts));
    }

    #[test]
    fn money_is_known_only_if_every_token_has_a_price() {
        let request = |reported_tokens, cost_usd| {
            Fact::Request(Request { reported_tokens, cost_usd, ..Request::default() })
        };
        let cost = |facts: &[Fact]| tally(facts).requests.cost.usd();
        assert_eq!(cost(&[]), None);
        assert_eq!(cost(&[request(9, Some(0.5)), request(0, None)]), Some(0.5));
        assert_eq!(cost(&[request(9, Some(0.5)), request(1, None)]), None);
    }
}
