//! What both llm-batcher servers need in order to speak MCP to real hosts.
//!
//! A server implements [`Tools`], describes each one with [`tool`], reads its input with
//! [`Arguments::parse`], and hands itself to [`serve_stdio`] inside [`run`]. [`Client`] is the
//! other side: it starts a server and calls it.

mod arguments;
mod call;
mod client;
pub mod http;
mod locations;
mod log;
mod process;
mod refusal;
mod reload;
mod schema;
mod server;
mod stdio;
mod task;
mod tool;

pub use arguments::Arguments;
pub use call::Call;
pub use client::{CallError, Client};
pub use locations::Locations;
pub use log::announce;
pub use process::{run, stop_requested, termination_requested};
pub use refusal::Refusal;
pub use reload::Reloader;
pub use rmcp::model::Tool;
pub use server::{Server, Tools};
pub use stdio::serve_stdio;
pub use task::{Task, TaskState};
pub use tool::{Description, Effect, tool};

/// Hosts cut a longer result, or turn it into a file.
pub const LONGEST_RESULT: usize = 45_000;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
