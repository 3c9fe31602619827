//! Appends the outcomes of firings to their `outputFile`s: each once, by whichever process is alive
//! on the machine that fired it.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use jiff::tz::TimeZone;
use llm_batcher_base::files::{self, private_file};
use llm_batcher_core::internal::schedules::Finished;
use llm_batcher_core::internal::{Engine, Query, TaskView};
use serde::Serialize;

use super::cron::timestamp;
use crate::failure::Failure;

/// How far back to look for a line that was written just before a crash.
const LOOK_BACK: u64 = 256 << 10;
const TURN_STEP: Duration = Duration::from_millis(10);
const TURN_STEPS: u32 = 50;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    task: &'a TaskView,
    fired_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a str>,
}

/// Files every firing that has finished. Returns the files that could not be written, and why;
/// their outcomes wait for the next call.
pub async fn file_all(engine: &Engine) -> Result<HashMap<String, String>, Failure> {
    let mut unwritable = HashMap::new();
    if engine.finished_firings().await?.is_empty() {
        return Ok(unwritable);
    }
    // A server on a database may have no disk of its own, and the lock on each file is enough.
    let turn = turn(&engine.setup.data_dir).await;
    let _turn = match turn {
        Ok(None) => return Ok(unwritable),
        Err(error) if !engine.setup.location.spans_machines() => return Err(error.into()),
        turn => turn,
    };
    for firing in engine.finished_firings().await? {
        if let Some(file) = &firing.output_file {
            if unwritable.contains_key(file) {
                continue;
            }
            if let Err(error) = write(engine, &firing, file.clone()).await {
                let problem = format!(
                    "cannot append to {file} ({error}); make it writable. Outcomes are kept meanwhile"
                );
                unwritable.insert(file.clone(), problem);
                continue;
            }
        }
        engine.file_firing(firing).await?;
    }
    Ok(unwritable)
}

/// The lock that one process at a time files under, unless a peer keeps it.
async fn turn(data_dir: &Path) -> io::Result<Option<File>> {
    let lock = private_file(&data_dir.join("outcomes.lock"))?;
    for _ in 0..TURN_STEPS {
        match lock.try_lock() {
            Ok(()) => return Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(TURN_STEP).await,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Ok(None)
}

async fn write(engine: &Engine, firing: &Finished, file: String) -> Result<(), Failure> {
    let task = &engine.task(Query::job(&firing.job)).await?;
    let fired_at = timestamp(firing.at, &TimeZone::UTC);
    let line = serde_json::to_string(&Line { task, fired_at, path: firing.subject.as_deref() })?;
    Ok(tokio::task::spawn_blocking(move || append_once(file.as_ref(), &line)).await??)
}

fn append_once(path: &Path, line: &str) -> io::Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    // A pipe would block, and /dev/stdout is the protocol.
    if path.exists() && !path.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = files::open_with(path, OpenOptions::new().read(true).append(true).create(true))?;
    // Against a peer with another data directory. Some file systems have no locks.
    let is_taken = |_| {
        let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        is_taken.then(|| std::thread::sleep(TURN_STEP)).is_some()
    };
    if (0..TURN_STEPS).all(is_taken) {
        return Err(io::Error::other("another process is writing to it"));
    }
    let (length, mut tail) = (file.metadata()?.len(), Vec::new());
    file.seek(SeekFrom::Start(length.saturating_sub(LOOK_BACK + line.len() as u64)))?;
    file.read_to_end(&mut tail)?;
    if tail.split(|byte| *byte == b'\n').any(|written| written == line.as_bytes()) {
        return Ok(());
    }
    let gap = if tail.last().is_some_and(|byte| *byte != b'\n') { "\n" } else { "" };
    let written = file.write_all(format!("{gap}{line}\n").as_bytes());
    // A full disk must not leave half a line.
    written.inspect_err(|_| drop(file.set_len(length)))?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_written_before_a_crash_is_not_repeated_and_half_of_one_spoils_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("log.jsonl");
        std::fs::write(&file, "first\nsec").unwrap();
        for line in ["first", "second", "second"] {
            append_once(&file, line).unwrap();
        }
        assert_eq!(std::fs::read_to_string(file).unwrap(), "first\nsec\nsecond\n");
    }
}
