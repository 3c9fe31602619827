//! The routes that hold data. Each takes [`Asked`], which is where a token fixes the company.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use llm_batcher_mcp_kit::http::{Caller, refusal};
use llm_batcher_store::StoreError;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::metrics::{Scope, Timeframe};
use crate::monitor::Monitor;
use crate::prometheus::{self, Scrape};
use crate::timeline::{Expand, MOST_ITEMS};

type Shared = State<Arc<Monitor>>;

pub fn routes(monitor: Arc<Monitor>) -> Router {
    Router::new()
        .route("/api/dashboard/metrics", get(metrics))
        .route("/api/dashboard/health", get(health))
        .route("/api/dashboard/history", get(history))
        .route("/api/dashboard/timeline", get(timeline))
        .route("/api/dashboard/sessions", get(sessions))
        .route("/api/dashboard/jobs", get(jobs))
        .route("/api/dashboard/caller", get(caller))
        .route("/metrics", get(scrape))
        .with_state(monitor)
}

/// The query of a request, with the company that the caller may see.
#[derive(Deserialize)]
struct Asked {
    company: Option<String>,
    timeframe: Option<Timeframe>,
    group: Option<String>,
    session: Option<String>,
    before: Option<i64>,
    /// `true`, or the IDs of items with commas between them.
    expand: Option<String>,
}

impl Asked {
    fn scope(&self) -> Scope {
        Scope { company: self.company.clone(), timeframe: self.timeframe }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Asked {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Response> {
        let caller = Extension::<Caller>::from_request_parts(parts, state).await;
        let Extension(caller) = caller.map_err(IntoResponse::into_response)?;
        let Query(asked) = Query::<Self>::try_from_uri(&parts.uri).map_err(|mistake| {
            refusal(StatusCode::BAD_REQUEST, "invalid_request", mistake.body_text())
        })?;
        match (caller.company(), asked.scope().company()) {
            (None, _) => Ok(asked),
            (Some(own), Some(named)) if named != own => {
                let remedy = format!("your token stands for `{own}`; leave `company` out");
                Err(refusal(StatusCode::FORBIDDEN, "forbidden", remedy))
            }
            // Further on, a blank name would mean every company.
            (Some(own), _) if own.trim().is_empty() => {
                let remedy = "your token's company has a blank name; name it in the configuration";
                Err(refusal(StatusCode::FORBIDDEN, "forbidden", remedy))
            }
            (Some(own), _) => Ok(Self { company: Some(own.into()), ..asked }),
        }
    }
}

async fn metrics(State(monitor): Shared, asked: Asked) -> Response {
    json(monitor.summarise(asked.scope(), None).await)
}

async fn health(State(monitor): Shared, asked: Asked) -> Response {
    json(monitor.health(asked.scope()).await)
}

async fn history(State(monitor): Shared, asked: Asked) -> Response {
    json(monitor.history(asked.scope(), asked.group).await)
}

async fn timeline(State(monitor): Shared, asked: Asked) -> Response {
    let expand = match asked.expand.as_deref().unwrap_or_default() {
        "true" => Expand::All,
        ids => Expand::Only(ids.rsplit(',').flat_map(str::parse).take(MOST_ITEMS).collect()),
    };
    json(monitor.timeline(asked.scope(), asked.session, asked.before, expand).await)
}

async fn sessions(State(monitor): Shared, asked: Asked) -> Response {
    json(monitor.sessions(asked.scope()).await.map(|sessions| json!({"sessions": sessions})))
}

async fn jobs(State(monitor): Shared, asked: Asked) -> Response {
    json(monitor.jobs(asked.scope()).await.map(|jobs| json!({"jobs": jobs})))
}

async fn caller(Extension(caller): Extension<Caller>) -> Response {
    Json(json!({"company": caller.company()})).into_response()
}

async fn scrape(State(monitor): Shared, asked: Asked) -> Response {
    let text = |scrape: Scrape| ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], scrape.render());
    monitor.scrape(asked.scope()).await.map(text).map_err(unavailable).into_response()
}

fn json(result: Result<impl Serialize, StoreError>) -> Response {
    result.map(Json).map_err(unavailable).into_response()
}

fn unavailable(error: StoreError) -> Response {
    refusal(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", error.to_string())
}
