//! The library's front door.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::{Config, JobSettings};
use llm_batcher_base::files;

use crate::engine::{Engine, Entry, Listener, Submission};
use crate::operations::query::Query;
use crate::queue::job::PromptSource;
use crate::queue::task::Status;
use crate::setup::{DEFAULT_COMPANY, Setup};
use crate::task::{Error, Event, Options, Outcome};

/// A queue of prompts. Clones share it; so does every other process on the same data directory or database,
/// `batcher-mcp` included, and they all draw on one set of rate limits.
#[derive(Clone)]
pub struct Batcher {
    engine: Arc<Engine>,
}

impl Batcher {
    /// Opens the queue in `data_dir`, with the providers of `config_file`: the same file that
    /// `batcher-mcp` reads. Without one, the per-user file or the environment decides. If either
    /// names a PostgreSQL database, the queue is there.
    pub async fn open(config_file: Option<&Path>, data_dir: &Path) -> Result<Self, Error> {
        files::protect_stores(data_dir);
        let config = Config::load(config_file).map_err(|error| Error::Setup(error.to_string()))?;
        let engine = Engine::start(Setup::new(config, data_dir)?)?;
        engine.ready().await?;
        Ok(Self { engine })
    }

    /// Queues a task whose prompt is built when it is sent, so that it shows the world as it is then.
    ///
    /// `prompt` runs on a blocking thread, once for each attempt, and again if its batch has to
    /// wait after all. If it fails or panics, this task alone fails, as `render_failed`.
    pub async fn enqueue<F>(&self, options: Options, prompt: F) -> Result<TaskHandle, Error>
    where
        F: Fn() -> Result<String, Box<dyn std::error::Error + Send + Sync>> + Send + Sync + 'static,
    {
        let listener = Arc::new(Listener::default());
        let stream = options.stream;
        let mut submission = submission(options);
        submission.closure = Some(Arc::new(move || prompt().map_err(|error| error.to_string())));
        let job = self.engine.submit(submission, stream.then_some(&listener)).await?;
        Ok(TaskHandle { engine: Arc::clone(&self.engine), query: Query::job(&job), listener })
    }

    /// Closes a group's window now, and returns how many tasks that released.
    pub async fn flush(&self, company: Option<&str>, group: &str) -> Result<usize, Error> {
        let company = company.unwrap_or(DEFAULT_COMPANY);
        Ok(self.engine.flush(company.into(), group.into(), None, 0).await?.0)
    }

    /// Sends nothing more, and gives requests in flight `grace` to end. Tasks that are unfinished
    /// then fail as `owner_lost`.
    pub async fn shutdown(&self, grace: Duration) {
        self.engine.drain(grace).await;
        self.engine.stop().await;
    }
}

fn submission(options: Options) -> Submission {
    let millis = |span: Duration| span.as_millis().try_into().unwrap_or(u64::MAX);
    let settings = JobSettings {
        company: options.company,
        group: options.group,
        provider: options.provider,
        mode: options.mode,
        tier: options.tier,
        fallback_after_ms: options.fallback_after.map(millis),
        system: options.system,
        max_tokens: options.max_tokens,
        choices: options.choices,
        schema: options.schema,
        priority: options.priority,
        expires_in_ms: options.expires_in.map(millis),
        ..JobSettings::default()
    };
    Submission {
        label: options.label,
        agent: options.agent,
        supersede: options.supersede,
        is_listed: false,
        ..Submission::new(settings, PromptSource::Closure, "prompt", vec![Entry::default()])
    }
}

impl fmt::Debug for Batcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batcher")
            .field("data_dir", &self.engine.setup.data_dir)
            .finish_non_exhaustive()
    }
}

/// A queued task. Dropping the handle does not cancel it.
pub struct TaskHandle {
    engine: Arc<Engine>,
    query: Query,
    listener: Arc<Listener>,
}

impl TaskHandle {
    /// The next event of a task that streams, or `None` once it has ended and all have been read.
    /// No event is lost if this future is dropped.
    pub async fn event(&self) -> Option<Event> {
        tokio::select! {
            biased;
            (_, event) = self.listener.next() => Some(event),
            _ = self.engine.wait(&self.query) => self.try_event(),
        }
    }

    /// The next event, if one has arrived. For loops that must not wait, such as a game's.
    pub fn try_event(&self) -> Option<Event> {
        self.listener.try_next().map(|(_, event)| event)
    }

    /// Waits for the task to end.
    pub async fn outcome(&self) -> Result<Outcome, Error> {
        self.engine.wait(&self.query).await?;
        let task = self.engine.task(self.query.clone()).await?;
        Ok(match (task.answer, task.error, task.status) {
            (Some(answer), ..) => Outcome::Done(answer),
            (_, Some(error), _) => Outcome::Failed(error),
            (.., Status::Expired) => Outcome::Expired,
            _ => Outcome::Cancelled,
        })
    }

    /// Cancels the task. False if it had already ended.
    pub async fn cancel(&self) -> Result<bool, Error> {
        Ok(self.engine.cancel(self.query.clone()).await? > 0)
    }
}

impl fmt::Debug for TaskHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskHandle").field("job", &self.query.job).finish_non_exhaustive()
    }
}
