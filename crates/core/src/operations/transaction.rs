//! A transaction, with the rows that its operations have in common.
//!
//! Accounts, profiles and jobs are loaded once, changed in memory, and written as sets at the end.
//! So the statements of a transaction grow neither with a batch nor much with the operations in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use llm_batcher_base::event::{self, Event, Fact};
use llm_batcher_base::time::{DAY, MINUTE, Millis};
use tracing::Level;

use super::lease::Reservation;

use super::row_cache::RowCache;
use super::runtime::Process;
use super::{followers, summary};
use crate::messages;
use crate::policy::savings::Bill;
use crate::policy::terms::Terms;
use crate::queue::accounts::{Accounts, CompanyAccount, Pool};
use crate::queue::job::Job;
use crate::queue::pricing::Pricing;
use crate::queue::profile::Profiles;
use crate::queue::prognosis::{Prognosis, Stop};
use crate::queue::task::{Ending, State, Status, Task};
use crate::queue::{AccountId, JobId, ProcessId, TaskId};
use crate::spec::Spec;
use crate::storage::profiles::StoredProfile;
use crate::storage::tasks::{Filter, Release};
use crate::storage::{self, MOST_ROWS, Moment, Result, Sql};

/// A profile that has learnt nothing is written only this often, to show that it is in use.
const PROFILE_REFRESH: Millis = MINUTE;

pub struct Transaction<'a> {
    /// Rows that are cached below may be stale in the database until the transaction is finished.
    pub sql: Sql<'a>,
    pub(super) me: &'a Process,
    pub now: Millis,
    pub wall: Millis,
    pub(super) effects: Effects,
    /// Jobs whose guarantee is being tested, and whose tasks have had news.
    pub(super) under_test: BTreeSet<JobId>,
    /// Jobs whose end is worth telling.
    finished: Vec<JobId>,
    pools: RowCache<String, Pool>,
    companies: RowCache<AccountId, CompanyAccount>,
    bills: RowCache<String, Bill>,
    profiles: RowCache<String, StoredProfile>,
    jobs: RowCache<JobId, Job>,
    /// What the cached pools' counts of unfinished tasks add to the stored ones.
    unflushed_tasks: i64,
    /// An account has become busy, and the database does not know yet.
    line_has_grown: bool,
    events: Vec<Event>,
    ended: Ended,
}

/// By company and group.
type Ended = BTreeMap<(String, Option<String>), event::Tasks>;

/// What is to happen once a transaction has committed.
#[derive(Default)]
pub(super) struct Effects {
    pub ended: Vec<TaskId>,
    pub after_commit: Vec<Box<dyn FnOnce()>>,
    pub reservations: Vec<Reservation>,
    pub dead: Vec<ProcessId>,
    pub events: bool,
    pub cancellations: bool,
    pub purged: bool,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(sql: Sql<'a>, me: &'a Process, Moment { now, wall }: Moment) -> Self {
        let (pools, companies, bills, profiles, jobs) = Default::default();
        let (effects, unflushed_tasks, line_has_grown, events, ended) = Default::default();
        Self {
            sql,
            me,
            now,
            wall,
            effects,
            under_test: BTreeSet::new(),

            finished: Vec::new(),
            pools,
            companies,
            bills,
            profiles,
            jobs,
            unflushed_tasks,
            line_has_grown,
            events,
            ended,
        }
    }

    /// How far the queue's clock is ahead of the wall's.
    pub fn skew(&self) -> Millis {
        self.now - self.wall
    }

    pub(super) fn today(&self) -> i64 {
        self.wall / DAY
    }

    /// Runs `action` if this commits, and before anyone hears that it has.
    pub fn after_commit(&mut self, action: impl FnOnce() + 'static) {
        self.effects.after_commit.push(Box::new(action));
    }

    pub fn emit(&mut self, company: &str, fact: Fact) {
        self.emit_at(self.wall, company, fact);
    }

    pub(super) fn emit_at(&mut self, at: Millis, company: &str, fact: Fact) {
        self.events.push(Event { id: String::new(), at, company: company.into(), fact });
    }

    /// Logs that `job` sets out with so many `tasks`.
    pub(super) fn log_start(&mut self, job: &Job, tasks: u32) {
        if tracing::enabled!(Level::INFO) {
            let (key, company, group) = (job.key.clone(), job.company.clone(), job.group.clone());
            self.after_commit(move || {
                tracing::info!(job = key, company, group, tasks, "job started")
            });
        }
    }

    fn log_health(&mut self, pool: &Pool) {
        let state = |pool: &Pool| pool.health.trouble().map(|(state, ..)| state);
        if self.pools.get(&pool.key).is_none_or(|before| state(before) == state(pool)) {
            return;
        }
        let endpoint = self.me.setup.endpoints.usable().find(|endpoint| endpoint.pool == pool.key);
        let provider = endpoint.map(|endpoint| endpoint.name.clone()).unwrap_or_default();
        let state = state(pool).map_or("healthy", <&str>::from);
        let cause = pool.health.trouble().map(|(_, _, cause)| messages::trouble(cause, &provider));
        self.after_commit(move || {
            tracing::warn!(provider, state, cause, "the provider is now {state}")
        });
    }

    /// `None` if it is damaged.
    pub(super) fn spec(&self, hash: &str) -> Result<Option<Arc<Spec>>> {
        if let Some(spec) = self.me.cached_spec(hash) {
            return Ok(Some(spec));
        }
        let body = storage::jobs::spec(self.sql, hash)?;
        let spec = body.and_then(|body| Spec::stored_as(hash.into(), body).ok()).map(Arc::new);
        Ok(spec.map(|spec| self.me.cache_spec(&spec)))
    }

    pub(super) fn spec_of(&self, job: &Job) -> Result<Option<Arc<Spec>>> {
        job.spec.as_ref().map_or(Ok(None), |hash| self.spec(hash))
    }

    /// The terms of the provider of `spec`, if this process has it.
    pub(super) fn terms(&self, spec: &Spec) -> Option<Terms> {
        let endpoint = self.me.setup.on_route(&spec.route, &spec.provider)?;
        Some(endpoint.terms_at(self.wall))
    }

    /// Lets `ask` price tasks of `job`, if this process has their provider.
    pub(super) fn price<T>(
        &mut self,
        job: &Job,
        ask: impl FnOnce(Pricing<'_>) -> T,
    ) -> Result<Option<T>> {
        let Some(spec) = self.spec_of(job)? else { return Ok(None) };
        let (profiles, now) = (&self.profiles(&spec, &job.company)?, self.now);
        Ok(self
            .terms(&spec)
            .map(|terms| ask(Pricing { spec: &spec, terms: &terms, profiles, now })))
    }

    pub(super) fn job(&mut self, id: JobId) -> Result<Option<&Job>> {
        self.load_jobs([id])?;
        Ok(self.jobs.get(&id))
    }

    /// A job that has been loaded.
    pub(super) fn change_job(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.change(&id)
    }

    /// Caches a job that has just been stored.
    pub(super) fn keep_job(&mut self, job: Job) {
        self.under_test.extend(job.is_under_test().then_some(job.id));
        self.finished.extend(is_worth_telling(&job).then_some(job.id));
        self.jobs.keep(job.id, job);
    }

    pub(super) fn load_jobs(&mut self, ids: impl IntoIterator<Item = JobId>) -> Result<()> {
        let missing: BTreeSet<_> =
            ids.into_iter().filter(|id| self.jobs.get(id).is_none()).collect();
        storage::jobs::load(self.sql, missing)?
            .into_iter()
            .for_each(|job| self.jobs.keep(job.id, job));
        Ok(())
    }

    /// A copy, to be given to [`Self::save_accounts`] before any task is saved.
    pub(super) fn accounts(&mut self, id: AccountId) -> Result<Option<Accounts>> {
        self.load_accounts(id)?;
        let copy = |company: &CompanyAccount| {
            let (pool, today) = (self.pools.get(&company.pool)?, self.bills.get(&company.company)?);
            Some(Accounts { pool: pool.clone(), company: company.clone(), today: *today })
        };
        Ok(self.companies.get(&id).and_then(copy))
    }

    pub(super) fn save_accounts(&mut self, Accounts { pool, company, today }: Accounts) {
        self.log_health(&pool);
        self.bills.set(company.company.clone(), today);
        self.pools.set(pool.key.clone(), pool);
        self.companies.set(company.id, company);
    }

    pub(super) fn load_accounts(&mut self, id: AccountId) -> Result<()> {
        if self.companies.get(&id).is_none()
            && let Some(found) = storage::accounts::load(self.sql, id, self.today())?
        {
            self.bills.keep(found.company.company.clone(), found.today);
            self.pools.keep(found.pool.key.clone(), found.pool);
            self.companies.keep(id, found.company);
        }
        Ok(())
    }

    pub(super) fn set_busy(&mut self, account: AccountId, busy: bool) -> Result<()> {
        self.load_accounts(account)?;
        if self.companies.get(&account).is_some_and(|company| company.busy != busy) {
            self.companies.change(&account).into_iter().for_each(|company| company.busy = busy);
            self.line_has_grown |= busy;
        }
        Ok(())
    }

    pub(super) fn count_unfinished(&mut self, account: AccountId, more: i64) -> Result<()> {
        self.load_accounts(account)?;
        let Some(company) = self.companies.change(&account) else { return Ok(()) };
        company.unfinished += more;
        self.pools.change(&company.pool).into_iter().for_each(|pool| pool.unfinished += more);
        self.unflushed_tasks += more;
        Ok(())
    }

    pub(super) fn unflushed_tasks(&self) -> i64 {
        self.unflushed_tasks
    }

    pub fn profiles(&mut self, spec: &Spec, company: &str) -> Result<Profiles> {
        let keys = profile_keys(spec, company);
        if keys.iter().any(|key| self.profiles.get(key).is_none()) {
            let found = storage::profiles::load(self.sql, &keys)?;
            let unknown = keys.clone().map(|key| (key, StoredProfile::default()));
            found.into_iter().chain(unknown).for_each(|(key, it)| self.profiles.keep(key, it));
        }
        let [own, model, company] = keys
            .map(|key| self.profiles.get(&key).map(|it| it.profile.clone()).unwrap_or_default());
        Ok(Profiles { own, model, company })
    }

    pub(super) fn save_profiles(&mut self, spec: &Spec, company: &str, profiles: Profiles) {
        let warnings = [
            messages::batch_warning(&profiles.own, spec),
            None,
            messages::schema_warning(&profiles, spec),
        ];
        let changed = [profiles.own, profiles.model, profiles.company].into_iter().zip(warnings);
        for (key, (profile, warning)) in profile_keys(spec, company).into_iter().zip(changed) {
            let before = self.profiles.get(&key).cloned().unwrap_or_default();
            // What a provider rejects is tried again in time, however much it is used.
            let is_stale = key == spec.profile
                && (self.now - before.used_at >= PROFILE_REFRESH || warning != before.warning);
            if profile != before.profile || is_stale {
                let (company, used_at) = (company.into(), self.now);
                self.profiles.set(key, StoredProfile { profile, company, warning, used_at });
            }
        }
    }

    /// Tells a job how a request for it ended, which may stop it.
    pub(super) fn prognose(
        &mut self,
        job: JobId,
        observe: impl FnOnce(&mut Prognosis) -> Option<Stop>,
    ) {
        if let Some(job) = self.jobs.change(&job) {
            let why = observe(&mut job.prognosis);
            job.stop(why);
        }
    }

    /// Stops every job that waits for `pool`, or those of one `spec`.
    pub(super) fn stop_jobs(&mut self, pool: &str, spec: Option<&str>, why: Stop) -> Result<()> {
        self.flush_jobs()?;
        storage::jobs::stop_all(self.sql, pool, spec, &why.into())
    }

    /// The one way that loaded tasks are written: their jobs, accounts and the monitor follow.
    pub(super) fn save_tasks(&mut self, mut tasks: Vec<Task>) -> Result<()> {
        // Becoming a request's is no news to a job.
        let has_news = |task: &Task| !matches!(task.state, State::Running(_));
        self.load_jobs(tasks.iter().filter(|task| has_news(task)).map(|task| task.job))?;
        for task in
            tasks.iter_mut().filter(|task| has_news(task) || task.news.billed != Bill::default())
        {
            self.follow(task)?;
        }
        storage::tasks::update(self.sql, &tasks)?;
        tasks.retain(|task| {
            let has_ended_as_leader = task.news.ended_from.is_some() && !task.news.was_following;
            has_ended_as_leader && self.jobs.get(&task.job).is_some_and(|job| job.has_followers)
        });
        if tasks.is_empty() { Ok(()) } else { followers::follow(self, tasks) }
    }

    fn follow(&mut self, task: &mut Task) -> Result<()> {
        if let Some(before) = task.news.ended_from {
            self.effects.ended.push(task.id);
            self.effects.cancellations |=
                before == Status::Running && task.state.status() == Status::Cancelled;
        }
        self.load_jobs([task.job])?;
        let Some(job) = self.jobs.change(&task.job) else { return Ok(()) };
        job.follow(task, self.now);
        self.under_test.extend(job.is_under_test().then_some(job.id));
        let account = job.account;
        if task.news.ended_from.is_none() {
            // The request of a cancelled task is billed after its job has ended.
            if job.pending == 0 && job.is_listed && !self.finished.contains(&job.id) {
                self.finished.push(job.id);
            }
            let has_become_ready = account.filter(|_| task.state == State::Ready);
            return has_become_ready.map_or(Ok(()), |account| self.set_busy(account, true));
        }
        if let Some(job) = self.jobs.get(&task.job) {
            let spec = self.spec_of(job)?;
            if !spec.as_ref().is_some_and(|spec| spec.is_comparison) {
                job.report(task, ended_of(&mut self.ended, job), self.now);
            }
            let can_be_retried = spec.is_some_and(|spec| spec.call.is_none());
            task.news.keeps_input = can_be_retried && task.state.status() == Status::Failed;
            self.finished.extend(is_worth_telling(job).then_some(job.id));
        }
        let Some(account) = account else { return Ok(()) };
        if task.news.credited != Bill::default()
            && let Some(mut accounts) = self.accounts(account)?
        {
            accounts.today += task.news.credited;
            self.save_accounts(accounts);
        }
        self.count_unfinished(account, -1)
    }

    /// Tells the monitor of a task that was done as soon as `job` was submitted.
    pub(super) fn report_done(&mut self, job: &Job, task: &Task) {
        job.report(task, ended_of(&mut self.ended, job), self.now);
    }

    /// Ends the unfinished tasks of `filter`, and counts them.
    pub(super) fn end_tasks(&mut self, filter: Filter, ending: &Ending) -> Result<usize> {
        self.end_tasks_but(filter, ending, |_| false)
    }

    /// The count includes those that are spared.
    pub(super) fn end_tasks_but(
        &mut self,
        filter: Filter,
        ending: &Ending,
        is_spared: impl Fn(&Task) -> bool,
    ) -> Result<usize> {
        let (mut filter, mut count) = (filter.unfinished(), 0);
        loop {
            let mut tasks = filter.first(self.sql, MOST_ROWS)?;
            let Some(last) = tasks.last() else { return Ok(count) };
            (filter, count) = (filter.starting_at(last.id + 1), count + tasks.len());
            tasks.retain(|task| !is_spared(task));
            tasks.iter_mut().for_each(|task| task.end(ending.clone(), self.now));
            self.save_tasks(tasks)?;
        }
    }

    /// Puts waiting tasks in line, and counts them.
    pub(super) fn release(&mut self, which: Release<'_>) -> Result<usize> {
        let accounts = storage::tasks::release(self.sql, which, self.now)?;
        let distinct: BTreeSet<_> = accounts.iter().copied().collect();
        distinct.into_iter().try_for_each(|account| self.set_busy(account, true))?;
        Ok(accounts.len())
    }

    /// Lets the database order the busy accounts. With `charged`, their service has changed enough
    /// to matter too.
    pub(super) fn flush_line(&mut self, charged: bool) -> Result<()> {
        if std::mem::take(&mut self.line_has_grown) || charged {
            storage::accounts::save_companies(
                self.sql,
                self.companies.take_changed().map(|it| it.1),
            )?;
        }
        Ok(())
    }

    /// Writes what is cached of jobs and forgets it, before a statement that reads or changes them.
    pub(super) fn flush_jobs(&mut self) -> Result<()> {
        storage::jobs::save_progress(self.sql, self.jobs.take_changed().map(|it| it.1))?;
        self.jobs = RowCache::default();
        Ok(())
    }

    /// Writes all that is cached. The transaction can then be committed.
    pub(super) fn finish(mut self) -> Result<Effects> {
        let (sql, today) = (self.sql, self.today());
        let finished = std::mem::take(&mut self.finished);
        let cached: Vec<Job> = (finished.iter().take(summary::JOBS_AHEAD))
            .filter_map(|id| self.jobs.get(id).cloned())
            .collect();
        self.flush_jobs()?;
        // So that these reads go together with the next.
        summary::prefetch(&self, &cached)?;
        let mut finished = storage::jobs::load(sql, finished)?;
        finished.retain(|job| job.pending == 0);
        summary::report_ends(&mut self, &finished)?;
        self.flush_line(true)?;
        storage::accounts::save_pools(sql, self.pools.take_changed().map(|it| it.1))?;
        storage::accounts::save_bills(sql, today, self.bills.take_changed())?;
        storage::profiles::save(sql, self.profiles.take_changed())?;
        for ((company, group), fact) in std::mem::take(&mut self.ended) {
            if fact.done + fact.failed + fact.expired > 0 {
                self.emit(&company, Fact::Tasks(event::Tasks { group, ..fact }));
            }
        }
        let first = self.me.number_events(self.events.len());
        storage::events::insert(sql, &self.me.event_source, first, &self.events)?;
        Ok(Effects { events: !self.events.is_empty(), ..self.effects })
    }
}

fn is_worth_telling(job: &Job) -> bool {
    job.pending == 0 && (job.is_listed || tracing::enabled!(Level::INFO))
}

fn ended_of<'a>(ended: &'a mut Ended, job: &Job) -> &'a mut event::Tasks {
    ended.entry((job.company.clone(), job.group.clone())).or_default()
}

/// Those of the own, the model's and the company's profile.
pub(super) fn profile_keys(spec: &Spec, company: &str) -> [String; 3] {
    [spec.profile.clone(), spec.model.clone(), format!("{}/{company}", spec.model)]
}
