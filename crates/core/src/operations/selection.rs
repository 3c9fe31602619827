//! Takes the next step for a job that proves a goal, once the last has come back.

use std::collections::HashMap;

use llm_batcher_base::time::Millis;
use llm_batcher_store::MOST_ROWS;

use super::Transaction;
use super::task_changes::{release_tasks, save_tasks};
use crate::cost::CostModel;
use crate::policy::evidence::{Evidence, FEW_VALUES};
use crate::policy::selector::{Finding, Reason, Row, Selector, Step};
use crate::queue::job::{Job, seed_of};
use crate::queue::selection::{self, Selection, Stage};
use crate::queue::task::{Task, Transition};
use crate::queue::{TaskId, audit};
use crate::spec::Spec;
use crate::storage::tasks::withheld::{self, Waiting};
use crate::storage::tasks::{self, Filter, Release};
use crate::storage::{Result, jobs};

/// So many lone answers show whether a schema's strings are copied or freely worded.
const FIELD_CHECKS: usize = FEW_VALUES as usize;

/// Looks at the jobs that have had news, until none has more. Returns whether any has moved.
pub(super) fn advance(tx: &mut Transaction<'_>) -> Result<bool> {
    let mut has_moved = false;
    while let Some(id) = tx.effects.selecting_jobs.pop_first() {
        let Some(job) = jobs::by_id(tx.sql, id)? else { continue };
        let (Some(selection), Some(spec)) = (job.selection.clone(), tx.spec_of(&job)?) else {
            continue;
        };
        let is_moving = job.pending > 0 && withheld::is_moving(tx.sql, &job)?;
        let evidence = tx.rows.profiles(&spec, &job.company)?.instructions.evidence;
        let mut selecting = Selecting { tx, job, selection, spec: &spec, evidence };
        has_moved |= match selecting.selection.stage {
            Stage::Testing if !is_moving => selecting.test().map(|()| true)?,
            Stage::Certified => selecting.watch(is_moving)?,
            _ => false,
        };
    }
    Ok(has_moved)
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
    /// Gives out the answers that later checks have cleared, or starts another test. Returns whether it has done either.
    fn watch(&mut self, is_moving: bool) -> Result<bool> {
        let is_condemned = self.selection.size > self.evidence.limit(self.spec.goal);
        let is_alarmed = is_condemned || self.selection.is_alarmed(!is_moving);
        if is_alarmed && self.job.pending > 0 {
            self.selection = self.selection.renewed();
            self.save()?;
            withheld::delete_selector(self.tx.sql, self.job.id)?;
            tasks::hold_back(
                self.tx.sql,
                Transition::RETEST,
                self.job.first_task..=self.job.last_task(),
            )?;
            self.tx.effects.selecting_jobs.insert(self.job.id);
            return Ok(true);
        }
        let cleared = if is_moving { self.selection.cleared } else { Some(Millis::MAX) };
        let Some(before) = cleared.filter(|_| self.job.pending > 0) else { return Ok(false) };
        self.selection.cleared = None;
        self.save()?;
        let (cleared, now) = (withheld::with_answers(self.tx.sql, &self.job, before)?, self.tx.now);
        self.change(cleared.iter().copied(), |task| audit::release(task, now))?;
        Ok(!cleared.is_empty())
    }

    fn test(&mut self) -> Result<()> {
        let mut waiting = withheld::waiting(self.tx.sql, &self.job)?;
        if self.job.stopped.is_some() || waiting.is_empty() && self.selection.lost > 0 {
            return self.go_alone(Reason::Cut, &mut waiting);
        }
        let mut selector = match withheld::selector(self.tx.sql, self.job.id)? {
            Some(selector) => selector,
            None => self.begin(&mut waiting)?,
        };
        let (goal, now) = (self.selection.goal, self.tx.now);
        loop {
            let step = self.next_step(&mut selector, &waiting)?;
            self.selection.size = selector.size();
            withheld::save_selector(self.tx.sql, self.job.id, &selector)?;
            return match step {
                Step::Batch(rows) => self.send(&rows, |task| task.requeue(0, now)),
                Step::Check(mut rows) => {
                    // If the answers are all free text, the other checks would be wasted.
                    if self.spec.shape.as_ref().is_some_and(|it| !it.has_facts)
                        && !self.evidence.has_seen_fields()
                    {
                        rows.truncate(FIELD_CHECKS);
                    }
                    self.send(&rows, |task| audit::ask_alone(task, now))
                }
                Step::Discard(plan) => {
                    self.evidence.adopt(plan.size, plan.record, goal);
                    self.save_evidence()?;
                    self.discard(&mut waiting, |answer| !answer.is_proven)?;
                    continue;
                }
                Step::Release { alone_from } => {
                    self.release(Stage::Certified, alone_from, &waiting)
                }
                Step::StopChecking => self.release(Stage::Unchecked, u32::MAX, &waiting),
                Step::GiveUp(reason) => self.go_alone(reason, &mut waiting),
            };
        }
    }

    fn begin(&mut self, waiting: &mut [Waiting]) -> Result<Selector> {
        self.discard(waiting, |_| false)?;
        let rows = in_test(waiting);
        let tokens = waiting.iter().map(|it| f64::from(it.tokens)).sum::<f64>()
            / waiting.len().max(1) as f64;
        let accounts = self.job.account.map(|id| self.tx.rows.accounts(id)).transpose()?.flatten();
        let credits = accounts.unwrap_or_default().pool.credits;
        let (goal, seed) =
            (self.selection.goal, seed_of(&self.job.key) ^ u64::from(self.job.pending));
        let begin =
            |model: CostModel<'_>| selection::selector(goal, &rows, tokens, model, &credits, seed);
        // Without the provider there are no plans, and asking alone keeps any goal.
        let no_plans = || Selector::new(goal, 0, Vec::new(), Reason::Unbatched, seed);
        Ok(self.tx.price(&self.job, begin)?.unwrap_or_else(no_plans))
    }

    fn next_step(&self, selector: &mut Selector, waiting: &[Waiting]) -> Result<Step> {
        let is_guarantee = self.selection.goal.is_guarantee;
        if self.evidence.compares_nothing() {
            return Ok(if is_guarantee {
                Step::GiveUp(Reason::NothingToCompare)
            } else {
                Step::StopChecking
            });
        }
        // Other jobs' checks, or answers under the wrong IDs, may have condemned it.
        if selector.size() > self.evidence.limit(self.spec.goal) {
            return Ok(selector.condemn());
        }
        let drawn =
            tasks::load(self.tx.sql, selector.drawn().map(|index| self.job.task_at(index)))?;
        let findings: HashMap<u32, Finding> = drawn
            .iter()
            .filter_map(|task| Some((self.job.index_of(task.id), task.check?.finding)))
            .collect();
        Ok(selector
            .next(&in_test(waiting), self.selection.lost, |index| findings.get(&index).copied()))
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
        let mut ids = Vec::new();
        for it in waiting.iter_mut().filter(|it| it.row.is_batched) {
            if unwanted(it) || !self.evidence.lets_stand(it.batch_size, self.spec.goal) {
                it.row.is_batched = false;
                it.is_proven = false;
                ids.push(self.job.task_at(it.row.index));
            }
        }
        if ids.is_empty() {
            return Ok(());
        }
        self.selection.write_off();
        self.change(ids, |task| task.audit = None)
    }

    fn go_alone(&mut self, reason: Reason, waiting: &mut [Waiting]) -> Result<()> {
        self.discard(waiting, |answer| !answer.is_proven)?;
        self.selection.size = 1;
        self.release(Stage::Alone(reason), u32::MAX, waiting)
    }

    /// Ends the test. The withheld answers stand, and the other tasks go.
    fn release(&mut self, stage: Stage, alone_from: u32, waiting: &[Waiting]) -> Result<()> {
        // If replies to its batches kept failing, the sample was answered in smaller ones.
        let largest = self.tx.rows.profiles(self.spec, &self.job.company)?.batch_limit(self.spec);
        let goes_alone = |it: &&Waiting| !it.row.is_batched && it.row.index >= alone_from;
        self.selection.stage = stage;
        self.selection.size = self.selection.size.min(largest);
        self.selection.alone = waiting.iter().filter(goes_alone).count() as u32;
        let answered = waiting.iter().filter(|it| it.row.is_batched).map(|it| it.row.index);
        let now = self.tx.now;
        self.send(&answered.collect::<Vec<_>>(), |task| audit::release(task, now))?;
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
