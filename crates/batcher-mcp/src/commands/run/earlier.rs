//! Waits for earlier runs that are asking some of the same rows, so that no row is paid for twice.

use std::pin::pin;

use llm_batcher_core::internal::{CheckedRun, Engine, Query};
use llm_batcher_core::{Error, Tier};
use tokio_util::sync::CancellationToken;

use super::follow::TICK;
use super::progress::Progress;
use super::summary::spending;
use crate::commands::tell;

/// Returns the key of the new job, or `None` if Ctrl-C came before it could be queued.
pub async fn submit_after_others(
    engine: &Engine,
    mut run: CheckedRun,
    interrupt: &CancellationToken,
) -> Result<Option<String>, Error> {
    loop {
        let other = match engine.submit_run(&mut run).await? {
            Ok(job) => return Ok(Some(job)),
            Err(other) => other,
        };
        let at_provider = engine.job(&other, 0).await?.tier == Tier::Batch;
        tell(format_args!(
            "Job {other} {}, and is first finished under its own settings. To end it instead, run: batcher-mcp jobs cancel {other}",
            if at_provider {
                "has some of these rows at the provider"
            } else {
                "is asking some of these rows"
            }
        ));
        engine.resume_job(&other).await?;
        if interrupt.run_until_cancelled(follow(engine, &other)).await.transpose()?.is_none() {
            tell(if at_provider {
                how_to_go_on(engine, &other).await?
            } else {
                "Run the same command to continue.".into()
            });
            return Ok(None);
        }
        if at_provider {
            let job = engine.job(&other, 0).await?;
            job.savings.iter().flat_map(|savings| spending(savings, &job.plans)).for_each(tell);
        }
    }
}

/// Shows the progress of `job` until it ends, or nobody is sending it.
pub async fn follow(engine: &Engine, job: &str) -> Result<(), Error> {
    let (query, start) = (Query::job(job), engine.job(job, 0).await?);
    let mut progress = Progress::new(start.total, start.total - start.pending());
    let mut ended = pin!(engine.wait(&query));
    loop {
        tokio::select! {
            ended = &mut ended => return ended,
            () = tokio::time::sleep(TICK) => {}
        }
        if engine.is_idle(job).await? {
            return Ok(());
        }
        let (tally, first) =
            engine.list(query.clone(), |it| Ok((it.tally()?, it.first_unfinished()?))).await?;
        progress.show(&tally, first.unwrap_or_default());
    }
}

/// What to say of a `job` that has been interrupted.
pub async fn how_to_go_on(engine: &Engine, job: &str) -> Result<String, Error> {
    let summary = engine.job(job, 0).await?;
    let (pending, batches) = (summary.pending(), &summary.provider_batches);
    let end = format!("to end it, run: batcher-mcp jobs cancel {job}");
    Ok(match batches.iter().any(|batch| batch.is_at_provider()) {
        true => format!(
            "With {pending} to go, the work goes on at the provider. Run the same command to collect it; {end}"
        ),
        false if batches.is_empty() => {
            format!("Paused with {pending} to go. Run the same command to continue.")
        }
        false => format!(
            "With {pending} to go, the provider has not yet confirmed a batch. The work goes on when a \
             batcher next runs, as with the same command; {end}"
        ),
    })
}
