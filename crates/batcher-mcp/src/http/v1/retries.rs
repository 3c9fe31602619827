//! Finds the call that an SDK's retry repeats, so that it is not paid for twice.
//!
//! SDKs send no idempotency key, only a count of their retries. So a retry takes over an earlier
//! attempt of its company with the same body. First attempts never do: equal ones may be samples.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use llm_batcher_base::api::Api;
use parking_lot::{Mutex, MutexGuard};
use sha2::{Digest, Sha256};

use super::errors::ApiError;
use super::transcript::{Reading, Transcript};

/// An SDK retries within 8 s, or within the minute that `Retry-After` may ask for.
const KEPT_FOR: Duration = Duration::from_secs(120);
/// Beyond this, the oldest replies go sooner.
const KEPT_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 1 << 10;

pub type Key = [u8; 32];
/// With a serial number, to tell equal calls apart.
type Id = (Key, u64);

pub fn key(company: Option<&str>, api: Api, body: &[u8]) -> Key {
    let head = format!("{company:?} {api:?} ");
    Sha256::new().chain_update(head).chain_update(body).finalize().into()
}

#[derive(Default)]
pub struct Retries(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    transcripts: BTreeMap<Id, Transcript>,
    serial: u64,
    /// In the order of their ends, each with its weight.
    ended: VecDeque<(Id, Instant, usize)>,
    bytes: usize,
}

/// Dropping it marks the end of a call.
pub struct Entry {
    retries: Arc<Retries>,
    id: Id,
}

impl Retries {
    pub fn add(self: Arc<Self>, key: Key, transcript: Transcript) -> Entry {
        let mut calls = self.calls();
        calls.serial += 1;
        let id = (key, calls.serial);
        calls.transcripts.insert(id, transcript);
        drop(calls);
        Entry { retries: self, id }
    }

    /// The reply to the attempt that the retry of this `count` follows, unless that has failed.
    ///
    /// An attempt that seems to have been answered may have lost its reply on the way. But if the server
    /// `has_refused` callers, the retry is more likely one of theirs, and wants a sample of its own.
    pub fn rejoin(&self, key: Key, count: u32, has_refused: bool) -> Option<Reading> {
        if count == 0 {
            return None;
        }
        let mut calls = self.calls();
        let equal = calls.transcripts.range((key, 0)..=(key, u64::MAX));
        let earlier =
            equal.filter(|(_, it)| it.retries() < count && (it.is_missed() || !has_refused));
        let (&id, transcript) = earlier.max_by_key(|(_, transcript)| transcript.is_missed())?;
        let reading = transcript.rejoin(count);
        if reading.is_none() {
            calls.transcripts.remove(&id);
        }
        reading
    }

    /// Less those that have been kept long enough.
    fn calls(&self) -> MutexGuard<'_, Calls> {
        let mut calls = self.0.lock();
        while let Some(&(id, at, bytes)) = calls.ended.front()
            && (calls.bytes > KEPT_BYTES || at.elapsed() > KEPT_FOR)
        {
            calls.ended.pop_front();
            calls.transcripts.remove(&id);
            calls.bytes -= bytes;
        }
        calls
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut calls = self.retries.calls();
        let Some(transcript) = calls.transcripts.get(&self.id) else { return };
        if std::thread::panicking() {
            let message = "this call met a bug in the batcher; report it with the log";
            let status = StatusCode::INTERNAL_SERVER_ERROR;
            transcript.end(Err(ApiError::new(status, "internal_error", message)));
        }
        let bytes = transcript.bytes() + ENTRY_BYTES;
        calls.bytes += bytes;
        calls.ended.push_back((self.id, Instant::now(), bytes));
    }
}
