//! A store as a schema in PostgreSQL.
//!
//! Writers take turns under one advisory lock, so all that holds for SQLite's one writer holds here.
//! Each counts its commits in the store. That tells what became of a commit whose reply was lost,
//! and whether the store has since been set back, as by a restore or a failover.

mod address;
mod encoding;
mod schema;
mod session;
mod tls;
mod transaction;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use address::Address;
pub use encoding::bytes;
use llm_batcher_base::time;
pub use schema::{OWN_TABLES, lock};
pub use session::Session;
use session::Ticket;
use tokio_postgres::error::SqlState;
use transaction::{Transaction, visit_all};

use crate::schemas::Schema;
use crate::{Access, Database, Effort, Reads, Result, Statement, StoreError, Visit, values};

/// A pooler passes on no notifications, so peers are taken to have written at least this often.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// A failure to connect stands for this long, so that a queue of callers need not each wait for theirs.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// A plan suits the sizes that its tables had, so all are made anew this often.
const PLAN_LIFE: Duration = Duration::from_secs(10);

const HEADER: &str = "SELECT version, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint,
    coalesce((SELECT commits FROM writers WHERE name = ?1), 0), pg_backend_pid()::bigint FROM format";
const MARK: &str = "INSERT INTO writers VALUES (?1, ?2, now())
    ON CONFLICT (name) DO UPDATE SET commits = ?2, at = now() RETURNING pg_notify(?3, ?1)";

pub struct Postgres {
    address: Arc<Address>,
    schema: &'static Schema,
    patience: Duration,
    /// The same over all its sessions.
    name: String,
    state: RefCell<State>,
    /// Those that are known to have been made.
    commits: i64,
    is_in_doubt: bool,
    is_replaced: bool,
    failed: Option<(Instant, StoreError)>,
    /// When `peers_wrote` last said so. `None` until this session listens.
    woke_at: Option<Instant>,
    planned_at: Instant,
}

#[derive(Default)]
struct State {
    session: Option<Session>,
    transaction: Transaction,
    /// The reply to [`HEADER`], if it is yet to be read, and when that was sent.
    header: Option<(Ticket, Instant)>,
    is_open: bool,
}

impl Postgres {
    pub fn open(
        address: &Arc<Address>,
        schema: &'static Schema,
        patience: Duration,
    ) -> Result<Self> {
        let mut db = Self {
            address: Arc::clone(address),
            schema,
            patience,
            name: format!("llm-batcher {} {:016x}", std::process::id(), fastrand::u64(..)),
            state: RefCell::default(),
            commits: 0,
            is_in_doubt: false,
            is_replaced: false,
            failed: None,
            woke_at: None,
            planned_at: Instant::now(),
        };
        // The clock is set before anything is timed by it.
        db.begin(Access::Read, &|_| ())?;
        db.read_header(&mut db.state.borrow_mut())?;
        db.rollback();
        Ok(db)
    }

    fn reconnect_if_lost(&mut self) -> Result<()> {
        let state = self.state.get_mut();
        if state.session.as_ref().inspect(|it| it.poll()).is_some_and(|it| !it.is_lost()) {
            return Ok(());
        }
        (*state, self.woke_at) = (State::default(), None);
        if let Some((_, error)) = self.failed.as_ref().filter(|it| it.0.elapsed() < RECONNECT_PAUSE)
        {
            return Err(error.clone());
        }
        let session = Session::connect(&self.address, &self.name);
        self.failed = session.as_ref().err().map(|error| (Instant::now(), error.clone()));
        let session = state.session.insert(session?);
        // A session that has not seen the store up to date is of no use.
        schema::migrate(session, &self.address, self.schema).inspect_err(|_| session.set_lost())
    }

    fn try_begin(&mut self, access: Access, first: Reads<'_>) -> Result<()> {
        self.reconnect_if_lost()?;
        let mut script = schema::begin(self.schema, access);
        if self.planned_at.elapsed() > PLAN_LIFE {
            (self.planned_at, script) = (Instant::now(), script + "; DISCARD PLANS");
        }
        let state = self.state.get_mut();
        let Some(session) = &mut state.session else { return Ok(()) };
        (state.is_open, state.transaction) = (true, Transaction::default());
        session.send_script(&(script + &session.guard()))?;
        let header = session.send(Statement::new(HEADER, &values![&self.name]))?;
        state.header = Some((header, Instant::now()));
        self.prefetch(first);
        if access == Access::Read {
            return Ok(());
        }
        let state = &mut *self.state.borrow_mut();
        state.transaction.failure.take().map_or(Ok(()), Err)?;
        let found = self.read_header(state)?.unwrap_or(0);
        let may_be_ahead = i64::from(std::mem::take(&mut self.is_in_doubt));
        self.is_replaced |= !(self.commits..=self.commits + may_be_ahead).contains(&found);
        self.commits = found;
        self.check_in_place()
    }

    /// Checks the format and sets the clock, unless that is done. Returns this writer's commits.
    fn read_header(&self, state: &mut State) -> Result<Option<i64>> {
        let (Some((header, asked_at)), Some(session)) = (state.header.take(), &mut state.session)
        else {
            return Ok(None);
        };
        let row = session.reply(header)?.pop();
        let number = |at: usize| row.as_ref().and_then(|row| row.try_get::<_, i64>(at).ok());
        session.backend = number(3);
        schema::check_version(self.schema, number(0).unwrap_or(0))?;
        number(1).into_iter().for_each(|micros| time::follow(micros, asked_at));
        Ok(number(2))
    }

    /// Runs `work` in the open transaction.
    fn with<T>(&self, work: impl FnOnce(&mut Transaction, &mut Session) -> Result<T>) -> Result<T> {
        let State { session, transaction, .. } = &mut *self.state.borrow_mut();
        transaction.failure.clone().map_or(Ok(()), Err)?;
        let lost = || self.address.unreachable("the connection was lost");
        let outcome = session.as_mut().ok_or_else(lost).and_then(|it| work(transaction, it));
        transaction.failure = outcome.as_ref().err().cloned();
        outcome
    }

    /// Gives `visit` the rows that were prefetched for `statement`, or prefetches them if it is only
    /// being announced. False if it has yet to be run.
    fn serve_prefetched(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<bool> {
        if self.state.borrow().transaction.is_prefetching {
            return self.with(|tx, session| tx.prefetch(session, statement)).map(|()| true);
        }
        let Some(rows) = self.with(|tx, session| tx.prefetched(session, statement))? else {
            return Ok(false);
        };
        self.deliver(&rows, visit).map(|_| true)
    }

    /// No row is handed on before the header has been checked.
    fn deliver(&self, rows: &transaction::Rows, visit: Visit<'_>) -> Result<bool> {
        self.read_header(&mut self.state.borrow_mut())?;
        Ok(visit_all(rows, visit))
    }

    fn take_code(&mut self) -> Option<SqlState> {
        self.state.get_mut().session.as_mut()?.last_code.take()
    }

    /// Names the lock's holder, and ends its session if that is stuck in the middle of a message, where
    /// the server's own timeout does not count.
    fn blocker(&mut self) -> StoreError {
        let holder = format!(
            "SELECT concat('`', application_name, '` at ', coalesce(host(client_addr), 'the server')),
                CASE WHEN wait_event_type = 'Client' AND state_change < now() - interval '{} ms'
                    THEN pg_terminate_backend(pid) END
             FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND granted
                AND classid = {} AND objid = {} AND datname = current_database()",
            2 * schema::STUCK_WRITER.as_millis(),
            schema::LOCK_SPACE,
            self.schema.lock
        );
        let holder = self.state.get_mut().session.as_mut().and_then(|session| {
            let ticket = session.send_once(Statement::new(&holder, &[])).ok()?;
            session.reply(ticket).ok()?.pop()?.try_get(0).ok()
        });
        StoreError::Busy { store: schema::describe(self.schema), holder }
    }
}

impl Database for Postgres {
    fn begin(&mut self, access: Access, first: Reads<'_>) -> Result<bool> {
        let (started, mut is_first_try) = (Instant::now(), true);
        loop {
            let Err(error) = self.try_begin(access, first) else {
                return Ok(access == Access::Write);
            };
            let code = self.take_code();
            self.rollback();
            if code == Some(SqlState::LOCK_NOT_AVAILABLE) {
                let blocker = self.blocker();
                if started.elapsed() >= self.patience {
                    return Err(blocker);
                }
                continue;
            }
            // A connection may have died unnoticed while it was idle, or its schema have been dropped.
            let was_dropped = code == Some(SqlState::UNDEFINED_TABLE);
            let is_stale = was_dropped || matches!(error, StoreError::Unreachable { .. });
            if !(is_stale && std::mem::take(&mut is_first_try) && started.elapsed() < SLOW_POLL) {
                return Err(error);
            }
        }
    }

    fn query(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<()> {
        if self.serve_prefetched(statement, visit)? {
            return Ok(());
        }
        let rows = self.with(|tx, session| {
            let ticket = tx.send(session, statement)?;
            session.reply(ticket)
        });
        self.deliver(&rows?.into(), visit).map(drop)
    }

    fn scan(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<()> {
        if self.serve_prefetched(statement, visit)? {
            return Ok(());
        }
        let mut cursor = self.with(|tx, session| tx.open(session, statement))?;
        loop {
            let (rows, has_more) = self.with(|_, session| cursor.fetch(session))?;
            if !(self.deliver(&rows, visit)? && has_more) {
                return self.with(|_, session| cursor.close(session));
            }
        }
    }

    fn execute(&self, statement: Statement<'_>) -> Result<()> {
        self.with(|tx, session| match tx.is_prefetching {
            true => Ok(()),
            false => tx.send(session, statement).map(drop),
        })
    }

    fn prefetch(&self, reads: Reads<'_>) {
        let set =
            |to| std::mem::replace(&mut self.state.borrow_mut().transaction.is_prefetching, to);
        let before = set(true);
        reads(self);
        set(before);
    }

    fn commit(&mut self) -> Result<()> {
        if !self.with(|tx, _| Ok(tx.has_written))? {
            self.rollback();
            return Ok(());
        }
        self.with(|_, session| {
            if self.commits == 0 {
                session.send_script("DELETE FROM writers WHERE at < now() - interval '30 days'")?;
            }
            let mark = values![&self.name, self.commits + 1, self.schema.name];
            session.send(Statement::new(MARK, &mark))?;
            session.send_script("COMMIT")
        })?;
        match self.with(|_, session| session.wait()) {
            Err(StoreError::Unreachable { cause, .. }) => {
                self.is_in_doubt = true;
                return Err(StoreError::InDoubt { cause });
            }
            outcome => outcome?,
        }
        let state = self.state.get_mut();
        state.session.iter_mut().for_each(Session::forget_replies);
        (state.is_open, self.commits) = (false, self.commits + 1);
        Ok(())
    }

    fn was_committed(&mut self) -> Result<bool> {
        let before = self.commits;
        // Once the lock is ours, the transaction in doubt has ended one way or the other.
        self.begin(Access::Write, &|_| ())?;
        self.rollback();
        Ok(self.commits > before)
    }

    fn rollback(&mut self) {
        let State { session, transaction, header, is_open } = self.state.get_mut();
        let (must_wait, was_open) = (transaction.has_written, std::mem::take(is_open));
        (*transaction, *header) = (Transaction::default(), None);
        let Some(session) = session.as_mut().filter(|it| was_open && !it.is_lost()) else {
            self.state.get_mut().session.take_if(|it| it.is_lost());
            return;
        };
        session.forget_replies();
        // Writes that are still on their way could keep the lock held, if nobody waited.
        if session.send_script("ROLLBACK").is_ok() && must_wait {
            let _ = session.wait();
        }
        session.forget_replies();
        session.poll();
    }

    fn peers_wrote(&mut self) -> bool {
        let Some(session) = &mut self.state.get_mut().session else { return false };
        if self.woke_at.is_none() && !self.address.is_pooled() {
            let _ = session.send_script(&format!("LISTEN {}", self.schema.name));
            session.forget_replies();
        }
        session.poll();
        let is_due = self.woke_at.is_none_or(|at| at.elapsed() >= SLOW_POLL);
        let wakes = session.take_notification() || is_due;
        self.woke_at = if wakes { Some(Instant::now()) } else { self.woke_at };
        wakes
    }

    fn check_in_place(&self) -> Result<()> {
        match self.is_replaced {
            true => Err(StoreError::Replaced { store: schema::describe(self.schema) }),
            false => Ok(()),
        }
    }

    fn effort(&self) -> Effort {
        self.state.borrow().session.as_ref().map(|it| it.effort).unwrap_or_default()
    }
}
