//! What one process brings to the queue: its configuration, providers and folders.

use std::path::{Path, PathBuf};

use llm_batcher_base::config::Config;
use llm_batcher_base::places;

use crate::provider::Endpoints;
use crate::roots::Roots;
use crate::task::Error;

pub const DEFAULT_COMPANY: &str = "default";

#[derive(Debug)]
pub struct Setup {
    pub config: Config,
    pub data_dir: PathBuf,
    pub endpoints: Endpoints,
    pub roots: Roots,
    /// False for a process that will not stay long enough to finish other submitters' requests.
    pub sends_for_peers: bool,
}

impl Setup {
    pub fn new(config: Config, data_dir: &Path) -> Result<Self, Error> {
        let roots = Roots::new(&config, data_dir)?;
        let endpoints = Endpoints::resolve(&config, &roots.identity(), &places::variable);
        Ok(Self { config, data_dir: data_dir.into(), endpoints, roots, sends_for_peers: true })
    }
}
