//! Accepts connections and keeps their number bounded.
//!
//! A plain bound would let anyone shut the others out by opening connections and saying nothing.
//! So at the bound, the connection that has gone longest without an admitted request makes room.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::pin;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::socket::Socket;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// How soon to look again when there is no room for a connection.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Bounds {
    pub count: usize,
    /// For a request's head, for the next request, and for a client to read.
    pub patience: Duration,
    pub grace: Duration,
}

/// The connection that a request came on.
#[derive(Clone)]
pub struct Connection {
    local_ip: Option<IpAddr>,
    /// `None` while it serves an admitted request.
    idle_since: watch::Sender<Option<Instant>>,
}

/// Keeps a connection from being closed to make room.
pub struct Busy(Connection);

impl Connection {
    fn new(stream: &TcpStream) -> Self {
        Self {
            local_ip: stream.local_addr().ok().map(|address| address.ip().to_canonical()),
            idle_since: watch::Sender::new(Some(Instant::now())),
        }
    }

    pub fn local_ip(&self) -> Option<IpAddr> {
        self.local_ip
    }

    pub fn busy(&self) -> Busy {
        self.idle_since.send_replace(None);
        Busy(self.clone())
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
    connections: HashMap<Id, (Connection, AbortHandle)>,
}

impl Open {
    /// Resolves when fewer than `bound` are open.
    async fn make_room(&mut self, bound: usize) {
        loop {
            while let Some(ended) = self.tasks.try_join_next_with_id() {
                self.connections.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            if self.connections.len() < bound || self.close_idlest() {
                return;
            }
            sleep(PAUSE).await;
        }
    }

    fn close_idlest(&mut self) -> bool {
        let idle = self.connections.iter().filter_map(|(id, (connection, _))| {
            let since = (*connection.idle_since.borrow())?;
            // A newcomer's request may be here already, and just not read yet.
            (since.elapsed() >= PAUSE).then_some((since, *id))
        });
        let idlest = idle.min_by_key(|(since, _)| *since);
        let closed = idlest.and_then(|(_, id)| self.connections.remove(&id));
        closed.map(|(_, task)| task.abort()).is_some()
    }
}

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    bounds: Bounds,
    stop: impl Future<Output = ()>,
) {
    let mut open = Open::default();
    let closing = CancellationToken::new();
    let accept = async {
        loop {
            // Accepting fails when descriptors run out, or when the client has already gone.
            let Ok((stream, _)) = listener.accept().await else {
                open.close_idlest();
                sleep(PAUSE).await;
                continue;
            };
            open.make_room(bounds.count).await;
            let connection = Connection::new(&stream);
            let (routes, closing) = (routes.clone(), closing.clone());
            let talk = converse(stream, routes, connection.clone(), bounds.patience, closing);
            let task = open.tasks.spawn(talk);
            open.connections.insert(task.id(), (connection, task));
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
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        routes.call(request)
    });
    let mut conversation = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(Socket::new(stream, patience)), service)
    );
    // An error here is the client's own: it hung up, was too slow, or does not speak HTTP.
    if closing.run_until_cancelled(conversation.as_mut()).await.is_none() {
        conversation.as_mut().graceful_shutdown();
        let _ = conversation.await;
    }
}
