//! Black-box tests of the built programs. They are one executable, so that they link once.

mod answers;
mod arguments;
mod batching;
mod conformance;
mod credits;
#[cfg(target_os = "linux")]
mod lifetime;
mod library;
mod llm_batch;
mod order;
mod processes;
mod provider_errors;
mod replies;
mod results;
mod run;
mod savings;
mod setup;
mod stream;
mod templates;
mod wire;
