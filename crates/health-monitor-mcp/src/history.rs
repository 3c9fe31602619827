//! Savings and requests over time, and each group's share of them.

use std::collections::BTreeMap;

use llm_batcher_base::time::Millis;
use serde::Serialize;

use crate::metrics::Metrics;
use crate::tally::{Breakdown, Tally};

/// Tallies by the start of their bucket. Buckets in which nothing happened are missing.
#[derive(Debug)]
pub struct Series {
    pub from: Millis,
    pub until: Millis,
    pub step_ms: Millis,
    pub tallies: BTreeMap<Millis, Tally>,
}

#[derive(Debug, Serialize)]
pub struct History {
    step_ms: Millis,
    points: Vec<Point>,
    groups: Vec<Group>,
}

#[derive(Debug, Serialize)]
struct Point {
    at: Millis,
    task_count: u64,
    requests_total: u64,
    requests_saved: i64,
    tokens_saved_via_batching: i64,
}

#[derive(Debug, Serialize)]
struct Group {
    company: String,
    /// Empty for the tasks without a group.
    group: String,
    #[serde(flatten)]
    metrics: Metrics,
}

impl History {
    pub fn new(mut series: Series, period: &Breakdown) -> Self {
        let point = |at| {
            let Tally { requests, tasks } = series.tallies.remove(&at).unwrap_or_default();
            Point {
                at,
                task_count: tasks.total(),
                requests_total: requests.total(),
                requests_saved: requests.saved.0,
                tokens_saved_via_batching: requests.tokens_saved.round() as i64,
            }
        };
        let group = |((company, group), tally): ((&str, &str), Tally)| Group {
            company: company.into(),
            group: group.into(),
            metrics: Metrics::new(&tally),
        };
        let starts = (series.from..=series.until).step_by(series.step_ms as usize);
        Self {
            step_ms: series.step_ms,
            points: starts.map(point).collect(),
            groups: period.by_group().into_iter().map(group).collect(),
        }
    }
}
