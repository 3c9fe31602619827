//! Where each task of a new job gets its answer: from the provider, or from a task that has asked the same.

use std::collections::{BTreeMap, HashMap};

use llm_batcher_base::config::Mode;
use llm_batcher_base::time::Millis;

use super::JobId;
use super::admit::{Freshness, NewJob, NewTask};
use super::cache_key;
use super::task::BatchedAnswer;
use crate::cost::bill::Bill;
use crate::cost::plans::Workload;
use crate::policy::evidence::{Evidence, FLOOR_TASKS};
use crate::policy::retry::Troubles;
use crate::policy::selector::{CLEAR, Check, Goal, Plan, Record};
use crate::spec::Serving;

#[derive(Debug, Clone, Default)]
pub struct EarlierAnswer {
    pub answer: String,
    pub plan: Plan,
    pub check: Option<Check>,
    pub troubles: Troubles,
    /// The job of the task that has it, which may be a copy.
    pub kept_in: JobId,
    /// When the model last answered under this cache key, if that task is still kept.
    pub asked_at: Option<Millis>,
    /// That task's job, and whether its test has shown as much as the new job wants.
    pub asked_in: Option<JobId>,
    pub is_proven: bool,
    /// It counts only once the new job's test has ended.
    pub is_withheld: bool,
}

impl EarlierAnswer {
    /// Its plan, unless a lone request has given or confirmed it.
    pub fn unconfirmed_plan(&self) -> Option<Plan> {
        Some(self.plan).filter(|plan| !plan.is_alone() && !self.check.is_some_and(Check::confirms))
    }

    /// The same, if the new job's model could check it.
    fn unchecked_plan(&self) -> Option<Plan> {
        self.unconfirmed_plan().filter(|_| self.troubles.serving.is_none())
    }

    pub fn withheld(&self, saving: Bill) -> Option<BatchedAnswer> {
        let plan = self.unchecked_plan().filter(|_| self.is_withheld)?;
        Some(BatchedAnswer {
            is_proven: self.is_proven,
            ..BatchedAnswer::new(&self.answer, plan, saving)
        })
    }
}

/// How a task will come by its answer.
#[derive(Debug, Clone)]
pub enum AnswerSource {
    Provider,
    /// An earlier run of the same file has it.
    EarlierRun(EarlierAnswer),
    /// An earlier run had withheld it when it was paused.
    Paused(BatchedAnswer, Serving),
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
        matches!(self, Self::EarlierRun(_) | Self::Paused(..) | Self::Duplicate(_))
    }

    /// That of the answer that it has.
    pub fn plan(&self) -> Option<Plan> {
        if let Self::Paused(answer, _) = self {
            Some(answer.plan)
        } else {
            self.earlier().map(|it| it.plan)
        }
    }

    pub fn is_pending(&self) -> bool {
        self.earlier().map_or(!matches!(self, Self::Skipped), |earlier| earlier.is_withheld)
    }

    /// Whether a test must speak for its answer.
    pub fn needs_proof(&self) -> bool {
        let is_unproven = |it: &EarlierAnswer| !it.is_proven && it.unchecked_plan().is_some();
        self.earlier().map_or(!matches!(self, Self::Skipped), is_unproven)
    }

    /// The model that gave the answer that it has.
    pub fn serving(&self) -> Serving {
        match self {
            Self::Paused(_, serving) => *serving,
            _ => self.earlier()?.troubles.serving,
        }
    }

    fn earlier(&self) -> Option<&EarlierAnswer> {
        match self {
            Self::EarlierRun(earlier) | Self::Duplicate(earlier) => Some(earlier),
            _ => None,
        }
    }
}

/// The answers that the store has for a new job, by their cache keys.
#[derive(Debug, Default)]
pub struct Stored {
    pub done: HashMap<String, EarlierAnswer>,
    pub paused: HashMap<String, (BatchedAnswer, Serving)>,
    /// None that the model gave before this is taken.
    pub since: Option<Millis>,
}

#[derive(Debug, Clone)]
pub struct Sources {
    pub of_tasks: Vec<AnswerSource>,
    /// Given if the job is to prove it on its own rows.
    pub goal: Option<Goal>,
}

impl Sources {
    pub fn count(&self, is: impl Fn(&AnswerSource) -> bool) -> usize {
        self.of_tasks.iter().filter(|source| is(source)).count()
    }

    /// Whether the checks among the reused answers show that too many of the others differ. An earlier test spoke for its
    /// rows as a whole, and these may be the hard ones.
    fn checks_refute(&self, goal: Goal) -> bool {
        let earlier = || {
            self.of_tasks
                .iter()
                .filter_map(AnswerSource::earlier)
                .filter(|it| it.troubles.serving.is_none())
        };
        let (mut largest, mut unchecked) = (BTreeMap::new(), 0.0);
        for Plan { answerer, size } in earlier().filter_map(EarlierAnswer::unchecked_plan) {
            let most = largest.entry(answerer).or_insert(size);
            *most = size.max(*most);
            unchecked += 1.0;
        }
        // Plans that were given up have left checks, but no answers.
        let is_in_use =
            |plan: Plan| largest.get(&plan.answerer).is_some_and(|most| plan.size <= *most);
        let mut record = Record::default();
        for check in earlier()
            .filter_map(|it| it.check)
            .filter(|it| it.agreed().is_some() && is_in_use(it.plan))
        {
            record.add_score(goal.score(check.finding));
        }
        let answers = self.count(|source| !matches!(source, AnswerSource::Skipped));
        record.condemns(goal)
            && record.lowest(CLEAR) * unchecked > f64::from(goal.allowance(answers as u32))
    }

    fn forget_proofs(&mut self) {
        for source in &mut self.of_tasks {
            if let AnswerSource::EarlierRun(earlier) | AnswerSource::Duplicate(earlier) = source {
                earlier.is_proven = false;
            }
        }
    }
}

impl NewJob {
    /// The source of each task's answer. One that the `evidence` has since condemned is not taken.
    pub fn sources(&self, mut stored: Stored, evidence: &Evidence) -> Sources {
        let stands = |plan| evidence.lets_stand(plan, self.spec.goal);
        stored.done.retain(|_, earlier| earlier.unchecked_plan().is_none_or(stands));
        stored.paused.retain(|_, (answer, serving)| {
            self.spec.goal.is_some() && (serving.is_some() || stands(answer.plan))
        });
        let mut of_tasks: Vec<AnswerSource> = Vec::with_capacity(self.tasks.len());
        for task in self.tasks.iter() {
            of_tasks.push(self.source(task, &stored, &of_tasks));
        }
        let mut sources = Sources { of_tasks, goal: None };
        let is_refuted = self.spec.goal.is_some_and(|goal| sources.checks_refute(goal));
        if is_refuted {
            sources.forget_proofs();
        }
        sources.goal =
            self.spec.goal.filter(|goal| is_refuted || self.needs_test(*goal, &sources, evidence));
        if sources.goal.is_some() {
            self.withhold_unchecked(&mut sources.of_tasks);
        }
        sources
    }

    fn source(&self, task: &NewTask, stored: &Stored, before: &[AnswerSource]) -> AnswerSource {
        let is_fresh = |answer: &&EarlierAnswer| answer.asked_at >= stored.since;
        // A fallback's answer serves only the row that it was given for.
        let is_shared =
            |answer: &&EarlierAnswer| is_fresh(answer) && answer.troubles.serving.is_none();
        let original =
            self.kept_cache_keys(task).find_map(|key| stored.done.get(&key).filter(is_shared));
        let own_key = self.own_cache_key(task);
        let recalled = own_key.and_then(|key| stored.done.get(key));
        let recalled = recalled.filter(|answer| is_fresh(answer) || original.is_some());
        let paused = own_key.and_then(|key| stored.paused.get(key));
        match (recalled, task.repeats.filter(|_| self.settings.dedupe), paused) {
            _ if task.is_skipped => AnswerSource::Skipped,
            (Some(answer), ..) => AnswerSource::EarlierRun(answer.clone()),
            (None, Some(first), _) => before[first]
                .earlier()
                .cloned()
                .map_or(AnswerSource::Follows(first), AnswerSource::Duplicate),
            (None, None, Some((answer, serving))) => AnswerSource::Paused(answer.clone(), *serving),
            (None, None, None) => {
                let kept = original.filter(|_| self.settings.dedupe);
                kept.cloned().map_or(AnswerSource::Provider, AnswerSource::Duplicate)
            }
        }
    }

    fn needs_test(&self, goal: Goal, sources: &Sources, evidence: &Evidence) -> bool {
        let was_paused = sources.count(|source| matches!(source, AnswerSource::Paused(..))) > 0;
        let can_batch = self.spec.mode != Mode::Separate && self.spec.max_tasks > 1;
        let has_floor = can_batch
            && !self.spec.streams
            && !evidence.compares_nothing()
            && sources.count(AnswerSource::needs_proof) >= FLOOR_TASKS;
        was_paused || sources.count(AnswerSource::is_asked) > 0 && (goal.is_guarantee || has_floor)
    }

    /// Holds back the reused answers that came from batches, since the test may yet condemn those.
    fn withhold_unchecked(&self, sources: &mut [AnswerSource]) {
        for (index, task) in self.tasks.iter().enumerate() {
            let leader = task.repeats.filter(|first| sources[*first].is_pending());
            match (&mut sources[index], leader) {
                (source @ AnswerSource::Duplicate(_), Some(first)) => {
                    *source = AnswerSource::Follows(first)
                }
                (AnswerSource::EarlierRun(earlier) | AnswerSource::Duplicate(earlier), _) => {
                    earlier.is_withheld = earlier.unchecked_plan().is_some();
                }
                _ => {}
            }
        }
    }

    /// The tasks that are to be asked, if their answers come from these `sources`.
    pub fn workload(&self, sources: &Sources) -> Workload {
        let asked =
            || self.tasks.iter().zip(&sources.of_tasks).filter(|(_, source)| source.is_asked());
        let (tasks, tokens) =
            (asked().count(), asked().map(|(task, _)| f64::from(task.size.tokens)).sum::<f64>());
        Workload { tasks, tokens: tokens / tasks.max(1) as f64 }
    }

    /// The cache keys under which earlier answers may serve it.
    pub fn wanted_cache_keys(&self) -> impl Iterator<Item = String> {
        (self.tasks.iter()).flat_map(|task| {
            // A repeat's are those of the task that it repeats.
            let kept = self.kept_cache_keys(task).filter(|_| task.repeats.is_none());
            kept.chain(self.own_cache_key(task).cloned())
        })
    }

    fn own_cache_key<'a>(&self, task: &'a NewTask) -> Option<&'a String> {
        task.cache_key.as_ref().filter(|_| self.resumes_earlier_runs)
    }

    fn kept_cache_keys(&self, task: &NewTask) -> impl Iterator<Item = String> {
        let is_wanted = self.may_dedupe_with_earlier
            && (self.settings.dedupe || self.freshness == Freshness::Retained);
        let cache_keys = task.cache_key.iter().filter(move |_| is_wanted);
        cache_keys.flat_map(|cache_key| cache_key::of_any_job(cache_key))
    }
}
