//! `backup`: copies the data directory while it is in use.

use std::path::Path;
use std::process::ExitCode;

use llm_batcher_store::Location;
use llm_batcher_store::backup::{BackupError, back_up};

use super::{print, tell};
use crate::failure::Failure;

const IN_DATABASE: &str = "the stores are in PostgreSQL, not in the data directory; back them up \
    with: pg_dump --format custom --schema 'llm_batcher*' --file batcher.dump URL";

pub async fn backup(location: Location, dir: &Path) -> Result<ExitCode, Failure> {
    let Location::Directory(data_dir) = location else { return Err(IN_DATABASE.into()) };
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
