//! `copy-to-database`: takes a data directory's stores to PostgreSQL.

use std::process::ExitCode;

use llm_batcher_core::internal::{Setup, bind_to_machine, is_in_use};
use llm_batcher_store::copy::{CopyError, copy};
use llm_batcher_store::{Database, Location, Sql};

use super::{print, tell};
use crate::failure::Failure;

const NO_DATABASE: &str =
    "no database is named; set BATCHER_DATABASE_URL, or `database.urlEnv` or `database.urlFile`";

pub async fn copy_to_database(setup: Setup) -> Result<ExitCode, Failure> {
    let Setup { location: Location::Postgres(address), data_dir, machine: Some(machine), .. } =
        setup
    else {
        return Err(NO_DATABASE.into());
    };
    let shown = data_dir.display().to_string();
    if is_in_use(&data_dir) {
        let remedy = "stop every host and server on it first, or their tasks would be sent twice";
        return Err(format!("a batcher is running on {shown}; {remedy}").into());
    }
    let adapt = move |db: &dyn Database| {
        bind_to_machine(Sql::new(db), &machine).map_err(|error| error.to_string())
    };
    let copied = match tokio::task::spawn_blocking(move || copy(&data_dir, &address, adapt)).await?
    {
        Ok(copied) => copied,
        Err(error @ (CopyError::NoStore(_) | CopyError::Occupied)) => return Err(error.into()),
        Err(error) => {
            tell(format_args!("batcher-mcp: {error}"));
            return Ok(ExitCode::FAILURE);
        }
    };
    for table in copied.iter().filter(|table| table.rows > 0) {
        print(format_args!("{:>9}  {}", table.rows, table.table));
    }
    tell(format_args!(
        "Every row was copied, read back and found equal. {shown} still holds them too, so start no \
         batcher on it without the database: it would send the unfinished tasks again."
    ));
    Ok(ExitCode::SUCCESS)
}
