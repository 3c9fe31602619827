//! Creates a provider's batch at most once.

use llm_batcher_base::time::DAY;
use serde_json::Value;

use super::{Break, Collector, GROUP, MOST_REFUSALS, line};
use crate::attachment::blobs;
use crate::operations::lease::Lease;
use crate::operations::provider_batch::step;
use crate::policy::health::Signal;
use crate::provider::batch_api::{self, Line, Remote};
use crate::provider::{Class, Failure};
use crate::queue::provider_batch::{Search, Stage};

impl Collector<'_> {
    pub(super) async fn create(&mut self) -> Result<(), Break> {
        // A file that has been uploaded is not changed.
        if self.batch.input_file.is_none() {
            self.change(step::trim).await?;
        }
        if self.batch.halt.is_some() || self.batch.load.requests <= 0 || self.has_other_key() {
            return self.close(Vec::new(), |tx, batch| step::release_all(tx, batch, None)).await;
        }
        let mut lines =
            if self.batch.input_file.is_none() { self.lines().await? } else { Vec::new() };
        let tag = self.batch.tag();
        if self.api.has_files() && self.batch.input_file.is_none() {
            self.change(|_, batch| {
                batch.uploads += 1;
                Ok(())
            })
            .await?;
            let file = match self.api.upload(&tag, std::mem::take(&mut lines)).await {
                Ok(file) => file,
                Err(failure) => return self.face_refusal(failure).await,
            };
            self.change(move |_, batch| {
                batch.input_file = Some(file.clone());
                Ok(())
            })
            .await?;
        }
        self.change(|_, batch| {
            batch.stage = if batch.halt.is_some() {
                Stage::Sealed
            } else {
                Stage::Creating(Search::default())
            };
            Ok(())
        })
        .await?;
        if self.batch.is_unsent() {
            return self.close(Vec::new(), |tx, batch| step::release_all(tx, batch, None)).await;
        }
        // Or after a power cut nobody would know of the batch, and it would be paid for again.
        self.flush().await?;
        match self.api.create(&tag, self.batch.input_file.as_deref(), lines).await {
            Ok(remote) => self.adopt(remote).await,
            Err(failure) if failure.may_have_taken_effect() => Err(failure.into()),
            Err(failure) => {
                self.change(|_, batch| {
                    batch.stage = Stage::Sealed;
                    Ok(())
                })
                .await?;
                self.face_refusal(failure).await
            }
        }
    }

    /// Those of its requests. One whose row is damaged, or whose attachment has gone, is taken out.
    async fn lines(&mut self) -> Result<Vec<String>, Break> {
        let (tag, mut lines, mut damaged) = (self.batch.tag(), Vec::new(), Vec::new());
        for ids in self.unsettled().await?.chunks(GROUP) {
            for (id, lease) in ids.iter().zip(self.leases(ids.into()).await?) {
                let load = |mut lease: Lease| {
                    let loaded =
                        blobs::load(&self.engine.setup.data_dir, &mut lease.tasks[0].attachments);
                    loaded.is_ok().then_some(lease)
                };
                match lease.and_then(load) {
                    Some(lease) => lines.push(line(&lease, &tag)),
                    None => damaged.push(*id),
                }
            }
        }
        self.change(move |tx, batch| {
            damaged.iter().try_for_each(|id| step::release(tx, batch, *id, None))
        })
        .await?;
        Ok(lines)
    }

    /// Given if `errors` say that the provider's queue is full, and a smaller batch may be tried. It holds the limit, if
    /// they state one.
    pub(super) fn queue_limit<'a>(
        &self,
        errors: impl IntoIterator<Item = &'a Value>,
    ) -> Option<Option<f64>> {
        errors
            .into_iter()
            .find_map(batch_api::token_limit)
            .filter(|_| self.batch.refusals < MOST_REFUSALS)
    }

    /// For a `failure` after which the provider certainly has no such batch.
    async fn face_refusal(&mut self, failure: Failure) -> Result<(), Break> {
        // Some of Azure's regions say at once that their queue has no room.
        if let Some(stated) = self.queue_limit(failure.report.iter().map(|it| &it.1)) {
            return self.close(Vec::new(), move |tx, batch| step::shrink(tx, batch, stated)).await;
        }
        if failure.class == Class::Oversized && self.batch.load.requests > 1 {
            return self.close(Vec::new(), |tx, batch| step::shrink(tx, batch, None)).await;
        }
        let patience = match failure.class {
            // Its queue may be full, and batches take up to a day.
            Class::Throttled => DAY,
            _ if failure.is_silence() => self.claim.endpoint.terms.outage_ms,
            _ => return self.fail(&failure, Vec::new()).await,
        };
        if self.batch.has_failed_for(patience) {
            self.fail(&failure, Vec::new()).await
        } else {
            Err(failure.into())
        }
    }

    /// Fails all its tasks, unless they can fall back to the standard tier.
    pub(super) async fn fail(
        &mut self,
        failure: &Failure,
        leftovers: Vec<String>,
    ) -> Result<(), Break> {
        let (error, cause) = (self.error(failure), self.public_cause(failure));
        let (provider, status) = (&self.claim.endpoint.name, failure.status());
        tracing::info!(
            provider,
            status,
            code = <&str>::from(cause.code),
            "a provider's batch failed: {cause}"
        );
        let is_of_account = matches!(failure.class, Class::Billing | Class::Unauthorised);
        if self.batch.fallback_at.is_some() && !is_of_account {
            return self.close(leftovers, step::fall_back).await;
        }
        let signal = if is_of_account { Signal::Refused(cause) } else { Signal::Nothing };
        self.close(leftovers, move |tx, batch| {
            step::observe(tx, batch, &signal)?;
            step::release_all(tx, batch, Some(&error))
        })
        .await
    }

    async fn adopt(&mut self, remote: Remote) -> Result<(), Break> {
        self.change(move |tx, batch| {
            batch.enter(Stage::Running(remote.id.clone()));
            batch.status = Some(remote.status.clone());
            batch.wait(tx.now);
            Ok(())
        })
        .await
    }

    /// Finds out whether a create took effect. Without a tag, a batch of the same size may be anyone's,
    /// and only its results tell.
    pub(super) async fn look_for(&mut self, mut search: Search) -> Result<(), Break> {
        let known = self.read(|tx, claim| step::known_ids(tx, &claim.batch.origin.pool)).await?;
        let (tag, mut is_in_doubt) = (self.batch.tag(), false);
        for remote in self.api.list().await? {
            let has_our_file =
                remote.input_file.is_some() && remote.input_file == self.batch.input_file;
            let is_candidate = !self.api.has_files()
                && remote.total == self.batch.load.requests as u64
                && !known.contains(&remote.id)
                && !search.strangers.contains(&remote.id);
            let can_be_read = is_candidate && remote.has_ended();
            if has_our_file
                || remote.tag.as_ref() == Some(&tag)
                || can_be_read && self.has_our_results(&remote).await?
            {
                return self.adopt(remote).await;
            }
            is_in_doubt |= is_candidate && !can_be_read;
            search.strangers.extend(can_be_read.then_some(remote.id));
        }
        let (lag, patience) =
            (self.claim.endpoint.listing_lag, self.claim.endpoint.terms.outage_ms);
        self.change(move |tx, batch| {
            let holder = batch.holder;
            batch.stage = Stage::Creating(search.clone());
            if is_in_doubt {
                batch.trouble = None;
                batch.wait(tx.now);
            } else {
                batch.miss(lag, tx.now);
            }
            // It is held on to, to be failed.
            batch.holder = holder.filter(|_| batch.is_unsent() && batch.has_failed_for(patience));
            Ok(())
        })
        .await?;
        match self.batch.holder {
            Some(_) => {
                self.fail(&Failure::new(Class::Server, "it creates no batch"), Vec::new()).await
            }
            None => Ok(()),
        }
    }

    async fn has_our_results(&self, remote: &Remote) -> Result<bool, Failure> {
        let mut file = match self.api.read(&remote.results[0], self.byte_limit()).await {
            // Old results are deleted.
            Err(failure) if matches!(failure.class, Class::NotFound | Class::BadRequest) => {
                return Ok(false);
            }
            file => file?,
        };
        while let Some(lines) = file.next(&self.batch.tag()).await? {
            if let Some(line) = lines.into_iter().find(|line| *line != Line::Unreadable) {
                return Ok(line != Line::Foreign);
            }
        }
        Ok(false)
    }
}
