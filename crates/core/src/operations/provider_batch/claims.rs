//! Gives each provider's batch that is due to one process, for one step.

use std::sync::Arc;

use llm_batcher_base::time::{DAY, Millis};

use super::{Claim, is_alone, step};
use crate::digest::random_id;
use crate::operations::Transaction;
use crate::provider::Endpoint;
use crate::queue::provider_batch::{ProviderBatch, Stage};
use crate::storage::{Result, jobs, provider_batches};

/// Providers keep results for about a month.
const COLLECTABLE: Millis = 31 * DAY;

/// Returns this process's claims, and when to look again.
pub fn take_due(tx: &mut Transaction<'_>) -> Result<(Vec<Claim>, Millis)> {
    let (mut claims, mut alarm) = (Vec::new(), Millis::MAX);
    for mut batch in provider_batches::due(tx.sql, tx.now)? {
        let Some(endpoint) = collector(tx, &batch)? else {
            let is_ours = tx.me.setup.endpoints.usable().any(|it| it.pool == batch.origin.pool);
            if !is_ours && tx.now - batch.opened_at > COLLECTABLE {
                step::release_all(tx, &mut batch, None)?;
                provider_batches::delete(tx.sql, batch.id)?;
                alarm = tx.now;
            }
            continue;
        };
        batch.hold(tx.me.id(), random_id(), tx.now);
        let awaits_room = batch.is_unsent() && batch.token_limit.is_some() && batch.halt.is_none();
        if !awaits_room || is_alone(tx, &batch)? {
            provider_batches::save(tx.sql, &batch)?;
            claims.push(Claim { batch, endpoint });
        }
    }
    let next_due = provider_batches::next_due(tx.sql, tx.now)?;
    Ok((claims, next_due.map_or(alarm, |at| at.min(alarm))))
}

/// The provider through which this process may take the next step of `batch`. A command takes only its
/// own job's, since it could end in the middle of another's.
fn collector(tx: &mut Transaction<'_>, batch: &ProviderBatch) -> Result<Option<Arc<Endpoint>>> {
    let (me, setup) = (tx.me.id(), &tx.me.setup);
    let is_own = jobs::by_id(tx.sql, batch.origin.job)?.is_some_and(|job| job.submitter == me);
    if !(is_own || setup.sends_for_peers || matches!(batch.stage, Stage::Clearing(_))) {
        return Ok(None);
    }
    let same_key = setup.endpoints.usable().find(|it| it.pool == batch.origin.pool);
    // The key or the model may have been changed. But if it is another project's, its listing would prove nothing.
    let may_try_another =
        same_key.is_none() && is_own && !matches!(batch.stage, Stage::Creating(_));
    let spec = if may_try_another { tx.spec(&batch.origin.spec)? } else { None };
    let other_key =
        spec.and_then(|spec| setup.endpoints.get(Some(&spec.destination.provider)).ok());
    Ok(same_key.or(other_key).cloned())
}
