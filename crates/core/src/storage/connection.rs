//! A connection to the batcher's store, whose transactions know the queue's time.

use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Database, Location, StoreError, schemas};

use super::{Access, Clock, Moment, Result, Sql, peers};

/// How long a writer asks for the lock before it reports that it is blocked.
const WRITER_PATIENCE: Duration = Duration::from_millis(200);
/// How long a reader waits to open the store, which a peer may be migrating.
const READER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Connection {
    pub db: Box<dyn Database>,
    clock: Arc<Clock>,
}

impl Connection {
    pub fn open(
        location: &Location,
        access: Access,
        clock: Arc<Clock>,
    ) -> Result<Self, StoreError> {
        let patience = if access == Access::Write { WRITER_PATIENCE } else { READER_PATIENCE };
        Ok(Self::new(location.open(&schemas::BATCHER, patience)?, clock))
    }

    pub fn new(db: Box<dyn Database>, clock: Arc<Clock>) -> Self {
        Self { db, clock }
    }

    pub fn sql(&self) -> Sql<'_> {
        Sql::new(&*self.db)
    }

    /// Starts a transaction with its `first` reads, and tells the time once any lock is held.
    pub fn begin(
        &mut self,
        access: Access,
        first: impl Fn(Sql<'_>) -> Result<()>,
    ) -> Result<Moment, StoreError> {
        let peers_wrote = self.db.begin(access, &|db| {
            if access == Access::Write {
                let _ = peers::latest_sighting(db);
            }
            let _ = first(Sql::new(db));
        })?;
        let latest = if peers_wrote { peers::latest_sighting(&*self.db)? } else { None };
        Ok(self.clock.read(latest))
    }

    /// The time between transactions, on the clock of [`Moment::now`].
    pub fn now(&self) -> Millis {
        self.clock.read(None).now
    }
}
