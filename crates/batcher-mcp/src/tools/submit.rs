//! `submit_prompt` and `submit_prompts`.

use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::time::Millis;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Engine, Entry, Flaw, Forecast, Listener, PromptSource, Query, Submission,
};
use llm_batcher_mcp_kit::{Call, Refusal};
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

use super::awaited::{Awaited, Role, Shape};
use super::report::Wishes;
use super::sources::Sources;
use super::{Reply, wait};
use crate::failure::Failure;
use crate::input;
use crate::input::options::{RowOptions, non_empty, tidied};

/// A larger job's answers would crowd the caller's context.
const MOST_INLINE: usize = 100;
/// A host that is leaving may still read a reply that comes this soon.
const LAST_CHANCE: Duration = Duration::from_secs(1);

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = without_settings_for_many)]
pub struct PromptArgs {
    prompt: Option<String>,
    /// In place of `prompt`: Jinja, rendered when sent. Sees `vars`, `state` and file(path)
    template: Option<String>,
    vars: Option<Value>,
    /// A name to find the task by
    label: Option<String>,
    /// Who is asking
    agent: Option<String>,
    /// Replace this agent's task that still waits in the group
    supersede: Option<bool>,
    #[serde(flatten)]
    common: Common,
}

#[derive(Deserialize, JsonSchema)]
pub struct PromptsArgs {
    #[serde(flatten)]
    sources: Sources,
    /// Send nothing; return the requests, tokens and cost to expect
    dry_run: Option<bool>,
    #[serde(flatten)]
    rows: RowOptions,
    #[serde(flatten)]
    wishes: Wishes,
    /// Keep what is asked in this new .toml, for `recipe`
    save_recipe: Option<String>,
    #[serde(flatten)]
    common: Common,
}

#[derive(Deserialize, JsonSchema)]
struct Common {
    #[serde(flatten)]
    settings: JobSettings,
    /// How long to wait for answers. Default 45000, or 0 with `group`. Tasks go on afterwards
    wait_ms: Option<u64>,
    /// Makes the call safe to repeat: the same key returns the first call's tasks
    idempotency_key: Option<String>,
    /// Send deltas and JSON commands as progress notifications
    stream: Option<bool>,
}

fn without_settings_for_many(schema: &mut Schema) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.retain(|name, _| !JobSettings::ONLY_FOR_MANY.contains(&name.as_str()));
    }
}

pub async fn submit_prompt(engine: &Arc<Engine>, args: PromptArgs, call: &Call) -> Reply {
    let (prompt_source, input) = match (args.prompt, non_empty(&args.template)) {
        (Some(prompt), None) => (PromptSource::Prompts, prompt),
        (prompt, Some(source)) if non_empty(&prompt).is_none() => {
            (PromptSource::Template { source, vars: input::vars(args.vars) }, String::new())
        }
        (None, None) => {
            return Err(Error::argument("prompt", "is missing; give it, or a `template`").into());
        }
        _ => {
            return Err(
                Error::argument("prompt", "and `template` exclude each other; give one").into()
            );
        }
    };
    let submission = Submission {
        label: non_empty(&args.label),
        agent: non_empty(&args.agent),
        supersede: args.supersede.unwrap_or(false),
        ..Submission::single(
            tidied(args.common.settings.clone())?,
            prompt_source,
            Entry::new(input),
        )
    };
    let submission = while_wanted(call, render_for_dedupe(engine, submission)).await?;
    submit(engine, submission, &args.common, Shape::Task, Vec::new(), call).await
}

pub async fn submit_prompts(engine: &Arc<Engine>, mut args: PromptsArgs, call: &Call) -> Reply {
    let asked = args.sources.follow_recipe(engine, args.common.settings.clone())?;
    if let Err(refusal) = args.wishes.place_file(engine) {
        // A call that is repeated finds the file that it wrote.
        let company = non_empty(&asked.settings.company);
        let key = non_empty(&args.common.idempotency_key).ok_or(refusal.clone())?;
        engine.has_key(company.as_deref(), &key).await?.then_some(()).ok_or(refusal)?;
    }
    let gathered = args.sources.submission(engine, &asked, &args.rows, &args.wishes);
    let (submission, warnings) = while_wanted(call, gathered).await?;
    if let Some(path) = &args.save_recipe {
        asked.with_its_model(&engine.setup)?.save_new(engine, path)?;
    }
    if args.dry_run.unwrap_or(false) {
        let mut forecast =
            serde_json::to_value(while_wanted(call, forecast(engine, submission)).await?)?;
        if !warnings.is_empty() {
            forecast["warnings"] = warnings.into();
        }
        return Ok(forecast);
    }
    let submission = while_wanted(call, render_for_dedupe(engine, submission)).await?;
    let shape =
        Shape::List { inline: submission.entries.len() <= MOST_INLINE, wishes: args.wishes };
    submit(engine, submission, &args.common, shape, warnings, call).await
}

/// Drops `work`, and with it any template's worker, once the caller has gone.
async fn while_wanted<T>(
    call: &Call,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Refusal> {
    let gone = async {
        call.interrupted().await;
        tokio::time::sleep(LAST_CHANCE).await;
    };
    tokio::select! {
        done = work => done.map_err(Refusal::new),
        () = gone => Err(Refusal::new("the call was interrupted, and nothing was queued; call again")),
    }
}

/// Queues the job, and waits as long as the caller wants.
async fn submit(
    engine: &Arc<Engine>,
    mut submission: Submission,
    common: &Common,
    shape: Shape,
    warnings: Vec<String>,
    call: &Call,
) -> Reply {
    let awaited =
        |job: &str| Awaited { warnings, ..Awaited::new(Query::job(job), shape, Role::Submitted) };
    let stream = common.stream.unwrap_or(false);
    // A host that calls one tool at a time could never fill a group while it waited.
    let usual_wait =
        if submission.settings.group.is_some() && !stream { 0 } else { wait::USUAL_WAIT_MS };
    let wait_ms = common.wait_ms.unwrap_or(usual_wait);
    submission.idempotency_key = non_empty(&common.idempotency_key);
    if !stream {
        let is_resendable = call.may_be_resent() && submission.idempotency_key.is_none();
        submission.resendable_for = is_resendable.then_some(wait_ms.min(u32::MAX.into()) as Millis);
        let job = engine.submit(submission, None).await?;
        let reply = awaited(&job).reply(engine, wait_ms, call).await;
        if is_resendable {
            // Without the store there is no reply to lose.
            let _ = engine.close_call(&job, call.is_broken()).await;
        }
        return reply;
    }
    if submission.settings.dedupe || submission.settings.guarantee.is_some() {
        let problem = "cannot go with `dedupe` or `guarantee`, whose answers do not all come as they \
                       are written; leave one out";
        return Err(Error::argument("stream", problem).into());
    }
    let label = |entry: &Entry| entry.label.clone().or_else(|| submission.label.clone());
    let labels: Vec<_> = submission.entries.iter().map(label).collect();
    let listener = Arc::new(Listener::default());
    let job = engine.submit(submission, Some(&listener)).await?;
    let waited = wait::streaming(engine, &job, &labels, &listener, wait_ms, call).await;
    let awaited = awaited(&job);
    waited.map_err(|error| awaited.unreadable(error))?;
    awaited.reply(engine, 0, call).await
}

/// What `submission` would take, with the prompts that its template makes now.
async fn forecast(engine: &Arc<Engine>, submission: Submission) -> Result<Forecast, Failure> {
    let company = submission.settings.company.as_deref();
    let Some(template) = input::compile(engine, company, &submission.prompt_source).await? else {
        return Ok(engine.forecast(submission).await?);
    };
    let labels: Vec<_> = submission.entries.iter().map(|entry| entry.label.clone()).collect();
    let forecast = template.forecast(submission).await?;
    forecast.map_err(|flaw| template_failure(labels[flaw.index].as_deref(), flaw))
}

/// With `dedupe`, a template is rendered now, since only prompts can be told to be equal.
async fn render_for_dedupe(
    engine: &Arc<Engine>,
    mut submission: Submission,
) -> Result<Submission, Failure> {
    let (company, entries) = (submission.settings.company.as_deref(), &mut submission.entries);
    if submission.settings.dedupe
        && let Some(template) = input::compile(engine, company, &submission.prompt_source).await?
    {
        let applied =
            template.apply(entries, engine.setup.config.limits.max_file_bytes.get()).await;
        applied.map_err(|flaw| template_failure(entries[flaw.index].label.as_deref(), flaw))?;
        submission.prompt_source = PromptSource::Prompts;
    }
    Ok(submission)
}

fn template_failure(label: Option<&str>, Flaw { problem, .. }: Flaw) -> Failure {
    let task = label.map_or(String::new(), |label| format!(" for task {label}"));
    format!("`template` fails{task}: {problem}").into()
}
