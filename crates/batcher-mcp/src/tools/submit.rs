//! `submit_prompt` and `submit_prompts`.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Engine, Entry, Flaw, Forecast, Listener, PromptSource, Query, Submission,
};
use llm_batcher_mcp_kit::{Call, Refusal};
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::Value;

use super::sources::Sources;
use super::{Reply, results, wait};
use crate::failure::Failure;
use crate::input;
use crate::input::options::{RowOptions, non_empty, tidied};
use crate::results::page;

/// A larger job's answers would crowd the caller's context.
const MOST_INLINE: usize = 100;
/// A host that is leaving may still read a reply that comes this soon.
const LAST_CHANCE: Duration = Duration::from_secs(1);

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = without_settings_for_many)]
pub struct One {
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
pub struct Many {
    #[serde(flatten)]
    sources: Sources,
    /// Send nothing; return the requests, tokens and cost to expect
    dry_run: Option<bool>,
    #[serde(flatten)]
    rows: RowOptions,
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

pub async fn submit_prompt(engine: &Arc<Engine>, args: One, call: &Call) -> Reply {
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
    let query = submit(engine, submission, &args.common, call).await?;
    let task = results::single(engine, query.clone()).await;
    acknowledge(engine, task.map_err(|error| queued_but_unreadable(&query, error))?).await
}

pub async fn submit_prompts(engine: &Arc<Engine>, args: Many, call: &Call) -> Reply {
    let settings = tidied(args.common.settings.clone())?;
    let (submission, warnings) =
        while_wanted(call, args.sources.submission(engine, settings, &args.rows)).await?;
    if args.dry_run.unwrap_or(false) {
        let mut forecast =
            serde_json::to_value(while_wanted(call, forecast(engine, submission)).await?)?;
        if !warnings.is_empty() {
            forecast["warnings"] = warnings.into();
        }
        return Ok(forecast);
    }
    let submission = while_wanted(call, render_for_dedupe(engine, submission)).await?;
    let inline = submission.entries.len() <= MOST_INLINE;
    let query = submit(engine, submission, &args.common, call).await?;
    let list = page::list_with(engine, query.clone().into(), inline, warnings).await;
    acknowledge(
        engine,
        serde_json::to_value(list.map_err(|error| queued_but_unreadable(&query, error))?)?,
    )
    .await
}

/// If a `result` leaves its caller to come back for answers, it waits until their tasks would survive a power cut.
pub async fn acknowledge(engine: &Engine, result: Value) -> Reply {
    let is_unfinished = result["status"] == "queued"
        || result["status"] == "running"
        || result["pending"].as_u64() > Some(0);
    if is_unfinished || result["next_cursor"].is_string() {
        let risk = "the work is queued, so do not submit it again, but a power cut could lose it";
        engine.flush_to_disk().await.map_err(|error| Refusal::new(format!("{risk}: {error}")))?;
    }
    Ok(result)
}

/// Keeps a caller from submitting again what has been stored.
fn queued_but_unreadable(query: &Query, error: impl Display) -> Refusal {
    let job = query.job.as_deref().unwrap_or_default();
    Refusal::new(format!(
        "the work is queued, but cannot be read now: {error}. Do not submit it again; call \
         get_results with `job_id` {job}"
    ))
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
    call: &Call,
) -> Result<Query, Refusal> {
    let stream = common.stream.unwrap_or(false);
    // A host that calls one tool at a time could never fill a group while it waited.
    let usual_wait =
        if submission.settings.group.is_some() && !stream { 0 } else { wait::USUAL_WAIT_MS };
    let wait_ms = common.wait_ms.unwrap_or(usual_wait);
    submission.idempotency_key = non_empty(&common.idempotency_key);
    if !stream {
        let query = Query::job(&engine.submit(submission, None).await?);
        let waited = wait::until_done(engine, &query, wait_ms, call).await;
        return waited.map_err(|error| queued_but_unreadable(&query, error)).map(|()| query);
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
    let query = Query::job(&job);
    waited.map_err(|error| queued_but_unreadable(&query, error)).map(|()| query)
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
