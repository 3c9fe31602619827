//! Waits for tasks to end, also through an outage of the database.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::oneshot;

use super::writer::Message;
use super::{Store, outcome};
use crate::operations::Transaction;
use crate::operations::query::{self, Query};
use crate::queue::TaskId;
use crate::storage::{Result, tasks};
use crate::task::Error;

/// How often a waiter looks whether the database is back.
const OUTAGE_POLL: Duration = Duration::from_millis(250);

/// For each task that is watched, what is told when it has ended.
type Watched = HashMap<TaskId, oneshot::Receiver<()>>;

impl Store {
    /// Returns when no task of `query` is unfinished.
    pub async fn wait(&self, mut query: Query) -> Result<()> {
        loop {
            let asked = query.clone();
            let look = move |tx: &Transaction<'_>| {
                let last = query::last_unfinished(tx, &asked)?;
                Ok((last.iter().map(|last| last.task).collect(), last.is_some_and(|it| it.is_only)))
            };
            let (watched, is_only) = self.watch(look).await?;
            let Some((last, ended)) = watched.into_iter().next() else { return Ok(()) };
            if ended.await.is_ok() && is_only {
                return Ok(());
            }
            query.last = Some(last);
        }
    }

    /// For each task of a job, what returns when it has ended. All are looked at in one read.
    pub async fn wait_each(
        &self,
        key: String,
        company: Option<String>,
    ) -> Result<Vec<impl Future<Output = Result<()>> + use<>>> {
        let look = move |tx: &Transaction<'_>| {
            let job = query::job(tx, &key, company.as_deref())?;
            let unfinished = tasks::unfinished_among(tx.sql, job.first_task..=job.last_task())?;
            Ok((unfinished.into_iter().map(|(task, _)| task).collect(), job))
        };
        let (mut watched, job) = self.watch(look).await?;
        let wait = |task: TaskId| {
            let (ended, store, name) = (watched.remove(&task), self.clone(), job.name_of(task));
            async move {
                match OptionFuture::from(ended).await {
                    Some(Err(_)) => {
                        store.wait(Query { ids: Some(vec![name]), ..Query::default() }).await
                    }
                    _ => Ok(()),
                }
            }
        };
        Ok((job.first_task..=job.last_task()).map(wait).collect())
    }

    /// Watches the unfinished tasks that `look` finds.
    async fn watch<T: Send + 'static>(
        &self,
        look: impl Fn(&Transaction<'_>) -> Result<(Vec<TaskId>, T)> + Clone + Send + 'static,
    ) -> Result<(Watched, T)> {
        loop {
            let (look, writer) = (look.clone(), self.writer.clone());
            let watching = self.readers.run(move |reader| {
                let news = reader.shared.watchers.lock().news();
                let (unfinished, found) = reader.read(|tx| look(tx))?;
                let mut watchers = reader.shared.watchers.lock();
                let was_empty = watchers.is_empty();
                let watched: Watched =
                    unfinished.into_iter().map(|task| (task, watchers.add(task, news))).collect();
                if !watched.is_empty() && (was_empty || watchers.has_stale()) {
                    let _ = writer.send(Message::Wake);
                }
                Ok((watched, found, watchers.join_hold()))
            });
            match outcome(watching).await {
                Err(Error::Unreachable(_)) => tokio::time::sleep(OUTAGE_POLL).await,
                watching => {
                    let (watched, found, released) = watching?;
                    let _ = OptionFuture::from(released).await;
                    return Ok((watched, found));
                }
            }
        }
    }
}
