//! The state of the whole queue, for people and for the monitor.

use std::collections::BTreeMap;

use llm_batcher_base::snapshot::{Budget, Provider, Queue, Throttling, Trouble, Warning};
use llm_batcher_base::time::{DAY, Millis};
use serde::Serialize;
use serde_json::json;

use super::Transaction;
use crate::cost::bill::rounded;
use crate::messages;
use crate::policy::credits::{Allowance, Credits, Meter, RateCost};
use crate::provider::Endpoint;
use crate::queue::accounts::Pool;
use crate::queue::request::{Phase, slots_taken};
use crate::queue::wait::Wait;
use crate::storage::{Result, accounts, jobs, lanes, profiles, provider_batches, requests};
use llm_batcher_base::job::Savings;

/// The longest queues are shown; the rest count only in `pending`.
const MOST_QUEUES: usize = 50;
const MOST_WARNINGS: usize = 20;
/// Warnings show for this long after their instructions were last used.
const WARNING_SPAN: Millis = DAY;

#[derive(Debug, Serialize)]
pub struct Overview {
    /// Tasks that are queued or running.
    pub pending: u64,
    pub queues: Vec<Queue>,
    pub providers: Vec<Provider>,
    pub budgets: Vec<Budget>,
    pub savings: Savings,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// What blocks writes, and that the store has been replaced.
    #[serde(skip)]
    pub store_warnings: Vec<String>,
}

/// The overview of one `company`, or of all.
pub fn overview(tx: &Transaction<'_>, company: Option<&str>) -> Result<Overview> {
    let setup = &tx.me.setup;
    let mut queues = queues(tx, company)?;
    let pending = queues.iter().map(|queue| queue.pending).sum();
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.pending));
    queues.truncate(MOST_QUEUES);
    for queue in queues.iter_mut().filter(|queue| queue.group.is_some()) {
        let closes_at = lanes::window_end(tx.sql, &queue.company, queue.group.as_deref())?;
        queue.window_closes_in_ms = closes_at.map(|at| (at - tx.now).max(0));
        queue.window_ms = setup.config.batching_for(queue.group.as_deref()).window_ms();
    }
    let providers = setup.endpoints.all().map(|(name, endpoint)| match endpoint {
        Ok(endpoint) => provider(tx, endpoint),
        Err(error) => Ok(Provider {
            name: name.clone(),
            error: Some(error.to_string()),
            ..Provider::default()
        }),
    });
    let companies = setup.companies.now();
    let budgets = (companies.iter())
        .filter(|(name, _)| company.is_none_or(|company| company == *name))
        .filter(|(_, settings)| settings.daily_tokens.is_some() || settings.daily_usd.is_some())
        .map(|(name, settings)| {
            let today = accounts::total_bill(tx.sql, Some(name), Some(tx.today()))?;
            Ok(Budget {
                company: name.clone(),
                daily_tokens: settings.daily_tokens,
                used_today: today.tokens.round() as u64,
                daily_usd: settings.daily_usd,
                used_today_usd: settings.daily_usd.map(|_| rounded(today.usd)),
                unconfirmed_tokens: Some(today.unconfirmed_tokens.round() as u64)
                    .filter(|it| *it > 0),
                unconfirmed_usd: Some(rounded(today.unconfirmed_usd)).filter(|it| *it > 0.0),
            })
        });
    let store_warnings = {
        let findings = tx.me.findings();
        findings.trouble.iter().chain(&findings.replaced).map(ToString::to_string).collect()
    };
    Ok(Overview {
        pending,
        queues,
        providers: providers.collect::<Result<_>>()?,
        budgets: budgets.collect::<Result<_>>()?,
        savings: accounts::total_bill(tx.sql, company, None)?.into(),
        warnings: profiles::warnings(tx.sql, company, tx.now - WARNING_SPAN, MOST_WARNINGS)?,
        store_warnings,
    })
}

pub fn credits(tx: &Transaction<'_>, pool: &str) -> Result<Credits> {
    Ok(accounts::pool(tx.sql, pool)?.credits)
}

pub fn allowance(tx: &Transaction<'_>, endpoint: &Endpoint, unit: RateCost) -> Result<Allowance> {
    let allowance = credits(tx, &endpoint.pool)?.allowance(endpoint.terms.quota, unit, tx.now);
    Ok(Allowance { next_at: allowance.next_at.map(|at| at - tx.skew()), ..allowance })
}

fn queues(tx: &Transaction<'_>, company: Option<&str>) -> Result<Vec<Queue>> {
    let mut queues: BTreeMap<(String, Option<String>), Queue> = BTreeMap::new();
    for backlog in jobs::backlogs(tx.sql, company)? {
        let queue = queues.entry((backlog.company, backlog.group)).or_default();
        queue.pending += backlog.pending;
        *queue.by_priority.entry(backlog.priority).or_default() += backlog.pending;
        if backlog.parked {
            queue.paused += backlog.pending;
        } else {
            queue.oldest_ms = queue.oldest_ms.max(tx.now - backlog.oldest);
        }
    }
    for batch in provider_batches::of_company(tx.sql, company)? {
        let Some(progress) = batch.progress().filter(|it| it.is_at_provider()) else { continue };
        // Equal tasks wait for the same lines.
        let job = jobs::load(tx.sql, [batch.origin.job])?.pop().filter(|job| job.has_followers);
        let tasks = job.map_or(progress.tasks, |job| job.pending.into());
        if let Some(queue) = queues.get_mut(&(batch.origin.company, batch.origin.group)) {
            queue.at_provider = (queue.at_provider + tasks).min(queue.pending);
        }
    }
    Ok(queues
        .into_iter()
        .map(|((company, group), queue)| Queue { company, group, ..queue })
        .collect())
}

fn provider(tx: &Transaction<'_>, endpoint: &Endpoint) -> Result<Provider> {
    let Pool { credits, health, .. } = accounts::pool(tx.sql, &endpoint.pool)?;
    let trouble = health.trouble().map(|(state, since, cause)| Trouble {
        state,
        since: messages::timestamp(since - tx.skew()),
        cause: messages::trouble(cause, &endpoint.name),
        last_met_at: health.troubled_at - tx.skew(),
    });
    let named =
        |(meter, balance): (Meter, _)| (json!(meter).as_str().unwrap_or_default().into(), balance);
    let requests = requests::in_flight(tx.sql)?;
    let in_flight = slots_taken(&requests, &endpoint.pool, tx.now) as u32;
    // Flex is slow by agreement.
    let flex =
        requests.iter().filter(|it| it.pool == endpoint.pool && it.phase == Phase::Flex).count();
    let last_sign = health.answered_at().unwrap_or(0).max(credits.last_sent());
    let mut wait = tx.me.findings().waits.pools.get(&endpoint.pool).cloned();
    // Dispatch does not look whether anything waits once the slots are taken.
    if matches!(wait, Some(Wait::Slot { .. })) {
        let first = lanes::next_contender(tx.sql, &endpoint.pool, None)?;
        wait = wait.filter(|_| first.is_some_and(|it| !it.is_alone || !it.heads.is_empty()));
    }
    Ok(Provider {
        name: endpoint.name.clone(),
        model: endpoint.model.clone(),
        in_flight,
        silent_for_ms: (in_flight as usize > flex).then_some(tx.now - last_sign),
        max_concurrent: endpoint.terms.max_concurrent,
        credits: credits.gauges(endpoint.terms.quota, tx.now).into_iter().map(named).collect(),
        paused_for_ms: credits.pause(tx.now),
        waiting_reason: wait
            .map(|wait| messages::waiting(&wait, &endpoint.name, tx.now, tx.skew())),
        trouble,
        throttling: health.spell.filter(|it| it.ends_at() > tx.now).map(|it| Throttling {
            since: messages::timestamp(it.since - tx.skew()),
            ends_at: it.ends_at() - tx.skew(),
        }),
        error: None,
    })
}
