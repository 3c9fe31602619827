//! Where the stores are: in the data directory, unless a database is named.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config;

use crate::postgres::{Address, Postgres};
use crate::schemas::Schema;
use crate::sqlite::{self, Sqlite};
use crate::{Database, Result};

#[derive(Debug, Clone)]
pub enum Location {
    Directory(PathBuf),
    Postgres(Arc<Address>),
}

impl Location {
    /// As the configuration or the environment says; or else what to tell the user. Nothing is opened.
    pub fn configured(database: &config::Database, data_dir: &Path) -> Result<Self, String> {
        let Some((url, setting)) = database.url()? else {
            return Ok(Self::Directory(data_dir.into()));
        };
        Ok(Self::Postgres(Arc::new(Address::parse(&url, &setting)?)))
    }

    /// Whether other machines may use the same stores.
    pub fn spans_machines(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Returns once all that any process has committed to a store would survive a power cut.
    pub fn flush(&self, schema: &Schema) -> Result<()> {
        match self {
            Self::Directory(dir) => sqlite::flush(&dir.join(schema.file)),
            // It flushes every commit itself.
            Self::Postgres(_) => Ok(()),
        }
    }

    /// Opens a store, which is created or migrated if need be. The connection waits for so much
    /// `patience` for a lock that another process holds.
    pub fn open(&self, schema: &'static Schema, patience: Duration) -> Result<Box<dyn Database>> {
        Ok(match self {
            Self::Directory(dir) => Box::new(Sqlite::open(dir, schema, patience)?),
            Self::Postgres(address) => Box::new(Postgres::open(address, schema, patience)?),
        })
    }
}
