//! Opens a versioned SQLite store that any number of processes may share.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, TransactionBehavior};

/// How long a writer waits for another process before it gives up.
const BUSY_STEP: Duration = Duration::from_millis(1);
const BUSY_STEPS: i32 = 20_000;

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error(
        "cannot write to the data directory {}: {cause}. Free some space or make it writable, \
         or choose another with --data-dir", dir.display()
    )]
    Unwritable { dir: PathBuf, cause: String },
    #[error(
        "{} has format version {found}, newer than this program's {known}. Upgrade llm-batcher, \
         or choose another --data-dir", file.display()
    )]
    Newer { file: PathBuf, found: usize, known: usize },
    #[error(
        "{} is locked by another process. Try again; if it lasts, end the stuck process",
        file.display()
    )]
    Busy { file: PathBuf },
    #[error(
        "cannot use {}: {cause}. If the file is damaged, restore it from a backup or move it away",
        file.display()
    )]
    Damaged { file: PathBuf, cause: String },
}

impl StoreError {
    /// Says what an SQLite error on `file` means for the user.
    pub fn explain(file: &Path, error: &rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DiskFull | ReadOnly | CannotOpen | PermissionDenied | SystemIoFailure) => {
                Self::unwritable(file, error)
            }
            Some(DatabaseBusy | DatabaseLocked) => Self::Busy { file: file.into() },
            _ => Self::Damaged { file: file.into(), cause: error.to_string() },
        }
    }

    pub fn unwritable(file: &Path, cause: impl ToString) -> Self {
        Self::Unwritable { dir: file.parent().unwrap_or(file).into(), cause: cause.to_string() }
    }
}

/// Opens or creates `file` and brings it up to date. Its format version is the number of
/// `migrations` applied, so a released migration must never change.
pub fn open(file: &Path, migrations: &[&str]) -> Result<Connection, StoreError> {
    let unwritable = |error: io::Error| StoreError::unwritable(file, error);
    let explain = |error: rusqlite::Error| StoreError::explain(file, &error);

    // Switching to WAL ignores the busy handler, so processes that start together take turns.
    let turn = private_file(&file.with_extension("lock")).map_err(unwritable)?;
    turn.lock().map_err(unwritable)?;
    // Only when new: closing any descriptor of an open database drops this process's locks on it.
    if !file.exists() {
        private_file(file).map_err(unwritable)?;
    }

    let mut db = Connection::open(file).map_err(explain)?;
    db.busy_handler(Some(wait_for_writer)).map_err(explain)?;
    let found: u32 =
        db.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(explain)?;
    let (found, known) = (found as usize, migrations.len());
    if found > known {
        return Err(StoreError::Newer { file: file.into(), found, known });
    }
    configure(&db).and_then(|()| migrate(&mut db, migrations, found)).map_err(explain)?;
    Ok(db)
}

/// Opens a file for writing, creating it and its folders readable by their owner only.
pub fn private_file(file: &Path) -> io::Result<File> {
    let (mut folder, mut options) = (DirBuilder::new(), OpenOptions::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        folder.mode(0o700);
        options.mode(0o600);
    }
    if let Some(parent) = file.parent() {
        folder.recursive(true).create(parent)?;
    }
    options.create(true).truncate(false).write(true).open(file)
}

/// SQLite's own handler backs off to 100 ms, which lets a busy process starve its peers.
fn wait_for_writer(steps: i32) -> bool {
    std::thread::sleep(BUSY_STEP);
    steps < BUSY_STEPS
}

fn configure(db: &Connection) -> rusqlite::Result<()> {
    db.set_prepared_statement_cache_capacity(128);
    db.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL;
         PRAGMA temp_store = MEMORY;
         PRAGMA wal_autocheckpoint = 4000;
         PRAGMA journal_size_limit = 33554432;",
    )
}

fn migrate(db: &mut Connection, migrations: &[&str], applied: usize) -> rusqlite::Result<()> {
    if applied == migrations.len() {
        return Ok(());
    }
    let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for migration in &migrations[applied..] {
        tx.execute_batch(migration)?;
    }
    tx.pragma_update(None, "user_version", migrations.len() as u32)?;
    tx.commit()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept');";
    const SECOND: &str = "ALTER TABLE notes ADD COLUMN author;";

    #[test]
    fn an_older_store_is_migrated_and_a_newer_one_refused() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("new/store.db");
        drop(open(&file, &[FIRST]).unwrap());

        let db = open(&file, &[FIRST, SECOND]).unwrap();
        let row: (String, Option<String>) =
            db.query_one("SELECT text, author FROM notes", [], |row| row.try_into()).unwrap();
        assert_eq!(row, ("kept".into(), None));

        let refusal = open(&file, &[FIRST]).unwrap_err();
        assert!(matches!(refusal, StoreError::Newer { found: 2, known: 1, .. }), "{refusal}");
    }
}
