//! Collects what an earlier run left at a provider's Batch API, so that no row is paid for twice.

use std::pin::pin;

use llm_batcher_core::internal::{Engine, JobFilter, Query, Submission};
use llm_batcher_core::{Error, Tier};
use llm_batcher_mcp_kit::stop_requested;

use super::follow::TICK;
use super::progress::Progress;
use super::summary::spending;
use crate::commands::tell;

#[derive(PartialEq)]
pub enum Collected {
    Nothing,
    All,
    Interrupted,
}

/// Waits for the jobs that are asking some of the rows of `submission`.
pub async fn collect(engine: &Engine, submission: &Submission) -> Result<Collected, Error> {
    let unfinished = JobFilter { only_unfinished: true, most: 1_000, ..JobFilter::default() };
    if !engine.jobs(unfinished, 0).await?.iter().any(|job| job.tier == Tier::Batch) {
        return Ok(Collected::Nothing);
    }
    let Submission { options, prompt_source, entries, reuse, guarantee, .. } = submission;
    let same = Submission::new(options.clone(), prompt_source.clone(), "FILE", entries.clone());
    let jobs =
        engine.jobs_asking(Submission { reuse: *reuse, guarantee: *guarantee, ..same }).await?;
    for job in &jobs {
        tell(format_args!(
            "Job {job} has some of these rows at the provider, and is first finished under its own \
             settings. To end it instead, run: batcher-mcp jobs cancel {job}"
        ));
        engine.resume_job(job).await?;
        if !follow(engine, job).await? {
            tell(how_to_go_on(engine, job).await?);
            return Ok(Collected::Interrupted);
        }
        engine.job(job, 0).await?.savings.iter().flat_map(spending).for_each(tell);
    }
    Ok(if jobs.is_empty() { Collected::Nothing } else { Collected::All })
}

/// False if Ctrl-C came before its end.
async fn follow(engine: &Engine, job: &str) -> Result<bool, Error> {
    let (query, start) = (Query::job(job), engine.job(job, 0).await?);
    let mut progress = Progress::new(start.total, start.total - start.pending());
    let (mut ended, mut interrupted) = (pin!(engine.wait(&query)), pin!(stop_requested()));
    loop {
        tokio::select! {
            ended = &mut ended => return ended.map(|()| true),
            () = &mut interrupted => return Ok(false),
            () = tokio::time::sleep(TICK) => {}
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
