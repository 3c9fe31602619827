//! What the batcher and the monitor must agree on: the configuration file, where data lives, the
//! time, and the events that one sends the other.
//!
//! This crate serves the llm-batcher programs. Other programs should use `llm-batcher-core`.

pub mod api;
pub mod config;
pub mod event;
pub mod files;
pub mod job;
pub mod json;
pub mod places;
pub mod snapshot;
pub mod terminal;
pub mod text;
pub mod time;
