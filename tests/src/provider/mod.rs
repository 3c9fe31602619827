//! A provider on loopback that replies as a script tells it to, in each of the three wire formats.

mod batch_forms;
mod batches;
mod limit;
mod reply;
mod request;
mod vendor;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use axum::routing::{any, post};
use axum::serve::ListenerExt;
use futures_util::stream;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

pub use batches::{BatchCall, Batches, LineFate, Mishap};
pub use limit::Limit;
pub use reply::{Ending, Gate, Reply, Switch, Usage, answer_to};
pub use request::{Request, Task};
pub use vendor::{Tokenizer, Vendor};
pub use wire::{Wire, sse};

use reply::Step;

/// Serves until it is dropped, on a runtime of its own, so that its users can be plain threads.
pub struct Provider {
    url: String,
    address: SocketAddr,
    shared: Arc<Shared>,
    port: Mutex<Option<Port>>,
}

enum Port {
    Open {
        _runtime: Runtime,
    },
    /// Bound, so that no other test takes it, but refusing connections.
    Closed(TcpSocket),
}

struct Shared {
    script: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    requests: Mutex<Vec<Arc<Request>>>,
    arrived: AtomicUsize,
    throttled: AtomicUsize,
    open: AtomicUsize,
    most_open: AtomicUsize,
    tokens: AtomicU64,
    batches: Mutex<Batches>,
}

impl Shared {
    /// Records a request, and has the script reply to it.
    fn take(
        &self,
        wire: Wire,
        uri: Uri,
        headers: HeaderMap,
        body: &[u8],
    ) -> (Arc<Request>, Reply, Option<Usage>) {
        let (at, mut requests) = (Instant::now(), self.requests.lock().unwrap());
        let number = self.arrived.fetch_add(1, SeqCst);
        let request = Arc::new(Request::parse(number, at, wire, uri, headers, body));
        requests.push(request.clone());
        let reply = (self.script)(&request);
        drop(requests);
        let usage = reply.usage_for(&request);
        self.tokens.fetch_add(usage.map_or(0, |usage| usage.input + usage.output), SeqCst);
        self.throttled.fetch_add((reply.status == 429).into(), SeqCst);
        (request, reply, usage)
    }
}

impl Provider {
    /// `script` must not block: a [`Reply`] carries its own delays and gates.
    pub fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let shared = Arc::new(Shared {
            script: Box::new(script),
            requests: Mutex::default(),
            arrived: 0.into(),
            throttled: 0.into(),
            open: 0.into(),
            most_open: 0.into(),
            tokens: 0.into(),
            batches: Mutex::default(),
        });
        let socket = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        let port = Mutex::new(Some(listen(socket, shared.clone())));
        Self { url: format!("http://{address}/v1"), address, shared, port }
    }

    /// Breaks every connection and refuses new ones, until [`Self::come_back`].
    pub fn go_down(&self) {
        let mut port = self.port.lock().unwrap();
        drop(port.take());
        // A child that another test is starting holds the old socket until its `exec`.
        *port =
            Some(Port::Closed(crate::eventually("the port is free", || bind(self.address).ok())));
    }

    pub fn come_back(&self) {
        let mut port = self.port.lock().unwrap();
        let Some(Port::Closed(socket)) = port.take() else { panic!("it is not down") };
        *port = Some(listen(socket, self.shared.clone()));
    }

    /// Its Batch APIs, which stand still for as long as this is held.
    pub fn batches(&self) -> MutexGuard<'_, Batches> {
        self.shared.batches()
    }

    /// The value for `baseUrl`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The requests so far, in order of arrival.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// Like [`Self::requests`], but forgets them, so that a long run stays small.
    pub fn take_requests(&self) -> Vec<Arc<Request>> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }

    /// Waits for the request of that number, counted from 0.
    #[track_caller]
    pub fn request(&self, number: usize) -> Arc<Request> {
        crate::eventually(&format!("request {number} arrives"), || {
            self.shared.requests.lock().unwrap().iter().find(|r| r.number == number).cloned()
        })
    }

    pub fn count(&self) -> usize {
        self.shared.arrived.load(SeqCst)
    }

    /// How many tasks each request carried.
    pub fn batch_sizes(&self) -> Vec<usize> {
        self.requests().iter().map(|request| request.tasks.len()).collect()
    }

    /// The text of every task sent, in order of arrival, with repeats.
    pub fn texts(&self) -> Vec<String> {
        self.requests().iter().flat_map(|request| request.texts()).collect()
    }

    /// How many replies had status 429.
    pub fn throttled(&self) -> usize {
        self.shared.throttled.load(SeqCst)
    }

    /// Requests that have been neither answered in full nor hung up on.
    pub fn open(&self) -> usize {
        self.shared.open.load(SeqCst)
    }

    pub fn most_open(&self) -> usize {
        self.shared.most_open.load(SeqCst)
    }

    /// Input and output tokens reported so far.
    pub fn tokens(&self) -> u64 {
        self.shared.tokens.load(SeqCst)
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).map(|()| socket)
}

fn listen(socket: TcpSocket, shared: Arc<Shared>) -> Port {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(async { socket.listen(1_024) }).unwrap();
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    let router = [Wire::OpenAi, Wire::Anthropic, Wire::LlmBatch].into_iter().fold(
        Router::new(),
        |router, wire| {
            let handler =
                move |State(shared), uri, headers, body| serve(shared, wire, uri, headers, body);
            router.route(wire.path(), post(handler))
        },
    );
    // A script that expects these looks at the request's `uri`.
    let other =
        move |State(shared), uri, headers, body| serve(shared, Wire::OpenAi, uri, headers, body);
    let others = ["/v1/responses", "/v1/embeddings", "/v1/messages/count_tokens"];
    let router = others.into_iter().fold(router, |router, path| router.route(path, post(other)));
    let router = ["/v1/files", "/v1/batches", "/v1/messages/batches"].into_iter().fold(
        router,
        |router, path| {
            router
                .route(path, any(batches::serve))
                .route(&format!("{path}/{{*rest}}"), any(batches::serve))
        },
    );
    // Azure's v1 API is the same under a longer path.
    let router = (router.clone().nest("/openai", router))
        .layer(DefaultBodyLimit::disable())
        .with_state(shared);
    runtime.spawn(async { axum::serve(listener, router).await });
    Port::Open { _runtime: runtime }
}

/// Counts a request as open for as long as it lives.
struct Open(Arc<Shared>);

impl Open {
    fn new(shared: Arc<Shared>) -> Self {
        shared.most_open.fetch_max(shared.open.fetch_add(1, SeqCst) + 1, SeqCst);
        Self(shared)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, SeqCst);
    }
}

async fn serve(
    shared: Arc<Shared>,
    wire: Wire,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let open = Open::new(shared.clone());
    let (request, reply, usage) = shared.take(wire, uri, headers, &body);

    for step in &reply.before {
        hold(step).await;
    }
    let reply = if request.is_streamed() { reply } else { reply.unstreamed(wire, usage) };
    let mut response = Response::builder().status(reply.status);
    for (name, value) in &reply.headers {
        response = response.header(name, value);
    }
    let steps = reply.into_steps(wire, usage).into_iter();
    let body = stream::unfold((steps, open), move |(mut steps, open)| async move {
        loop {
            let chunk = match steps.next()? {
                Step::Text(text) => Ok(wire.delta(&text).into_bytes()),
                Step::Tool(call) => Ok(wire.tool_call(&call).into_bytes()),
                Step::Bytes(bytes) => Ok(bytes),
                Step::Reset => {
                    // The server drops what it has not yet flushed when a body fails.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    Err(io::Error::from(io::ErrorKind::ConnectionReset))
                }
                wait => {
                    hold(&wait).await;
                    continue;
                }
            };
            return Some((chunk, (steps, open)));
        }
    });
    response.body(Body::from_stream(body)).unwrap()
}

async fn hold(step: &Step) {
    match step {
        Step::Pause(time) => tokio::time::sleep(*time).await,
        Step::Wait(gate) => gate.opened().await,
        _ => {}
    }
}
