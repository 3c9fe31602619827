//! What can be said about now from the batcher's latest snapshot.

use llm_batcher_base::snapshot::{Balance, HEARTBEAT, Snapshot, TroubleKind};
use llm_batcher_base::time::{DAY, MINUTE, Millis};

/// Several heartbeats, since a busy batcher may be late with one.
const STALE_AFTER: Millis = 6 * HEARTBEAT;
/// A batcher stops probing a provider that no work has met for this long, so its trouble is no longer known.
const TROUBLE_SPAN: Millis = 15 * MINUTE;

#[derive(Debug, Clone, Default)]
pub struct Present {
    pub age_ms: Millis,
    /// Work was pending, and no batcher has been heard of since. An idle one is silent by design.
    pub stale: bool,
    pub snapshot: Snapshot,
}

impl Present {
    /// `snapshot` as `company` may see it, less what is known to have passed since `at`.
    pub fn new(mut snapshot: Snapshot, at: Millis, company: Option<&str>, now: Millis) -> Self {
        let age_ms = (now - at).max(0);
        let stale = age_ms > STALE_AFTER && snapshot.is_busy();
        if let Some(company) = company {
            snapshot.queues.retain(|queue| queue.company == company);
            snapshot.jobs.retain(|job| job.company == company);
            snapshot.budgets.retain(|budget| budget.company == company);
            snapshot.warnings.retain(|warning| warning.company == company);
            snapshot.schedule_warnings.clear();
            if let Some(schedules) = &mut snapshot.schedules {
                schedules.retain(|schedule| schedule.company == company);
            }
            let pending = snapshot.queues.iter().map(|queue| queue.pending);
            snapshot.pending = pending.fold(0, u64::saturating_add);
        }

        let left = |span: Option<Millis>| span.filter(|span| *span > age_ms).map(|s| s - age_ms);
        for provider in &mut snapshot.providers {
            provider.paused_for_ms = left(provider.paused_for_ms);
            provider.silent_for_ms =
                provider.silent_for_ms.filter(|_| !stale).map(|it| it.saturating_add(age_ms));
            provider.throttling.take_if(|it| it.ends_at <= now);
            let is_calm = provider.throttling.is_none();
            provider.trouble.take_if(|it| {
                now.saturating_sub(it.last_met_at) > TROUBLE_SPAN
                    || is_calm && it.state == TroubleKind::Throttled
            });
            // A busy batcher goes on spending what is refilled.
            if snapshot.pending == 0 || provider.in_flight == 0 && provider.waiting_reason.is_none()
            {
                provider.credits.values_mut().for_each(|balance| refill(balance, age_ms));
            }
        }
        for queue in &mut snapshot.queues {
            queue.window_closes_in_ms = left(queue.window_closes_in_ms);
        }
        if at / DAY < now / DAY {
            snapshot.budgets.iter_mut().for_each(|budget| {
                (budget.used_today, budget.used_today_usd) =
                    (0, budget.used_today_usd.map(|_| 0.0));
            });
        }
        Self { age_ms, stale, snapshot }
    }

    /// Whether no batcher is there to collect from a Batch API. One that is reports at every heartbeat.
    pub fn lacks_collector(&self) -> bool {
        self.snapshot.is_parting || self.age_ms > STALE_AFTER
    }

    /// Takes out the errors of the configuration, which may name its files.
    pub fn drop_paths(&mut self) {
        let Snapshot { providers, schedules, .. } = &mut self.snapshot;
        let errors = providers
            .iter_mut()
            .map(|it| &mut it.error)
            .chain(schedules.iter_mut().flatten().map(|it| &mut it.error));
        for error in errors.flatten().filter(|it| it.contains(['/', '\\'])) {
            *error = "its settings are at fault; ask the operator.".into();
        }
    }
}

fn refill(balance: &mut Balance, span: Millis) {
    if let (Some(rate), Some(limit)) = (balance.per_minute, balance.limit) {
        balance.available =
            balance.available.saturating_add(rate.saturating_mul(span) / MINUTE).min(limit);
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::time::MINUTE;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn silence_means_stale_only_while_work_is_pending() {
        let stale = |paused: u64, age| {
            let snapshot = json!({"queues": [{"pending": 2, "paused": paused}]});
            Present::new(from_value(snapshot).unwrap(), 0, None, age).stale
        };
        assert_eq!([stale(0, HEARTBEAT), stale(0, MINUTE), stale(2, DAY)], [false, true, false]);
    }

    #[test]
    fn pauses_run_out_and_budgets_start_again_at_midnight() {
        let snapshot =
            json!({"providers": [{"paused_for_ms": 900}], "budgets": [{"used_today": 7}]});
        let seen = |now| {
            let at = DAY - 1_000;
            let seen = Present::new(from_value(snapshot.clone()).unwrap(), at, None, now).snapshot;
            (seen.providers[0].paused_for_ms, seen.budgets[0].used_today)
        };
        assert_eq!([seen(DAY - 500), seen(DAY)], [(Some(400), 7), (None, 0)]);
    }
}
