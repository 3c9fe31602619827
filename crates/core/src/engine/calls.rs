//! What the tools keep of their calls, so that any process can go on with one.

use llm_batcher_base::time::{MINUTE, Millis, now};
use serde_json::Value;

use super::Engine;
use crate::digest::random_name;
use crate::operations::query;
use crate::queue::admit::OpenCall;
use crate::setup::DEFAULT_COMPANY;
use crate::storage::calls::{self, Ticket};
use crate::storage::jobs;
use crate::task::Error;

/// Enough for the largest workbook. A claim outlasts a process that dies with it.
const CLAIM_SPAN: Millis = MINUTE;

impl Engine {
    /// What `job` was submitted with as its origin.
    pub async fn origin(&self, job: &str) -> Result<Option<Value>, Error> {
        let (key, company) = (job.to_owned(), self.confine(None)?);
        self.store
            .read(move |tx| calls::origin(tx.sql, query::job(tx, &key, company.as_deref())?.id))
            .await
    }

    /// Ends the resendable call that submitted `job`. If it `is_broken`, the next equal one joins the job.
    pub async fn close_call(&self, job: &str, is_broken: bool) -> Result<(), Error> {
        let key = job.to_owned();
        let close = self.store.write(move |tx| match is_broken {
            true => calls::mark_broken(tx.sql, &key, tx.now + OpenCall::RESENT_WITHIN),
            false => calls::close(tx.sql, &key),
        });
        close.await
    }

    /// Stores a ticket under this `id`, unless another call has that. It is kept for `retentionDays`.
    pub async fn open_ticket(&self, id: Option<String>, body: Value) -> Result<Ticket, Error> {
        let ticket =
            Ticket { id: id.unwrap_or_else(random_name), created_at: now(), body, outcome: None };
        let tenant = self.confine(None)?;
        self.store
            .write(move |tx| {
                let is_taken = calls::ticket(tx.sql, &ticket.id, None)?
                    .is_some_and(|it| it.body != ticket.body);
                let id = if is_taken { random_name() } else { ticket.id.clone() };
                let ticket = Ticket { id, ..ticket.clone() };
                calls::insert_ticket(tx.sql, &ticket, tenant.as_deref()).map(|()| ticket)
            })
            .await
    }

    /// Whether the caller is now the only one to make the outcome of `ticket`, which may write a file.
    pub async fn claim_ticket(&self, ticket: &Ticket) -> Result<bool, Error> {
        let id = ticket.id.clone();
        let claim = self.store.write(move |tx| match calls::is_claimed(tx.sql, &id, tx.now)? {
            true => Ok(false),
            false => calls::set_claim(tx.sql, &id, Some(tx.now + CLAIM_SPAN)).map(|()| true),
        });
        claim.await
    }

    pub async fn release_ticket(&self, ticket: &Ticket) -> Result<(), Error> {
        let id = ticket.id.clone();
        self.store.write(move |tx| calls::set_claim(tx.sql, &id, None)).await
    }

    /// Whether a job of `company` has this idempotency `key`.
    pub async fn has_key(&self, company: Option<&str>, key: &str) -> Result<bool, Error> {
        let (company, key) = (
            self.confine(company.map(Into::into))?.unwrap_or(DEFAULT_COMPANY.into()),
            key.to_owned(),
        );
        self.store.read(move |tx| Ok(jobs::by_idempotency(tx.sql, &company, &key)?.is_some())).await
    }

    pub async fn ticket(&self, id: &str) -> Result<Option<Ticket>, Error> {
        let (id, tenant) = (id.to_owned(), self.confine(None)?);
        self.store.read(move |tx| calls::ticket(tx.sql, &id, tenant.as_deref())).await
    }

    /// Gives `ticket` an `outcome`, unless it has one. Returns that which stands.
    pub async fn end_ticket(&self, ticket: &Ticket, outcome: Value) -> Result<Value, Error> {
        let id = ticket.id.clone();
        let end = self.store.write(move |tx| {
            calls::end_ticket(tx.sql, &id, &outcome)?;
            Ok(calls::ticket(tx.sql, &id, None)?
                .and_then(|it| it.outcome)
                .unwrap_or_else(|| outcome.clone()))
        });
        end.await
    }
}
