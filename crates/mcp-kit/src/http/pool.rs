//! A fixed amount of something, which requests borrow.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, timeout_at};

/// A queue that has not moved for this long is stuck behind borrowers who are in no hurry.
const STUCK: Duration = Duration::from_secs(2);

pub struct Pool {
    free: Arc<Semaphore>,
    last_lent: watch::Sender<Instant>,
}

/// Goes back to its pool when dropped.
pub struct Portion(OwnedSemaphorePermit);

impl Pool {
    pub fn new(amount: usize) -> Self {
        Self {
            free: Arc::new(Semaphore::new(amount.min(Semaphore::MAX_PERMITS))),
            last_lent: watch::Sender::new(Instant::now()),
        }
    }

    pub fn take(&self, amount: u32) -> Option<Portion> {
        Arc::clone(&self.free).try_acquire_many_owned(amount).ok().map(Portion)
    }

    /// Waits for as long as the queue moves. So a burst is served in order, while those behind a
    /// hoarder hear of it at once.
    pub async fn take_in_turn(&self, amount: usize) -> Option<Portion> {
        let amount = amount.try_into().unwrap_or(u32::MAX);
        let mut turn = pin!(Arc::clone(&self.free).acquire_many_owned(amount));
        loop {
            let last_lent = *self.last_lent.borrow();
            if let Ok(permit) = timeout_at(last_lent + STUCK, turn.as_mut()).await {
                self.last_lent.send_replace(Instant::now());
                return permit.ok().map(Portion);
            }
            if *self.last_lent.borrow() == last_lent {
                return None;
            }
        }
    }
}

impl Portion {
    pub fn shrink_to(&mut self, amount: usize) {
        drop(self.0.split(self.0.num_permits().saturating_sub(amount)));
    }
}
