//! Copies both stores of a data directory as they are at one moment, while programs use them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use llm_batcher_base::files::{ATTACHMENTS, flush_folder, private_file};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, OpenFlags};

use super::file::{self, check_integrity};
use crate::{LOCK_PATIENCE, StoreError, schemas};

const BATCHER: &str = schemas::BATCHER.file;
const MONITOR: &str = schemas::MONITOR.file;
/// Writers wait meanwhile.
const CHECKPOINT_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("there is no store in {}; name the data directory with --data-dir", .0.display())]
    NoStore(PathBuf),
    #[error("{} is not an empty folder; name a new one, so that nothing is overwritten", .0.display())]
    Occupied(PathBuf),
    #[error("cannot write the backup to {}: {cause}; free some space, or name another folder", dir.display())]
    Unwritable { dir: PathBuf, cause: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Writes a data directory into `dir`, and returns its files. A store has its name only once all are
/// whole and checked.
pub fn back_up(data_dir: &Path, dir: &Path) -> Result<Vec<PathBuf>, BackupError> {
    if !data_dir.join(BATCHER).is_file() {
        return Err(BackupError::NoStore(data_dir.into()));
    }
    if dir.exists() && !dir.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(BackupError::Occupied(dir.into()));
    }
    let snapshots = snapshots(data_dir)?;
    let partial = |name: &str| dir.join(name).with_extension("partial");
    let unwritable = |cause: String| BackupError::Unwritable { dir: dir.into(), cause };
    let written = snapshots.iter().try_for_each(|(name, snapshot)| {
        copy(snapshot, &partial(name)).map_err(|error| unwritable(error.to_string()))?;
        check_integrity(&partial(name)).map_err(|error| match error {
            StoreError::Damaged { cause, .. } => {
                StoreError::Damaged { store: file::name(&data_dir.join(name)), cause }
            }
            error => error,
        })?;
        Ok(())
    });
    let attached =
        || copy_attachments(data_dir, dir).map_err(|error| unwritable(error.to_string()));
    if let Err(error) = written.and_then(|()| attached()) {
        snapshots.iter().for_each(|(name, _)| drop(fs::remove_file(partial(name))));
        return Err(error);
    }
    let name = |(name, _): &(&str, Connection)| {
        fs::rename(partial(name), dir.join(name)).map_err(|error| unwritable(error.to_string()))?;
        Ok(dir.join(name))
    };
    let files = snapshots.iter().map(name).collect::<Result<_, BackupError>>()?;
    flush_folder(dir).map_err(|error| unwritable(error.to_string()))?;
    for (_, store) in snapshots {
        // The store's log still holds what has been deleted. If it is busy, its programs empty it later.
        let _ = store.busy_timeout(CHECKPOINT_PATIENCE);
        let _ = store.execute_batch("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)");
    }
    Ok(files)
}

/// An open read of each store.
///
/// An event passes from the batcher's store to the monitor's. The monitor is held still while both reads
/// begin, or the copy could lack an event, or count a task that it has yet to send.
fn snapshots(data_dir: &Path) -> Result<Vec<(&'static str, Connection)>, StoreError> {
    let begin = |name: &str, sql: &str| {
        let file = data_dir.join(name);
        let begun =
            Connection::open_with_flags(&file, OpenFlags::SQLITE_OPEN_READ_WRITE).and_then(|db| {
                db.busy_timeout(LOCK_PATIENCE)?;
                db.execute_batch(sql).map(|()| db)
            });
        begun.map_err(|error| file::explain(&file, &error))
    };
    let read = |name| Ok((name, begin(name, "BEGIN; SELECT 1 FROM sqlite_schema WHERE false")?));
    let batcher_alone = read(BATCHER)?;
    if !data_dir.join(MONITOR).is_file() {
        return Ok(vec![batcher_alone]);
    }
    let _held = begin(MONITOR, "BEGIN IMMEDIATE")?;
    [MONITOR, BATCHER].into_iter().map(read).collect()
}

fn copy_attachments(data_dir: &Path, dir: &Path) -> io::Result<()> {
    for blob in data_dir.join(ATTACHMENTS).read_dir().into_iter().flatten() {
        let blob = blob?;
        let mut original = match File::open(blob.path()) {
            // It has been purged meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        let mut copy = private_file(&dir.join(ATTACHMENTS).join(blob.file_name()))?;
        io::copy(&mut original, &mut copy)?;
        copy.sync_all()?;
    }
    Ok(())
}

fn copy(snapshot: &Connection, file: &Path) -> Result<(), Box<dyn std::error::Error>> {
    private_file(file)?;
    let mut copy = Connection::open(file)?;
    if Backup::new(snapshot, &mut copy)?.step(-1)? != StepResult::Done {
        return Err("the copy is locked".into());
    }
    // Free pages can hold what an earlier release deleted without erasing it.
    copy.execute_batch("VACUUM")?;
    copy.close().map_err(|(_, error)| error)?;
    Ok(File::options().write(true).open(file)?.sync_all()?)
}
