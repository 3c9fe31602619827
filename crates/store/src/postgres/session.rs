//! One connection to PostgreSQL, for a thread that blocks.
//!
//! Statements are sent without waiting, and their replies are read in order when one is needed. So a
//! round trip is paid for each reply that is waited for, not for each statement.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, Error, Row};

use super::address::{Address, CHANGED_BACKEND};
use super::encoding::{self, Shape};
use crate::{Effort, Result, Statement, StoreError};

/// After this much silence, a second connection asks whether the server is still at work on the first.
const SILENCE: Duration = Duration::from_secs(3);
/// The slowest link that is allowed for, in bytes a millisecond.
const SLOWEST_LINK: usize = 1_000;
/// Past this, replies are waited for, so that a large job is not in memory twice.
const MOST_UNANSWERED_BYTES: usize = 1 << 20;

/// Stands for the reply to a statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

pub struct Session {
    address: Arc<Address>,
    /// Its `application_name`.
    name: String,
    client: Arc<Client>,
    /// It runs only while this thread waits.
    runtime: Background,
    prepared: HashMap<Shape, tokio_postgres::Statement>,
    unanswered: VecDeque<BoxStream<'static, Result<Row, Error>>>,
    unanswered_bytes: usize,
    /// That of the first unanswered statement.
    next_ticket: u64,
    /// Those that have rows, and have not been taken.
    replies: HashMap<Ticket, Vec<Row>>,
    /// The server's process that holds the prepared statements.
    pub backend: Option<i64>,
    notified: Arc<AtomicBool>,
    is_lost: bool,
    /// That of the last error which the server reported.
    pub last_code: Option<SqlState>,
    pub effort: Effort,
}

/// A runtime that may be dropped inside another.
struct Background(Option<Runtime>);

impl Background {
    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("it is taken only when dropped").block_on(work)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Session {
    /// Notifications that carry the session's own `name` are ignored.
    pub fn connect(address: &Arc<Address>, name: &str) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build();
        let runtime = Background(Some(runtime.map_err(|error| address.unreachable(error))?));
        let notified = Arc::default();
        let client = runtime.block_on(connect(address, name, Arc::clone(&notified)))?;
        Ok(Self {
            address: Arc::clone(address),
            name: name.into(),
            client: Arc::new(client),
            runtime,
            prepared: HashMap::new(),
            unanswered: VecDeque::new(),
            unanswered_bytes: 0,
            next_ticket: 0,
            replies: HashMap::new(),
            backend: None,
            notified,
            is_lost: false,
            last_code: None,
            effort: Effort::default(),
        })
    }

    /// Sends what is waiting and takes in what has come, without blocking.
    pub fn poll(&self) {
        self.runtime.block_on(async {
            // Once for the socket's news, and once for the driver to act on it.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
        });
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost || self.client.is_closed()
    }

    pub fn set_lost(&mut self) {
        self.is_lost = true;
    }

    /// SQL to end a script with, which fails in another backend than the last. There, the name of a
    /// prepared statement could mean someone else's.
    pub fn guard(&self) -> String {
        let Some(backend) = self.backend.filter(|_| !self.prepared.is_empty()) else {
            return String::new();
        };
        format!("; SELECT current_setting('{CHANGED_BACKEND}') WHERE pg_backend_pid() <> {backend}")
    }

    pub fn take_notification(&self) -> bool {
        self.notified.swap(false, Relaxed)
    }

    /// Sends SQL that has no values, and may be several statements.
    pub fn send_script(&mut self, script: &str) -> Result<Ticket> {
        let (client, script) = (Arc::clone(&self.client), script.to_owned());
        let reply =
            async move { client.batch_execute(&script).await.map(|()| stream::empty().boxed()) };
        self.send_future(reply.boxed(), 0)
    }

    /// Sends a statement, which is prepared once for the session.
    pub fn send(&mut self, statement: Statement<'_>) -> Result<Ticket> {
        if self.address.is_pooled() {
            return self.send_once(statement);
        }
        let (prepared, client) = (self.prepare(Shape::of(&statement))?, Arc::clone(&self.client));
        let arguments = encoding::arguments(&statement);
        let reply = async move { Ok(client.query_raw(&prepared, arguments).await?.boxed()) };
        self.send_future(reply.boxed(), bytes(&statement))
    }

    /// Sends a statement that is not worth preparing, or cannot be.
    pub fn send_once(&mut self, statement: Statement<'_>) -> Result<Ticket> {
        let (shape, client) = (Shape::of(&statement), Arc::clone(&self.client));
        let arguments: Vec<(_, Type)> =
            encoding::arguments(&statement).into_iter().zip(shape.types()).collect();
        let reply =
            async move { Ok(client.query_typed_raw(&shape.sql(), arguments).await?.boxed()) };
        self.send_future(reply.boxed(), bytes(&statement))
    }

    /// The rows of a statement, once all before it have succeeded.
    pub fn reply(&mut self, ticket: Ticket) -> Result<Vec<Row>> {
        if ticket.0 >= self.next_ticket {
            self.wait()?;
        }
        Ok(self.replies.remove(&ticket).unwrap_or_default())
    }

    /// Waits for every statement that has been sent, and fails with the first that did.
    pub fn wait(&mut self) -> Result<()> {
        self.effort.round_trips =
            self.effort.round_trips.wrapping_add((!self.unanswered.is_empty()).into());
        while let Some(mut reply) = self.unanswered.pop_front() {
            let (ticket, mut rows) = (Ticket(self.next_ticket), Vec::new());
            self.next_ticket += 1;
            let read = self.runtime.block_on(async {
                while let Some(row) = self.patiently(reply.next()).await? {
                    match row {
                        Ok(row) => rows.push(row),
                        Err(error) => return Ok(Err(error)),
                    }
                }
                Ok(Ok(()))
            });
            self.judge(read)?;
            self.replies.extend((!rows.is_empty()).then_some((ticket, rows)));
        }
        self.unanswered_bytes = 0;
        Ok(())
    }

    /// Lets the replies to all that has been sent go unread.
    pub fn forget_replies(&mut self) {
        self.next_ticket += self.unanswered.drain(..).len() as u64;
        self.unanswered_bytes = 0;
        self.replies.clear();
    }

    fn prepare(&mut self, shape: Shape) -> Result<tokio_postgres::Statement> {
        if let Some(prepared) = self.prepared.get(&shape) {
            return Ok(prepared.clone());
        }
        // The driver reads no reply before the earlier ones have been taken.
        self.wait()?;
        let (sql, types) = (shape.sql(), shape.types());
        let prepared =
            self.runtime.block_on(self.patiently(self.client.prepare_typed(&sql, &types)));
        let prepared = self.judge(prepared)?;
        self.prepared.insert(shape, prepared.clone());
        Ok(prepared)
    }

    fn send_future(
        &mut self,
        mut reply: BoxFuture<'static, Result<BoxStream<'static, Result<Row, Error>>, Error>>,
        bytes: usize,
    ) -> Result<Ticket> {
        // The driver queues a statement when its future is first polled. It is ready then only if it
        // could not be sent, and then no commit may follow.
        if let Poll::Ready(outcome) = reply.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            self.judge(Ok(outcome.map(drop)))?;
        }
        let ticket = Ticket(self.next_ticket + self.unanswered.len() as u64);
        self.unanswered.push_back(reply.try_flatten_stream().boxed());
        self.unanswered_bytes += bytes;
        self.effort.statements = self.effort.statements.wrapping_add(1);
        if self.unanswered_bytes > MOST_UNANSWERED_BYTES {
            self.wait()?;
        }
        Ok(ticket)
    }

    /// Waits for `work` for as long as the server is seen to be at it. A network that drops every
    /// packet looks the same as a slow statement, and TCP takes minutes to tell.
    async fn patiently<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let (mut work, upload) = (pin!(work), (self.unanswered_bytes / SLOWEST_LINK) as u64);
        let mut is_at_work = true;
        loop {
            // It may have finished just as it was asked about.
            let patience =
                if is_at_work { SILENCE + Duration::from_millis(upload) } else { SILENCE / 10 };
            match timeout(patience, &mut work).await {
                Ok(done) => return Ok(done),
                Err(_) if !is_at_work => {
                    return Err(self.address.unreachable("it does not answer"));
                }
                Err(_) => {}
            }
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                seen = timeout(SILENCE, self.is_at_work()) => is_at_work = seen == Ok(Some(true)),
            }
        }
    }

    async fn is_at_work(&self) -> Option<bool> {
        let client = connect(&self.address, "llm-batcher", Arc::default()).await.ok()?;
        let active = "SELECT 1 FROM pg_stat_activity WHERE application_name = $1
            AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'";
        Some(!client.query_typed(active, &[(&self.name, Type::TEXT)]).await.ok()?.is_empty())
    }

    fn judge<T>(&mut self, outcome: Result<Result<T, Error>>) -> Result<T> {
        let outcome = outcome.and_then(|outcome| {
            outcome.map_err(|error| {
                self.last_code = error.code().cloned();
                self.address.explain(&error)
            })
        });
        if let Err(error) = &outcome {
            // A table that is missing may have been dropped, and the next session makes it anew.
            self.is_lost |= matches!(error, StoreError::Unreachable { .. })
                || self.last_code == Some(SqlState::UNDEFINED_TABLE);
            self.forget_replies();
        }
        outcome
    }
}

fn bytes(statement: &Statement<'_>) -> usize {
    encoding::bytes(statement.params) + encoding::bytes(statement.rows)
}

async fn connect(address: &Address, name: &str, notified: Arc<AtomicBool>) -> Result<Client> {
    let mut config = address.config.clone();
    let connecting = config.application_name(name).connect(address.tls.clone());
    let connected = timeout(address.patience(), connecting).await;
    let connected = connected.map_err(|_| address.unreachable("it does not answer"))?;
    let (client, mut connection) = connected.map_err(|error| address.explain(&error))?;
    let name = name.to_owned();
    tokio::spawn(async move {
        while let Some(Ok(message)) = std::future::poll_fn(|cx| connection.poll_message(cx)).await {
            if matches!(message, AsyncMessage::Notification(it) if it.payload() != name) {
                notified.store(true, Relaxed);
            }
        }
    });
    Ok(client)
}
