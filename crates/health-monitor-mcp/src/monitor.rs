//! The store, as async code sees it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use llm_batcher_base::database::StoreError;
use llm_batcher_base::event::Event;
use llm_batcher_base::time::now;
use tokio::sync::Mutex;

use crate::metrics::{Scope, Summary};
use crate::store::Store;

pub struct Monitor {
    file: PathBuf,
    /// Opened on first use. A host shows a refused call's message, but seldom a dead server's.
    store: Arc<Mutex<Option<Store>>>,
}

impl Monitor {
    pub fn new(data_dir: &Path) -> Self {
        Self { file: data_dir.join("monitor.db"), store: Arc::default() }
    }

    /// Returns how many of `events` were new.
    pub async fn record(&self, events: Vec<Event>) -> Result<usize, StoreError> {
        self.with_store(move |store| store.record(&events, now())).await
    }

    pub async fn summarise(&self, scope: Scope) -> Result<Summary, StoreError> {
        let read = move |store: &mut Store| store.tallies(scope.company(), scope.span(), now());
        self.with_store(read).await.map(Summary::new)
    }

    /// Runs `work` on a thread that may block. Calls take their turns in order of arrival.
    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (file, mut slot) = (self.file.clone(), Arc::clone(&self.store).lock_owned().await);
        let turn = tokio::task::spawn_blocking(move || {
            let mut store = slot.take().map_or_else(|| Store::open(&file), Ok)?;
            let result = work(&mut store).map_err(|error| StoreError::explain(&file, &error))?;
            // Not kept after a failure, so that the next call finds a repaired or replaced file.
            *slot = Some(store);
            Ok(result)
        });
        turn.await.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
    }
}
