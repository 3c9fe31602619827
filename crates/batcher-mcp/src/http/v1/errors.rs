//! Failures, with the statuses and headers that make an SDK do the right thing.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use llm_batcher_base::time::{DAY, MINUTE, Millis, SECOND, now};
use llm_batcher_core::internal::Refusal;
use llm_batcher_core::{Error, TaskError};
use llm_batcher_mcp_kit::http::error_body;
use serde_json::Value;

use super::requests::Mistake;
use crate::http::relay;

#[derive(Debug, Clone)]
pub struct ApiError {
    status: StatusCode,
    pub body: Box<Value>,
    retry_after: Option<Millis>,
    /// SDKs would repeat every 429 and 5xx, on top of the attempts that were made here.
    should_retry: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &str, message: impl AsRef<str>) -> Self {
        let body = error_body(status, code, message.as_ref()).into();
        Self { status, body, retry_after: None, should_retry: false }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn unavailable(message: impl AsRef<str>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message).retry_after(SECOND)
    }

    /// Names the field that is at fault.
    pub fn about(mut self, field: &str) -> Self {
        self.body["error"]["param"] = field.into();
        self
    }

    pub fn retry_after(self, span: Millis) -> Self {
        Self { retry_after: Some(span), should_retry: span <= MINUTE, ..self }
    }

    /// Of a task that has failed, and whose last request met this `refusal`.
    pub fn of_task(TaskError { code, message, .. }: &TaskError, refusal: Option<&Refusal>) -> Self {
        let error = |status| Self::new(status, code, message);
        let too_many = || error(StatusCode::TOO_MANY_REQUESTS);
        match (code.as_str(), refusal) {
            (_, Some(Refusal::Invalid { status, error })) => Self::relayed(*status, error, code),
            // The task has been refused for minutes, so an SDK's few seconds more would not help.
            ("rate_limited", Some(Refusal::Throttled { delay: Some(delay) })) => {
                Self { should_retry: false, ..too_many().retry_after(*delay) }
            }
            ("rate_limited", _) => Self { should_retry: false, ..too_many().retry_after(MINUTE) },
            ("budget_exceeded", _) => too_many().retry_after(DAY - now() % DAY),
            ("quota_exhausted", _) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, "insufficient_quota", message)
            }
            ("too_large", _) => {
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
            }
            ("internal_error", _) => error(StatusCode::INTERNAL_SERVER_ERROR),
            (code, _) if relay::is_retryable(code) => {
                error(StatusCode::SERVICE_UNAVAILABLE).retry_after(SECOND)
            }
            // Also for a key that the provider refuses: a 401 would blame the caller's token.
            _ => error(StatusCode::BAD_GATEWAY),
        }
    }

    /// The provider's own `error`, with any field filled in that the caller's SDK would miss.
    fn relayed(status: u16, error: &Value, code: &str) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
        let words = error.as_str().map_or_else(|| error.to_string(), String::from);
        let mut relayed = Self::new(status, code, words);
        for (name, value) in error.as_object().into_iter().flatten() {
            relayed.body["error"][name] = value.clone();
        }
        relayed
    }
}

impl From<Mistake> for ApiError {
    fn from(Mistake { field, problem }: Mistake) -> Self {
        match field {
            Some(field) => Self::invalid(format!("`{field}` {problem}")).about(field),
            None => Self::invalid(problem),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Argument { name, .. } => Self::invalid(message).about(name),
            Error::Setup(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "setup", message),
            _ => Self::unavailable(message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body)).into_response();
        let headers = response.headers_mut();
        let should_retry = if self.should_retry { "true" } else { "false" };
        headers.insert("x-should-retry", HeaderValue::from_static(should_retry));
        if let Some(span) = self.retry_after {
            headers.insert(RETRY_AFTER, ((span + SECOND - 1) / SECOND).max(1).into());
        }
        response
    }
}
