//! Writes a job's tasks as they finish, in order, until it ends or is paused; and then sums it up.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use llm_batcher_core::internal::{Engine, Query, Status, Tally};
use llm_batcher_core::{Error, TaskError};
use llm_batcher_mcp_kit::stop_requested;
use tokio_util::sync::CancellationToken;

use super::pause;
use super::progress::Progress;
use super::score::Score;
use super::summary::Summary;
use crate::commands::tell;
use crate::failure::Failure;
use crate::input::sheet::Sheet;
use crate::results::output::Output;
use crate::results::page::{self, Cursor};

/// Exit codes.
const SOME_FAILED: u8 = 1;
const CAP_REACHED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

pub const TICK: Duration = Duration::from_millis(250);
const PAGE: usize = 1_000;

pub struct Following<'a> {
    pub engine: &'a Engine,
    pub job: &'a str,
    /// For each row, whether it has the same prompt as an earlier one.
    pub repeats: Vec<bool>,
    pub dedupes: bool,
    pub scores: Vec<Score>,
    pub interrupt: CancellationToken,
}

/// Counted as it is written: a reply may still land between the last write and the tally.
#[derive(Default)]
struct Written {
    rows: usize,
    first_error: Option<TaskError>,
    unanswered: u64,
}

/// Cancelled by Ctrl-C, which from now on no longer ends the process.
pub fn interrupt() -> CancellationToken {
    let (interrupt, mut requested) = (CancellationToken::new(), Box::pin(stop_requested().fuse()));
    let on_request = interrupt.clone().drop_guard();
    if requested.as_mut().now_or_never().is_none() {
        tokio::spawn(requested.map(|()| drop(on_request)));
    }
    interrupt
}

/// Reads until the database is back, or Ctrl-C. The store has said that it is away.
async fn patiently<T>(
    interrupt: &CancellationToken,
    mut read: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        match read().await {
            Err(Error::Unreachable(_)) if !interrupt.is_cancelled() => {
                tokio::time::sleep(TICK).await
            }
            outcome => return outcome,
        }
    }
}

impl Following<'_> {
    /// Returns the exit code.
    pub async fn finish(mut self, sheet: &mut Sheet, mut output: Output) -> Result<u8, Failure> {
        let query = Query::job(self.job);
        let count =
            async || self.engine.list(query.clone(), |it| Ok((it.reused()?, it.tally()?))).await;
        let (reused, start) = patiently(&self.interrupt, count).await?;
        let total = self.repeats.len() as u64;
        let progress = Progress::new(total, reused + start.count(Status::Skipped));
        let written = self.write(sheet, &mut output, progress).await?;
        output.finish()?;

        // Some reused answers were withheld at the start.
        let (reused, tally) = patiently(&self.interrupt, count).await?;
        let repeats =
            self.repeats.iter().filter(|is_repeat| **is_repeat && !self.dedupes).count() as u64;
        let summary = Summary { tally: &tally, total, reused, repeats };
        summary.lines().iter().for_each(tell);
        self.scores.iter().flat_map(Score::lines).for_each(tell);
        if !self.scores.is_empty() {
            let usual_usd = self.engine.list(query, |it| it.usual_usd()).await?;
            tell(summary.cost_of_thousand(usual_usd));
            self.engine
                .set_scores(self.job, self.scores.iter().map(Score::result).collect())
                .await?;
        }
        if let Some(error) = &written.first_error {
            tell(format_args!("First failure: {error}"));
            tell(format_args!("All of them, by cause: batcher-mcp jobs show {}", self.job));
        }
        let code = self.exit_code(&tally, written.unanswered);
        if code == INTERRUPTED {
            tell(super::earlier::how_to_go_on(self.engine, self.job).await?);
        }
        Ok(code)
    }

    async fn write(
        &mut self,
        sheet: &mut Sheet,
        output: &mut Output,
        mut progress: Progress,
    ) -> Result<Written, Failure> {
        let (engine, query) = (self.engine, Query::job(self.job));
        let (mut cursor, mut rows, mut written) =
            (Cursor::from(query.clone()), sheet.rows(), Written::default());
        let mut ended = pin!(engine.wait(&query));
        loop {
            let last = tokio::select! {
                ended = &mut ended => ended.map(|()| true)?,
                () = self.interrupt.cancelled() => {
                    pause(engine).await;
                    true
                }
                () = tokio::time::sleep(TICK) => false,
            };
            let blocker = loop {
                let page = async || page::read(engine, &mut cursor, PAGE, !last).await;
                let mut tasks = patiently(&self.interrupt, page).await?;
                let blocker = tasks.pop_if(|task| !last && task.status.is_pending());
                progress.beside(|| {
                    for (task, row) in tasks.iter().zip(&mut rows) {
                        let row = row?;
                        output.write(task, Some(&row))?;
                        let is_copy = self.dedupes && self.repeats[written.rows];
                        written.rows += 1;
                        self.scores.iter_mut().for_each(|score| score.add(&row, task, is_copy));
                        written.first_error =
                            written.first_error.take().or_else(|| task.error.clone());
                        written.unanswered += u64::from(task.status.is_pending());
                    }
                    Ok::<_, Failure>(output.flush()?)
                })?;
                if blocker.is_some() || tasks.len() < PAGE {
                    break blocker;
                }
            };
            if last {
                return Ok(written);
            }
            let tally = self.tally().await?;
            if tally.cap_reached.is_none() {
                progress.show(&tally, blocker.unwrap_or_default());
            }
        }
    }

    async fn tally(&self) -> Result<Tally, Error> {
        let tally = async || self.engine.list(Query::job(self.job), |it| it.tally()).await;
        patiently(&self.interrupt, tally).await
    }

    /// Says how to go on, if the job is at its cap.
    fn exit_code(&self, tally: &Tally, unanswered: u64) -> u8 {
        match &tally.cap_reached {
            _ if unanswered == 0 => {
                let is_whole = tally.count(Status::Done) + tally.count(Status::Skipped)
                    == self.repeats.len() as u64;
                if is_whole { 0 } else { SOME_FAILED }
            }
            Some(why) => {
                tell(format_args!(
                    "The job is {why}. With {unanswered} to go, run the same command to spend up to \
                     --max-cost again, or raise that."
                ));
                CAP_REACHED
            }
            None => INTERRUPTED,
        }
    }
}
