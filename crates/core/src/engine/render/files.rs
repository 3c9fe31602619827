//! The parent's part in reading files: it hands a worker their bytes, and keeps those that become attachments.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use llm_batcher_base::files;

use super::wire::Fault;
use crate::attachment::{Attachment, Media, blobs};
use crate::digest;
use crate::roots::Roots;

/// A worker needs several times a document's size to read it.
const LARGEST_FILE: usize = 64 << 20;
/// For one prompt. In base64, that is within the 32 MB that Anthropic takes in a request.
const MOST_ATTACHED_BYTES: usize = 20 << 20;

/// The files of one prompt.
#[derive(Default)]
pub struct Files {
    /// The path and the bytes of the one that the worker is reading.
    open: Option<(String, Vec<u8>)>,
    attachments: Vec<Attachment>,
    attached_bytes: usize,
    fault: Option<Fault>,
}

impl Files {
    /// The bytes of the file that `path` names.
    pub async fn open(&mut self, roots: &Arc<Roots>, path: String) -> Result<&[u8], Fault> {
        let roots = Arc::clone(roots);
        let opened = blocking(move || Ok((read(&roots, &path)?, path))).await;
        let (bytes, path) = opened?;
        Ok(&self.open.insert((path, bytes)).1)
    }

    pub fn being_read(&self) -> Option<&str> {
        self.open.as_ref().map(|(path, _)| path.as_str())
    }

    /// The worker has read the open file. If that is `media`, it is attached, and stored if a `data_dir` is given.
    pub async fn close(&mut self, media: Option<Media>, data_dir: Option<PathBuf>) {
        let Some(((path, bytes), media)) = self.open.take().zip(media) else { return };
        let (size, room) = (bytes.len(), MOST_ATTACHED_BYTES - self.attached_bytes);
        let attached = self.attachments.clone();
        let keep = move || {
            let digest = digest::of_bytes([&*bytes]);
            if attached.iter().any(|it| it.digest == digest) {
                return Ok(None);
            }
            if size > room {
                let most = MOST_ATTACHED_BYTES >> 20;
                return Err(Fault::File(format!(
                    "`{path}` takes the task's attachments past {most} MiB; shrink or split it"
                )));
            }
            let stored =
                data_dir.map_or(Ok(()), |data_dir| blobs::store(&data_dir, &digest, &bytes));
            stored.map_err(|error| {
                Fault::File(format!(
                    "`{path}` cannot be kept in the data directory ({error}); free some space"
                ))
            })?;
            Ok(Some(Attachment { digest, media, base64: Arc::default() }))
        };
        match blocking(keep).await {
            Ok(None) => {}
            Ok(Some(attachment)) => {
                self.attached_bytes += size;
                self.attachments.push(attachment);
            }
            Err(fault) => self.fault = Some(fault),
        }
    }

    pub fn into_attachments(self) -> Result<Vec<Attachment>, Fault> {
        self.fault.map_or(Ok(self.attachments), Err)
    }
}

fn read(roots: &Roots, path: &str) -> Result<Vec<u8>, Fault> {
    let (file, mut bytes) = (roots.file(path).map_err(Fault::Template)?, Vec::new());
    files::open(&file)
        .and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            Fault::File(format!("`{path}` cannot be read ({error}); check its permissions"))
        })?;
    if bytes.len() > LARGEST_FILE {
        return Err(Fault::File(format!("`{path}` is over {} MiB; split it", LARGEST_FILE >> 20)));
    }
    Ok(bytes)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Fault::File(error.to_string()))?
}
