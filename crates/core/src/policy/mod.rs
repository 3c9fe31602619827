//! Decisions about what to send and when. Nothing here reads a clock, a socket or the store.

pub mod agreement;

pub mod backoff;
pub mod cache;
pub mod calibration;
pub mod credits;
pub mod evidence;
pub mod fairness;
pub mod health;
pub mod optional;
pub mod packing;
pub mod reasoning;
pub mod retry;
pub mod selector;
pub mod sizing;
pub mod spending;
pub mod terms;
pub mod throttling;
pub mod tiers;
pub mod tokens;
pub mod usage;
