//! Where the URL of a shared database is kept. The URL itself is a secret, and is never in the file.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use super::sections::{Mistake, require, require_variable_name};
use crate::{files, places, text};

/// It holds the URL where the configuration says nothing.
pub const DATABASE_URL: &str = "BATCHER_DATABASE_URL";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Value")]
pub struct Database {
    pub url_env: Option<String>,
    pub url_file: Option<PathBuf>,
    /// A key that is unknown, or whose value is no string.
    stray: Option<String>,
}

/// The file may be shared with a program that has a `database` of its own. That is left alone,
/// unless a key looks like one of ours.
impl From<Value> for Database {
    fn from(section: Value) -> Self {
        let keys = || section.as_object().into_iter().flatten().filter(|(key, _)| *key != "//");
        if !keys().any(|(key, _)| key.to_lowercase().starts_with("url")) {
            return Self::default();
        }
        let is_sound =
            |key: &str, value: &Value| matches!(key, "urlEnv" | "urlFile") && value.is_string();
        Self {
            url_env: section["urlEnv"].as_str().map(Into::into),
            url_file: section["urlFile"].as_str().map(Into::into),
            stray: keys().find(|(key, value)| !is_sound(key, value)).map(|(key, _)| key.clone()),
        }
    }
}

impl Database {
    pub(super) fn validate(&self) -> Result<(), Mistake> {
        let advice = "the URL is a secret, so write only `urlEnv`, with the name of a variable that \
                      holds it, or `urlFile`, with the path of a file";
        self.stray.iter().try_for_each(|key| require(false, key, advice))?;
        let has_both = self.url_env.is_some() && self.url_file.is_some();
        require(!has_both, "urlFile", "cannot go with `urlEnv`; keep one")?;
        require_variable_name(self.url_env.as_deref(), "urlEnv")
    }

    /// The variable that is read for the URL, unless a file is.
    pub fn variable(&self) -> Option<&str> {
        self.url_env.as_deref().or(self.url_file.is_none().then_some(DATABASE_URL))
    }

    /// The URL, if there is one, and the name of the variable or file that it came from.
    pub fn url(&self) -> Result<Option<(String, String)>, String> {
        if let Some(file) = &self.url_file {
            let unreadable = |cause: String| {
                let file = file.display();
                format!(
                    "the database's URL cannot be read from {file} ({cause}); correct `database.urlFile`"
                )
            };
            let bytes = files::read(file).map_err(|error| unreadable(error.to_string()))?;
            let url = text::decode(&bytes).map_err(|error| unreadable(error.to_string()))?;
            return Ok(Some((url.trim().into(), file.display().to_string())));
        }
        let name = self.variable().unwrap_or(DATABASE_URL);
        match places::variable(name) {
            None if self.url_env.is_some() => Err(format!(
                "the database's URL is missing: {name} is not set. Set it where the program starts (for \
                 a host, in the server's `env`), or use `database.urlFile`"
            )),
            url => Ok(url.map(|url| (url, name.into()))),
        }
    }
}
