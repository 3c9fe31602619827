//! The health report: how work has flowed over a timeframe, and how things stand now.

use std::collections::BTreeMap;

use llm_batcher_base::snapshot::{Budget, Provider, Queue, Schedule};
use llm_batcher_base::time::Millis;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::alerts::{self, Alert, Evidence, Severity};
use crate::histogram::Histogram;
use crate::metrics::{Figure, percent};
use crate::tally::{Breakdown, RequestTally};

/// Of each list, so that the report fits in a tool's result.
const LIST_BYTES: usize = 8_000;

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Health {
    /// `ok`, or the severity of the gravest alert.
    status: &'static str,
    alerts: Vec<Alert>,
    task_count: u64,
    tasks_failed: u64,
    queue_wait_ms: Option<Spread>,
    task_duration_ms: Option<Spread>,
    #[serde(flatten)]
    traffic: Traffic,
    /// What follows is from the snapshot, except for each provider's traffic.
    snapshot: Option<Freshness>,
    queue_depth: u64,
    queues: Vec<Queue>,
    providers: Vec<ProviderHealth>,
    budgets: Vec<Budget>,
    schedules: Vec<Schedule>,
    /// How many entries each list has lost to its limit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    omitted: BTreeMap<&'static str, usize>,
}

#[derive(Debug, Serialize)]
struct Freshness {
    age_ms: Millis,
    stale: bool,
}

#[derive(Debug, Serialize)]
struct Spread {
    avg: u64,
    p50: u64,
    p95: u64,
    p99: u64,
    max: u64,
}

/// Rates and the fill run from 0 to 100.
#[derive(Debug, Serialize)]
struct Traffic {
    requests_total: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    latency_ms: Option<Spread>,
    avg_batch_size: Figure,
    batch_fill: Figure,
    retries: u64,
    retry_rate: Figure,
    error_rate: Figure,
    throttled: u64,
    throttle_rate: Figure,
}

#[derive(Debug, Serialize)]
struct ProviderHealth {
    #[serde(flatten)]
    state: Provider,
    #[serde(flatten)]
    traffic: Traffic,
}

impl Health {
    /// Figures cover `period`. Alerts rest on `evidence` alone, so they are about now.
    pub fn new(period: &Breakdown, evidence: Evidence) -> Self {
        let (alerts, total) = (alerts::raise(&evidence), period.total());
        let freshness = (evidence.present.as_ref())
            .map(|present| Freshness { age_ms: present.age_ms, stale: present.stale });
        let snapshot = evidence.present.unwrap_or_default().snapshot;
        let mut omitted = BTreeMap::new();
        Self {
            status: match alerts.first().map(|alert| alert.severity) {
                Some(Severity::Error) => "error",
                Some(Severity::Warning) => "warning",
                None => "ok",
            },
            alerts: limit("alerts", alerts, &mut omitted),
            task_count: total.tasks.total(),
            tasks_failed: total.tasks.still_failed(),
            queue_wait_ms: Spread::of(&total.tasks.waits),
            task_duration_ms: Spread::of(&total.tasks.durations),
            traffic: Traffic::new(&total.requests),
            snapshot: freshness,
            queue_depth: snapshot.pending,
            queues: limit("queues", snapshot.queues, &mut omitted),
            providers: limit("providers", providers(snapshot.providers, period), &mut omitted),
            budgets: limit("budgets", snapshot.budgets, &mut omitted),
            schedules: limit("schedules", snapshot.schedules.unwrap_or_default(), &mut omitted),
            omitted,
        }
    }
}

/// Those that are configured now, then any others that had traffic.
fn providers(mut known: Vec<Provider>, period: &Breakdown) -> Vec<ProviderHealth> {
    let mut tallies = period.by_provider();
    for name in tallies.keys() {
        if known.iter().all(|provider| provider.name != *name) {
            known.push(Provider { name: (*name).into(), ..Provider::default() });
        }
    }
    let with_traffic = |state: Provider| {
        let tally = tallies.remove(state.name.as_str()).unwrap_or_default();
        ProviderHealth { state, traffic: Traffic::new(&tally.requests) }
    };
    known.into_iter().map(with_traffic).collect()
}

fn limit<T: Serialize>(
    name: &'static str,
    mut list: Vec<T>,
    omitted: &mut BTreeMap<&'static str, usize>,
) -> Vec<T> {
    let mut used = 0;
    let overflows = |entry: &T| {
        used += serde_json::json!(entry).to_string().len();
        used > LIST_BYTES
    };
    if let Some(kept) = list.iter().position(overflows) {
        omitted.insert(name, list.drain(kept..).count());
    }
    list
}

impl Spread {
    fn of(histogram: &Histogram) -> Option<Self> {
        (histogram.count() > 0).then(|| Self {
            avg: histogram.mean().round() as u64,
            p50: histogram.percentile(50),
            p95: histogram.percentile(95),
            p99: histogram.percentile(99),
            max: histogram.max(),
        })
    }
}

impl Traffic {
    fn new(requests: &RequestTally) -> Self {
        let (total, carried) = (requests.total(), requests.tasks.0);
        Self {
            requests_total: total,
            latency_ms: Spread::of(&requests.latency),
            avg_batch_size: Figure((100.0 * carried as f64 / total.max(1) as f64).round() / 100.0),
            batch_fill: percent(carried, requests.capacity.0),
            retries: requests.retried.0,
            retry_rate: percent(requests.retried.0, carried),
            error_rate: percent(requests.failed.0, total),
            throttled: requests.throttled.0,
            throttle_rate: percent(requests.throttled.0, total),
        }
    }
}
