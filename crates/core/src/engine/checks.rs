//! Refuses arguments that are out of bounds, before anything is stored.

use llm_batcher_base::text::excerpt;
use serde_json::{Value, json};

use super::Submission;
use crate::api_call::ApiCall;
use crate::consolidation::constraint::Constraint;
use crate::consolidation::form;
use crate::queue::job::PromptSource;
use crate::setup::Setup;
use crate::task::Error;

const LONGEST_NAME: usize = 1_000;
const LIST_EXTENSIONS: [&str; 9] =
    ["csv", "tsv", "txt", "json", "jsonl", "yaml", "yml", "xlsx", "md"];
/// Well within what the store's JSON reader takes: a job that it cannot read back would fail.
const DEEPEST_JSON: usize = 64;

impl Submission {
    pub(super) fn check_settings(&self, setup: &Setup) -> Result<(), Error> {
        let settings = &self.settings;
        for (argument, name) in [
            ("company", &settings.company),
            ("group", &settings.group),
            ("label", &self.label),
            ("agent", &self.agent),
            ("idempotency_key", &self.idempotency_key),
        ] {
            check_name(argument, name.as_deref())?;
        }
        check_size("system", settings.system.as_deref().unwrap_or_default(), setup)?;
        if let Some(ApiCall::Text(context)) = &self.call {
            let history: String = context.history.iter().map(|turn| &*turn.content).collect();
            check_size(self.argument, &history, setup)?;
        }
        settings.schema.iter().try_for_each(|schema| check_depth("schema", schema))?;
        settings
            .choices
            .as_deref()
            .filter(|_| settings.schema.is_none())
            .map_or(Ok(()), check_choices)?;
        settings.max_cost_usd.map_or(Ok(()), check_cap)?;
        let unplaced = self.agent.is_none() || settings.group.is_none();
        match () {
            () if settings.priority > Some(10) => {
                Err(Error::argument("priority", "must be from 0 to 10"))
            }
            () if settings.max_tokens == Some(0) => {
                Err(Error::argument("max_tokens", "must be 1 or more; or leave it out"))
            }
            () if settings.guarantee.is_some_and(|share| !(share > 0.0 && share < 1.0)) => {
                let problem = "must be a share above 0 and below 1, such as 0.95; for all answers \
                               to be lone ones, use mode `separate`";
                Err(Error::argument("guarantee", problem))
            }
            () if settings.mixes_plans() && settings.guarantee.is_none() => {
                let problem = "needs a `guarantee`, which says how many answers may differ from the job's own model's; \
                    add one, such as 0.95";
                Err(Error::argument(if settings.learn { "learn" } else { "cheaper" }, problem))
            }
            () if self.supersede && unplaced => Err(Error::argument(
                "supersede",
                "replaces an agent's task in a group; give `agent` and `group` too",
            )),
            () => Ok(()),
        }
    }

    pub(super) fn check_count(&self, setup: &Setup) -> Result<(), Error> {
        let (argument, count, limit) =
            (self.argument, self.entries.len(), setup.config.limits.max_job_tasks);
        if count == 0 {
            return Err(Error::argument(argument, "is empty; give at least one"));
        }
        if count > limit.get() {
            let problem = format!(
                "makes {count} tasks, and a job holds at most {limit}; split it, or raise `limits.maxJobTasks`"
            );
            return Err(Error::argument(argument, problem));
        }
        Ok(())
    }

    pub(super) fn check_entries(&self, setup: &Setup) -> Result<(), Error> {
        let (argument, count) = (self.argument, self.entries.len());
        if let PromptSource::Template { source, vars } | PromptSource::Files { source, vars, .. } =
            &self.prompt_source
        {
            check_size("template", source, setup)?;
            check_depth("vars", vars)?;
            check_size("vars", &vars.to_string(), setup)?;
            if source.trim().is_empty() {
                return Err(Error::argument("template", "is blank; write the prompt's text"));
            }
        }
        // A raw request's text is measured apart from its images.
        if matches!(self.call, Some(ApiCall::Raw(_))) {
            return Ok(());
        }
        for (entry, number) in self.entries.iter().zip(1..).filter(|(entry, _)| !entry.is_skipped) {
            let checked = match self.prompt_source == PromptSource::Prompts
                && entry.input.trim().is_empty()
            {
                true => Err(Error::argument(argument, "is blank; write the text to be answered")),
                false => check_size(argument, &entry.input, setup),
            };
            checked.map_err(|error| match error {
                Error::Argument { name, problem } if count > 1 => {
                    Error::argument(name, format!("entry {number} {problem}"))
                }
                error => error,
            })?;
        }
        Ok(())
    }
}

/// Whether answers can be asked for under `schema`, and checked against it.
pub fn is_usable_schema(schema: &Value) -> bool {
    check_depth("schema", schema).is_ok()
        && form::unwrap(schema).is_ok_and(|schema| Constraint::new(None, Some(&schema)).is_ok())
}

/// With one choice, every task would be paid for to get that word.
fn check_choices(choices: &[String]) -> Result<(), Error> {
    let Some(only) = choices.first().map(|first| first.trim()).filter(|it| !it.is_empty()) else {
        return Ok(());
    };
    if choices.iter().any(|choice| choice.trim() != only) {
        return Ok(());
    }
    let is_file = only
        .rsplit_once('.')
        .is_some_and(|(_, extension)| LIST_EXTENSIONS.contains(&&*extension.to_lowercase()));
    let separator =
        [',', ';', '|', '\n', '\t', '，', '、', '/', ' '].into_iter().find(|it| only.contains(*it));
    let remedy = match separator {
        _ if is_file => {
            "it looks like a file's name, but the labels themselves are wanted. In a shell, \
             --choices \"$(paste -sd, FILE)\" reads one from each line"
                .into()
        }
        Some(separator) => {
            let meant: Vec<&str> =
                only.split(separator).map(str::trim).filter(|it| !it.is_empty()).collect();
            format!(
                "you probably meant --choices {}, or in a tool {}",
                excerpt(&meant.join(","), 200),
                excerpt(&json!(meant).to_string(), 200)
            )
        }
        None => format!("give two or more, as in --choices {},other", excerpt(only, 60)),
    };
    let problem = format!(
        "has only one choice, `{}`, so every answer would be that; {remedy}",
        excerpt(only, 60)
    );
    Err(Error::argument("choices", problem))
}

pub(super) fn check_cap(usd: f64) -> Result<(), Error> {
    if usd > 0.0 && usd.is_finite() {
        return Ok(());
    }
    Err(Error::argument("max_cost_usd", "must be an amount of dollars above 0, such as 2.50"))
}

fn check_depth(argument: &'static str, value: &Value) -> Result<(), Error> {
    fn fits(value: &Value, levels: usize) -> bool {
        match value {
            Value::Array(items) => levels > 0 && items.iter().all(|item| fits(item, levels - 1)),
            Value::Object(map) => levels > 0 && map.values().all(|item| fits(item, levels - 1)),
            _ => true,
        }
    }
    if fits(value, DEEPEST_JSON) {
        return Ok(());
    }
    Err(Error::argument(argument, format!("is nested over {DEEPEST_JSON} levels deep; flatten it")))
}

pub(super) fn check_name(argument: &'static str, name: Option<&str>) -> Result<(), Error> {
    match name {
        Some(name) if name.trim().is_empty() => {
            Err(Error::argument(argument, "is blank; give a name, or leave it out"))
        }
        Some(name) if name.len() > LONGEST_NAME => {
            Err(Error::argument(argument, format!("is over {LONGEST_NAME} bytes; shorten it")))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_size(argument: &'static str, text: &str, setup: &Setup) -> Result<(), Error> {
    check_length(argument, text.len(), setup)
}

pub(super) fn check_length(
    argument: &'static str,
    bytes: usize,
    setup: &Setup,
) -> Result<(), Error> {
    let limit = setup.config.limits.max_prompt_bytes.get();
    if bytes > limit {
        let problem = format!(
            "is {bytes} bytes, over the limit of {limit}; shorten it, or raise `limits.maxPromptBytes`"
        );
        return Err(Error::argument(argument, problem));
    }
    Ok(())
}
