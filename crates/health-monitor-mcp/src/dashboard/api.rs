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

use crate::job_pages::JobFilter;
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
    #[serde(default)]
    failed: bool,
    #[serde(default)]
    search: String,
    #[serde(default)]
    page: u16,
    #[serde(skip)]
    has_token: bool,
}

impl Asked {
    fn scope(&self) -> Scope {
        Scope {
            company: self.company.clone(),
            timeframe: self.timeframe,
            has_token: self.has_token,
        }
    }

    fn json(&self, result: Result<impl Serialize, StoreError>) -> Response {
        result.map(Json).map_err(|error| self.unavailable(error)).into_response()
    }

    /// The error names files, so a token's holder does not get it.
    fn unavailable(&self, error: StoreError) -> Response {
        let message = match self.has_token {
            true => {
                "the monitor's store cannot be read; ask the operator to run `batcher-mcp check`"
                    .into()
            }
            false => error.to_string(),
        };
        refusal(StatusCode::SERVICE_UNAVAILABLE, "store_unavailable", message)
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
            (Some(own), _) => Ok(Self { company: Some(own.into()), has_token: true, ..asked }),
        }
    }
}

async fn metrics(State(monitor): Shared, asked: Asked) -> Response {
    asked.json(monitor.summarise(asked.scope(), None).await)
}

async fn health(State(monitor): Shared, asked: Asked) -> Response {
    asked.json(monitor.health(asked.scope()).await)
}

async fn history(State(monitor): Shared, asked: Asked) -> Response {
    asked.json(monitor.history(asked.scope(), asked.group.clone()).await)
}

async fn timeline(State(monitor): Shared, asked: Asked) -> Response {
    let expand = match asked.expand.as_deref().unwrap_or_default() {
        "true" => Expand::All,
        ids => Expand::Only(ids.rsplit(',').flat_map(str::parse).take(MOST_ITEMS).collect()),
    };
    asked.json(monitor.timeline(asked.scope(), asked.session.clone(), asked.before, expand).await)
}

async fn sessions(State(monitor): Shared, asked: Asked) -> Response {
    asked.json(monitor.sessions(asked.scope()).await.map(|sessions| json!({"sessions": sessions})))
}

async fn jobs(State(monitor): Shared, asked: Asked) -> Response {
    asked.json(
        monitor
            .jobs(
                asked.scope(),
                JobFilter { failed: asked.failed, search: asked.search.clone(), page: asked.page },
            )
            .await,
    )
}

async fn caller(Extension(caller): Extension<Caller>) -> Response {
    Json(json!({"company": caller.company()})).into_response()
}

async fn scrape(State(monitor): Shared, asked: Asked) -> Response {
    let text = |scrape: Scrape| ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], scrape.render());
    monitor
        .scrape(asked.scope())
        .await
        .map(text)
        .map_err(|error| asked.unavailable(error))
        .into_response()
}
