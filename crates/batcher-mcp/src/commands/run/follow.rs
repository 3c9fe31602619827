//! Writes a job's tasks as they finish, in order, until it ends or is paused; and then sums it up.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::{Engine, Query, Status, Tally, TaskView, review};
use llm_batcher_core::{Error, TaskError};
use llm_batcher_mcp_kit::stop_requested;
use tokio_util::sync::CancellationToken;

use super::pause;
use super::progress::Progress;

use super::summary::Summary;
use crate::commands::tell;
use crate::failure::Failure;
use crate::input::sheet::Sheet;
use crate::results::findings::Findings;
use crate::results::output::Output;
use crate::results::page::{self, Cursor};
use crate::results::report::Report;
use crate::results::score::Score;
use crate::rows::{Row, RowsError};

/// Exit codes.
pub const SOME_FAILED: u8 = 1;
pub const CAP_REACHED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

pub const TICK: Duration = Duration::from_millis(250);
const PAGE: usize = 1_000;

pub struct Following<'a> {
    pub engine: &'a Engine,
    pub job: &'a str,
    pub settings: &'a JobSettings,
    /// For each row, whether it has the same prompt as an earlier one.
    pub repeats: Vec<bool>,
    /// How many rows to mark, and the rows' texts.
    pub review: Option<(usize, Vec<Option<String>>)>,
    pub findings: Findings,
    pub outputs: Vec<Output>,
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
    /// Writes the rows and the summary, and returns `report` filled in.
    pub async fn finish(mut self, sheet: &mut Sheet, report: Report) -> Result<Report, Failure> {
        let (engine, query) = (self.engine, Query::job(self.job));
        let count = async || engine.list(query.clone(), |it| Ok((it.reused()?, it.tally()?))).await;
        let (reused, start) = patiently(&self.interrupt, count).await?;
        let total = self.repeats.len() as u64;
        let progress = Progress::new(
            total,
            reused + start.count(Status::Skipped) + start.count(Status::Failed),
        );
        let written = self.write(sheet, progress).await?;
        // Some reused answers were withheld at the start.
        let (reused, tally) = patiently(&self.interrupt, count).await?;
        let exit_code = exit_code(&tally, written.unanswered, total);
        let report = Report {
            job_id: self.job.into(),
            reused,
            first_error: written.first_error,
            exit_code,
            ..report
        };
        let report = report.with(&tally, &self.findings);
        for output in self.outputs.drain(..) {
            output.finish(Some((&report, &self.findings)))?;
        }

        let repeats =
            self.repeats.iter().filter(|is_repeat| **is_repeat && !self.settings.dedupe).count()
                as u64;
        let summary = Summary { tally: &tally, total, reused, repeats };
        summary.lines().iter().for_each(tell);
        // A run that goes on with another has been told.
        if reused == 0
            && let Some(hint) = engine.hint(self.job).await
        {
            tell(format_args!("Hint: {hint}."));
        }
        self.findings.lines().iter().for_each(tell);
        if !self.findings.scores.is_empty() {
            tell(summary.cost_of_thousand(engine.list(query, |it| it.usual_usd()).await?));
            engine
                .set_scores(self.job, self.findings.scores.iter().map(Score::result).collect())
                .await?;
        }
        if let Some(error) = &report.first_error {
            tell(format_args!("First failure: {error}"));
            tell(format_args!("All of them, by cause: batcher-mcp jobs show {}", self.job));
        }
        match (exit_code, &tally.cap_reached) {
            (CAP_REACHED, Some(why)) => tell(at_cap(why, written.unanswered)),
            (INTERRUPTED, _) => tell(super::earlier::how_to_go_on(engine, self.job).await?),
            _ => {}
        }
        Ok(report)
    }

    async fn write(
        &mut self,
        sheet: &mut Sheet,
        mut progress: Progress,
    ) -> Result<Written, Failure> {
        let (engine, query) = (self.engine, Query::job(self.job));
        let (mut cursor, mut rows, mut written) =
            (Cursor::from(query.clone()), sheet.rows(), Written::default());
        // A review compares all the rows, so they wait for the last.
        let mut held = Vec::new();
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
                let is_last_page = blocker.is_some() || tasks.len() < PAGE;
                match self.review {
                    Some(_) => held.append(&mut tasks),
                    None => progress.beside(|| self.put(&tasks, &mut rows, &mut written))?,
                }
                if is_last_page {
                    break blocker;
                }
            };
            if last {
                break;
            }
            let tally = self.tally().await?;
            if tally.cap_reached.is_none() {
                progress.show(&tally, blocker.unwrap_or_default());
            }
        }
        drop(progress);
        if let Some((most, texts)) = self.review.take() {
            self.findings.marks = review(self.settings, &held, &texts, most);
            self.put(&held, &mut rows, &mut written)?;
        }
        Ok(written)
    }

    /// Writes `tasks` beside the next `rows`.
    fn put(
        &mut self,
        tasks: &[TaskView],
        rows: impl Iterator<Item = Result<Row, RowsError>>,
        written: &mut Written,
    ) -> Result<(), Failure> {
        for (task, row) in tasks.iter().zip(rows) {
            let row = row?;
            let notes =
                self.findings.add(&row, task, self.settings.dedupe && self.repeats[written.rows]);
            self.outputs
                .iter_mut()
                .try_for_each(|output| output.write(task, Some(&row), &notes))?;
            written.rows += 1;
            written.first_error = written.first_error.take().or_else(|| task.error.clone());
            written.unanswered += u64::from(task.status.is_pending());
        }
        Ok(self.outputs.iter_mut().try_for_each(Output::flush)?)
    }

    async fn tally(&self) -> Result<Tally, Error> {
        let tally = async || self.engine.list(Query::job(self.job), |it| it.tally()).await;
        patiently(&self.interrupt, tally).await
    }
}

fn exit_code(tally: &Tally, unanswered: u64, total: u64) -> u8 {
    match unanswered {
        0 if tally.count(Status::Done) + tally.count(Status::Skipped) == total => 0,
        0 => SOME_FAILED,
        _ if tally.cap_reached.is_some() => CAP_REACHED,
        _ => INTERRUPTED,
    }
}

/// How to go on with a job that is paused at its cap, for this reason.
pub fn at_cap(why: &str, unanswered: u64) -> String {
    format!(
        "The job is {why}. With {unanswered} to go, run the same command to spend up to --max-cost again, or raise that."
    )
}
