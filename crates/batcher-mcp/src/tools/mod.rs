//! The batcher's MCP tools.

mod jobs;
mod results;
mod schedules;
mod sources;
mod submit;
mod wait;

use std::time::Duration;

use llm_batcher_mcp_kit::{Arguments, Call, Effect, Refusal, Tool, Tools, tool};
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

    fn list(&self) -> Vec<Tool> {
        vec![
            tool::<submit::Many>(
                "submit_prompts",
                "Ask an LLM many independent questions at once, about ten to a request, and wait for \
                 the answers. Give `prompts`, or a `template` with one of `items`, `items_file` or \
                 `files`. Over 100 tasks, returns counts and a `next_cursor` in place of the answers.",
                Effect::Spends,
            ),
            tool::<submit::One>(
                "submit_prompt",
                "Ask an LLM one question. With `group` it returns at once and the task waits to share \
                 a request; call flush_group after the last one. Without, it waits for the answer. \
                 For several questions use submit_prompts.",
                Effect::Spends,
            ),
            tool::<results::Flush>(
                "flush_group",
                "Send a group's waiting tasks now, wait, and return the group's recent tasks with their answers.",
                Effect::Spends,
            ),
            tool::<results::Get>(
                "get_results",
                "Read tasks and answers by `ids`, `job_id`, `group`, `label` or `cursor`, waiting for \
                 unfinished ones. Can be repeated, and spends nothing unless it resumes tasks.",
                Effect::Writes,
            ),
            tool::<results::Selection>(
                "cancel_tasks",
                "Cancel unfinished tasks by `ids`, `job_id` or `group`.",
                Effect::Cancels,
            ),
            tool::<jobs::List>(
                "list_jobs",
                "List recent and running jobs, with counts, cost and failures by cause.",
                Effect::Reads,
            ),
            tool::<jobs::Retry>(
                "retry_job",
                "Ask only a job's failed tasks again, and wait.",
                Effect::Spends,
            ),
            tool::<SetState>(
                "set_state",
                "Store a value that templates read as `state.KEY` when they are sent, so that queued prompts stay fresh.",
                Effect::Writes,
            ),
            tool::<Nothing>(
                "get_status",
                "Show queues, why they wait, rate-limit credits, budgets, schedules and savings so far.",
                Effect::Reads,
            ),
            tool::<schedules::Run>(
                "run_scheduled_task",
                "Run a scheduled task now, and return its task. To read past runs, call get_results with its ID as `label`.",
                Effect::Spends,
            ),
        ]
    }

    async fn call(&self, name: &str, arguments: Arguments, call: Call) -> Reply {
        let entry = Entry::begin(&self.engine, name, &arguments);
        let reply = self.carry_out(name, arguments, call).await;
        self.monitor.journal.add(entry, &reply);
        reply
    }
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct SetState {
    key: String,
    /// Leave it out to delete the key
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
