//! How a new job enters the queue: which of its tasks wait in a window, and which may leave.

use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::time::Millis;

use super::job::{Job, Ownership, PromptSource};
use super::sources::{AnswerSource, EarlierAnswer};
use super::task::Status;
use super::task::{Ending, State, Task};
use super::{ProcessId, TaskId};
use crate::attachment::Attachment;
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::credits::Credits;
use crate::policy::packing::{Layout, Size, pack};
use crate::policy::retry::History;
use crate::policy::terms::ProviderTerms;
use crate::spec::Spec;
use crate::task::DEFAULT_PRIORITY;

/// A smaller job is counted task by task when it is read, which costs less than keeping count.
pub const COUNTED_JOB: usize = 200;
pub const CALIBRATING_TASKS: usize = 10;
const CALIBRATED_JOB: usize = 500;
/// From so many shared tokens on, an estimate's error is too small a part to need calibration.
const CALIBRATED_FRAME: f64 = 300.0;

/// Whether a job of so many `tasks` sends its first few alone. Without audits nothing else shows what
/// a lone request costs, and for a short one an estimate can be off by a fifth.
pub fn needs_calibration(tasks: usize, spec: &Spec, terms: &ProviderTerms) -> bool {
    tasks >= CALIBRATED_JOB
        && terms.prices.price.is_some()
        && spec.layout(terms) == Layout::Envelope
        && spec.lone_frame.total() < CALIBRATED_FRAME
        && spec.goal.is_none()
}

/// A submission that has been checked.
#[derive(Debug, Clone)]
pub struct NewJob {
    pub key: String,
    pub company: String,
    pub settings: JobSettings,
    /// How long its tasks wait for others of their group.
    pub window: Millis,
    pub spec: Arc<Spec>,
    pub prompt_source: PromptSource,
    pub ownership: Ownership,
    pub is_listed: bool,
    pub agent: Option<String>,
    pub supersede: bool,
    pub idempotency: Option<Idempotency>,
    pub origin: Option<Arc<serde_json::Value>>,
    pub open_call: Option<OpenCall>,
    /// Take the answers of earlier tasks with the same cache keys.
    pub resumes_earlier_runs: bool,
    /// With `dedupe`, also take the answers that any earlier task has had to its prompts.
    pub may_dedupe_with_earlier: bool,
    /// How old an answer that it takes may be.
    pub freshness: Freshness,
    /// A digest of what decides its answers besides the prompts.
    pub question: String,
    /// So many of its first tasks go alone, to show what that costs.
    pub calibrating: usize,
    pub tasks: Arc<Vec<NewTask>>,
}

/// A call that its client will send again if the reply is lost.
#[derive(Debug, Clone)]
pub struct OpenCall {
    /// Equal for equal calls of one company.
    pub digest: String,
    /// How long it may wait for answers.
    pub wait: Millis,
}

impl OpenCall {
    /// After so long an equal call is a new question, whose files may have changed.
    pub const RESENT_WITHIN: Millis = llm_batcher_base::time::MINUTE;
}

/// When the model must have given an answer. Taking one over into a later job does not make it newer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Freshness {
    Any,
    /// Within `retentionDays`.
    Retained,
    Since(Millis),
}

#[derive(Debug, Clone)]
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
    pub cache_key: Option<String>,
    pub attachments: Vec<Attachment>,
    /// It has nothing to ask, or fails at once with this `fault`.
    pub is_skipped: bool,
    pub fault: Option<TaskFailure>,
    /// The index of the first task with the same prompt, if that is another.
    pub repeats: Option<usize>,
    pub size: Size,
    /// In place of its job's.
    pub max_tokens: Option<u32>,
    /// Its text holds one of the envelope's tags, or it has attachments.
    pub alone: bool,
    /// The tokens of its prompt, in a forecast that has kept at most the beginning as `input`.
    pub estimate: Option<f64>,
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
    /// The name of the window that it waits in, as one of `group`. Calls of an API have their own,
    /// since they should neither wait for the group's other tasks nor hurry them.
    pub fn window_name(&self, group: &str) -> String {
        if self.spec.instructions.call.is_some() { format!("{group}\n/v1") } else { group.into() }
    }

    pub fn priority(&self) -> u8 {
        self.settings.priority.unwrap_or(DEFAULT_PRIORITY)
    }

    /// The one process that may send its tasks, unless any may.
    pub fn owner(&self, submitter: ProcessId) -> Option<ProcessId> {
        (self.ownership != Ownership::Shared).then_some(submitter)
    }

    /// The task at `index` of `job`. If it is to be asked, it starts in this `state`. `saving`
    /// prices an answer that it takes from another.
    pub fn task(
        &self,
        job: &Job,
        index: usize,
        source: &AnswerSource,
        state: State,
        saving: impl Fn(&Task, &EarlierAnswer) -> Bill,
        now: Millis,
    ) -> Task {
        let state = match source {
            AnswerSource::Provider | AnswerSource::Duplicate(_) | AnswerSource::Paused(..) => state,
            AnswerSource::EarlierRun(earlier) if earlier.is_withheld => state,
            AnswerSource::EarlierRun(earlier) => {
                State::Ended(Ending::Done(earlier.answer.clone()), now)
            }
            AnswerSource::Skipped => State::Ended(
                self.tasks[index].fault.clone().map_or(Ending::Skipped, Ending::Failed),
                now,
            ),
            AnswerSource::Follows(_) => State::Following,
        };
        let mut task = Task::new(job.first_task + index as TaskId, job.id, state, now);
        task.news.keeps_input =
            job.is_under_test() && self.spec.trains() && task.status() == Status::Done;
        task.priority = self.priority();
        task.size = self.tasks[index].size;
        let max_tokens = self.tasks[index].max_tokens.or(self.settings.max_tokens);
        task.history = History {
            allowance: max_tokens,
            bounded: max_tokens.is_some(),
            batch_limit: self.goes_alone(index).then_some(1),
            ..History::default()
        };
        task.history.troubles.serving = source.serving();
        match source {
            AnswerSource::Provider => {
                task.expires_at =
                    self.settings.expires_in_ms.map(|it| now.saturating_add_unsigned(it))
            }
            AnswerSource::Skipped | AnswerSource::Follows(_) => {}
            AnswerSource::Paused(answer, _) => {
                task.sent_at = Some(now);
                task.set_audit(answer.clone());
            }
            AnswerSource::EarlierRun(earlier) => {
                task.set_plan(earlier.plan);
                task.check = earlier.check.filter(|_| !earlier.is_withheld);
                task.history.troubles.is_cut_off = earlier.troubles.is_cut_off;
                task.history.troubles.was_invalid =
                    earlier.troubles.was_invalid && !earlier.is_withheld;
                task.audit = earlier.withheld(Bill::default());
            }
            AnswerSource::Duplicate(earlier) if earlier.is_withheld => {
                task.set_plan(earlier.plan);
                task.audit = earlier.withheld(saving(&task, earlier));
            }
            AnswerSource::Duplicate(earlier) => {
                task.repeat(&earlier.answer, earlier.plan, saving(&task, earlier), now);
            }
        }
        task
    }

    pub fn goes_alone(&self, index: usize) -> bool {
        self.tasks[index].alone || index < self.calibrating
    }
}

/// The last of the `held` tasks that make batches so large that the next would not fit the model.
pub fn full_by_size(
    held: &[Task],
    spec: &Spec,
    terms: &ProviderTerms,
    now: Millis,
) -> Option<TaskId> {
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
