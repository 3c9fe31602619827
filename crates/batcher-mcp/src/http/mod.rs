//! The batcher over HTTP: MCP at `/mcp`, the vendors' APIs under `/v1`, the `llm-batch` protocol at
//! `/llm/batch`, and `/health`.

mod llm_batch;
mod relay;
pub mod v1;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::ExtensionRejection;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use llm_batcher_base::api::Api;
use llm_batcher_core::internal::Engine;
use llm_batcher_mcp_kit::http::{self, Admission, Caller, Listener, refusal};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::llm_batch::Turns;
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

/// The one place where a token becomes a company: routes see the service only through this.
#[derive(Clone)]
struct Services {
    whole: Arc<Service>,
    /// Confining copies the configuration, which is too slow to do for every call.
    confined: Arc<Mutex<HashMap<String, Arc<Service>>>>,
    interrupt: CancellationToken,
}

impl Services {
    fn of(&self, caller: &Caller) -> Arc<Service> {
        let Some(company) = caller.company() else { return Arc::clone(&self.whole) };
        let mut confined = self.confined.lock();
        Arc::clone(
            confined.entry(company.into()).or_insert_with(|| self.whole.confined_to(company)),
        )
    }
}

/// A caller that has passed the guard, and what it may use.
struct Client {
    caller: Caller,
    engine: Arc<Engine>,
    admission: Admission,
    /// Cancelled when the server can wait no longer.
    interrupt: CancellationToken,
}

impl FromRequestParts<Services> for Client {
    type Rejection = ExtensionRejection;

    async fn from_request_parts(
        head: &mut Parts,
        services: &Services,
    ) -> Result<Self, Self::Rejection> {
        let Extension(caller) = Extension::from_request_parts(head, services).await?;
        let Extension(admission) = Extension::from_request_parts(head, services).await?;
        let (engine, interrupt) =
            (Arc::clone(&services.of(&caller).engine), services.interrupt.clone());
        Ok(Self { caller, engine, admission, interrupt })
    }
}

fn guarded(service: &Arc<Service>, interrupt: &CancellationToken) -> Router {
    let services = Services {
        whole: Arc::clone(service),
        confined: Arc::default(),
        interrupt: interrupt.clone(),
    };
    let (turns, retries) = (Turns::default(), Arc::new(v1::Retries::default()));
    let llm_batch =
        async move |client, headers, body| llm_batch::answer(client, &turns, headers, body);
    let models = async |client: Client| v1::models::list(&client.engine.setup);
    let model =
        async |client: Client, Path::<String>(name)| v1::models::show(&client.engine.setup, &name);
    let mut routes = Router::new()
        .route("/llm/batch", post(llm_batch))
        .route("/v1/messages/count_tokens", post(v1::count_tokens))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model));
    for api in Api::ALL {
        let retries = Arc::clone(&retries);
        let answer = move |client, headers, body| v1::answer(api, client, retries, headers, body);
        routes = routes.route(&format!("/v1{}", api.path()), post(answer));
    }
    let routes = routes.method_not_allowed_fallback(async || {
        let message = "this route takes another method; use GET for /v1/models, and otherwise POST";
        refusal(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    });
    let routes = routes.with_state(services.clone());
    let mcp = http::mcp(move |caller: &Caller| services.of(caller), interrupt.clone());
    routes.route("/mcp", mcp).fallback(async || {
        let message = "nothing is served here; use /v1/chat/completions, /v1/responses, /v1/messages, \
                       /v1/embeddings, /v1/models, /mcp, /llm/batch or /health. OpenAI's SDKs take a \
                       base URL that ends in /v1, and Anthropic's one that does not";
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
