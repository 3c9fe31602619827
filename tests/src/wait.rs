//! Waits for conditions, not for fixed times.

use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. It bounds hangs; it does not measure speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Whether `holds` comes true within `limit`.
pub fn within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep((start.elapsed() / 10).clamp(ms(1), ms(50)));
    }
    true
}

#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    assert!(within(PATIENCE, holds), "gave up waiting until {what}");
}

/// Polls until `probe` yields a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    until(what, || {
        found = probe();
        found.is_some()
    });
    found.unwrap()
}
