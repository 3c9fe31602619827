//! Opens a versioned SQLite store that any number of processes may share.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use llm_batcher_base::files::private_file;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use crate::{LOCK_PATIENCE, StoreError};

/// SQLite's own handler backs off to 100 ms, which lets a busy process starve its peers.
const BUSY_STEP: Duration = Duration::from_millis(1);

/// Says what an SQLite error on `file` means for the user.
pub fn explain(file: &Path, error: &rusqlite::Error) -> StoreError {
    use ErrorCode::*;
    match error.sqlite_error_code() {
        Some(DiskFull | ReadOnly | CannotOpen | PermissionDenied | SystemIoFailure) => {
            StoreError::unwritable(file, error)
        }
        Some(DatabaseBusy | DatabaseLocked) => busy(file),
        _ => StoreError::Damaged { store: name(file), cause: error.to_string() },
    }
}

fn busy(file: &Path) -> StoreError {
    StoreError::Busy {
        store: name(file),
        holder: lock_holder(file).map(|pid| format!("process {pid}")),
    }
}

pub fn name(file: &Path) -> String {
    file.display().to_string()
}

/// A connection that can tell when its file is no longer the one it opened.
#[derive(Debug)]
pub struct StoreFile {
    connection: Connection,
    file: PathBuf,
    /// The database, its log and the log's index.
    parts: [(PathBuf, Option<FileId>); 3],
    version: usize,
}

impl StoreFile {
    /// Opens or creates `file` and brings it up to date. It waits no longer than `patience` for a
    /// lock that another process holds.
    pub fn open(file: &Path, migrations: &[&str], patience: Duration) -> Result<Self, StoreError> {
        let unwritable = |error: io::Error| StoreError::unwritable(file, error);
        let explain = |error: rusqlite::Error| explain(file, &error);

        let mut turn = take_turn(file, patience)?;
        set_stale_log_aside(file, &mut turn).map_err(unwritable)?;
        // Only when new: closing any descriptor of an open database drops this process's locks on it.
        if !file.exists() {
            private_file(file).map_err(unwritable)?;
        }
        let mut connection = Connection::open(file).map_err(explain)?;
        connection.busy_timeout(patience).map_err(explain)?;
        let applied = version_at_most(&connection, file, migrations.len())?;
        prepare(&mut connection, migrations, applied).map_err(explain)?;
        wait_for_writers(&mut connection, patience).map_err(explain)?;

        let parts = ["", "-wal", "-shm"].map(|suffix| {
            let path = beside(file, suffix);
            let id = FileId::of(&path);
            (path, id)
        });
        // Without this note a replaced file is only harder to tell.
        let _ = turn.set_len(0).and_then(|()| turn.rewind()).and_then(|()| {
            turn.write_all(format!("{:?}\n{:?}", parts[0].1, parts[1].1).as_bytes())
        });
        Ok(Self { connection, file: file.into(), parts, version: migrations.len() })
    }

    /// An empty store that lasts as long as its connection.
    #[cfg(feature = "scratch")]
    pub fn in_memory(migrations: &[&str]) -> rusqlite::Result<Self> {
        let mut connection = Connection::open_in_memory()?;
        prepare(&mut connection, migrations, 0)?;
        let parts = Default::default();
        Ok(Self { connection, file: PathBuf::new(), parts, version: migrations.len() })
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Fails if one of its files has been deleted or replaced. Nobody would see what is written then.
    pub fn check_in_place(&self) -> Result<(), StoreError> {
        let in_place = |(path, id): &(PathBuf, Option<FileId>)| FileId::of(path) == *id;
        if self.parts.iter().all(in_place) {
            return Ok(());
        }
        if in_place(&self.parts[0]) {
            // Only the log has gone. This saves what it held, while it is still open.
            let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        }
        Err(StoreError::Replaced { store: name(&self.file) })
    }

    /// Fails if a later release has migrated the store since it was opened.
    pub fn check_version(&self) -> Result<(), StoreError> {
        version_at_most(&self.connection, &self.file, self.version).map(drop)
    }
}

impl Deref for StoreFile {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

/// Flushes the log of the store in `file`. Every commit is either there, or has been checkpointed and flushed.
pub fn flush(file: &Path) -> Result<(), StoreError> {
    // Unlike the database and the log's index, the log holds no lock that closing it would drop.
    let log = File::options().write(true).open(beside(file, "-wal"));
    log.and_then(|log| log.sync_data()).map_err(|error| StoreError::unwritable(file, error))
}

/// Reads every page and index of the store in `file`.
pub fn check_integrity(file: &Path) -> Result<(), StoreError> {
    let finding =
        Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE).and_then(|mut db| {
            wait_for_writers(&mut db, LOCK_PATIENCE)?;
            db.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0))
        });
    match finding.map_err(|error| explain(file, &error))? {
        finding if finding == "ok" => Ok(()),
        finding => {
            let cause = format!("it is damaged ({})", finding.lines().last().unwrap_or_default());
            Err(StoreError::Damaged { store: name(file), cause })
        }
    }
}

/// Tells a file from another that has taken its name, or its inode's number.
#[derive(Debug, Clone, Copy, PartialEq)]
struct FileId {
    inode: u64,
    created: Option<std::time::SystemTime>,
}

impl FileId {
    /// `None` if there is no file; and on Windows, where an open one cannot be replaced.
    fn of(path: &Path) -> Option<Self> {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let found = path.metadata().ok()?;
            Some(Self { inode: found.ino(), created: found.created().ok() })
        }
        #[cfg(not(unix))]
        path.metadata().ok().and(None)
    }
}

fn beside(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Switching to WAL ignores the busy handler, so processes that start together take turns.
fn take_turn(file: &Path, patience: Duration) -> Result<File, StoreError> {
    let unwritable = |error: io::Error| StoreError::unwritable(file, error);
    let (turn, start) =
        (private_file(&file.with_extension("lock")).map_err(unwritable)?, Instant::now());
    loop {
        match turn.try_lock() {
            Ok(()) => return Ok(turn),
            Err(TryLockError::Error(error)) => return Err(unwritable(error)),
            Err(_) if start.elapsed() > patience => return Err(busy(file)),
            Err(_) => std::thread::sleep(BUSY_STEP),
        }
    }
}

/// If only the database was deleted or replaced, SQLite would apply the old one's log to the new
/// one. The `turn` file says which two belonged together.
fn set_stale_log_aside(file: &Path, turn: &mut File) -> io::Result<()> {
    let (log, mut noted) = (beside(file, "-wal"), String::new());
    let _ = turn.read_to_string(&mut noted);
    let is_another = noted.split_once('\n').is_some_and(|(database, its_log)| {
        let now = |path: &Path| format!("{:?}", FileId::of(path));
        its_log == now(&log) && database != now(file)
    });
    if log.exists() && (is_another || !file.exists()) {
        std::fs::rename(&log, beside(file, "-wal.stale"))?;
        let _ = std::fs::remove_file(beside(file, "-shm"));
    }
    Ok(())
}

/// The process that holds SQLite's write lock, where the system tells.
fn lock_holder(file: &Path) -> Option<u32> {
    /// The byte of the log's index that a writer locks.
    const WRITE_LOCK: &str = "120";
    let inode = format!(":{}", FileId::of(&beside(file, "-shm"))?.inode);
    std::fs::read_to_string("/proc/locks").ok()?.lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, "WRITE", pid, on, WRITE_LOCK, _] if on.ends_with(&inode) => pid.parse().ok(),
            _ => None,
        }
    })
}

fn wait_for_writers(db: &mut Connection, patience: Duration) -> rusqlite::Result<()> {
    db.busy_handler(Some(move |steps: i32| {
        std::thread::sleep(BUSY_STEP);
        BUSY_STEP * steps.unsigned_abs() < patience
    }))
}

fn version_at_most(db: &Connection, file: &Path, known: usize) -> Result<usize, StoreError> {
    let found = db
        .prepare_cached("PRAGMA user_version")
        .and_then(|mut it| it.query_one([], |row| row.get::<_, u32>(0)));
    match found.map_err(|error| explain(file, &error))? as usize {
        found if found > known => Err(StoreError::Newer { store: name(file), found, known }),
        found => Ok(found),
    }
}

fn prepare(db: &mut Connection, migrations: &[&str], applied: usize) -> rusqlite::Result<()> {
    db.set_prepared_statement_cache_capacity(256);
    // Otherwise a statement is planned anew whenever a value that its plan saw has changed.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    if applied == 0 {
        // Lets the file shrink. It is free only before the first page is written.
        db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    db.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL;
         PRAGMA secure_delete = ON;
         PRAGMA wal_autocheckpoint = 4000;
         PRAGMA journal_size_limit = 33554432;",
    )?;
    if applied < migrations.len() {
        let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        migrations[applied..].iter().try_for_each(|migration| tx.execute_batch(migration))?;
        tx.pragma_update(None, "user_version", migrations.len() as u32)?;
        tx.commit()?;
    }
    // Only now, since a migration may sort more than memory holds. The read opens the log.
    db.execute_batch("PRAGMA temp_store = MEMORY; SELECT 1 FROM sqlite_schema WHERE false;")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept');";
    const SECOND: &str = "ALTER TABLE notes ADD COLUMN author;";

    fn open(file: &Path, migrations: &[&str]) -> Result<StoreFile, StoreError> {
        StoreFile::open(file, migrations, LOCK_PATIENCE)
    }

    #[test]
    fn an_older_store_is_migrated_and_a_newer_one_refused() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("new/store.db");
        let older = open(&file, &[FIRST]).unwrap();

        let db = open(&file, &[FIRST, SECOND]).unwrap();
        let row: (String, Option<String>) =
            db.query_one("SELECT text, author FROM notes", [], |row| row.try_into()).unwrap();
        assert_eq!(row, ("kept".into(), None));

        let refusal = open(&file, &[FIRST]).unwrap_err();
        assert!(matches!(refusal, StoreError::Newer { found: 2, known: 1, .. }), "{refusal}");
        assert!(matches!(older.check_version(), Err(StoreError::Newer { .. })));
    }

    #[cfg(unix)]
    #[test]
    fn a_file_that_takes_the_place_of_an_open_one_is_noticed_and_opens_as_it_is() {
        let dir = tempfile::tempdir().unwrap();
        let [file, backup] = ["store.db", "backup.db"].map(|name| dir.path().join(name));
        drop(open(&backup, &[FIRST]).unwrap());
        let old = open(&file, &[FIRST]).unwrap();
        old.execute_batch("UPDATE notes SET text = 'only in the old log'").unwrap();
        assert!(old.check_in_place().is_ok());

        std::fs::rename(&backup, &file).unwrap();
        assert!(matches!(old.check_in_place(), Err(StoreError::Replaced { .. })));
        let new = open(&file, &[FIRST]).unwrap();
        drop(old);
        let text: String = new.query_one("SELECT text FROM notes", [], |row| row.get(0)).unwrap();
        assert_eq!(text, "kept");
        assert!(new.check_in_place().is_ok() && check_integrity(&file).is_ok());
    }
}
