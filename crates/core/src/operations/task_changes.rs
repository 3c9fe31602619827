//! Saves changed tasks, with all that follows: for their jobs, their accounts, the monitor, and the equal tasks
//! that wait for their answers.

use std::collections::{BTreeMap, BTreeSet};

use super::Transaction;
use crate::cost::bill::Bill;
use crate::queue::job::Job;
use crate::queue::task::{Ending, State, Status, Task};
use crate::queue::{JobId, TaskId};
use crate::storage::tasks::{self, Filter, Release, followers};
use crate::storage::{MOST_ROWS, Result, jobs};

pub fn save_tasks(tx: &mut Transaction<'_>, tasks: Vec<Task>) -> Result<()> {
    let concerned = tasks.iter().filter(|task| task.concerns_its_job()).map(|task| task.job);
    let jobs = jobs::by_ids(tx.sql, concerned)?;
    save_tasks_and_jobs(tx, tasks, jobs)
}

/// The same, where the caller has loaded their `jobs` to change them too.
pub fn save_tasks_and_jobs(
    tx: &mut Transaction<'_>,
    mut tasks: Vec<Task>,
    mut jobs: BTreeMap<JobId, Job>,
) -> Result<()> {
    for task in tasks.iter_mut().filter(|task| task.concerns_its_job()) {
        if let Some(job) = jobs.get_mut(&task.job) {
            job.note_change(task, tx.now);
            note_change(tx, job, task)?;
        }
    }
    tasks::update(tx.sql, &tasks)?;
    jobs::save_progress(tx.sql, jobs.values())?;

    tasks.retain(|task| {
        let has_ended_as_leader = task.news.ended_from.is_some() && !task.news.was_following;
        has_ended_as_leader && jobs.get(&task.job).is_some_and(|job| job.has_followers)
    });
    if tasks.is_empty() { Ok(()) } else { end_followers(tx, tasks, &jobs) }
}

fn note_change(tx: &mut Transaction<'_>, job: &Job, task: &mut Task) -> Result<()> {
    // A cancelled task's request is billed after its job has ended, and the monitor then hears of the job again.
    if task.news.ended_from.is_some() || job.pending > 0 || job.is_listed {
        tx.effects.note_job(job);
    }
    let Some(status_before) = task.news.ended_from else {
        return match (job.account, task.state()) {
            (Some(account), State::Ready) => tx.rows.set_busy(account, true),
            _ => Ok(()),
        };
    };
    tx.effects.ended_tasks.push(task.id);
    tx.effects.has_cancelled_running_task |=
        status_before == Status::Running && task.status() == Status::Cancelled;
    let spec = tx.spec_of(job)?;
    // The monitor has counted an earlier run's answer once already.
    let is_reused = task.status() == Status::Done && task.sent_at.is_none();
    if !spec.as_ref().is_some_and(|spec| spec.is_comparison || is_reused) {
        tx.effects.count_task(job, task, tx.now);
    }
    let is_example = job.is_under_test() && spec.as_ref().is_some_and(|spec| spec.trains());
    let can_be_retried = spec.is_some_and(|spec| !spec.is_live_call());
    task.news.keeps_input = match task.status() {
        Status::Failed => can_be_retried,
        Status::Done => is_example,
        _ => false,
    };

    let Some(account) = job.account else { return Ok(()) };
    if task.news.credited != Bill::default()
        && let Some(mut accounts) = tx.rows.accounts(account)?
    {
        accounts.today += task.news.credited;
        tx.rows.save_accounts(accounts);
    }
    tx.rows.count_unfinished(account, -1)
}

/// The followers of `leaders` end as those just have, except that the first follower of a cancelled one takes over.
fn end_followers(
    tx: &mut Transaction<'_>,
    leaders: Vec<Task>,
    jobs: &BTreeMap<JobId, Job>,
) -> Result<()> {
    let (cancelled, leaders): (Vec<Task>, Vec<Task>) =
        leaders.into_iter().partition(|task| task.status() == Status::Cancelled);
    let mut heirs = followers::first_of(tx.sql, cancelled.iter().map(|task| task.id))?;
    for heir in &mut heirs {
        heir.take_lead(jobs.get(&heir.job).is_some_and(Job::is_under_test));
    }
    save_tasks(tx, heirs)?;

    let mut endings: BTreeMap<TaskId, (Task, Bill)> = BTreeMap::new();
    for leader in leaders {
        let saving = saving(tx, &jobs[&leader.job], &leader)?;
        endings.insert(leader.id, (leader, saving));
    }
    loop {
        let mut ended = Vec::new();
        for (mut follower, leader) in followers::some_of(tx.sql, endings.keys().copied())? {
            let (leader, saving) = &endings[&leader];
            follower.end_like(leader, *saving);
            ended.push(follower);
        }
        if ended.is_empty() {
            return Ok(());
        }
        save_tasks(tx, ended)?;
    }
}

/// What each follower saves by taking the answer of `leader`.
fn saving(tx: &mut Transaction<'_>, job: &Job, leader: &Task) -> Result<Bill> {
    let Some(answer) = leader.answer() else { return Ok(Bill::default()) };
    let saving = tx.price(job, |it| it.dedupe_saving(leader.size.tokens, answer, leader.plan()))?;
    Ok(saving.unwrap_or(Bill { repeats: 1.0, ..Bill::default() }))
}

/// Ends the unfinished tasks of `filter`, and counts them.
pub fn end_tasks(tx: &mut Transaction<'_>, filter: Filter, ending: &Ending) -> Result<usize> {
    end_tasks_but(tx, filter, ending, |_| false)
}

/// The count includes those that are spared.
pub fn end_tasks_but(
    tx: &mut Transaction<'_>,
    filter: Filter,
    ending: &Ending,
    is_spared: impl Fn(&Task) -> bool,
) -> Result<usize> {
    let (mut filter, mut count) = (filter.unfinished(), 0);
    loop {
        let mut tasks = filter.first(tx.sql, MOST_ROWS)?;
        let Some(last) = tasks.last() else { return Ok(count) };
        filter = filter.starting_at(last.id + 1);
        count += tasks.len();
        tasks.retain(|task| !is_spared(task));
        tasks.iter_mut().for_each(|task| task.end(ending.clone(), tx.now));
        save_tasks(tx, tasks)?;
    }
}

/// Puts waiting tasks in line, and counts them.
pub fn release_tasks(tx: &mut Transaction<'_>, which: Release<'_>) -> Result<usize> {
    let accounts = tasks::release(tx.sql, which, tx.now)?;
    for account in accounts.iter().collect::<BTreeSet<_>>() {
        tx.rows.set_busy(*account, true)?;
    }
    Ok(accounts.len())
}
