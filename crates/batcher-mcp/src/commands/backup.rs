//! `backup`: copies the data directory while it is in use.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use llm_batcher_base::backup::{BackupError, back_up};

use super::{print, tell};
use crate::failure::Failure;

pub async fn backup(data_dir: PathBuf, dir: &Path) -> Result<ExitCode, Failure> {
    let target = dir.to_owned();
    match tokio::task::spawn_blocking(move || back_up(&data_dir, &target)).await? {
        Ok(files) => files.iter().for_each(|file| print(file.display())),
        Err(error @ (BackupError::NoStore(_) | BackupError::Occupied(_))) => {
            return Err(error.into());
        }
        Err(error) => {
            tell(format_args!("batcher-mcp: {error}"));
            return Ok(ExitCode::FAILURE);
        }
    }
    tell(format_args!(
        "The backup is whole. To restore it, stop the programs and put {} in place of the data directory.",
        dir.display()
    ));
    Ok(ExitCode::SUCCESS)
}
