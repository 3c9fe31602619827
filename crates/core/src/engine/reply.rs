//! Reads the reply to a lease's request, and comes to a verdict on each task.

use llm_batcher_base::config::Tier;
use llm_batcher_base::event::RequestOutcome;
use llm_batcher_base::text::excerpt;

use super::compose::{compose, estimates};
use super::diagnosis::{self, final_end};
use super::listener::{Notice, Tap};
use super::misplaced;
use super::output::Output;
use super::receipt::{self, Receipt, Seen};
use crate::api_call::{Finish, Update};
use crate::consolidation::commands::CommandScanner;
use crate::consolidation::judge::{Doubt, judge};
use crate::consolidation::keyed;
use crate::consolidation::lone::LoneReply;
use crate::consolidation::scanner::{Scan, Scanner};
use crate::cost::shares;
use crate::failure::{Code, TaskFailure};
use crate::messages::WRONG_FORM;
use crate::operations::lease::{Lease, Leased};
use crate::policy::health::Signal;
use crate::policy::packing::Layout;
use crate::policy::reasoning::Spent;
use crate::policy::retry::Setback;
use crate::policy::tokens::Estimate;
use crate::policy::usage::Usage;
use crate::profile::Lesson;
use crate::provider::{Call, Class, End, Failure, Piece, redact};
use crate::queue::TaskId;
use crate::queue::media_support::MediaRefusal;
use crate::queue::settle::{Settlement, Verdict};

/// No choice is this long.
const RAMBLING: usize = 1_000;

/// The reply to one prompt.
struct Reply {
    text: String,
    end: Option<End>,
    parser: Parser,
}

enum Parser {
    Lone(LoneReply),
    Envelope(Scanner),
}

pub(super) struct ReplyReader<'a> {
    lease: &'a Lease,
    ids: Vec<String>,
    replies: Vec<Reply>,
    taps: Vec<Option<Tap>>,
    receipt: Receipt,
    /// The model reasoned apart from its text.
    reasoned: bool,
    reasoning: Option<Spent>,
    refusal: String,
}

impl<'a> ReplyReader<'a> {
    pub fn start(lease: &'a Lease, taps: Vec<Option<Tap>>) -> (Call, Self) {
        let (call, ids) = compose(lease);
        let mut reader = Self {
            lease,
            ids,
            replies: Vec::new(),
            taps,
            receipt: Receipt::default(),
            reasoned: false,
            reasoning: None,
            refusal: String::new(),
        };
        reader.replies = call.prompts.iter().map(|_| reader.new_reply()).collect();
        (call, reader)
    }

    fn new_reply(&self) -> Reply {
        let in_reasoning = self.lease.endpoint.starts_in_reasoning;
        let parser = match self.lease.request.layout {
            Layout::Envelope => Parser::Envelope(Scanner::new(&self.ids, in_reasoning)),
            _ => Parser::Lone(LoneReply::new(in_reasoning)),
        };
        Reply { text: String::new(), end: None, parser }
    }

    /// Reads a piece. Returns an answer that is final although its request goes on.
    pub fn take(&mut self, piece: Piece) -> Option<(TaskId, String)> {
        self.receipt.take(&piece);
        match piece {
            Piece::Reasoning => self.reasoned = true,
            Piece::Refusal(words) => self.refusal.push_str(&words),
            Piece::Text(at, text) => self.read(at, &text, true),
            Piece::Whole(at, text) => match text.strip_prefix(&self.replies[at].text) {
                Some(rest) => self.read(at, rest, true),
                None => {
                    self.replies[at] = self.new_reply();
                    self.read(at, &text, false);
                }
            },
            Piece::End(at, end) => {
                // The caller of an API must wait for its share of the usage.
                let early = self.lease.request.layout == Layout::Multiplexed
                    && end == End::Stopped
                    && self.lease.spec.instructions.call.is_none()
                    && self.lease.request.answerer.is_own();
                self.replies[at].end = Some(end);
                if early {
                    let answer = self.verdicts_of(at, &End::Stopped).pop()?.ok()?;
                    self.taps[at]
                        .iter_mut()
                        .for_each(|tap| tap.conclude(&answer, &self.lease.spec.constraint));
                    return Some((self.lease.tasks[at].id, answer));
                }
            }
            _ => {}
        }
        None
    }

    fn read(&mut self, at: usize, text: &str, live: bool) {
        // An audit's answer is only evidence, and a keyed one is not the answer as it stands.
        let keyed_alone = self.lease.request.layout == Layout::Alone && !self.ids.is_empty();
        let live = live && !self.lease.is_audit() && !keyed_alone;
        let (reply, taps) = (&mut self.replies[at], &mut self.taps);
        reply.text.push_str(text);
        match &mut reply.parser {
            Parser::Envelope(scanner) => scanner.push(text, &mut |task, delta| {
                taps[task].iter_mut().filter(|_| live).for_each(|tap| tap.delta(delta));
            }),
            Parser::Lone(lone) => {
                let delta = lone.push(text);
                if let Some(tap) = taps[at].as_mut().filter(|_| live) {
                    tap.delta(delta);
                    tap.commands(delta, &self.lease.spec.constraint);
                }
            }
        }
    }

    /// Ends the reading. `result` is `None` if we hung up.
    pub fn conclude(
        mut self,
        call: &Call,
        result: Option<Result<(), Failure>>,
    ) -> (Settlement, Vec<Notice>) {
        let mut ends = self.ends(call, result.as_ref().unwrap_or(&Ok(())));
        let reply = self.replies.iter().map(|reply| Estimate::of(&reply.text)).sum();
        let estimates = estimates(self.lease, call, reply);
        let seen = Seen {
            sent: (estimates.messages + estimates.schema.unwrap_or_default()).total(),
            received: reply.total(),
            has_ended: self.replies[0].end.is_some(),
            hung_up: receipt::hung_up(result.as_ref()),
        };
        let billed = self.receipt.settlement(self.lease, seen);
        self.weigh_reasoning(&mut ends[0], billed.used.unwrap_or_default(), reply);
        let mut verdicts: Vec<Verdict> =
            ends.iter().enumerate().flat_map(|(at, end)| self.verdicts_of(at, end)).collect();

        misplaced::doubt(self.lease, &mut verdicts);
        let failures = || {
            ends.iter().filter_map(|end| if let End::Failed(it) = end { Some(it) } else { None })
        };
        let shortage = failures().find(|it| call.tier == Tier::Flex && it.is_lack_of_capacity());
        let outcome = match failures().next_back() {
            Some(_) if shortage.is_some() => RequestOutcome::Throttled,
            Some(_) if result.is_none() => RequestOutcome::Abandoned,
            failure => failure.map_or(RequestOutcome::Replied, diagnosis::outcome),
        };
        let (signal, lesson) = match failures().next().filter(|_| failures().count() == ends.len())
        {
            _ if result.is_none() || shortage.is_some() => (Signal::Nothing, None),
            Some(failure) => self.diagnose(failure, call),
            None => (Signal::Answered, None),
        };
        if result.is_none()
            || shortage.is_some()
            || lesson.as_ref().is_some_and(Lesson::mends_request)
        {
            verdicts
                .iter_mut()
                // A final failure is not retried, since its task may have emitted a command.
                .filter(|verdict| !matches!(verdict, Ok(_) | Err(Setback::Final(_))))
                .for_each(|verdict| *verdict = Err(Setback::Returned));
        }
        let settlement = Settlement {
            estimates,
            shortage: shortage.map(|failure| failure.delay),
            is_cut_off: self.lease.tasks.len() == 1 && ends[0] == End::CutOff,
            verdicts,
            outcome,
            used: billed.used.filter(|_| shortage.is_none() || billed.reported),
            signal,
            public_cause: failures()
                .next()
                .map(|it| diagnosis::public_cause(it, &self.lease.endpoint)),
            status: failures().find_map(Failure::status),
            may_be_outage: failures().any(Failure::is_bare_not_found),
            attached: call.attachments.iter().map(|it| it.media.clone()).collect(),
            media_refusal: failures().find_map(|failure| match failure.class {
                Class::Media => Some(MediaRefusal::Stated),
                // Its schema would be suspected first.
                _ => (failure.may_refuse_media() && call.schema.is_none())
                    .then_some(MediaRefusal::Suspected),
            }),
            lesson,
            reasoning: self.reasoning,
            prompt: self.prompts().filter(|_| self.lease.is_audit()).collect(),
            ..billed
        };
        let notices = match self.lease.spec.instructions.call {
            Some(_) => self.updates(&settlement, &ends[0]).into_iter().map(Notice::Call).collect(),
            None => self.taps.into_iter().map(Notice::Stream).collect(),
        };
        (settlement, notices)
    }

    /// What the caller of each task is told of this request, which came to this `end`.
    fn updates(&self, settlement: &Settlement, end: &End) -> Vec<Vec<Update>> {
        let answer =
            |verdict: &Verdict| verdict.as_deref().map_or(0.0, |it| Estimate::of(it).total());
        let texts = settlement.estimates.texts.iter().map(|text| text.total());
        let own: Vec<_> = texts.zip(settlement.verdicts.iter().map(answer)).collect();
        let is_own = self.lease.tasks.len() == 1 && !self.lease.is_audit();
        let more = match (end, &self.replies[0].parser) {
            (End::CutOff, Parser::Lone(lone)) if is_own => {
                Some(Update::Unfinished(lone.answer(&[]).into(), Finish::Length))
            }
            (End::Failed(failure), _) if is_own && failure.is_declined() => {
                Some(Update::Unfinished(self.refusal.clone(), Finish::Filtered))
            }
            (End::Failed(failure), _) if is_own || failure.class == Class::Throttled => {
                diagnosis::refusal(failure, &self.lease.endpoint).map(Update::Refused)
            }
            _ => None,
        };
        let shares = shares::divide(settlement.used.unwrap_or_default(), &own).into_iter();
        shares
            .map(|share| [Update::Usage(share)].into_iter().chain(more.clone()).collect())
            .collect()
    }

    /// How each prompt's reply ended. A failure quotes no task that its reader may not see.
    fn ends(&mut self, call: &Call, result: &Result<(), Failure>) -> Vec<End> {
        let (overflow, is_shared) = (self.silent_overflow(call), self.lease.tasks.len() > 1);
        let mut ends = Vec::new();
        for at in 0..self.replies.len() {
            let mut end = final_end(self.replies[at].end.clone(), result);
            if let Some(failure) = &overflow {
                self.replies[at] = self.new_reply();
                end = End::Failed(failure.clone());
            }
            if let End::Failed(failure @ Failure { settled: false, .. }) = &mut end {
                let history = self.lease.spec.history().iter().map(|turn| turn.content.as_str());
                failure.discount(
                    self.prompts().chain(history).chain([&*self.lease.spec.instructions.system]),
                );
                if !call.attachments.is_empty() {
                    failure.note_attachments();
                }
                if is_shared {
                    failure.quote = redact::prompts(&failure.quote, self.prompts(), redact::TRACE);
                }
            }
            ends.push(end);
        }
        ends
    }

    fn prompts(&self) -> impl Iterator<Item = &str> {
        self.lease.tasks.iter().map(|task| task.input.as_str())
    }

    /// Notes what the model spent on reasoning, and cuts off an answer that took its room.
    fn weigh_reasoning(&mut self, end: &mut End, used: Usage, whole: Estimate) {
        let (request, text) = (&self.lease.request, &self.replies[0].text);
        if request.layout == Layout::Multiplexed || matches!(end, End::Failed(_)) {
            return;
        }
        let mut reply = LoneReply::new(self.lease.endpoint.starts_in_reasoning);
        reply.push(text);
        let answer = reply.answer(&[]);
        let is_inline = answer.len() < text.trim().len();
        let output = Output {
            answer: if is_inline { Estimate::of(answer) } else { whole },
            used,
            shows_reasoning: self.reasoned || is_inline || answer.is_empty(),
            is_cut_off: *end == End::CutOff,
        };
        // Without usage, hidden reasoning shows only when it cuts a reply off.
        let is_known = self.receipt.usage.is_some() || is_inline || output.is_cut_off;
        self.reasoning = is_known.then(|| output.reasoning(request.cap));
        if request.layout == Layout::Alone && output.overruns(request.cap) {
            *end = End::CutOff;
        }
    }

    /// What a failure of the whole request shows of the provider, and of how to ask it.
    fn diagnose(&self, failure: &Failure, call: &Call) -> (Signal, Option<Lesson>) {
        let endpoint = &self.lease.endpoint;
        match diagnosis::lesson(failure, call, endpoint, Some(&self.lease.spec))
            .filter(|_| !self.receipt.accepted)
        {
            Some(lesson) if lesson.mends_request() => (Signal::Responded, Some(lesson)),
            lesson => (diagnosis::signal(failure, endpoint), lesson),
        }
    }

    /// The verdicts on the tasks of one prompt.
    fn verdicts_of(&self, at: usize, end: &End) -> Vec<Verdict> {
        let whole = *end == End::Stopped;
        let verdicts = |scan: &Scan| {
            let verdict = |(task, answer): (usize, Result<String, Doubt>)| match answer {
                Ok(answer) if self.is_too_long(&answer) => Err(Setback::CutOff(
                    Code::InvalidAnswer.because("the answer passed its caller's `max_tokens`"),
                )),
                Ok(answer) => self.check(task, &answer),
                Err(doubt) => Err(self.setback(end, Code::InvalidAnswer.because(doubt))),
            };
            judge(scan, whole).into_iter().enumerate().map(verdict).collect()
        };
        if let Some(scan) = self.keyed_scan(whole) {
            return verdicts(&scan);
        }
        match &self.replies[at].parser {
            Parser::Envelope(scanner) => verdicts(scanner.scan()),
            Parser::Lone(lone) => {
                let question =
                    [self.lease.spec.instructions.system.as_str(), &self.lease.tasks[at].input];
                let verdict = match lone.answer(&question) {
                    answer if whole && !answer.is_empty() => self.check(at, answer),
                    answer if *end == End::CutOff && self.ends_at_length() => {
                        let cut_off = Code::InvalidAnswer
                            .because("the answer was cut off")
                            .remedy("raise `max_tokens`");
                        self.lease
                            .spec
                            .constraint
                            .check(answer)
                            .map_err(|_| Setback::Final(cut_off))
                    }
                    // More room would only let it ramble on.
                    answer
                        if *end == End::CutOff
                            && self.lease.spec.instructions.choices.is_some()
                            && answer.len() > RAMBLING =>
                    {
                        self.check(at, answer)
                    }
                    _ => Err(self.setback(end, empty_reply())),
                };
                let committed = self.taps[at].as_ref().is_some_and(|tap| tap.committed);
                vec![verdict.map_err(|setback| {
                    if committed { final_after_command(setback, end) } else { setback }
                })]
            }
        }
    }

    /// Whether an answer from a batch is one that asking alone would have cut off.
    fn is_too_long(&self, answer: &str) -> bool {
        let limit = self.lease.spec.answer_limit().filter(|_| self.lease.tasks.len() > 1);
        limit.is_some_and(|limit| Estimate::fewest(answer) > limit.into())
    }

    /// Whether a lone reply that was cut off is all that its caller will get, as from a vendor's API.
    fn ends_at_length(&self) -> bool {
        let cap = self.lease.request.cap;
        let needs_room = cap.can_grow && self.reasoning.is_some_and(|spent| spent.cut_off);
        self.lease.spec.instructions.call.is_some()
            && (cap.is_bound || !cap.can_grow)
            && !needs_room
    }

    /// Holds an answer to the job's `choices` or `schema`.
    fn check(&self, task: usize, answer: &str) -> Verdict {
        let constraint = &self.lease.spec.constraint;
        let Leased { input, attachments, .. } = &self.lease.tasks[task];
        let is_quoted = |answer: String| match attachments.is_empty() {
            true => self.lease.spec.quotes.check(&answer, input).map(|()| answer),
            // A picture has no text to look in.
            false => Ok(answer),
        };
        constraint.check(answer).and_then(is_quoted).or_else(|fault| {
            // A streamed answer may be several commands, each valid by itself.
            let mut scanner = CommandScanner::default();
            let commands =
                if self.taps[task].is_some() { scanner.push(answer) } else { Vec::new() };
            if !commands.is_empty()
                && !scanner.is_inside_object()
                && commands.iter().all(|value| {
                    constraint.allows_command(value) && is_quoted(value.to_string()).is_ok()
                })
            {
                return Ok(answer.into());
            }
            // In a batch, a wrong answer may well be another task's.
            Err(Setback::Doubt(match self.lease.request.layout {
                Layout::Envelope => Code::InvalidAnswer.because(WRONG_FORM),
                _ => Code::InvalidAnswer
                    .because(format!("the answer {}", fault.rule))
                    .detail(fault.detail)
                    .quote(format!("{:?}", excerpt(answer, 200)))
                    .remedy("make the prompt clearer, or use a stronger model"),
            }))
        })
    }

    fn setback(&self, end: &End, doubt: TaskFailure) -> Setback {
        match end {
            End::Stopped => Setback::Doubt(doubt),
            End::CutOff => self.cut_off(),
            End::Failed(failure) => diagnosis::setback(failure, &self.lease.endpoint),
        }
    }

    fn cut_off(&self) -> Setback {
        let cap = self.lease.request.cap;
        let (cause, remedy) = match self.reasoning.filter(|spent| spent.cut_off) {
            // The next request leaves more room.
            Some(_) if cap.can_grow => return Setback::Returned,
            Some(spent) => (
                format!(
                    "the model's reasoning took {} of the {} output tokens that a request may have, and cut off the answer",
                    spent.tokens.round(),
                    cap.total
                ),
                "raise the provider's `maxOutputTokens` or the limit that is lower, or lower its `reasoningEffort`",
            ),
            None if self.reasoned_to_another_cap() => (
                "the model's reasoning cut off the answer, under a cap that was not the batcher's"
                    .into(),
                "raise it in the provider's `extraBody` or at the server, or lower `reasoningEffort`",
            ),
            None => (
                format!("the answer was cut off at its allowance of {} tokens", cap.answers),
                "raise `max_tokens`, or the provider's `maxOutputTokens`",
            ),
        };
        Setback::CutOff(Code::InvalidAnswer.because(cause).remedy(remedy))
    }

    /// Whether reasoning took most of a cap that was lower than the one asked for.
    fn reasoned_to_another_cap(&self) -> bool {
        let is_lower = |used: Usage| used.output < self.lease.request.cap.total.into();
        self.replies[0].end == Some(End::CutOff)
            && self
                .receipt
                .usage
                .is_some_and(|used| is_lower(used) && used.reasoning > used.output / 2.0)
    }

    /// Some local servers drop the start of a prompt that is too long, and answer what is left.
    /// Only their usage shows it. Counts too small for any model's window are not taken at their word.
    fn silent_overflow(&self, call: &Call) -> Option<Failure> {
        let read = self.receipt.usage?.input;
        // A count of just a window, or half of one, needs less other evidence.
        let round = (read - read.log2().round().exp2()).abs() <= 8.0;
        let expected = read / if round { 0.8 } else { 0.6 };
        if !self.lease.endpoint.may_drop_input()
            || self.lease.endpoint.knows_context && !round
            || read < 500.0
            || expected > self.lease.request.ticket.cost.input
        {
            return None;
        }
        let sent = call.prompts[0].fewest_tokens().round();
        (sent > expected).then(|| {
            Failure::new(Class::Oversized, format!("it read only {read} of about {sent} tokens"))
        })
    }

    /// The reply of an enforced request, if it is the JSON object that was asked for.
    fn keyed_scan(&self, whole: bool) -> Option<Scan> {
        if !self.lease.request.enforced || self.ids.is_empty() {
            return None;
        }
        let mut reply = LoneReply::new(self.lease.endpoint.starts_in_reasoning);
        reply.push(&self.replies[0].text);
        let scan = keyed::scan(reply.answer(&[]), &self.ids, &self.lease.spec.constraint, whole)?;
        // A lone prompt does not ask for the key, so a provider that ignores the schema omits it.
        (self.lease.request.layout == Layout::Envelope || !scan.elements[0].is_empty())
            .then_some(scan)
    }
}

fn empty_reply() -> TaskFailure {
    Code::InvalidAnswer.because("the model's reply was empty").remedy(
        "if the prompt is long, the model's context size may be too small for it (see \
         `contextTokens`)",
    )
}

/// A task that has emitted a command is never asked again: the command may have been acted on.
fn final_after_command(setback: Setback, end: &End) -> Setback {
    Setback::Final(match (setback, end) {
        (Setback::Doubt(cause), End::Stopped) => cause,
        _ => Code::Interrupted
            .because("the reply broke off after a command had been emitted, so it was not retried")
            .remedy("submit the task again if the rest is wanted"),
    })
}
