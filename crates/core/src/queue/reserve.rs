//! Makes a request of a batch that has been chosen.

use llm_batcher_base::config::Tier;
use llm_batcher_base::time::Millis;

use super::RequestId;
use super::accounts::Accounts;
use super::choose::{Batch, Planner};
use super::recover;
use super::request::{InFlight, Phase, Purpose, Request};
use super::task::Task;
use crate::consolidation::envelope::{fixed_ids, task_id};
use crate::policy::credits::Ticket;
use crate::policy::fairness;
use crate::policy::packing::{Layout, Packed};

impl Planner<'_> {
    /// Makes `tasks` request `id`: takes a slot, reserves credits and charges the company. Their
    /// wire IDs, where those are fresh, are the ones from number `serial` on.
    pub fn reserve(
        &mut self,
        id: RequestId,
        serial: usize,
        batch: &Batch,
        tasks: &mut [Task],
    ) -> (Request, InFlight) {
        let Batch {
            packed: Packed { layout, cap, cost, .. },
            purpose,
            checked_share,
            reserved,
            at_most,
            tier,
            fallback_at,
        } = *batch;
        // Neither the rate limits nor the cache of live requests concern a provider's batch.
        let is_live = tier != Tier::Batch;
        let can_enforce = tasks.first().is_some_and(|first| self.enforces(layout, first));
        let tests_schema =
            can_enforce && tasks.iter().any(|task| task.history.troubles.tests_schema);
        let enforced = can_enforce && !tests_schema;
        let prefix = self.cost_model().prefix(enforced, tasks.len()).filter(|_| is_live);
        let cache = &mut self.profiles.instructions.cache;
        let starts_cold = prefix.is_some() && cache.is_idle(self.now);
        let warms = prefix.is_some_and(|prefix| cache.on_sent(prefix, self.now));

        let text = tasks.iter().map(|task| f64::from(task.size.tokens)).sum();
        let expected = self.cost_model().expected(&batch.packed, text);
        let expected = if warms { expected.cold() } else { expected };
        let premium = self.cost_model().premium(tier);
        let is_output_guessed = self.spec.raw().is_none()
            && self.profiles.instructions.calibration.of(layout).is_empty();

        let (spec, terms, now) = (self.spec, &self.terms, self.now);
        let Accounts { pool, company, .. } = &mut self.accounts;
        let (ticket, worth) = match is_live {
            true => (
                pool.credits.reserve(terms.quota, cost, now),
                pool.credits.worth(terms.quota, cost),
            ),
            false => (Ticket::unreserved(cost, now), 0.0),
        };
        fairness::charge(&mut company.service, &mut pool.clock, worth, spec.weight);

        let (count, consolidated) = (tasks.len(), layout == Layout::Envelope);
        for task in &mut *tasks {
            task.start(id, count as u32, now);
        }
        let in_flight = InFlight {
            pool: pool.key.clone(),
            company: company.company.clone(),
            reserved,
            profile: consolidated.then(|| spec.profile.clone()),
            suspect: tasks.first().is_some_and(recover::is_suspect),
            job: tasks.first().map_or(0, |task| task.job),
            phase: match (purpose, tier) {
                (Purpose::Probe, _) => Phase::Probe,
                (_, Tier::Flex) => Phase::Flex,
                _ => Phase::Sent,
            },
        };
        self.in_flight.push(in_flight.clone());
        let alone = matches!(purpose, Purpose::Audit | Purpose::Probe)
            || spec.layout(terms) == Layout::Alone;

        let wire_ids = match consolidated {
            true if enforced => fixed_ids(count),
            true => (serial..serial + count).map(task_id).collect(),
            false => Vec::new(),
        };
        let request = Request {
            id,
            account: company.id,
            spec: spec.hash.clone(),
            tasks: tasks.iter().map(|task| task.id).collect(),
            wire_ids,
            layout,
            purpose,
            answerer: spec.answerer,
            checked_share,
            cap,
            omitted: self.profiles.omitted(),
            enforced,
            tests_schema,
            prefix,
            warms,
            starts_cold,
            ticket,
            quota: terms.quota,
            service: worth / spec.weight,
            capacity: if alone { count as u32 } else { spec.max_tasks },
            expected,
            price: terms.prices.price,
            premium,
            is_output_guessed,
            at_most,
            reserved,
            tier,
            fallback_at,
            ..Request::default()
        };
        (request, in_flight)
    }
}

/// Undoes the reservation of a request that was never sent.
pub fn withdraw(request: &Request, accounts: &mut Accounts, now: Millis) {
    if request.tier != Tier::Batch {
        accounts.pool.credits.withdraw(request.quota, &request.ticket, now);
    }
    accounts.company.service -= request.service;
}
