//! What a new job takes from earlier ones: their answers, and the test of a run that was paused.

use std::collections::BTreeSet;

use llm_batcher_store::MOST_ROWS;

use super::Transaction;
use super::task_changes::end_tasks;
use crate::policy::evidence::Evidence;
use crate::policy::selector::Plan;
use crate::queue::admit::{Freshness, NewJob};
use crate::queue::job::Ownership;
use crate::queue::selection::{Selection, Stage};
use crate::queue::sources::{AnswerSource, Sources, Stored};
use crate::queue::task::Ending;
use crate::queue::{JobId, TaskId};
use crate::spec::{Destination, Serving, Spec};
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
    let of_fallbacks =
        done.values().filter(|it| it.troubles.serving.is_some()).map(|it| it.kept_in);
    let paused_at_fallbacks = paused.iter().filter(|it| it.serving.is_some()).map(|it| it.job);
    let continued = continued_runs(tx, new, of_fallbacks.chain(paused_at_fallbacks))?;
    let evidence = if continued.is_empty() { Vec::new() } else { fallbacks_evidence(tx, new)? };
    let stands = |job: JobId, serving: Serving, plan: Option<Plan>| {
        let Some(place) = serving else { return true };
        continued.contains(&job)
            && evidence
                .get(usize::from(place))
                .is_some_and(|it| plan.is_none_or(|plan| it.lets_stand(plan, new.spec.goal)))
    };
    done.retain(|_, it| stands(it.kept_in, it.troubles.serving, it.unconfirmed_plan()));
    if let Some(goal) = new.spec.goal {
        let jobs = jobs::by_ids(tx.sql, done.values().filter_map(|earlier| earlier.asked_in))?;
        for earlier in done.values_mut() {
            let selection = earlier.asked_in.and_then(|id| jobs.get(&id)?.selection.as_ref());
            // A job that has gone on to a fallback is tested anew, but had passed what it gave out before.
            earlier.is_proven = selection.is_some_and(|it| {
                (it.stage == Stage::Certified || it.serving.is_some())
                    && it.goal.share >= goal.share
            });
        }
    }
    let stored = Stored {
        done,
        paused: paused
            .iter()
            .filter(|it| stands(it.job, it.serving, it.answer.as_ref().map(|answer| answer.plan)))
            .filter_map(|it| Some((it.cache_key.clone(), (it.answer.clone()?, it.serving))))
            .collect(),
        since: match new.freshness {
            Freshness::Any => None,
            Freshness::Retained => Some(tx.now - tx.me.setup.config.limits.retention()),
            Freshness::Since(time) => Some(time),
        },
    };
    Ok(new.sources(stored, &tx.rows.profiles(&new.spec, &new.company)?.instructions.evidence))
}

/// Those of the `earlier` jobs whose fallbacks' answers `new` may take: they have rows left without an answer, and the same
/// fallbacks. Once a run is whole, the next one asks for its own model's answers.
fn continued_runs(
    tx: &Transaction<'_>,
    new: &NewJob,
    earlier: impl Iterator<Item = JobId>,
) -> Result<BTreeSet<JobId>> {
    fn destinations(spec: &Spec) -> Vec<&Destination> {
        spec.fallbacks.iter().map(|it| &it.destination).collect()
    }
    let mut continued = BTreeSet::new();
    for job in jobs::by_ids(tx.sql, earlier)?.into_values() {
        if tx.spec_of(&job)?.is_some_and(|spec| destinations(&spec) == destinations(&new.spec))
            && earlier::lacks_answers(tx.sql, &job)?
        {
            continued.insert(job.id);
        }
    }
    Ok(continued)
}

/// What is known of the batches of each fallback of `new`.
fn fallbacks_evidence(tx: &mut Transaction<'_>, new: &NewJob) -> Result<Vec<Evidence>> {
    let specs = (0..new.spec.fallbacks.len() as u8).map_while(|place| new.spec.served_by(place));
    specs.map(|spec| Ok(tx.rows.profiles(&spec, &new.company)?.instructions.evidence)).collect()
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
    let is_withheld = |source: &&AnswerSource| matches!(source, AnswerSource::Paused(..));
    selection.serving = sources.of_tasks.iter().find(is_withheld).and_then(AnswerSource::serving);
    let old = paused
        .first()
        .filter(|_| new.resumes_earlier_runs)
        .map(|task| jobs::by_id(tx.sql, task.job));
    let Some(old) = old.transpose()?.flatten() else { return Ok(()) };
    let Some(before) = old
        .selection
        .as_ref()
        .filter(|it| it.goal == selection.goal && it.serving == selection.serving)
    else {
        return Ok(());
    };
    let is_open = |source: &AnswerSource| {
        matches!(
            source,
            AnswerSource::Provider | AnswerSource::Paused(..) | AnswerSource::Follows(_)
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
