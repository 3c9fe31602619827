//! Finds the plans that a job may use, and what plans that it has not asked for might save.

use llm_batcher_base::job::Savings;

use super::{Transaction, query, status};
use crate::cost::CostModel;
use crate::cost::plans::Workload;
use crate::policy::selector::{Answerer, Options, Plan};
use crate::spec::Spec;
use crate::storage::{Result, tasks};
use crate::trust;

/// The plans for this `load` of a `company`'s tasks, at the providers that this process has.
pub fn options(
    tx: &mut Transaction<'_>,
    spec: &Spec,
    company: &str,
    load: Workload,
) -> Result<Options> {
    let Some(terms) = tx.terms(spec) else { return Ok(Options::default()) };
    let mut cheaper = Vec::new();
    for place in 0..spec.search.cheaper.len() as u32 {
        let spec = spec.under(Plan { answerer: Answerer::Cheaper(place), size: spec.max_tasks })?;
        if let Some(terms) = tx.terms(&spec) {
            cheaper.push((tx.rows.profiles(&spec, company)?, terms, spec));
        }
    }
    let now = tx.now;
    let cheaper: Vec<CostModel<'_>> = cheaper
        .iter()
        .map(|(profiles, terms, spec)| CostModel { spec, terms, profiles, now })
        .collect();
    let (profiles, credits) =
        (tx.rows.profiles(spec, company)?, status::credits(tx, &spec.destination.pool)?);
    Ok(CostModel { spec, terms: &terms, profiles: &profiles, now }
        .options(load, &credits, &cheaper))
}

/// What `learn` and `cheaper` might save the job of this `key`, if it is of a kind that they suit.
pub fn hint(tx: &mut Transaction<'_>, key: &str, company: Option<&str>) -> Result<Option<String>> {
    let job = query::job(tx, key, company)?;
    let first = tasks::load(tx.sql, [job.first_task])?.pop().unwrap_or_default();
    let hint = tx.price(&job, |model| {
        let seen = Some(model.profiles.instructions.calibration.batch).filter(|it| !it.is_empty());
        let tokens = seen.map_or(first.size.tokens.into(), |it| it.work.of_one().text.total());
        model.unused_saving(Workload { tasks: job.total as usize, tokens })
    })?;
    Ok(hint.flatten().map(|(share, alone)| trust::hint(share, Savings::from(alone))))
}
