//! The course of one task's audit: asked again alone, and once more if that answer differs.

use llm_batcher_base::time::Millis;

use super::request::{Purpose, Request};
use super::task::{Ending, PendingAudit, Task};
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::agreement::Check;
use crate::policy::audit::{Audit, Finding};
use crate::policy::packing::Layout;
use crate::spec::Spec;

/// Which of so many `answers` to `request` are to be audited.
pub fn sample(answers: usize, request: &Request, spec: &Spec, findings: &mut Audit) -> Vec<bool> {
    if request.layout != Layout::Envelope || !spec.audits {
        return Vec::new();
    }
    let on_trial = request.purpose == Purpose::Trial;
    findings.sample(answers, request.tasks.len() as u32, on_trial, spec.audit_every)
}

/// Takes a valid answer of a task that is not being audited. `saving` is what it saves, if it is withheld.
pub fn accept(
    task: &mut Task,
    answer: &str,
    request: &Request,
    is_sampled: bool,
    saving: Bill,
    now: Millis,
) {
    if !is_sampled && !request.withholds() {
        return task.end(Ending::Done(answer.into()), now);
    }
    let batch_size = request.tasks.len() as u32;
    task.audit =
        Some(PendingAudit { batched: answer.into(), batch_size, first_lone: None, saving });
    (task.expires_at, task.history.troubles.was_invalid) = (None, false);
    if request.withholds() {
        task.withhold();
    } else {
        ask_alone(task, now);
    }
}

/// Lets a task have the answer that was withheld.
pub fn release(task: &mut Task, now: Millis) {
    if let Some(PendingAudit { batched, saving, .. }) = task.audit.take() {
        task.add_saving(saving);
        task.end(Ending::Done(batched), now);
    }
}

/// Takes a `lone` answer as evidence in the `pending` audit of a task.
pub fn compare(
    task: &mut Task,
    pending: PendingAudit,
    lone: &str,
    spec: &Spec,
    findings: &mut Audit,
    now: Millis,
) {
    let PendingAudit { batched, batch_size, first_lone, saving } = pending;
    let (finding, stands, stands_from) = match first_lone {
        None if spec.constraint.agree(&batched, lone) => (Finding::Agreed, batched, batch_size),
        // A guarantee is about one lone answer, whatever a second would say.
        None if spec.guarantee.is_some() => (Finding::Overturned, lone.into(), 1),
        None => {
            task.audit =
                Some(PendingAudit { batched, batch_size, first_lone: Some(lone.into()), saving });
            return ask_alone(task, now);
        }
        Some(first) if spec.constraint.agree(&first, lone) => (Finding::Overturned, first, 1),
        Some(_) => (Finding::Inconsistent, batched, batch_size),
    };
    record(task, Check { finding, batch_size }, spec, findings);
    task.batch_size = Some(stands_from);
    task.add_saving(saving);
    task.end(Ending::Done(stands), now);
}

/// Ends a task whose last attempt has failed. Unlike an audit that the queue itself gives up, as at a cap,
/// one that fails so counts in the `findings`.
pub fn fail(task: &mut Task, error: TaskFailure, spec: &Spec, findings: &mut Audit, now: Millis) {
    if let Some(PendingAudit { batch_size, .. }) = task.audit {
        record(task, Check { finding: Finding::Failed, batch_size }, spec, findings);
    }
    give_up(task, error, spec, findings, now);
}

/// Ends a task that will not be asked again. If only its audit failed, its batched answer is not
/// lost, unless a lone answer or the audits of others have spoken against it, or a guarantee has yet
/// to speak for it.
pub fn give_up(task: &mut Task, error: TaskFailure, spec: &Spec, findings: &Audit, now: Millis) {
    let Some(PendingAudit { batched, batch_size, first_lone, .. }) = task.audit.take() else {
        return task.fail(error, now);
    };
    task.check = Some(Check { finding: Finding::Failed, batch_size });
    if first_lone.is_some() || batch_size > findings.limit() || spec.guarantee.is_some() {
        return task.fail(error, now);
    }
    task.batch_size = Some(batch_size);
    task.end(Ending::Done(batched), now);
}

pub fn ask_alone(task: &mut Task, now: Millis) {
    task.history.batch_limit = Some(1);
    task.requeue(0, now);
}

fn record(task: &mut Task, check: Check, spec: &Spec, findings: &mut Audit) {
    task.check = Some(check);
    if spec.audits {
        findings.record(check.finding, check.batch_size, spec.min_agreement);
    }
}
