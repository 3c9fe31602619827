//! A caller's write, on its way to the writer and back.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::operations::Transaction;
use crate::operations::settle::{self, EndedRequest};
use crate::runtime::Reply;
use crate::storage::{Result, Sql};
use crate::task::Error;

/// The queries that an operation starts with. They go with the start of its transaction.
type FirstReads = Box<dyn Fn(Sql<'_>) -> Result<()> + Send>;

pub struct Operation {
    call: Box<dyn Call>,
    prefetch_reads: Option<FirstReads>,
    /// If it only settles a request. Such operations run together with their neighbours.
    outcome: Option<Arc<EndedRequest>>,
    pub since: Instant,
}

impl Operation {
    pub fn new<T: Send + 'static>(
        prefetch_reads: Option<FirstReads>,
        op: impl Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> (Self, Reply<T>) {
        let (caller, reply) = oneshot::channel();
        let call = Box::new(Typed { op, value: None, caller });
        (Self { call, prefetch_reads, outcome: None, since: Instant::now() }, reply)
    }

    pub fn settling(outcome: Arc<EndedRequest>) -> (Self, Reply<()>) {
        let (operation, reply) = Self::new(None, |_| Ok(()));
        (Self { outcome: Some(outcome), ..operation }, reply)
    }

    /// The queries that [`Self::run_all`] starts with, as far as they are known.
    pub fn prefetch_reads(sql: Sql<'_>, all: &[Self]) -> Result<()> {
        match all
            .iter()
            .position(|it| it.prefetch_reads.is_some() || it.outcome.is_some())
            .map(|at| &all[at..])
        {
            Some([Self { prefetch_reads: Some(reads), .. }, ..]) => reads(sql),
            from_there => {
                settle::prefetch_reads(sql, &leading_outcomes(from_there.unwrap_or_default()))
            }
        }
    }

    /// Runs them in their order.
    pub fn run_all(tx: &mut Transaction<'_>, all: &mut [Self]) -> Result<()> {
        for run in all.chunk_by_mut(|a, b| a.outcome.is_some() && b.outcome.is_some()) {
            if run[0].outcome.is_some() {
                settle::settle(tx, &leading_outcomes(run))?;
            }
            run.iter_mut().try_for_each(|operation| operation.call.run(tx))?;
        }
        Ok(())
    }

    /// Whether it has been committed; or its panic.
    pub fn reply(self, outcome: std::thread::Result<Result<()>>) {
        self.call.reply(outcome);
    }
}

fn leading_outcomes(operations: &[Operation]) -> Vec<Arc<EndedRequest>> {
    operations.iter().map_while(|operation| operation.outcome.clone()).collect()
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
