//! What a new job takes from earlier ones: their answers, and the test of a run that was paused.

use llm_batcher_store::MOST_ROWS;

use super::Transaction;
use super::task_changes::end_tasks;
use crate::queue::admit::{Freshness, NewJob};
use crate::queue::job::Ownership;
use crate::queue::selection::{Selection, Stage};
use crate::queue::sources::{AnswerSource, Sources, Stored};
use crate::queue::task::Ending;
use crate::queue::{JobId, TaskId};
use crate::storage::tasks::earlier::{self, Paused};
use crate::storage::tasks::{Filter, withheld};
use crate::storage::{Result, jobs};

/// Where each task of `new` will get its answer.
pub fn sources(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Sources> {
    let paused = paused_tasks(tx, new)?;
    sources_among(tx, new, &paused)
}

pub(super) fn sources_among(
    tx: &mut Transaction<'_>,
    new: &NewJob,
    paused: &[Paused],
) -> Result<Sources> {
    let mut done = earlier::answers(tx.sql, new.wanted_cache_keys())?;
    if let Some(goal) = new.spec.goal {
        let jobs = jobs::by_ids(tx.sql, done.values().filter_map(|earlier| earlier.asked_in))?;
        for earlier in done.values_mut() {
            let selection = earlier.asked_in.and_then(|id| jobs.get(&id)?.selection.as_ref());
            earlier.is_proven = selection
                .is_some_and(|it| it.stage == Stage::Certified && it.goal.share >= goal.share);
        }
    }
    let stored = Stored {
        done,
        paused: paused
            .iter()
            .filter_map(|it| Some((it.cache_key.clone(), it.answer.clone()?)))
            .collect(),
        since: match new.freshness {
            Freshness::Any => None,
            Freshness::Retained => Some(tx.now - tx.me.setup.config.limits.retention()),
            Freshness::Since(time) => Some(time),
        },
    };
    Ok(new.sources(stored, &tx.rows.profiles(&new.spec, &new.company)?.instructions.evidence))
}

/// What earlier runs of the same rows have left paused, if `new` is a run.
pub(super) fn paused_tasks(tx: &Transaction<'_>, new: &NewJob) -> Result<Vec<Paused>> {
    if new.ownership != Ownership::Foreground || !jobs::any_parked(tx.sql)? {
        return Ok(Vec::new());
    }
    earlier::paused(tx.sql, new.tasks.iter().filter_map(|task| task.cache_key.as_ref()))
}

/// Lets `new`, which is to be job `id`, go on with the test of a paused run that has just the same rows left.
pub(super) fn take_over_test(
    tx: &Transaction<'_>,
    new: &NewJob,
    sources: &Sources,
    paused: &[Paused],
    id: JobId,
    selection: &mut Selection,
) -> Result<()> {
    let old = paused
        .first()
        .filter(|_| new.resumes_earlier_runs)
        .map(|task| jobs::by_id(tx.sql, task.job));
    let Some(old) = old.transpose()?.flatten() else { return Ok(()) };
    let Some(before) =
        old.selection.as_ref().filter(|it| it.goal == selection.goal && it.serving.is_none())
    else {
        return Ok(());
    };
    let is_open = |source: &AnswerSource| {
        matches!(
            source,
            AnswerSource::Provider | AnswerSource::Paused(_) | AnswerSource::Follows(_)
        )
    };
    let at_its_place = |task: &Paused| {
        let index =
            usize::try_from(task.id - old.first_task).ok().filter(|_| task.job == old.id)?;
        (new.tasks.get(index)?.cache_key.as_ref() == Some(&task.cache_key))
            .then(|| &sources.of_tasks[index])
    };
    let Some(taken) = paused.iter().map(at_its_place).collect::<Option<Vec<_>>>() else {
        return Ok(());
    };
    let is_same = old.total as usize == new.tasks.len()
        && taken.into_iter().filter(|source| is_open(source)).count() == sources.count(is_open);
    if is_same && let Some(selector) = withheld::selector(tx.sql, old.id)? {
        selection.lost = before.lost;
        selection.obstacles = before.renewed().obstacles;
        withheld::save_selector(tx.sql, id, &selector)?;
    }
    Ok(())
}

/// Cancels the `paused` tasks, since a new run asks them now.
pub(super) fn cancel_paused(tx: &mut Transaction<'_>, paused: &[Paused]) -> Result<()> {
    paused.chunks(MOST_ROWS).try_for_each(|some| {
        let ids = Some(some.iter().map(|task| task.id).collect());
        end_tasks(tx, Filter { ids, ..Filter::range(0..=TaskId::MAX) }, &Ending::Cancelled)
            .map(drop)
    })
}
