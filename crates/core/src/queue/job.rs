//! A job: the tasks of one submission, which have consecutive IDs.

use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::event;
use llm_batcher_base::text::Encoding;
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::{EnumString, IntoStaticStr};

use super::job_health::{JobHealth, Stop};
use super::selection::{Selection, Stage};
use super::split::{Split, share_of};
use super::task::{Ending, State, Status, Task};
use super::{AccountId, JobId, LaneId, ProcessId, TaskId};
use crate::consolidation::quotes;
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::agreement::Checks;
use crate::policy::selector::Check;
use crate::policy::selector::{Answerer, Plan};
use crate::spec::Spec;

/// How a job's inputs become prompts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PromptSource {
    /// Each input is a prompt.
    Prompts,
    /// Each input is an `item` as JSON, or empty for none.
    Template { source: String, vars: Value },
    /// Each input is the path of a file, which is read when the template is rendered.
    Files {
        source: String,
        vars: Value,
        /// The name of the encoding of texts that are not Unicode.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        encoding: Option<String>,
    },
    /// The submitter holds a closure.
    Closure,
}

impl PromptSource {
    pub fn template(&self) -> Option<&str> {
        match self {
            Self::Template { source, .. } | Self::Files { source, .. } => Some(source),
            Self::Prompts | Self::Closure => None,
        }
    }

    pub fn encoding(&self) -> Option<&'static Encoding> {
        let Self::Files { encoding: Some(name), .. } = self else { return None };
        Encoding::for_label(name.as_bytes())
    }

    /// The passages that it may add to every row.
    pub fn boilerplate(&self) -> Vec<String> {
        match self {
            Self::Template { source, vars } | Self::Files { source, vars, .. } => {
                quotes::boilerplate(source, vars)
            }
            Self::Prompts | Self::Closure => Vec::new(),
        }
    }

    /// A template has no way to `file()` but by that word.
    pub fn may_read_files(&self) -> bool {
        match self {
            Self::Template { source, .. } => source
                .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                .any(|word| word == "file"),
            Self::Files { .. } => true,
            Self::Prompts | Self::Closure => false,
        }
    }
}

/// Who may carry out a job's tasks, and what becomes of them when their submitter has gone.
#[derive(Debug, Clone, Copy, Default, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Ownership {
    /// Any process on the route may send them. In time they are parked.
    #[default]
    Shared,
    /// Only the submitter can, having the closure or the listener. They fail.
    Attended,
    /// Only the submitter may, and nobody else wants them. They are cancelled.
    Private,
    /// Only the submitter may, a command that someone is watching. They are parked at once, and shared.
    Foreground,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub id: JobId,
    /// The name that callers know it by.
    pub key: String,
    pub company: String,
    pub group: Option<String>,
    /// The hash of its spec, who pays, and its lane. A scheduled action has none of them.
    pub spec: Option<String>,
    pub account: Option<AccountId>,
    pub lane: Option<LaneId>,
    pub ownership: Ownership,
    pub submitter: ProcessId,
    pub parked: bool,
    /// Lists of jobs show it unasked.
    pub is_listed: bool,
    pub first_task: TaskId,
    pub total: u32,
    pub pending: u32,
    pub submitted_at: Millis,
    pub finished_at: Option<Millis>,
    /// Kept up to date for a job that is too large to count for every page of results.
    pub counts: Option<Counts>,
    pub health: JobHealth,
    /// What its tasks fail with, in place of being sent.
    pub stopped: Option<TaskFailure>,
    /// Given if it proves a goal on its own rows.
    pub selection: Option<Selection>,
    pub cost_cap: Option<CostCap>,
    /// Some of its tasks wait for the answers of equal ones.
    pub has_followers: bool,
    /// What decides its answers besides the prompts, if those are yet to be rendered.
    pub question: Option<String>,
}

/// The most that a job may spend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CostCap {
    pub usd: f64,
    pub spent: f64,
    /// What requests that were hung up on may have cost besides.
    #[serde(default)]
    pub unconfirmed: f64,
    /// What is left would not pay for the next request.
    pub is_reached: bool,
}

/// Sums over tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub statuses: BTreeMap<Status, u64>,
    /// `None` where the answers are not choices.
    pub choices: Option<BTreeMap<String, u64>>,
    /// The fields that are choices. Their labels are counted among `choices`, as `field=label`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub choice_fields: Vec<String>,
    /// `None` where they are free text.
    #[serde(default)]
    pub checks: Option<Checks>,
    /// Given where plans are mixed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<Split>,
    pub bill: Bill,
    /// Tasks that were answered in a batch of two or more.
    #[serde(default)]
    pub batched: u64,
    /// The sum of the times at which tasks became done or failed.
    #[serde(default)]
    pub end_times: Millis,
}

impl Counts {
    /// Empty ones for tasks of `spec`.
    pub fn of(spec: Option<&Spec>) -> Self {
        let has_form = |spec: &&Spec| {
            spec.instructions.choices.is_some() || spec.instructions.schema.is_some()
        };
        Self {
            choice_fields: spec.map(|spec| spec.choice_fields.clone()).unwrap_or_default(),
            choices: spec
                .filter(|spec| {
                    spec.instructions.choices.is_some() || !spec.choice_fields.is_empty()
                })
                .map(|_| BTreeMap::new()),
            split: spec.and_then(Split::of),
            checks: spec.filter(has_form).map(|_| Checks::default()),
            ..Self::default()
        }
    }

    /// Counts `task`, less its bill.
    pub fn count(&mut self, task: &Task) {
        *self.statuses.entry(task.status()).or_default() += 1;
        if let State::Ended(Ending::Done(_) | Ending::Failed(_), at) = *task.state() {
            self.end_times = self.end_times.saturating_add(at);
        }
        let State::Ended(Ending::Done(answer), _) = task.state() else { return };
        self.batched += u64::from(task.was_asked() && task.batch_size > Some(1));
        if let Some(choices) = &mut self.choices {
            for choice in choices_in(answer, &self.choice_fields) {
                *choices.entry(choice).or_default() += 1;
            }
        }
        if let Some(checks) = &mut self.checks {
            checks.count(task.plan(), task.check, task.serving().is_some());
        }
        if let Some(split) = &mut self.split {
            split.count(task, answer);
        }
    }

    pub fn add_task(&mut self, task: &Task, spec: Option<&Spec>) {
        let mut one = Self { bill: task.bill, ..Self::of(spec) };
        one.count(task);
        self.add(one);
    }

    pub fn add(&mut self, more: Self) {
        for (status, count) in more.statuses {
            *self.statuses.entry(status).or_default() += count;
        }
        for (choice, count) in more.choices.into_iter().flatten() {
            *self.choices.get_or_insert_default().entry(choice).or_default() += count;
        }
        if let Some(checks) = more.checks {
            self.checks.get_or_insert_default().add(checks);
        }
        if let Some(split) = more.split {
            self.split.get_or_insert_default().add(split);
        }
        self.bill += more.bill;
        self.batched += more.batched;
        self.end_times = self.end_times.saturating_add(more.end_times);
    }
}

/// The `answer` itself, or else the labels in its choice `fields`.
fn choices_in(answer: &str, fields: &[String]) -> BTreeSet<String> {
    if fields.is_empty() {
        return [answer.into()].into();
    }
    let object: Value = serde_json::from_str(answer).unwrap_or_default();
    let mut choices = BTreeSet::new();
    for field in fields {
        let value = &object[field];
        let labels = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        for label in labels.iter().filter(|label| !label.is_null()) {
            choices.insert(format!(
                "{field}={}",
                label.as_str().map_or_else(|| label.to_string(), String::from)
            ));
        }
    }
    choices
}

impl Job {
    /// No other job's tasks stand in it.
    pub fn has_own_lane(&self) -> bool {
        self.lane == Some(-self.id)
    }

    pub fn last_task(&self) -> TaskId {
        self.first_task + TaskId::from(self.total) - 1
    }

    /// The ID that callers know one of its tasks by.
    pub fn name_of(&self, task: TaskId) -> String {
        format!("{}-{}", self.key, task - self.first_task + 1)
    }

    /// The place of one of its tasks in it, from 0.
    pub fn index_of(&self, task: TaskId) -> u32 {
        (task - self.first_task) as u32
    }

    pub fn task_at(&self, index: u32) -> TaskId {
        self.first_task + TaskId::from(index)
    }

    pub fn is_under_test(&self) -> bool {
        self.selection.as_ref().is_some_and(Selection::is_testing)
    }

    /// Whether any of its tasks may be waiting for checks of others.
    pub fn may_withhold(&self) -> bool {
        self.is_under_test() || self.is_certified()
    }

    /// Whether its batched answers wait for checks of others.
    pub fn withholds(&self, spec: &Spec) -> bool {
        self.is_under_test() || self.is_certified() && spec.audit_every > 0
    }

    pub fn is_certified(&self) -> bool {
        self.selection.as_ref().is_some_and(|it| it.stage == Stage::Certified)
    }

    /// Its cap, if it is paused for having reached that.
    pub fn reached_cap(&self) -> Option<CostCap> {
        self.cost_cap.filter(|cap| cap.is_reached && self.parked && self.pending > 0)
    }

    /// The plan that its goal allows for tasks without an answer, if it has a goal.
    pub fn plan(&self) -> Option<Plan> {
        self.selection.as_ref().map(Selection::plan)
    }

    /// The largest batch that its goal allows.
    pub fn batch_limit(&self) -> u32 {
        self.selection.as_ref().map_or(u32::MAX, |it| it.size)
    }

    /// The first cause stands.
    pub fn stop(&mut self, why: Option<Stop>) {
        self.stopped = self.stopped.take().or_else(|| why.map(TaskFailure::from));
    }

    /// Counts what has happened to one of its tasks since that was loaded.
    pub fn note_change(&mut self, task: &mut Task, now: Millis) {
        // It was in flight when the others were parked.
        if self.parked && *task.state() == State::Ready {
            task.park();
        }
        if let Some(counts) = &mut self.counts {
            counts.bill += task.news.billed;
        }
        if let Some(cap) = &mut self.cost_cap {
            cap.spent += task.news.billed.usd;
            cap.unconfirmed += task.news.billed.unconfirmed_usd;
        }
        if let Some(selection) = &mut self.selection {
            selection.note_change(task);
        }
        if task.news.ended_from.is_some() {
            if let Some(counts) = &mut self.counts {
                counts.count(task);
            }
            self.is_listed |= matches!(task.status(), Status::Failed | Status::Expired);
            self.pending = self.pending.saturating_sub(1);
            self.finished_at = (self.pending == 0).then_some(now);
            if let (State::Ended(Ending::Failed(error), _), 1..) =
                (task.state(), task.history.attempts)
            {
                let why = self.health.observe_failure(error);
                self.stop(why);
            }
        }
    }

    /// Adds a task that has just ended to what the monitor is told.
    pub fn report(&self, task: &Task, fact: &mut event::Tasks, now: Millis) {
        match task.status() {
            Status::Done => {
                fact.done += 1;
                fact.batched += u32::from(task.batch_size > Some(1) && task.was_asked());
                match task.answerer {
                    Answerer::Own => {}
                    Answerer::Cheaper(_) => fact.cheaper += share_of(task),
                    Answerer::Classifier => fact.classifier += share_of(task),
                }
            }
            Status::Failed => fact.failed += 1,
            Status::Expired => return fact.expired += 1,
            _ => return,
        }
        let agreed = task.check.and_then(Check::agreed);
        fact.audited += u32::from(agreed.is_some());
        fact.stood += u32::from(agreed == Some(true));
        fact.requests_saved += task.news.credited.requests_saved.round() as i64;
        fact.tokens_saved += task.news.credited.tokens_saved;
        fact.savings_usd += task.news.credited.usd_saved;
        fact.deduplicated += task.bill.repeats as u32;
        fact.dedupe_tokens += task.bill.repeat_tokens;
        fact.dedupe_usd += task.bill.repeat_usd;
        fact.durations_ms.push(now - self.submitted_at);
        fact.waits_ms.extend(task.sent_at.map(|sent_at| sent_at - self.submitted_at));
    }
}

/// What a job's random samples are drawn with. Its key is random, and tests can fix it.
pub fn seed_of(key: &str) -> u64 {
    key.bytes().fold(0, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()))
}
