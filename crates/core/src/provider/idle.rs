//! Tells a silent connection from a request that waits its turn.
//!
//! A local server takes many requests and answers one at a time, so the last may hear nothing for
//! long. Its silence therefore counts only from when an earlier request last heard something.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

/// Far more requests than are ever in flight.
const REMEMBERED: usize = 1_024;

/// When the requests to one endpoint last heard from it.
#[derive(Debug, Default)]
pub struct Activity {
    started: AtomicU64,
    /// By the order of their start. Of two entries, the later request has the later time.
    heard: Mutex<BTreeMap<u64, Instant>>,
}

/// The watch on one request.
pub struct Watch<'a> {
    activity: &'a Activity,
    number: u64,
    limit: Duration,
    has_heard: bool,
}

impl Activity {
    pub fn watch(&self, limit: Duration) -> Watch<'_> {
        Watch {
            activity: self,
            number: self.started.fetch_add(1, Relaxed),
            limit,
            has_heard: false,
        }
    }
}

impl Watch<'_> {
    /// Waits for the next part of the reply, unless the connection is silent for too long.
    pub async fn next<T>(&mut self, part: impl Future<Output = T>) -> Option<T> {
        let (mut part, mut since) = (std::pin::pin!(part), Instant::now());
        loop {
            if let Ok(part) = timeout_at(since + self.limit, &mut part).await {
                self.has_heard = true;
                let mut heard = self.activity.heard.lock();
                heard.split_off(&self.number);
                heard.insert(self.number, Instant::now());
                if heard.len() > REMEMBERED {
                    heard.pop_first();
                }
                return Some(part);
            }
            let earlier =
                self.activity.heard.lock().range(..self.number).next_back().map(|(_, at)| *at);
            since = earlier.filter(|at| *at > since && !self.has_heard)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Whether a request lives to hear something after each of these silences.
    async fn survives(activity: &Activity, minutes: &[u32]) -> bool {
        let mut watch = activity.watch(5 * MINUTE);
        for silence in minutes {
            if watch.next(sleep(*silence * MINUTE)).await.is_none() {
                return false;
            }
        }
        true
    }

    #[tokio::test(start_paused = true)]
    async fn silence_is_forgiven_only_behind_an_earlier_request_and_before_the_reply_begins() {
        let (activity, busy) = (&Activity::default(), &[4, 4, 4]);
        let all = tokio::join!(
            biased;
            survives(activity, &[6]),
            survives(activity, busy),
            survives(activity, &[16]),
            survives(activity, &[1, 6]),
            survives(activity, &[22]),
        );
        assert_eq!(all, (false, true, true, false, false));
    }
}
