//! Runs the operations: writes on the one thread of the `writer`, which also dispatches after every
//! change, and reads on the `readers`, so that neither waits for the other.

mod flush;
mod readers;
mod shared;
mod waiting;
mod watchers;
mod writer;

use std::panic::resume_unwind;
use std::sync::{Arc, mpsc};

use readers::Readers;
use shared::Shared;
use tokio::sync::{Notify, oneshot};
use writer::{Message, Operation, Writer};

use crate::operations::lease::Lease;
use crate::operations::listing::Listing;
use crate::operations::query::Query;
use crate::operations::{Process, Transaction, provider_batch, settle, submit};
use crate::queue::admit::NewJob;
use crate::setup::Setup;
use crate::spec::Spec;
use crate::storage::{Result, Sql};
use crate::task::Error;

/// An operation's result, or its panic.
type Reply<T> = oneshot::Receiver<std::thread::Result<Result<T>>>;

#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    writer: mpsc::Sender<Message>,
    readers: Readers,
}

impl Store {
    /// Starts the threads. The writer hands `send` each request that this process is to make.
    pub fn start(setup: Arc<Setup>, send: impl Fn(Assignment) + Send + 'static) -> Result<Self> {
        let no_thread = |error| Error::Store(format!("cannot start a thread: {error}"));
        let shared = Arc::new(Shared::new(Process::new(setup)));
        let (writer, inbox) = mpsc::channel();
        let for_writer = Arc::clone(&shared);
        let named = std::thread::Builder::new().name("store".into());
        named
            .spawn(move || Writer::new(for_writer, Box::new(send)).run(&inbox))
            .map_err(no_thread)?;
        Ok(Self { readers: Readers::start(&shared).map_err(no_thread)?, shared, writer })
    }

    /// Runs `op` and commits it. It is queued at once, whether or not the result is awaited. It
    /// runs again if another operation undoes the transaction that they share.
    pub fn write<T: Send + 'static, F: Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static>(
        &self,
        op: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        self.enqueue(Operation::new(None, op))
    }

    /// Records how a request has ended.
    pub fn settle(
        &self,
        outcome: Arc<settle::EndedRequest>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.enqueue(Operation::settling(outcome))
    }

    fn enqueue<T>(
        &self,
        (operation, reply): (Operation, Reply<T>),
    ) -> impl Future<Output = Result<T>> + use<T> {
        let _ = self.writer.send(Message::Write(operation));
        outcome(reply)
    }

    /// Queues `job`, and returns its key; or the key of the job that it repeats.
    pub fn submit(&self, job: NewJob) -> impl Future<Output = Result<String>> + use<> {
        let job = Arc::new(job);
        let same_job = Arc::clone(&job);
        let prefetch_reads = Box::new(move |sql: Sql<'_>| submit::prefetch_reads(sql, &same_job));
        self.enqueue(Operation::new(Some(prefetch_reads), move |tx| submit::submit(tx, &job)?))
    }

    /// Runs `op` on a snapshot, which holds every write that has been awaited.
    pub async fn read<T: Send + 'static>(
        &self,
        op: impl FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        outcome(self.readers.run(|reader| reader.read(op))).await
    }

    /// Gives `read` the tasks of `query`, in a snapshot.
    pub async fn list<T: Send + 'static>(
        &self,
        query: Query,
        read: impl FnOnce(&mut Listing<'_, '_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read(move |tx| read(&mut Listing::new(tx, &query)?)).await
    }

    /// Returns once every write that has been awaited would survive a power cut.
    pub async fn flush(&self) -> Result<()> {
        self.shared.flushes.catch_up(&self.shared.me.setup.location).await
    }

    /// Keeps `spec` in this process's memory for as long as the result is held.
    pub fn hold_spec(&self, spec: &Arc<Spec>) -> Arc<Spec> {
        self.shared.me.cache_spec(spec)
    }

    /// Why nothing can be written, if that is so.
    pub fn trouble(&self) -> Option<Error> {
        self.shared.me.findings().trouble.clone()
    }

    /// Notified when this process has added events to the outbox.
    pub fn events(&self) -> &Notify {
        &self.shared.events
    }

    /// Notified when this process has cancelled running tasks.
    pub fn cancellations(&self) -> &Notify {
        &self.shared.cancellations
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
    ProviderBatch(Box<provider_batch::Claim>),
}
