//! `jobs`: lists jobs, shows why their tasks failed, and cancels, retries or resumes one.

mod text;

use std::process::ExitCode;
use std::sync::Arc;

use llm_batcher_base::job::{JobState, JobSummary};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, JobFilter, Query, Setup};
use llm_batcher_mcp_kit::stop_requested;
use serde_json::json;

use super::run::{GRACE, INTERRUPTED, MONITOR_GRACE};
use super::{print, tell};
use crate::failure::Failure;
use crate::service::Service;

/// Of each cause of failure.
const EXAMPLES: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// Only this company's
    #[arg(long)]
    company: Option<String>,
    /// Only this group's
    #[arg(long)]
    group: Option<String>,
    /// Only those with failed or expired tasks
    #[arg(long)]
    failed: bool,
    /// Also the single prompts and SDK calls that went well
    #[arg(long)]
    all: bool,
    /// How many to list
    #[arg(long, default_value_t = 20, value_name = "N")]
    limit: u16,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Shows a job's figures, and its failures by cause with examples
    Show { id: String },
    /// Ends a job's unfinished tasks
    Cancel { id: String },
    /// Asks a job's failed tasks again, with the provider as it is now configured, and waits for them
    Retry { id: String },
    /// Sends a paused job's tasks, and waits for them
    Resume { id: String },
}

impl Action {
    fn id(&self) -> &str {
        let (Self::Show { id } | Self::Cancel { id } | Self::Retry { id } | Self::Resume { id }) =
            self;
        id
    }
}

pub async fn jobs(setup: Setup, args: Args) -> Result<ExitCode, Failure> {
    let setup = Setup { sends_for_peers: false, ..setup };
    let code = if matches!(args.action, None | Some(Action::Show { .. })) {
        // It changes nothing, and so has nothing to tell the monitor.
        let engine = Engine::start(setup)?;
        let code = carry_out(&engine, args).await;
        engine.stop().await;
        code
    } else {
        let service = Service::start(with_its_model(setup, &args).await?)?;
        let code = carry_out(&service.engine, args).await;
        service.stop(GRACE, MONITOR_GRACE).await;
        code
    };
    code.map_err(|error| match error {
        Error::Argument { name: "job_id", problem } => format!("the ID {problem}").into(),
        error => error.into(),
    })
}

/// `setup`, with any model that the job's own command chose.
async fn with_its_model(setup: Setup, args: &Args) -> Result<Setup, Error> {
    let engine = Engine::start(setup.clone())?;
    let job = engine.job(args.action.as_ref().map_or("", Action::id), 0).await;
    engine.stop().await;
    Ok(match job {
        Ok(JobSummary { provider, model: Some(model), .. }) => {
            setup.with_model(Some(&provider), &model)
        }
        _ => setup,
    })
}

async fn carry_out(engine: &Arc<Engine>, args: Args) -> Result<ExitCode, Error> {
    let Args { action, json, company, group, failed, all, limit } = args;
    let Some(action) = action else {
        let filter =
            JobFilter { company, group, failed, all, only_unfinished: false, most: limit.into() };
        let jobs = engine.jobs(filter, 0).await?;
        print(if json { format!("{:#}", json!({"jobs": jobs})) } else { text::list(&jobs) });
        return Ok(ExitCode::SUCCESS);
    };
    let JobSummary { job_id: id, cap_reached, .. } = &engine.job(action.id(), 0).await?;
    let is_interrupted = match action {
        Action::Show { .. } => None,
        Action::Cancel { .. } => {
            let cancelled = engine.cancel(Query::job(id)).await?;
            let at_provider = engine.resume_job(id).await?;
            tell(format_args!("Cancelled {}.", text::tasks(cancelled.saturating_sub(at_provider))));
            if at_provider > 0 {
                tell("Waiting for the provider to cancel its batch, to keep what it has finished.");
            }
            let is_interrupted = at_provider > 0 && wait(engine, id).await?;
            is_interrupted.then_some(true)
        }
        Action::Retry { .. } => follow(engine, id, "failed", engine.retry(id).await?).await?,
        Action::Resume { .. } if *cap_reached => {
            let problem = "names a job at its cap on cost; repeat its `run`, or call get_results with a higher `max_cost_usd`";
            return Err(Error::Argument { name: "job_id", problem: problem.into() });
        }
        Action::Resume { .. } => {
            follow(engine, id, "unfinished", engine.resume_job(id).await?).await?
        }
    };
    let job = engine.job(id, EXAMPLES).await?;
    print(if json { format!("{:#}", json!(job)) } else { text::show(&job) });
    Ok(is_interrupted.map_or(0, |is_interrupted| exit_code(&job, is_interrupted)).into())
}

/// Waits for the job, if so many `tasks` of this `kind` have been set going. Returns whether Ctrl-C came first.
async fn follow(
    engine: &Engine,
    job: &str,
    kind: &str,
    tasks: usize,
) -> Result<Option<bool>, Error> {
    if tasks == 0 {
        tell(format_args!("The job has no {kind} tasks, so nothing was sent."));
        return Ok(None);
    }
    tell(format_args!(
        "Sending {} that had {}.",
        text::tasks(tasks),
        if kind == "failed" { kind } else { "not ended" }
    ));
    wait(engine, job).await.map(Some)
}

/// Returns whether Ctrl-C came before the job's end.
async fn wait(engine: &Engine, job: &str) -> Result<bool, Error> {
    let query = Query::job(job);
    tokio::select! {
        ended = engine.wait(&query) => ended.map(|()| false),
        () = stop_requested() => {
            engine.drain(GRACE).await;
            engine.withdraw().await.map(|()| true)
        }
    }
}

fn exit_code(job: &JobSummary, is_interrupted: bool) -> u8 {
    match job.state {
        JobState::Running | JobState::Paused if is_interrupted => INTERRUPTED,
        _ => u8::from(job.pending() > 0 || job.count("failed") > 0),
    }
}
