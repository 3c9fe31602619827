//! Sums over the tasks of a query.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use llm_batcher_base::config::Mode;
use llm_batcher_base::job::{GuaranteeView, LabelFigures, PlanFigures, Savings};
use llm_batcher_base::time::Millis;

use super::listing::{Listing, load_job};
use super::{Transaction, status};
use crate::consolidation::form;
use crate::messages;
use crate::policy::agreement::Agreement;
use crate::queue::job::{Counts, Job};
use crate::queue::task::Status;
use crate::queue::{ProcessId, TaskId};
use crate::spec::Spec;
use crate::storage::tasks::{self, Filter};
use crate::storage::{Result, requests};
use crate::trust::Trust;

/// A group can hold any number of instructions, and a result must stay short.
const MOST_WARNINGS: usize = 5;
const MOST_FIELDS: usize = 1_000;
/// In tasks read.
const COSTLY_TALLY: usize = 1_000;

/// Figures over all the tasks of a query.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub statuses: BTreeMap<Status, u64>,
    pub choices: BTreeMap<String, u64>,
    pub batched: u64,
    /// The sum of the times at which tasks became done or failed.
    pub end_times: Millis,
    pub savings: Option<Savings>,
    /// `None` where all the answers are free text.
    pub audit: Option<Agreement>,
    /// What is known of the answers, and what checking cost, in a sentence.
    pub trust: Option<String>,
    /// Their job gives out only checked answers as yet.
    pub is_under_test: bool,
    /// Where the tasks are of one job, and that has one.
    pub guarantee: Option<GuaranteeView>,
    /// Where they are of one job, and that mixes plans.
    pub plans: Vec<PlanFigures>,
    pub labels: Vec<LabelFigures>,
    /// Some of the tasks are of such a job.
    pub has_answerers: bool,
    /// Why that job is paused, if it has reached its cap.
    pub cap_reached: Option<String>,
    /// The top-level fields of the tasks' schemas.
    pub fields: Vec<form::Field>,
    pub warnings: Vec<String>,
}

impl Tally {
    pub fn count(&self, status: Status) -> u64 {
        self.statuses.get(&status).copied().unwrap_or(0)
    }

    pub fn pending(&self) -> u64 {
        self.count(Status::Queued) + self.count(Status::Running)
    }
}

impl Listing<'_, '_> {
    pub fn tally(&mut self) -> Result<Tally> {
        Ok(self.tally_after(None)?.0)
    }

    /// The tally, and the cache to make the next from. With an `earlier` cache of the same query,
    /// only the tasks that were unfinished then are read.
    pub fn tally_after(&mut self, earlier: Option<TallyCache>) -> Result<(Tally, TallyCache)> {
        let process = self.tx.me.id();
        let whole =
            || TallyCache { process, unfinished: vec![0..=TaskId::MAX], ..TallyCache::default() };
        let mut cache = earlier.filter(|it| it.process == process).unwrap_or_else(whole);
        let mut all = Counts::default();
        for range in std::mem::take(&mut cache.unfinished) {
            self.count(range, &mut cache, &mut all)?;
        }
        all.add(cache.ended.clone());
        let Counts { mut statuses, choices, checks, split, bill, batched, end_times, .. } = all;
        statuses.retain(|_, count| *count > 0);
        let mut warnings = cache.warnings.clone();
        if statuses.is_empty() {
            warnings.extend(self.tx.me.findings().replaced.as_ref().map(ToString::to_string));
        }

        let job = cache.job.as_ref().filter(|_| !cache.has_more_jobs);
        if let Some(job) = job.filter(|_| batched == 0) {
            warnings.extend(trade_off(self.tx, job)?);
        }
        let evidence = match cache
            .first_spec
            .as_ref()
            .zip(cache.job.as_ref())
            .filter(|_| cache.profiles.len() == 1)
        {
            Some((spec, job)) => {
                Some(self.tx.rows.profiles(spec, &job.company)?.instructions.evidence)
            }
            None => None,
        };
        let skipped = statuses.get(&Status::Skipped).copied().unwrap_or(0) as u32;
        let trust = checks.as_ref().map(|checks| Trust {
            checks,
            evidence: evidence.as_ref(),
            selection: job.and_then(|job| job.selection.as_ref()),
            job_answers: job.map_or(0, |job| job.total.saturating_sub(skipped)),
            has_ended: job.is_some_and(|job| job.pending == 0),
            spec: cache.first_spec.as_deref(),
        });
        warnings.extend(trust.as_ref().and_then(Trust::warning));
        let has_news =
            statuses.contains_key(&Status::Done) || job.is_some_and(|job| job.selection.is_some());
        let has_answerers = split.is_some();
        let split = split.zip(cache.first_spec.as_deref()).filter(|_| job.is_some());
        let tally = Tally {
            statuses,
            has_answerers,
            plans: split.as_ref().map(|(split, spec)| split.plans(spec, bill)).unwrap_or_default(),
            labels: split.map(|(split, _)| split.labels()).unwrap_or_default(),
            batched,
            end_times,
            choices: choices.unwrap_or_default(),
            savings: (bill.requests + bill.repeats > 0.0).then(|| bill.into()),
            audit: trust.as_ref().and_then(Trust::agreement),
            trust: trust.as_ref().filter(|_| has_news).map(Trust::sentence),
            is_under_test: job.is_some_and(Job::is_under_test),
            guarantee: trust.as_ref().and_then(Trust::guarantee),
            cap_reached: job.and_then(Job::reached_cap).map(messages::cap_reached),
            fields: cache.fields.clone(),
            warnings,
        };
        Ok((tally, cache))
    }

    /// Counts the ended tasks of `range` into `cache`, and the others into `unfinished`. A large job
    /// that is wholly in the list is not read, since it keeps count itself.
    fn count(
        &mut self,
        range: RangeInclusive<TaskId>,
        cache: &mut TallyCache,
        unfinished: &mut Counts,
    ) -> Result<()> {
        let (sql, tx) = (self.tx.sql, &mut *self.tx);
        let filter = self.filter.within(range);
        let (mut next, mut follows_unfinished) = (Some(0), false);
        while let Some(start) = next.take() {
            let (mut job_id, mut spec) = (0, None);
            filter.starting_at(start).each(sql, |task, _| {
                let (mut last, mut whole) = (task.id, None);
                if std::mem::replace(&mut job_id, task.job) != task.job {
                    let job = load_job(tx, &task)?;
                    spec = tx.spec_of(&job)?;
                    cache.note_job(&job);
                    spec.iter().try_for_each(|spec| cache.note_spec(tx, spec, &job.company))?;
                    if job.counts.is_some() && covers(&filter, &job) {
                        (last, next) = (job.last_task(), Some(job.last_task() + 1));
                        whole = Some((job.pending > 0, counts_of(tx, job)?));
                    }
                }
                let is_pending = whole.as_ref().map_or(task.status().is_pending(), |it| it.0);
                let counts = if is_pending { &mut *unfinished } else { &mut cache.ended };
                match whole {
                    Some((_, job)) => counts.add(job),
                    None => counts.add_task(&task, spec.as_deref()),
                }
                match cache.unfinished.last_mut().filter(|_| follows_unfinished) {
                    Some(run) if is_pending => *run = *run.start()..=last,
                    _ => cache.unfinished.extend(is_pending.then_some(task.id..=last)),
                }
                (follows_unfinished, cache.tasks_read) = (is_pending, cache.tasks_read + 1);
                Ok(next.is_none())
            })?;
        }
        Ok(())
    }
}

/// What a tally has found that cannot change, and where the rest is.
#[derive(Debug, Clone, Default)]
pub struct TallyCache {
    /// The process that made it. That ID changes when the store is replaced, and task IDs then mean other tasks.
    process: ProcessId,
    ended: Counts,
    unfinished: Vec<RangeInclusive<TaskId>>,
    profiles: HashSet<String>,
    first_spec: Option<Arc<Spec>>,
    warnings: Vec<String>,
    fields: Vec<form::Field>,
    tasks_read: usize,
    /// The first, as it was last seen.
    job: Option<Job>,
    has_more_jobs: bool,
}

impl TallyCache {
    /// Whether the next tally would cost much less with it than without.
    pub fn is_worth_keeping(&self) -> bool {
        self.tasks_read > COSTLY_TALLY && self.unfinished.len() < self.tasks_read / 10
    }

    fn note_job(&mut self, job: &Job) {
        self.has_more_jobs |= self.job.as_ref().is_some_and(|first| first.id != job.id);
        if !self.has_more_jobs {
            self.job = Some(job.clone());
        }
    }

    fn note_spec(
        &mut self,
        tx: &mut Transaction<'_>,
        spec: &Arc<Spec>,
        company: &str,
    ) -> Result<()> {
        self.first_spec.get_or_insert_with(|| Arc::clone(spec));
        if !self.profiles.insert(spec.profile.clone()) {
            return Ok(());
        }
        let mut fields = spec.instructions.schema.as_ref().map(form::fields).unwrap_or_default();
        fields.retain(|field| self.fields.iter().all(|known| known.name != field.name));
        self.fields.extend(fields.into_iter().take(MOST_FIELDS - self.fields.len()));
        if self.warnings.len() < MOST_WARNINGS {
            let profiles = tx.rows.profiles(spec, company)?;
            let found = [
                messages::batch_warning(&profiles.instructions, spec),
                messages::schema_warning(&profiles, spec),
            ];
            self.warnings.extend(found.into_iter().flatten().map(|warning| warning.message));
        }
        Ok(())
    }
}

/// Says what batches would have changed for a `job` whose tasks go alone, if they wait for the request limit.
fn trade_off(tx: &mut Transaction<'_>, job: &Job) -> Result<Option<String>> {
    let is_weighed =
        |spec: &Arc<Spec>| spec.mode == Mode::Auto && job.group.is_none() && job.total > 1;
    let Some(spec) = tx.spec_of(job)?.filter(is_weighed) else { return Ok(None) };
    let credits = status::credits(tx, &spec.destination.pool)?;
    let found = tx.price(job, |cost_model| {
        let seen =
            Some(cost_model.profiles.instructions.calibration.lone).filter(|it| !it.is_empty())?;
        cost_model.trade_off(seen.work.of_one() * f64::from(job.total), &credits)
    })?;
    Ok(found.flatten().map(messages::trade_off))
}

fn covers(filter: &Filter, job: &Job) -> bool {
    let none_ended_before = |since| since <= job.submitted_at || job.pending == job.total;
    (filter.ids.is_none() && filter.label.is_none() && filter.agent.is_none())
        && filter.range.contains(&job.first_task)
        && filter.range.contains(&job.last_task())
        && filter.since.is_none_or(none_ended_before)
}

/// A job counts its finished tasks. The running ones are in the few requests that are in flight.
fn counts_of(tx: &Transaction<'_>, job: Job) -> Result<Counts> {
    let mut sent =
        if job.pending > 0 { requests::tasks_of(tx.sql, &job.company)? } else { Vec::new() };
    sent.retain(|task| (job.first_task..=job.last_task()).contains(task));
    let running = tasks::unfinished_among(tx.sql, sent)?.len() as u64;
    let mut counts = job.counts.unwrap_or_default();
    let queued = u64::from(job.pending).saturating_sub(running);
    counts.statuses.extend([(Status::Running, running), (Status::Queued, queued)]);
    Ok(counts)
}
