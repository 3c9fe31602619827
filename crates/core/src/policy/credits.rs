//! The credits of one provider account: what may be sent now, and if nothing, when.
//!
//! A request goes through [`Credits::wait_for`], [`Credits::reserve`], any number of
//! [`Credits::hear`], then [`Credits::settle`]. The state is stored, so that every process that
//! uses the account draws on the same balance.

mod allowance;
mod bucket;

use std::collections::BTreeMap;
use std::fmt;

pub use allowance::Allowance;
use bucket::{Bucket, Said, Shape};
use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

/// We refill a little slower than the provider, so that drift works in our favour.
const HEADROOM: f64 = 0.985;
/// How much later than its neighbours a request may arrive without overdrawing the provider.
const JITTER: Millis = 200;
/// The gap between requests while the limits are unknown: time for a refusal to come back.
const FEELER_GAP: Millis = 50;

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
pub struct Cost {
    pub requests: f64,
    pub input: f64,
    pub output: f64,
    pub credits: f64,
}

impl Cost {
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
#[derive(Debug, Clone, Copy, Default)]
pub struct Quota {
    pub requests_per_minute: Option<f64>,
    pub tokens_per_minute: Option<f64>,
}

/// What a provider said about one meter.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub limit: Option<f64>,
    pub remaining: Option<f64>,
    /// Refill per second. Without it, the balance stands still until `resets_at`.
    pub rate: Option<f64>,
    /// When the balance is whole again; or with a `rate`, when it starts to refill.
    pub resets_at: Option<Millis>,
}

pub type Report = BTreeMap<Meter, Reading>;

/// Proof of a reservation. It dates the provider's report on that request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub cost: Cost,
    pub at: Millis,
    spent: Cost,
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
    said: BTreeMap<Meter, Said>,
    /// Everything ever reserved, less refunds.
    spent: Cost,
    last_sent: Millis,
    /// The provider has accepted a request since it was last idle or throttling.
    heard: bool,
    paused_at: Millis,
    paused_until: Millis,
    throttles: u32,
}

impl Credits {
    /// Why `cost` cannot be spent now, after leaving as much again for each of `ahead` others.
    pub fn wait_for(&self, quota: Quota, cost: Cost, ahead: u32, now: Millis) -> Option<Wait> {
        let need = |meter, shape: Shape| {
            // What is larger than the bucket goes when the bucket is full, and leaves a debt.
            cost.on(meter).min(shape.capacity) + f64::from(ahead) * cost.on(meter)
        };
        let own = self.shapes(quota).map(|(meter, shape)| {
            let bucket = self.own.get(&meter).copied().unwrap_or_else(|| Bucket::full(shape, now));
            (bucket.holds_at(need(meter, shape), shape, now), Cause::Limit(meter))
        });
        let said = self.said.iter().map(|(&meter, said)| {
            (said.holds_at(need(meter, said.shape()), now), Cause::Limit(meter))
        });
        let feeler = (!self.has_heard(now))
            .then_some((self.last_sent.min(now) + FEELER_GAP, Cause::LimitsUnknown));
        own.chain(said)
            .chain(feeler)
            .chain([(self.paused_until, Cause::Throttled)])
            .filter(|(until, _)| *until > now)
            .max_by_key(|(until, _)| *until)
            .map(|(until, cause)| Wait { until, cause })
    }

    pub fn reserve(&mut self, quota: Quota, cost: Cost, now: Millis) -> Ticket {
        let idle = now - self.last_sent;
        if idle > HOUR {
            // The account's limits may have changed, and stale ones could refuse work for ever.
            self.said.clear();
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
        self.last_sent = now;
        Ticket { cost, at: now, spent: self.spent }
    }

    /// Takes in what the provider said when it accepted the request of `ticket`.
    pub fn hear(&mut self, ticket: &Ticket, report: &Report, now: Millis) {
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
        used: Cost,
        report: &Report,
        now: Millis,
    ) {
        let correction = used.plus(-1.0, ticket.cost);
        self.debit(quota, correction, now);
        self.observe(&Ticket { spent: ticket.spent.plus(1.0, correction), ..*ticket }, report, now);
    }

    /// Undoes a reservation whose request was never sent.
    pub fn withdraw(&mut self, quota: Quota, ticket: &Ticket, now: Millis) {
        self.debit(quota, Cost::default().plus(-1.0, ticket.cost), now);
        self.last_sent = self.last_sent.min(now - FEELER_GAP);
    }

    /// Pauses after a 429, for `delay` or else for twice as long as last time.
    pub fn throttle(&mut self, ticket: &Ticket, delay: Option<Millis>, now: Millis) {
        // Requests that were in flight together count as one refusal.
        if ticket.at > self.paused_at {
            self.throttles += 1;
            self.paused_at = now;
        }
        let backoff = ((SECOND / 4) << self.throttles.min(8)).min(MINUTE);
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

    pub fn has_heard(&self, now: Millis) -> bool {
        self.heard && now - self.last_sent <= HOUR
    }

    /// The most that one request may ever take of `meter`.
    pub fn ceiling(&self, quota: Quota, meter: Meter, now: Millis) -> Option<f64> {
        let said = self.said.get(&meter).filter(|_| now - self.last_sent <= HOUR);
        let configured = quota.tokens_per_minute.filter(|_| meter == Meter::Tokens);
        lower(configured, said.and_then(|said| said.limit))
    }

    /// How long the scarcest limit takes to earn `cost`: the measure of a company's service.
    pub fn worth(&self, quota: Quota, cost: Cost) -> f64 {
        let said = self.said.iter().map(|(&meter, said)| (meter, said.shape()));
        let spans = self.shapes(quota).chain(said).filter(|(_, shape)| shape.rate > 0.0);
        // With no known rate only slots are scarce, and a request takes one.
        let slot = if cost.credits > 0.0 { cost.credits } else { cost.requests };
        // An absurd limit must not give infinity, which cannot be stored, nor swamp all later sums.
        let span = |(meter, shape): (Meter, Shape)| (cost.on(meter) / shape.rate).min(DAY as f64);
        spans.map(span).reduce(f64::max).unwrap_or(slot)
    }

    /// The balance and limit of every meter that has one.
    pub fn balances(&self, quota: Quota, now: Millis) -> BTreeMap<Meter, (f64, Option<f64>)> {
        let mut balances = BTreeMap::new();
        for (&meter, said) in &self.said {
            balances.insert(meter, (said.current(now).bucket.balance, said.limit));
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
        let said = self.said.get(&Meter::Requests).and_then(|said| said.limit);
        let pace = lower(quota.requests_per_minute, said)
            .map(|limit| (Meter::Requests, Shape::new(limit / 60.0, limit / 60.0)));
        let tokens =
            quota.tokens_per_minute.map(|limit| (Meter::Tokens, Shape::new(limit, limit / 60.0)));
        pace.into_iter().chain(tokens)
    }

    fn debit(&mut self, quota: Quota, cost: Cost, now: Millis) {
        for (meter, shape) in self.shapes(quota) {
            let bucket = self.own.entry(meter).or_insert_with(|| Bucket::full(shape, now));
            bucket.take(cost.on(meter), shape, now);
        }
        for (&meter, said) in &mut self.said {
            *said = said.current(now);
            let shape = said.shape();
            said.bucket.take(cost.on(meter), shape, now);
        }
        self.spent = self.spent.plus(1.0, cost);
    }

    /// Takes in what the provider said about its limits, whether or not it accepted the request.
    pub fn observe(&mut self, ticket: &Ticket, report: &Report, now: Millis) {
        let since = self.spent.plus(-1.0, ticket.spent);
        for (&meter, reading) in report {
            let before = self.said.get(&meter).map(|said| said.current(now));
            if before.is_none_or(|before| before.as_of <= ticket.at) {
                self.said
                    .insert(meter, Said::read(before, reading, ticket.at, since.on(meter), now));
            }
        }
        if let Some(said) = self.said.get(&Meter::Requests).filter(|said| said.limit.is_some()) {
            // A pace learnt just now has already been drawn on by the requests sent without it.
            let balance = said.limit.unwrap_or_default() / 60.0 * 0.8 - 1.0 - since.requests;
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
    const REQUEST: Cost = Cost { requests: 1.0, input: 100.0, output: 0.0, credits: 0.0 };

    /// When each of `count` requests leaves, if each is answered at once with `report`.
    fn departures(quota: Quota, cost: Cost, report: &Report, count: usize) -> Vec<Millis> {
        let (mut credits, mut now) = (Credits::default(), START);
        let mut depart = || {
            while let Some(wait) = credits.wait_for(quota, cost, 0, now) {
                now = wait.until;
            }
            let ticket = credits.reserve(quota, cost, now);
            credits.hear(&ticket, report, now);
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
        let reading = Reading { limit: Some(60.0), rate: Some(1.0), ..Reading::default() };
        let times = departures(quota, REQUEST, &[(Meter::Requests, reading)].into(), 11);
        assert!(times[10] >= 9_000, "{times:?}");
    }

    #[test]
    fn an_empty_window_is_waited_out() {
        let reading =
            Reading { remaining: Some(0.0), resets_at: Some(START + 2_000), ..Reading::default() };
        let times = departures(Quota::default(), REQUEST, &[(Meter::Tokens, reading)].into(), 2);
        assert_eq!(times, [0, 2_000]);
    }

    #[test]
    fn a_cost_above_the_bucket_goes_when_it_is_full() {
        let reading = Reading { limit: Some(10.0), rate: Some(10.0), ..Reading::default() };
        let cost = Cost { credits: 30.0, ..REQUEST };
        let times = departures(Quota::default(), cost, &[(Meter::Credits, reading)].into(), 3);
        assert!((3_000..3_100).contains(&(times[2] - times[1])), "{times:?}");
    }

    #[test]
    fn unused_output_is_refunded_but_never_above_what_the_provider_has_left() {
        let quota = Quota { tokens_per_minute: Some(6_000.0), ..Quota::default() };
        let large = Cost { output: 4_000.0, ..REQUEST };
        let reading = Reading { remaining: Some(1_900.0), rate: Some(100.0), ..Reading::default() };
        for (report, waits) in [(Report::new(), false), ([(Meter::Tokens, reading)].into(), true)] {
            let mut credits = Credits::default();
            let ticket = credits.reserve(quota, large, START);
            credits.hear(&ticket, &report, START);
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
    fn a_clock_set_back_stalls_nothing() {
        let quota = Quota { requests_per_minute: Some(60.0), ..Quota::default() };
        let mut credits = Credits::default();
        let ticket = credits.reserve(quota, REQUEST, START);
        credits.hear(&ticket, &Report::new(), START);
        assert_eq!(credits.wait_for(quota, REQUEST, 0, START - HOUR), None);
    }
}
