//! A caller's write, on its way to the writer and back.

use std::time::Instant;

use tokio::sync::oneshot;

use crate::operations::{Reply, Transaction};
use crate::storage::{Result, Sql};
use crate::task::Error;

/// The queries that an operation starts with. They go with the start of its transaction.
pub type FirstReads = Box<dyn Fn(Sql<'_>) -> Result<()> + Send>;

pub struct Operation {
    call: Box<dyn Call>,
    pub first_reads: Option<FirstReads>,
    pub since: Instant,
}

impl Operation {
    pub fn new<T: Send + 'static>(
        first_reads: Option<FirstReads>,
        op: impl Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> (Self, Reply<T>) {
        let (caller, reply) = oneshot::channel();
        let call = Box::new(Typed { op, value: None, caller });
        (Self { call, first_reads, since: Instant::now() }, reply)
    }

    pub fn run(&mut self, tx: &mut Transaction<'_>) -> Result<()> {
        self.call.run(tx)
    }

    /// Whether it has been committed; or its panic.
    pub fn reply(self, outcome: std::thread::Result<Result<()>>) {
        self.call.reply(outcome);
    }
}

trait Call: Send {
    fn run(&mut self, tx: &mut Transaction<'_>) -> Result<()>;
    fn reply(self: Box<Self>, outcome: std::thread::Result<Result<()>>);
}

struct Typed<T, F> {
    op: F,
    value: Option<T>,
    caller: oneshot::Sender<std::thread::Result<Result<T>>>,
}

impl<T: Send, F: Fn(&mut Transaction<'_>) -> Result<T> + Send> Call for Typed<T, F> {
    fn run(&mut self, tx: &mut Transaction<'_>) -> Result<()> {
        self.value = Some((self.op)(tx)?);
        Ok(())
    }

    fn reply(self: Box<Self>, outcome: std::thread::Result<Result<()>>) {
        let value = self.value.ok_or(Error::Stopped);
        let _ = self.caller.send(outcome.map(|committed| committed.and(value)));
    }
}
