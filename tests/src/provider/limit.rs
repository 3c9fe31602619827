//! A rate limit for a script to enforce.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A bucket that starts full and refills continuously.
#[derive(Debug)]
pub struct Limit {
    per_second: f64,
    capacity: f64,
    balance: Mutex<(f64, Instant)>,
}

impl Limit {
    pub fn new(per_second: f64, capacity: f64) -> Self {
        Self { per_second, capacity, balance: Mutex::new((capacity, Instant::now())) }
    }

    /// Holds two seconds' requests: one that the batcher may spend at once, and one for those that
    /// a busy machine hands to the provider in a bunch.
    pub fn of_requests(per_second: f64) -> Self {
        Self::new(per_second, 2.0 * per_second)
    }

    /// Returns what is left after paying `cost`, or else how long it is until that can be paid.
    pub fn take(&self, cost: f64) -> Result<f64, Duration> {
        let (balance, then) = &mut *self.balance.lock().unwrap();
        let now = Instant::now();
        *balance = self.capacity.min(*balance + (now - *then).as_secs_f64() * self.per_second);
        *then = now;
        if *balance < cost {
            return Err(Duration::from_secs_f64((cost - *balance) / self.per_second));
        }
        *balance -= cost;
        Ok(*balance)
    }
}
