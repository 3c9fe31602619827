//! Writes the request of a lease, and measures its parts.

use crate::attachment;
use crate::consolidation::envelope::Prompt;
use crate::consolidation::keyed::LONE_KEY;
use crate::cost::baseline::TokenEstimates;
use crate::operations::lease::{Lease, Leased};
use crate::policy::optional::Optional;
use crate::policy::packing::Layout;
use crate::policy::tokens::Estimate;
use crate::provider::Call;

/// The call, and the keys or IDs that its answers are to come under.
pub(super) fn compose(lease: &Lease) -> (Call, Vec<String>) {
    let (spec, request) = (&lease.spec, &lease.request);
    let answer_schema = spec.answer_schema.as_ref().filter(|_| request.enforced);
    let (ids, prompts): (Vec<String>, Vec<Prompt>) = if request.layout == Layout::Envelope {
        let texts = lease.tasks.iter().map(|task| task.input.as_str());
        let tasks = request.wire_ids.iter().map(String::as_str).zip(texts);
        let prompt =
            Prompt::batch(&spec.instructions.system, &spec.constraint, request.enforced, tasks);
        (request.wire_ids.clone(), vec![prompt.batch_after(spec.history(), request.enforced)])
    } else {
        let key = (request.enforced && spec.keys_lone_answers()).then(|| LONE_KEY.to_owned());
        (key.into_iter().collect(), lease.tasks.iter().map(|task| lone(lease, task)).collect())
    };
    let schema = answer_schema.map(|answer| answer.of_reply(&ids, lease.endpoint.keywords()));
    let omitted = request.omitted.clone();
    let mut settings = spec.context().map(|context| context.settings.clone()).unwrap_or_default();
    if omitted.contains(&Optional::Store) {
        settings.shift_remove("store");
    }
    let temperature = match spec.instructions.call {
        None => lease.endpoint.temperature,
        Some(_) if omitted.contains(&Optional::Temperature) => None,
        Some(_) => lease.endpoint.temperature_beside(|name| settings.get(name).cloned()),
    };
    let shares_history =
        request.group.is_some() || spec.context().is_some_and(|it| it.asks_for_cache);
    (
        Call {
            prompts,
            attachments: lease.attachments().to_vec(),
            output_cap: request.cap.total,
            schema,
            omitted,
            settings,
            temperature,
            shares_history,
            tier: request.tier,
        },
        ids,
    )
}

fn lone(lease: &Lease, task: &Leased) -> Prompt {
    let spec = &lease.spec;
    let prompt = spec.lone_prompt(&spec.instructions.system, &spec.constraint, &task.input);
    match task
        .rejection
        .as_deref()
        .filter(|_| spec.instructions.choices.is_some() || spec.instructions.schema.is_some())
    {
        Some(correction) => prompt.corrected(correction),
        None => prompt,
    }
}

pub(super) fn estimates(lease: &Lease, call: &Call, reply: Estimate) -> TokenEstimates {
    let attached =
        Estimate::exactly(attachment::size(&call.attachments, &lease.endpoint.model).tokens.into());
    TokenEstimates {
        messages: attached
            + call.prompts.iter().map(|prompt| prompt.size_with(lease.spec.system_size)).sum(),
        schema: call.schema.as_ref().map(|schema| Estimate::of(&schema.to_string())),
        reply,
        texts: lease.tasks.iter().map(|task| Estimate::of(&task.input)).collect(),
    }
}
