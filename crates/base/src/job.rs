//! A job's figures, as `jobs`, `list_jobs` and the monitor all show them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::config::Tier;
use crate::snapshot::Launch;
use crate::terminal::{dollars, printable, thousands};
use crate::time::Millis;

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSummary {
    pub job_id: String,
    pub company: String,
    pub group: Option<String>,
    /// Only for the monitor: that of the batcher which ended it.
    pub launch: Option<Launch>,
    /// Empty for a scheduled action.
    pub provider: String,
    /// Given if it was chosen in place of the provider's own.
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Tier::is_standard")]
    pub tier: Tier,
    pub state: JobState,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub provider_batches: Vec<BatchProgress>,
    /// It is paused at its cap on cost.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cap_reached: bool,
    /// It has failed tasks of a kind that can be asked again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub can_retry: bool,
    pub submitted_at: Millis,
    pub finished_at: Option<Millis>,
    pub total: u64,
    /// By status.
    pub counts: BTreeMap<String, u64>,
    /// Tasks that were answered in a batch of two or more.
    pub batched: u64,
    /// Of the tasks that are done or failed.
    pub avg_duration_ms: Millis,
    pub savings: Option<Savings>,
    pub audit: Option<Agreement>,
    /// What is known of its answers, and what checking cost, in a sentence.
    pub trust: Option<String>,
    pub guarantee: Option<GuaranteeView>,
    /// Given if it has `cheaper` or `learn`. Like examples, its labels are never sent to the monitor.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub plans: Vec<PlanFigures>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<LabelFigures>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scores: Vec<Score>,
    /// The commonest first. Expired tasks are among them.
    pub failures: Vec<Failures>,
    /// Why its last unfinished task waits. Like examples, it is never sent to the monitor.
    pub waiting_reason: Option<String>,
}

impl JobSummary {
    pub fn count(&self, status: &str) -> u64 {
        self.counts.get(status).copied().unwrap_or(0)
    }

    /// Its counts in words, as in `199 done, 1 failed`.
    pub fn outcome(&self) -> String {
        let counts =
            self.counts.iter().map(|(status, count)| format!("{} {status}", thousands(*count)));
        let mut counts: Vec<String> = counts.collect();
        counts.sort_by_key(|count| !count.ends_with("done"));
        counts.join(", ")
    }

    pub fn pending(&self) -> u64 {
        self.count("queued").saturating_add(self.count("running"))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    #[default]
    Running,
    Paused,
    Finished,
}

/// How some of a job's requests stand at a provider's Batch API.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchProgress {
    pub stage: BatchStage,
    /// The provider's ID and status.
    pub id: Option<String>,
    pub status: Option<String>,
    pub requests: u64,
    pub finished: u64,
    pub tasks: u64,
    /// Why calls about it are failing.
    pub trouble: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BatchStage {
    #[default]
    Preparing,
    AwaitingRoom,
    Creating,
    Running,
    Cancelling,
}

impl BatchProgress {
    /// Whether it goes on while no batcher runs.
    pub fn is_at_provider(&self) -> bool {
        matches!(self.stage, BatchStage::Running | BatchStage::Cancelling)
    }
}

impl fmt::Display for BatchProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [id, status] = [&self.id, &self.status].map(|text| text.as_deref().unwrap_or_default());
        let (finished, requests) = (thousands(self.finished), thousands(self.requests));
        match self.stage {
            BatchStage::Preparing => write!(f, "a batch is being prepared for the provider"),
            BatchStage::AwaitingRoom => write!(f, "a batch waits for room in the provider's queue"),
            BatchStage::Creating => {
                write!(f, "a batch has been sent, and the provider is yet to confirm it")
            }
            BatchStage::Running => {
                write!(
                    f,
                    "the provider's batch {id} is {}, with {finished} of {requests} requests finished",
                    status.replace('_', " ")
                )
            }
            BatchStage::Cancelling => {
                write!(
                    f,
                    "the provider's batch {id} is being cancelled, and what it has finished will be kept"
                )
            }
        }?;
        self.trouble.as_ref().map_or(Ok(()), |trouble| write!(f, "; but {trouble}"))
    }
}

/// The tasks of a job that have one cause for their lack of an answer.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failures {
    pub code: String,
    /// In the batcher's own words, so it quotes no prompt and no answer.
    pub cause: String,
    pub count: u64,
    /// The provider's state was to blame, and not the tasks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub of_provider: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<Example>,
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, code, cause, .. } = self;
        let how = if code == "expired" { code.clone() } else { format!("failed as `{code}`") };
        write!(f, "{} {how}: {cause}", thousands(*count))
    }
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Example {
    pub id: String,
    pub label: Option<String>,
    /// The start of its prompt, or of the item that is rendered into one.
    pub prompt: Option<String>,
    pub message: String,
}

/// How many answers equalled the user's own labels in a column.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub column: String,
    pub right: u64,
    pub scored: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    /// Batched answers that were compared with a lone one, and those that equalled it.
    pub checked: u64,
    pub agreed: u64,
    /// A one-sided 95% bound on the share of all the answers that equal asking alone.
    pub at_least: f64,
}

/// How a job stands with its guarantee.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GuaranteeView {
    pub target: f64,
    /// `testing`, `certified` or `alone`.
    pub status: String,
    pub batch_size: u32,
    /// What checking has taken, beyond the answers that were kept.
    pub test_requests: i64,
    pub test_tokens: i64,
    pub test_cost_usd: Option<f64>,
    pub message: String,
}

/// The tasks of a job that one plan has answered, and their part of its bill.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanFigures {
    /// The model's name, or `classifier`.
    pub answered_by: String,
    /// `alone` or `batched` for the job's own model, `cheaper`, `classifier` or `fallback`.
    pub method: String,
    pub tasks: u64,
    pub total_tokens: i64,
    pub tokens_saved: i64,
    pub estimated_cost_usd: Option<f64>,
    pub estimated_savings_usd: Option<f64>,
}

impl fmt::Display for PlanFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, tasks) = (printable(&self.answered_by, 60), thousands(self.tasks));
        match self.method.as_str() {
            "classifier" => write!(f, "{tasks} by the classifier"),
            "alone" => write!(f, "{tasks} by {name} alone, checks included"),
            "batched" => write!(f, "{tasks} by {name} in batches"),
            "fallback" => write!(f, "{tasks} by {name}, as a fallback"),
            _ => write!(f, "{tasks} by {name}"),
        }?;
        let tokens = |tokens: i64| format!("{} tokens", thousands(tokens.abs()));
        let cost = self.estimated_cost_usd.map_or_else(|| tokens(self.total_tokens), dollars);
        let (is_loss, saved) = match self.estimated_savings_usd {
            Some(usd) => (usd < 0.0, dollars(usd.abs())),
            None => (self.tokens_saved < 0, tokens(self.tokens_saved)),
        };
        write!(f, ": cost {cost}, {} {saved}", if is_loss { "lost" } else { "saved" })
    }
}

/// What is known of one label of a job that mixes plans.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LabelFigures {
    pub label: String,
    /// The tasks that have it, and those of them that the job's own model answered.
    pub tasks: u64,
    pub by_own_model: u64,
    /// Checks in which asking alone gave it, and a cheaper model or the classifier had answered otherwise.
    pub missed_in_checks: u64,
    /// A one-sided 95% bound on the same among their unchecked answers.
    pub missed_at_most: u64,
}

impl fmt::Display for LabelFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [tasks, own, found, most] =
            [self.tasks, self.by_own_model, self.missed_in_checks, self.missed_at_most]
                .map(thousands);
        write!(
            f,
            "`{}`: {tasks}, of which the job's own model gave {own}",
            printable(&self.label, 60)
        )?;
        match self.missed_at_most {
            0 => Ok(()),
            _ => write!(
                f,
                "; checks found {found} that others had missed, and at most {most} more are missed"
            ),
        }
    }
}

/// A bill, under the names of the monitor's metrics.
#[skip_serializing_none]
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Savings {
    pub requests_total: i64,
    pub requests_saved: i64,
    pub total_tokens: i64,
    pub tokens_saved_via_batching: i64,
    pub tokens_saved_via_classifier: Option<i64>,
    pub estimated_cost_usd: Option<f64>,
    pub estimated_savings_usd: Option<f64>,
    /// The discount of a cheaper tier, which is no part of the savings of batching.
    pub tier_savings_usd: Option<f64>,
    #[serde(flatten)]
    pub dedupe: Option<DedupeSavings>,
}

impl Savings {
    /// Those of two jobs that neither mix plans nor use `dedupe`.
    pub fn plus(self, more: Self) -> Self {
        let add = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
        Self {
            requests_total: self.requests_total + more.requests_total,
            requests_saved: self.requests_saved + more.requests_saved,
            total_tokens: self.total_tokens + more.total_tokens,
            tokens_saved_via_batching: self.tokens_saved_via_batching
                + more.tokens_saved_via_batching,
            estimated_cost_usd: self
                .estimated_cost_usd
                .zip(more.estimated_cost_usd)
                .map(|(a, b)| a + b),
            estimated_savings_usd: self
                .estimated_savings_usd
                .zip(more.estimated_savings_usd)
                .map(|(a, b)| a + b),
            tier_savings_usd: add(self.tier_savings_usd, more.tier_savings_usd),
            ..self
        }
    }
}

/// What was saved by not asking equal prompts again. It is no part of the savings of batching.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct DedupeSavings {
    pub deduplicated_tasks: i64,
    pub tokens_saved_via_dedupe: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dedupe_savings_usd: Option<f64>,
}
