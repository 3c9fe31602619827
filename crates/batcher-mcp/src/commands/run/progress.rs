//! Shows on stderr how far a job has come: a bar on a terminal, otherwise a line now and then.

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use llm_batcher_base::terminal::printable;
use llm_batcher_core::internal::{Status, Tally, TaskView, Wait};

use crate::commands::tell;

const LINE_EVERY: Duration = Duration::from_secs(10);
const SLOW_START: Duration = Duration::from_secs(1);

pub struct Progress {
    bar: ProgressBar,
    total: u64,
    /// Tasks that were skipped, or done before this run, which say nothing of its speed.
    reused: u64,
    started: Instant,
    last_line: Instant,
    /// The kinds of wait that have had a line. `None` is that for the first reply.
    told: HashSet<Option<Discriminant<Wait>>>,
    /// How the provider's batch stood at the last line.
    told_of_batch: Option<String>,
}

impl Progress {
    pub fn new(total: u64, reused: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
        let bar = ProgressBar::new(total)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self {
            bar,
            total,
            reused,
            started: Instant::now(),
            last_line: Instant::now(),
            told: HashSet::new(),
            told_of_batch: None,
        }
    }

    /// `first` is the first unfinished task, which says why it waits.
    pub fn show(&mut self, tally: &Tally, first: TaskView) {
        let has_reply = tally.savings.is_some_and(|savings| savings.requests_total > 0);
        let (pending, finished) = (tally.pending(), self.total.saturating_sub(tally.pending()));
        let left = match finished.saturating_sub(self.reused) {
            _ if !has_reply => "waiting for the model's first reply".into(),
            // Checks take far longer for each row than the rest will.
            _ if tally.is_under_test => "testing whether batches keep the answers".into(),
            0 => "no answer is final yet".into(),
            fresh => format!(
                "{} left",
                HumanDuration(self.started.elapsed().mul_f64(pending as f64 / fresh as f64))
            ),
        };
        // A running task has a reason only in a provider's batch, whose answers all come at once.
        let batch = first.waiting_reason.clone().filter(|_| first.status == Status::Running);
        let message = batch.clone().unwrap_or_else(|| {
            let reason = first.waiting_reason.filter(|_| first.wait != Some(Wait::Checks));
            reason.map_or_else(|| left.clone(), |reason| format!("{left}; {reason}"))
        });
        let is_slow_start = !has_reply && self.started.elapsed() >= SLOW_START;
        let kind = first.wait.as_ref().map(discriminant);
        let is_news = (kind.is_some() || is_slow_start) && self.told.insert(kind);
        let is_due = match &batch {
            Some(_) => batch != self.told_of_batch,
            None => is_news || self.last_line.elapsed() >= LINE_EVERY,
        };
        self.told_of_batch = batch;
        if self.bar.is_hidden() && is_due {
            tell(format_args!("{finished}/{}, {message}", self.total));
            self.last_line = Instant::now();
        }
        self.bar.set_position(finished);
        self.bar.set_message(printable(&message, usize::MAX));
    }

    /// Runs `write` with the bar out of its way.
    pub fn beside<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
