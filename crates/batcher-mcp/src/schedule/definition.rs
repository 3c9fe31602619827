//! A scheduled task that is ready to fire: its trigger parsed, and its work checked.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::config::{Config, ConfigError, Definition, Scheduled};
use llm_batcher_base::time::now;
use llm_batcher_core::Error;
use llm_batcher_core::internal::schedules::{Firing, Occasion, Work};
use llm_batcher_core::internal::{Engine, Entry, PromptSource, Submission, digest};
use serde_json::{Value, json};

use super::actions::Action;
use super::cron::{self, Cron};
use super::target::{Target, real_path};
use crate::input;
use crate::input::options::tidied;
use crate::input::recipe::Recipe;

const USUAL_TIMEOUT_MS: u32 = 60_000;

pub enum Trigger {
    Cron(Box<Cron>),
    Watch(Target),
}

pub struct Schedule {
    /// Names it in the store.
    pub key: String,
    /// What a data directory knows it by, also one that has been copied into a database.
    pub local_key: String,
    pub definition: Definition,
    pub trigger: Trigger,
    pub action: Option<Action>,
    pub output_file: Option<PathBuf>,
}

/// Every schedule of `config`, or the first mistake.
pub fn load(engine: &Engine, config: &Config) -> Result<Vec<Arc<Schedule>>, ConfigError> {
    let written = config.schedules()?;
    check_templates(engine, &written)?;
    let schedules = written.iter().map(|task| Schedule::new(engine, task).map(Arc::new));
    let schedules = schedules.collect::<Result<Vec<_>, _>>()?;
    let own = own_paths(engine, &schedules);
    for (schedule, task) in schedules.iter().zip(&written) {
        if schedule.target().is_some_and(|it| own.iter().any(|own| it.base.starts_with(own))) {
            let problem = "is an `outputFile` or in the data directory, where changes are ignored \
                so that nothing loops; watch something else";
            return Err(task.mistake("path", problem));
        }
    }
    Ok(schedules)
}

fn check_templates(engine: &Engine, written: &[Scheduled]) -> Result<(), ConfigError> {
    let (tasks, templates): (Vec<_>, Vec<_>) = written
        .iter()
        .filter_map(|task| Some((task, task.definition.template.as_deref()?)))
        .unzip();
    let checked = engine.check_templates(&templates);
    checked.map_err(|flaw| tasks[flaw.index].mistake("template", flaw.problem))
}

/// What the batcher itself writes.
pub fn own_paths(engine: &Engine, schedules: &[Arc<Schedule>]) -> Vec<PathBuf> {
    let outputs = schedules.iter().filter_map(|schedule| schedule.output_file.clone());
    outputs.chain(schedules.first().map(|_| real_path(&engine.setup.data_dir))).collect()
}

impl Schedule {
    fn new(engine: &Engine, task: &Scheduled) -> Result<Self, ConfigError> {
        let definition = task.definition.clone();
        let timeout = definition.timeout_ms.map_or(USUAL_TIMEOUT_MS, u32::from);
        let action = task.server.clone().zip(definition.args.clone()).map(|(server, call)| {
            Action { server, call, timeout: Duration::from_millis(timeout.into()) }
        });
        let local_key = format!("{}#{}", real_path(&task.file).display(), definition.id);
        let schedule = Self {
            key: shared_key(engine, &definition).unwrap_or(local_key.clone()),
            local_key,
            trigger: trigger(task, engine.setup.location.spans_machines())?,
            output_file: definition.output_file.as_deref().map(real_path),
            action,
            definition,
        };
        if schedule.output_file.as_ref().is_some_and(|file| file.is_dir()) {
            return Err(task.mistake("outputFile", "is a folder; name a file, such as log.jsonl"));
        }
        schedule.check_prompt(engine).map_err(|(key, problem)| task.mistake(key, problem))?;
        Ok(schedule)
    }

    /// That no provider can be used yet is no mistake of the definition's.
    fn check_prompt(&self, engine: &Engine) -> Result<(), (&'static str, String)> {
        let provider = &self.definition.provider;
        match self.work(engine, None) {
            Err(Error::Argument { name: "provider", .. }) if provider.is_none() => Ok(()),
            Err(Error::Argument { name: "group", problem }) => Err(("batchingGroup", problem)),
            Err(Error::Argument { name, problem }) => Err((name, problem)),
            _ => Ok(()),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.definition.enabled != Some(false)
    }

    pub fn catches_up(&self) -> bool {
        self.definition.catch_up.unwrap_or(self.action.is_none())
    }

    pub fn company(&self) -> String {
        input::company(self.definition.company.as_deref())
    }

    pub fn cron(&self) -> Option<&Cron> {
        if let Trigger::Cron(cron) = &self.trigger { Some(cron) } else { None }
    }

    pub fn target(&self) -> Option<&Target> {
        if let Trigger::Watch(target) = &self.trigger { Some(target) } else { None }
    }

    /// When this changes, the schedule starts anew. It is empty while no clock applies.
    pub fn timing(&self) -> String {
        let Definition { schedule, timezone, .. } = &self.definition;
        let parts = schedule.iter().chain(timezone).filter(|_| self.is_enabled());
        parts.map(String::as_str).collect::<Vec<_>>().join(" ")
    }

    pub fn firing(&self, engine: &Engine, occasion: Occasion) -> Firing {
        let path = match &occasion {
            Occasion::Saved(save) => Some(save.path.clone()),
            _ => self.target().map(|target| target.base.display().to_string()),
        };
        let work = self.work(engine, path.as_deref());
        // Work that cannot tell one file from another is the same work for all of them.
        let sees_path =
            self.definition.template.as_ref().map_or(
                self.definition.recipe.is_some() && self.definition.prompt.is_none(),
                |it| it.contains("path"),
            );
        Firing {
            schedule: self.key.clone(),
            label: self.definition.id.clone(),
            company: self.company(),
            output_file: self.output_file.as_ref().map(|file| file.display().to_string()),
            occasion,
            subject: path.filter(|_| sees_path),
            work: work.unwrap_or_else(|error| Work::Impossible(error.to_string())),
        }
    }

    pub fn work(&self, engine: &Engine, path: Option<&str>) -> Result<Work, Error> {
        let definition = self.definition.clone();
        if definition.action.is_some() {
            return Ok(Work::Action);
        }
        let settings = JobSettings {
            company: definition.company,
            group: definition.batching_group,
            system: definition.system,
            priority: definition.priority,
            provider: definition.provider,
            tier: definition.tier,
            fallback_after_ms: definition.fallback_after_ms,
            choices: definition.choices,
            max_tokens: definition.max_tokens.map(u32::from),
            ..JobSettings::default()
        };
        let mut recipe = Recipe {
            template: definition.template,
            vars: definition.vars.map(Value::from),
            model: None,
            settings,
        };
        let has_own_template = recipe.template.is_some();
        if let Some(file) = &definition.recipe {
            recipe = recipe.or_file(file)?.on_configured_model(&engine.setup)?;
            recipe.settings = tidied(recipe.settings)?;
        }
        let mut vars = input::vars(recipe.vars);
        if let Some(path) = path {
            vars["path"] = path.into();
        }
        let (form, input) = match (definition.prompt, recipe.template) {
            (Some(prompt), _) => (PromptSource::Prompts, prompt),
            // A recipe was written for rows, so the file that was saved is its `item`.
            (None, source) if !has_own_template && definition.path.is_some() => (
                PromptSource::Files {
                    source: source.unwrap_or(input::TEXT_ALONE.into()),
                    vars,
                    encoding: None,
                },
                path.unwrap_or_default().into(),
            ),
            (None, Some(source)) => (PromptSource::Template { source, vars }, String::new()),
            (None, None) => {
                return Err(Error::argument(
                    "recipe",
                    "has no `template`; add one there, or a `prompt` here",
                ));
            }
        };
        let entry = Entry { label: Some(definition.id), ..Entry::new(input) };
        Submission::single(recipe.settings, form, entry).into_work(&engine.setup)
    }
}

/// Configurations that share a store may use the same IDs. On one machine their files tell them apart.
/// Several machines keep the same configuration in different places, so there it is what a schedule asks.
fn shared_key(engine: &Engine, it: &Definition) -> Option<String> {
    let machine = engine.setup.machine.as_ref()?;
    let watched = it.path.as_ref().map(|path| (machine, real_path(path).display().to_string()));
    let call = it.args.as_ref().map(|call| json!([call.server, call.tool, call.arguments]));
    let company = input::company(it.company.as_deref());
    let mut terms = json!([
        it.id,
        company,
        it.schedule,
        it.timezone,
        watched,
        it.prompt,
        it.template,
        it.vars,
        it.system,
        it.choices,
        call
    ]);
    terms.sort_all_objects();
    let recipe = it.recipe.as_ref().and_then(|file| file.file_name()?.to_str());
    Some(digest([terms.to_string().as_str()].into_iter().chain(recipe)))
}

fn trigger(task: &Scheduled, spans_machines: bool) -> Result<Trigger, ConfigError> {
    let Definition { path, poll, schedule, timezone, .. } = &task.definition;
    if let Some(path) = path {
        let target = Target::new(path, *poll == Some(true));
        return target.map(Trigger::Watch).map_err(|problem| task.mistake("path", problem));
    }
    // Machines in different zones would each fire it at their own hour.
    let zone = timezone.as_deref().or(spans_machines.then_some("UTC"));
    let zone = cron::zone(zone).map_err(|it| task.mistake("timezone", it))?;
    let cron = Cron::parse(schedule.as_deref().unwrap_or_default(), zone)
        .map_err(|problem| task.mistake("schedule", problem))?;
    match cron.next(now()) {
        Some(_) => Ok(Trigger::Cron(Box::new(cron))),
        None => Err(task.mistake("schedule", "names a day that never comes; correct the date")),
    }
}
