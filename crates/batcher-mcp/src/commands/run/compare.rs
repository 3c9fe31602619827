//! `run --audit`: asks a few batched tasks again alone, for a person to compare. No program can say
//! whether two pieces of free text are equally good.

use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::terminal::printable;
use llm_batcher_base::text::excerpt;
use llm_batcher_core::internal::{
    Engine, Entry, Ownership, PromptSource, Query, Submission, TaskView,
};
use llm_batcher_core::{Error, Mode};

use crate::commands::tell;
use crate::results::page::{self, Cursor};

pub struct Comparison {
    pub count: usize,
    pub settings: JobSettings,
    /// The job's prompts, in order.
    pub entries: Vec<Entry>,
}

impl Comparison {
    pub async fn show(self, engine: &Arc<Engine>, job: &str) -> Result<(), Error> {
        let tasks = all_tasks(engine, job).await?;
        let was_batched =
            |(task, _): &(&TaskView, &Entry)| task.answer.is_some() && task.batch_size > Some(1);
        let batched: Vec<_> = tasks.iter().zip(&self.entries).filter(was_batched).collect();
        let count = self.count.min(batched.len());
        if count == 0 {
            tell("Nothing to audit: no answer came from a batch.");
            return Ok(());
        }
        // Spread over the job, and over the places in a batch: late places tend to fare worse.
        let stride = batched.len() / count;
        let sample: Vec<_> =
            (0..count).map(|at| batched[at * stride + (stride - 1 + at * 3) % stride]).collect();

        let batching = engine.setup.config.batching_for(self.settings.group.as_deref());
        let settings = JobSettings {
            mode: Some(Mode::Separate),
            group: None,
            expires_in_ms: None,
            dedupe: false,
            guarantee: None,
            cheaper: None,
            learn: false,
            ..self.settings.or(&batching)
        };
        let entries = sample.iter().map(|(_, entry)| (*entry).clone()).collect();
        let submission = Submission::new(settings, PromptSource::Prompts, "FILE", entries);
        let again = engine
            .submit(
                Submission { ownership: Ownership::Private, is_comparison: true, ..submission },
                None,
            )
            .await?;
        engine.wait(&Query::job(&again)).await?;

        for ((task, entry), alone) in sample.into_iter().zip(all_tasks(engine, &again).await?) {
            let label = task.label.as_deref().unwrap_or_default();
            let alone = alone.answer.or(alone.error.map(|error| format!("(failed: {error})")));
            tell(format_args!("\nRow {label}: {}", indented(&excerpt(&entry.input, 200))));
            tell(format_args!(
                "  batched: {}",
                indented(task.answer.as_deref().unwrap_or_default())
            ));
            tell(format_args!("  alone:   {}", indented(&alone.unwrap_or_default())));
        }
        Ok(())
    }
}

async fn all_tasks(engine: &Engine, job: &str) -> Result<Vec<TaskView>, Error> {
    page::read(engine, &mut Cursor::from(Query::job(job)), usize::MAX, false).await
}

/// Each line is printable, and starts under the first.
pub fn indented(text: &str) -> String {
    let lines: Vec<String> =
        text.lines().map(|line| printable(&line.replace('\t', " "), usize::MAX)).collect();
    lines.join("\n           ")
}
