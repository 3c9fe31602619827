//! Scheduled tasks as they are written, in the configuration and in the `scheduler.json` beside it.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::sections::{Mistake, require};
use super::{Config, ConfigError, file};
use crate::{places, text};

/// One entry of `tasks`.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Definition {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub enabled: Option<bool>,
    pub company: Option<String>,
    pub output_file: Option<PathBuf>,

    pub trigger: TriggerKind,
    pub schedule: Option<String>,
    pub timezone: Option<String>,
    pub catch_up: Option<bool>,
    pub path: Option<PathBuf>,
    /// For network drives, which tell nobody of changes.
    pub poll: Option<bool>,

    pub prompt: Option<String>,
    pub template: Option<String>,
    pub vars: Option<Map<String, Value>>,
    pub recipe: Option<PathBuf>,
    pub batching_group: Option<String>,
    pub system: Option<String>,
    pub priority: Option<u8>,
    pub provider: Option<String>,
    pub tier: Option<super::Tier>,
    pub fallback_after_ms: Option<u64>,
    pub choices: Option<Vec<String>>,
    pub max_tokens: Option<NonZeroU32>,

    pub action: Option<ActionKind>,
    pub args: Option<ToolCall>,
    pub timeout_ms: Option<NonZeroU32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TriggerKind {
    Cron,
    FileWatch,
}

#[derive(Debug, Clone, Copy, Deserialize)]
pub enum ActionKind {
    #[serde(rename = "mcp.call_tool")]
    CallTool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolCall {
    pub server: String,
    pub tool: String,
    #[serde(default)]
    pub arguments: Map<String, Value>,
}

/// How to start an entry of `mcpServers`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct McpServer {
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
}

/// A sound definition, with its paths made absolute.
#[derive(Debug, Clone)]
pub struct Scheduled {
    pub definition: Definition,
    /// The server that its action calls.
    pub server: Option<McpServer>,
    /// The file it is written in.
    pub file: PathBuf,
    /// Its place there, such as `tasks[2]`.
    place: String,
}

impl Scheduled {
    pub fn mistake(&self, key: &str, problem: impl std::fmt::Display) -> ConfigError {
        let id = text::excerpt(&self.definition.id, 60);
        ConfigError::at(&self.file, &format!("{}.{key} (in `{id}`)", self.place), problem)
    }
}

/// What `scheduler.json` may hold.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SchedulerFile {
    tasks: Vec<Definition>,
    scheduled_tasks: Vec<Definition>,
    mcp_servers: BTreeMap<String, Value>,
}

impl Config {
    /// Where schedules may be written: the configuration, then `scheduler.json`. Neither need exist.
    pub fn schedule_files(&self) -> Option<[PathBuf; 2]> {
        let main = self.file.clone().or_else(places::default_config_file)?;
        let beside = main.with_file_name("scheduler.json");
        Some([main, beside])
    }

    /// The scheduled tasks of both files. On equal IDs the configuration wins.
    pub fn schedules(&self) -> Result<Vec<Scheduled>, ConfigError> {
        let Some([main, beside]) = self.schedule_files() else { return Ok(Vec::new()) };
        let mut extra = SchedulerFile::default();
        if beside != main && beside.exists() {
            extra = file::parse(&file::read(&beside)?, &beside)?;
        }
        let mut servers = extra.mcp_servers;
        servers.extend(self.mcp_servers.clone());

        let mut all = of_file(&main, &self.tasks, &self.scheduled_tasks, &servers)?;
        let mut added = of_file(&beside, &extra.tasks, &extra.scheduled_tasks, &servers)?;
        added.retain(|new| all.iter().all(|old| old.definition.id != new.definition.id));
        all.extend(added);
        Ok(all)
    }
}

fn of_file(
    file: &Path,
    tasks: &[Definition],
    scheduled_tasks: &[Definition],
    servers: &BTreeMap<String, Value>,
) -> Result<Vec<Scheduled>, ConfigError> {
    let folder = file.parent().unwrap_or(file);
    let (mut all, mut ids) = (Vec::new(), HashSet::new());
    for (section, definitions) in [("tasks", tasks), ("scheduledTasks", scheduled_tasks)] {
        for (index, written) in definitions.iter().enumerate() {
            let mut definition = written.clone();
            for path in definition
                .path
                .iter_mut()
                .chain(&mut definition.output_file)
                .chain(&mut definition.recipe)
            {
                *path = file::resolve(folder, path);
            }
            let place = format!("{section}[{index}]");
            let task = Scheduled { definition, server: None, file: file.into(), place };
            let server = require(ids.insert(&written.id), "id", "is used twice; rename one")
                .and_then(|()| written.validate())
                .and_then(|()| {
                    written.args.as_ref().map(|call| server(call, servers, folder)).transpose()
                })
                .map_err(|(key, problem)| task.mistake(&key, problem))?;
            all.push(Scheduled { server, ..task });
        }
    }
    Ok(all)
}

impl Definition {
    fn validate(&self) -> Result<(), Mistake> {
        let is_name = |name: &str| !name.trim().is_empty() && name.len() <= 200;
        require(is_name(&self.id), "id", "write a name of 1 to 200 characters")?;
        let company = self.company.as_deref();
        require(company.is_none_or(is_name), "company", "write a name, or leave it out")?;
        for (key, path) in [("path", &self.path), ("outputFile", &self.output_file)] {
            let is_blank = path.as_ref().is_some_and(|path| path.as_os_str().is_empty());
            require(!is_blank, key, "is blank; write a path")?;
        }
        self.validate_trigger()?;
        self.validate_work()
    }

    fn validate_trigger(&self) -> Result<(), Mistake> {
        match self.trigger {
            TriggerKind::Cron => {
                let advice = "is missing; add one, such as \"0 9 * * *\" for 09:00 every day";
                require(self.schedule.is_some(), "schedule", advice)?;
                let keys = [("path", self.path.is_some()), ("poll", self.poll.is_some())];
                forbid(keys, "belongs to a `file-watch` trigger; remove it")
            }
            TriggerKind::FileWatch => {
                require(self.path.is_some(), "path", "is missing; name a file, folder or glob")?;
                let keys = [
                    ("schedule", self.schedule.is_some()),
                    ("timezone", self.timezone.is_some()),
                    ("catchUp", self.catch_up == Some(true)),
                ];
                forbid(keys, "belongs to a `cron` trigger; remove it")
            }
        }
    }

    fn validate_work(&self) -> Result<(), Mistake> {
        let has_template =
            self.template.is_some() || self.recipe.is_some() && self.prompt.is_none();
        let kinds = [self.prompt.is_some(), has_template, self.action.is_some()];
        let advice = "give exactly one of `prompt`, `template` (or `recipe`) and `action`";
        require(kinds.into_iter().filter(|given| *given).count() == 1, "prompt", advice)?;
        let stray_vars = self.vars.is_some() && !has_template;
        require(!stray_vars, "vars", "only a `template` sees them; use one, or remove them")?;
        if self.action.is_some() {
            let advice = "is missing; add {\"server\": …, \"tool\": …, \"arguments\": {…}}";
            return require(self.args.is_some(), "args", advice);
        }
        let keys = [("args", self.args.is_some()), ("timeoutMs", self.timeout_ms.is_some())];
        forbid(keys, "belongs to an `action`; remove it")
    }
}

fn forbid<const N: usize>(keys: [(&str, bool); N], advice: &str) -> Result<(), Mistake> {
    keys.into_iter().try_for_each(|(key, given)| require(!given, key, advice))
}

/// Only servers that an action names are read, and leniently: the rest belong to other programs.
fn server(
    call: &ToolCall,
    servers: &BTreeMap<String, Value>,
    folder: &Path,
) -> Result<McpServer, Mistake> {
    let name = &call.server;
    let mistake = |problem: String| ("args.server".to_owned(), problem);
    let entry = servers.get(name).ok_or_else(|| {
        mistake(match text::closest(name, servers.keys().map(String::as_str)) {
            Some(meant) => format!("`{name}` is not in `mcpServers`; did you mean `{meant}`?"),
            None => format!("`{name}` is not in `mcpServers`; add it there"),
        })
    })?;
    let command = entry["command"].as_str().map(Path::new).ok_or_else(|| {
        mistake(format!("`mcpServers.{name}` has no `command`; add one, as only stdio is spoken"))
    })?;
    let sound = matches!(entry["args"], Value::Null | Value::Array(_))
        && matches!(entry["env"], Value::Null | Value::Object(_));
    if !sound {
        return Err(mistake(format!(
            "in `mcpServers.{name}`, write `args` as a list in [ ] and `env` as an object in {{ }}"
        )));
    }
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let env = entry["env"].as_object().into_iter().flatten();
    let is_path = command.components().count() > 1;
    Ok(McpServer {
        command: if is_path { file::resolve(folder, command) } else { command.into() },
        args: entry["args"].as_array().into_iter().flatten().map(word).collect(),
        env: env.map(|(name, value)| (name.clone(), word(value))).collect(),
        cwd: entry["cwd"].as_str().map_or(folder.into(), |cwd| file::resolve(folder, cwd.as_ref())),
    })
}
