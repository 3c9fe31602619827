//! `run`: answers a file of prompts or rows.
//!
//! Answers are remembered by their prompts, not by row numbers. So the same command pays only for
//! what is not done, and after an edit or a try, only for the rows that are new.

mod args;
mod compare;
mod dry_run;
mod earlier;
mod follow;
mod progress;
mod score;
pub mod summary;

use std::collections::HashSet;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

pub use args::Args;
use compare::Comparison;

use follow::Following;
pub use follow::INTERRUPTED;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Engine, Entry, Ownership, PromptSource, Reuse, Setup, Submission, Template, form,
};
use score::Score;

use super::tell;
use crate::failure::Failure;
use crate::input::sheet::Sheet;
use crate::input::{self, misspelling};
use crate::results::output::{Destination, Layout};
use crate::service::Service;

/// After Ctrl-C, replies that are this close to their end are still worth having.
pub const GRACE: Duration = Duration::from_secs(1);
pub const MONITOR_GRACE: Duration = Duration::from_secs(5);

pub async fn run(setup: Setup, args: Args) -> Result<ExitCode, Failure> {
    let service = Service::start(Setup { sends_for_peers: false, ..args.setup(setup) })?;
    let code = answer_file(&service.engine, &args).await;
    service.stop(GRACE, MONITOR_GRACE).await;
    code.map_err(in_flags)
}

async fn answer_file(engine: &Arc<Engine>, args: &Args) -> Result<ExitCode, Failure> {
    let (settings, source) = (args.settings()?, args.prompt_source()?);
    let template = input::compile(engine, settings.company.as_deref(), &source).await?;
    let mut sheet = read_sheet(engine, args, &source, template.as_ref())?;
    let scores = args.expect.iter().map(|given| Score::new(given, &sheet.table, &settings));
    let scores: Vec<Score> = scores.collect::<Result<_, _>>()?;
    let labels: Vec<usize> = scores.iter().map(|score| score.column).collect();
    if labels.iter().any(|column| sheet.may_send(*column)) {
        tell(
            "Warning: the template sends the column of --expect to the model, so its score means little",
        );
    }
    let entries = sheet.entries(args.rows.selection, &labels)?;

    let mut submission = Submission {
        ownership: Ownership::Foreground,
        reuse: if args.fresh { Reuse::Remember } else { Reuse::Recall },
        ..Submission::new(settings.clone(), PromptSource::Prompts, "FILE", entries)
    };
    if args.dry_run {
        // It only measures the prompts.
        let forecast = match template {
            Some(template) => {
                template.forecast(submission).await?.map_err(|it| sheet.locate(it))?
            }
            None => engine.forecast(submission).await?,
        };
        return dry_run::print(&forecast).map(|()| ExitCode::SUCCESS);
    }
    if let Some(template) = &template {
        template.apply(&mut submission.entries, usize::MAX).await.map_err(|it| sheet.locate(it))?;
    }
    let destination = args.output.as_ref().map(|file| Destination::replacing(file, &args.file));
    let destination = destination.unwrap_or_else(|| Ok(Destination::stdout()))?;
    let output = destination.begin(Layout {
        columns: Some(sheet.table.columns.clone()),
        sheet: sheet.table.sheet.clone(),
        fields: settings.schema.as_ref().map(form::fields).unwrap_or_default(),
    })?;
    let entries = &submission.entries;
    let repeats = repeats(entries);
    let comparison = args.audit.map(|count| Comparison {
        count,
        settings: settings.clone(),
        entries: entries.clone(),
    });
    // Before the first request can leave.
    let interrupt = follow::interrupt();
    let Some(job) = earlier::submit_after_others(engine, submission, &interrupt).await? else {
        return Ok(INTERRUPTED.into());
    };
    if let Some(group) = settings.group {
        // Nothing more will come, so there is nothing to wait for.
        engine.close_window(input::company(settings.company.as_deref()), group).await?;
    }

    // Money has been spent from here on, so no failure may pass for bad input.
    let finished = async {
        let code =
            Following { engine, job: &job, repeats, dedupes: settings.dedupe, scores, interrupt }
                .finish(&mut sheet, output)
                .await?;
        if let Some(comparison) = comparison.filter(|_| code != INTERRUPTED) {
            tokio::select! {
                shown = comparison.show(engine, &job) => shown?,
                () = llm_batcher_mcp_kit::stop_requested() => {}
            }
        }
        Ok::<_, Failure>(code.into())
    };
    Ok(finished.await.unwrap_or_else(|error| {
        tell(format_args!(
            "batcher-mcp: {error}. The answers so far are kept: run the same command again"
        ));
        ExitCode::FAILURE
    }))
}

/// Ends all sending after Ctrl-C, so that no reply lands after the figures have been read.
async fn pause(engine: &Engine) {
    engine.drain(2 * GRACE).await;
    let _ = tokio::time::timeout(GRACE, engine.withdraw()).await;
}

/// On this thread, so that the prompts can take the memory that reading has freed.
fn read_sheet(
    engine: &Engine,
    args: &Args,
    source: &PromptSource,
    template: Option<&Template>,
) -> Result<Sheet, Failure> {
    let uses = template.map(|template| template.uses.clone());
    let mut sheet = Sheet::read(engine, &args.file, uses, &args.rows.sheet)?;
    if let (PromptSource::Template { source, .. }, Some(template)) = (source, template) {
        let columns = &sheet.table.columns.names;
        misspelling::unused_item(source, &template.uses, columns).map_or(Ok(()), Err)?;
        sheet.table.warnings.extend(misspelling::single_braces(source, columns));
    }
    sheet.table.warnings.iter().for_each(|warning| tell(format_args!("Warning: {warning}")));
    Ok(sheet)
}

/// Whether each of `entries` has the same prompt as an earlier one.
fn repeats(entries: &[Entry]) -> Vec<bool> {
    let mut seen = HashSet::new();
    entries.iter().map(|entry| !entry.is_skipped && !seen.insert(&entry.input)).collect()
}

/// Calls an argument by its flag, where that has another name.
fn in_flags(failure: Failure) -> Failure {
    match failure.downcast_ref() {
        Some(Error::Argument { name: "max_cost_usd", problem }) => {
            format!("--max-cost {problem}").into()
        }

        Some(Error::Argument { name: "fields", problem }) => format!("--field {problem}").into(),
        _ => failure,
    }
}
