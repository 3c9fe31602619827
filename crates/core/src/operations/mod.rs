//! What a process does to the store. Each operation loads rows from `storage`, lets `queue` decide,
//! and saves the changes, inside a [`Transaction`].
//!
//! [`Store`] runs them: writes on the one thread of the `writer`, which also dispatches after every
//! change, and reads beside it, so that neither waits for the other.

pub mod control;
mod dispatch;
pub mod lease;
pub mod listing;
mod process;
pub mod query;
pub mod schedules;
pub mod settle;
pub mod status;
pub mod submit;
#[cfg(test)]
mod tests;
mod transaction;
mod upkeep;
mod writer;

use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};

use lease::Lease;
use process::{Process, READERS};
use query::Query;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, oneshot};
pub use transaction::Transaction;
use writer::{Message, Writer};

use crate::queue::TaskId;
use crate::setup::Setup;
use crate::storage::Result;
use crate::task::Error;

#[derive(Debug, Clone)]
pub struct Store {
    process: Arc<Process>,
    writer: mpsc::Sender<Message>,
    readers: Arc<Semaphore>,
    runtime: Handle,
}

impl Store {
    /// Starts the writer, which hands `send` each request that this process is to make.
    pub fn start(
        setup: Arc<Setup>,
        runtime: Handle,
        send: impl Fn(Lease) + Send + 'static,
    ) -> Result<Self> {
        let (process, (writer, inbox)) = (Arc::new(Process::new(setup)), mpsc::channel());
        let thread = Writer::new(Arc::clone(&process), Box::new(send));
        std::thread::Builder::new()
            .name("store".into())
            .spawn(move || thread.run(&inbox))
            .map_err(|error| Error::Store(format!("cannot start a thread: {error}")))?;
        Ok(Self { process, writer, readers: Arc::new(Semaphore::new(READERS)), runtime })
    }

    /// Runs `op` and commits it. It is queued at once, whether or not the result is awaited. It
    /// runs again if another operation undoes the transaction that they share.
    pub fn write<T: Send + 'static, F: Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static>(
        &self,
        op: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (message, reply) = Message::write(op);
        let _ = self.writer.send(message);
        async {
            let outcome = reply.await.unwrap_or(Ok(Err(Error::Stopped)));
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }

    /// Runs `op` on a snapshot, which holds every write that has been awaited.
    pub async fn read<T: Send + 'static>(
        &self,
        op: impl FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.on_a_reader(|process| process.read(op)).await
    }

    /// The last unfinished task of `query`, and a signal for its end.
    pub async fn watch(&self, query: Query) -> Result<Option<(TaskId, oneshot::Receiver<()>)>> {
        let writer = self.writer.clone();
        self.on_a_reader(move |process| {
            process.await_start();
            // The writer holds this while it commits, so no end falls between looking and watching.
            let mut watchers = process.watchers();
            let task = process.read(|tx| query::last_unfinished(tx, &query))?;
            if task.is_some() && watchers.is_empty() {
                let _ = writer.send(Message::Wake);
            }
            Ok(task.map(|task| {
                let (watcher, ended) = oneshot::channel();
                watchers.entry(task).or_default().push(watcher);
                (task, ended)
            }))
        })
        .await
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

    async fn on_a_reader<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Process) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.readers).acquire_owned().await;
        let process = Arc::clone(&self.process);
        let done = self.runtime.spawn_blocking(move || (work(&process), turn).0).await;
        done.unwrap_or_else(|error| {
            error.try_into_panic().map_or(Err(Error::Stopped), |it| resume_unwind(it))
        })
    }
}
