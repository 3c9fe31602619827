//! Lets a caller's large batches into the queue a few at a time.
//!
//! The store serves its readers and writers in order of arrival, so hundreds of full batches at
//! once would put every other company behind them.

use std::collections::HashMap;
use std::sync::Arc;

use llm_batcher_mcp_kit::http::Caller;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::request::MOST_REQUESTS;

/// For each caller.
const REQUESTS_AT_ONCE: usize = 2 * MOST_REQUESTS;
/// Batches up to this size never wait, as the bound on open requests is enough for them.
const SMALL_BATCH: usize = 16;

#[derive(Clone, Default)]
pub struct Turns(Arc<Mutex<HashMap<Caller, Turnstile>>>);

#[derive(Clone)]
pub struct Turnstile(Arc<Semaphore>);

impl Turns {
    pub fn of(&self, caller: Caller) -> Turnstile {
        let mut callers = self.0.lock();
        let new = || Turnstile(Arc::new(Semaphore::new(REQUESTS_AT_ONCE)));
        callers.entry(caller).or_insert_with(new).clone()
    }
}

impl Turnstile {
    /// Waits for a batch's turn, which lasts until the result is dropped.
    pub async fn enter(self, requests: usize) -> Option<OwnedSemaphorePermit> {
        if requests <= SMALL_BATCH {
            return None;
        }
        self.0.acquire_many_owned(requests.try_into().ok()?).await.ok()
    }
}
