//! Reads a request's body, within bounds of size and time.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use llm_batcher_base::config::Limits;
use llm_batcher_base::json::{self, TooManyValues};
use tokio::time::{Instant, timeout, timeout_at};

use super::shares::{Claim, Shortage};

/// What has arrived earns more time, so that a large body can cross a slow line and a trickle
/// cannot hold a connection.
const SLOWEST_BYTES_PER_SECOND: f64 = 65_536.0;
/// A body up to this length needs no room reserved, so long ones never hold up an ordinary call.
pub const SHORT_BYTES: usize = 64 << 10;

pub struct Intake {
    max_bytes: usize,
    pub patience: Duration,
}

pub enum Mistake {
    TooLarge { limit: usize },
    TooManyValues(TooManyValues),
    TooSlow,
    Broken,
    NoRoom(Shortage),
}

impl Intake {
    pub fn new(limits: Limits) -> Self {
        let patience = Duration::from_millis(limits.request_timeout_ms.get().into());
        Self { max_bytes: limits.max_message_bytes.get(), patience }
    }

    pub async fn read(&self, mut body: Body, claim: &mut Claim<'_>) -> Result<Bytes, Mistake> {
        let outcome = self.collect(&mut body, claim).await;
        if let Err(Mistake::TooLarge { .. } | Mistake::NoRoom(_)) = outcome {
            self.discard(body);
        }
        let bytes = outcome?;
        json::check_values(&bytes).map_err(Mistake::TooManyValues)?;
        Ok(bytes)
    }

    async fn collect(&self, body: &mut Body, claim: &mut Claim<'_>) -> Result<Bytes, Mistake> {
        let mut deadline = Instant::now() + self.patience;
        let mut bytes = Vec::new();
        let mut reserved = false;
        loop {
            // The hint is what `Content-Length` still promises.
            let promised = body.size_hint();
            let length = promised.lower().saturating_add(bytes.len() as u64);
            if length > self.max_bytes as u64 {
                return Err(Mistake::TooLarge { limit: self.max_bytes });
            }
            if bytes.len() > SHORT_BYTES && !reserved {
                let room = promised.exact().map_or(self.max_bytes, |_| length as usize);
                let asked = Instant::now();
                claim.reserve(room).await.map_err(Mistake::NoRoom)?;
                reserved = true;
                // Growing by doubling could take twice the room.
                let _ = bytes.try_reserve_exact(room - bytes.len());
                // The wait was not the client's doing.
                deadline += asked.elapsed();
            }
            let next = timeout_at(deadline, body.frame()).await;
            let Some(frame) = next.map_err(|_| Mistake::TooSlow)? else { return Ok(bytes.into()) };
            if let Some(data) = frame.map_err(|_| Mistake::Broken)?.data_ref() {
                bytes.extend_from_slice(data);
                deadline += Duration::from_secs_f64(data.len() as f64 / SLOWEST_BYTES_PER_SECOND);
            }
        }
    }

    /// Reads on for a while. Closing a socket that has unread input resets it, and a client that
    /// is still sending would then never see why it was refused.
    pub fn discard(&self, mut body: Body) {
        if !body.is_end_stream() {
            let read_on = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(timeout(self.patience, read_on));
        }
    }
}

impl IntoResponse for Mistake {
    fn into_response(self) -> Response {
        match self {
            Self::TooLarge { limit } => super::refusal(
                StatusCode::PAYLOAD_TOO_LARGE,
                "too_large",
                format!(
                    "the request is longer than {limit} bytes; send less at a time, or raise \
                     limits.maxMessageBytes in the configuration"
                ),
            ),
            Self::TooManyValues(error) => {
                super::refusal(StatusCode::PAYLOAD_TOO_LARGE, "too_large", error.to_string())
            }
            Self::TooSlow => super::refusal(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                "the request's body came too slowly; send it again, or raise \
                 limits.requestTimeoutMs in the configuration",
            ),
            Self::Broken => super::refusal(
                StatusCode::BAD_REQUEST,
                "invalid_request",
                "the request's body broke off; send it again",
            ),
            Self::NoRoom(shortage) => shortage.into_response(),
        }
    }
}

/// `body`, which keeps `guard` until it has been sent or abandoned.
pub fn holding(body: Body, guard: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _held = &guard;
        error
    }))
}
