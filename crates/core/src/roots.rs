//! The folders that tools and templates may use. No path leaves them, not through a link either.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use llm_batcher_base::config::{Config, ConfigError};
use llm_batcher_base::{files, text};
use parking_lot::RwLock;

use crate::task::Error;

const ADD_ROOT: &str =
    "or add its folder to `roots` in the configuration, or start with --root DIR";

#[derive(Debug, Clone)]
pub struct Roots {
    /// Canonical, so that a prefix means containment.
    folders: Vec<PathBuf>,
    /// Keys, tokens and the configuration, which stay out of prompts even inside a root.
    secrets: Arc<RwLock<Vec<PathBuf>>>,
    /// The folders are one company's, and others' lie beside them.
    confined: bool,
}

impl Roots {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let folder = |root: &PathBuf| {
            root.canonicalize().ok().filter(|root| root.is_dir()).ok_or_else(|| {
                let problem = format!(
                    "{} is not a folder; create it, or correct `roots` or --root",
                    root.display()
                );
                Error::Setup(match &config.file {
                    Some(file) => ConfigError::at(file, "roots", problem).to_string(),
                    None => problem,
                })
            })
        };
        let keys = config.providers.values().filter_map(|provider| provider.api_key_file.clone());
        let folders = config.roots.iter().map(folder).collect::<Result<_, _>>()?;
        let roots = Self { folders, secrets: Arc::default(), confined: false };
        roots.hide(
            keys.chain(config.database.url_file.clone())
                .chain(config.schedule_files().into_iter().flatten()),
        );
        roots.hide_tokens(config);
        Ok(roots)
    }

    pub(crate) fn hide_tokens(&self, config: &Config) {
        self.hide(config.companies.values().filter_map(|company| company.token_file.clone()));
    }

    fn hide(&self, files: impl Iterator<Item = PathBuf>) {
        let mut secrets = self.secrets.write();
        secrets.extend(files.map(|path| path.canonicalize().unwrap_or(path)));
        secrets.sort();
        secrets.dedup();
    }

    /// The folder named after `company` in each root. One that is a link holds no canonical path,
    /// and so gives access to nothing.
    pub(crate) fn of_company(&self, company: &str) -> Self {
        let is_folder_name = Path::new(company).file_name().is_some_and(|name| name == company);
        let roots = self.folders.iter().filter(|_| is_folder_name);
        let folders = roots.map(|root| root.join(company)).collect();
        Self { folders, secrets: self.secrets.clone(), confined: true }
    }

    /// The same with a canonical `folder` before the others.
    pub fn starting_at(&self, folder: PathBuf) -> Self {
        Self { folders: [&[folder], &*self.folders].concat(), ..self.clone() }
    }

    /// `path`, as it reads from each root.
    fn readings(&self, path: &str) -> Result<Vec<PathBuf>, String> {
        // Whether a detour such as `../other/plans/../../own/file` works tells what others have.
        let climbs = Path::new(path).components().any(|part| part == Component::ParentDir);
        let folders = self.folders()?.iter().filter(|_| !(self.confined && climbs));
        Ok(folders.map(|folder| folder.join(path)).collect())
    }

    pub fn folders(&self) -> Result<&[PathBuf], String> {
        if self.folders.is_empty() {
            return Err("no folder may be used; add one to `roots` in the configuration, or start with --root DIR".into());
        }
        Ok(&self.folders)
    }

    /// Equal for equal roots.
    pub(crate) fn identity(&self) -> String {
        format!("{:?}", self.folders)
    }

    /// Whether a canonical path may be used.
    pub fn allows(&self, path: &Path) -> bool {
        self.folders.iter().any(|folder| path.starts_with(folder))
            && !self.secrets.read().iter().any(|secret| secret == path)
            && !files::is_store_file(path)
    }

    /// The existing file that `path` names, starting at each root in turn.
    pub fn file(&self, path: &str) -> Result<PathBuf, String> {
        let mut found =
            self.readings(path)?.into_iter().filter_map(|file| file.canonicalize().ok());
        // One message for missing and forbidden, so that it tells nothing about what lies outside.
        found
            .find(|file| self.allows(file) && file.is_file())
            .ok_or_else(|| self.outside(path, "a file"))
    }

    /// Where a new file named `path` would go.
    pub fn new_file(&self, path: &str) -> Result<PathBuf, String> {
        let place =
            |file: PathBuf| Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
        let mut places = self.readings(path)?.into_iter().filter_map(place);
        places
            .find(|file| self.allows(file))
            .ok_or_else(|| self.outside(path, "in an existing folder"))
    }

    /// The folders, as a caller would write them.
    pub fn names(&self) -> Vec<String> {
        self.folders.iter().map(|folder| folder.display().to_string()).collect()
    }

    /// Says that `path` is not `what` it must be, where the folders are, and how to add one.
    pub fn outside(&self, path: &str, what: &str) -> String {
        let (place, remedy) = match self.confined {
            true => ("your company's folders on the server", "without `..`"),
            false => ("`roots`", ADD_ROOT),
        };
        format!(
            "`{}` is not {what} under {place} ({}); give a path inside one, {remedy}",
            text::excerpt(path, 200),
            self.names().join(", ")
        )
    }
}
