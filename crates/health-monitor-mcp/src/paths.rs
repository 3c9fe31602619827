//! The server's own paths: operators need them in commands, and a token's holder must not see them.

use std::path::{Path, PathBuf};

use llm_batcher_base::job::JobSummary;
use llm_batcher_base::places;
use llm_batcher_base::snapshot::Launch;
use llm_batcher_base::terminal::quoted;

/// Where the monitor was told to look.
#[derive(Debug, Clone, Default)]
pub struct Paths {
    pub data_dir: Option<PathBuf>,
    pub config_file: Option<PathBuf>,
}

/// What a command needs in order to reach the same store and providers. Empty for a token's holder.
#[derive(Debug, Default)]
pub struct Flags {
    paths: Option<Paths>,
    /// For a command about no ended job.
    usual: Launch,
}

impl Flags {
    /// `latest` may be that of a batcher that only tried another configuration, so the monitor's own goes first.
    pub fn new(paths: Option<Paths>, latest: Option<&Launch>) -> Self {
        let own = paths
            .as_ref()
            .and_then(|it| it.config_file.clone())
            .filter(|it| Some(it) != places::default_config_file().as_ref());
        let latest = latest.cloned().unwrap_or_default();
        Self { paths, usual: Launch { config_file: own.or(latest.config_file), ..latest } }
    }

    /// Those of a command about `job`, each after a space.
    pub fn of(&self, job: Option<&JobSummary>) -> String {
        let Some(paths) = &self.paths else { return String::new() };
        let launch = job.and_then(|job| job.launch.as_ref()).unwrap_or(&self.usual);
        let flag = |name: &str, path: Option<&Path>, usual: Option<PathBuf>| {
            let path =
                std::path::absolute(path?).ok().filter(|path| Some(path) != usual.as_ref())?;
            Some(format!(" {name} {}", quoted(path.to_str()?)))
        };
        let flags = [
            flag("--data-dir", paths.data_dir.as_deref(), places::default_data_dir()),
            flag("--config", launch.config_file.as_deref(), places::default_config_file()),
        ];
        let roots = launch.roots.iter().map(|root| flag("--root", Some(root), None));
        flags.into_iter().chain(roots).flatten().collect()
    }
}
