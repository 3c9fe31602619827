//! `run`: answers a file of prompts or rows, a folder of documents, or a batch file of OpenAI's.
//!
//! Answers are remembered by their prompts, not by row numbers. So the same command pays only for
//! what is not done, and after an edit or a try, only for the rows that are new.

mod args;
mod batch_file;
mod compare;
mod dry_run;
mod earlier;
mod follow;
mod progress;
mod rows;
pub mod summary;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

pub use args::Args;
pub use follow::INTERRUPTED;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Setup};

use super::tell;
use crate::failure::Failure;
use crate::input::options::non_empty;
use crate::service::Service;

/// After Ctrl-C, replies that are this close to their end are still worth having.
pub const GRACE: Duration = Duration::from_secs(1);
pub const MONITOR_GRACE: Duration = Duration::from_secs(5);

pub async fn run(mut setup: Setup, args: Args) -> Result<ExitCode, Failure> {
    args.check()?;
    let recipe = args.recipe().map_err(in_flags)?;
    let lines = batch_file::read(&args, &recipe, &setup)?;
    let of_lines = || {
        batch_file::unknown_model(
            lines.as_ref().filter(|_| recipe.settings.provider.is_none())?,
            &setup,
        )
    };
    if let Some(model) = recipe.model.clone().or_else(of_lines) {
        let usual = setup.config.batching_for(recipe.settings.group.as_deref()).provider;
        let provider = non_empty(&recipe.settings.provider).or(usual);
        let own = setup.endpoints.get(provider.as_deref());
        if args.model.is_none() && own.is_ok_and(|own| own.model != model) {
            tell(format_args!(
                "Asking model `{model}`, which the file names; --model overrides it."
            ));
        }
        setup = setup.with_model(provider.as_deref(), &model);
    }
    let setup = Setup { sends_for_peers: false, ..setup };
    let answer = async |engine: &Arc<Engine>| match lines {
        Some(lines) => batch_file::answer(engine, &args, &recipe, lines).await,
        None => rows::answer(engine, &args, &recipe).await,
    };
    // The monitor is not to hear of settings that are only tried.
    let code = if args.dry_run {
        let engine = Engine::start(setup)?;
        let code = answer(&engine).await;
        engine.stop().await;
        code
    } else {
        let service = Service::start(setup)?;
        let code = answer(&service.engine).await;
        service.stop(GRACE, MONITOR_GRACE).await;
        code
    };
    code.map(ExitCode::from).map_err(in_flags)
}

/// Ends all sending after Ctrl-C, so that no reply lands after the figures have been read.
async fn pause(engine: &Engine) {
    engine.drain(2 * GRACE).await;
    let _ = tokio::time::timeout(GRACE, engine.withdraw()).await;
}

/// The exit code of a run that fails once money has been spent, which must not pass for bad input.
fn fail_late(error: Failure) -> u8 {
    tell(format_args!(
        "batcher-mcp: {error}. The answers so far are kept: run the same command again"
    ));
    follow::SOME_FAILED
}

/// Calls an argument by its flag, where that has another name.
fn in_flags(failure: Failure) -> Failure {
    match failure.downcast_ref() {
        Some(Error::Argument { name: "max_cost_usd", problem }) => {
            format!("--max-cost {problem}").into()
        }
        Some(Error::Argument { name: "fields", problem }) => format!("--field {problem}").into(),
        Some(Error::Argument { name: "recipe", problem }) => format!("--recipe {problem}").into(),
        _ => failure,
    }
}
