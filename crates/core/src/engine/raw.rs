//! Reads the reply to a raw request. It is passed on and paid for, but not judged.

use std::sync::Arc;

use llm_batcher_base::api::Api;

use llm_batcher_base::event::RequestOutcome;

use super::diagnosis::{self, final_end};
use super::listener::Listener;
use super::receipt::{self, Receipt, Seen};
use crate::api_call::{Frame, Part, Raw, Refusal, Update};
use crate::failure::Code;
use crate::operations::lease::Lease;
use crate::policy::health::Signal;
use crate::policy::optional::Optional;
use crate::policy::retry::Setback;
use crate::policy::tokens::Estimate;
use crate::profile::Lesson;
use crate::provider::{Class, End, Failure, Objection, Piece, RawCall};
use crate::queue::settle::{Settlement, Verdict};

/// No stream opens with more events than these before it says anything.
const OPENING_FRAMES: usize = 4;

pub(super) struct RawReader<'a> {
    lease: &'a Lease,
    call: &'a RawCall<'a>,
    listener: Option<Arc<Listener>>,
    /// Those of the frame that is being read.
    parts: Vec<Part>,
    /// A stream's opening waits, since until then a failure can be retried unseen. Its close waits
    /// for the bill to be recorded, since the caller may hang up on it.
    held: Vec<Frame>,
    is_committed: bool,
    text: String,
    /// Output besides the text, in case the provider does not count it.
    arguments: Estimate,
    has_output: bool,
    end: Option<End>,
    receipt: Receipt,
}

impl<'a> RawReader<'a> {
    pub fn new(lease: &'a Lease, call: &'a RawCall<'a>, listener: Option<Arc<Listener>>) -> Self {
        let (parts, held, is_committed, text, arguments, has_output, end) = Default::default();

        Self {
            lease,
            call,
            listener,
            parts,
            held,
            is_committed,
            text,
            arguments,
            has_output,
            end,
            receipt: Receipt::default(),
        }
    }

    pub fn take(&mut self, piece: Piece) {
        self.has_output |= matches!(piece, Piece::Text(..) | Piece::ToolCall(_) | Piece::Reasoning);
        self.receipt.take(&piece);
        match piece {
            Piece::Frame { data, is_whole } => return self.pass_on(data, is_whole),
            Piece::Text(_, ref text) | Piece::Refusal(ref text) => self.text.push_str(text),
            Piece::ToolCall(ref call) => {
                self.arguments = self.arguments + Estimate::of(&call.arguments)
            }
            Piece::End(_, ref end) => self.end = Some(end.clone()),
            _ => {}
        }
        self.parts.extend(piece.into_part());
    }

    fn pass_on(&mut self, data: String, is_whole: bool) {
        self.held.push(Frame { data, is_whole, parts: std::mem::take(&mut self.parts) });
        // Some servers give no reason for the end of a reply that is plainly one.
        if is_whole && (self.has_output || self.call.raw.api == Api::Embeddings) {
            self.end.get_or_insert(End::Stopped);
        }
        let has_begun = self.is_committed || self.has_output || self.held.len() > OPENING_FRAMES;
        if self.call.streams && has_begun && self.end.is_none() {
            self.is_committed = true;
            for frame in self.held.drain(..) {
                if let Some(listener) = &self.listener {
                    listener.send(0, Update::Frame(frame));
                }
            }
        }
    }

    /// Ends the reading. `result` is `None` if we hung up. The updates are for after the commit.
    pub fn conclude(mut self, result: Option<Result<(), Failure>>) -> (Settlement, Vec<Update>) {
        let seen = Seen {
            sent: self.lease.request.ticket.cost.input,
            received: (Estimate::of(&self.text) + self.arguments).total(),
            has_ended: self.end.is_some(),
            hung_up: receipt::hung_up(result.as_ref()),
        };
        let mut settlement = self.receipt.settlement(self.lease, seen);
        let used = settlement.used.unwrap_or_default();
        // Calls differ too much for one's input to correct the estimate of the next.
        settlement.estimates.texts = vec![Estimate::exactly(used.input)];
        let mut updates = vec![Update::Usage(used)];
        let Some(result) = result else {
            settlement.outcome = RequestOutcome::Abandoned;
            return (Settlement { verdicts: vec![Err(Setback::Returned)], ..settlement }, updates);
        };
        // With several choices the first end is not the last, so a broken stream always counts.
        let verdict = match final_end(self.end.take().filter(|_| result.is_ok()), &result) {
            End::Failed(failure) if !failure.is_declined() => {
                self.fail(failure, &mut settlement, &mut updates)
            }
            _ => {
                settlement.signal = Signal::Answered;
                let frames = self.held.iter().map(|frame| frame.data.as_str());
                let answer = if self.lease.spec.keeps_calls { frames.collect() } else { self.text };
                updates.extend(self.held.into_iter().map(Update::Frame));
                Ok(answer)
            }
        };
        (Settlement { verdicts: vec![verdict], ..settlement }, updates)
    }

    fn fail(
        &self,
        mut failure: Failure,
        settlement: &mut Settlement,
        updates: &mut Vec<Update>,
    ) -> Verdict {
        let endpoint = &self.lease.endpoint;
        failure.discount([self.lease.tasks[0].input.as_str()].into_iter());
        diagnosis::note(settlement, &failure, endpoint);
        settlement.lesson = self.lesson(&failure);
        if settlement.lesson.is_some() {
            settlement.signal = Signal::Responded;
            return Err(Setback::Returned);
        }
        // Anyone can send a bad body, name a file that is not there, or ask for an API or a feature that the
        // provider lacks. None of that may pause it.
        let is_of_setup = failure.is_bare_not_found() || failure.names_model(endpoint);
        let refusal = match failure.class {
            Class::NotFound | Class::Forbidden
                if Some(self.call.raw.api) != endpoint.api() || !is_of_setup =>
            {
                failure.as_invalid(endpoint)
            }
            _ => diagnosis::refusal(&failure, endpoint),
        };
        let is_callers = matches!(refusal, Some(Refusal::Invalid { .. }));
        updates.extend(refusal.map(Update::Refused));
        settlement.signal = match is_callers {
            true => Signal::Declined(diagnosis::public_cause(&failure, endpoint)),
            false => diagnosis::signal(&failure, endpoint),
        };
        settlement.may_be_outage = failure.is_bare_not_found() && !self.is_committed;
        Err(match diagnosis::setback(&failure, endpoint) {
            _ if self.is_committed => {
                let mut broken = failure.of_task(endpoint).with_code(Code::Interrupted);
                broken.parts.cause.insert_str(0, "the reply broke off after it had begun: ");
                Setback::Final(broken)
            }
            // The cap is the caller's, so no smaller one is tried.
            Setback::Oversized(cause) => Setback::Final(cause),
            setback => setback,
        })
    }

    /// A lesson holds for all companies, so it is drawn only from a part that the caller had no hand in.
    fn lesson(&self, failure: &Failure) -> Option<Lesson> {
        let Objection::Field(part) = failure.objection.filter(|_| !self.receipt.accepted)? else {
            return None;
        };
        let is_ours =
            self.call.added.contains(&part) && !self.lease.request.omitted.contains(&part);
        let body = serde_json::from_str::<serde_json::Value>(&self.lease.tasks[0].input).ok()?;
        // What is learnt of the temperature holds only for this company's calls.
        let may_be_echo =
            part != Optional::Temperature && Objection::is_named_in(part, &body.to_string());
        (is_ours && !may_be_echo).then_some(Lesson::Omit(part))
    }
}

/// The request of a `lease` of a raw call. `None` if its body is damaged.
pub(super) fn compose<'a>(lease: &Lease, raw: &'a Raw) -> Option<RawCall<'a>> {
    let Lease { request, endpoint, spec, tasks, .. } = lease;
    RawCall::new(
        raw,
        &tasks[0].input,
        endpoint,
        request.cap,
        &request.omitted,
        spec.tenant.as_deref(),
    )
}
