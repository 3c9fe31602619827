//! MCP over Streamable HTTP.
//!
//! Each caller has an rmcp service of its own, so a session's ID means nothing to another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::header::ALLOW;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};
use axum::{Extension, Json};
use parking_lot::Mutex;
use rmcp::model::{ClientJsonRpcMessage, ClientRequest};
use rmcp::transport::streamable_http_server::session::SessionManager;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::Caller;
use super::body::{SHORT_BYTES, holding};
use super::interruptible::Interruptible;
use super::line::Lines;
use crate::stdio::{Line, Verdict, judge};
use crate::{Server, Tools};

/// Hosts sit idle overnight, and not all of them start a new session when told that theirs is gone.
const SESSION_IDLE: Duration = Duration::from_secs(7 * 24 * 3600);
/// For each caller. Few hosts end their sessions, so the one that was used longest ago makes room.
const MOST_SESSIONS: usize = 500;

/// The guarded route that serves each caller `tools_for` it. Once `interrupt` is cancelled, calls
/// reply with what they have.
pub fn mcp<T: Tools>(
    tools_for: impl Fn(&Caller) -> Arc<T> + Clone + Send + Sync + 'static,
    interrupt: CancellationToken,
) -> MethodRouter {
    let endpoints: Arc<Mutex<HashMap<Caller, Arc<Endpoint<T>>>>> = Arc::default();
    any(move |Extension(caller): Extension<Caller>, head: Parts, body: Bytes| {
        let mut endpoints = endpoints.lock();
        let endpoint = endpoints.entry(caller).or_insert_with_key(|caller| {
            Arc::new(Endpoint::new(Interruptible::new(tools_for(caller), interrupt)))
        });
        Arc::clone(endpoint).handle(head, body)
    })
}

struct Endpoint<T> {
    service: StreamableHttpService<Server<Interruptible<T>>, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
    last_used: Mutex<HashMap<Arc<str>, Instant>>,
    lines: Lines,
}

impl<T: Tools> Endpoint<T> {
    fn new(tools: Interruptible<T>) -> Self {
        let mut sessions = LocalSessionManager::default();
        sessions.session_config.keep_alive = Some(SESSION_IDLE);
        // The event that carries this hint has no data, which older clients fail to parse.
        sessions.session_config.sse_retry = None;
        // rmcp would keep every reply for a minute, delivered or not. `get_results` repeats any.
        sessions.session_config.completed_cache_ttl = Duration::ZERO;
        let config = StreamableHttpServerConfig::default()
            .with_sse_retry(None)
            // The guard has seen to these.
            .disable_allowed_hosts()
            .with_max_request_body_bytes(usize::MAX);
        let (server, sessions) = (Server(Arc::new(tools)), Arc::new(sessions));
        let service =
            StreamableHttpService::new(move || Ok(server.clone()), Arc::clone(&sessions), config);
        Self { service, sessions, last_used: Mutex::default(), lines: Lines::new() }
    }

    async fn handle(self: Arc<Self>, mut head: Parts, body: Bytes) -> Response {
        let is_long = body.len() > SHORT_BYTES;
        let body = match head.method {
            // We only ever answer, so a stream for other messages would just use up a connection.
            Method::GET if !head.headers.contains_key("last-event-id") => {
                let remedy = "this is an MCP endpoint; give its URL to an MCP client";
                let reply = super::refusal(StatusCode::METHOD_NOT_ALLOWED, "use_post", remedy);
                return ([(ALLOW, "POST, DELETE")], reply).into_response();
            }
            Method::POST if body.trim_ascii().is_empty() => {
                let remedy = "the body is empty; send one JSON-RPC message";
                return super::refusal(StatusCode::BAD_REQUEST, "invalid_request", remedy);
            }
            // The same leniency and the same errors as over stdio.
            Method::POST => match judge(Line::Whole(body.into())) {
                // A session keeps its greeting for as long as it lasts.
                Verdict::Pass(message) if is_long && is_greeting(&message) => {
                    let remedy = format!(
                        "`initialize` is longer than {SHORT_BYTES} bytes; shorten its \
                         `clientInfo` and `capabilities`"
                    );
                    return super::refusal(StatusCode::PAYLOAD_TOO_LARGE, "too_large", remedy);
                }
                Verdict::Pass(message) => serde_json::to_vec(&message).unwrap_or_default(),
                Verdict::Ignore => return StatusCode::ACCEPTED.into_response(),
                Verdict::Reject(rejection) => return rejected(rejection.replies().collect()),
            },
            _ => Vec::new(),
        };
        if let Some(session) = session_in(&head.headers) {
            self.last_used.lock().entry(session).and_modify(|used| *used = Instant::now());
        }
        let (line, hang_up) = self.lines.open(head.extensions.remove());
        head.extensions.insert(line);
        let reply = self.service.handle(Request::from_parts(head, Body::from(body))).await;
        if let Some(stale) = session_in(reply.headers()).and_then(|new| self.make_room_for(new)) {
            let _ = self.sessions.close_session(&stale).await;
        }
        reply.into_response().map(|body| holding(body, hang_up))
    }

    /// Returns the session that must end.
    fn make_room_for(&self, session: Arc<str>) -> Option<Arc<str>> {
        let mut last_used = self.last_used.lock();
        last_used.insert(session, Instant::now());
        if last_used.len() <= MOST_SESSIONS {
            return None;
        }
        let stalest = Arc::clone(last_used.iter().min_by_key(|(_, used)| **used)?.0);
        last_used.remove(&stalest);
        Some(stalest)
    }
}

fn session_in(headers: &HeaderMap) -> Option<Arc<str>> {
    Some(headers.get("mcp-session-id")?.to_str().ok()?.into())
}

fn is_greeting(message: &ClientJsonRpcMessage) -> bool {
    matches!(message, ClientJsonRpcMessage::Request(message)
        if matches!(message.request, ClientRequest::InitializeRequest(_)))
}

fn rejected(mut replies: Vec<Value>) -> Response {
    let body = if replies.len() == 1 { replies.remove(0) } else { replies.into() };
    (StatusCode::BAD_REQUEST, Json(body)).into_response()
}
