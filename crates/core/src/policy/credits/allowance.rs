//! Restates an account's limits in the credits of the `llm-batch` protocol, for our own clients.

use llm_batcher_base::time::{Millis, SECOND};

use super::{Credits, HEADROOM, Quota, RateCost, lower};

/// What the scarcest limit allows, in credits. What no limit bounds is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Allowance {
    pub available: Option<f64>,
    pub max: Option<f64>,
    pub per_second: Option<f64>,
    /// When the next credit comes, if there is none now.
    pub next_at: Option<Millis>,
}

impl Credits {
    /// The allowance where one credit takes `unit` of the account.
    pub fn allowance(&self, quota: Quota, unit: RateCost, now: Millis) -> Allowance {
        let own = self.shapes(quota).map(|(meter, shape)| {
            let level = self.own.get(&meter).map_or(shape.capacity, |own| own.level(shape, now));
            (meter, level, Some(shape.capacity), shape.rate)
        });
        let reported = self.reported.iter().filter(|(_, reported)| reported.is_bounded(now)).map(
            |(&meter, reported)| {
                let shape = reported.shape();
                (
                    meter,
                    reported.current(now).bucket.balance,
                    reported.limit.and(Some(shape.capacity)),
                    shape.rate,
                )
            },
        );
        let mut allowance = Allowance::default();
        for (meter, level, capacity, rate) in own.chain(reported) {
            let price = unit.on(meter);
            if price > 0.0 {
                let per_second = (rate > 0.0).then(|| rate / HEADROOM * SECOND as f64 / price);
                allowance.available = lower(allowance.available, Some(level.max(0.0) / price));
                allowance.max = lower(allowance.max, capacity.map(|capacity| capacity / price));
                allowance.per_second = lower(allowance.per_second, per_second);
            }
        }
        if self.pause(now).is_some() {
            allowance.available = Some(0.0);
        }
        if allowance.available.is_some_and(|available| available < 1.0) {
            allowance.next_at = self.wait_for(quota, unit, 0, now).map(|wait| wait.until);
        }
        allowance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: RateCost = RateCost { requests: 1.0, input: 900.0, output: 100.0, credits: 1.0 };

    #[test]
    fn the_scarcest_limit_decides() {
        for (requests, tokens, expected) in [(600.0, 6e6, 10.0), (600.0, 120e3, 2.0)] {
            let quota =
                Quota { requests_per_minute: Some(requests), tokens_per_minute: Some(tokens) };
            let rate = Credits::default().allowance(quota, UNIT, 1_000).per_second.unwrap();
            assert!((rate - expected).abs() < 1e-9, "{rate}");
        }
    }

    #[test]
    fn no_figure_is_made_up_and_a_pause_leaves_nothing() {
        let (mut credits, quota) = (Credits::default(), Quota::default());
        assert_eq!(credits.allowance(quota, UNIT, 1_000), Allowance::default());

        let ticket = credits.reserve(quota, UNIT, 1_000);
        credits.throttle(&ticket, Some(5_000), 1_000);
        let paused = credits.allowance(quota, UNIT, 2_000);
        assert_eq!((paused.available, paused.next_at), (Some(0.0), Some(6_000)));
    }
}
