//! Deletes the attachments of jobs that have gone. Every process does, since the files are its own machine's.

use std::collections::HashSet;
use std::ffi::OsString;
use std::sync::Weak;
use std::time::Duration;

use super::Engine;
use crate::attachment::blobs;
use crate::storage::tasks;

const EVERY: Duration = Duration::from_secs(3_600);

pub(super) async fn keep_sweeping(engine: Weak<Engine>) {
    while let Some(engine) = engine.upgrade() {
        // After a failure, the next sweep tries again.
        let _ = sweep(&engine).await;
        drop(engine);
        tokio::time::sleep(EVERY).await;
    }
}

async fn sweep(engine: &Engine) -> Option<()> {
    // A job ends after its attachments were stored, so they are this old by the time that it is purged.
    let kept = Duration::from_millis(engine.setup.config.limits.retention().unsigned_abs());
    let data_dir = engine.setup.data_dir.clone();
    let old = move || blobs::unused_for(&data_dir, kept);
    if tokio::task::spawn_blocking(old.clone()).await.ok()?.is_empty() {
        return Some(());
    }
    // A store purges its old jobs when it opens.
    engine.ready().await.ok()?;
    let needed = engine.store.read(|tx| tasks::attachments(tx.sql)).await.ok()?;
    let needed: HashSet<OsString> = needed.into_iter().map(|it| it.digest.into()).collect();
    let delete = move || {
        let mut unneeded =
            old().into_iter().filter(|blob| !needed.contains(blob.file_name().unwrap_or_default()));
        unneeded.try_for_each(std::fs::remove_file).ok()
    };
    tokio::task::spawn_blocking(delete).await.ok()?
}
