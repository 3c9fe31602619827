//! How each server is started, in any folder and with none of this shell's variables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use llm_batcher_base::places;
use llm_batcher_core::internal::Setup;

use crate::failure::Failure;
use crate::monitor;

const NO_MONITOR: &str = "health-monitor-mcp was not found beside batcher-mcp or on PATH; install \
    it, or name it in BATCHER_MONITOR";

#[derive(Default)]
pub struct Server {
    pub name: &'static str,
    pub command: String,
    pub args: Vec<String>,
    /// Variables whose values may be shown.
    pub env: BTreeMap<&'static str, String>,
    /// The names of the variables that hold keys or the database's URL. Their values never come here.
    pub keys: BTreeSet<String>,
}

impl Server {
    pub fn both(setup: &Setup, roots: &[String]) -> Result<[Self; 2], Failure> {
        // Defaults are spelled out too: they depend on variables that a host may not pass on.
        let mut args = vec!["--data-dir".into(), absolute(&setup.data_dir)?];
        if let Some(file) = &setup.config.file {
            args.extend(["--config".into(), absolute(file)?]);
        }
        let url = setup.config.database.variable().filter(|_| setup.location.spans_machines());
        let monitor = Self {
            name: "health-monitor",
            command: absolute(monitor::locate().ok_or(NO_MONITOR)?)?,
            args: args.clone(),
            keys: url.into_iter().map(Into::into).collect(),
            ..Self::default()
        };

        for root in roots.iter().filter(|root| places::is_set(root)) {
            args.extend(["--root".into(), absolute(root)?]);
        }
        let command = absolute(std::env::current_exe()?)?;
        let mut env = provider_variables(setup)?;
        if Path::new(&command).parent() != Path::new(&monitor.command).parent() {
            env.insert("BATCHER_MONITOR", monitor.command.clone());
        }
        let keys = &key_variables(setup) | &monitor.keys;
        Ok([Self { name: "batcher", command, args, env, keys }, monitor])
    }
}

/// The variables that say what the configuration file does not.
fn provider_variables(setup: &Setup) -> Result<BTreeMap<&'static str, String>, String> {
    let providers = &setup.config.providers;
    let mut env = BTreeMap::new();
    if providers.is_empty() || providers.values().any(|provider| provider.model.is_none()) {
        env.extend(places::variable("BATCHER_MODEL").map(|model| ("BATCHER_MODEL", model)));
    }
    if !providers.is_empty() {
        return Ok(env);
    }
    for name in ["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"] {
        let Some(url) = places::variable(name) else { continue };
        // Leaving it out is no answer: the key would go to the vendor in place of this server.
        if url.contains(['@', '?']) {
            return Err(format!(
                "{name} has a password or a query, which may hold a key, so it is not printed; \
                 make it the `baseUrl` of a provider in a file, and give that with --config"
            ));
        }
        env.insert(name, url);
    }
    Ok(env)
}

fn key_variables(setup: &Setup) -> BTreeSet<String> {
    let providers = &setup.config.providers;
    if providers.is_empty() {
        let with_keys = setup.endpoints.usable().filter(|endpoint| endpoint.key.is_some());
        return with_keys.map(|endpoint| endpoint.key_source.clone()).collect();
    }
    providers.values().flat_map(|provider| provider.secret_variables()).map(String::from).collect()
}

fn absolute(path: impl AsRef<Path>) -> Result<String, Failure> {
    std::path::absolute(path)?.into_os_string().into_string().map_err(|path| {
        format!(
            "{} is not Unicode, which a host's configuration must be; rename it",
            path.display()
        )
        .into()
    })
}
