//! A job: the tasks of one submission, which have consecutive IDs.

use std::collections::BTreeMap;

use llm_batcher_base::event;
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::prognosis::{Prognosis, Stop};
use super::task::{Ending, State, Status, Task};
use super::{AccountId, JobId, LaneId, ProcessId, TaskId};
use crate::policy::savings::Bill;
use crate::task::TaskError;

/// How a job's inputs become prompts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PromptSource {
    /// Each input is a prompt.
    Prompts,
    /// Each input is an `item` as JSON, or empty for none.
    Template { source: String, vars: Value },
    /// Each input is the path of a file, which is read when the template is rendered.
    Files { source: String, vars: Value },
    /// The submitter holds a closure.
    Closure,
}

/// Who may carry out a job's tasks, and what becomes of them when their submitter has gone.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Ownership {
    /// Any process on the route may send them. In time they are parked.
    #[default]
    Shared,
    /// Only the submitter can, having the closure or the listener. They fail.
    Attended,
    /// Only the submitter may, and nobody else wants them. They are cancelled.
    Private,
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
    pub first_task: TaskId,
    pub total: u32,
    pub pending: u32,
    pub submitted_at: Millis,
    pub finished_at: Option<Millis>,
    /// Kept up to date for a job that is too large to count for every page of results.
    pub counts: Option<Counts>,
    pub prognosis: Prognosis,
    /// What its tasks fail with, in place of being sent.
    pub stopped: Option<TaskError>,
}

/// Sums over tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub statuses: BTreeMap<Status, u64>,
    /// `None` where the answers are not choices.
    pub choices: Option<BTreeMap<String, u64>>,
    pub bill: Bill,
}

impl Counts {
    pub fn count(&mut self, state: &State) {
        *self.statuses.entry(state.status()).or_default() += 1;
        if let (Some(choices), State::Ended(Ending::Done(choice), _)) = (&mut self.choices, state) {
            *choices.entry(choice.clone()).or_default() += 1;
        }
    }

    /// `chooses`: its answer is one of some choices.
    pub fn add_task(&mut self, task: &Task, chooses: bool) {
        *self.statuses.entry(task.state.status()).or_default() += 1;
        if let (true, State::Ended(Ending::Done(choice), _)) = (chooses, &task.state) {
            *self.choices.get_or_insert_default().entry(choice.clone()).or_default() += 1;
        }
        self.bill += task.bill;
    }

    pub fn add(&mut self, more: Self) {
        for (status, count) in more.statuses {
            *self.statuses.entry(status).or_default() += count;
        }
        for (choice, count) in more.choices.into_iter().flatten() {
            *self.choices.get_or_insert_default().entry(choice).or_default() += count;
        }
        self.bill += more.bill;
    }
}

impl Job {
    pub fn last_task(&self) -> TaskId {
        self.first_task + TaskId::from(self.total) - 1
    }

    /// The first cause stands.
    pub fn stop(&mut self, why: Option<Stop>) {
        self.stopped = self.stopped.take().or_else(|| why.map(TaskError::from));
    }

    /// Takes in the news of one of its tasks.
    pub fn follow(&mut self, task: &mut Task, now: Millis) {
        // It was in flight when the others were parked.
        if self.parked && task.state == State::Ready {
            task.state = State::Parked;
        }
        if let Some(counts) = &mut self.counts {
            counts.bill += task.news.billed;
        }
        if task.news.ended_from.is_some() {
            self.counts.iter_mut().for_each(|counts| counts.count(&task.state));
            self.pending = self.pending.saturating_sub(1);
            self.finished_at = (self.pending == 0).then_some(now);
            if let (State::Ended(Ending::Failed(error), _), 1..) =
                (&task.state, task.history.attempts)
            {
                let why = self.prognosis.observe_failure(error);
                self.stop(why);
            }
        }
    }

    /// Adds a task that has just ended to what the monitor is told.
    pub fn report(&self, task: &Task, fact: &mut event::Tasks, now: Millis) {
        match task.state.status() {
            Status::Done => {
                fact.done += 1;
                fact.batched += u32::from(task.batch_size > Some(1));
            }
            Status::Failed => fact.failed += 1,
            _ => return,
        }
        fact.audited += u32::from(task.news.stood.is_some());
        fact.stood += u32::from(task.news.stood == Some(true));
        fact.durations_ms.push(now - self.submitted_at);
        fact.waits_ms.extend(task.sent_at.map(|sent_at| sent_at - self.submitted_at));
    }
}
