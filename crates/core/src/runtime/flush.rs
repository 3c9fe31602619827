//! Flushes the store to disk for whoever is about to rely on a commit. It runs beside the writer, so no other
//! commit waits for the disk.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use llm_batcher_store::{Location, schemas};
use tokio::sync::Mutex;

use crate::task::Error;

#[derive(Debug, Default)]
pub struct Flushes {
    /// How many commits this process has made, and how many of them are known to be on disk.
    commits: AtomicU64,
    flushed: Mutex<u64>,
}

impl Flushes {
    pub fn count_commit(&self) {
        self.commits.fetch_add(1, SeqCst);
    }

    /// Returns once every commit so far is on disk. Callers who come during a flush share the next.
    pub async fn catch_up(&self, location: &Location) -> Result<(), Error> {
        let needed = self.commits.load(SeqCst);
        let mut flushed = self.flushed.lock().await;
        if *flushed < needed {
            let (commits, location) = (self.commits.load(SeqCst), location.clone());
            let flush = tokio::task::spawn_blocking(move || location.flush(&schemas::BATCHER));
            flush.await.map_err(|_| Error::Stopped)??;
            *flushed = commits;
        }
        Ok(())
    }
}
