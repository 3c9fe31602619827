//! How a request is turned away, and the log of those that were.

use std::sync::{Arc, OnceLock};

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use llm_batcher_base::text::excerpt;
use serde_json::{Value, json};
use tracing::Level;

use super::Caller;
use super::connections::Connection;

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

/// Learns whose request it is, if the guard gets that far.
#[derive(Clone, Default)]
pub struct Visit(Arc<OnceLock<Caller>>);

impl Visit {
    pub fn note(&self, caller: &Caller) {
        self.0.get_or_init(|| caller.clone());
    }
}

/// Neither the query nor the reply is logged, since those could hold a key or quote a prompt.
pub async fn log(mut request: Request, next: Next) -> Response {
    if !tracing::enabled!(Level::INFO) {
        return next.run(request).await;
    }
    let (visit, method) = (Visit::default(), request.method().to_string());
    let path = excerpt(request.uri().path(), 100).into_owned();
    let from = request
        .extensions()
        .get::<Connection>()
        .and_then(Connection::peer)
        .map(|it| it.to_string());
    request.extensions_mut().insert(visit.clone());
    let reply = next.run(request).await;
    let (status, company) = (reply.status(), visit.0.get().and_then(Caller::company));
    if status.is_client_error() || status == StatusCode::SERVICE_UNAVAILABLE {
        tracing::info!(
            status = status.as_u16(),
            method,
            path,
            from,
            company,
            "caller refused: {status}"
        );
    }
    reply
}
