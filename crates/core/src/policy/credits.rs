//! The credits of one provider account: what may be sent now, and if nothing, when.
//!
//! A request goes through [`Credits::wait_for`], [`Credits::reserve`], any number of
//! [`Credits::observe`], then [`Credits::settle`]. The state is stored, so that every process that
//! uses the account draws on the same balance.

mod allowance;
mod bucket;

use std::collections::BTreeMap;
use std::fmt;

use super::backoff::Backoff;
pub use allowance::Allowance;

use bucket::{Bucket, ReportedLimit, Shape};
use llm_batcher_base::snapshot::Balance;
use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

/// We refill a little slower than the provider, so that drift works in our favour.
const HEADROOM: f64 = 0.985;
/// How much later than its neighbours a request may arrive without overdrawing the provider.
const JITTER: Millis = 200;
/// The gap between requests while the limits are unknown: time for a refusal to come back.
const PROBE_GAP: Millis = 50;
/// The share of a second's requests that a newly learnt pace starts with. The rest is the margin
/// that [`JITTER`] takes off every bucket.
const FIRST_BURST: f64 = 1.0 - JITTER as f64 / SECOND as f64;
/// After this long without a request, an account's limits may have changed.
const STALE_AFTER: Millis = HOUR;
/// The pause after a 429 that names none doubles from the first of these up to the second, a
/// minute being the window of most limits.
pub const PAUSES: Backoff = Backoff { first: SECOND / 2, factor: 2.0, longest: MINUTE };
/// What one credit of the `llm-batch` protocol buys.
pub const CHARACTERS_PER_CREDIT: u32 = 4_000;

/// Something that providers ration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Meter {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
    /// The credits of the `llm-batch` protocol.
    Credits,
}

impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requests => "request",
            Self::Tokens => "token",
            Self::InputTokens => "input token",
            Self::OutputTokens => "output token",
            Self::Credits => "credit",
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RateCost {
    pub requests: f64,
    pub input: f64,
    pub output: f64,
    pub credits: f64,
}

impl RateCost {
    pub fn on(self, meter: Meter) -> f64 {
        match meter {
            Meter::Requests => self.requests,
            Meter::Tokens => self.input + self.output,
            Meter::InputTokens => self.input,
            Meter::OutputTokens => self.output,
            Meter::Credits => self.credits,
        }
    }

    fn plus(self, times: f64, other: Self) -> Self {
        Self {
            requests: self.requests + times * other.requests,
            input: self.input + times * other.input,
            output: self.output + times * other.output,
            credits: self.credits + times * other.credits,
        }
    }
}

/// The limits in the configuration.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub requests_per_minute: Option<f64>,
    pub tokens_per_minute: Option<f64>,
}

/// What a provider said about one meter.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct MeterReport {
    pub limit: Option<f64>,
    pub remaining: Option<f64>,
    /// Refill per second. Without it, the balance stands still until `resets_at`.
    pub rate: Option<f64>,
    /// When the balance is whole again; or with a `rate`, when it starts to refill.
    pub resets_at: Option<Millis>,
}

pub type Report = BTreeMap<Meter, MeterReport>;

/// Proof of a reservation. It dates the provider's report on that request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub cost: RateCost,
    pub at: Millis,
    spent: RateCost,
}

impl Ticket {
    /// For a request that the rate limits do not count.
    pub fn unreserved(cost: RateCost, at: Millis) -> Self {
        Self { cost, at, spent: RateCost::default() }
    }

    /// Whether a request that leaves only `now` has used up its share of the margin for delays.
    pub fn is_late(&self, now: Millis) -> bool {
        now - self.at > JITTER / 2
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Wait {
    pub until: Millis,
    pub cause: Cause,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    Throttled,
    LimitsUnknown,
    Limit(Meter),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Credits {
    /// Requests a second at a time, and configured tokens a minute at a time.
    own: BTreeMap<Meter, Bucket>,
    #[serde(rename = "said")]
    reported: BTreeMap<Meter, ReportedLimit>,
    /// Everything ever reserved, less refunds.
    spent: RateCost,
    last_sent: Millis,
    /// About how many requests had left in the minute before that.
    lately: f64,
    /// The provider has accepted a request since it was last idle or throttling.
    heard: bool,
    paused_at: Millis,
    paused_until: Millis,
    throttles: u32,
}

impl Credits {
    /// Why `cost` cannot be spent now, after leaving as much again for each of `ahead` others.
    pub fn wait_for(&self, quota: Quota, cost: RateCost, ahead: u32, now: Millis) -> Option<Wait> {
        let need = |meter, shape: Shape| {
            // What is larger than the bucket goes when the bucket is full, and leaves a debt.
            cost.on(meter).min(shape.capacity) + f64::from(ahead) * cost.on(meter)
        };
        let own = self.shapes(quota).map(|(meter, shape)| {
            let bucket = self.own.get(&meter).copied().unwrap_or_else(|| Bucket::full(shape, now));
            (bucket.holds_at(need(meter, shape), shape, now), Cause::Limit(meter))
        });
        let reported = self.reported.iter().map(|(&meter, reported)| {
            (reported.holds_at(need(meter, reported.shape()), now), Cause::Limit(meter))
        });
        let probe = (!self.knows_limits(now))
            .then_some((self.last_sent.min(now) + PROBE_GAP, Cause::LimitsUnknown));
        own.chain(reported)
            .chain(probe)
            .chain([(self.paused_until, Cause::Throttled)])
            .filter(|(until, _)| *until > now)
            .max_by_key(|(until, _)| *until)
            .map(|(until, cause)| Wait { until, cause })
    }

    pub fn reserve(&mut self, quota: Quota, cost: RateCost, now: Millis) -> Ticket {
        let idle = now - self.last_sent;
        if idle > STALE_AFTER {
            // Stale limits could refuse work for ever.
            self.reported.clear();
            self.heard = false;
        }
        let cold = !self.own.contains_key(&Meter::Requests)
            || self.shapes(quota).any(|(meter, shape)| {
                meter == Meter::Requests && idle as f64 > 2.0 * shape.capacity / shape.rate
            });
        self.debit(quota, cost, now);
        if let Some(pace) =
            self.own.get_mut(&Meter::Requests).filter(|pace| cold && pace.balance < 0.5)
        {
            // This request must connect first, so it may arrive closer to the next than it left.
            pace.at = now + JITTER / 2;
        }
        (self.lately, self.last_sent) = (self.requests_lately(now) + 1.0, now);
        Ticket { cost, at: now, spent: self.spent }
    }

    pub fn has_limits(&self, quota: Quota) -> bool {
        self.shapes(quota).next().is_some() || !self.reported.is_empty()
    }

    /// Corrects for requests that leave only `now`, long after they were reserved. The provider's
    /// buckets were not drawn on meanwhile, so they have not refilled as ours have.
    pub fn leave_late(&mut self, quota: Quota, tickets: &[Ticket], now: Millis) {
        let cost =
            tickets.iter().fold(RateCost::default(), |sum, ticket| sum.plus(1.0, ticket.cost));
        for (meter, shape) in self.shapes(quota) {
            self.own.entry(meter).and_modify(|own| own.leave_room(cost.on(meter), shape, now));
        }
        for (&meter, reported) in &mut self.reported {
            *reported = reported.current(now);
            reported.bucket.leave_room(cost.on(meter), reported.shape(), now);
        }
    }

    /// Takes in what the provider said when it accepted the request of `ticket`.
    pub fn on_accepted(&mut self, ticket: &Ticket, report: &Report, now: Millis) {
        self.observe(ticket, report, now);
        if ticket.at > self.paused_at {
            (self.heard, self.throttles) = (true, 0);
        }
    }

    /// Replaces a reservation by what was `used`. The provider may not refund as we do, so its
    /// `report` caps the balance once more.
    pub fn settle(
        &mut self,
        quota: Quota,
        ticket: &Ticket,
        used: RateCost,
        report: &Report,
        now: Millis,
    ) {
        let correction = used.plus(-1.0, ticket.cost);
        self.debit(quota, correction, now);
        self.observe(&Ticket { spent: ticket.spent.plus(1.0, correction), ..*ticket }, report, now);
    }

    /// Undoes a reservation whose request was never sent.
    pub fn withdraw(&mut self, quota: Quota, ticket: &Ticket, now: Millis) {
        self.debit(quota, RateCost::default().plus(-1.0, ticket.cost), now);
        self.last_sent = self.last_sent.min(now - PROBE_GAP);
    }

    /// Pauses after a 429, for `delay` or else for twice as long as last time.
    pub fn throttle(&mut self, ticket: &Ticket, delay: Option<Millis>, now: Millis) {
        // Requests that were in flight together count as one refusal.
        if ticket.at > self.paused_at {
            self.throttles += 1;
            self.paused_at = now;
        }
        let backoff = PAUSES.after(self.throttles.saturating_sub(1));
        self.paused_until = self.paused_until.max(now + delay.unwrap_or(backoff));
        self.heard = false;
        if let Some(pace) = self.own.get_mut(&Meter::Requests) {
            *pace = Bucket { balance: 1.0, at: self.paused_until.min(now + SECOND) };
        }
    }

    /// Whether so many `requests` would be held up by the request limit.
    pub fn is_short_of(&self, quota: Quota, requests: usize, now: Millis) -> bool {
        self.balances(quota, now)
            .get(&Meter::Requests)
            .is_some_and(|(balance, _)| *balance < requests as f64)
    }

    /// How long the request limit takes to let so many `requests` go after a rest, if one is known.
    pub fn time_for(&self, quota: Quota, requests: f64) -> Option<Millis> {
        let (_, shape) = self.shapes(quota).find(|(meter, _)| *meter == Meter::Requests)?;
        Some(((requests - shape.capacity).max(0.0) / shape.rate) as Millis)
    }

    pub fn knows_limits(&self, now: Millis) -> bool {
        self.heard && now - self.last_sent <= STALE_AFTER
    }

    /// The most that one request may ever take of `meter`.
    pub fn ceiling(&self, quota: Quota, meter: Meter, now: Millis) -> Option<f64> {
        let reported = self.reported.get(&meter).filter(|_| now - self.last_sent <= STALE_AFTER);
        let configured = quota.tokens_per_minute.filter(|_| meter == Meter::Tokens);
        lower(configured, reported.and_then(|reported| reported.limit))
    }

    /// How long the scarcest limit takes to earn `cost`: the measure of a company's service.
    pub fn worth(&self, quota: Quota, cost: RateCost) -> f64 {
        let reported = self.reported.iter().map(|(&meter, reported)| (meter, reported.shape()));
        let spans = self.shapes(quota).chain(reported).filter(|(_, shape)| shape.rate > 0.0);
        // With no known rate only slots are scarce, and a request takes one.
        let slot = if cost.credits > 0.0 { cost.credits } else { cost.requests };
        // An absurd limit must not give infinity, which cannot be stored, nor swamp all later sums.
        let span = |(meter, shape): (Meter, Shape)| (cost.on(meter) / shape.rate).min(DAY as f64);
        spans.map(span).reduce(f64::max).unwrap_or(slot)
    }

    fn requests_lately(&self, now: Millis) -> f64 {
        self.lately * (-((now - self.last_sent).max(0) as f64) / MINUTE as f64).exp()
    }

    pub fn last_sent(&self) -> Millis {
        self.last_sent
    }

    /// What people are shown of each meter. Requests leave a second's worth at a time, but what is left
    /// of the minute is what they want to know.
    pub fn gauges(&self, quota: Quota, now: Millis) -> BTreeMap<Meter, Balance> {
        let gauge = |(meter, (balance, limit)): (Meter, (f64, Option<f64>))| {
            let reported = self.reported.get(&meter).map(|reported| reported.current(now));
            let available = match limit.filter(|_| meter == Meter::Requests) {
                Some(limit) => lower(
                    Some(limit - self.requests_lately(now)),
                    reported.map(|it| it.bucket.balance),
                ),
                None => Some(balance),
            };
            let own = self
                .shapes(quota)
                .find(|(own, _)| *own == meter)
                .map(|(_, shape)| shape.rate / HEADROOM);
            let rate = lower(own, reported.and_then(|it| it.rate).map(|rate| rate / SECOND as f64));
            let balance = Balance {
                available: available.unwrap_or(0.0).max(0.0).round() as i64,
                limit: limit.map(|limit| limit as i64),
                per_minute: rate.map(|rate| (rate * MINUTE as f64).round() as i64),
            };
            (meter, balance)
        };
        self.balances(quota, now).into_iter().map(gauge).collect()
    }

    /// The balance and limit of every meter that has one.
    fn balances(&self, quota: Quota, now: Millis) -> BTreeMap<Meter, (f64, Option<f64>)> {
        let mut balances = BTreeMap::new();
        for (&meter, reported) in &self.reported {
            balances.insert(meter, (reported.current(now).bucket.balance, reported.limit));
        }
        for (meter, shape) in self.shapes(quota) {
            let balance = self.own.get(&meter).map_or(shape.capacity, |own| own.level(shape, now));
            let limit = Some((shape.rate / HEADROOM * MINUTE as f64).round());
            let entry = balances.entry(meter).or_insert((balance, limit));
            *entry = (entry.0.min(balance), lower(entry.1, limit));
        }
        balances
    }

    pub fn pause(&self, now: Millis) -> Option<Millis> {
        (self.paused_until > now).then_some(self.paused_until - now)
    }

    fn shapes(&self, quota: Quota) -> impl Iterator<Item = (Meter, Shape)> + use<> {
        let reported = self.reported.get(&Meter::Requests).and_then(|reported| reported.limit);
        let pace = lower(quota.requests_per_minute, reported)
            .map(|limit| (Meter::Requests, Shape::new(limit / 60.0, limit / 60.0)));
        let tokens =
            quota.tokens_per_minute.map(|limit| (Meter::Tokens, Shape::new(limit, limit / 60.0)));
        pace.into_iter().chain(tokens)
    }

    fn debit(&mut self, quota: Quota, cost: RateCost, now: Millis) {
        for (meter, shape) in self.shapes(quota) {
            let bucket = self.own.entry(meter).or_insert_with(|| Bucket::full(shape, now));
            bucket.take(cost.on(meter), shape, now);
        }
        for (&meter, reported) in &mut self.reported {
            *reported = reported.current(now);
            let shape = reported.shape();
            reported.bucket.take(cost.on(meter), shape, now);
        }
        self.spent = self.spent.plus(1.0, cost);
    }

    /// Takes in what the provider said about its limits, whether or not it accepted the request.
    pub fn observe(&mut self, ticket: &Ticket, reports: &Report, now: Millis) {
        let since = self.spent.plus(-1.0, ticket.spent);
        for (&meter, report) in reports {
            let before = self.reported.get(&meter).map(|reported| reported.current(now));
            if before.is_none_or(|before| before.as_of <= ticket.at) {
                self.reported.insert(
                    meter,
                    ReportedLimit::read(before, report, ticket.at, since.on(meter), now),
                );
            }
        }
        if let Some(reported) =
            self.reported.get(&Meter::Requests).filter(|reported| reported.limit.is_some())
        {
            // A pace learnt just now has already been drawn on by the requests sent without it.
            let balance =
                reported.limit.unwrap_or_default() / 60.0 * FIRST_BURST - 1.0 - since.requests;
            self.own.entry(Meter::Requests).or_insert(Bucket { balance, at: now });
        }
    }
}

fn lower(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Millis = 1_800_000_000_000;
    const REQUEST: RateCost = RateCost { requests: 1.0, input: 100.0, output: 0.0, credits: 0.0 };

    /// When each of `count` requests leaves, if each is answered at once with `report`.
    fn departures(quota: Quota, cost: RateCost, report: &Report, count: usize) -> Vec<Millis> {
        let (mut credits, mut now) = (Credits::default(), START);
        let mut depart = || {
            while let Some(wait) = credits.wait_for(quota, cost, 0, now) {
                now = wait.until;
            }
            let ticket = credits.reserve(quota, cost, now);
            credits.on_accepted(&ticket, report, now);
            now - START
        };
        (0..count).map(|_| depart()).collect()
    }

    #[test]
    fn a_minutes_requests_are_paced_not_burst() {
        let quota = Quota { requests_per_minute: Some(120.0), ..Quota::default() };
        let times = departures(quota, REQUEST, &Report::new(), 121);
        assert!(times[2] >= 500, "{times:?}");
        assert!((60_000..=62_000).contains(&times[120]), "{times:?}");
    }

    #[test]
    fn the_lower_of_the_configured_and_the_reported_limit_applies() {
        let quota = Quota { requests_per_minute: Some(6_000.0), ..Quota::default() };
        let report = MeterReport { limit: Some(60.0), rate: Some(1.0), ..MeterReport::default() };
        let times = departures(quota, REQUEST, &[(Meter::Requests, report)].into(), 11);
        assert!(times[10] >= 9_000, "{times:?}");
    }

    #[test]
    fn an_empty_window_is_waited_out() {
        let report = MeterReport {
            remaining: Some(0.0),
            resets_at: Some(START + 2_000),
            ..MeterReport::default()
        };
        let times = departures(Quota::default(), REQUEST, &[(Meter::Tokens, report)].into(), 2);
        assert_eq!(times, [0, 2_000]);
    }

    #[test]
    fn a_cost_above_the_bucket_goes_when_it_is_full() {
        let report = MeterReport { limit: Some(10.0), rate: Some(10.0), ..MeterReport::default() };
        let cost = RateCost { credits: 30.0, ..REQUEST };
        let times = departures(Quota::default(), cost, &[(Meter::Credits, report)].into(), 3);
        assert!((3_000..3_100).contains(&(times[2] - times[1])), "{times:?}");
    }

    #[test]
    fn unused_output_is_refunded_but_never_above_what_the_provider_has_left() {
        let quota = Quota { tokens_per_minute: Some(6_000.0), ..Quota::default() };
        let large = RateCost { output: 4_000.0, ..REQUEST };
        let report =
            MeterReport { remaining: Some(1_900.0), rate: Some(100.0), ..MeterReport::default() };
        for (report, waits) in [(Report::new(), false), ([(Meter::Tokens, report)].into(), true)] {
            let mut credits = Credits::default();
            let ticket = credits.reserve(quota, large, START);
            credits.on_accepted(&ticket, &report, START);
            credits.settle(quota, &ticket, REQUEST, &report, START);
            assert_eq!(credits.wait_for(quota, large, 0, START).is_some(), waits);
        }
    }

    #[test]
    fn pauses_double_once_for_requests_refused_together() {
        let mut credits = Credits::default();
        let tickets = [0, 1].map(|_| credits.reserve(Quota::default(), REQUEST, START));
        tickets.iter().for_each(|ticket| credits.throttle(ticket, None, START + 10));
        assert_eq!(credits.pause(START + 10), Some(500));

        let ticket = credits.reserve(Quota::default(), REQUEST, START + 600);
        credits.throttle(&ticket, None, START + 610);
        assert_eq!(credits.pause(START + 610), Some(1_000));
    }

    #[test]
    fn a_burst_that_leaves_late_is_not_followed_by_another() {
        let quota = Quota { requests_per_minute: Some(1_200.0), ..Quota::default() };
        for delay in [150, 400, 5_000] {
            let mut credits = Credits::default();
            let first = credits.reserve(quota, REQUEST, START - MINUTE);
            credits.on_accepted(&first, &Report::new(), START - MINUTE);
            let burst = |credits: &mut Credits, now| {
                let next = || {
                    let may_go = credits.wait_for(quota, REQUEST, 0, now).is_none();
                    may_go.then(|| credits.reserve(quota, REQUEST, now))
                };
                std::iter::from_fn(next).collect::<Vec<_>>()
            };
            let late = burst(&mut credits, START);
            assert!(late.len() == 16 && late[0].is_late(START + delay));
            credits.leave_late(quota, &late, START + delay);
            assert_eq!(burst(&mut credits, START + delay).len(), 0);
            assert_eq!(burst(&mut credits, START + delay + 510).len(), 10);
        }
    }

    #[test]
    fn a_clock_set_back_stalls_nothing() {
        let quota = Quota { requests_per_minute: Some(60.0), ..Quota::default() };
        let mut credits = Credits::default();
        let ticket = credits.reserve(quota, REQUEST, START);
        credits.on_accepted(&ticket, &Report::new(), START);
        assert_eq!(credits.wait_for(quota, REQUEST, 0, START - HOUR), None);
    }
}
