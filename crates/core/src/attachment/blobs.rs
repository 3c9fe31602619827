//! The bytes of attachments. They are files of the data directory, so that storing one holds up no transaction.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use llm_batcher_base::files::{self, ATTACHMENTS};

use super::Attachment;
use crate::digest::random_name;

/// Stores `bytes` under their `digest`; or if they are there, marks them as just used.
pub fn store(data_dir: &Path, digest: &str, bytes: &[u8]) -> io::Result<()> {
    let blob = data_dir.join(ATTACHMENTS).join(digest);
    if File::options()
        .write(true)
        .open(&blob)
        .and_then(|file| file.set_modified(SystemTime::now()))
        .is_ok()
    {
        return Ok(());
    }
    let draft = blob.with_extension(random_name());
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    let stored =
        files::private_file(&draft).and_then(write).and_then(|()| fs::rename(&draft, &blob));
    stored.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    files::flush_folder(&data_dir.join(ATTACHMENTS))
}

/// Gives each of `attachments` its bytes.
pub fn load(data_dir: &Path, attachments: &mut [Attachment]) -> io::Result<()> {
    for attachment in attachments {
        let bytes = fs::read(data_dir.join(ATTACHMENTS).join(&attachment.digest))?;
        attachment.base64 = BASE64_STANDARD.encode(bytes).into();
    }
    Ok(())
}

/// The blobs that no new task has come with for this `span`.
pub fn unused_for(data_dir: &Path, span: Duration) -> Vec<PathBuf> {
    let age = |blob: &PathBuf| blob.metadata().ok()?.modified().ok()?.elapsed().ok();
    let blobs = data_dir.join(ATTACHMENTS).read_dir().into_iter().flatten().flatten();
    blobs.map(|entry| entry.path()).filter(|blob| age(blob) > Some(span)).collect()
}
