//! The course of one task's audit: asked again alone, and once more if that answer differs.

use llm_batcher_base::time::Millis;

use super::request::{Purpose, Request};
use super::task::{Ending, PendingAudit, Task};
use crate::policy::audit::{Audit, Finding};
use crate::policy::packing::Layout;
use crate::spec::Spec;
use crate::task::TaskError;

/// Takes a valid answer: as the task's, as one to audit, or as evidence in its audit.
pub fn accept(
    task: &mut Task,
    answer: &str,
    request: &Request,
    spec: &Spec,
    findings: &mut Audit,
    now: Millis,
) {
    let Some(pending) = task.audit.take() else {
        let batch_size = request.tasks.len() as u32;
        let sampled = request.layout == Layout::Envelope
            && spec.audits
            && findings.samples(batch_size, request.purpose == Purpose::Trial, spec.audit_every);
        if !sampled {
            return task.end(Ending::Done(answer.into()), now);
        }
        let pending = PendingAudit { batched: answer.into(), batch_size, first_lone: None };
        return ask_alone(task, pending, now);
    };
    let PendingAudit { batched, batch_size, .. } = pending.clone();
    let (finding, stands, stands_from) = match pending.first_lone {
        None if spec.constraint.agree(&batched, answer) => (Finding::Agreed, batched, batch_size),
        None => {
            let first_lone = Some(answer.into());
            return ask_alone(task, PendingAudit { first_lone, ..pending }, now);
        }
        Some(first) if spec.constraint.agree(&first, answer) => (Finding::Overturned, first, 1),
        Some(_) => (Finding::Inconsistent, batched, batch_size),
    };
    findings.record(finding, batch_size, spec.min_agreement);
    (task.batch_size, task.news.stood) = (Some(stands_from), Some(finding != Finding::Overturned));
    task.end(Ending::Done(stands), now);
}

/// Ends a task that will not be asked again. If only its audit failed, its batched answer is not
/// lost, unless a lone answer or the audits of others have spoken against it.
pub fn give_up(task: &mut Task, error: TaskError, spec: &Spec, findings: &mut Audit, now: Millis) {
    let is_unchallenged =
        |it: &PendingAudit| it.first_lone.is_none() && it.batch_size <= findings.limit();
    let Some(pending) = task.audit.take().filter(is_unchallenged) else {
        return task.fail(error, now);
    };
    // It counts towards the trial, which could otherwise never end.
    findings.record(Finding::Agreed, pending.batch_size, spec.min_agreement);
    task.batch_size = Some(pending.batch_size);
    task.end(Ending::Done(pending.batched), now);
}

fn ask_alone(task: &mut Task, pending: PendingAudit, now: Millis) {
    (task.audit, task.history.batch_limit, task.expires_at) = (Some(pending), Some(1), None);
    task.requeue(0, now);
}
