//! Probes a provider that is in trouble and has no work, so that its state stays true.

use std::sync::Arc;

use crate::operations::Transaction;
use crate::operations::lease::{self, Lease, Reserved};
use crate::policy::health::Signal;
use crate::provider::Endpoint;
use crate::queue::accounts::Accounts;
use crate::queue::job::Job;
use crate::queue::request::Phase;
use crate::storage::{Result, accounts, jobs, requests};

/// The probes that are due. Each is billed to the company that used its provider last.
pub fn probes(tx: &mut Transaction<'_>) -> Result<Vec<Lease>> {
    let (me, mut leases) = (tx.me, Vec::new());
    for endpoint in me.setup.endpoints.usable().filter(|_| me.setup.sends_for_peers) {
        if !accounts::pool(tx.sql, &endpoint.pool)?.health.wants_recheck(tx.now) {
            continue;
        }
        let Some((job, accounts)) = last_user(tx, endpoint)? else { continue };
        let (Some(spec), mut in_flight) = (tx.spec_of(&job)?, requests::in_flight(tx.sql)?) else {
            continue;
        };
        if in_flight.iter().any(|it| it.pool == endpoint.pool && it.phase == Phase::Probe) {
            continue;
        }
        let mut planner = lease::planner(tx, &spec, endpoint, accounts, &mut in_flight)?;
        let probe =
            planner.recheck().map(|probe| Reserved::new(tx, &mut planner, &probe, Vec::new()));
        lease::save_planner(tx, planner);
        let (endpoint, probe) = (Arc::clone(endpoint), Vec::from_iter(probe));
        leases.extend(lease::grant(tx, &job, &spec, endpoint, probe, Vec::new())?);
    }
    Ok(leases)
}

/// Takes in that `endpoint` has just answered a request from outside the queue.
pub fn note_answer(tx: &mut Transaction<'_>, endpoint: &Endpoint) -> Result<()> {
    if let Some((_, mut accounts)) = last_user(tx, endpoint)?
        && accounts.pool.health.trouble().is_some()
    {
        accounts.pool.health.observe(&Signal::Answered, tx.now, tx.now);
        tx.rows.save_accounts(accounts);
    }
    Ok(())
}

fn last_user(tx: &mut Transaction<'_>, endpoint: &Endpoint) -> Result<Option<(Job, Accounts)>> {
    let Some(job) = jobs::last_of_pool(tx.sql, &endpoint.pool)? else { return Ok(None) };
    let accounts = job.account.map(|account| tx.rows.accounts(account)).transpose()?.flatten();
    Ok(accounts.map(|accounts| (job, accounts)))
}
