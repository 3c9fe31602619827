//! A durable queue that sends many small LLM prompts as few requests, within the provider's limits,
//! and hands every task its own answer.
//!
//! ```no_run
//! use llm_batcher_core::{Batcher, Event, Options, Outcome};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let batcher = Batcher::open(Some("batcher.json".as_ref()), "data".as_ref()).await?;
//!
//! let mut options = Options::default();
//! options.group = Some("guards".into());
//! options.stream = true;
//! // The closure runs when the request is about to leave, not now.
//! let task = batcher.enqueue(options, || Ok("A wolf is near. Your orders?".into())).await?;
//!
//! while let Some(event) = task.event().await {
//!     if let Event::Command { value } = event {
//!         println!("acting on {value}");
//!     }
//! }
//! if let Outcome::Failed(error) = task.outcome().await? {
//!     eprintln!("{error}");
//! }
//! # Ok(())
//! # }
//! ```

mod api_call;
mod attachment;
mod batcher;
mod consolidation;
mod cost;
mod digest;
mod engine;
mod failure;
mod messages;
mod operations;
mod policy;
mod profile;
mod provider;
mod queue;
mod review;
mod roots;
mod runtime;
mod setup;
mod spec;
mod storage;
mod task;
mod trust;

pub use batcher::{Batcher, TaskHandle};
pub use llm_batcher_base::config::{Mode, Tier};
pub use task::{Error, Event, Options, Outcome, TaskError};

/// What `batcher-mcp` is built on. Not part of the API: it changes with that program.
#[doc(hidden)]
pub mod internal {
    pub use crate::api_call::*;
    pub use crate::attachment::Media;
    pub use crate::consolidation::form;
    pub use crate::digest::digest;
    pub use crate::engine::{
        CheckedRun, Content, Engine, Entry, Flaw, Forecast, ItemUse, Listener, Reuse, Submission,
        Template, WORKER_COMMAND, is_usable_schema, run_worker,
    };

    pub use crate::failure::Code;
    pub use crate::operations::listing::{Listing, TaskView};
    pub use crate::operations::query::Query;
    pub use crate::operations::summary::JobFilter;
    pub use crate::operations::tally::{Tally, TallyCache};
    pub use crate::policy::agreement::Agreement;
    pub use crate::policy::credits::{Allowance, CHARACTERS_PER_CREDIT, RateCost};
    pub use crate::policy::tokens::Estimate;
    pub use crate::policy::usage::Usage;
    pub use crate::provider::Endpoint;
    pub use crate::provider::read_reply;
    pub use crate::queue::TaskId;
    pub use crate::queue::job::{Ownership, PromptSource};
    pub use crate::queue::task::Status;
    pub use crate::queue::wait::Wait;
    pub use crate::review::review;
    pub use crate::roots::Roots;
    pub use crate::setup::{DEFAULT_COMPANY, Setup};
    pub use crate::storage::calls::Ticket;
    pub use crate::storage::presence::any_exists as is_in_use;
    pub use crate::storage::routes::bind_to_machine;

    pub use llm_batcher_base::job::{DedupeSavings, GuaranteeView, Savings};

    pub mod schedules {
        pub use crate::failure::{Code, TaskFailure};
        pub use crate::operations::schedules::cut_short;
        pub use crate::queue::schedules::*;
    }
}
