//! Wall-clock time. Processes share deadlines through their stores, so `Instant` will not do.

use std::time::{SystemTime, UNIX_EPOCH};

/// Milliseconds: a span, or a moment counted from the Unix epoch.
pub type Millis = i64;

pub const SECOND: Millis = 1_000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

pub fn now() -> Millis {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as Millis)
}

/// A span as people say it: `250 ms`, `12 s`, `5 min`, `24 h`.
pub fn spell(span: Millis) -> String {
    match span.max(0) {
        span if span < SECOND => format!("{span} ms"),
        span if span < 2 * MINUTE => format!("{} s", (span + SECOND / 2) / SECOND),
        span if span < 2 * HOUR => format!("{} min", (span + MINUTE / 2) / MINUTE),
        span => format!("{} h", span.saturating_add(HOUR / 2) / HOUR),
    }
}
