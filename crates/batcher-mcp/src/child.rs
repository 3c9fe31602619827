//! How the batcher starts other programs.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use llm_batcher_base::config::{Config, DATABASE_URL, Provider};
use llm_batcher_base::places::STARTED_BY_BATCHER;
use tokio::process::Command;

const OURS: [&str; 2] = ["batcher-mcp", "health-monitor-mcp"];

/// The program gets no provider's key and no company's token; and unless it is one of ours, no database's URL.
pub fn command(program: impl AsRef<OsStr>, config: &Config) -> Command {
    let keys = config.providers.values().flat_map(Provider::secret_variables);
    let tokens = config.companies.values().filter_map(|company| company.token_env.as_deref());
    let variable = |name| std::env::var_os(name).filter(|_| cfg!(windows)).unwrap_or_default();
    let found = find(Path::new(&program), &variable("PATH"), &variable("PATHEXT"));
    let mut command = Command::new(found.as_deref().map_or(program.as_ref(), Path::as_os_str));
    let implied = ["BATCHER_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"];
    let is_ours =
        Path::new(&program).file_stem().is_some_and(|name| OURS.iter().any(|it| name == *it));
    let urls = config.database.variable().into_iter().chain([DATABASE_URL]).filter(|_| !is_ours);
    for secret in keys.chain(tokens).chain(implied).chain(urls) {
        command.env_remove(secret);
    }
    command.env(STARTED_BY_BATCHER, "1");
    command
}

/// Looks for `program` as a Windows shell does. `Command` tries only `.exe`, and `npx` is a `.cmd`.
fn find(program: &Path, folders: &OsStr, extensions: &OsStr) -> Option<PathBuf> {
    let extensions = extensions.to_str()?.split(';').filter(|it| it.starts_with('.'));
    let has_folder = program.components().count() > 1;
    let folders: Vec<_> =
        if has_folder { vec![PathBuf::new()] } else { std::env::split_paths(folders).collect() };
    let candidates = |folder: PathBuf| {
        extensions.clone().map(move |extension| {
            let mut name = folder.join(program).into_os_string();
            name.push(extension.to_lowercase());
            PathBuf::from(name)
        })
    };
    folders.into_iter().flat_map(candidates).find(|file| file.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_found_by_its_extension_and_not_as_the_unix_file_beside_it() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["npx", "npx.cmd"] {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        let folders = std::env::join_paths([Path::new("nowhere"), dir.path()]).unwrap();
        let find = |program: &Path, extensions: &str| find(program, &folders, extensions.as_ref());
        for program in [Path::new("npx"), &dir.path().join("npx")] {
            assert_eq!(find(program, ".EXE;.CMD"), Some(dir.path().join("npx.cmd")));
            assert_eq!(find(program, ""), None);
        }
    }
}
