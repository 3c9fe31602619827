//! The last step of every transaction that writes.

use llm_batcher_base::event::{self, Fact};

use super::selection;
use super::{Effects, Transaction, summary};
use crate::messages;
use crate::storage::{Result, events, jobs};

/// Writes the cached rows and the monitor's events. Returns what is to be done after the commit.
pub fn finish(mut tx: Transaction<'_>) -> Result<Effects> {
    // A transaction without a dispatch must not lose a job's next step.
    selection::advance(&mut tx)?;
    tx.me.findings().postponed_jobs.append(&mut tx.effects.postponed_jobs);
    let mut ended = jobs::load(tx.sql, std::mem::take(&mut tx.effects.ended_jobs))?;
    ended.retain(|job| job.pending == 0);
    summary::report_ends(&mut tx, &ended)?;
    log_health(&mut tx);

    let Transaction { sql, rows, mut effects, me, wall, .. } = tx;
    rows.write_all()?;
    for ((company, group), counts) in std::mem::take(&mut effects.task_counts) {
        if counts.done + counts.failed + counts.expired > 0 {
            effects.emit(wall, &company, Fact::Tasks(event::Tasks { group, ..counts }));
        }
    }
    let first_number = me.number_events(effects.events.len());
    events::insert(sql, &me.event_source, first_number, &effects.events)?;
    Ok(effects)
}

fn log_health(tx: &mut Transaction<'_>) {
    for pool in tx.rows.pools_with_new_health() {
        let endpoint = tx.me.setup.endpoints.usable().find(|endpoint| endpoint.pool == pool.key);
        let provider = endpoint.map(|endpoint| endpoint.name.clone()).unwrap_or_default();
        let trouble = pool.health.trouble();
        let state = trouble.map_or("healthy", |(kind, ..)| kind.into());
        let cause = trouble.map(|(.., cause)| messages::trouble(cause, &provider));
        tx.effects.after_commit(move || {
            tracing::warn!(provider, state, cause, "the provider is now {state}")
        });
    }
}
