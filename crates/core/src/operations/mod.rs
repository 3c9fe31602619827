//! What a process does to the store. Each operation loads rows from `storage`, lets `queue` decide,
//! and saves the changes, inside a [`Transaction`].

pub mod control;
pub mod dispatch;
mod effects;
pub mod finish;

pub mod lease;
pub mod listing;
pub mod plans;
mod process;
pub mod provider_batch;
pub mod query;
pub mod quota;
pub mod reuse;
pub mod revive;
mod rows;
pub mod schedules;
mod selection;
pub mod settle;
pub mod status;
pub mod submit;
pub mod summary;
pub mod tally;
mod task_changes;
#[cfg(test)]
mod tests;
pub mod training;
mod transaction;
pub mod upkeep;

pub use effects::{Effects, Reservation};
pub use process::Process;
pub use transaction::Transaction;
