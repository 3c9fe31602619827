//! This process as one of the store's peers.

use std::collections::BTreeSet;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};

use llm_batcher_base::time::Millis;
use parking_lot::{Mutex, MutexGuard};

use crate::digest::{random, random_id};
use crate::queue::JobId;
use crate::queue::wait::Wait;
use crate::queue::{AccountId, LaneId, ProcessId};
use crate::setup::Setup;
use crate::spec::Spec;
use crate::task::Error;

const CACHED_SPECS: usize = 512;
/// Instructions run to megabytes, so those longer than their share of this are weighed too.
const CACHED_CHARACTERS: usize = 32 << 20;

pub struct Process {
    pub setup: Arc<Setup>,
    id: AtomicI64,
    /// Names this process in the IDs of its events.
    pub event_source: String,
    next_event: AtomicI64,
    next_wire_id: AtomicUsize,
    specs: Mutex<HashMap<String, Arc<Spec>>>,
    findings: Mutex<Findings>,
}

/// What the writer last found, for readers to tell.
#[derive(Debug, Default)]
pub struct Findings {
    pub waits: Waits,
    /// Jobs that have more answers to give out.
    pub postponed_jobs: BTreeSet<JobId>,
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
            id: random_id().into(),
            event_source: format!("{:016x}", random()),
            next_event: 1.into(),
            next_wire_id: usize::from(random() as u16).into(),
            specs: Mutex::default(),
            findings: Mutex::default(),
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

    /// Goes on as a new process.
    pub fn change_id(&self) {
        self.id.store(random_id(), Relaxed);
    }
}
