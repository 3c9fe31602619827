//! Loads and writes whole sets of rows. It does not know why a batch was chosen.
//!
//! There is a module for each table, and their SQL is written once: it keeps to what SQLite and
//! PostgreSQL both accept. All that differs is behind [`Database`].

pub mod accounts;
mod clock;
pub mod events;
pub mod jobs;
pub mod lanes;
pub mod peers;
pub mod profiles;
pub mod provider_batches;
pub mod requests;
pub mod retention;
pub mod schedules;
mod sql;
pub mod sqlite;
pub mod state;
pub mod tasks;

use llm_batcher_base::time::Millis;

pub use clock::{Clock, Moment};
pub use sql::{MOST_ROWS, Row, Sql, Statement};

use crate::queue::ProcessId;
use crate::task::Error;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// A snapshot. It waits for no writer.
    Read,
    /// Excludes every other writer, in all processes, until it ends.
    Write,
}

/// One connection, used by one thread at a time.
///
/// The order of calls is [`begin`](Self::begin), any number of [`run`](Self::run), then
/// [`commit`](Self::commit) or [`rollback`](Self::rollback). After an error only `rollback` may
/// follow. Every error names its cause and remedy.
pub trait Database: Send {
    /// Starts a transaction, and tells the time once any lock is held. Returns `None`, after a
    /// short wait, if another process keeps the lock. Fails if a later release has migrated the store.
    fn begin(&mut self, access: Access) -> Result<Option<Moment>>;

    /// Runs one statement, and gives `visit` its rows until it returns false. `visit` may run other
    /// statements. Returns how many rows were changed.
    fn run(
        &self,
        statement: Statement<'_>,
        visit: &mut dyn FnMut(&mut Row<'_>) -> Result<bool>,
    ) -> Result<usize>;

    /// `Ok` means that every later transaction of any process sees the changes.
    fn commit(&mut self) -> Result<()>;

    fn rollback(&mut self);

    /// The time between transactions, on the clock of [`Moment::now`].
    fn now(&self) -> Millis;

    /// Whether another connection has committed since the last call. It is polled, and must be cheap.
    fn peers_wrote(&mut self) -> bool;

    /// Fails if this connection no longer reaches the store that others see, and must be replaced.
    fn check_in_place(&self) -> Result<()>;

    /// Says who keeps the lock, after `begin` has returned `None`.
    fn blocker(&self) -> Error;

    /// Makes `process` exist for as long as this connection does.
    fn announce(&mut self, process: ProcessId) -> Result<()>;

    /// Whether `process` exists, if that can be told.
    fn exists(&self, process: ProcessId) -> Option<bool>;

    /// Removes the traces of a process whose death has been committed.
    fn forget(&self, process: ProcessId);

    /// Gives some free space back to the system, between transactions. Returns whether more is left.
    fn shrink(&mut self) -> Result<bool>;
}
