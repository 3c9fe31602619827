//! Ties an MCP call to the request that made it.
//!
//! In a session, rmcp lets a call run on after its connection has gone, so that the client can
//! resume the stream. Left at that, a caller could pile up calls without end by hanging up.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Admission;

/// How many of a caller's calls may wait to be resumed.
const MOST_RESUMABLE: usize = 32;

/// The lines of one caller.
pub struct Lines {
    resumable: Arc<Semaphore>,
}

pub struct Line {
    admission: Mutex<Option<Admission>>,
    hung_up: CancellationToken,
    resumable: Arc<Semaphore>,
}

impl Lines {
    pub fn new() -> Self {
        Self { resumable: Arc::new(Semaphore::new(MOST_RESUMABLE)) }
    }

    /// A line for the call, and a guard for its reply. Dropping the guard hangs up.
    pub fn open(&self, admission: Option<Admission>) -> (Arc<Line>, DropGuard) {
        let hung_up = CancellationToken::new();
        let line = Line {
            admission: Mutex::new(admission),
            hung_up: hung_up.clone(),
            resumable: Arc::clone(&self.resumable),
        };
        (Arc::new(line), hung_up.drop_guard())
    }
}

impl Line {
    pub fn hung_up(&self) -> CancellationToken {
        self.hung_up.clone()
    }

    /// Resolves when nobody will collect the reply. A stream is resumed from one of its events, so
    /// only a call that `has_sent_events` is worth keeping.
    pub async fn abandoned(&self, has_sent_events: impl FnOnce() -> bool) {
        self.hung_up.cancelled().await;
        if has_sent_events()
            && let Ok(_place) = self.resumable.try_acquire()
        {
            // The request that resumes it will need the seat.
            self.admission.lock().take();
            std::future::pending().await
        }
    }
}
