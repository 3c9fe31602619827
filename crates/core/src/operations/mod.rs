//! What a process does to the store. Each operation loads rows from `storage`, lets `queue` decide,
//! and saves the changes, inside a [`Transaction`]. The `runtime` has the threads that run them.

pub mod control;
pub mod dispatch;
mod followers;
mod guarantee;
pub mod lease;
pub mod listing;
pub mod provider_batch;
pub mod query;
pub mod quota;
pub mod revive;
mod row_cache;
mod runtime;
pub mod schedules;
pub mod settle;
pub mod status;
pub mod submit;
pub mod summary;
pub mod tally;
#[cfg(test)]
mod tests;
mod transaction;
pub mod upkeep;

pub use runtime::{Assignment, Store};
pub use transaction::Transaction;
