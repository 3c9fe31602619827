//! The monitor's MCP tools.

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_mcp_kit::{Arguments, Call, Effect, Refusal, Tool, Tools, tool};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::metrics::Scope;
use crate::monitor::Monitor;

const AGGREGATE: &str = "What batching has saved, for each company and in total: tasks, success \
    rate, requests and tokens used and saved, and cost where prices are known. Savings are \
    estimates against sending each task alone, and are negative where batching does not pay.";

impl Tools for Monitor {
    const NAME: &str = env!("CARGO_PKG_NAME");
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const INSTRUCTIONS: &str = "Reports on the prompts that batcher-mcp has answered. Call \
        aggregate_company_metrics to learn how many tokens, requests and dollars batching saved, \
        or how many tasks succeeded. It holds no prompts or answers: ask batcher-mcp for those.";

    /// `record_events` is left out: it is for the batcher, and a model could only falsify figures.
    fn list(&self) -> Vec<Tool> {
        vec![tool::<Scope>("aggregate_company_metrics", AGGREGATE, Effect::Reads)]
    }

    async fn call(&self, name: &str, arguments: Arguments, _: Call) -> Result<Value, Refusal> {
        match name {
            "aggregate_company_metrics" => Ok(json!(self.summarise(arguments.parse()?).await?)),
            "record_events" => record_events(self, arguments.parse()?).await,
            _ => Err(Refusal::unknown_tool(name)),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct RecordEvents {
    /// Read one by one: a refusal for one bad event would block the sender's outbox for ever.
    #[schemars(schema_with = "any_array")]
    events: Vec<Value>,
}

fn any_array(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array"})
}

async fn record_events(monitor: &Monitor, arguments: RecordEvents) -> Result<Value, Refusal> {
    let sent = arguments.events.len();
    let events = arguments.events.into_iter().flat_map(serde_json::from_value);
    let events: Vec<Event> = events.filter(is_plausible).collect();
    let (readable, skipped) = (events.len(), sent - events.len());
    if skipped > 0 {
        tracing::warn!(
            "skipped {skipped} unreadable events; use a monitor and a batcher of the same version"
        );
    }
    let recorded = monitor.record(events).await?;
    Ok(json!({"recorded": recorded, "duplicates": readable - recorded, "skipped": skipped}))
}

/// A sum that reached infinity could not be stored, and would spoil a total that is kept for good.
fn is_plausible(event: &Event) -> bool {
    let Fact::Request(request) = &event.fact else { return true };
    let amounts = [Some(request.tokens_saved), request.cost_usd, request.savings_usd];
    amounts.into_iter().flatten().all(|amount| amount.abs() < 1e15)
}
