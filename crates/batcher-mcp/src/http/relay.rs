//! Runs a job for a caller who waits on a connection, and tells what becomes of each task.

use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderMap;
use futures_util::stream::{BoxStream, FuturesUnordered, StreamExt, TryStreamExt};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Engine, Listener, Ownership, Query, Submission, TaskView, Update,
};

const PRIORITY: &str = "x-batcher-priority";
/// The rest of a slow client's answers wait in the store.
const ANSWERS_AHEAD: usize = 4;
/// An API call is told its answer, and watches the store only for other ends. A quick one is spared that.
const QUICK_CALL: Duration = Duration::from_millis(50);

pub struct Relay {
    engine: Arc<Engine>,
    pub job: String,
    listener: Arc<Listener>,
    endings: BoxStream<'static, Result<(usize, TaskView), Error>>,
    /// It waits for the updates that came before it.
    ending: Option<(usize, TaskView)>,
}

pub enum News {
    Update(Update),
    /// The last of its task.
    Ended(Box<TaskView>),
}

impl Relay {
    /// The tasks end with this process, since nobody else could collect their answers. Only a job that
    /// `listens` has updates, which also stops the retries of a task that has written a command.
    pub async fn submit(
        engine: &Arc<Engine>,
        mut submission: Submission,
        listens: bool,
    ) -> Result<Self, Error> {
        (submission.ownership, submission.is_listed) = (Ownership::Private, false);
        let (tasks, listener) = (submission.entries.len(), Arc::new(Listener::default()));
        let is_call = submission.call.is_some();
        let job = engine.submit(submission, listens.then_some(&listener)).await?;

        let wait = |index: usize| {
            let (engine, id) = (Arc::clone(engine), format!("{job}-{}", index + 1));
            async move {
                let query = Query { ids: Some(vec![id]), ..Query::default() };
                if is_call {
                    tokio::time::sleep(QUICK_CALL).await;
                }
                engine.wait(&query).await?;
                Ok(async move {
                    loop {
                        match engine.task(query.clone()).await {
                            // The answer has been paid for, and this returns when it can be read.
                            Err(Error::Unreachable(_)) => engine.wait(&query).await?,
                            task => return Ok((index, task?)),
                        }
                    }
                })
            }
        };
        let waits: FuturesUnordered<_> = (0..tasks).map(wait).collect();
        let endings = waits.try_buffer_unordered(ANSWERS_AHEAD).boxed();
        Ok(Self { engine: Arc::clone(engine), job, listener, endings, ending: None })
    }

    /// The next news, with the index of its task, until all have ended. It can be raced safely.
    pub async fn next(&mut self) -> Result<Option<(usize, News)>, Error> {
        while self.ending.is_none() {
            tokio::select! {
                biased;
                (index, update) = self.listener.next_update() => {
                    return Ok(Some((index, News::Update(update))));
                }
                ending = self.endings.next() => match ending.transpose()? {
                    None => return Ok(None),
                    ending => self.ending = ending,
                },
            }
        }
        Ok(match self.listener.try_next_update() {
            Some((index, update)) => Some((index, News::Update(update))),
            None => self.ending.take().map(|(index, task)| (index, News::Ended(task.into()))),
        })
    }

    /// Ends what is unfinished.
    pub async fn cancel(self) -> Result<(), Error> {
        self.engine.cancel(Query::job(&self.job)).await.map(drop)
    }
}

/// The priority that a request's headers ask for.
pub fn priority(headers: &HeaderMap) -> Result<Option<u8>, String> {
    let Some(given) = headers.get(PRIORITY) else { return Ok(None) };
    let priority = given.to_str().ok().and_then(|text| text.trim().parse().ok());
    let problem = || format!("the header `{PRIORITY}` must be a whole number from 0 to 10");
    priority.filter(|priority| *priority <= 10).map(Some).ok_or_else(problem)
}

/// Whether a task that failed with this `code` is likely to succeed if it is sent again. The rest have
/// had their attempts here, which a client's own would multiply.
pub fn is_retryable(code: &str) -> bool {
    matches!(code, "interrupted" | "owner_lost" | "unavailable")
}
