//! Renders ahead of the queue: to refuse a bad job, to forecast one, or to submit plain prompts.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::measure::Measure;
use super::renderer::{Made, Outcome, Renderer};
use super::wire::{Fault, ItemUse, Wanted};
use crate::engine::{Engine, Entry, Forecast, Submission};
use crate::failure::TaskFailure;
use crate::queue::admit::{NewJob, NewTask};
use crate::queue::job::PromptSource;
use crate::roots::Roots;
use crate::setup::DEFAULT_COMPANY;
use crate::task::Error;

/// Entries are replaced a part at a time, so that a large job is not in memory twice.
const APPLIED_AT_ONCE: usize = 2_000;

/// A template that compiles.
pub struct Template {
    engine: Arc<Engine>,
    company: String,
    source: PromptSource,
    /// The folders that it may read.
    pub roots: Arc<Roots>,
    pub uses: ItemUse,
}

/// The first of a list that the template failed on, and why. A file that cannot be used fails only its own task.
#[derive(Debug)]
pub struct Flaw {
    pub index: usize,
    pub problem: String,
}

impl Template {
    /// Replaces the input of each of `entries` with its prompt. Those may take `most_bytes` together.
    pub async fn apply(&self, entries: &mut [Entry], most_bytes: usize) -> Result<(), Flaw> {
        let mut bytes = 0usize;
        for (part, start) in entries.chunks_mut(APPLIED_AT_ONCE).zip((0..).step_by(APPLIED_AT_ONCE))
        {
            let mut prompts = Vec::new();
            let keep = |index, prompt: Result<Made, TaskFailure>| {
                bytes = bytes.saturating_add(prompt.as_ref().map_or(0, |made| made.text.len()));
                if bytes > most_bytes {
                    return Err(format!(
                        "the prompts up to here take over {most_bytes} bytes; split the job, or \
                         raise `limits.maxFileBytes`"
                    ));
                }
                prompts.push((index, prompt));
                Ok(())
            };
            let rendered = self.each(part, &Wanted::Prompts, keep).await;
            rendered.map_err(|flaw| Flaw { index: start + flaw.index, ..flaw })?;
            for (index, prompt) in prompts {
                let entry = &mut part[index];
                match prompt {
                    Ok(made) => Made { text: entry.input, attachments: entry.attachments } = made,
                    Err(fault) => {
                        entry.is_skipped = true;
                        entry.fault = Some(fault);
                    }
                }
            }
        }
        Ok(())
    }

    /// Renders each of `entries`, and keeps nothing.
    pub async fn check(&self, entries: &[Entry]) -> Result<(), Flaw> {
        self.each(entries, &Wanted::Verdicts, |_, _| Ok(())).await
    }

    /// What `submission` would take with the prompts that its entries make now. Only the worker
    /// sees those, one at a time.
    pub async fn forecast(
        &self,
        mut submission: Submission,
    ) -> Result<Result<Forecast, Flaw>, Error> {
        submission.settings.company = self.engine.confine(submission.settings.company)?;
        let (job, entries, mut cache_keys) = submission.outline(&self.engine.setup)?;

        let wanted = Wanted::Measures { question: job.question.clone() };
        let unasked = |entry: &Entry| NewTask {
            is_skipped: true,
            fault: entry.fault.clone(),
            ..NewTask::default()
        };
        let (mut tasks, mut is_first): (Vec<NewTask>, _) =
            (entries.iter().map(unasked).collect(), true);
        let keep = |index: usize, made: Result<Made, TaskFailure>| {
            let Ok(Made { text, attachments }) = made else {
                tasks[index].fault = made.err();
                return Ok(());
            };
            let measure: Measure = serde_json::from_str(&text).map_err(|it| it.to_string())?;
            tasks[index] = measure.into_task(index, attachments, &job.spec, &mut cache_keys);
            if !std::mem::take(&mut is_first) {
                tasks[index].input = String::new();
            }
            Ok(())
        };
        if let Err(flaw) = self.each(&entries, &wanted, keep).await {
            return Ok(Err(flaw));
        }
        drop(entries);
        self.engine.forecast_job(NewJob { tasks: tasks.into(), ..job }).await.map(Ok)
    }

    /// Gives `keep` what is `wanted` of each of `entries` that is not skipped, with its index.
    async fn each(
        &self,
        entries: &[Entry],
        wanted: &Wanted,
        mut keep: impl FnMut(usize, Result<Made, TaskFailure>) -> Result<(), String>,
    ) -> Result<(), Flaw> {
        let asked = entries.iter().enumerate().filter(|(_, entry)| !entry.is_skipped);
        let (indexes, inputs): (Vec<usize>, Vec<&str>) =
            asked.map(|(index, entry)| (index, entry.input.as_str())).unzip();
        let (mut indexes, mut flaw) = (indexes.into_iter(), None);
        let take = |outcome: Outcome| {
            let index = indexes.next().unwrap_or_default();
            let kept = match outcome {
                Err(Fault::Template(problem)) => Err(problem),
                outcome => keep(index, outcome.map_err(TaskFailure::from)),
            };
            flaw = kept.err().map(|problem| Flaw { index, problem });
            if flaw.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let mut renderer = self.engine.renderer(&self.company);
        renderer.roots = Arc::clone(&self.roots);
        renderer.render(&self.source, &inputs, wanted, take).await;
        flaw.map_or(Ok(()), Err)
    }
}

impl Engine {
    /// Compiles the template of `source` for `company`.
    pub async fn template(
        self: &Arc<Self>,
        company: &str,
        source: PromptSource,
    ) -> Result<Template, String> {
        let company = self.company(Some(company.into())).map_err(|error| error.to_string())?;
        let uses = self.renderer(&company).compile(&source).await?;
        Ok(Template {
            engine: Arc::clone(self),
            company,
            source,
            roots: self.setup.roots.clone().into(),
            uses,
        })
    }

    /// Compiles the templates of a configuration, which is read where nothing can be awaited.
    /// This blocks, for a few milliseconds.
    pub fn check_templates(&self, templates: &[&str]) -> Result<(), Flaw> {
        let check = async {
            // A pool of its own, as a worker's pipes belong to the runtime that started it.
            let pool = Arc::default();
            let mut renderer = Renderer::new(&pool, &self.setup, &self.store, DEFAULT_COMPANY);
            for (index, source) in templates.iter().map(|it| it.to_string()).enumerate() {
                let source = PromptSource::Template { source, vars: serde_json::json!({}) };
                renderer.compile(&source).await.map_err(|problem| Flaw { index, problem })?;
            }
            Ok(())
        };
        if templates.is_empty() {
            return Ok(());
        }
        let checked = std::thread::scope(|scope| {
            let run = || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.ok().map(|runtime| runtime.block_on(check))
            };
            std::thread::Builder::new().spawn_scoped(scope, run).ok()?.join().ok()?
        });
        let problem = "no thread could be started to check it; check the limits on processes and \
            open files";
        checked.unwrap_or_else(|| Err(Flaw { index: 0, problem: problem.into() }))
    }

    fn renderer(&self, company: &str) -> Renderer {
        Renderer::new(&self.workers, &self.setup, &self.store, company)
    }
}
