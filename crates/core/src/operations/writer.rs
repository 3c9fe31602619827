//! The thread that writes to the store.
//!
//! Operations that arrive together share one transaction, and every transaction ends with a
//! dispatch. So a task is accepted and leased in one commit, and an answer frees its slot for the
//! next batch in another. If anything in a shared transaction fails, each part runs again by itself.

use std::any::Any;
use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use llm_batcher_base::database::{LOCK_PATIENCE, StoreError};
use llm_batcher_base::time::Millis;
use tokio::sync::oneshot;

use super::Assignment;
use super::dispatch::{self, Plan};
use super::process::Process;
use super::{Reply, Transaction, upkeep};
use crate::queue::TaskId;
use crate::queue::peers::RENEWAL;
use crate::storage::{self, Access, Database, Result};
use crate::task::Error;

/// So that the first of a flood of operations gets its reply.
const LARGEST_GROUP: usize = 256;
/// How often to look for the commits of other processes, when something depends on them and when not.
const EAGER_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(250);
/// Before the next try after a failure. It also lets whoever is replacing the store finish.
const RETRY: Duration = Duration::from_secs(1);
/// Shrinking ends in a checkpoint, and a busy store would soon use the space again.
const SHRINK_PAUSE: Duration = Duration::from_secs(60);
/// How long one round of shrinking may hold up the queue.
const SHRINK_SPELL: Duration = Duration::from_millis(100);

pub enum Message {
    Write(Box<dyn Operation>),
    /// Something is being watched, so the poll must become eager.
    Wake,
    StopDispatching,
    Close(oneshot::Sender<()>),
}

pub trait Operation: Send {
    fn run(&mut self, tx: &mut Transaction<'_>) -> Result<()>;
    fn reply(self: Box<Self>, outcome: std::thread::Result<Result<()>>);
}

struct Call<T, F> {
    op: F,
    value: Option<T>,
    caller: oneshot::Sender<std::thread::Result<Result<T>>>,
}

impl<T: Send, F: Fn(&mut Transaction<'_>) -> Result<T> + Send> Operation for Call<T, F> {
    fn run(&mut self, tx: &mut Transaction<'_>) -> Result<()> {
        self.value = Some((self.op)(tx)?);
        Ok(())
    }

    fn reply(self: Box<Self>, outcome: std::thread::Result<Result<()>>) {
        let value = self.value.ok_or(Error::Stopped);
        let _ = self.caller.send(outcome.map(|committed| committed.and(value)));
    }
}

impl Message {
    pub fn write<T: Send + 'static>(
        op: impl Fn(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    ) -> (Self, Reply<T>) {
        let (caller, reply) = oneshot::channel();
        (Self::Write(Box::new(Call { op, value: None, caller })), reply)
    }
}

/// Why a transaction was not committed.
enum Abort {
    /// Another process keeps the lock.
    Blocked(Error),
    /// None could be begun.
    Unavailable(Error),
    Failed(Error),
    Panicked(Box<dyn Any + Send>),
}

impl Abort {
    fn error(self) -> Error {
        match self {
            Self::Blocked(error) | Self::Unavailable(error) | Self::Failed(error) => error,
            Self::Panicked(_) => Error::Store("the queue met a bug; report it with the log".into()),
        }
    }
}

pub struct Writer {
    me: Arc<Process>,
    /// Opened on demand, so that a data directory that is mended needs no restart.
    db: Option<Box<dyn Database>>,
    send: Box<dyn Fn(Assignment) + Send>,
    dispatching: bool,
    /// With the time that each arrived.
    waiting: VecDeque<(Box<dyn Operation>, Instant)>,
    /// When a window, a delay or a wait for credits next ends.
    alarm: Millis,
    upkeep_at: Instant,
    /// A purge has left free space.
    owes_shrinking: bool,
    shrink_at: Instant,
    checked_at: Instant,
}

impl Writer {
    pub fn new(me: Arc<Process>, send: Box<dyn Fn(Assignment) + Send>) -> Self {
        let now = Instant::now();
        Self {
            me,
            db: None,
            send,
            dispatching: true,
            waiting: VecDeque::new(),
            alarm: Millis::MAX,
            upkeep_at: now,
            owes_shrinking: false,
            shrink_at: now,
            checked_at: now,
        }
    }

    pub fn run(mut self, inbox: &Receiver<Message>) {
        let mut closer = None;
        while closer.is_none() {
            let first = match inbox.recv_timeout(self.patience()) {
                Err(RecvTimeoutError::Disconnected) => break,
                received => received.ok(),
            };
            for message in first.into_iter().chain(inbox.try_iter().take(LARGEST_GROUP)) {
                match message {
                    Message::Write(op) => self.waiting.push_back((op, Instant::now())),
                    Message::Wake => {}
                    Message::StopDispatching => self.dispatching = false,
                    Message::Close(caller) => closer = Some(caller),
                }
            }
            let (peers_wrote, is_idle) = (self.poll(), self.waiting.is_empty());
            if peers_wrote || self.time_to_next().is_zero() {
                self.write();
                self.me.mark_started();
            }
            if peers_wrote || is_idle {
                self.wake_watchers(peers_wrote);
            }
        }
        if self.db.is_some() {
            let _ = self.transact(upkeep::leave);
        }
        self.me.close();
        drop(self);
        drop(closer);
    }

    fn time_to_next(&self) -> Duration {
        let to_alarm = self.db.as_ref().map(|db| self.alarm.saturating_sub(db.now()).max(0));
        let to_alarm = to_alarm.map_or(Duration::MAX, |span| Duration::from_millis(span as u64));
        let to_upkeep = self.upkeep_at.saturating_duration_since(Instant::now());
        if self.waiting.is_empty() { to_alarm.min(to_upkeep) } else { Duration::ZERO }
    }

    fn patience(&self) -> Duration {
        let is_watched = !self.me.watchers().is_empty();
        let eager = is_watched || !self.me.outlook().waits.is_empty();
        self.time_to_next().min(if eager { EAGER_POLL } else { IDLE_POLL })
    }

    /// Notices a store that has been replaced, and says whether another process has written.
    fn poll(&mut self) -> bool {
        // Under load every commit checks the one, and the other is only put off for a moment.
        if self.checked_at.elapsed() < EAGER_POLL / 2 {
            return false;
        }
        self.checked_at = Instant::now();
        self.disconnect_if_replaced();
        self.db.as_mut().is_some_and(|db| db.peers_wrote())
    }

    fn disconnect_if_replaced(&mut self) {
        let Some(Err(error)) = self.db.as_ref().map(|db| db.check_in_place()) else { return };
        tracing::error!("{error}");
        self.me.outlook().replaced = Some(error);
        (self.db, self.upkeep_at) = (None, Instant::now() + RETRY);
        self.me.start_anew();
    }

    fn write(&mut self) {
        let is_upkeep = self.db.is_none() || self.upkeep_at <= Instant::now();
        let (mut group, dispatching) = (std::mem::take(&mut self.waiting), self.dispatching);
        let together = self.transact(|tx| {
            // First, so that tasks whose submitter has long gone are parked before anything can go.
            if is_upkeep {
                upkeep::tend_peers(tx)?;
                upkeep::purge(tx)?;
            }
            group.iter_mut().try_for_each(|(op, _)| op.run(tx))?;
            let mut plan = dispatch::advance(tx, dispatching)?;
            if is_upkeep && dispatching {
                plan.leases.extend(dispatch::recheck::probes(tx)?);
            }
            Ok(plan)
        });
        let plan = match together {
            Ok(plan) => {
                group.into_iter().for_each(|(op, _)| op.reply(Ok(Ok(()))));
                Ok(plan)
            }
            Err(abort @ (Abort::Blocked(_) | Abort::Unavailable(_))) => {
                self.waiting = group;
                Err(abort)
            }
            Err(_) => {
                self.waiting = group;
                self.write_apart(is_upkeep || self.db.is_none())
            }
        };
        match plan {
            Ok(plan) => self.carry_out(plan, is_upkeep),
            Err(abort) => self.note_trouble(abort),
        }
    }

    fn write_apart(&mut self, is_upkeep: bool) -> Result<Plan, Abort> {
        let tended = if is_upkeep { self.transact(upkeep::tend_peers) } else { Ok(()) };
        if is_upkeep && let Err(Abort::Failed(error)) = self.transact(upkeep::purge) {
            tracing::warn!("old jobs cannot be purged: {error}");
        }
        while let Some((mut op, since)) = self.waiting.pop_front() {
            match self.transact(|tx| op.run(tx)) {
                Ok(()) => op.reply(Ok(Ok(()))),
                Err(Abort::Panicked(panic)) => op.reply(Err(panic)),
                Err(abort @ Abort::Blocked(_)) => {
                    self.waiting.push_front((op, since));
                    return Err(abort);
                }
                Err(abort) => op.reply(Ok(Err(abort.error()))),
            }
        }
        let dispatching = self.dispatching;
        tended.and_then(|()| self.transact(|tx| dispatch::advance(tx, dispatching)))
    }

    fn carry_out(&mut self, plan: Plan, was_upkeep: bool) {
        let mut outlook = self.me.outlook();
        (outlook.waits, outlook.trouble, self.alarm) = (plan.waits, None, plan.alarm);
        drop(outlook);
        plan.leases.into_iter().map(|lease| Assignment::Request(lease.into())).for_each(&self.send);
        plan.claims
            .into_iter()
            .map(|claim| Assignment::ProviderBatch(claim.into()))
            .for_each(&self.send);
        if was_upkeep {
            self.upkeep_at = Instant::now() + Duration::from_millis(RENEWAL as u64);
            self.shrink();
        }
    }

    fn note_trouble(&mut self, abort: Abort) {
        let is_blocked = matches!(abort, Abort::Blocked(_));
        let error = abort.error();
        let gives_up = |since: &Instant| !is_blocked || since.elapsed() >= LOCK_PATIENCE;
        let refused = self.waiting.iter().take_while(|(_, since)| gives_up(since)).count();
        self.waiting.drain(..refused).for_each(|(op, _)| op.reply(Ok(Err(error.clone()))));
        let pause = if is_blocked { EAGER_POLL } else { RETRY };
        (self.alarm, self.upkeep_at) = (Millis::MAX, Instant::now() + pause);
        // A peer that takes a large job blocks us for a moment too, which is no news.
        if self.me.outlook().trouble.replace(error.clone()).is_none() && !is_blocked {
            tracing::error!("{error}");
        }
    }

    fn shrink(&mut self) {
        let Some(db) = self.db.as_mut().filter(|_| self.shrink_at <= Instant::now()) else {
            return;
        };
        let started = Instant::now();
        while self.owes_shrinking && started.elapsed() < SHRINK_SPELL {
            // After a failure, the next purge tries again.
            self.owes_shrinking = db.shrink().unwrap_or(false);
            if !self.owes_shrinking {
                self.shrink_at = Instant::now() + SHRINK_PAUSE;
            }
        }
    }

    /// Runs `work` wholly or not at all.
    fn transact<T>(
        &mut self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T, Abort> {
        let outcome = self.try_transaction(work);
        if outcome.is_err() {
            self.db.iter_mut().for_each(|db| db.rollback());
            self.disconnect_if_replaced();
        }
        outcome
    }

    fn try_transaction<T>(
        &mut self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T, Abort> {
        let me = &*self.me;
        let connect = || {
            let mut db = me.connect(Access::Write).map_err(|error| match error {
                StoreError::Busy { .. } => Abort::Blocked(error.into()),
                _ => Abort::Unavailable(error.into()),
            })?;
            db.announce(me.id()).map(|()| db).map_err(Abort::Unavailable)
        };
        let db = self.db.take().map_or_else(connect, Ok)?;
        let db = self.db.insert(db);
        let begun = db.begin(Access::Write).map_err(Abort::Unavailable)?;
        let mut tx =
            Transaction::new(&**db, me, begun.ok_or_else(|| Abort::Blocked(db.blocker()))?);
        let done = catch_unwind(AssertUnwindSafe(|| Ok((work(&mut tx)?, tx.finish()?))));
        let (value, effects) = done.map_err(Abort::Panicked)?.map_err(Abort::Failed)?;

        let mut watchers = me.watchers();
        db.commit().map_err(Abort::Failed)?;
        effects
            .after_commit
            .into_iter()
            .for_each(|action| drop(catch_unwind(AssertUnwindSafe(action))));
        for watcher in effects.ended.iter().filter_map(|task| watchers.remove(task)).flatten() {
            let _ = watcher.send(());
        }
        drop(watchers);
        effects.dead.into_iter().for_each(|process| db.forget(process));
        self.owes_shrinking |= effects.purged;
        if effects.events {
            me.events.notify_one();
        }
        if effects.cancellations {
            me.cancellations.notify_waiters();
        }
        Ok(value)
    }

    /// Wakes those who wait for a task that a peer has ended, and forgets those who have left.
    fn wake_watchers(&mut self, peers_wrote: bool) {
        let mut watchers = self.me.watchers();
        watchers.retain(|_, watchers| {
            watchers.retain(|watcher| !watcher.is_closed());
            !watchers.is_empty()
        });
        let Some(db) = self.db.as_mut().filter(|_| peers_wrote && !watchers.is_empty()) else {
            return;
        };
        let unfinished = db.begin(Access::Read).and_then(|_| {
            storage::tasks::unfinished_among(storage::Sql(&**db), watchers.keys().copied())
        });
        db.rollback();
        // After an error all are woken, and find it out themselves.
        let unfinished: HashSet<TaskId> =
            unfinished.unwrap_or_default().into_iter().map(|(task, _)| task).collect();
        watchers.retain(|task, _| unfinished.contains(task));
    }
}
