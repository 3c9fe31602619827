//! One transaction of the writer, from its start to all that follows from its commit.
//!
//! A commit whose reply is lost may have been made. It is kept, and nothing else is written, until
//! the database has said whether it was. Then it has its usual consequences, or its operations run again.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use llm_batcher_store::{LOCK_PATIENCE, StoreError};

use super::{Operation, QUIET_BEFORE_SHRINKING, Writer};
use crate::operations::dispatch::{self, Dispatched};
use crate::operations::finish::finish;
use crate::operations::{Effects, Reservation, Transaction, lease};
use crate::runtime::Assignment;
use crate::storage::{Access, Connection, Result, Sql, presence};
use crate::task::Error;

/// Why a transaction was not committed.
pub enum Abort {
    /// Another process keeps the lock.
    Blocked(Error),
    /// None could be begun.
    Unavailable(Error),
    Failed(Error),
    Panicked(Box<dyn Any + Send>),
}

impl Abort {
    pub fn error(self) -> Error {
        match self {
            Self::Blocked(error) | Self::Unavailable(error) | Self::Failed(error) => error,
            Self::Panicked(_) => Error::Store("the queue met a bug; report it with the log".into()),
        }
    }

    /// Whether any other transaction would fare no better.
    pub fn is_general(&self) -> bool {
        matches!(self, Self::Blocked(_) | Self::Unavailable(_))
    }

    fn before_work(error: StoreError) -> Self {
        match error {
            StoreError::Busy { .. } => Self::Blocked(error.into()),
            // The next try opens what is there now.
            StoreError::Replaced { .. } => Self::Failed(error.into()),
            _ => Self::Unavailable(error.into()),
        }
    }
}

/// What is owed once a transaction is known to be committed.
pub struct Commit {
    operations: Vec<Operation>,
    dispatched: Option<Dispatched>,
    effects: Effects,
}

impl Writer {
    /// Runs `work` wholly or not at all. The `operations` are taken if they need not run again.
    pub(super) fn transact(
        &mut self,
        operations: &mut Vec<Operation>,
        work: impl FnOnce(&mut Transaction<'_>, &mut [Operation]) -> Result<Option<Dispatched>>,
    ) -> Result<(), Abort> {
        let outcome = self.try_transaction(operations, work);
        if outcome.is_err() {
            self.store.iter_mut().for_each(|store| store.db.rollback());
            self.disconnect_if_replaced();
        }
        outcome
    }

    fn try_transaction(
        &mut self,
        operations: &mut Vec<Operation>,
        work: impl FnOnce(&mut Transaction<'_>, &mut [Operation]) -> Result<Option<Dispatched>>,
    ) -> Result<(), Abort> {
        assert!(self.in_doubt.is_none(), "nothing is written past a doubt");
        let store = self.store.take().map_or_else(|| self.connect(), Ok)?;
        let (store, shared) = (self.store.insert(store), &*self.shared);
        let first = |sql: Sql<'_>| match operations.is_empty() {
            true => dispatch::prefetch_reads(sql, &shared.me.setup),
            false => Operation::prefetch_reads(sql, operations),
        };
        let moment = store.begin(Access::Write, first).map_err(Abort::before_work)?;
        let mut tx = Transaction::new(store.sql(), &shared.me, moment);
        let done = catch_unwind(AssertUnwindSafe(|| Ok((work(&mut tx, operations)?, finish(tx)?))));
        let (dispatched, effects) = done.map_err(Abort::Panicked)?.map_err(Abort::Failed)?;

        if !effects.after_commit.is_empty() {
            shared.watchers.lock().hold();
        }
        let commit = || Commit { operations: std::mem::take(operations), dispatched, effects };
        match store.db.commit() {
            Ok(()) => self.conclude(commit()),
            Err(doubt @ StoreError::InDoubt { .. }) => {
                self.in_doubt = Some((commit(), doubt.into()));
                if self.resolve_doubt(operations)? == Some(false) {
                    let lost = "the database lost the connection before this was stored; try again";
                    return Err(Abort::Failed(Error::Unreachable(lost.into())));
                }
            }
            Err(error) => return Err(Abort::Failed(error.into())),
        }
        Ok(())
    }

    fn connect(&mut self) -> Result<Connection, Abort> {
        let (shared, setup) = (&self.shared, &self.shared.me.setup);
        let store = shared.connect(Access::Write).map_err(Abort::before_work)?;
        self.presence = None;
        match presence::announce(&setup.data_dir, shared.me.id()) {
            Ok(presence) => self.presence = Some(presence),
            // Such a server needs no disk of its own, and its heartbeat speaks for it.
            Err(_) if setup.location.spans_machines() => {}
            Err(error) => {
                let (dir, cause) = (setup.data_dir.clone(), error.to_string());
                return Err(Abort::before_work(StoreError::Unwritable { dir, cause }));
            }
        }
        Ok(store)
    }

    /// Concludes any commit that is in doubt, or puts its operations before the `others`. Returns
    /// whether it was made.
    pub(super) fn resolve_doubt(
        &mut self,
        others: &mut Vec<Operation>,
    ) -> Result<Option<bool>, Abort> {
        let Some((mut commit, doubt)) = self.in_doubt.take() else { return Ok(None) };
        let outcome = self.store.as_mut().map_or(Ok(false), |store| store.db.was_committed());
        match &outcome {
            Ok(true) => self.conclude(commit),
            Ok(false) => drop(others.splice(..0, commit.operations)),
            Err(_) => {
                let overdue =
                    commit.operations.extract_if(.., |it| it.since.elapsed() >= LOCK_PATIENCE);
                overdue.for_each(|operation| operation.reply(Ok(Err(doubt.clone()))));
                self.in_doubt = Some((commit, doubt));
            }
        }
        outcome.map(Some).map_err(Abort::before_work)
    }

    /// Tells the callers of a commit that will stay in doubt.
    pub(super) fn give_up_doubt(&mut self) {
        let Some((commit, doubt)) = self.in_doubt.take() else { return };
        commit.operations.into_iter().for_each(|it| it.reply(Ok(Err(doubt.clone()))));
    }

    fn conclude(&mut self, Commit { operations, dispatched, effects }: Commit) {
        self.note_delay(effects.reservations);
        let shared = &*self.shared;
        shared.flushes.count_commit();
        for action in effects.after_commit {
            let _ = catch_unwind(AssertUnwindSafe(action));
        }
        shared.watchers.lock().tell(&effects.ended_tasks);
        effects
            .dead_processes
            .into_iter()
            .for_each(|process| presence::forget(&shared.me.setup.data_dir, process));
        self.owes_shrinking |= effects.has_purged;
        if !effects.ended_tasks.is_empty() {
            // Their prompts are still in SQLite's log.
            self.owes_shrinking = true;
            self.shrink_at = self.shrink_at.max(Instant::now() + QUIET_BEFORE_SHRINKING);
        }
        if !effects.events.is_empty() {
            shared.events.notify_one();
        }
        if effects.has_cancelled_running_task {
            shared.cancellations.notify_waiters();
        }
        let Some(Dispatched { leases, claims, waits, alarm }) = dispatched else {
            return operations.into_iter().for_each(|operation| operation.reply(Ok(Ok(()))));
        };
        let mut findings = shared.me.findings();
        if matches!(findings.trouble.take(), Some(Error::Unreachable(_))) {
            tracing::warn!("the database is back");
        }
        (findings.waits, self.alarm) = (waits, alarm);
        drop(findings);
        operations.into_iter().for_each(|operation| operation.reply(Ok(Ok(()))));
        leases.into_iter().map(|lease| Assignment::Request(lease.into())).for_each(&self.send);
        claims
            .into_iter()
            .map(|claim| Assignment::ProviderBatch(claim.into()))
            .for_each(&self.send);
    }

    /// Credits refill during a slow commit. Spent at once, they would reach the provider together
    /// with the requests that it has `reserved`, so the next transaction starts by correcting them.
    fn note_delay(&mut self, mut reserved: Vec<Reservation>) {
        reserved
            .retain(|it| self.store.as_ref().is_some_and(|store| it.ticket.is_late(store.now())));
        if !reserved.is_empty() {
            self.waiting
                .push_back(Operation::new(None, move |tx| lease::leave_late(tx, &reserved)).0);
        }
    }
}
