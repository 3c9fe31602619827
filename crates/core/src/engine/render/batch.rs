//! Builds the prompts of a request, at the moment it is sent. Whatever goes wrong with one fails
//! that task alone.

use std::mem::take;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::Mode;

use super::renderer::{Made, Outcome, Renderer};
use super::usable;
use super::wire::{Fault, Wanted};
use crate::attachment::{self, blobs};
use crate::consolidation::envelope::mentions_envelope;
use crate::engine::Engine;
use crate::engine::submission::UNRENDERED;
use crate::failure::{Code, TaskFailure};
use crate::operations::lease::{Lease, Leased, Rendered};
use crate::operations::settle;
use crate::policy::packing::Size;
use crate::provider::{Class, Failure};
use crate::queue::TaskId;
use crate::queue::job::PromptSource;
use crate::queue::request::Request;
use crate::queue::task::QueueFault;

/// Once a request's templates have made this many bytes, the others are put off. No model takes more.
const MOST_BYTES: usize = 16 << 20;
/// How often to check that a peer has not cancelled the tasks that are being rendered.
const RECHECK: Duration = Duration::from_millis(250);

/// Builds a prompt, or says why it cannot.
pub type PromptFn = Arc<dyn Fn() -> Result<String, String> + Send + Sync>;

/// A lease whose inputs have become prompts.
pub struct Built {
    pub lease: Lease,
    pub sizes: Vec<Result<Rendered, TaskFailure>>,
    /// These have no prompt yet, or their attachments have not been loaded. They are marked to go alone, which keeps them out of this batch.
    pub put_off: Vec<TaskId>,
}

/// `None` if closures took longer than the provider's timeout.
pub async fn build(engine: &Arc<Engine>, lease: Lease) -> Option<Built> {
    let rendered = render_templates(engine, &lease).await;
    let (engine, patience) = (Arc::clone(engine), lease.endpoint.timeout);
    let has_closures =
        lease.tasks.iter().any(|task| task.source.as_deref() == Some(&PromptSource::Closure));
    let finishing = tokio::task::spawn_blocking(move || finish(&engine, lease, rendered));
    let patience = if has_closures { patience } else { Duration::MAX };
    tokio::time::timeout(patience, finishing).await.ok()?.ok()
}

/// For each task, what its template made, if it has one and there was room.
async fn render_templates(engine: &Engine, lease: &Lease) -> Vec<Option<Outcome>> {
    let setup = match &lease.spec.tenant {
        Some(company) => engine.setup.confined_to(company),
        None => Arc::clone(&engine.setup),
    };
    let mut renderer = Renderer::new(&engine.workers, &setup, &engine.store, &lease.company);
    renderer.wait_at_most(lease.endpoint.timeout);

    let (mut outcomes, mut bytes) = (Vec::new(), 0);
    for tasks in
        lease.tasks.chunk_by(|a, b| a.job == b.job && a.source.is_some() == b.source.is_some())
    {
        let (end, mut filler) = (outcomes.len() + tasks.len(), None);
        if let Some(source @ (PromptSource::Template { .. } | PromptSource::Files { .. })) =
            tasks[0].source.as_deref().filter(|_| bytes < MOST_BYTES)
        {
            let inputs: Vec<&str> = tasks.iter().map(|task| task.input.as_str()).collect();
            let take = |outcome: Outcome| {
                bytes += outcome.as_ref().map_or(0, |made| made.text.len());
                outcomes.push(Some(outcome));
                if bytes < MOST_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            tokio::select! {
                () = renderer.render(source, &inputs, &Wanted::Prompts, take) => {}
                // Nobody reads this, as the tasks have ended already.
                () = unwanted(engine, lease, tasks) => filler = Some(Err(Fault::Template("it was cancelled".into()))),
            }
        }
        outcomes.resize(end, filler);
    }
    outcomes
}

/// Returns when none of `tasks` waits for this request any more.
async fn unwanted(engine: &Engine, lease: &Lease, tasks: &[Leased]) {
    loop {
        let _ = tokio::time::timeout(RECHECK, engine.store.cancellations().notified()).await;
        let tasks = tasks.iter().map(|task| task.id).collect();
        let part = Request { tasks, ..lease.request.clone() };
        if engine.store.read(move |tx| settle::is_wanted(tx, &part)).await == Ok(false) {
            return;
        }
    }
}

/// Calls the closures, and measures every prompt. This blocks.
fn finish(engine: &Engine, mut lease: Lease, rendered: Vec<Option<Outcome>>) -> Built {
    let (enveloped, mut put_off) = (lease.spec.mode != Mode::Separate, Vec::new());
    let (endpoint, is_only_task) = (&lease.endpoint, lease.tasks.len() == 1);
    let measure = |(task, rendered): (&mut Leased, Option<Outcome>)| {
        let prompt = match (task.source.as_deref(), rendered) {
            (None, _) => return Err(QueueFault::Damaged.into()),
            (_, Some(outcome)) => outcome,
            (Some(PromptSource::Prompts), _) => {
                Ok(Made { text: take(&mut task.input), attachments: take(&mut task.attachments) })
            }
            (Some(PromptSource::Closure), _) => call_closure(engine, task)
                .map(|text| Made { text, ..Made::default() })
                .map_err(Fault::Template),
            (Some(_), None) => {
                put_off.push(task.id);
                return Ok(Rendered { size: UNRENDERED, alone: true });
            }
        };
        Made { text: task.input, attachments: task.attachments } = prompt?;
        if task
            .attachments
            .iter()
            .any(|it| endpoint.terms.multiplexes || task.media.refuses(&it.media))
        {
            return Err(Failure::new(Class::Media, "").of_task(endpoint));
        }
        let alone = enveloped && mentions_envelope(&task.input) || !task.attachments.is_empty();
        let size = [Size::of(&task.input), attachment::size(&task.attachments, &endpoint.model)];
        if is_only_task {
            blobs::load(&engine.setup.data_dir, &mut task.attachments).map_err(lost_attachment)?;
        } else if !task.attachments.is_empty() {
            task.source = Some(PromptSource::Prompts.into());
            put_off.push(task.id);
        }
        Ok(Rendered { size: size.into_iter().sum(), alone })
    };
    let sizes = lease.tasks.iter_mut().zip(rendered).map(measure).collect();
    Built { lease, sizes, put_off }
}

fn lost_attachment(error: std::io::Error) -> TaskFailure {
    Code::RenderFailed
        .because("an attachment is missing from the data directory")
        .detail(error)
        .remedy("submit the file again")
}

fn call_closure(engine: &Engine, task: &Leased) -> Result<String, String> {
    let closure = engine.local_jobs().get(&task.job).and_then(|job| job.closure.clone());
    let closure = closure.ok_or("its closure has gone")?;
    let prompt = catch_unwind(AssertUnwindSafe(|| closure())).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(format!("building it panicked: {}", message.unwrap_or("no message")))
    });
    usable(prompt?, engine.setup.config.limits.max_prompt_bytes.get())
}
