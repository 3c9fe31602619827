//! Wall-clock time. Processes share deadlines through their stores, so `Instant` will not do.

use parking_lot::RwLock;

use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// Milliseconds: a span, or a moment counted from the Unix epoch.
pub type Millis = i64;

pub const SECOND: Millis = 1_000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

/// A reading of the database's clock in microseconds, and when it was heard.
static FOLLOWED: RwLock<Option<(i64, Instant)>> = RwLock::new(None);

/// The time that all who share the stores go by: the database's once that has been heard, and
/// otherwise this machine's.
pub fn now() -> Millis {
    let followed = *FOLLOWED.read();
    followed.map_or_else(local, |(micros, heard_at)| (micros + micros_since(heard_at)) / 1_000)
}

/// How far [`now`] is ahead of [`local`].
pub fn offset() -> Millis {
    let is_following = FOLLOWED.read().is_some();
    if is_following { now() - local() } else { 0 }
}

/// Takes in that the database's clock has shown `micros` at some moment since `asked_at`.
pub fn follow(micros: i64, asked_at: Instant) {
    let mut followed = FOLLOWED.write();
    let possible = micros..=micros + micros_since(asked_at);
    // A slow reply is no reason to step back.
    if !followed.is_some_and(|(then, heard_at)| possible.contains(&(then + micros_since(heard_at))))
    {
        *followed = Some((micros, Instant::now()));
    }
}

fn micros_since(moment: Instant) -> i64 {
    moment.elapsed().as_micros() as i64
}

/// This machine's own time, which its files are stamped with.
pub fn local() -> Millis {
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
