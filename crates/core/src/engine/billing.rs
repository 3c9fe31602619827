//! What a request used, and what it saved or lost.

use crate::consolidation::envelope::Prompt;
use crate::operations::lease::Lease;
use crate::policy::packing::Layout;
use crate::policy::retry::Setback;
use crate::policy::savings::{Anatomy, Bill, Usage};
use crate::policy::tokens::Estimate;
use crate::provider::Call;

/// All that was sent, as far as the provider charges for it.
pub(super) fn request_size(lease: &Lease, call: &Call) -> Estimate {
    let schema = call.schema.iter().filter(|_| lease.endpoint.charges_for_schema());
    call.prompts
        .iter()
        .map(Prompt::size)
        .chain(schema.map(|schema| Estimate::of(&schema.to_string())))
        .sum()
}

pub(super) fn bill(
    lease: &Lease,
    call: &Call,
    used: Usage,
    reply: Estimate,
    verdicts: &[Result<String, Setback>],
) -> Bill {
    let (spec, price) = (&lease.spec, lease.price);
    match lease.request.layout {
        // Without batching there would have been no audit.
        _ if spec.is_comparison || lease.is_audit() => {
            Bill::new(used, Usage::default(), 0.0, price)
        }
        Layout::Alone => Bill::new(used, used, 1.0, price),
        Layout::Multiplexed => {
            Bill::new(used, used, verdicts.iter().flatten().count() as f64, price)
        }
        Layout::Envelope => {
            let answered = (lease.tasks.iter().zip(verdicts)).filter_map(|(task, verdict)| {
                Some((Estimate::of(&task.input), Estimate::of(verdict.as_ref().ok()?)))
            });
            let anatomy = Anatomy {
                request: request_size(lease, call),
                shared: spec.lone_frame,
                reply,
                answered: answered.collect(),
            };
            Bill::new(used, anatomy.alone(used, price), anatomy.answered.len() as f64, price)
        }
    }
}
