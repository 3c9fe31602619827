//! What the writer and the readers of a process share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use llm_batcher_store::StoreError;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::flush::Flushes;
use super::watchers::Watchers;
use crate::operations::Process;
use crate::storage::{Access, Clock, Connection};

/// Two, so that one long read holds up no other. Each has a cache of its own.
pub const READERS: usize = 2;

pub struct Shared {
    pub me: Process,
    pub flushes: Flushes,
    pub events: Notify,
    pub cancellations: Notify,
    pub watchers: Mutex<Watchers>,
    clock: Arc<Clock>,
    readers: [Mutex<Option<Connection>>; READERS],
    /// Set after the writer's first try. Until then, reads would show what its upkeep is about to change.
    started: OnceLock<()>,
    closed: AtomicBool,
}

impl Shared {
    pub fn new(me: Process) -> Self {
        Self {
            me,
            flushes: Flushes::default(),
            events: Notify::new(),
            cancellations: Notify::new(),
            watchers: Mutex::default(),
            clock: Arc::new(Clock::new()),
            readers: Default::default(),
            started: OnceLock::new(),
            closed: false.into(),
        }
    }

    pub fn connect(&self, access: Access) -> Result<Connection, StoreError> {
        Connection::open(&self.me.setup.location, access, Arc::clone(&self.clock))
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
        self.me.change_id();
        self.let_go();
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.mark_started();
        self.let_go();
    }

    fn let_go(&self) {
        self.readers.iter().for_each(|reader| *reader.lock() = None);
        self.watchers.lock().wake_all();
    }
}
