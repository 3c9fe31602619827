//! What hosts are told of the tools.

use llm_batcher_mcp_kit::{Description, Effect, Tool, tool};

use super::{Nothing, SetState, jobs, results, schedules, submit};

type Fields = &'static [(&'static str, &'static str)];

const TASK: Fields = &[
    ("id", "string"),
    ("status", "string"),
    ("answer", "string"),
    ("error", "object"),
    ("waiting_reason", "string"),
];
const LIST: Fields = &[
    ("tasks", "array"),
    ("pending", "integer"),
    ("counts", "object"),
    ("savings", "object"),
    ("warnings", "array"),
    ("job_id", "string"),
    ("next_cursor", "string"),
];
/// A dry run has a number under `tasks`, and hosts take no union of types.
const LIST_OR_FORECAST: Fields = &[
    ("dry_run", "boolean"),
    ("pending", "integer"),
    ("counts", "object"),
    ("savings", "object"),
    ("warnings", "array"),
    ("job_id", "string"),
    ("next_cursor", "string"),
];

pub fn all() -> Vec<Tool> {
    vec![
        tool::<submit::PromptsArgs>(Description {
            name: "submit_prompts",
            title: "Ask many questions",
            text: "Ask an LLM many independent questions at once, up to ten to a request, and wait for \
             the answers. Give `prompts`, or a `template` with one of `items`, `items_file` or \
             `files`. Over 100 tasks, returns counts and a `next_cursor` in place of the answers.",
            effect: Effect::Spends,
            result: LIST_OR_FORECAST,
        }),
        tool::<submit::PromptArgs>(Description {
            name: "submit_prompt",
            title: "Ask one question",
            text: "Ask an LLM one question. With `group` it returns at once and the task waits to share \
             a request; call flush_group after the last one. Without, it waits for the answer. \
             For several questions use submit_prompts.",
            effect: Effect::Spends,
            result: TASK,
        }),
        tool::<results::Flush>(Description {
            name: "flush_group",
            title: "Send a group now",
            text: "Send a group's waiting tasks now, wait, and return the group's recent tasks with their answers.",
            effect: Effect::Spends,
            result: LIST,
        }),
        tool::<results::Get>(Description {
            name: "get_results",
            title: "Read answers",
            text: "Read tasks and answers by `ids`, `job_id`, `group`, `label` or `cursor`, waiting for \
             unfinished ones. Can be repeated, and spends nothing unless it resumes tasks.",
            effect: Effect::Spends,
            result: LIST,
        }),
        tool::<results::Selection>(Description {
            name: "cancel_tasks",
            title: "Cancel tasks",
            text: "Cancel unfinished tasks by `ids`, `job_id` or `group`.",
            effect: Effect::Cancels,
            result: &[("cancelled", "integer")],
        }),
        tool::<jobs::List>(Description {
            name: "list_jobs",
            title: "List jobs",
            text: "List recent and running jobs, with counts, cost and failures by cause.",
            effect: Effect::Reads,
            result: &[("jobs", "array"), ("omitted", "integer")],
        }),
        tool::<jobs::Retry>(Description {
            name: "retry_job",
            title: "Retry failed tasks",
            text: "Ask only a job's failed tasks again, and wait.",
            effect: Effect::Spends,
            result: &[
                ("job_id", "string"),
                ("counts", "object"),
                ("retried", "integer"),
                ("pending", "integer"),
            ],
        }),
        tool::<SetState>(Description {
            name: "set_state",
            title: "Set a value for templates",
            text: "Store a value that templates read as `state.KEY` when they are sent, so that queued prompts stay fresh.",
            effect: Effect::Replaces,
            result: &[("key", "string")],
        }),
        tool::<Nothing>(Description {
            name: "get_status",
            title: "Show the queue",
            text: "Show queues, why they wait, rate-limit credits, budgets, schedules, savings, and the `roots`: the folders that tools may use.",
            effect: Effect::Reads,
            result: &[
                ("pending", "integer"),
                ("queues", "array"),
                ("providers", "array"),
                ("roots", "array"),
                ("savings", "object"),
            ],
        }),
        tool::<schedules::Run>(Description {
            name: "run_scheduled_task",
            title: "Run a scheduled task",
            text: "Run a scheduled task now, and return its task. To read past runs, call get_results with its ID as `label`.",
            effect: Effect::Spends,
            result: TASK,
        }),
    ]
}
