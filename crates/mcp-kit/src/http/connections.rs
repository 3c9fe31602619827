//! Accepts connections and keeps their number bounded.
//!
//! A plain bound would let anyone shut the others out by opening connections and saying nothing.
//! So at the bound, the connection that has gone longest without an admitted request makes room.
//! The bound is above the number of seats, so a full server can still say that it is full.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::Router;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::{Id, JoinError, JoinSet, yield_now};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::owner;
use super::shares::Shortage;
use super::socket::Socket;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// How soon to look again when there is no room for a connection.
const PAUSE: Duration = Duration::from_millis(50);
/// Connections beyond the seats, however few those are.
const LEAST_SPARE: usize = 16;
/// The system ignores newcomers beyond this queue, and they try again only seconds later.
const BACKLOG: u32 = 4096;

pub struct Bounds {
    /// How many connections can be serving an admitted request.
    pub seats: usize,
    /// For a request's head, for the next request, and for a client to read.
    pub patience: Duration,
    pub grace: Duration,
}

/// The connection that a request came on.
#[derive(Clone)]
pub struct Connection {
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    is_own: Arc<OnceLock<bool>>,
    /// `None` while it serves an admitted request.
    idle_since: watch::Sender<Option<Instant>>,
    asked_to_leave: Arc<Notify>,
}

/// Keeps a connection from being closed to make room.
pub struct Busy(Connection);

impl Connection {
    fn new(stream: &TcpStream) -> Self {
        Self {
            local: stream.local_addr().ok(),
            is_own: Arc::default(),
            peer: stream.peer_addr().ok(),
            idle_since: watch::Sender::new(Some(Instant::now())),
            asked_to_leave: Arc::default(),
        }
    }

    pub fn local_ip(&self) -> Option<IpAddr> {
        self.local.map(|address| address.ip().to_canonical())
    }

    /// Whether its other end is known to belong to the account that runs this server.
    pub fn is_own(&self) -> bool {
        let ask = || {
            self.peer
                .zip(self.local)
                .is_some_and(|(peer, local)| owner::is_own(peer, local).unwrap_or(false))
        };
        *self.is_own.get_or_init(ask)
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub fn busy(&self) -> Busy {
        self.idle_since.send_replace(None);
        Busy(self.clone())
    }

    /// Resolves when it is asked to make room, unless it has found work since.
    async fn displaced(&self) {
        loop {
            self.asked_to_leave.notified().await;
            if self.idle_for().is_some() {
                return;
            }
        }
    }

    /// `None` also for a moment after it came or replied, as a request may be on its way.
    fn idle_for(&self) -> Option<Duration> {
        self.idle_since.borrow().map(|since| since.elapsed()).filter(|idle| *idle >= PAUSE)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.idle_since.send_replace(Some(Instant::now()));
    }
}

#[derive(Default)]
struct Open {
    tasks: JoinSet<()>,
    connections: HashMap<Id, Connection>,
}

impl Open {
    /// Resolves when fewer than `bound` are open.
    async fn make_room(&mut self, bound: usize) {
        loop {
            while let Some(ended) = self.tasks.try_join_next_with_id() {
                self.forget(ended);
            }
            if self.connections.len() < bound {
                return;
            }
            // Lets the runtime notice requests that have arrived but are not read yet.
            yield_now().await;
            self.displace_idlest();
            if let Ok(Some(ended)) = timeout(PAUSE, self.tasks.join_next_with_id()).await {
                self.forget(ended);
            }
        }
    }

    fn forget(&mut self, ended: Result<(Id, ()), JoinError>) {
        self.connections.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
    }

    fn displace_idlest(&self) {
        let idle = self.connections.values().filter(|connection| connection.idle_for().is_some());
        if let Some(idlest) = idle.min_by_key(|connection| *connection.idle_since.borrow()) {
            idlest.asked_to_leave.notify_one();
        }
    }
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Lets a restart have its port back at once. On Windows it would let others take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    bounds: Bounds,
    stop: impl Future<Output = ()>,
) {
    let mut open = Open::default();
    let closing = CancellationToken::new();
    let bound = bounds.seats.saturating_add((bounds.seats / 4).max(LEAST_SPARE));
    let accept = async {
        loop {
            // Accepting fails when descriptors run out, or when the client has already gone.
            let Ok((stream, _)) = listener.accept().await else {
                open.displace_idlest();
                sleep(PAUSE).await;
                continue;
            };
            open.make_room(bound).await;
            let connection = Connection::new(&stream);
            let (routes, closing) = (routes.clone(), closing.clone());
            let talk = converse(stream, routes, connection.clone(), bounds.patience, closing);
            let task = open.tasks.spawn(talk);
            open.connections.insert(task.id(), connection);
        }
    };
    tokio::select! {
        () = stop => {}
        () = accept => {}
    }
    drop(listener);
    closing.cancel();
    let _ = timeout(bounds.grace, async { while open.tasks.join_next().await.is_some() {} }).await;
}

async fn converse(
    stream: TcpStream,
    routes: Router,
    connection: Connection,
    patience: Duration,
    closing: CancellationToken,
) {
    let mut socket = Socket::new(stream, patience);
    let routes = TowerToHyperService::new(routes);
    let reply_owed = &AtomicBool::new(false);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        reply_owed.store(true, Ordering::Relaxed);
        routes.call(request).inspect(|_| reply_owed.store(false, Ordering::Relaxed))
    });
    {
        let mut conversation = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(patience)
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(&mut socket), service)
        );
        tokio::select! {
            // A request that has come is read before the connection can be judged idle.
            biased;
            // An error here is the client's own: it hung up, was too slow, or does not speak HTTP.
            _ = conversation.as_mut() => return,
            () = closing.cancelled() => {
                conversation.as_mut().graceful_shutdown();
                let _ = conversation.await;
                return;
            }
            () = connection.displaced() => {}
        }
    }
    // Clients expect a connection to be closed between requests, but not before or during one.
    if !socket.heard() || reply_owed.load(Ordering::Relaxed) {
        socket.close_with(&Shortage::Seats.to_http());
    }
}
