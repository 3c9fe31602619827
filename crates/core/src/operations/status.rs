//! The state of the whole queue, for people and for the monitor.

use std::collections::BTreeMap;

use llm_batcher_base::snapshot::{Balance, Budget, Provider, Queue, Trouble, TroubleKind, Warning};
use llm_batcher_base::time::{DAY, Millis};
use serde::Serialize;
use serde_json::json;

use super::Transaction;
use crate::messages;
use crate::policy::credits::{Allowance, Cost, Meter};
use crate::policy::health::{Condition, Outage};
use crate::policy::savings::Savings;
use crate::provider::Endpoint;
use crate::queue::accounts::Pool;
use crate::queue::request::slots_taken;
use crate::queue::wait::Wait;
use crate::storage::{Result, accounts, jobs, lanes, profiles, requests};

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
    let budgets = (setup.config.companies.iter())
        .filter(|(name, _)| company.is_none_or(|company| company == *name))
        .filter_map(|(name, settings)| Some((name, settings.daily_tokens?)))
        .map(|(name, daily_tokens)| {
            let today = accounts::total_bill(tx.sql, Some(name), Some(tx.today()))?;
            Ok(Budget {
                company: name.clone(),
                daily_tokens,
                used_today: today.tokens.round() as u64,
            })
        });
    let store_warnings = {
        let outlook = tx.me.outlook();
        outlook.trouble.iter().chain(&outlook.replaced).map(ToString::to_string).collect()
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

pub fn allowance(tx: &Transaction<'_>, endpoint: &Endpoint, unit: Cost) -> Result<Allowance> {
    let credits = accounts::pool(tx.sql, &endpoint.pool)?.credits;
    let allowance = credits.allowance(endpoint.terms.quota, unit, tx.now);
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
    Ok(queues
        .into_iter()
        .map(|((company, group), queue)| Queue { company, group, ..queue })
        .collect())
}

fn provider(tx: &Transaction<'_>, endpoint: &Endpoint) -> Result<Provider> {
    let Pool { credits, health, .. } = accounts::pool(tx.sql, &endpoint.pool)?;
    let trouble = match health.condition {
        Condition::Healthy => None,
        Condition::Down(Outage { since, cause, .. }) => Some((TroubleKind::Down, since, cause)),
        Condition::Unusable { since, cause } => Some((TroubleKind::Unusable, since, cause)),
    };
    let trouble = trouble.map(|(state, since, cause)| Trouble {
        state,
        since: messages::timestamp(since - tx.skew()),
        cause: cause.message,
    });
    let balance = |(meter, (available, limit)): (Meter, (f64, Option<f64>))| {
        let (available, limit) = (available.max(0.0) as i64, limit.map(|limit| limit as i64));
        (json!(meter).as_str().unwrap_or_default().to_owned(), Balance { available, limit })
    };
    let mut wait = tx.me.outlook().waits.pools.get(&endpoint.pool).cloned();
    // Dispatch does not look whether anything waits once the slots are taken.
    if matches!(wait, Some(Wait::Slot { .. })) {
        let first = lanes::next_contender(tx.sql, &endpoint.pool, None)?;
        wait = wait.filter(|_| first.is_some_and(|it| !it.is_alone || !it.heads.is_empty()));
    }
    Ok(Provider {
        name: endpoint.name.clone(),
        model: endpoint.model.clone(),
        in_flight: slots_taken(&requests::in_flight(tx.sql)?, &endpoint.pool, tx.now) as u32,
        max_concurrent: endpoint.terms.max_concurrent,
        credits: credits.balances(endpoint.terms.quota, tx.now).into_iter().map(balance).collect(),
        paused_for_ms: credits.pause(tx.now),
        waiting_reason: wait
            .map(|wait| messages::waiting(&wait, &endpoint.name, tx.now, tx.skew())),
        trouble,
        error: None,
    })
}
