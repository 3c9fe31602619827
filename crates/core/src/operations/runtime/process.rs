//! This process as one of the store's peers: what its writer and its readers share.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use llm_batcher_base::time::Millis;
use llm_batcher_store::StoreError;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::flush::Flushes;
use super::watchers::Watchers;
use crate::digest::{random, random_id};
use crate::queue::wait::Wait;
use crate::queue::{AccountId, LaneId, ProcessId};
use crate::setup::Setup;
use crate::spec::Spec;
use crate::storage::{Access, Clock, Connection, Result};
use crate::task::Error;

/// Two, so that one long read holds up no other. Each has a cache of its own.
pub const READERS: usize = 2;

const CACHED_SPECS: usize = 512;
/// Instructions run to megabytes, so those longer than their share of this are weighed too.
const CACHED_CHARACTERS: usize = 32 << 20;

pub struct Process {
    pub setup: Arc<Setup>,
    pub flushes: Flushes,
    pub events: Notify,
    pub cancellations: Notify,
    id: AtomicI64,
    /// Names this process in the IDs of its events.
    pub event_source: String,
    next_event: AtomicI64,
    next_wire_id: AtomicUsize,
    clock: Arc<Clock>,
    specs: Mutex<HashMap<String, Arc<Spec>>>,
    watchers: Mutex<Watchers>,
    findings: Mutex<Findings>,
    readers: [Mutex<Option<Connection>>; READERS],
    /// The writer has had its first try. Until then, reads would show what its upkeep is to change.
    started: OnceLock<()>,
    closed: AtomicBool,
}

/// What the writer last found, for readers to tell.
#[derive(Debug, Default)]
pub struct Findings {
    pub waits: Waits,
    /// Why nothing can be written.
    pub trouble: Option<Error>,
    /// That the store was replaced under this process.
    pub replaced: Option<Error>,
    /// When this process last had a heartbeat after a gap, or for the first time.
    pub back_at: Millis,
}

/// Why work that is ready cannot go, by whom that holds up.
#[derive(Debug, Default)]
pub struct Waits {
    pub pools: HashMap<String, Wait>,
    pub accounts: HashMap<AccountId, Wait>,
    pub lanes: HashMap<LaneId, Wait>,
}

impl Waits {
    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.accounts.is_empty() && self.lanes.is_empty()
    }
}

impl Process {
    pub fn new(setup: Arc<Setup>) -> Self {
        Self {
            setup,
            events: Notify::new(),
            cancellations: Notify::new(),
            id: random_id().into(),
            event_source: format!("{:016x}", random()),
            next_event: 1.into(),
            next_wire_id: usize::from(random() as u16).into(),
            clock: Arc::new(Clock::new()),
            specs: Mutex::default(),
            flushes: Flushes::default(),

            watchers: Mutex::default(),
            findings: Mutex::default(),
            readers: Default::default(),
            started: OnceLock::new(),
            closed: false.into(),
        }
    }

    pub fn id(&self) -> ProcessId {
        self.id.load(Relaxed)
    }

    /// The first of `count` new numbers for events.
    pub fn number_events(&self, count: usize) -> i64 {
        self.next_event.fetch_add(count as i64, Relaxed)
    }

    /// The first of `count` new numbers for wire IDs.
    pub fn number_wire_ids(&self, count: usize) -> usize {
        self.next_wire_id.fetch_add(count, Relaxed)
    }

    pub fn watchers(&self) -> MutexGuard<'_, Watchers> {
        self.watchers.lock()
    }

    pub fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock()
    }

    pub fn cached_spec(&self, hash: &str) -> Option<Arc<Spec>> {
        self.specs.lock().get(hash).cloned()
    }

    /// Returns the cached copy, which stays cached for as long as anyone else holds it.
    pub fn cache_spec(&self, spec: &Arc<Spec>) -> Arc<Spec> {
        let mut specs = self.specs.lock();
        if let Some(known) = specs.get(&spec.hash).filter(|known| !known.is_blanked()) {
            return Arc::clone(known);
        }
        let length = |spec: &Arc<Spec>| spec.shared.characters as usize;
        let heavy = length(spec) > CACHED_CHARACTERS / CACHED_SPECS
            && specs.values().map(length).sum::<usize>() > CACHED_CHARACTERS;
        if heavy || specs.len() >= CACHED_SPECS {
            specs.retain(|_, spec| Arc::strong_count(spec) > 1);
        }
        specs.insert(spec.hash.clone(), Arc::clone(spec));
        Arc::clone(spec)
    }

    pub fn connect(&self, access: Access) -> Result<Connection, StoreError> {
        Connection::open(&self.setup.location, access, Arc::clone(&self.clock))
    }

    /// A reader's connection, unless the store has been closed. The writer may take it away.
    pub fn reader(&self, number: usize) -> Option<MutexGuard<'_, Option<Connection>>> {
        Some(self.readers[number].lock()).filter(|_| !self.closed.load(Relaxed))
    }

    pub fn await_start(&self) {
        self.started.wait();
    }

    pub fn mark_started(&self) {
        let _ = self.started.set(());
    }

    /// Lets go of a store that has been replaced. The new one may be a backup that knows this
    /// process, with requests that it has long ended, so it goes on under another ID.
    pub fn start_anew(&self) {
        self.id.store(random_id(), Relaxed);
        self.let_go();
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.mark_started();
        self.let_go();
    }

    fn let_go(&self) {
        self.readers.iter().for_each(|reader| *reader.lock() = None);
        self.watchers().wake_all();
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("id", &self.id).finish_non_exhaustive()
    }
}
