//! The configuration file. Both programs read all of it, so that they refuse the same mistakes.

mod database;
mod file;
mod header;
mod job_settings;
mod names;
mod price;
mod schedules;
mod sections;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use database::{DATABASE_URL, Database};
pub use file::ConfigError;
pub use header::HeaderValue;
pub use job_settings::JobSettings;
pub use price::{Price, PriceStep};
pub use schedules::{Definition, McpServer, Scheduled, ToolCall};
pub use sections::*;

use crate::places;

const SECTIONS: [&str; 12] = [
    "providers",
    "batching",
    "groups",
    "companies",
    "roots",
    "allowedHosts",
    "database",
    "limits",
    "timeline",
    "tasks",
    "scheduledTasks",
    "mcpServers",
];

/// Unknown keys are allowed at this level alone, because `mcp.json` is shared with other programs.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    pub providers: BTreeMap<String, Provider>,
    pub batching: Batching,
    pub groups: BTreeMap<String, Batching>,
    pub companies: BTreeMap<String, Company>,
    pub roots: Vec<PathBuf>,
    /// The names under which HTTP clients may reach this machine, besides its addresses.
    pub allowed_hosts: Vec<String>,
    pub database: Database,
    pub limits: Limits,
    pub timeline: Timeline,
    /// These three are read through [`Config::schedules`].
    pub tasks: Vec<Definition>,
    pub scheduled_tasks: Vec<Definition>,
    pub mcp_servers: BTreeMap<String, serde_json::Value>,
    /// Those of other programs.
    #[serde(flatten)]
    other_keys: BTreeMap<String, IgnoredAny>,
    /// The file this was read from.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

impl Config {
    /// Reads `file`, or else the default file if there is one.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        match file {
            Some(file) => Self::parse(&file::read(file)?, file),
            None => match places::default_config_file().filter(|file| file.exists()) {
                Some(file) => Self::load(Some(&file)),
                None => Ok(Self::default()),
            },
        }
    }

    /// Only the `database` of `file`, or else of the default file. It is empty if that is no JSON.
    pub fn load_database(file: Option<&Path>) -> Database {
        let read = |file: PathBuf| {
            let whole: serde_json::Value = file::parse(&file::read(&file).ok()?, &file).ok()?;
            let section = serde_json::json!({"database": whole["database"]}).to_string();
            Some(Self::parse(&section, &file).ok()?.database)
        };
        file.map(Into::into).or_else(places::default_config_file).and_then(read).unwrap_or_default()
    }

    /// Reads `text` as if it were in `file`.
    pub fn parse(text: &str, file: &Path) -> Result<Self, ConfigError> {
        let mut config: Self = file::parse(text, file)?;
        config.validate().map_err(|(key, problem)| ConfigError::at(file, &key, problem))?;

        let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
        let folder = file.parent().unwrap_or(&file);
        let key_files = config.providers.values_mut().filter_map(|p| p.api_key_file.as_mut());
        let token_files = config.companies.values_mut().filter_map(|it| it.token_file.as_mut());
        let secrets = key_files.chain(token_files).chain(&mut config.database.url_file);
        for path in config.roots.iter_mut().chain(secrets) {
            *path = file::resolve(folder, path);
        }
        config.file = Some(file);
        Ok(config)
    }

    /// The settings of `group`, with the general ones filling its gaps.
    pub fn batching_for(&self, group: Option<&str>) -> Batching {
        match group.and_then(|name| self.groups.get(name)) {
            Some(group) => group.clone().or(&self.batching),
            None => self.batching.clone(),
        }
    }

    fn validate(&self) -> Result<(), Mistake> {
        // Ignoring a misspelt `companies` would start a server without its tokens and budgets.
        if let Some((key, meant)) =
            self.other_keys.keys().find_map(|key| Some((key, section_like(key)?)))
        {
            return Err((key.clone(), format!("unknown key; did you mean `{meant}`?")));
        }
        let within = |section: String| move |(key, problem)| (format!("{section}.{key}"), problem);
        for (name, provider) in &self.providers {
            let checked = provider.validate().and_then(|()| self.check_aliases(name));
            checked
                .and_then(|()| self.check_fallbacks(name))
                .map_err(within(format!("providers.{name}")))?;
        }
        for (name, company) in &self.companies {
            company.validate().map_err(within(format!("companies.{name}")))?;
        }
        self.database.validate().map_err(within("database".into()))?;
        let is_name = |name: &String| !name.is_empty() && !name.contains(['/', '*', ' ']);
        let advice = "write each name in full and without a scheme, such as \"llm.example.com\"";
        sections::require(self.allowed_hosts.iter().all(is_name), "allowedHosts", advice)?;
        let groups = self.groups.iter().map(|(name, group)| (format!("groups.{name}"), group));
        for (section, batching) in groups.chain([("batching".into(), &self.batching)]) {
            batching.validate(&self.providers).map_err(within(section))?;
        }
        Ok(())
    }
}

/// The section of ours that `key` nearly is. It is stricter than a suggestion for a key that is surely wrong.
fn section_like(key: &str) -> Option<&'static str> {
    let plain = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let key = plain(key);
    SECTIONS.into_iter().find(|section| {
        let section = plain(section);
        let is_near =
            |name: &str| strsim::damerau_levenshtein(&key, name) <= (name.len() / 4).min(2);
        is_near(&section)
            || is_near(&section.replace("ies", "y"))
            || key.len() > 4 && section.starts_with(&key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, Path::new("/etc/batcher/mcp.json")).map_err(|error| error.to_string())
    }

    #[test]
    fn comments_trailing_commas_nulls_and_foreign_keys_are_accepted() {
        let config = parse(
            r#"{ // shared with a host
                "inputs": [], "database": {"host": "theirs"}, "roots": ["notes"], "companies": null,
                "batching": {"maxTasks": 4, "windowMs": 9.0,},
                "groups": {"triage": {"windowMs": 500}} }"#,
        )
        .unwrap();
        let triage = config.batching_for(Some("triage"));
        assert_eq!((triage.window_ms(), triage.max_tasks()), (500, 4));
        assert_eq!(config.batching_for(Some("other")).window_ms(), 9);
        assert_eq!(config.roots, [Path::new("/etc/batcher/notes")]);
        assert!(parse("").is_ok());
    }

    #[test]
    fn a_mistake_names_the_file_the_key_and_the_remedy() {
        for (text, expected) in [
            (
                r#"{"batching": {"windowMS": 1}}"#,
                "batching.windowMS: unknown key; did you mean `windowMs`?",
            ),
            (
                r#"{"batching": {"maxTasks": 0}}"#,
                "batching.maxTasks: found 0; write a whole number of 1 or more",
            ),
            (
                r#"{"batching": {"maxTasks": "ten"}}"#,
                "batching.maxTasks: found string \"ten\"; write a whole",
            ),
            (r#"{"batching": {"maxTasks": 2, "maxTasks": 3}}"#, "`maxTasks` is given twice"),
            (
                r#"{"groups": {"a": {"provider": "b"}}}"#,
                "groups.a.provider: no provider is named `b`",
            ),
            (r#"{"providers": {"a": {"kind": "antropic"}}}"#, "did you mean `anthropic`?"),
            (
                r#"{"providers": {"a": {"baseUrl": "localhost:1"}}}"#,
                "providers.a.baseUrl: must start with http",
            ),
            ("{\n\"roots\": [] \"groups\": {}}", "line 2"),
            (r#"{"database": {"urlENV": "X"}}"#, "database.urlENV: the URL is a secret"),
            (r#"{"database": {"urlEnv": "X", "urlFile": "x"}}"#, "keep one"),
            ("[]", "write an object"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains("mcp.json") && message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_key_that_is_nearly_ours_is_a_mistake_and_a_hosts_own_is_not() {
        for key in
            ["compnies", "Companies", "company", "compaines", "companys", "comapny", "companies "]
        {
            let message = parse(&format!(r#"{{"{key}": {{}}}}"#)).unwrap_err();
            assert!(
                message.contains(&format!("{key}: unknown key; did you mean `companies`?")),
                "{message}"
            );
        }
        for key in [
            "$schema",
            "//",
            "servers",
            "tools",
            "hooks",
            "allowedTools",
            "projects",
            "preferences",
            "timeout",
            "comments",
        ] {
            assert!(parse(&format!(r#"{{"{key}": {{}}}}"#)).is_ok(), "{key}");
        }
    }

    #[test]
    fn a_key_written_into_the_file_is_never_repeated() {
        for key in ["apiKey", "apiKeyEnv"] {
            let text = format!(r#"{{"providers": {{"a": {{"{key}": "sk-secret"}}}}}}"#);
            let message = parse(&text).unwrap_err();
            assert!(message.contains("apiKeyEnv") && !message.contains("sk-secret"), "{message}");
        }
        for key in ["url", "urlEnv"] {
            let text = format!(r#"{{"database": {{"{key}": "postgres://a:hunter2@b/c"}}}}"#);
            let message = parse(&text).unwrap_err();
            assert!(message.contains("urlEnv") && !message.contains("hunter2"), "{message}");
        }
    }
}
