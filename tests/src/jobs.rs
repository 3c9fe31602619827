//! Typical jobs, run against a provider that bills as vendors do.

use std::fmt::Debug;

use serde_json::{Value, json};

use crate::{Host, Output};
use crate::{Rig, Tokenizer, Vendor, Wire, answer_to, merge};

const LABELS: [&str; 4] = ["billing", "delivery", "login", "other"];

/// The sound model's choice.
pub fn label_of(prompt: &str) -> &'static str {
    LABELS[usize::from_str_radix(&answer_to(prompt)[..4], 16).unwrap() % LABELS.len()]
}

/// The number in a prompt of [`Workload::arguments`].
pub fn row_of(prompt: &str) -> usize {
    prompt.split([' ', ':']).nth(1).unwrap().parse().unwrap()
}

/// A vendor whose batched label is wrong where `is_harmed(row, batch size)`.
pub fn harming(is_harmed: impl Fn(usize, usize) -> bool + Send + Sync + 'static) -> (Rig, Vendor) {
    let vendor = Vendor::new(Tokenizer::Length, 1_024);
    let billing = vendor.clone();
    let rig = Rig::new(move |request| {
        billing.reply(request, |prompt| match label_of(prompt) {
            right if request.is_lone() || !is_harmed(row_of(prompt), request.tasks.len()) => {
                right.into()
            }
            "other" => "login".into(),
            _ => "other".into(),
        })
    });
    (rig.provider_config(Vendor::settings(Wire::OpenAi)), vendor)
}

/// Asserts what holds for nine jobs in ten or more. A job's draws are random, so it gets three tries.
#[track_caller]
pub fn assert_mostly<T: Debug>(job: impl Fn() -> T, holds: impl Fn(&T) -> bool) {
    let failed: Vec<T> = std::iter::repeat_with(job).take(3).take_while(|it| !holds(it)).collect();
    assert!(failed.len() < 3, "{failed:?}");
}

/// Whether a `row` is among an evenly spread `share` of all.
pub fn is_among(row: usize, share: f64) -> bool {
    (row as f64 * 1.618_033_988_75).fract() < share
}

/// Waits for a `job` of labels that has returned this `list`. Returns its last list, and how many answers are wrong.
#[track_caller]
pub fn labelled(host: &Host, job: &Value, list: &Value) -> (Value, usize) {
    let list = host.call("get_results", json!({"job_id": list["job_id"], "wait_ms": 45_000}));
    let prompts = job["prompts"].as_array().unwrap();
    assert_eq!(list["counts"]["done"], prompts.len(), "{}", list["counts"]);
    let is_wrong =
        |(task, prompt): &(&Value, &Value)| task["answer"] != label_of(prompt.as_str().unwrap());
    let wrong = host.all_tasks(&list).iter().zip(prompts).filter(is_wrong).count();
    (list, wrong)
}

/// The same for a job that is yet to be submitted.
#[track_caller]
pub fn label(rig: &Rig, job: &Value) -> (Value, usize) {
    let host = rig.batcher();
    labelled(&host, job, &host.call("submit_prompts", job.clone()))
}

/// Labels the prompts of `job` with `run`. Returns its output, and how many answers are wrong.
#[track_caller]
pub fn label_file(rig: &Rig, job: &Value, flags: &[&str]) -> (Output, usize) {
    rig.write("in.json", job["prompts"].to_string());
    let (system, choices) = (job["system"].as_str().unwrap(), LABELS.join(","));
    let output =
        rig.run_rows(&[&["in.json", "--system", system, "--choices", &choices], flags].concat());
    let is_wrong = |(task, prompt): &(&Value, &Value)| {
        task["status"] == "done" && task["answer"] != label_of(prompt.as_str().unwrap())
    };
    let wrong =
        output.json_lines().iter().zip(job["prompts"].as_array().unwrap()).filter(is_wrong).count();
    (output, wrong)
}

#[derive(Debug, Clone, Copy)]
pub enum Workload {
    /// Under a system text of so many tokens.
    Choices(usize),
    Schema(usize),
    FreeText(usize),
}

/// A job that has ended.
pub struct Billed {
    pub rig: Rig,
    pub vendor: Vendor,
    pub forecast: Value,
    pub list: Value,
}

impl Workload {
    /// The arguments of `submit_prompts` for so many tasks.
    pub fn arguments(self, tasks: usize) -> Value {
        let prompt = |n: usize| {
            format!("Ticket {n}: my order is late{}.", ", and I have asked before".repeat(n % 3))
        };
        let schema = json!({"type": "object", "required": ["team", "urgent"],
            "properties": {"team": {"enum": LABELS}, "urgent": {"type": "boolean"}}});
        let (shared, mut arguments) = match self {
            Self::Choices(shared) => (shared, json!({"choices": LABELS})),
            Self::Schema(shared) => (shared, json!({"schema": schema})),
            Self::FreeText(shared) => (shared, json!({})),
        };
        let rules = "Read each customer message with care, and follow the house rules. ";
        arguments["system"] = rules.repeat(shared)[..4 * shared].into();
        arguments["prompts"] = (0..tasks).map(prompt).collect();
        arguments
    }

    pub fn answer(self, prompt: &str) -> String {
        match self {
            Self::Choices(_) => label_of(prompt).into(),
            Self::Schema(_) => json!({"team": label_of(prompt), "urgent": false}).to_string(),
            Self::FreeText(_) => format!("Ask {}.", label_of(prompt)),
        }
    }

    /// A rig whose vendor answers this workload soundly.
    pub fn rig(self, wire: Wire, tokenizer: Tokenizer) -> (Rig, Vendor) {
        let vendor = Vendor::new(tokenizer, 1_024);
        let billing = vendor.clone();
        let rig = Rig::new(move |request| billing.reply(request, |prompt| self.answer(prompt)));
        (rig.provider_config(Vendor::settings(wire)), vendor)
    }

    /// Runs 1,000 tasks on a new store, with these `options`, and checks every answer.
    pub fn run(self, wire: Wire, tokenizer: Tokenizer, options: Value) -> Billed {
        let (rig, vendor) = self.rig(wire, tokenizer);
        let (host, mut arguments) = (rig.batcher(), self.arguments(1_000));
        merge(&mut arguments, options);
        let mut dry_run = arguments.clone();
        dry_run["dry_run"] = true.into();
        let forecast = host.call("submit_prompts", dry_run);
        let mut list = host.call("submit_prompts", arguments.clone());
        if list["pending"] != 0 {
            list = host.call("get_results", json!({"job_id": list["job_id"]}));
        }
        let prompts = arguments["prompts"].as_array().unwrap().iter();
        let expected: Vec<String> = prompts.map(|it| self.answer(it.as_str().unwrap())).collect();
        assert_eq!(crate::column(&host.all_tasks(&list), "answer"), expected);
        Billed { rig, vendor, forecast, list }
    }
}

impl Billed {
    /// A figure of the job's `savings`.
    #[track_caller]
    pub fn claimed(&self, name: &str) -> f64 {
        self.list["savings"][name].as_f64().unwrap_or_else(|| panic!("no {name} in {}", self.list))
    }
}
