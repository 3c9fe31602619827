//! Drives the built programs from outside, as a host and a provider would.
//!
//! A [`Rig`] owns a scripted [`Provider`], a configuration and a data directory. It starts
//! [`Host`]s, which speak MCP to a server, and [`Run`]s of the command line. Every call blocks;
//! to have several in flight, use [`Host::start`].

mod database;
mod host;
mod installed;
mod jobs;
mod list;
pub mod pdf;
#[cfg(unix)]
pub mod process;
mod program;
mod provider;
mod replay;
mod rig;
mod served;
#[cfg(target_os = "linux")]
pub mod usage;
mod wait;

#[cfg(unix)]
pub use database::Pooler;
pub use database::{AtCommit, Cluster, Link};
pub use host::{Call, Host, REVISIONS, STATELESS};
pub use jobs::*;
pub use list::{
    assert_answered, assert_failed, assert_mentions, assert_near, column, prompts, tasks,
};
pub use program::{Output, Program, Run};
pub use provider::{
    BatchCall, Batches, Ending, Gate, Limit, LineFate, Mishap, Provider, Reply, Request, Switch,
    Task, Tokenizer, Usage, Vendor, Wire, answer_to, sse,
};
pub use replay::{LabelSet, Replay};
pub use rig::{Rig, merge};
pub use served::{Exchange, Served, Session};
pub use wait::{PATIENCE, eventually, ms, until, within};
