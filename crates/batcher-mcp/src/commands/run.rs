//! `run`: answers a file of prompts or rows.
//!
//! Answers are remembered by their prompts, not by row numbers. So the same command pays only for
//! what is not done, and after an edit, only for the rows that changed.

use std::collections::HashSet;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::{files, text};
use llm_batcher_core::Options;
use llm_batcher_core::internal::{
    Engine, Ownership, PromptSource, Query, Reuse, Setup, Status, Submission,
};
use serde_json::Value;

use super::compare::Comparison;
use super::progress::Progress;
use super::summary::Summary;
use super::{print, tell};
use crate::failure::Failure;
use crate::job::{self, Sheet};
use crate::options::{SharedOptions, json_object};
use crate::output::Output;
use crate::page::{self, Cursor};
use crate::service::Service;

const PAUSED: u8 = 130;
const TICK: Duration = Duration::from_millis(250);
/// After Ctrl-C, replies that are this close to their end are still worth having.
const GRACE: Duration = Duration::from_secs(1);
const MONITOR_GRACE: Duration = Duration::from_secs(5);
const PAGE: usize = 1_000;

#[derive(clap::Args)]
pub struct Args {
    /// A .txt (a prompt a line), .jsonl, .json, .csv or .tsv file
    file: PathBuf,
    /// Makes each row's prompt, such as "Classify: {{ item.text }}". Default: the `prompt` column
    #[arg(long, allow_hyphen_values = true)]
    template: Option<String>,
    /// Reads the template from a file
    #[arg(long, value_name = "FILE", conflicts_with = "template")]
    template_file: Option<PathBuf>,
    /// A JSON object that the template sees as `vars`
    #[arg(long, value_name = "JSON")]
    vars: Option<String>,
    /// Reads the system text from a file
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    system_file: Option<PathBuf>,
    #[command(flatten)]
    options: SharedOptions,
    /// Writes a .csv of the input's columns plus answer, status and error; or JSON lines, to a .jsonl
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Sends nothing, and prints the requests, tokens and cost to expect
    #[arg(long)]
    dry_run: bool,
    /// Asks everything again, even what an earlier run answered
    #[arg(long)]
    fresh: bool,
    /// Asks equal prompts once, and reuses the answers that the company has had to them
    #[arg(long)]
    dedupe: bool,
    /// Such as 0.95: with 95% confidence, at least that share of the answers equal asking alone
    #[arg(long, value_name = "SHARE")]
    guarantee: Option<f64>,
    /// Afterwards asks N batched rows again alone, and shows both answers on stderr
    #[arg(long, value_name = "N")]
    audit: Option<usize>,
}

pub async fn run(setup: Setup, args: Args) -> Result<ExitCode, Failure> {
    let service = Service::start(Setup { sends_for_peers: false, ..setup })?;
    let code = answer_file(&service.engine, args).await;
    service.stop(GRACE, MONITOR_GRACE).await;
    code
}

async fn answer_file(engine: &Arc<Engine>, args: Args) -> Result<ExitCode, Failure> {
    let mut options = Options::from(&args.options);
    options.system = options.system.or(read_text(args.system_file.as_ref())?);
    let schema = args.options.schema.as_ref().and_then(Value::as_str);
    options.schema = schema.map(|given| json_object("--schema", given)).transpose()?;
    let vars = args.vars.map(|given| json_object("--vars", &given)).transpose()?;
    let template = args.template.or(read_text(args.template_file.as_ref())?);
    let form = template.map_or(PromptSource::Prompts, |source| PromptSource::Template {
        source,
        vars: job::vars(vars),
    });

    let template = job::compile(engine, options.company.as_deref(), &form).await?;
    let (sheet, mut entries) = Sheet::read(engine, args.file.clone(), template.as_ref()).await?;
    // A dry run only measures the prompts.
    if let Some(template) = template.as_ref().filter(|_| !args.dry_run) {
        let prompts = template.prompts(&entries, usize::MAX).await;
        entries = job::numbered(prompts.map_err(|flaw| sheet.locate(flaw))?);
    }
    if let Some(warning) = sheet.blank_rows_warning() {
        tell(format_args!("Warning: {warning}"));
    }

    let group =
        options.group.clone().map(|group| (job::company(options.company.as_deref()), group));
    let comparison = args.audit.map(|count| Comparison {
        count,
        options: options.clone(),
        entries: entries.clone(),
    });
    let distinct: HashSet<&str> = entries.iter().map(|entry| entry.input.as_str()).collect();
    let repeats = if args.dedupe { 0 } else { (entries.len() - distinct.len()) as u64 };
    let mut submission = Submission::new(options, PromptSource::Prompts, "FILE", entries);
    submission.ownership = Ownership::Private;
    submission.reuse = if args.fresh { Reuse::Remember } else { Reuse::Recall };
    (submission.dedupe, submission.guarantee) = (args.dedupe, args.guarantee);
    if args.dry_run {
        let forecast = match template {
            Some(template) => {
                template.forecast(submission).await?.map_err(|it| sheet.locate(it))?
            }
            None => engine.forecast(submission).await?,
        };
        print(serde_json::to_string(&forecast)?);
        return Ok(ExitCode::SUCCESS);
    }
    let total = sheet.table.rows.len() as u64;
    let mut output = match &args.output {
        Some(file) => Output::replacing(file, &args.file, sheet.table)?,
        None => Output::stdout(),
    };
    let job = engine.submit(submission, None).await?;
    if let Some((company, group)) = group {
        // Nothing more will come, so there is nothing to wait for.
        engine.close_window(company, group).await?;
    }
    // Money has been spent from here on, so no failure may pass for bad input.
    let finished = async {
        let code = follow(engine, &job, total, repeats, &mut output).await?;
        if let Some(comparison) = comparison.filter(|_| code != ExitCode::from(PAUSED)) {
            tokio::select! {
                shown = comparison.show(engine, &job) => shown?,
                () = llm_batcher_mcp_kit::stop_requested() => {}
            }
        }
        Ok::<_, Failure>(code)
    };
    Ok(finished.await.unwrap_or_else(|error| {
        tell(format_args!(
            "batcher-mcp: {error}. The answers so far are kept: run the same command again"
        ));
        ExitCode::FAILURE
    }))
}

fn read_text(file: Option<&PathBuf>) -> Result<Option<String>, String> {
    let read = |file: &PathBuf| {
        let unreadable =
            |error: &dyn std::error::Error| format!("cannot read {}: {error}", file.display());
        let bytes = files::read(file).map_err(|error| unreadable(&error))?;
        Ok(text::decode(&bytes)
            .map_err(|error| unreadable(&error))?
            .replace("\r\n", "\n")
            .trim_end()
            .to_owned())
    };
    file.map(read).transpose()
}

/// Writes tasks as they finish, in order, until the job ends or the user pauses it.
async fn follow(
    engine: &Engine,
    job: &str,
    total: u64,
    repeats: u64,
    output: &mut Output,
) -> Result<ExitCode, Failure> {
    let query = Query::job(job);
    let reused = engine.list(query.clone(), |tasks| tasks.reused()).await?;
    let mut progress = Progress::new(total, reused);
    let mut cursor = Cursor::from(query.clone());
    let (mut ended, mut interrupted) =
        (pin!(engine.wait(&query)), pin!(llm_batcher_mcp_kit::stop_requested()));
    // Counted as written: a reply may still land between the last write and the tally.
    let (mut first_error, mut unanswered) = (None, 0);
    loop {
        let last = tokio::select! {
            ended = &mut ended => ended.map(|()| true)?,
            () = &mut interrupted => {
                engine.drain(GRACE).await;
                true
            }
            () = tokio::time::sleep(TICK) => false,
        };
        let blocker = loop {
            let mut tasks = page::read(engine, &mut cursor, PAGE, !last).await?;
            let blocker = tasks.pop_if(|task| !last && task.status.is_pending());
            first_error = first_error.or_else(|| tasks.iter().find_map(|task| task.error.clone()));
            unanswered += tasks.iter().filter(|task| task.status.is_pending()).count();
            progress.beside(|| output.write(&tasks))?;
            if blocker.is_some() || tasks.len() < PAGE {
                break blocker;
            }
        };
        if last {
            break;
        }
        progress.show(engine.pending(job).await?.into(), blocker.unwrap_or_default());
    }
    drop(progress);
    output.finish()?;

    let tally = engine.list(query.clone(), |tasks| tasks.tally()).await?;
    Summary { tally: &tally, total, reused, repeats }.lines().iter().for_each(tell);
    first_error.iter().for_each(|error| tell(format_args!("First failure: {error}")));
    Ok(match tally.count(Status::Done) {
        _ if unanswered > 0 => {
            tell(format_args!("Paused with {unanswered} to go. Run the same command to continue."));
            ExitCode::from(PAUSED)
        }
        done if done == total => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    })
}
