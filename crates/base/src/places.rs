//! The platform's per-user places, and settings that come from the environment.

use std::path::PathBuf;

use etcetera::BaseStrategy;
use etcetera::base_strategy::choose_native_strategy;

const FOLDER: &str = "llm-batcher";

/// Set in the environment of every program that a batcher starts.
pub const STARTED_BY_BATCHER: &str = "BATCHER_CHILD";

/// Where the stores live unless the user says otherwise.
pub fn default_data_dir() -> Option<PathBuf> {
    Some(choose_native_strategy().ok()?.data_dir().join(FOLDER))
}

/// Where the configuration is looked for unless the user says otherwise.
pub fn default_config_file() -> Option<PathBuf> {
    let strategy = choose_native_strategy().ok()?;
    // The native "config" folder of macOS is Preferences, which is for property lists.
    let base = if cfg!(target_os = "macos") { strategy.data_dir() } else { strategy.config_dir() };
    let files = ["config.json", "mcp.json"].map(|name| base.join(FOLDER).join(name));
    Some(files.iter().find(|file| file.exists()).unwrap_or(&files[0]).clone())
}

/// Tells this machine from others, on which the same path leads to another file.
pub fn machine() -> String {
    if let Some(name) = variable("BATCHER_MACHINE") {
        return name;
    }
    // Clones of a system share the one, and unrelated machines may share the other.
    let id = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
    format!("{} {}", id.trim(), gethostname::gethostname().display())
}

/// Whether a flag or variable holds a value. Hosts pass blanks and unfilled placeholders for none.
pub fn is_set(value: &str) -> bool {
    !value.trim().is_empty() && !value.starts_with("${user_config.")
}

/// An environment variable, if it [is set](is_set).
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| is_set(value)).map(|value| value.trim().to_owned())
}
