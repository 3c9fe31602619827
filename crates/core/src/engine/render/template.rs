//! Renders ahead of the queue: to refuse a bad job, to forecast one, or to submit plain prompts.

use std::ops::ControlFlow;
use std::sync::Arc;

use llm_batcher_base::config::Mode;

use super::measure::Measure;
use super::renderer::Renderer;
use super::wire::Wanted;
use crate::engine::{Engine, Entry, Forecast, Submission};
use crate::queue::job::PromptSource;
use crate::setup::DEFAULT_COMPANY;
use crate::task::Error;

/// A template that compiles.
pub struct Template {
    engine: Arc<Engine>,
    company: String,
    source: PromptSource,
    /// The fields of `item` that it names.
    pub item_fields: Vec<String>,
}

/// The first of a list that failed, and why.
#[derive(Debug)]
pub struct Flaw {
    pub index: usize,
    pub problem: String,
}

impl Template {
    /// The prompt for each of `entries`. Together they may take up to `most_bytes`.
    pub async fn prompts(&self, entries: &[Entry], most_bytes: usize) -> Result<Vec<String>, Flaw> {
        let (mut prompts, mut bytes) = (Vec::new(), 0usize);
        let keep = |prompt: String| {
            bytes = bytes.saturating_add(prompt.len());
            if bytes > most_bytes {
                return Err(format!(
                    "the prompts up to here take over {most_bytes} bytes; split the job, or raise \
                     `limits.maxFileBytes`"
                ));
            }
            prompts.push(prompt);
            Ok(())
        };
        self.each(&inputs(entries), &Wanted::Prompts, keep).await.map(|()| prompts)
    }

    /// Renders each of `entries`, and keeps nothing.
    pub async fn check(&self, entries: &[Entry]) -> Result<(), Flaw> {
        self.each(&inputs(entries), &Wanted::Verdicts, |_| Ok(())).await
    }

    /// What `submission` would take with the prompts that its entries make now. Only the worker
    /// sees those, one at a time.
    pub async fn forecast(
        &self,
        mut submission: Submission,
    ) -> Result<Result<Forecast, Flaw>, Error> {
        submission.options.company = self.engine.confine(submission.options.company)?;
        let (mut job, entries, mut memos) = submission.outline(&self.engine.setup)?;
        let consolidates = job.spec.mode != Mode::Separate;
        let wanted = Wanted::Measures { question: job.question.clone() };
        let keep = |json: String| {
            let measure: Measure = serde_json::from_str(&json).map_err(|it| it.to_string())?;
            let mut task = measure.into_task(consolidates, &mut memos);
            if !job.tasks.is_empty() {
                task.input = String::new();
            }
            job.tasks.push(task);
            Ok(())
        };
        match self.each(&inputs(&entries), &wanted, keep).await {
            Ok(()) => self.engine.forecast_job(job).await.map(Ok),
            Err(flaw) => Ok(Err(flaw)),
        }
    }

    async fn each(
        &self,
        inputs: &[&str],
        wanted: &Wanted,
        mut keep: impl FnMut(String) -> Result<(), String>,
    ) -> Result<(), Flaw> {
        let (mut index, mut flaw) = (0, None);
        let take = |outcome: Result<String, String>| {
            flaw = outcome.and_then(&mut keep).err().map(|problem| Flaw { index, problem });
            index += 1;
            if flaw.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.engine.renderer(&self.company).render(&self.source, inputs, wanted, take).await;
        flaw.map_or(Ok(()), Err)
    }
}

fn inputs(entries: &[Entry]) -> Vec<&str> {
    entries.iter().map(|entry| entry.input.as_str()).collect()
}

impl Engine {
    /// Compiles the template of `source` for `company`.
    pub async fn template(
        self: &Arc<Self>,
        company: &str,
        source: PromptSource,
    ) -> Result<Template, String> {
        let company = self.company(Some(company.into())).map_err(|error| error.to_string())?;
        let item_fields = self.renderer(&company).compile(&source).await?;
        Ok(Template { engine: Arc::clone(self), company, source, item_fields })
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
