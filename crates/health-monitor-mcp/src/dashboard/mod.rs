//! The dashboard: a page that is the same for everyone and holds no data, and the API it reads.

mod api;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::{self, CONTENT_TYPE};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use llm_batcher_mcp_kit::http::Listener;
use llm_batcher_mcp_kit::termination_requested;

use crate::monitor::Monitor;

const GRACE: Duration = Duration::from_secs(2);

/// Nothing inline and nothing from elsewhere. Trusted Types make the browser refuse any string as
/// markup, so that a slip in a script could not turn a company's name into an element.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/app.js", SCRIPT, include_str!("assets/app.js")),
    ("/chart.js", SCRIPT, include_str!("assets/chart.js")),
    ("/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/format.js", SCRIPT, include_str!("assets/format.js")),
    ("/jobs.js", SCRIPT, include_str!("assets/jobs.js")),
    ("/panels.js", SCRIPT, include_str!("assets/panels.js")),
    ("/timeline.js", SCRIPT, include_str!("assets/timeline.js")),
    ("/view.js", SCRIPT, include_str!("assets/view.js")),
];

/// Serves until a signal asks it to stop.
pub async fn serve(listener: Listener, monitor: Monitor) {
    let page = ASSETS.into_iter().fold(Router::new(), |page, (path, kind, text)| {
        page.route(path, get(([(CONTENT_TYPE, kind)], text)))
    });
    let [data, page] =
        [api::routes(Arc::new(monitor)), page].map(|routes| routes.layer(map_response(restrict)));
    listener.serve(data, page, termination_requested(), GRACE).await;
}

async fn restrict(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
