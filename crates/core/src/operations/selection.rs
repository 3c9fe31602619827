//! Takes the next step for a job that proves a goal, once the last has come back.

use std::collections::HashMap;

use llm_batcher_base::time::Millis;
use llm_batcher_store::MOST_ROWS;

use super::task_changes::{release_tasks, save_tasks};
use super::{Transaction, plans};
use crate::cost::CostModel;
use crate::cost::plans::Workload;
use crate::policy::evidence::{Evidence, FEW_VALUES};
use crate::policy::selector::{
    Answerer, Check, Obstacle, Options, Plan, Reason, Row, Selector, Step,
};
use crate::queue::choose::THIN_SAVING;
use crate::queue::job::{Job, seed_of};
use crate::queue::selection::{self, Selection, Stage};
use crate::queue::task::{Task, Transition};
use crate::queue::{TaskId, audit};
use crate::spec::Spec;
use crate::storage::tasks::withheld::{self, Waiting};
use crate::storage::tasks::{self, Filter, Release, examples};
use crate::storage::{Result, jobs};

/// So many lone answers show whether a schema's strings are copied or freely worded, or what a lone request costs.
const FIRST_LONE: usize = FEW_VALUES as usize;
/// The answers of one job that a transaction gives out, so that other work does not wait for a large one.
const RELEASED_AT_ONCE: usize = 2_000;

/// Looks at the jobs that have had news, until none has more. Returns whether any has moved.
pub(super) fn advance(tx: &mut Transaction<'_>) -> Result<bool> {
    let mut has_moved = false;
    while let Some(id) = tx.effects.selecting_jobs.pop_first() {
        if tx.effects.postponed_jobs.contains(&id) {
            continue;
        }
        let Some(job) = jobs::by_id(tx.sql, id)? else { continue };
        let (Some(selection), Some(spec)) = (job.selection.clone(), tx.tested_spec(&job)?) else {
            continue;
        };
        let is_moving = job.pending > 0 && withheld::is_moving(tx.sql, &job)?;
        let evidence = tx.rows.profiles(&spec, &job.company)?.instructions.evidence;
        let failure = selection.failure.clone();
        let mut selecting = Selecting { tx, job, selection, spec: &spec, evidence };
        has_moved |= match (selecting.selection.stage, failure) {
            (_, Some((answerer, cause))) => selecting.exclude(answerer, cause).map(|()| true)?,
            (Stage::Testing, _) if !is_moving => selecting.test().map(|()| true)?,
            (Stage::Certified, _) => selecting.watch(is_moving)?,
            _ => false,
        };
    }
    Ok(has_moved || !tx.effects.postponed_jobs.is_empty())
}

/// Tests the rest of `job` anew, since another model is to serve it. Answers that the last test has passed stand.
pub(super) fn change_model(tx: &mut Transaction<'_>, job: &Job, spec: &Spec) -> Result<()> {
    let Some(before) = job.selection.clone() else { return Ok(()) };
    let (mut selection, now) = (before.clone(), tx.now);
    selection.serving = spec.serving;
    let mut selecting =
        Selecting { tx, job: job.clone(), selection, spec, evidence: Evidence::default() };
    selecting.test_anew()?;
    if before.stage == Stage::Certified && !before.is_alarmed(true) {
        let passed =
            withheld::with_answers(selecting.tx.sql, job, Millis::MAX, job.total as usize)?;
        selecting.change(passed, |task| audit::release(task, now))?;
    }
    advance(tx).map(drop)
}

struct Selecting<'a, 'tx> {
    tx: &'a mut Transaction<'tx>,
    job: Job,
    /// Changed here, and given to the job when that is saved.
    selection: Selection,
    spec: &'a Spec,
    evidence: Evidence,
}

impl Selecting<'_, '_> {
    /// Gives out the answers that checks have cleared, or starts another test. Returns whether it has done either.
    fn watch(&mut self, is_moving: bool) -> Result<bool> {
        let is_condemned = self.is_condemned(self.selection.plan());
        if (is_condemned || self.selection.is_alarmed(!is_moving)) && self.job.pending > 0 {
            return self.test_anew().map(|()| true);
        }
        // If a plan of a mix fails midway, the next test must cover all the answers, as any may hold the whole allowance.
        let cleared = self.selection.cleared.filter(|_| !self.spec.search.mixes_plans());
        let cleared = if is_moving { cleared } else { Some(Millis::MAX) };
        let Some(before) = cleared.filter(|_| self.job.pending > 0) else { return Ok(false) };
        let cleared = withheld::with_answers(self.tx.sql, &self.job, before, RELEASED_AT_ONCE)?;
        if cleared.len() < RELEASED_AT_ONCE {
            self.selection.cleared = None;
        } else {
            self.tx.effects.postponed_jobs.insert(self.job.id);
        }
        self.save()?;
        let now = self.tx.now;
        self.change(cleared.iter().copied(), |task| audit::release(task, now))?;
        Ok(!cleared.is_empty())
    }

    /// Other jobs' checks, or answers under the wrong IDs, may have condemned a batch size.
    fn is_condemned(&self, plan: Plan) -> bool {
        plan.answerer.is_own() && plan.size > self.evidence.limit(self.spec.goal)
    }

    fn test_anew(&mut self) -> Result<()> {
        self.selection = self.selection.renewed();
        withheld::delete_selector(self.tx.sql, self.job.id)?;
        self.hold_back()
    }

    /// Sends no more tasks until the next step.
    fn hold_back(&mut self) -> Result<()> {
        self.save()?;
        self.tx.effects.selecting_jobs.insert(self.job.id);
        tasks::hold_back(
            self.tx.sql,
            Transition::RETEST,
            self.job.first_task..=self.job.last_task(),
        )
    }

    /// Goes on without an `answerer` that has failed.
    fn exclude(&mut self, answerer: Answerer, cause: String) -> Result<()> {
        self.selection.failure = None;
        if self.selection.has_failed(answerer) {
            self.tx.effects.selecting_jobs.insert(self.job.id);
            return self.save();
        }
        self.selection.obstacles.push((Plan { answerer, size: 1 }, Obstacle::Failed(cause)));
        let selector = withheld::selector(self.tx.sql, self.job.id)?;
        let Some(mut selector) = selector.filter(|_| self.selection.is_testing()) else {
            return self.test_anew();
        };
        selector.exclude(answerer);
        withheld::save_selector(self.tx.sql, self.job.id, &selector)?;
        self.selection.set_plan(Plan::own(self.spec.max_tasks));
        self.hold_back()
    }

    fn test(&mut self) -> Result<()> {
        let mut waiting = withheld::waiting(self.tx.sql, &self.job)?;
        if self.job.stopped.is_some() || waiting.is_empty() && self.selection.lost > 0 {
            return self.go_alone(Reason::Cut, &mut waiting);
        }
        let now = self.tx.now;
        let mut selector = match withheld::selector(self.tx.sql, self.job.id)? {
            Some(selector) => selector,
            None => {
                // One model's checks say nothing of another's answers, so only those stay that a test has passed.
                let serving = self.selection.serving;
                self.discard(&mut waiting, |it| it.serving != serving && !it.is_proven)?;
                let options = self.options(&waiting)?;
                if let Some(rows) = self.rows_to_calibrate(&options, &waiting)? {
                    self.selection.is_calibrated = true;
                    return self.send(&rows, |task| audit::ask_alone(task, now));
                }
                self.begin(options, &waiting)?
            }
        };
        loop {
            let step = self.next_step(&mut selector, &waiting)?;
            withheld::save_selector(self.tx.sql, self.job.id, &selector)?;
            self.selection.set_plan(selector.present().plan);
            if matches!(step, Step::Release { .. } | Step::GiveUp(_)) {
                self.selection.obstacles.extend(selector.obstacles());
            }
            return match step {
                Step::Send(plan, rows) => {
                    self.selection.set_plan(plan);
                    self.send(&rows, |task| task.requeue(0, now))
                }
                Step::Check(mut rows) => {
                    // If the answers are all free text, the other checks would be wasted.
                    if self.spec.shape.as_ref().is_some_and(|it| !it.has_facts)
                        && !self.evidence.has_seen_fields()
                    {
                        rows.truncate(FIRST_LONE);
                    }
                    self.send(&rows, |task| audit::ask_alone(task, now))
                }
                Step::Discard(trial, rows) => {
                    if trial.plan.answerer.is_own() {
                        for record in [trial.record, trial.own_record()] {
                            self.evidence.adopt(trial.plan.size, record, self.selection.goal);
                        }
                        self.save_evidence()?;
                    }
                    self.discard(&mut waiting, |it| rows.binary_search(&it.row.index).is_ok())?;
                    continue;
                }
                Step::Release { alone_from, .. } => {
                    self.release(Stage::Certified, alone_from, &waiting)
                }
                Step::StopChecking => self.release(Stage::Unchecked, u32::MAX, &waiting),
                Step::GiveUp(reason) => self.go_alone(reason, &mut waiting),
            };
        }
    }

    fn options(&mut self, waiting: &[Waiting]) -> Result<Options> {
        let tokens = waiting.iter().map(|it| f64::from(it.tokens)).sum::<f64>()
            / waiting.len().max(1) as f64;
        let load = Workload { tasks: in_test(waiting).len(), tokens };
        let mut options = plans::options(self.tx, self.spec, &self.job.company, load)?;
        options.challengers.retain(|it| !self.selection.has_failed(it.plan.answerer));
        if self.selection.has_failed(Answerer::Classifier) {
            options.learning = None;
            options.challengers.retain(|it| it.plan.answerer.is_own());
        }
        Ok(options)
    }

    /// A few rows to ask alone, if batches seem not to pay and no lone request has been seen. Hidden reasoning can make
    /// one cost many times its estimate.
    fn rows_to_calibrate(
        &mut self,
        options: &Options,
        waiting: &[Waiting],
    ) -> Result<Option<Vec<u32>>> {
        let is_thin =
            options.plans.first().is_some_and(|it| !it.spares_requests && it.ratio > THIN_SAVING);
        let is_unseen = self
            .tx
            .rows
            .profiles(self.spec, &self.job.company)?
            .instructions
            .calibration
            .lone
            .is_empty();
        let unsent = waiting.iter().filter(|it| it.row.plan.is_none()).map(|it| it.row.index);
        let rows: Vec<u32> = unsent.take(FIRST_LONE).collect();
        Ok(Some(rows).filter(|rows| {
            is_thin && is_unseen && !self.selection.is_calibrated && !rows.is_empty()
        }))
    }

    fn begin(&mut self, options: Options, waiting: &[Waiting]) -> Result<Selector> {
        let (goal, seed) =
            (self.selection.goal, seed_of(&self.job.key) ^ u64::from(self.job.pending));
        let begin = |model: CostModel<'_>| {
            selection::selector(goal, &in_test(waiting), options, model, seed)
        };
        // Without the provider there are no plans, and asking alone keeps any goal.
        let no_plans = || Selector::new(goal, 0, Options::default(), Reason::Unbatched, seed);
        Ok(self.tx.price(&self.job, begin)?.unwrap_or_else(no_plans))
    }

    fn next_step(&mut self, selector: &mut Selector, waiting: &[Waiting]) -> Result<Step> {
        let (rows, is_guarantee) = (in_test(waiting), self.selection.goal.is_guarantee);
        if self.evidence.compares_nothing() {
            return Ok(if is_guarantee {
                Step::GiveUp(Reason::NothingToCompare)
            } else {
                Step::StopChecking
            });
        }
        if self.is_condemned(selector.present().plan) {
            return Ok(selector.condemn(&rows));
        }
        while let Some(plan) = selector.larger_size()
            && self.size_limit(plan)? < plan.size
        {
            selector.shrink();
        }
        let drawn =
            tasks::load(self.tx.sql, selector.drawn().map(|index| self.job.task_at(index)))?;
        let checks: HashMap<u32, Check> = drawn
            .iter()
            .filter_map(|task| Some((self.job.index_of(task.id), task.check?)))
            .collect();
        Ok(selector.next(&rows, self.selection.lost, |index| checks.get(&index).copied()))
    }

    /// The largest batch of `plan` that its provider takes and its model answers in form.
    fn size_limit(&mut self, plan: Plan) -> Result<u32> {
        let Some(spec) = self.tx.spec(&self.spec.hash_under(plan))? else { return Ok(1) };
        Ok(self.tx.rows.profiles(&spec, &self.job.company)?.batch_limit(&spec))
    }

    fn send(&mut self, rows: &[u32], send: impl Fn(&mut Task)) -> Result<()> {
        self.save()?;
        let ids: Vec<TaskId> = rows.iter().map(|index| self.job.task_at(*index)).collect();
        self.change(ids, send)
    }

    /// Forgets the withheld answers that the evidence no longer lets stand, and those that are `unwanted`.
    fn discard(
        &mut self,
        waiting: &mut [Waiting],
        unwanted: impl Fn(&Waiting) -> bool,
    ) -> Result<()> {
        let (mut ids, mut paid, mut lost) = (Vec::new(), 0.0, 0.0);
        for it in waiting {
            let Some(plan) = it.row.plan else { continue };
            let was_paid = f64::from(plan != Plan::CLASSIFIER);
            paid += was_paid;
            if unwanted(it) || !self.evidence.lets_stand(plan, self.spec.goal) {
                lost += was_paid;
                it.row.plan = None;
                it.is_proven = false;
                ids.push(self.job.task_at(it.row.index));
            }
        }
        self.selection.write_off(lost / f64::max(paid, 1.0));
        withheld::discard(self.tx.sql, ids)
    }

    fn go_alone(&mut self, reason: Reason, waiting: &mut [Waiting]) -> Result<()> {
        self.discard(waiting, |answer| !answer.is_proven)?;
        self.selection.set_plan(Plan::ALONE);
        self.release(Stage::Alone(reason), u32::MAX, waiting)
    }

    /// Ends the test. The withheld answers stand, and the other tasks go.
    fn release(&mut self, stage: Stage, alone_from: u32, waiting: &[Waiting]) -> Result<()> {
        let goes_alone = |it: &&Waiting| it.row.plan.is_none() && it.row.index >= alone_from;
        self.selection.stage = stage;
        // If replies to its batches kept failing, the sample was answered in smaller ones.
        self.selection.size = self.selection.size.min(self.size_limit(self.selection.plan())?);
        self.selection.alone = waiting.iter().filter(goes_alone).count() as u32;
        let now = self.tx.now;
        if stage == Stage::Certified {
            self.selection.cleared = Some(now + 1);
            self.save()?;
            self.tx.effects.selecting_jobs.insert(self.job.id);
        } else {
            let answered = waiting.iter().filter(|it| it.row.plan.is_some()).map(|it| it.row.index);
            self.send(&answered.collect::<Vec<_>>(), |task| audit::release(task, now))?;
        }
        if self.spec.trains() {
            examples::forget(self.tx.sql, &self.job)?;
        }
        if alone_from < self.job.total {
            withheld::send_alone(self.tx.sql, &self.job, self.job.task_at(alone_from))?;
        }
        release_tasks(self.tx, Release::Withheld(&Filter::of(&self.job))).map(drop)
    }

    /// Before any task ends, since that changes the stored job.
    fn save(&mut self) -> Result<()> {
        self.job.selection = Some(self.selection.clone());
        jobs::save_progress(self.tx.sql, [&self.job])
    }

    fn save_evidence(&mut self) -> Result<()> {
        let mut profiles = self.tx.rows.profiles(self.spec, &self.job.company)?;
        profiles.instructions.evidence = self.evidence.clone();
        self.tx.rows.save_profiles(self.spec, &self.job.company, profiles);
        Ok(())
    }

    fn change(
        &mut self,
        ids: impl IntoIterator<Item = TaskId>,
        change: impl Fn(&mut Task),
    ) -> Result<()> {
        Vec::from_iter(ids).chunks(MOST_ROWS).try_for_each(|ids| {
            let mut tasks = tasks::load(self.tx.sql, ids.iter().copied())?;
            tasks.iter_mut().for_each(&change);
            save_tasks(self.tx, tasks)
        })
    }
}

fn in_test(waiting: &[Waiting]) -> Vec<Row> {
    waiting.iter().filter(|it| !it.is_proven).map(|it| it.row).collect()
}
