//! How a new job enters the queue: which of its tasks wait in a window, and which may leave.

use std::collections::HashMap;
use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::time::Millis;

use super::cache_key;
use super::job::{Job, Ownership, PromptSource, seed_of};
use super::task::{Ending, State, Task};
use super::{ProcessId, TaskId};
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::policy::credits::Credits;
use crate::policy::guarantee::Guarantee;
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
        && !spec.is_checked()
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
    /// Take the answers of earlier tasks with the same cache keys.
    pub reuses_answers: bool,
    /// With `dedupe`, also take the answers that any earlier task has had to its prompts.
    pub reuses_any_answer: bool,
    /// How old an answer that it takes may be.
    pub freshness: Freshness,
    /// A digest of what decides its answers besides the prompts.
    pub question: String,
    /// So many of its first tasks go alone, to show what that costs.
    pub calibrating: usize,
    pub tasks: Arc<Vec<NewTask>>,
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
    /// It has nothing to ask.
    pub is_skipped: bool,
    /// The index of the first task with the same prompt, if that is another.
    pub repeats: Option<usize>,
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
    /// When the model last answered under this cache key, if that task is still kept.
    pub asked_at: Option<Millis>,
}

/// How a task will come by its answer.
#[derive(Debug, Clone)]
pub enum AnswerSource {
    Provider,
    /// An earlier run of the same file has it.
    EarlierRun(EarlierAnswer),
    /// The stored answer of an equal prompt, taken under `dedupe`.
    Duplicate(EarlierAnswer),
    /// The equal task at this index is asked.
    Follows(usize),
    Skipped,
}

impl AnswerSource {
    pub fn is_asked(&self) -> bool {
        matches!(self, Self::Provider)
    }

    pub fn has_answer(&self) -> bool {
        matches!(self, Self::EarlierRun(_) | Self::Duplicate(_))
    }

    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Provider | Self::Follows(_))
    }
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

    /// The source of each task's answer, given the `earlier` answers by their cache keys. With `since`, none
    /// that the model gave before then is taken.
    pub fn answer_sources(
        &self,
        earlier: &HashMap<String, EarlierAnswer>,
        since: Option<Millis>,
    ) -> Vec<AnswerSource> {
        let mut sources: Vec<AnswerSource> = Vec::with_capacity(self.tasks.len());
        let is_fresh = |answer: &&EarlierAnswer| answer.asked_at >= since;
        for task in self.tasks.iter() {
            let original = self
                .kept_cache_keys(task)
                .find_map(|cache_key| earlier.get(&cache_key).filter(is_fresh));
            let recalled = self.own_cache_keys(task).find_map(|cache_key| earlier.get(cache_key));
            let recalled = recalled.filter(|answer| is_fresh(answer) || original.is_some());
            let kept = original.filter(|_| self.settings.dedupe);
            sources.push(match (recalled, task.repeats.filter(|_| self.settings.dedupe)) {
                _ if task.is_skipped => AnswerSource::Skipped,
                (Some(answer), _) => AnswerSource::EarlierRun(answer.clone()),
                (None, Some(first)) => match &sources[first] {
                    AnswerSource::EarlierRun(answer) | AnswerSource::Duplicate(answer) => {
                        AnswerSource::Duplicate(answer.clone())
                    }
                    _ => AnswerSource::Follows(first),
                },
                (None, None) => {
                    kept.cloned().map_or(AnswerSource::Provider, AnswerSource::Duplicate)
                }
            });
        }
        sources
    }

    /// The cache keys under which earlier answers may serve it.
    pub fn wanted_cache_keys(&self) -> impl Iterator<Item = String> {
        (self.tasks.iter()).flat_map(|task| {
            // A repeat's are those of the task that it repeats.
            let kept = self.kept_cache_keys(task).filter(|_| task.repeats.is_none());
            kept.chain(self.own_cache_keys(task).cloned())
        })
    }

    fn own_cache_keys<'a>(&self, task: &'a NewTask) -> impl Iterator<Item = &'a String> {
        let is_wanted = self.reuses_answers;
        task.cache_key.iter().filter(move |_| is_wanted)
    }

    fn kept_cache_keys(&self, task: &NewTask) -> impl Iterator<Item = String> {
        let is_wanted = self.reuses_any_answer
            && (self.settings.dedupe || self.freshness == Freshness::Retained);
        let cache_keys = task.cache_key.iter().filter(move |_| is_wanted);
        cache_keys.flat_map(|cache_key| cache_key::of_any_job(cache_key))
    }

    /// Whether its tasks may share a request with those of its group's other jobs. A guarantee's test
    /// would not hold for such a batch, and a cap could not be held to.
    pub fn can_share(&self) -> bool {
        self.spec.guarantee.is_none() && self.settings.max_cost_usd.is_none()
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
            AnswerSource::Provider | AnswerSource::Duplicate(_) => state,
            AnswerSource::Skipped => State::Ended(Ending::Skipped, now),
            AnswerSource::Follows(_) => State::Following,
            AnswerSource::EarlierRun(earlier) => {
                State::Ended(Ending::Done(earlier.answer.clone()), now)
            }
        };
        let mut task = Task::new(job.first_task + index as TaskId, job.id, state, now);
        task.priority = self.priority();
        task.size = self.tasks[index].size;
        task.history = History {
            allowance: self.settings.max_tokens,
            bounded: self.settings.max_tokens.is_some(),
            batch_limit: self.goes_alone(index).then_some(1),
            ..History::default()
        };
        match source {
            AnswerSource::Provider => {
                task.expires_at =
                    self.settings.expires_in_ms.map(|it| now.saturating_add_unsigned(it))
            }
            AnswerSource::Skipped | AnswerSource::Follows(_) => {}
            AnswerSource::EarlierRun(earlier) => task.batch_size = earlier.batch_size,
            AnswerSource::Duplicate(earlier) => {
                task.repeat(&earlier.answer, earlier.batch_size, saving(&task, earlier), now);
            }
        }
        task
    }

    pub fn goes_alone(&self, index: usize) -> bool {
        self.tasks[index].alone || index < self.calibrating
    }

    /// The guarantee that it starts with, if it has one and anything is left to ask.
    pub fn guarantee(
        &self,
        sources: &[AnswerSource],
        cost_model: CostModel<'_>,
    ) -> Option<Guarantee> {
        let asked = self.tasks.iter().zip(sources).filter(|(_, source)| source.is_asked());
        let (distinct, tokens) = asked.fold((0, 0.0), |(count, sum), (task, _)| {
            (count + 1, sum + f64::from(task.size.tokens))
        });
        let target = self.spec.guarantee.filter(|_| distinct > 0)?;
        let answers = sources.iter().filter(|source| source.is_pending()).count();
        let plans = cost_model.plans(distinct, tokens / distinct as f64);
        Some(Guarantee::new(target, answers as u32, distinct as u32, plans, seed_of(&self.key)))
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
