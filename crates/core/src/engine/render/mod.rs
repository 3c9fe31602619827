//! Builds prompts from templates and closures.
//!
//! A template is a caller's program, and fuel does not bound all it can do: it can overflow the
//! stack, or spin within one step. Neither can be stopped in a thread. So templates are compiled and
//! rendered only in workers, which are child processes with limits. So are the documents that they read.
//!
//! [`batch`] and [`template`] ask a [`renderer`], which borrows a [`child`] from the [`pool`]. At
//! the other end of the [`wire`], the [`worker`] runs [`jinja`] within its [`limits`].

pub(super) mod batch;
mod child;
mod files;
mod jinja;
mod limits;
mod measure;
mod nesting;
mod pool;
mod renderer;
mod template;
mod wire;
mod worker;

pub use batch::PromptFn;
pub use child::WORKER_COMMAND;
pub(super) use pool::Pool;
pub use template::{Flaw, Template};
pub use wire::ItemUse;
pub use worker::{Content, run_worker};

fn too_long(limit: usize) -> String {
    format!("the prompt came to over {limit} bytes; shorten it, or raise `limits.maxPromptBytes`")
}

fn usable(prompt: String, limit: usize) -> Result<String, String> {
    match prompt.trim().is_empty() {
        true => Err("the prompt came out blank; make it produce some text".into()),
        false if prompt.len() > limit => Err(too_long(limit)),
        false => Ok(prompt),
    }
}
