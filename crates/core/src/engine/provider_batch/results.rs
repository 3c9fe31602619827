//! Polls a provider's batch, and has each line of its results judged as a live reply is.

use std::collections::HashMap;

use super::{Break, Collector, GROUP};
use crate::engine::raw::{self, RawReader};
use crate::engine::reply::ReplyReader;
use crate::engine::request::log_failure;
use crate::operations::lease::Lease;
use crate::operations::provider_batch::step;
use crate::provider::batch_api::{Line, Outcome, Remote};
use crate::provider::{Call, Class, Failure, Piece};
use crate::queue::RequestId;
use crate::queue::settle::Settlement;

impl Collector<'_> {
    pub(super) async fn poll(&mut self, id: &str) -> Result<(), Break> {
        let remote = match self.api.poll(id).await {
            Err(failure) if self.is_gone(&failure) => return self.fail(&failure, Vec::new()).await,
            remote => remote?,
        };
        if remote.has_ended() {
            return self.collect(remote).await;
        }
        if self.batch.halt.is_some() && !remote.is_cancelling() {
            self.api.cancel(id).await?;
        }
        let halt = self.batch.halt;
        self.change(move |tx, batch| {
            (batch.status, batch.finished, batch.trouble) =
                (Some(remote.status.clone()), remote.finished, None);
            batch.wait(tx.now);
            if batch.halt != halt {
                batch.due_at = tx.now;
            }
            Ok(())
        })
        .await
    }

    async fn collect(&mut self, remote: Remote) -> Result<(), Break> {
        if let Some(stated) = self.queue_limit(&remote.errors) {
            return self
                .close(remote.leftovers, move |tx, batch| step::shrink(tx, batch, stated))
                .await;
        }
        let mut others = self.faulted(&remote).await?;
        let is_some_lines_fault = !others.is_empty();
        let failure =
            remote.errors.first().filter(|_| !is_some_lines_fault && remote.results.is_empty());
        if let Some(failure) = failure.map(Failure::of_batch).filter(|it| !it.is_silence()) {
            return self.fail(&failure, remote.leftovers).await;
        }
        let (replies, mut unreadable) = self.settle_replies(&remote, &mut others).await?;
        let garbled = others.values().filter(|it| **it == Outcome::Unreadable).count() as u64;
        let (has_replies, lacking) =
            (replies > 0, remote.succeeded.saturating_sub(replies + garbled));
        // A download can be cut, or be a gateway's page, and still come with status 200.
        if lacking > if has_replies { unreadable } else { 0 } && self.batch.load.requests > 0 {
            self.change(move |tx, batch| {
                batch.read_again(has_replies, tx.now);
                Ok(())
            })
            .await?;
            if self.batch.holder.is_none() {
                return Ok(());
            }
            unreadable = unreadable.max(lacking);
        }
        let mut missing = || match remote.status.as_str() {
            _ if unreadable > 0 => {
                unreadable -= 1;
                Outcome::Unreadable
            }
            status if status == "expired" || is_some_lines_fault => Outcome::Expired,
            "cancelled" => Outcome::Cancelled,
            _ => {
                Outcome::Failed(Failure::new(Class::Server, "a batch's results had no line for it"))
            }
        };
        let unsettled = self.unsettled().await?.into_iter();
        let rest: Vec<_> =
            unsettled.map(|id| (id, others.remove(&id).unwrap_or_else(&mut missing))).collect();
        for outcomes in rest.chunks(GROUP) {
            self.settle(outcomes, has_replies).await?;
        }
        self.close(remote.leftovers, |tx, batch| step::release_all(tx, batch, None)).await
    }

    /// The few requests for which the whole batch was refused.
    async fn faulted(&self, remote: &Remote) -> Result<HashMap<RequestId, Outcome>, Break> {
        let ids = if remote.errors.is_empty() { Vec::new() } else { self.unsettled().await? };
        let of_line = |error: &serde_json::Value| {
            let id = ids.get(usize::try_from(error["line"].as_u64()?.checked_sub(1)?).ok()?)?;
            let failure =
                Some(Failure::of_batch(error)).filter(|it| it.class != Class::NotFound)?;
            Some((*id, Outcome::Failed(failure)))
        };
        Ok(remote.errors.iter().filter_map(of_line).collect())
    }

    /// Reads the results, and leaves all but replies in `others`. Returns how many replies there were, and how
    /// many lines named no request.
    async fn settle_replies(
        &mut self,
        remote: &Remote,
        others: &mut HashMap<RequestId, Outcome>,
    ) -> Result<(u64, u64), Break> {
        let (tag, mut count, mut unreadable) = (self.batch.tag(), 0, 0);
        for path in &remote.results {
            let mut file = match self.api.read(path, self.byte_limit()).await {
                Err(failure) if self.is_gone(&failure) => continue,
                file => file?,
            };
            while let Some(lines) = file.next(&tag).await? {
                let mut replies = Vec::new();
                for line in lines {
                    match line {
                        Line::Ours(id, reply @ Outcome::Reply(_)) => replies.push((id, reply)),
                        Line::Ours(id, outcome) => drop(others.insert(id, outcome)),
                        Line::Unreadable => unreadable += 1,
                        Line::Foreign => {}
                    }
                }
                count += replies.len() as u64;
                for replies in replies.chunks(GROUP) {
                    self.settle(replies, true).await?;
                }
            }
        }
        Ok((count, unreadable))
    }

    /// `has_replies`: other requests of the batch were answered.
    async fn settle(
        &mut self,
        outcomes: &[(RequestId, Outcome)],
        has_replies: bool,
    ) -> Result<(), Break> {
        let leases = self.leases(outcomes.iter().map(|(id, _)| *id).collect()).await?;
        let judged = |((id, outcome), lease): (&(RequestId, Outcome), Option<Lease>)| {
            // Whoever cancels at the provider again and again costs the tasks their attempts.
            let is_unrun = *outcome == Outcome::Expired
                || *outcome == Outcome::Cancelled && self.batch.halt.is_some();
            let settlement = lease.filter(|_| !is_unrun).map(|lease| judge(&lease, outcome));
            (*id, settlement.map(|it| Settlement { is_providers_fault: has_replies, ..it }))
        };
        let settlements: Vec<_> = outcomes.iter().zip(leases).map(judged).collect();
        self.change(move |tx, batch| {
            settlements.iter().try_for_each(|(id, settlement)| match settlement {
                Some(settlement) => step::settle(tx, batch, *id, settlement),
                None => step::release(tx, batch, *id, None),
            })
        })
        .await
    }

    /// Whether the provider has long said that it has no such thing.
    fn is_gone(&self, failure: &Failure) -> bool {
        failure.class == Class::NotFound
            && !self.has_other_key()
            && self.batch.has_failed_for(self.claim.endpoint.terms.outage_ms)
    }

    pub(super) fn byte_limit(&self) -> usize {
        self.engine.setup.config.limits.max_event_bytes.get()
    }
}

fn judge(lease: &Lease, outcome: &Outcome) -> Settlement {
    let settlement = match lease.spec.raw().and_then(|raw| raw::compose(lease, raw)) {
        Some(call) => {
            let mut reader = RawReader::new(lease, &call, None);
            let result =
                outcome.replay(&lease.endpoint, &Call::default(), &mut |piece| reader.take(piece));
            if let Outcome::Reply(body) = outcome {
                reader.take(Piece::Frame { data: body.to_string(), is_whole: true });
            }
            reader.conclude(Some(result)).0
        }
        None => {
            let (call, mut reader) =
                ReplyReader::start(lease, lease.tasks.iter().map(|_| None).collect());
            let result =
                outcome.replay(&lease.endpoint, &call, &mut |piece| drop(reader.take(piece)));
            reader.conclude(&call, Some(result)).0
        }
    };
    log_failure(lease, &settlement);
    settlement
}
