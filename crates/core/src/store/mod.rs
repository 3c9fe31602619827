//! The queue, kept in SQLite and shared by every process on the data directory.
//!
//! Each operation is a method of [`Tx`], in the module named for its subject. [`Store`] runs them
//! on the thread of the `clerk`, which also dispatches after every change.

mod clerk;
mod control;
mod dispatch;
mod habits;
mod lease;
mod outbox;
mod peers;
pub mod schedules;
mod select;
mod settle;
#[cfg(test)]
mod simulation;
mod spec;
mod status;
mod submit;
mod timers;
mod tx;

use std::sync::{Arc, mpsc};

use clerk::{Clerk, Message};
pub use habits::{Prospects, SchemaLesson};
pub use lease::{Lease, Leased};
pub use outbox::Outbox;
pub use select::{Query, Savings, Tally, TaskView};
pub use settle::{Fate, Settlement};
pub use spec::{Ownership, PromptSource, Spec, SpecBody};
pub use status::Status;
pub use submit::{Draft, NewJob};
use tokio::sync::{Notify, oneshot};
pub use tx::{Fault, Tx};

use crate::setup::Setup;
use crate::task::Error;

pub type TaskId = i64;

/// What the clerk tells the rest of the process.
#[derive(Debug, Default)]
pub struct Signals {
    /// There are new events in the outbox.
    pub events: Notify,
    /// Running tasks were cancelled.
    pub cancellations: Notify,
}

#[derive(Debug, Clone)]
pub struct Store {
    clerk: mpsc::Sender<Message>,
    pub signals: Arc<Signals>,
}

impl Store {
    /// Starts the clerk, which hands `fly` each request that this process is to send.
    pub fn start(setup: Arc<Setup>, fly: impl Fn(Lease) + Send + 'static) -> Result<Self, Error> {
        let (clerk, inbox) = mpsc::channel();
        let signals = Arc::new(Signals::default());
        let theirs = Arc::clone(&signals);
        std::thread::Builder::new()
            .name("store".into())
            .spawn(move || Clerk::new(setup, theirs, Box::new(fly)).run(&inbox))
            .map_err(|error| Error::Store(format!("cannot start a thread: {error}")))?;
        Ok(Self { clerk, signals })
    }

    /// Runs `op` and commits it. It is queued at once, whether or not the result is awaited.
    pub fn write<T: Send + 'static, F: FnOnce(&Tx<'_>) -> Result<T, Fault> + Send + 'static>(
        &self,
        op: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        self.ask(Message::Write, op)
    }

    pub fn read<T: Send + 'static, F: FnOnce(&Tx<'_>) -> Result<T, Fault> + Send + 'static>(
        &self,
        op: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        self.ask(Message::Read, op)
    }

    /// Sends no more requests.
    pub fn stop_dispatching(&self) {
        let _ = self.clerk.send(Message::StopDispatching);
    }

    /// Hands this process's requests back to its peers, and closes the store.
    pub async fn close(&self) {
        let (closed, done) = oneshot::channel();
        let _ = self.clerk.send(Message::Close(closed));
        let _ = done.await;
    }

    fn ask<T: Send + 'static, F: FnOnce(&Tx<'_>) -> Result<T, Fault> + Send + 'static>(
        &self,
        kind: fn(clerk::Op) -> Message,
        op: F,
    ) -> impl Future<Output = Result<T, Error>> + use<T, F> {
        let (caller, reply) = oneshot::channel();
        let _ = self.clerk.send(kind(Box::new(move |tx| {
            let result = tx.and_then(|tx| tx.attempt(op));
            Box::new(move |committed| {
                let _ = caller.send(result.and_then(|value| committed.map(|()| value)));
            })
        })));
        async { reply.await.unwrap_or(Err(Error::Stopped)) }
    }
}
