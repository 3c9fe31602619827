//! The batcher over HTTP: MCP at `/mcp`, the `llm-batch` protocol at `/llm/batch`, and `/health`.

mod credits;
mod llm_batch;
mod request;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use llm_batcher_core::internal::Engine;
use llm_batcher_mcp_kit::http::{self, Caller, Listener, refusal};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::turns::Turns;
use crate::service::Service;

/// For replies that the drain did not finish to say how far they got.
const TIME_TO_REPLY: Duration = Duration::from_millis(500);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves until `stop` resolves, and then for as much of `drain` as the open replies need.
pub async fn serve(
    listener: Listener,
    service: &Arc<Service>,
    stop: impl Future<Output = ()>,
    drain: Duration,
) {
    let interrupt = CancellationToken::new();
    let open = Router::new().route("/health", get(health)).with_state(Arc::clone(&service.engine));
    let stop = async {
        stop.await;
        let interrupt = interrupt.clone();
        tokio::spawn(async move {
            sleep(drain).await;
            interrupt.cancel();
        });
    };
    listener.serve(guarded(service, &interrupt), open, stop, drain + TIME_TO_REPLY).await;
}

fn guarded(service: &Arc<Service>, interrupt: &CancellationToken) -> Router {
    // The one place where a token becomes a company: routes see the service only through this.
    let service = Arc::clone(service);
    let service_for = move |caller: &Caller| match caller.company() {
        Some(company) => service.confined_to(company),
        None => Arc::clone(&service),
    };
    let mcp = http::mcp(service_for.clone(), interrupt.clone());
    let interrupt = interrupt.clone();
    let turns = Turns::default();
    let llm_batch = async move |Extension(caller), Extension(admission), body| {
        let engine = Arc::clone(&service_for(&caller).engine);
        llm_batch::answer(engine, body, admission, turns.of(caller), interrupt)
    };
    Router::new().route("/mcp", mcp).route("/llm/batch", post(llm_batch)).fallback(async || {
        let message = "nothing is served here; use /mcp, /llm/batch or /health";
        refusal(StatusCode::NOT_FOUND, "not_found", message)
    })
}

/// Anyone may ask, so the cause of a failure goes only to the log.
async fn health(State(engine): State<Arc<Engine>>) -> Response {
    match timeout(HEALTH_TIMEOUT, engine.ready()).await {
        Ok(Ok(())) => return Json(json!({"status": "ok"})).into_response(),
        Ok(Err(error)) => tracing::warn!("{error}"),
        Err(_) => tracing::warn!("the store does not answer; look for a stuck process or disk"),
    }
    let message = "the store cannot be used; the server's log says why";
    refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
}
