//! The names that a call can give as its `model`.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use llm_batcher_base::text::excerpt;
use llm_batcher_core::internal::{Endpoint, Setup};
use serde_json::{Value, json};

use super::errors::ApiError;

pub struct Target<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub group: Option<String>,
}

/// A provider comes before a group of the same name, so that nothing is merged unasked.
pub fn find<'a>(setup: &'a Setup, name: &str) -> Result<Target<'a>, ApiError> {
    let (endpoints, config) = (&setup.endpoints, &setup.config);
    let alone = |endpoint| Target { endpoint, group: None };
    if endpoints.all().any(|(provider, _)| provider == name) {
        return Ok(alone(endpoints.get(Some(name))?));
    }
    let with_model = endpoints.usable().filter(|it| it.model == name && !name.is_empty());
    if let Some(endpoint) = with_model.min_by_key(|it| it.name != "default") {
        return Ok(alone(endpoint));
    }
    // By an alias; or it cannot be used, and its own error says why.
    let mut providers = config.providers.iter();
    if let Some((provider, _)) = providers
        .find(|(_, it)| it.model.as_deref() == Some(name) || it.aliases.iter().any(|it| it == name))
    {
        return Ok(alone(endpoints.get(Some(provider))?));
    }
    if config.groups.contains_key(name) {
        let endpoint = endpoints.get(config.batching_for(Some(name)).provider.as_deref())?;
        return Ok(Target { endpoint, group: Some(name.into()) });
    }
    Err(unknown(setup, name))
}

/// The names that send a call alone, and those of groups.
fn names(setup: &Setup) -> [Vec<&str>; 2] {
    let providers = setup.endpoints.all().map(|(name, _)| name.as_str());
    let models = setup.endpoints.usable().map(|endpoint| endpoint.model.as_str());
    let aliases = setup.config.providers.values().flat_map(|it| &it.aliases).map(String::as_str);
    let mut alone: Vec<&str> =
        providers.chain(models).chain(aliases).filter(|name| !name.is_empty()).collect();
    alone.sort_unstable();
    alone.dedup();
    let groups = setup.config.groups.keys().map(String::as_str);
    let groups = groups.filter(|name| !alone.contains(name)).collect();
    [alone, groups]
}

fn unknown(setup: &Setup, name: &str) -> ApiError {
    let remedy = match names(setup) {
        [alone, _] if alone.is_empty() => {
            setup.endpoints.get(None).err().map(|error| error.to_string()).unwrap_or_default()
        }
        [alone, groups] if groups.is_empty() => format!(
            "use one of: {}. To batch calls, add a name under `groups` in the configuration",
            alone.join(", ")
        ),
        [alone, groups] => format!(
            "to send a call alone, use one of: {}. To batch calls, use one of: {}",
            alone.join(", "),
            groups.join(", ")
        ),
    };
    let message = format!("the model `{}` is not served here; {remedy}", excerpt(name, 80));
    ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
}

/// With the fields of both vendors.
fn describe(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "llm-batcher",
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"})
}

pub fn list(setup: &Setup) -> Response {
    let names = names(setup).concat();
    let data: Vec<Value> = names.iter().map(|name| describe(name)).collect();
    let list = json!({"object": "list", "data": data,
        "has_more": false, "first_id": names.first(), "last_id": names.last()});
    Json(list).into_response()
}

pub fn show(setup: &Setup, name: &str) -> Response {
    match names(setup).concat().contains(&name) {
        true => Json(describe(name)).into_response(),
        false => unknown(setup, name).into_response(),
    }
}
