//! The course of one batched answer: it stands, is withheld, or is checked by asking its task again alone.

use llm_batcher_base::time::Millis;

use super::request::Request;
use super::task::{BatchedAnswer, Ending, Task};
use crate::cost::bill::Bill;
use crate::failure::TaskFailure;
use crate::policy::evidence::Evidence;
use crate::policy::selector::Check;
use crate::policy::selector::Finding;
use crate::policy::selector::Plan;
use crate::spec::Spec;

/// Which of so many `answers` to `request` are to be checked.
pub fn sample(
    answers: usize,
    request: &Request,
    spec: &Spec,
    evidence: &mut Evidence,
) -> Vec<bool> {
    let Some(goal) = spec.goal.filter(|_| !request.plan().is_alone()) else {
        return Vec::new();
    };
    let (size, every) = (request.tasks.len() as u32, spec.audit_every.max(1));
    let share = match request.checked_share {
        Some(share) => share,
        // It left before its size was condemned.
        None if size > evidence.limit(Some(goal)) => 1.0,
        None => evidence.share_to_check(answers, size, goal, every),
    };
    evidence.sample(answers, size, share, every)
}

/// Takes a valid answer of a task that is not being checked. `saving` is what it saves, if it is withheld.
pub fn accept(
    task: &mut Task,
    answer: &str,
    request: &Request,
    is_sampled: bool,
    saving: Bill,
    now: Millis,
) {
    task.answerer = request.answerer;
    if !is_sampled && !request.withholds() {
        return task.end(Ending::Done(answer.into()), now);
    }
    let batched = BatchedAnswer::new(answer, request.plan(), saving);
    task.audit = Some(BatchedAnswer { answered_at: now, ..batched });
    task.expires_at = None;
    task.history.troubles.was_invalid = false;
    if is_sampled {
        ask_alone(task, now);
    } else {
        task.withhold(now);
    }
}

/// Lets a task have the answer that was withheld, or a lone one that has differed from that.
pub fn release(task: &mut Task, now: Millis) {
    let Some(BatchedAnswer { batched, plan, first_lone, saving, .. }) = task.audit.take() else {
        return;
    };
    task.set_plan(plan);
    // A copy of an earlier run's answer saves nothing, and was not given anew.
    if plan == Plan::CLASSIFIER && saving.requests_saved > 0.0 {
        task.sent_at.get_or_insert(now);
    }
    if first_lone.is_some() {
        task.set_plan(Plan::ALONE);
        task.check = Some(Check { finding: Finding::Overturned, plan });
    }
    task.add_saving(saving, now);
    task.end(Ending::Done(first_lone.unwrap_or(batched)), now);
}

/// Takes a `lone` answer to `prompt` as evidence on the `batched` one of a task.
pub fn compare(
    task: &mut Task,
    batched: BatchedAnswer,
    lone: &str,
    prompt: &str,
    spec: &Spec,
    evidence: &mut Evidence,
    now: Millis,
) {
    // Lone answers show which fields are free text. A batched one may have garbled what it should have copied.
    if let Some(shape) = &spec.shape {
        evidence.observe_fields(shape.has_facts, shape.exactness(lone, prompt));
    }
    let agrees_with = |other: &str| match &spec.shape {
        Some(shape) => shape.agree([lone, other], |field| evidence.is_free_text(field)),
        None => lone == other,
    };
    let confirms = agrees_with(&batched.batched);
    let repeats = batched.first_lone.as_deref().map(agrees_with);
    let finding = match repeats {
        None if confirms => Finding::Agreed,
        // A guarantee is about one lone answer, whatever a second would say.
        None if spec.guarantee.is_none() && evidence.consistency.asks_twice() => {
            task.audit = Some(BatchedAnswer { first_lone: Some(lone.into()), ..batched });
            return ask_alone(task, now);
        }
        None => Finding::Overturned,
        Some(_) if confirms => Finding::Upheld,
        Some(true) => Finding::Overturned,
        Some(false) => Finding::Inconsistent,
    };
    let BatchedAnswer { batched, plan, first_lone, mut saving, answered_at, .. } = batched;
    task.news.batched_at = answered_at;
    record(task, Check { finding, plan }, spec, evidence);
    let stands = confirms && plan.answerer.is_own();
    task.set_plan(if stands { plan } else { Plan::ALONE });
    // The classifier has spared no request after all, so this only makes up for the check's tokens.
    saving.tokens_saved += std::mem::take(&mut saving.classifier_tokens);
    task.add_saving(saving, now);
    task.end(
        Ending::Done(if stands { batched } else { first_lone.unwrap_or_else(|| lone.into()) }),
        now,
    );
}

/// Ends a task whose last attempt has failed. Unlike a check that the queue itself gives up, as at a cap, one that
/// fails so counts in the `evidence`.
pub fn fail(
    task: &mut Task,
    error: TaskFailure,
    spec: &Spec,
    evidence: &mut Evidence,
    now: Millis,
) {
    if let Some(BatchedAnswer { plan, .. }) = task.audit {
        record(task, Check { finding: Finding::Failed, plan }, spec, evidence);
    }
    give_up(task, error, spec, evidence, now);
}

/// Ends a task that will not be asked again. If only its check failed, it keeps the first lone answer, or else the
/// batched one, unless other checks have spoken against that or a guarantee has yet to speak for it.
pub fn give_up(task: &mut Task, error: TaskFailure, spec: &Spec, evidence: &Evidence, now: Millis) {
    let Some(BatchedAnswer { plan, ref first_lone, .. }) = task.audit else {
        return if spec.answerer.is_own() {
            task.fail(error, now)
        } else {
            hand_back(task, Some(error), spec, now)
        };
    };
    task.check = Some(Check { finding: Finding::Failed, plan });
    if first_lone.is_some() || spec.guarantee.is_none() && evidence.lets_stand(plan, spec.goal) {
        release(task, now);
    } else {
        task.fail(error, now);
    }
}

/// Leaves a task that the cheaper provider of `spec` has not answered to the job's own model. If the provider is to
/// blame, it waits for the job's next plan.
pub fn hand_back(task: &mut Task, error: Option<TaskFailure>, spec: &Spec, now: Millis) {
    task.reopen(true, now);
    task.note = error.filter(TaskFailure::is_of_provider);
    if task.note.is_some() {
        task.history.batch_limit = None;
        task.news.failed_by = Some(spec.answerer);
        task.withhold(now);
    } else {
        let plan = Plan { answerer: spec.answerer, size: spec.max_tasks };
        task.check = Some(Check { finding: Finding::Misplaced, plan });
    }
}

pub fn ask_alone(task: &mut Task, now: Millis) {
    task.history.batch_limit = Some(1);
    task.requeue(0, now);
}

fn record(task: &mut Task, check: Check, spec: &Spec, evidence: &mut Evidence) {
    task.check = Some(check);
    if let Some(goal) = spec.goal.filter(|_| check.plan.answerer.is_own()) {
        evidence.observe(check.finding, check.plan.size, goal);
    }
}
