//! The threads that read the store. They wait for no writer, and hold none up.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Reply;
use super::shared::{READERS, Shared};
use crate::operations::Transaction;
use crate::storage::{Access, Result};
use crate::task::Error;

type Work = Box<dyn FnOnce(&Reader<'_>) + Send>;

#[derive(Debug, Clone)]
pub struct Readers(mpsc::Sender<Work>);

pub struct Reader<'a> {
    pub shared: &'a Shared,
    number: usize,
}

impl Readers {
    /// The threads end when the last clone is dropped.
    pub fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let (sender, inbox) = mpsc::channel::<Work>();
        let inbox = Arc::new(Mutex::new(inbox));
        for number in 0..READERS {
            let (shared, inbox) = (Arc::clone(shared), Arc::clone(&inbox));
            std::thread::Builder::new().name("reader".into()).spawn(move || {
                shared.await_start();
                let next = || inbox.lock().recv().ok();
                std::iter::from_fn(next).for_each(|work| work(&Reader { shared: &shared, number }));
            })?;
        }
        Ok(Self(sender))
    }

    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Reader<'_>) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (caller, reply) = oneshot::channel();
        let _ = self.0.send(Box::new(move |reader| {
            if !caller.is_closed() {
                let _ = caller.send(catch_unwind(AssertUnwindSafe(|| work(reader))));
            }
        }));
        reply
    }
}

impl Reader<'_> {
    /// Runs `op` on a snapshot.
    pub fn read<T>(&self, op: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        let mut connection = self.shared.reader(self.number).ok_or(Error::Stopped)?;
        let open = connection.take().filter(|it| it.db.check_in_place().is_ok());
        let mut store = open.map_or_else(|| self.shared.connect(Access::Read), Ok)?;
        let moment = store.begin(Access::Read, |_| Ok(())).map_err(Error::from);
        let found =
            moment.and_then(|it| op(&mut Transaction::new(store.sql(), &self.shared.me, it)));
        store.db.rollback();
        *connection = Some(store);
        found
    }
}
