//! The two flags that every command takes.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use llm_batcher_base::config::{Config, Database};
use llm_batcher_base::{files, places};

// Not `PathBuf`: clap refuses an empty path, and hosts pass one to mean "unset".
#[derive(Debug, Clone, clap::Args)]
pub struct Locations {
    /// The configuration file [default: in the per-user configuration folder]
    #[arg(long, global = true, env = "BATCHER_CONFIG", value_name = "FILE")]
    config: Option<OsString>,
    /// Where tasks and metrics are kept [default: in the per-user data folder]
    #[arg(long, global = true, env = "BATCHER_DATA_DIR", value_name = "DIR")]
    data_dir: Option<OsString>,
}

impl Locations {
    /// The configuration and the absolute data directory, or what to tell the user.
    pub fn load(&self) -> Result<(Config, PathBuf), String> {
        let data_dir = self.data_dir()?;
        files::protect_stores(&data_dir);
        let file = self.config.as_deref().and_then(given);
        let config = Config::load(file.as_deref()).map_err(|error| error.to_string())?;
        Ok((config, data_dir))
    }

    /// That section of the configuration, whatever is wrong with the others.
    pub fn database(&self) -> Database {
        Config::load_database(self.config.as_deref().and_then(given).as_deref())
    }

    /// The absolute data directory, for a command that needs no configuration.
    pub fn data_dir(&self) -> Result<PathBuf, String> {
        let dir = self.data_dir.as_deref().and_then(given).or_else(places::default_data_dir);
        let dir = dir.ok_or("there is no home folder to keep data in; name one with --data-dir")?;
        std::path::absolute(&dir).map_err(|error| {
            format!("cannot find {}: {error}; give --data-dir an absolute path", dir.display())
        })
    }
}

fn given(value: &OsStr) -> Option<PathBuf> {
    if !places::is_set(&value.to_string_lossy()) {
        return None;
    }
    // Hosts start servers without a shell, so nobody else expands the tilde.
    match (Path::new(value).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(value.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_and_unfilled_placeholders_mean_unset() {
        for value in ["", " ", "${user_config.data_dir}"] {
            assert_eq!(given(value.as_ref()), None);
        }
        assert_eq!(given("~data".as_ref()), Some("~data".into()));
    }
}
