//! Balances that refill with time: our own, and our picture of the provider's.

use llm_batcher_base::time::{HOUR, Millis, SECOND};
use serde::{Deserialize, Serialize};

use super::{HEADROOM, JITTER, MeterReport};

/// How much a bucket holds and how fast it refills, with our safety margins taken off.
#[derive(Debug, Clone, Copy)]
pub(super) struct Shape {
    pub capacity: f64,
    /// Per millisecond.
    pub rate: f64,
}

impl Shape {
    pub fn new(burst: f64, per_second: f64) -> Self {
        let rate = per_second / SECOND as f64;
        let margin = (rate * JITTER as f64).min(burst / 2.0);
        Self { capacity: (burst - margin).max(1.0), rate: rate * HEADROOM }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Bucket {
    pub balance: f64,
    pub at: Millis,
}

impl Bucket {
    pub fn full(shape: Shape, now: Millis) -> Self {
        Self { balance: shape.capacity, at: now }
    }

    /// When refilling started or starts. A clock that was set back must not stall the bucket.
    fn start(self, now: Millis) -> Millis {
        if self.at > now + SECOND { now } else { self.at }
    }

    pub fn level(self, shape: Shape, now: Millis) -> f64 {
        (self.balance + shape.rate * (now - self.at).max(0) as f64).min(shape.capacity)
    }

    pub fn take(&mut self, amount: f64, shape: Shape, now: Millis) {
        *self = Self { balance: self.level(shape, now) - amount, at: self.start(now).max(now) };
    }

    /// Holds no more than a full bucket would that `amount` had just been taken from.
    pub fn leave_room(&mut self, amount: f64, shape: Shape, now: Millis) {
        self.take((self.level(shape, now) + amount - shape.capacity).max(0.0), shape, now);
    }

    pub fn holds_at(self, need: f64, shape: Shape, now: Millis) -> Millis {
        let missing = need - self.level(shape, now);
        if missing <= 1e-9 || self.start(now) != self.at {
            return now;
        }
        self.at.max(now) + (missing / shape.rate).ceil().min(HOUR as f64) as Millis
    }
}

/// Our picture of one of the provider's own meters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ReportedLimit {
    pub limit: Option<f64>,
    pub rate: Option<f64>,
    pub resets_at: Millis,
    pub bucket: Bucket,
    /// When the request left that this is known from. Replies overtake each other.
    pub as_of: Millis,
}

/// Stands for a limit that the provider did not name. JSON cannot store infinity.
const BOUNDLESS: f64 = 1e15;

impl ReportedLimit {
    /// `since` is what has been spent after the request that `report` came with.
    pub fn read(
        before: Option<Self>,
        report: &MeterReport,
        sent: Millis,
        since: f64,
        now: Millis,
    ) -> Self {
        let known = before.unwrap_or_default();
        let rate = report.rate.or(known.rate.filter(|_| report.resets_at.is_none()));
        let mut reported = Self {
            limit: report.limit.or(known.limit),
            rate,
            // With no word on refills, the only way to learn more is to ask again soon.
            resets_at: report.resets_at.unwrap_or(if rate.is_some() { 0 } else { now + SECOND }),
            bucket: Bucket::default(),
            as_of: sent,
        };
        let shape = reported.shape();
        let ours = before.map_or(shape.capacity, |before| before.bucket.level(shape, now));
        let theirs = report.remaining.map(|remaining| {
            remaining - (since - shape.rate * (now - sent).max(0) as f64).max(0.0)
        });
        let balance = match theirs {
            Some(theirs) if rate.is_some() => theirs.min(ours),
            Some(theirs) => theirs,
            None => ours,
        };
        reported.bucket = Bucket { balance, at: now };
        reported
    }

    pub fn shape(self) -> Shape {
        Shape::new(self.limit.unwrap_or(BOUNDLESS), self.rate.unwrap_or(0.0))
    }

    /// Whether the provider has put any number to this meter.
    pub fn is_bounded(self, now: Millis) -> bool {
        self.current(now).bucket.balance < BOUNDLESS / 2.0
    }

    /// The picture at `now`, with refills and a reset that has come applied.
    pub fn current(mut self, now: Millis) -> Self {
        let shape = self.shape();
        if self.rate.is_none() && self.resets_at <= now {
            (self.bucket, self.resets_at) = (Bucket::full(shape, now), now + SECOND);
        }
        self.bucket.take(0.0, shape, now);
        self
    }

    pub fn holds_at(self, need: f64, now: Millis) -> Millis {
        let reported = self.current(now);
        match reported.rate {
            Some(_) => {
                reported.bucket.holds_at(need, reported.shape(), now).max(reported.resets_at)
            }
            None if reported.bucket.balance >= need => now,
            None => reported.resets_at,
        }
    }
}
