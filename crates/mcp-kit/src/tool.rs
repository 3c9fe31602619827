//! How a tool is described to hosts.

use std::sync::Arc;

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde_json::json;

use crate::schema;

pub struct Description {
    pub name: &'static str,
    /// For people.
    pub title: &'static str,
    /// For the host's model.
    pub text: &'static str,
    pub effect: Effect,
    /// The main fields of its result, by name and JSON type. Clients refuse a result that breaks its schema, so
    /// none is required and others may come.
    pub result: &'static [(&'static str, &'static str)],
}

/// What calling a tool does. Hosts decide from this whether to ask first or run calls together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing and spends nothing.
    Reads,
    /// Adds to what the server keeps.
    Writes,
    /// Overwrites or deletes a value.
    Replaces,
    /// May send requests to a provider, which cost money.
    Spends,
    /// Ends work for good.
    Cancels,
}

/// A tool whose arguments are the fields of `A`, documented by their doc comments.
pub fn tool<A: JsonSchema>(Description { name, title, text, effect, result }: Description) -> Tool {
    let annotations = ToolAnnotations::with_title(title)
        .read_only(effect == Effect::Reads)
        .destructive(matches!(effect, Effect::Replaces | Effect::Cancels))
        // Cancelling a group again would end the tasks that have joined it since.
        .idempotent(matches!(effect, Effect::Reads | Effect::Replaces))
        .open_world(effect == Effect::Spends);
    let fields = result.iter().map(|(name, kind)| (*name, json!({"type": kind}))).collect();
    let output =
        JsonObject::from_iter([("type".into(), "object".into()), ("properties".into(), fields)]);
    Tool::new(name, text, schema::published::<A>())
        .with_title(title)
        .with_annotations(annotations)
        .with_raw_output_schema(Arc::new(output))
}
