//! The state of the whole queue, for people and for the monitor.

use std::collections::BTreeMap;

use llm_batcher_base::snapshot::{Balance, Budget, Provider, Warning};
use llm_batcher_base::time::Millis;
use serde::Serialize;
use serde_json::json;

use super::Savings;
use super::tx::{Result, Tx};
use crate::policy::credits::{Allowance, Cost, Meter};
use crate::policy::savings::Bill;
use crate::provider::Endpoint;

/// The longest queues are shown; the rest count only in `pending`.
const MOST_QUEUES: usize = 50;

#[derive(Debug, Serialize)]
pub struct Status {
    /// Tasks that are queued or running.
    pub pending: u64,
    pub queues: Vec<Queue>,
    pub providers: Vec<Provider>,
    pub budgets: Vec<Budget>,
    pub savings: Savings,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Default, Serialize)]
pub struct Queue {
    pub company: String,
    pub group: Option<String>,
    pub pending: u64,
    pub by_priority: BTreeMap<u8, u64>,
    /// Of those pending, the ones that wait for someone to resume them.
    pub paused: u64,
    pub oldest_ms: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_closes_in_ms: Option<Millis>,
}

impl Tx<'_> {
    /// The status of one `company`, or of all.
    pub fn status(&self, company: Option<&str>) -> Result<Status> {
        let mut queues = self.queues(company)?;
        let pending = queues.iter().map(|queue| queue.pending).sum();
        queues.sort_by_key(|queue| std::cmp::Reverse(queue.pending));
        queues.truncate(MOST_QUEUES);
        for queue in &mut queues {
            let sql = "SELECT closes_at FROM groups WHERE company = ? AND name = ?
                       AND EXISTS (SELECT 1 FROM tasks WHERE grp = groups.id AND state = 'held')";
            let closes_at: Option<Millis> = self.value(sql, (&queue.company, &queue.group))?;
            queue.window_closes_in_ms = closes_at.map(|at| (at - self.now).max(0));
        }

        let setup = &self.me.setup;
        let providers = setup.endpoints.all().map(|(name, endpoint)| match endpoint {
            Ok(endpoint) => self.provider_status(endpoint),
            Err(error) => Ok(Provider {
                name: name.clone(),
                error: Some(error.to_string()),
                ..Default::default()
            }),
        });
        let budgets = (setup.config.companies.iter())
            .filter(|(name, _)| company.is_none_or(|company| company == *name))
            .filter_map(|(name, settings)| Some((name, settings.daily_tokens?)))
            .map(|(name, daily_tokens)| {
                let used_today = self.bill_of_today(name)?.tokens.round() as u64;
                Ok(Budget { company: name.clone(), daily_tokens, used_today })
            });
        let mut total = Bill::default();
        for bill in
            self.column("SELECT bill FROM ledger WHERE company = coalesce(?, company)", [company])?
        {
            total += bill;
        }
        Ok(Status {
            pending,
            queues,
            providers: providers.collect::<Result<_>>()?,
            budgets: budgets.collect::<Result<_>>()?,
            savings: total.into(),
            warnings: self.warnings(company)?,
        })
    }

    fn queues(&self, company: Option<&str>) -> Result<Vec<Queue>> {
        let mut queues: BTreeMap<(String, Option<String>), Queue> = BTreeMap::new();
        for (company, group, priority, pending, parked, submitted_at) in self.all::<(_, _, _, u32, bool, Millis)>(
            "SELECT company, group_name, priority, sum(pending), parked, min(submitted_at) FROM jobs
             WHERE finished_at IS NULL AND company = coalesce(?, company) GROUP BY 1, 2, 3, 5",
            [company],
        )? {
            let queue = queues.entry((company, group)).or_default();
            let pending = u64::from(pending);
            queue.pending += pending;
            *queue.by_priority.entry(priority).or_default() += pending;
            if parked {
                queue.paused += pending;
            } else {
                queue.oldest_ms = queue.oldest_ms.max(self.now - submitted_at);
            }
        }
        Ok(queues
            .into_iter()
            .map(|((company, group), queue)| Queue { company, group, ..queue })
            .collect())
    }

    pub fn allowance(&self, endpoint: &Endpoint, unit: Cost) -> Result<Allowance> {
        Ok(self.pool(&endpoint.pool)?.credits.allowance(endpoint.quota, unit, self.now))
    }

    fn provider_status(&self, endpoint: &Endpoint) -> Result<Provider> {
        let credits = self.pool(&endpoint.pool)?.credits;
        let balance = |(meter, (available, limit)): (Meter, (f64, Option<f64>))| {
            (
                json!(meter).as_str().unwrap_or_default().to_owned(),
                Balance {
                    available: available.max(0.0) as i64,
                    limit: limit.map(|limit| limit as i64),
                },
            )
        };
        Ok(Provider {
            name: endpoint.name.clone(),
            model: endpoint.model.clone(),
            in_flight: self.in_flight(&endpoint.pool)?,
            max_concurrent: endpoint.max_concurrent,
            credits: credits.balances(endpoint.quota, self.now).into_iter().map(balance).collect(),
            paused_for_ms: credits.pause(self.now),
            waiting_reason: self.me.waits.borrow().get(&endpoint.pool).cloned(),
            error: None,
        })
    }
}
