//! What processes cost, as Linux accounts for it.

use std::fs::{read_dir, read_to_string};
use std::time::Duration;

use crate::process::children;

/// The CPU time of `pid` and its children so far, over the threads that are still alive.
pub fn cpu(pid: u32) -> Duration {
    let threads = read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanoseconds = threads.filter_map(|thread| {
        read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum()) + children(pid).into_iter().map(cpu).sum::<Duration>()
}

/// The CPU time of `pid` alone, over all the threads that it has had, in hundredths of a second.
pub fn cpu_with_ended_threads(pid: u32) -> Duration {
    let stat = read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    Duration::from_millis(
        10 * user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>(),
    )
}

/// The peak resident memory of `pid` and its children, in megabytes.
pub fn peak_memory(pid: u32) -> f64 {
    try_peak_memory(pid).unwrap()
}

/// `None` once it has ended.
pub fn try_peak_memory(pid: u32) -> Option<f64> {
    let status = read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kilobytes: f64 = line.trim_end_matches("kB").trim().parse().ok()?;
    Some(kilobytes / 1_024.0 + children(pid).into_iter().filter_map(try_peak_memory).sum::<f64>())
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
