//! A locked file for each process in its data directory. The system frees the lock when the process
//! dies, so peers on that directory can tell at once. Those elsewhere go by its heartbeat.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use llm_batcher_base::files::private_file;

use crate::queue::ProcessId;

/// A file is left behind if a peer on another machine has seen to its process.
const LEFT_BEHIND: Duration = Duration::from_secs(30 * 24 * 3600);

/// Makes `process` exist for as long as the result is kept.
pub fn announce(data_dir: &Path, process: ProcessId) -> io::Result<File> {
    let is_old = |file: &Path| {
        let age = file.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        age > Some(LEFT_BEHIND)
    };
    for file in all(data_dir).filter(|file| is_old(file) && is_locked(file) == Some(false)) {
        let _ = fs::remove_file(file);
    }
    private_file(&file_of(data_dir, process)).and_then(|file| file.lock().map(|()| file))
}

/// Whether `process` exists, if that can be told.
pub fn exists(data_dir: &Path, process: ProcessId) -> Option<bool> {
    is_locked(&file_of(data_dir, process))
}

pub fn any_exists(data_dir: &Path) -> bool {
    all(data_dir).any(|file| is_locked(&file) == Some(true))
}

/// Removes the trace of a process whose death has been committed.
pub fn forget(data_dir: &Path, process: ProcessId) {
    let _ = fs::remove_file(file_of(data_dir, process));
}

fn is_locked(file: &Path) -> Option<bool> {
    // Shared, so that two processes which look at once do not take each other for it.
    File::open(file).ok().map(|file| file.try_lock_shared().is_err())
}

fn all(data_dir: &Path) -> impl Iterator<Item = PathBuf> {
    data_dir.join("processes").read_dir().into_iter().flatten().flatten().map(|it| it.path())
}

fn file_of(data_dir: &Path, process: ProcessId) -> PathBuf {
    data_dir.join("processes").join(format!("{process:x}"))
}
