//! The states of tasks and requests, and the rules that move them.
//!
//! Everything here is a function from loaded rows to changed ones. It knows no SQL, no HTTP and
//! none of the words that users see: `operations` loads and saves, and `messages` explains.

pub mod accounts;
pub mod admit;
pub mod audit;
pub mod billing;
pub mod cache_key;
pub mod choose;
pub mod dry_run;
mod funds;
pub mod job;
pub mod job_health;
pub mod media_support;
pub mod peers;
pub mod provider_batch;
pub mod recover;
pub mod request;
pub mod reserve;
pub mod schedules;
pub mod selection;
pub mod settle;
pub mod sources;
pub mod split;
pub mod task;
mod tier;
pub mod turn;
pub mod wait;

pub type TaskId = i64;
pub type JobId = i64;
pub type LaneId = i64;
pub type GroupId = i64;
pub type SenderQueueId = i64;
pub type AccountId = i64;
pub type RequestId = i64;
pub type ProcessId = i64;
