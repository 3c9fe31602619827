//! What the batcher and the monitor must agree on: the configuration file, where data lives, how a
//! store is opened, and the events that one sends the other.
//!
//! This crate serves the llm-batcher programs. Other programs should use `llm-batcher-core`.

pub mod api;
pub mod backup;
pub mod config;
pub mod database;
pub mod event;
pub mod files;
pub mod job;
pub mod places;
pub mod snapshot;
pub mod terminal;
pub mod text;
pub mod time;
