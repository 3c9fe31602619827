//! Loads and writes whole sets of rows. It does not know why a batch was chosen.
//!
//! There is a module for each table, and their SQL is written once: it keeps to what SQLite and
//! PostgreSQL both accept.

pub mod accounts;
pub mod calls;
mod clock;
mod connection;
pub mod events;
pub mod jobs;
pub mod lanes;
pub mod peers;
pub mod presence;
pub mod profiles;
pub mod provider_batches;
pub mod requests;
pub mod retention;
pub mod routes;
pub mod schedules;
pub mod state;
pub mod tasks;

pub use clock::{Clock, Moment};
pub use connection::Connection;
use llm_batcher_store::StoreError;
pub use llm_batcher_store::{Access, MOST_ROWS, Row, Statement};

use crate::task::Error;

pub type Result<T, E = Error> = std::result::Result<T, E>;
pub type Sql<'a> = llm_batcher_store::Sql<'a, Error>;

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unreachable { .. } | StoreError::InDoubt { .. } => {
                Self::Unreachable(error.to_string())
            }
            _ => Self::Store(error.to_string()),
        }
    }
}
