//! The batcher's MCP tools.

mod awaited;
mod descriptions;
mod jobs;
mod origin;
mod report;
mod results;
mod schedules;
mod sources;
mod submit;
mod tickets;
mod wait;

use std::time::Duration;

use llm_batcher_mcp_kit::{Arguments, Call, Refusal, Task, Tool, Tools};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::input::options::non_empty;
use crate::monitor::Entry;
use crate::schedule::Overview;
use crate::service::Service;

/// Longer than a writer takes to notice that it is blocked.
const WRITE_PROBE: Duration = Duration::from_millis(500);

type Reply = Result<Value, Refusal>;

impl Tools for Service {
    const NAME: &str = "batcher-mcp";
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const INSTRUCTIONS: &str = "Sends many small LLM prompts as few requests, within the provider's \
        rate limits, and returns each one's answer.\n\
        - Several prompts, rows or files at once: one submit_prompts call. Put the instructions \
        they share in `system`, and use `choices` for labels or yes/no.\n\
        - Prompts that come up one by one: submit_prompt with the same `group` each time (it \
        returns at once), then flush_group for all the answers.\n\
        - A result with `pending` above 0 or a `next_cursor`: continue with get_results. Never \
        submit again; that pays twice.\n\
        - A large job: try `dry_run` first, and read back only what you need with get_results' \
        `answer` filter or `output_file`.";

    const HAS_TASKS: bool = true;

    fn list(&self) -> Vec<Tool> {
        descriptions::all()
    }

    async fn call(&self, name: &str, arguments: Arguments, call: Call) -> Reply {
        let entry = Entry::begin(&self.engine, name, &arguments);
        let reply = self.carry_out(name, arguments, call).await;
        self.monitor.journal.add(entry, &reply);
        reply
    }

    async fn task(&self, id: &str, cancel: bool) -> Result<Task, Refusal> {
        tickets::look_up(&self.engine, id, cancel).await
    }
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct SetState {
    key: String,
    /// Leave it out to delete the key
    #[schemars(extend("minProperties" = 0))]
    value: Option<Value>,
    company: Option<String>,
}

impl Service {
    async fn carry_out(&self, name: &str, arguments: Arguments, call: Call) -> Reply {
        let engine = &self.engine;
        match name {
            "submit_prompt" => submit::submit_prompt(engine, arguments.parse()?, &call).await,
            "submit_prompts" => submit::submit_prompts(engine, arguments.parse()?, &call).await,
            "flush_group" => results::flush(engine, arguments.parse()?, &call).await,
            "get_results" => results::get(engine, arguments.parse()?, &call).await,
            "cancel_tasks" => results::cancel(engine, arguments.parse()?).await,
            "list_jobs" => jobs::list(engine, arguments.parse()?).await,
            "retry_job" => jobs::retry(engine, arguments.parse()?, &call).await,
            "set_state" => self.set_state(arguments.parse()?).await,
            "get_status" => self.status(arguments.parse()?).await,
            "run_scheduled_task" => schedules::run(self, arguments.parse()?, &call).await,
            _ => Err(Refusal::unknown_tool(name)),
        }
    }

    async fn set_state(&self, SetState { key, value, company }: SetState) -> Reply {
        self.engine
            .set_state(self.engine.company(non_empty(&company))?, key.clone(), value)
            .await?;
        Ok(json!({"key": key}))
    }

    async fn status(&self, Nothing {}: Nothing) -> Reply {
        // A try at writing, so that the status can tell what blocks that.
        let _ = tokio::time::timeout(WRITE_PROBE, self.engine.ready()).await;
        let queue = self.engine.status(None).await?;
        let mut status = serde_json::to_value(&queue)?;
        status["roots"] = self.engine.setup.roots.names().into();
        status["monitor"] = serde_json::to_value(self.monitor.state())?;
        let Overview { schedules, mut warnings } = self.schedules().await?;
        status["schedules"] = serde_json::to_value(schedules)?;
        let endpoints = &self.engine.setup.endpoints;
        if endpoints.all().next().is_none() {
            warnings.extend(endpoints.get(None).err().map(|error| error.to_string()));
        }
        warnings.extend(queue.store_warnings);
        if !warnings.is_empty() {
            let of_companies = queue.warnings.iter().map(|warning| json!(warning));
            status["warnings"] =
                warnings.into_iter().map(Value::from).chain(of_companies).collect();
        }
        Ok(status)
    }
}
