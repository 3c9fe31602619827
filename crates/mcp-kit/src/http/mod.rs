//! The guard that stands before every HTTP route of both servers.
//!
//! A request passes four checks, the cheapest first: it is addressed to this server (`names`),
//! it has a company's token (`tokens`) or, where there are none, comes from the server's own account
//! (`owner`), there is room for it (`shares`), and its body arrives whole and in time (`body`). Only
//! then does it reach a route, which learns who is asking from [`Caller`].

mod body;
mod connections;
mod interruptible;
mod line;
mod mcp;
mod names;
mod owner;
mod pool;
mod refusals;
mod shares;
mod socket;
mod tokens;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use llm_batcher_base::config::Config;
use parking_lot::RwLock;
use tokio::net::{TcpListener, lookup_host};

use self::body::Intake;
use self::connections::Connection;
pub(crate) use self::line::Line;
pub use self::mcp::mcp;
use self::names::Names;
use self::refusals::Visit;
pub use self::refusals::{error_body, refusal};
pub use self::shares::Admission;
use self::shares::Shares;
pub use self::tokens::Caller;
use self::tokens::Tokens;
use crate::announce;

/// Supervisors ask for it, under accounts of their own.
const HEALTH: &str = "/health";

/// A bound address, not yet served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    guard: Arc<Guard>,
    max_connections: usize,
}

struct Guard {
    names: Names,
    tokens: RwLock<Tokens>,
    shares: Shares,
    intake: Intake,
}

/// Changes whom a running server admits.
pub struct Admissions(Arc<Guard>);

impl Admissions {
    /// Takes the tokens of `config`, or else changes nothing. Requests that are open go on.
    pub fn reload(&self, config: &Config) -> Result<(), String> {
        let tokens = Tokens::read(config).map_err(|error| error.to_string())?;
        let mut current = self.0.tokens.write();
        if current.required() && !tokens.required() {
            return Err(
                "no company has a token any more, which would let anyone in; restart the server \
                        if that is meant"
                    .into(),
            );
        }
        self.0.shares.divide_among(tokens.companies());
        *current = tokens;
        Ok(())
    }
}

impl Listener {
    /// Binds `HOST:PORT`, or a bare port on loopback, and says so on stderr. An error is a mistake
    /// in the address or the configuration, worded for the user.
    pub async fn bind(address: &str, config: &Config) -> Result<Self, String> {
        let tokens = Tokens::read(config).map_err(|error| error.to_string())?;
        let wanted = resolve(address).await?;
        if !tokens.required() && !wanted.ip().to_canonical().is_loopback() {
            return Err(format!(
                "--listen {address} would let other machines in without a token; listen on \
                 127.0.0.1, or give each company a `tokenFile` or `tokenEnv` in the configuration"
            ));
        }
        let failed = |error| format!("cannot listen on {wanted}: {error}; choose another --listen");
        let socket = connections::listen(wanted).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        if !tokens.required()
            && !owner::is_own(address, SocketAddr::new(address.ip(), 0)).unwrap_or(false)
        {
            return Err("this system cannot tell which account a connection comes from, so any of them could use the \
                 server; give each company a `tokenFile` or `tokenEnv` in the configuration".into());
        }
        announce(format_args!("listening on http://{address}"));

        let shares = Shares::new(config.limits, tokens.companies());
        let guard = Guard {
            names: Names::new(config),
            tokens: tokens.into(),
            shares,
            intake: Intake::new(config.limits),
        };
        let max_connections = config.limits.max_connections.get();
        Ok(Self { socket, address, guard: Arc::new(guard), max_connections })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn admissions(&self) -> Admissions {
        Admissions(Arc::clone(&self.guard))
    }

    /// Serves until `stop` resolves, and then gives the replies under way `grace` to end.
    ///
    /// Routes in `guarded` can extract `Extension<Caller>` and `Extension<Admission>`. Those in
    /// `open` need neither a token nor a seat, and get no body.
    pub async fn serve(
        self,
        guarded: Router,
        open: Router,
        stop: impl Future<Output = ()>,
        grace: Duration,
    ) {
        let guarded = guarded
            .layer(DefaultBodyLimit::disable())
            .layer(from_fn_with_state(Arc::clone(&self.guard), admit));
        let routes = open
            .layer(from_fn_with_state(Arc::clone(&self.guard), admit_without_body))
            .fallback_service(guarded)
            .layer(from_fn_with_state(Arc::clone(&self.guard), refuse_foreign))
            .layer(from_fn(refusals::log));
        let bounds = connections::Bounds {
            seats: self.max_connections,
            patience: self.guard.intake.patience,
            grace,
        };
        connections::serve(self.socket, routes, bounds, stop).await;
    }
}

async fn resolve(address: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = address.trim_start_matches(':').parse() {
        return Ok(SocketAddr::from(([127, 0, 0, 1], port)));
    }
    // Clients that are told `localhost` all try IPv4, but not all try IPv6.
    let found = lookup_host(address).await.ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("--listen {address} is not an address; write it as 127.0.0.1:8080"))
}

async fn refuse_foreign(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let connection = request.extensions().get::<Connection>();
    let is_open_to_all = request.uri().path() == HEALTH || guard.tokens.read().required();
    let verdict = match is_open_to_all || connection.is_some_and(Connection::is_own) {
true => guard.names.check(request.headers(), connection.and_then(Connection::local_ip)),
false => Err("without tokens, this server answers only the account that started it; to let others in, give \
             each company a `tokenFile` or `tokenEnv` in the configuration".into()),
};
    match verdict {
        Ok(()) => next.run(request).await,
        Err(message) => {
            guard.intake.discard(request.into_body());
            refusal(StatusCode::FORBIDDEN, "forbidden", message)
        }
    }
}

async fn admit(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> axum::response::Result<Response> {
    let (mut head, mut body) = request.into_parts();
    let mut discard = || guard.intake.discard(std::mem::take(&mut body));
    let caller = guard.tokens.read().identify(&mut head.headers);
    let caller = caller.inspect_err(|_| discard())?;
    head.extensions.get::<Visit>().into_iter().for_each(|visit| visit.note(&caller));
    let refused = || guard.shares.note_refusal();
    let mut claim =
        guard.shares.claim(&caller).inspect_err(|_| discard()).inspect_err(|_| refused())?;
    let body = guard.intake.read(body, &mut claim).await.inspect_err(|_| refused())?;
    let admission = claim.admit(body.len()).inspect_err(|_| refused())?;

    let busy = head.extensions.get::<Connection>().map(Connection::busy);
    head.extensions.insert(caller);
    head.extensions.insert(admission.clone());
    let reply = next.run(Request::from_parts(head, body.into())).await;
    Ok(reply.map(|body| body::holding(body, (busy, admission))))
}

async fn admit_without_body(
    State(guard): State<Arc<Guard>>,
    mut request: Request,
    next: Next,
) -> Response {
    guard.intake.discard(std::mem::take(request.body_mut()));
    let _busy = request.extensions().get::<Connection>().map(Connection::busy);
    next.run(request).await
}
