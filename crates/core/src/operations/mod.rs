//! What a process does to the store. Each operation loads rows from `storage`, lets `queue` decide,
//! and saves the changes, inside a [`Transaction`].
//!
//! [`Store`] runs them: writes on the one thread of the `writer`, which also dispatches after every
//! change, and reads on the `readers`, so that neither waits for the other.

pub mod control;
pub mod deferred;
pub mod dispatch;
mod followers;
mod guarantee;
pub mod lease;
pub mod listing;
mod process;
pub mod query;
pub mod quota;
mod readers;
pub mod revive;
mod row_cache;
pub mod schedules;
pub mod settle;
pub mod status;
pub mod submit;
pub mod summary;
pub mod tally;
#[cfg(test)]
mod tests;
mod transaction;
pub mod upkeep;
mod writer;

use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};

use lease::Lease;
use process::Process;
use query::Query;
use readers::Readers;
use tokio::sync::{Notify, oneshot};
pub use transaction::Transaction;
use writer::{Message, Writer};

use crate::setup::Setup;
use crate::storage::Result;
use crate::task::Error;

/// An operation's result, or its panic.
type Reply<T> = oneshot::Receiver<std::thread::Result<Result<T>>>;

#[derive(Debug, Clone)]
pub struct Store {
    process: Arc<Process>,
    writer: mpsc::Sender<Message>,
    readers: Readers,
}

impl Store {
    /// Starts the threads. The writer hands `send` each request that this process is to make.
    pub fn start(setup: Arc<Setup>, send: impl Fn(Assignment) + Send + 'static) -> Result<Self> {
        let no_thread = |error| Error::Store(format!("cannot start a thread: {error}"));
        let (process, (writer, inbox)) = (Arc::new(Process::new(setup)), mpsc::channel());
        let thread = Writer::new(Arc::clone(&process), Box::new(send));
        let named = std::thread::Builder::new().name("store".into());
        named.spawn(move || thread.run(&inbox)).map_err(no_thread)?;
        Ok(Self { readers: Readers::start(&process).map_err(no_thread)?, process, writer })
    }

    /// Runs `op` and commits it. It is queued at once, whether or not the result is awaited. It
    /// runs again if another operation undoes the transaction that they share.
    pub fn write<T: Send + 'static, F: Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static>(
        &self,
        op: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (message, reply) = Message::write(op);
        let _ = self.writer.send(message);
        outcome(reply)
    }

    /// Runs `op` on a snapshot, which holds every write that has been awaited.
    pub async fn read<T: Send + 'static>(
        &self,
        op: impl FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        outcome(self.readers.run(|reader| reader.read(op))).await
    }

    /// Returns when no task of `query` is unfinished.
    pub async fn wait(&self, mut query: Query) -> Result<()> {
        loop {
            let (watched, writer) = (query.clone(), self.writer.clone());
            let watch = self.readers.run(move |reader| {
                // The writer holds this while it commits, so no end falls between looking and watching.
                let mut watchers = reader.me.watchers();
                let Some(last) = reader.read(|tx| query::last_unfinished(tx, &watched))? else {
                    return Ok(None);
                };
                if watchers.is_empty() {
                    let _ = writer.send(Message::Wake);
                }
                let (watcher, ended) = oneshot::channel();
                watchers.entry(last.task).or_default().push(watcher);
                Ok(Some((last, ended)))
            });
            let Some((last, ended)) = outcome(watch).await? else { return Ok(()) };
            if ended.await.is_ok() && last.is_only {
                return Ok(());
            }
            query.last = Some(last.task);
        }
    }

    /// Notified when this process has added events to the outbox.
    pub fn events(&self) -> &Notify {
        &self.process.events
    }

    /// Notified when this process has cancelled running tasks.
    pub fn cancellations(&self) -> &Notify {
        &self.process.cancellations
    }

    /// Sends no more requests.
    pub fn stop_dispatching(&self) {
        let _ = self.writer.send(Message::StopDispatching);
    }

    /// Hands this process's requests back to its peers, and closes the store.
    pub async fn close(&self) {
        let (closed, done) = oneshot::channel();
        let _ = self.writer.send(Message::Close(closed));
        let _ = done.await;
    }
}

/// A panic goes on in the caller, so that only its own work fails.
async fn outcome<T>(reply: Reply<T>) -> Result<T> {
    reply.await.unwrap_or(Ok(Err(Error::Stopped))).unwrap_or_else(|panic| resume_unwind(panic))
}

/// What the store gives this process to do.
pub enum Assignment {
    Request(Box<Lease>),
    ProviderBatch(Box<deferred::Claim>),
}
