//! The monitor's MCP tools.

use llm_batcher_base::event::{Event, Fact};
use llm_batcher_base::time::now;
use llm_batcher_mcp_kit::{Arguments, Call, Description, Effect, Refusal, Tool, Tools, tool};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::metrics::Scope;
use crate::monitor::Monitor;
use crate::timeline::{DEFAULT, Expand, Status, Step, Update};

const AGGREGATE: Description = Description {
    name: "aggregate_company_metrics",
    title: "Show savings",
    text: "What batching has saved, for each company and in total: tasks, success \
        rate, requests and tokens used and saved, and cost where prices are known. Savings are \
        estimates against sending each task alone, and are negative where batching does not pay.",
    effect: Effect::Reads,
    result: &[("companies", "array"), ("total", "object")],
};
const HEALTH: Description = Description {
    name: "get_health_report",
    title: "Check health",
    text: "Whether anything is wrong: `alerts` with remedies, queues, credits, budgets \
        and schedules as they stand now; and over the timeframe, queue wait and latency percentiles, \
        batch fill, retries, and error and throttle rates (0 to 100).",
    effect: Effect::Reads,
    result: &[
        ("status", "string"),
        ("alerts", "array"),
        ("queues", "array"),
        ("providers", "array"),
    ],
};
const RECORD: Description = Description {
    name: "record_tool_call",
    title: "Record a tool call",
    text: "Add a tool call to a session's timeline. The same `call_id` again updates \
        that call. The batcher's own calls are recorded without this.",
    effect: Effect::Writes,
    result: &[("recorded", "boolean")],
};
const TIMELINE: Description = Description {
    name: "get_timeline",
    title: "Show a timeline",
    text: "A session's latest tool calls, oldest first, with each run of reads or \
        searches collapsed into one item that counts its failures. Also lists the recent sessions.",
    effect: Effect::Reads,
    result: &[("items", "array"), ("next_before", "integer"), ("sessions", "array")],
};

impl Tools for Monitor {
    const NAME: &str = env!("CARGO_PKG_NAME");
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const INSTRUCTIONS: &str = "Reports on the prompts that batcher-mcp has answered. Call \
        aggregate_company_metrics to learn how many tokens, requests and dollars batching saved, \
        or how many tasks succeeded; get_health_report when work is slow, stuck or failing; and \
        get_timeline to see what an agent has been doing. It holds no prompts or answers: ask \
        batcher-mcp for those.";

    /// `record_events` is left out: it is for the batcher, and a model could only falsify figures.
    fn list(&self) -> Vec<Tool> {
        vec![
            tool::<Scope>(AGGREGATE),
            tool::<Scope>(HEALTH),
            tool::<RecordToolCall>(RECORD),
            tool::<GetTimeline>(TIMELINE),
        ]
    }

    async fn call(&self, name: &str, arguments: Arguments, _: Call) -> Result<Value, Refusal> {
        match name {
            "aggregate_company_metrics" => {
                Ok(json!(self.summarise(arguments.parse()?, None).await?))
            }
            "get_health_report" => Ok(json!(self.health(arguments.parse()?).await?)),
            "record_tool_call" => record_tool_call(self, arguments.parse()?).await,
            "get_timeline" => get_timeline(self, arguments.parse()?).await,
            "record_events" => record_events(self, arguments.parse()?).await,
            _ => Err(Refusal::unknown_tool(name)),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct RecordToolCall {
    /// Names the timeline, such as one conversation's
    session: Option<String>,
    /// The tool's name, such as ReadFile
    tool: String,
    /// What the call was about, in a line
    summary: Option<String>,
    /// By default, ok
    status: Option<Status>,
    call_id: Option<String>,
    /// Whose token may see it on the dashboard
    company: Option<String>,
}

async fn record_tool_call(monitor: &Monitor, call: RecordToolCall) -> Result<Value, Refusal> {
    let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    let blank = || Refusal::new("`tool` is blank; give the name of the tool that was called");
    let update = Update {
        call_id: given(call.call_id),
        tool: Some(given(Some(call.tool)).ok_or_else(blank)?),
        summary: given(call.summary),
        status: Some(call.status.unwrap_or(Status::Ok)),
        at: now(),
        duration_ms: None,
    };
    let [company, session] =
        [call.company, call.session].map(|name| given(name).unwrap_or(DEFAULT.into()));
    monitor.append(company, vec![(session, Step::Call(update))]).await?;
    Ok(json!({"recorded": true}))
}

#[derive(Deserialize, JsonSchema)]
struct GetTimeline {
    /// By default, the most recent one
    session: Option<String>,
    /// Also list the calls of each collapsed item
    expand: Option<bool>,
    /// A result's `next_before`, for the earlier items
    #[schemars(range(min = 1))]
    before: Option<i64>,
    /// Only this company's calls
    company: Option<String>,
}

async fn get_timeline(monitor: &Monitor, asked: GetTimeline) -> Result<Value, Refusal> {
    let expand = if asked.expand == Some(true) { Expand::All } else { Expand::Only(Vec::new()) };
    let scope = Scope { company: asked.company, ..Scope::default() };
    Ok(json!(monitor.timeline(scope, asked.session, asked.before, expand).await?))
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
    let amounts = [
        Some(request.tokens_saved),
        request.cost_usd,
        request.savings_usd,
        request.tier_savings_usd,
    ];
    amounts.into_iter().flatten().all(|amount| amount.abs() < 1e15)
}
