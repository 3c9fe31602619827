//! Passes the end of a task on to the equal ones that wait for it.

use std::collections::HashMap;

use super::Transaction;
use crate::policy::savings::Bill;
use crate::queue::TaskId;
use crate::queue::task::{Ending, State, Task};
use crate::storage::Result;
use crate::storage::tasks::followers;

/// `leaders` have just ended. Their followers end in the same way, except that the first follower of
/// a cancelled one takes over.
pub(super) fn follow(tx: &mut Transaction<'_>, leaders: Vec<Task>) -> Result<()> {
    let is_cancelled = |task: &Task| matches!(task.state, State::Ended(Ending::Cancelled, _));
    let (cancelled, others): (Vec<Task>, Vec<Task>) = leaders.into_iter().partition(is_cancelled);
    let mut heirs = followers::first_of(tx.sql, cancelled.iter().map(|task| task.id))?;
    for heir in &mut heirs {
        let is_under_test = tx.job(heir.job)?.is_some_and(|job| job.is_under_test());
        heir.state = if is_under_test { State::Withheld } else { State::Ready };
    }
    tx.save_tasks(heirs)?;

    let mut endings: HashMap<TaskId, (Task, Bill)> = HashMap::new();
    for leader in others {
        let saving = saving(tx, &leader)?;
        endings.insert(leader.id, (leader, saving));
    }
    loop {
        let found = followers::some_of(tx.sql, endings.keys().copied())?;
        if found.is_empty() {
            return Ok(());
        }
        let end = |(mut task, leader): (Task, TaskId)| {
            let (leader, saving) = &endings[&leader];
            match &leader.state {
                State::Ended(Ending::Done(answer), at) => {
                    task.repeat(answer, leader.batch_size, *saving, *at);
                }
                State::Ended(ending, at) => task.end(ending.clone(), *at),
                _ => unreachable!("only tasks that have ended are followed"),
            }
            task
        };
        tx.save_tasks(found.into_iter().map(end).collect())?;
    }
}

/// What each follower saves by taking the answer of `leader`.
fn saving(tx: &mut Transaction<'_>, leader: &Task) -> Result<Bill> {
    let State::Ended(Ending::Done(answer), _) = &leader.state else { return Ok(Bill::default()) };
    let job = tx.job(leader.job)?.cloned().unwrap_or_default();
    let saving = tx.price(&job, |it| it.repeat(leader.size.tokens, answer, leader.batch_size))?;
    Ok(saving.unwrap_or(Bill { repeats: 1.0, ..Bill::default() }))
}
