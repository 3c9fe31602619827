//! Runs a job for a caller who waits on a connection, and tells what becomes of each task.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::http::HeaderMap;
use futures_util::TryFutureExt;
use futures_util::stream::{self, BoxStream, FuturesUnordered, Stream, StreamExt, TryStreamExt};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{
    Engine, Listener, Ownership, Query, Submission, TaskView, Update,
};

use crate::results::page;

const PRIORITY: &str = "x-batcher-priority";
/// The rest of a slow client's answers wait in the store.
const ANSWERS_AHEAD: usize = 16;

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
        let listener = Arc::new(Listener::default());
        let job = engine.submit(submission, listens.then_some(&listener)).await?;

        let endings = stream::once(endings(Arc::clone(engine), job.clone())).try_flatten().boxed();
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

/// Each task of `job` with its index, as it ends.
async fn endings(
    engine: Arc<Engine>,
    job: String,
) -> Result<impl Stream<Item = Result<(usize, TaskView), Error>>, Error> {
    let waits = engine.wait_each(&job).await?.into_iter().enumerate();
    let waits: FuturesUnordered<_> = waits.map(|(index, it)| it.map_ok(move |()| index)).collect();
    let read =
        move |ended: Vec<Result<usize, Error>>| read(Arc::clone(&engine), job.clone(), ended);
    let chunks = waits.ready_chunks(ANSWERS_AHEAD).then(read);
    Ok(chunks.map_ok(|tasks| stream::iter(tasks).map(Ok)).try_flatten())
}

async fn read(
    engine: Arc<Engine>,
    job: String,
    ended: Vec<Result<usize, Error>>,
) -> Result<Vec<(usize, TaskView)>, Error> {
    let indexes: BTreeSet<usize> = ended.into_iter().collect::<Result<_, _>>()?;
    let ids = indexes.iter().map(|index| format!("{job}-{}", index + 1)).collect();
    let query = Query { ids: Some(ids), ..Query::default() };
    loop {
        match page::read(&engine, &mut query.clone().into(), ANSWERS_AHEAD, false).await {
            // The answers have been paid for, and this returns when they can be read.
            Err(Error::Unreachable(_)) => engine.wait(&query).await?,
            tasks => return Ok(indexes.into_iter().zip(tasks?).collect()),
        }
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
