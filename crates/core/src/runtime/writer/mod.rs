//! The thread that writes to the store.
//!
//! Operations that arrive together share one transaction, and every transaction ends with a
//! dispatch. So a task is accepted and leased in one commit, and an answer frees its slot for the
//! next batch in another. If anything in a shared transaction fails, each part runs again by itself.

mod commit;
mod operation;

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use commit::{Abort, Commit};
use llm_batcher_base::time::Millis;
use llm_batcher_store::LOCK_PATIENCE;
pub use operation::Operation;
use tokio::sync::oneshot;

use super::Assignment;
use super::shared::Shared;
use crate::operations::{Transaction, dispatch, upkeep};
use crate::queue::TaskId;
use crate::queue::peers::HEARTBEAT_PERIOD;
use crate::storage::{Access, Connection, Result, tasks};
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
/// Under steady load the log is overwritten anyway.
const QUIET_BEFORE_SHRINKING: Duration = Duration::from_secs(3);
/// How long one round of shrinking may hold up the queue.
const SHRINK_SPELL: Duration = Duration::from_millis(100);

pub enum Message {
    Write(Operation),
    /// Something is being watched, so the poll must become eager.
    Wake,
    StopDispatching,
    Close(oneshot::Sender<()>),
}

pub struct Writer {
    shared: Arc<Shared>,
    /// Opened on demand, so that a data directory that is mended needs no restart.
    store: Option<Connection>,
    presence: Option<File>,
    /// With what to tell callers who can wait no longer.
    in_doubt: Option<(Commit, Error)>,
    send: Box<dyn Fn(Assignment) + Send>,
    dispatching: bool,
    waiting: VecDeque<Operation>,
    /// When a window, a delay or a wait for credits next ends.
    alarm: Millis,
    upkeep_at: Instant,
    /// Rows have been deleted, which has left free space, and their text in the log.
    owes_shrinking: bool,
    shrink_at: Instant,
    checked_at: Instant,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, send: Box<dyn Fn(Assignment) + Send>) -> Self {
        let now = Instant::now();
        Self {
            shared,
            store: None,
            presence: None,
            in_doubt: None,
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
                    Message::Write(op) => self.waiting.push_back(op),
                    Message::Wake => {}
                    Message::StopDispatching => self.dispatching = false,
                    Message::Close(caller) => closer = Some(caller),
                }
            }
            let (peers_wrote, is_idle) = (self.poll(), self.waiting.is_empty());
            if peers_wrote || self.time_to_next().is_zero() {
                self.write();
                self.shared.mark_started();
            }
            if peers_wrote || is_idle {
                self.shared.watchers.lock().forget_those_who_left();
            }
            if self.in_doubt.is_none() {
                self.shared.watchers.lock().release();
            }
            self.wake_watchers(peers_wrote);
        }
        if self.store.is_some() && self.resolve_doubt(&mut Vec::new()).is_ok() {
            let _ = self.transact_alone(upkeep::leave);
        }
        self.give_up_doubt();
        self.shared.close();
        drop(self);
        drop(closer);
    }

    fn time_to_next(&self) -> Duration {
        let to_alarm = self.store.as_ref().map(|it| self.alarm.saturating_sub(it.now()).max(0));
        let to_alarm = to_alarm.map_or(Duration::MAX, |span| Duration::from_millis(span as u64));
        let to_upkeep = self.upkeep_at.saturating_duration_since(Instant::now());
        if self.waiting.is_empty() { to_alarm.min(to_upkeep) } else { Duration::ZERO }
    }

    fn patience(&self) -> Duration {
        let is_watched = !self.shared.watchers.lock().is_empty();
        let eager = is_watched || !self.shared.me.findings().waits.is_empty();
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
        self.store.as_mut().is_some_and(|store| store.db.peers_wrote())
    }

    fn disconnect_if_replaced(&mut self) {
        let Some(Err(error)) = self.store.as_ref().map(|it| it.db.check_in_place()) else { return };
        tracing::error!("{error}");
        self.shared.me.findings().replaced = Some(error.into());
        self.give_up_doubt();
        (self.store, self.presence, self.upkeep_at) = (None, None, Instant::now() + RETRY);
        self.shared.start_anew();
    }

    fn write(&mut self) {
        let (mut group, dispatching) = (self.waiting.drain(..).collect(), self.dispatching);
        // After trouble, or a long wait for the lock, peers may have taken this process for dead. It
        // must show that it lives before it takes any work.
        let mut is_upkeep = self.store.is_none() || self.shared.me.findings().trouble.is_some();
        let upkeep_at = self.upkeep_at;
        if let Err(abort) = self.resolve_doubt(&mut group) {
            self.waiting.extend(group);
            self.disconnect_if_replaced();
            return self.note_trouble(abort);
        }
        // Concluding that commit may have left a correction.
        group.extend(self.waiting.drain(..));
        let together = self.transact(&mut group, |tx, group| {
            is_upkeep |= upkeep_at <= Instant::now();
            // First, so that tasks whose submitter has long gone are parked before anything can go.
            if is_upkeep {
                upkeep::tend_peers(tx)?;
                upkeep::purge(tx)?;
            }
            Operation::run_all(tx, group)?;
            let mut dispatched = dispatch::advance(tx, dispatching)?;
            if is_upkeep && dispatching {
                dispatched.leases.extend(dispatch::recheck::probes(tx)?);
            }
            Ok(Some(dispatched))
        });
        self.waiting.extend(group);
        let written = together.or_else(|abort| match abort.is_general() {
            true => Err(abort),
            false => self.write_apart(is_upkeep || self.store.is_none()),
        });
        match written {
            Ok(()) if is_upkeep => {
                self.upkeep_at = Instant::now() + Duration::from_millis(HEARTBEAT_PERIOD as u64);
                self.shrink();
            }
            Ok(()) => {}
            Err(abort) => self.note_trouble(abort),
        }
    }

    fn write_apart(&mut self, is_upkeep: bool) -> Result<(), Abort> {
        let tended = match is_upkeep.then(|| self.transact_alone(upkeep::tend_peers)) {
            Some(Err(abort)) if abort.is_general() => return Err(abort),
            tended => tended.unwrap_or(Ok(())),
        };
        match is_upkeep.then(|| self.transact_alone(upkeep::purge)) {
            Some(Err(abort)) if abort.is_general() => return Err(abort),
            Some(Err(abort)) => tracing::warn!("old jobs cannot be purged: {}", abort.error()),
            _ => {}
        }
        while let Some(operation) = self.waiting.pop_front() {
            let mut alone = vec![operation];
            let outcome =
                self.transact(&mut alone, |tx, all| Operation::run_all(tx, all).map(|()| None));
            match (outcome, alone.pop()) {
                (Err(Abort::Panicked(panic)), Some(operation)) => operation.reply(Err(panic)),
                (Err(abort), Some(operation)) if abort.is_general() => {
                    self.waiting.push_front(operation);
                    return Err(abort);
                }
                (Err(abort), Some(operation)) => operation.reply(Ok(Err(abort.error()))),
                (outcome, _) => outcome?,
            }
        }
        let dispatching = self.dispatching;
        tended?;
        self.transact(&mut Vec::new(), |tx, _| dispatch::advance(tx, dispatching).map(Some))
    }

    fn transact_alone(
        &mut self,
        work: fn(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<(), Abort> {
        self.transact(&mut Vec::new(), |tx, _| work(tx).map(|()| None))
    }

    fn note_trouble(&mut self, abort: Abort) {
        let is_blocked = matches!(abort, Abort::Blocked(_));
        let error = abort.error();
        let gives_up = |op: &&Operation| !is_blocked || op.since.elapsed() >= LOCK_PATIENCE;
        let refused = self.waiting.iter().take_while(gives_up).count();
        self.waiting.drain(..refused).for_each(|op| op.reply(Ok(Err(error.clone()))));
        let pause = if is_blocked { EAGER_POLL } else { RETRY };
        (self.alarm, self.upkeep_at) = (Millis::MAX, Instant::now() + pause);
        let mut findings = self.shared.me.findings();
        // A command that cannot open the store ends, and says why itself.
        let ends_command = findings.back_at == 0 && !self.shared.me.setup.sends_for_peers;
        // A peer that takes a large job blocks us for a moment too, which is no news.
        if findings.trouble.replace(error.clone()).is_none() && !is_blocked && !ends_command {
            tracing::error!("{error}");
        }
    }

    fn shrink(&mut self) {
        let Some(store) = self.store.as_mut().filter(|_| self.shrink_at <= Instant::now()) else {
            return;
        };
        let started = Instant::now();
        while self.owes_shrinking && started.elapsed() < SHRINK_SPELL {
            // After a failure, the next purge tries again.
            self.owes_shrinking = store.db.shrink().unwrap_or(false);
            if !self.owes_shrinking {
                self.shrink_at = Instant::now() + SHRINK_PAUSE;
            }
        }
    }

    /// Wakes those who wait for a task that has ended unseen.
    fn wake_watchers(&mut self, peers_wrote: bool) {
        let uncertain = self.shared.watchers.lock().take_uncertain(peers_wrote);
        let Some(store) = self.store.as_mut().filter(|_| !uncertain.is_empty()) else { return };
        let begun = store.begin(Access::Read, |_| Ok(())).map_err(Error::from);
        let unfinished =
            begun.and_then(|_| tasks::unfinished_among(store.sql(), uncertain.iter().copied()));
        store.db.rollback();
        // After an error all are woken, and find it out themselves.
        let unfinished: HashSet<TaskId> =
            unfinished.unwrap_or_default().into_iter().map(|(task, _)| task).collect();
        let mut watchers = self.shared.watchers.lock();
        uncertain
            .into_iter()
            .filter(|task| !unfinished.contains(task))
            .for_each(|it| watchers.wake(it));
    }
}
