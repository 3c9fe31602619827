//! The vendors' own APIs under `/v1`, for code that uses their SDKs.
//!
//! A call is read (`requests`), its `model` looked up (`models`), and made a task (`plan`). That runs
//! apart from the connection (`call`) and writes the reply (`replies`) into a `transcript`, which
//! an SDK's retry can read too (`retries`).

mod call;
mod errors;
pub mod models;
mod plan;
mod replies;
mod requests;
mod retries;

mod transcript;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use llm_batcher_base::api::Api;
use llm_batcher_mcp_kit::http::Admission;
use serde_json::{Value, json};

use self::call::Call;
pub use self::errors::ApiError;
use self::models::Target;
pub use self::plan::Plan;
pub use self::replies::Writer;
pub use self::requests::Request;
pub use self::retries::Retries;
use self::transcript::Transcript;
use super::{Client, relay};

/// Above the usual 5, so that a caller who waits goes before its company's bulk work.
const PRIORITY: u8 = 7;
/// How long a stream may be silent. Until the first time, a failure can still have its own status.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub(super) async fn answer(
    api: Api,
    client: Client,
    retries: Arc<Retries>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    match start(api, client, retries, &headers, &body) {
        Ok(reading) => reading.respond(keep_alive(&headers)).await,
        Err(error) => error.into_response(),
    }
}

/// Anthropic's count of a request's input. It costs nothing, so it stands in no queue.
pub(super) async fn count_tokens(
    client: Client,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Json<Value>, ApiError> {
    let (setup, mut request) = (&client.engine.setup, Request::parse(Api::Messages, &body)?);
    let Target { endpoint, group } = models::find(setup, &request.model)?;
    plan::guard_stored_objects(setup, &request)?;
    if let Some(system) = group.and_then(|group| setup.config.batching_for(Some(&group)).system) {
        request.default_system(system);
    }
    let tokens = client
        .engine
        .count_tokens(endpoint, plan::passed_headers(&headers), &request.take_body())
        .await;
    Ok(Json(json!({"input_tokens": tokens})))
}

fn start(
    api: Api,
    client: Client,
    retries: Arc<Retries>,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<transcript::Reading, ApiError> {
    let Client { engine, admission, interrupt, .. } = client;
    let retry = number(headers, "x-stainless-retry-count").map(|count| count as u32);
    let key = retries::key(engine.tenant(), api, body);
    if let Some(reading) = retries.rejoin(key, retry.unwrap_or(0), admission.follows_refusals()) {
        return Ok(reading);
    }
    let request = Request::parse(api, body)?;
    let priority = relay::priority(headers).map_err(ApiError::invalid)?.unwrap_or(PRIORITY);
    let mut plan = Plan::new(&engine.setup, request, headers)?;
    plan.submission.settings.priority = Some(priority);

    let (transcript, reading) = Transcript::open(api, plan.writer.streams, retry.unwrap_or(0));
    let entry = retries.add(key, transcript.clone());
    // SDKs never repeat a stream that has begun, and one begins before they would time out.
    let may_return = retry.is_some() && !plan.writer.streams;
    let call = Call { engine, interrupt, transcript, may_return };
    // A task of its own, which outlives the connection in order to cancel.
    tokio::spawn(async move {
        let _held: (Admission, _) = (admission, entry);
        call.run(plan).await;
    });
    Ok(reading)
}

fn keep_alive(headers: &HeaderMap) -> Duration {
    let timeouts = ["x-stainless-read-timeout", "x-stainless-timeout"];
    let seconds =
        timeouts.into_iter().find_map(|name| number(headers, name)).filter(|it| *it > 0.0);
    let often = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds / 3.0).ok());
    often.map_or(KEEP_ALIVE, |often| often.clamp(KEEP_ALIVE / 20, KEEP_ALIVE))
}

fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}
