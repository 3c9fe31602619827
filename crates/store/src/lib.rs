//! The batcher's store and the monitor's, on SQLite or on PostgreSQL.
//!
//! SQL is written once, and keeps to what both accept. All that differs is behind [`Database`].
//!
//! This crate serves the llm-batcher programs. Other programs should use `llm-batcher-core`.

pub mod copy;
mod error;
mod location;
mod postgres;
pub mod schemas;
#[cfg(feature = "scratch")]
pub mod scratch;
mod sql;
mod sqlite;
mod value;

use std::time::Duration;

pub use error::StoreError;
pub use location::Location;
pub use postgres::Address;
pub use sql::{MOST_ROWS, Sql, Statement, ids};
pub use sqlite::{backup, check_integrity};
pub use value::{Column, Json, Kind, Param, Row, Value};

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// How long a write waits for another process before it is refused. The largest job and a migration
/// both hold the lock for seconds.
pub const LOCK_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// A snapshot. It waits for no writer.
    Read,
    /// Excludes every other writer, in all processes, until it ends.
    Write,
}

/// Takes a row, and says whether more are wanted. It may run other statements.
pub type Visit<'a> = &'a mut dyn FnMut(&mut Row<'_>) -> bool;

/// Makes the queries that are about to be made in earnest. They return no rows to it.
pub type Reads<'a> = &'a dyn Fn(&dyn Database);

/// One connection, used by one thread at a time.
///
/// The order of calls is [`begin`](Self::begin), any number of statements, then
/// [`commit`](Self::commit) or [`rollback`](Self::rollback). After an error only `rollback` may
/// follow. Every error names its cause and remedy.
pub trait Database: Send {
    /// Starts a transaction, and [prefetches](Self::prefetch) its `first` reads. Returns whether
    /// another connection may have written since the last. Fails if a later release has migrated the
    /// store, or with [`StoreError::Busy`] if another process keeps the lock.
    fn begin(&mut self, access: Access, first: Reads<'_>) -> Result<bool>;

    /// Runs a statement whose rows fit in memory.
    fn query(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<()>;

    /// Runs a query that may have any number of rows, and fetches little more than is visited.
    fn scan(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<()> {
        self.query(statement, visit)
    }

    /// Runs a statement without waiting for it. So its failure may be that of a later call.
    fn execute(&self, statement: Statement<'_>) -> Result<()> {
        self.query(statement, &mut |_| true)
    }

    /// A hint that lets `reads` share one round trip. It changes no result, since what has been
    /// fetched is dropped at the next write.
    fn prefetch(&self, _reads: Reads<'_>) {}

    /// `Ok` means that every later transaction of any process sees the changes. After
    /// [`StoreError::InDoubt`], only [`was_committed`](Self::was_committed) can tell.
    fn commit(&mut self) -> Result<()>;

    /// What became of the commit that is in doubt. It fails until the database is back.
    fn was_committed(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn rollback(&mut self);

    /// Whether another connection may have committed since the last call. It is polled, and is cheap.
    fn peers_wrote(&mut self) -> bool;

    /// Fails if the store is no longer the one that this connection has written to.
    fn check_in_place(&self) -> Result<()>;

    /// Gives some free space back to the system, between transactions. Returns whether more is left.
    fn shrink(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// What this connection has done so far, so that tests can hold operations to a cost.
    fn effort(&self) -> Effort;
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    pub statements: u32,
    /// Of SQLite's machine.
    pub steps: u64,
    /// To PostgreSQL.
    pub round_trips: u32,
}
