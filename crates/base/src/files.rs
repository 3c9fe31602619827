//! Opens the files that users name, and never one that belongs to the stores.
//!
//! On Unix, closing any descriptor of a file drops all the locks that the process holds on it. A
//! mere look at `batcher.db-shm` would take SQLite's away, and let two writers corrupt the store.
//! The locks belong to the whole process, and so does the list of what is protected.

use parking_lot::RwLock;

use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The files that SQLite keeps open.
const DATABASES: [&str; 6] = [
    "batcher.db",
    "batcher.db-wal",
    "batcher.db-shm",
    "monitor.db",
    "monitor.db-wal",
    "monitor.db-shm",
];

/// The folder of the data directory that holds the pictures and scans of tasks.
pub const ATTACHMENTS: &str = "attachments";

static DATA_DIRS: RwLock<Vec<PathBuf>> = RwLock::new(Vec::new());

/// Puts the stores of `data_dir` out of reach. Other files in that folder stay usable.
pub fn protect_stores(data_dir: &Path) {
    let dir = std::path::absolute(data_dir).unwrap_or_else(|_| data_dir.into());
    let mut dirs = DATA_DIRS.write();
    if !dirs.contains(&dir) {
        dirs.push(dir);
    }
}

/// Whether `path` leads to a file of the stores, through any link, or to where one would be made.
pub fn is_store_file(path: &Path) -> bool {
    has_store_name(path) || path.metadata().is_ok_and(|found| is_database(&found))
}

/// Like [`OpenOptions::open`], but refuses the stores' files.
pub fn open_with(path: &Path, options: &OpenOptions) -> io::Result<File> {
    let refusal = || {
        let problem = "it belongs to the stores in the data directory; name another file";
        io::Error::new(io::ErrorKind::PermissionDenied, problem)
    };
    if is_store_file(path) {
        return Err(refusal());
    }
    let file = options.open(path)?;
    if file.metadata().is_ok_and(|opened| is_database(&opened)) {
        // A link has changed since the check. Only closing does harm, so it is never closed.
        std::mem::forget(file);
        return Err(refusal());
    }
    Ok(file)
}

pub fn open(path: &Path) -> io::Result<File> {
    open_with(path, OpenOptions::new().read(true))
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes).map(|_| bytes)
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
    options.create(true).truncate(false).read(true).write(true).open(file)
}

/// Makes the names in `folder` survive a power cut. Only Unix has a way to.
pub fn flush_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

fn any_data_dir(holds: impl Fn(&Path) -> bool) -> bool {
    DATA_DIRS.read().iter().any(|dir| holds(dir))
}

fn has_store_name(path: &Path) -> bool {
    let Some(path) = destination(path) else { return false };
    let is_ours = |name: &str| {
        let is_process = name.strip_prefix("processes").is_some_and(|rest| {
            rest.starts_with(['/', '\\']) && rest[1..].chars().all(|c| c.is_ascii_hexdigit())
        });
        is_process
            || Path::new(name).parent().is_some_and(|folder| folder == ATTACHMENTS)
            || DATABASES.contains(&name)
            || ["batcher.db-journal", "monitor.db-journal"].contains(&name)
            || ["batcher.lock", "monitor.lock", "outcomes.lock"].contains(&name)
    };
    any_data_dir(|dir| {
        let inside = destination(dir).and_then(|dir| path.strip_prefix(dir).ok());
        inside.and_then(Path::to_str).is_some_and(is_ours)
    })
}

/// Where `path` leads once links are followed, even if nothing is there yet.
fn destination(path: &Path) -> Option<PathBuf> {
    /// As many as Linux follows.
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MOST_LINKS {
        if let Ok(real) = path.canonicalize() {
            return Some(real);
        }
        match path.read_link() {
            Ok(target) => path = path.parent()?.join(target),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Some(destination(path.parent()?)?.join(path.file_name()?));
            }
            Err(_) => break,
        }
    }
    None
}

/// Finds hard links and mounts, which no path shows.
#[cfg(unix)]
fn is_database(file: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_same = |other: Metadata| (other.dev(), other.ino()) == (file.dev(), file.ino());
    any_data_dir(|dir| DATABASES.iter().any(|name| dir.join(name).metadata().is_ok_and(is_same)))
}

/// Elsewhere a lock belongs to its handle, and outlives the closing of any other.
#[cfg(not(unix))]
fn is_database(_: &Metadata) -> bool {
    false
}
