//! What can go wrong with a store, in words for its user.

use std::path::{Path, PathBuf};

/// A `store` is named by its file or its schema, and never by a URL, which is a secret.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error(
        "cannot write to the data directory {}: {cause}. Free some space or make it writable, \
         or choose another with --data-dir", dir.display()
    )]
    Unwritable { dir: PathBuf, cause: String },
    #[error(
        "{store} has format version {found}, newer than this program's {known}. Upgrade llm-batcher \
         and restart this program, or choose another --data-dir or database"
    )]
    Newer { store: String, found: usize, known: usize },
    #[error(
        "{store} is locked by {}, which blocks all writes. If that lasts, resume or end the stuck process",
        holder.as_deref().unwrap_or("another process")
    )]
    Busy { store: String, holder: Option<String> },
    #[error(
        "{store} was deleted or replaced while in use, and what only it held is gone. Work goes on \
         with what is there now; submit again what is missing"
    )]
    Replaced { store: String },
    #[error(
        "cannot use {store}: {cause}. If it is damaged, stop the programs that use it, then restore \
         it from a backup or move it away"
    )]
    Damaged { store: String, cause: String },
    #[error(
        "the database is unavailable ({cause}). Work resumes by itself when it is back, so try again \
         then. If this lasts, check PostgreSQL and the URL in {setting}"
    )]
    Unreachable { setting: String, cause: String },
    #[error("the database of {setting} cannot be used: {cause}; {remedy}")]
    Refused { setting: String, cause: String, remedy: &'static str },
    #[error(
        "the database became unavailable while this was being stored ({cause}), so it may have taken \
         effect. When it is back, repeat the call with the same `idempotency_key`, or look for its job first"
    )]
    InDoubt { cause: String },
}

impl StoreError {
    pub fn unwritable(file: &Path, cause: impl ToString) -> Self {
        Self::Unwritable { dir: file.parent().unwrap_or(file).into(), cause: cause.to_string() }
    }
}
