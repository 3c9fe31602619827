//! The thread that owns the database connection and the clock.
//!
//! Operations that arrive together share one transaction, and every transaction ends with a
//! dispatch. So a task is accepted and leased in one commit, and an answer frees its slot for the
//! next batch in another.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use llm_batcher_base::database;
use llm_batcher_base::time::{Millis, SECOND, now};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::tx::{Effects, Process, Tx};
use super::{Lease, Signals, TaskId, peers};
use crate::setup::Setup;
use crate::task::Error;

pub(super) const MIGRATIONS: [&str; 1] = [include_str!("schema.sql")];
const LARGEST_GROUP: usize = 256;
/// How often to look for the commits of other processes, when something depends on them and when not.
const EAGER_POLL: Millis = 10;
const IDLE_POLL: Millis = 250;

/// Runs in a transaction, if one could be had, and returns the reply to make once that has ended.
pub(super) type Op = Box<dyn FnOnce(Result<&Tx<'_>, Error>) -> Reply + Send>;
type Reply = Box<dyn FnOnce(Result<(), Error>)>;

pub(super) enum Message {
    Write(Op),
    Read(Op),
    StopDispatching,
    Close(oneshot::Sender<()>),
}

pub(super) struct Clerk {
    process: Process,
    /// Opened on demand, so that a data directory that is mended needs no restart.
    open: Option<Open>,
    signals: Arc<Signals>,
    fly: Box<dyn Fn(Lease) + Send>,
    dispatching: bool,
    watchers: HashMap<TaskId, Vec<oneshot::Sender<()>>>,
    /// When a window, a delay or a wait for credits next ends.
    alarm: Millis,
    upkeep_at: Millis,
    data_version: i64,
    /// The last error logged, so that a lasting one is logged once.
    trouble: Option<Error>,
}

struct Open {
    db: Connection,
    _presence: File,
}

impl Clerk {
    pub fn new(setup: Arc<Setup>, signals: Arc<Signals>, fly: Box<dyn Fn(Lease) + Send>) -> Self {
        Self {
            process: Process::new(setup),
            open: None,
            signals,
            fly,
            dispatching: true,
            watchers: HashMap::new(),
            alarm: 0,
            upkeep_at: 0,
            data_version: 0,
            trouble: None,
        }
    }

    pub fn run(mut self, inbox: &Receiver<Message>) {
        let closed = loop {
            let first = match inbox.recv_timeout(self.patience()) {
                Err(RecvTimeoutError::Disconnected) => break None,
                received => received.ok(),
            };
            let (mut writes, mut reads, mut closed) = (Vec::new(), Vec::new(), None);
            for message in first.into_iter().chain(inbox.try_iter().take(LARGEST_GROUP)) {
                match message {
                    Message::Write(op) => writes.push(op),
                    Message::Read(op) => reads.push(op),
                    Message::StopDispatching => self.dispatching = false,
                    Message::Close(caller) => closed = Some(caller),
                }
            }
            let peers_wrote = self.peers_wrote();
            if peers_wrote || !writes.is_empty() || self.is_due(now()) {
                self.write(writes);
            }
            self.read(reads, peers_wrote);
            if closed.is_some() {
                break closed;
            }
        };
        self.dispatching = false;
        self.write(vec![Box::new(|tx| {
            let _ = tx.and_then(|tx| tx.attempt(|tx| tx.leave()));
            Box::new(drop)
        })]);
        drop(self);
        drop(closed);
    }

    fn patience(&self) -> Duration {
        let eager = !self.watchers.is_empty() || !self.process.waits.borrow().is_empty();
        let poll = if eager { EAGER_POLL } else { IDLE_POLL };
        Duration::from_millis((self.alarm.min(self.upkeep_at) - now()).clamp(0, poll) as u64)
    }

    fn is_due(&self, now: Millis) -> bool {
        self.alarm <= now || self.needs_upkeep(now)
    }

    /// Also when the clock has been set back.
    fn needs_upkeep(&self, now: Millis) -> bool {
        !(1..=peers::RENEWAL).contains(&(self.upkeep_at - now))
    }

    fn peers_wrote(&mut self) -> bool {
        let Some(Open { db, .. }) = &self.open else { return false };
        let version = db
            .prepare_cached("PRAGMA data_version")
            .and_then(|mut pragma| pragma.query_one([], |row| row.get(0)));
        version.is_ok_and(|version| std::mem::replace(&mut self.data_version, version) != version)
    }

    fn begin(&mut self, begin: &str) -> Result<Tx<'_>, Error> {
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let dir = &self.process.setup.data_dir;
                let db = database::open(&self.process.file(), &MIGRATIONS)?;
                Open { db, _presence: peers::announce(dir, self.process.id)? }
            }
        };
        Tx::begin(&self.open.insert(open).db, &self.process, begin, now)
    }

    fn write(&mut self, ops: Vec<Op>) {
        let (upkeep, dispatching) = (self.needs_upkeep(now()), self.dispatching);
        if upkeep {
            self.upkeep_at = now() + peers::RENEWAL;
        }
        let tx = self.begin("BEGIN IMMEDIATE");
        let shared = || tx.as_ref().map_err(Clone::clone);
        // First, so that tasks whose submitter has long gone are parked before anything can go.
        let kept =
            shared().and_then(|tx| if upkeep { tx.attempt(|tx| tx.upkeep()) } else { Ok(()) });
        let replies: Vec<Reply> = ops.into_iter().map(|op| op(shared())).collect();
        let plan = kept.and_then(|()| shared()?.attempt(|tx| tx.advance(dispatching)));
        let effects = tx.and_then(Tx::commit);

        let committed = effects.as_ref().map(drop).map_err(Clone::clone);
        match committed.clone().and(plan) {
            Ok(plan) => {
                (self.alarm, self.trouble) = (plan.alarm, None);
                plan.leases.into_iter().for_each(&self.fly);
            }
            Err(error) => {
                (self.alarm, self.upkeep_at) = (now() + SECOND, now() + SECOND);
                if self.trouble.replace(error.clone()).is_none() {
                    tracing::error!("{error}");
                }
            }
        }
        effects.into_iter().for_each(|effects| self.apply(effects));
        replies.into_iter().for_each(|reply| reply(committed.clone()));
    }

    fn read(&mut self, ops: Vec<Op>, peers_wrote: bool) {
        if peers_wrote || ops.is_empty() {
            self.watchers.retain(|_, watchers| {
                watchers.retain(|watcher| !watcher.is_closed());
                !watchers.is_empty()
            });
        }
        let watched: Vec<TaskId> =
            self.watchers.keys().copied().take_while(|_| peers_wrote).collect();
        if ops.is_empty() && watched.is_empty() {
            return;
        }
        let tx = self.begin("BEGIN");
        ops.into_iter().for_each(|op| op(tx.as_ref().map_err(Clone::clone))(Ok(())));
        let effects = tx.and_then(|tx| {
            let ended = if watched.is_empty() {
                Ok(Vec::new())
            } else {
                tx.attempt(|tx| tx.ended_among(&watched))
            };
            Ok(Effects { ended: ended.unwrap_or_default(), ..tx.commit()? })
        });
        effects.into_iter().for_each(|effects| self.apply(effects));
    }

    fn apply(&mut self, effects: Effects) {
        effects.after_commit.into_iter().for_each(|action| action());
        for (task, watcher) in effects.watchers {
            self.watchers.entry(task).or_default().push(watcher);
        }
        // Dropping a watcher wakes it.
        for task in effects.ended {
            self.watchers.remove(&task);
        }
        if effects.events {
            self.signals.events.notify_one();
        }
        if effects.cancellations {
            self.signals.cancellations.notify_waiters();
        }
    }
}
