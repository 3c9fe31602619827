//! The guard that stands before every HTTP route of both servers.
//!
//! A request passes four checks, the cheapest first: it is addressed to this server (`names`),
//! it has a company's token (`tokens`), there is room for it (`shares`), and its body arrives whole
//! and in time (`body`). Only then does it reach a route, which learns who is asking from
//! [`Caller`].

mod body;
mod connections;
mod line;
mod mcp;
mod names;
mod pool;
mod shares;
mod socket;
mod tokens;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use llm_batcher_base::config::Config;
use serde_json::{Value, json};
use tokio::net::{TcpListener, lookup_host};

use self::body::Intake;
use self::connections::Connection;
pub(crate) use self::line::Line;
pub use self::mcp::mcp;
use self::names::Names;
pub use self::shares::Admission;
use self::shares::Shares;
pub use self::tokens::Caller;
use self::tokens::Tokens;

/// A bound address, not yet served.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    guard: Arc<Guard>,
    max_connections: usize,
}

struct Guard {
    names: Names,
    tokens: Tokens,
    shares: Shares,
    intake: Intake,
}

impl Listener {
    /// Binds `HOST:PORT`, or a bare port on loopback, and says so on stderr. An error is a mistake
    /// in the address or the configuration, worded for the user.
    pub async fn bind(address: &str, config: &Config) -> Result<Self, String> {
        let tokens = Tokens::from_environment(config).map_err(|error| error.to_string())?;
        let wanted = resolve(address).await?;
        if !tokens.required() && !wanted.ip().to_canonical().is_loopback() {
            return Err(format!(
                "--listen {address} would let other machines in without a token; listen on \
                 127.0.0.1, or give each company a `tokenEnv` in the configuration"
            ));
        }
        let failed = |error| format!("cannot listen on {wanted}: {error}; choose another --listen");
        let socket = connections::listen(wanted).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let _ = writeln!(io::stderr(), "listening on http://{address}");

        let shares = Shares::new(config.limits, tokens.companies());
        let guard =
            Guard { names: Names::new(config), tokens, shares, intake: Intake::new(config.limits) };
        let max_connections = config.limits.max_connections.get();
        Ok(Self { socket, address, guard: Arc::new(guard), max_connections })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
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
            .layer(from_fn_with_state(Arc::clone(&self.guard), refuse_foreign));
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

/// An error reply, in the shape that LLM providers use.
pub fn refusal(status: StatusCode, code: &str, message: impl Into<String>) -> Response {
    (status, Json(error_body(status, code, &message.into()))).into_response()
}

/// It has all that OpenAI's SDKs look for, and all that Anthropic's do.
pub fn error_body(status: StatusCode, code: &str, message: &str) -> Value {
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "code": code, "message": message, "param": null}})
}

async fn refuse_foreign(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let reached_at = request.extensions().get::<Connection>().and_then(Connection::local_ip);
    match guard.names.check(request.headers(), reached_at) {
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
    let caller = guard.tokens.identify(&mut head.headers).inspect_err(|_| discard())?;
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
