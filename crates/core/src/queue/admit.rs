//! How a new job enters the queue: which of its tasks wait in a window, and which may leave.

use std::sync::Arc;

use llm_batcher_base::time::Millis;

use super::TaskId;
use super::job::{Counts, Ownership, PromptSource};
use super::task::{Ending, State, Task};
use crate::policy::credits::Credits;
use crate::policy::packing::{Layout, Size, pack};
use crate::policy::retry::History;
use crate::policy::terms::Terms;
use crate::spec::Spec;

/// A smaller job is counted task by task when it is read, which costs less than keeping count.
pub const COUNTED_JOB: usize = 200;

/// A submission that has been checked.
#[derive(Debug)]
pub struct NewJob {
    pub key: String,
    pub company: String,
    pub group: Option<String>,
    pub window: Millis,
    pub spec: Arc<Spec>,
    pub source: PromptSource,
    pub ownership: Ownership,
    pub priority: u8,
    pub max_tokens: Option<u32>,
    pub expires_in: Option<Millis>,
    pub agent: Option<String>,
    pub supersede: bool,
    pub idempotency: Option<Idempotency>,
    /// Take the answers of earlier tasks with the same memos.
    pub reuses_answers: bool,
    pub tasks: Vec<NewTask>,
}

#[derive(Debug)]
pub struct Idempotency {
    pub key: String,
    /// Of what the call asked for.
    pub fingerprint: String,
}

#[derive(Debug, Default)]
pub struct NewTask {
    pub input: String,
    pub label: Option<String>,
    /// Names its question, so that a later run can reuse the answer.
    pub memo: Option<String>,
    pub size: Size,
    /// Its text holds one of the envelope's tags.
    pub alone: bool,
    /// The tokens of its prompt, in a forecast that has kept at most the beginning as `input`.
    pub estimate: Option<f64>,
}

#[derive(Debug, Clone)]
pub struct EarlierAnswer {
    pub answer: String,
    pub batch_size: Option<u32>,
}

/// A group's lane, as a job finds it.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub held: usize,
    /// Less urgent tasks of the lane are leaving, or one that the job supersedes was.
    pub overtakes: bool,
}

impl Window {
    /// Whether the held tasks leave, and how many of those `arriving` do. Full batches never wait.
    pub fn release(self, arriving: usize, max_tasks: u32) -> (bool, usize) {
        let waiting = self.held + arriving;
        let in_full_batches = waiting - waiting % max_tasks as usize;
        let leaving =
            if self.overtakes { arriving } else { in_full_batches.saturating_sub(self.held) };
        (in_full_batches > 0 && self.held > 0, leaving)
    }
}

impl NewJob {
    /// The state in which each task starts, where the first `ready` unanswered ones need not wait.
    pub fn states(
        answers: &[Option<EarlierAnswer>],
        mut ready: usize,
        now: Millis,
    ) -> impl Iterator<Item = State> {
        answers.iter().map(move |answer| match answer {
            Some(earlier) => State::Ended(Ending::Done(earlier.answer.clone()), now),
            None if ready == 0 => State::Held,
            None => {
                ready -= 1;
                State::Ready
            }
        })
    }

    /// The task at `index`, less its IDs.
    pub fn task(&self, index: usize, state: State, now: Millis) -> Task {
        let new = &self.tasks[index];
        let expires_in = self.expires_in.filter(|_| state.status().is_pending());
        Task {
            priority: self.priority,
            size: new.size,
            history: History {
                allowance: self.max_tokens,
                bounded: self.max_tokens.is_some(),
                batch_limit: new.alone.then_some(1),
                ..History::default()
            },
            due_at: now,
            expires_at: expires_in.map(|span| now.saturating_add(span)),
            state,
            ..Task::default()
        }
    }

    /// The counts that the job starts with, if it keeps any.
    pub fn counts(&self, answers: &[Option<EarlierAnswer>], now: Millis) -> Option<Counts> {
        let choices = self.spec.choices.as_ref().map(|_| Default::default());
        let mut counts = Counts { choices, ..Counts::default() };
        let ended = Self::states(answers, 0, now).filter(|state| *state != State::Held);
        ended.for_each(|state| counts.count(&state));
        (self.tasks.len() >= COUNTED_JOB).then_some(counts)
    }
}

/// The last of the `held` tasks that make batches so large that the next would not fit the model.
pub fn full_by_size(held: &[Task], spec: &Spec, terms: &Terms, now: Millis) -> Option<TaskId> {
    let limits = spec.limits(terms, &Credits::default(), now);
    let candidates: Vec<_> = held.iter().map(|task| task.candidate(spec.allowance())).collect();
    let mut start = 0;
    while start < held.len() && limits.layout == Layout::Envelope {
        let packed = pack(&candidates[start..], &limits).ok();
        let end = start + 1 + packed.as_ref().and_then(|it| it.members.last()).unwrap_or(&0);
        if end == held.len() && packed.is_some() {
            break;
        }
        start = end;
    }
    held[..start].last().map(|task| task.id)
}
