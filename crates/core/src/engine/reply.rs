//! Composes a lease's request, reads its reply, and comes to a verdict on each task.

use llm_batcher_base::event::RequestOutcome;
use llm_batcher_base::text::excerpt;

use super::billing::{bill, request_size};
use super::listener::Tap;
use super::setback;
use crate::consolidation::commands::CommandScanner;
use crate::consolidation::envelope::Prompt;
use crate::consolidation::judge::{Doubt, judge};
use crate::consolidation::keyed::{self, LONE_KEY};
use crate::consolidation::lone::LoneReply;
use crate::consolidation::scanner::{Scan, Scanner};
use crate::digest::random;
use crate::operations::lease::Lease;
use crate::policy::credits::Report;
use crate::policy::packing::Layout;
use crate::policy::retry::Setback;
use crate::policy::savings::Usage;
use crate::policy::tokens::Estimate;
use crate::provider::{Call, Class, End, Failure, Piece};
use crate::queue::TaskId;
use crate::queue::profile::SchemaLesson;
use crate::queue::request::Request;
use crate::queue::settle::{Settlement, Verdict};
use crate::task::Code;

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
    accepted: bool,
    usage: Option<Usage>,
    report: Report,
}

impl<'a> ReplyReader<'a> {
    pub fn start(lease: &'a Lease, taps: Vec<Option<Tap>>) -> (Call, Self) {
        let spec = &lease.spec;
        let texts = lease.tasks.iter().map(|task| task.input.as_str());
        let answer_schema = spec.answer_schema.as_ref().filter(|_| lease.request.enforced);
        let (ids, prompts): (Vec<String>, Vec<Prompt>) = if lease.request.layout == Layout::Envelope
        {
            let ids = lease.request.wire_ids.clone();
            let tasks = ids.iter().map(String::as_str).zip(texts);
            let prompt =
                Prompt::batch(&spec.system, &spec.constraint, lease.request.enforced, tasks);
            (ids, vec![prompt])
        } else {
            // Vendors enforce only objects, so any other lone answer gets a key too.
            let ids = answer_schema
                .filter(|schema| schema["type"] != "object")
                .map(|_| LONE_KEY.to_owned());
            (
                ids.into_iter().collect(),
                texts.map(|text| Prompt::lone(&spec.system, &spec.constraint, text)).collect(),
            )
        };
        let charged = lease.endpoint.charges_for_schema();
        let schema = answer_schema.map(|answer| {
            if ids.is_empty() { answer.clone() } else { keyed::reply_schema(answer, &ids, charged) }
        });
        let mut reader = Self {
            lease,
            ids,
            replies: Vec::new(),
            taps,
            accepted: false,
            usage: None,
            report: Report::new(),
        };
        reader.replies = prompts.iter().map(|_| reader.empty_reply()).collect();
        (Call { prompts, output_cap: lease.request.output_cap, schema }, reader)
    }

    fn empty_reply(&self) -> Reply {
        let in_reasoning = self.lease.endpoint.starts_in_reasoning;
        let parser = match self.lease.request.layout {
            Layout::Envelope => Parser::Envelope(Scanner::new(&self.ids, in_reasoning)),
            _ => Parser::Lone(LoneReply::new(in_reasoning)),
        };
        Reply { text: String::new(), end: None, parser }
    }

    /// Reads a piece. Returns an answer that is final although its request goes on.
    pub fn take(&mut self, piece: Piece) -> Option<(TaskId, String)> {
        match piece {
            Piece::Accepted => self.accepted = true,
            Piece::Limits(report) => self.report.extend(report),
            Piece::Usage(usage) => self.usage = Some(usage),
            Piece::Text(at, text) => self.read(at, &text, true),
            Piece::Whole(at, text) => match text.strip_prefix(&self.replies[at].text) {
                Some(rest) => self.read(at, rest, true),
                None => {
                    self.replies[at] = self.empty_reply();
                    self.read(at, &text, false);
                }
            },
            Piece::End(at, end) => {
                let early = self.lease.request.layout == Layout::Multiplexed && end == End::Stopped;
                self.replies[at].end = Some(end);
                if early {
                    let answer = self.verdicts_of(at, &End::Stopped).pop()?.ok()?;
                    self.taps[at]
                        .iter_mut()
                        .for_each(|tap| tap.conclude(&answer, &self.lease.spec.constraint));
                    return Some((self.lease.tasks[at].id, answer));
                }
            }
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
    ) -> (Settlement, Vec<Option<Tap>>) {
        let overflow = self.silent_overflow(call);
        let mut outcome = RequestOutcome::Replied;
        let mut verdicts = Vec::new();
        for at in 0..self.replies.len() {
            let mut end =
                final_end(self.replies[at].end.clone(), result.as_ref().unwrap_or(&Ok(())));
            if let Some(failure) = &overflow {
                self.replies[at] = self.empty_reply();
                end = End::Failed(failure.clone());
            }
            outcome = match &end {
                End::Failed(_) if result.is_none() => RequestOutcome::Abandoned,
                End::Failed(failure) if failure.class == Class::Throttled => {
                    RequestOutcome::Throttled
                }
                End::Failed(_) => RequestOutcome::Failed,
                _ => outcome,
            };
            verdicts.extend(self.verdicts_of(at, &end));
        }
        let schema_lesson = self.schema_lesson(result.as_ref(), &verdicts);
        if result.is_none()
            || matches!(schema_lesson, Some(SchemaLesson::Rejected | SchemaLesson::Unsupported))
        {
            verdicts
                .iter_mut()
                // What is final may have emitted a command.
                .filter(|verdict| !matches!(verdict, Ok(_) | Err(Setback::Final(_))))
                .for_each(|verdict| *verdict = Err(Setback::Returned));
        }
        let reply = self.replies.iter().map(|reply| Estimate::of(&reply.text)).sum();
        let used = self.used(call, reply);
        let bill = bill(self.lease, call, used, reply, &verdicts);
        let (used, reported) = (self.accepted.then_some(used), self.usage.is_some());
        (
            Settlement {
                verdicts,
                outcome,
                used,
                reported,
                bill,
                report: self.report,
                schema_lesson,
                jitter: (random() % 1_000) as f64 / 1_000.0,
            },
            self.taps,
        )
    }

    /// The verdicts on the tasks of one prompt.
    fn verdicts_of(&self, at: usize, end: &End) -> Vec<Verdict> {
        let whole = *end == End::Stopped;
        let verdicts = |scan: &Scan| {
            let verdict = |(task, answer): (usize, Result<String, Doubt>)| match answer {
                Ok(answer) => self.check(task, &answer),
                Err(doubt) => Err(self.setback(end, doubt.to_string())),
            };
            judge(scan, whole).into_iter().enumerate().map(verdict).collect()
        };
        if let Some(scan) = self.keyed_scan(whole) {
            return verdicts(&scan);
        }
        match &self.replies[at].parser {
            Parser::Envelope(scanner) => verdicts(scanner.scan()),
            Parser::Lone(lone) => {
                let question = [self.lease.spec.system.as_str(), &self.lease.tasks[at].input];
                let verdict = match lone.answer(&question) {
                    answer if whole && !answer.is_empty() => self.check(at, answer),
                    // More room would only let it ramble on.
                    answer
                        if *end == End::CutOff
                            && self.lease.spec.choices.is_some()
                            && answer.len() > RAMBLING =>
                    {
                        self.check(at, answer)
                    }
                    _ => Err(self.setback(end, EMPTY_REPLY.into())),
                };
                let committed = self.taps[at].as_ref().is_some_and(|tap| tap.committed);
                vec![verdict.map_err(|setback| {
                    if committed { final_after_command(setback, end) } else { setback }
                })]
            }
        }
    }

    /// Holds an answer to the job's `choices` or `schema`.
    fn check(&self, task: usize, answer: &str) -> Verdict {
        let constraint = &self.lease.spec.constraint;
        constraint.check(answer).or_else(|fault| {
            // A streamed answer may be several commands, each valid by itself.
            let mut scanner = CommandScanner::default();
            let commands =
                if self.taps[task].is_some() { scanner.push(answer) } else { Vec::new() };
            if !commands.is_empty()
                && !scanner.is_inside_object()
                && commands.iter().all(|value| constraint.allows_command(value))
            {
                return Ok(answer.into());
            }
            // In a batch, a wrong answer may well be another task's.
            Err(Setback::Doubt(match self.lease.request.layout {
                Layout::Envelope => "the answer did not have the form asked for".into(),
                _ => format!(
                    "the answer {fault}: {:?}; make the prompt clearer, or use a stronger model",
                    excerpt(answer, 200)
                ),
            }))
        })
    }

    fn setback(&self, end: &End, doubt: String) -> Setback {
        match end {
            End::Stopped => Setback::Doubt(doubt),
            End::CutOff => Setback::CutOff(format!(
                "the answer was cut off at its allowance of {} tokens; raise `max_tokens`, or the \
                 provider's `maxOutputTokens`",
                self.lease.request.output_cap
            )),
            End::Failed(failure) => {
                setback::of(failure, &self.lease.endpoint, self.lease.tasks.len() == 1)
            }
        }
    }

    /// Some local servers drop the start of a prompt that is too long, and answer what is left.
    /// Only their usage shows it. Counts too small for any model's window are not taken at their word.
    fn silent_overflow(&self, call: &Call) -> Option<Failure> {
        let read = self.usage?.input;
        // A count of just a window, or half of one, needs less other evidence.
        let round = (read - read.log2().round().exp2()).abs() <= 8.0;
        let expected = read / if round { 0.8 } else { 0.6 };
        if !self.lease.endpoint.may_drop_input()
            || read < 500.0
            || expected > self.lease.request.ticket.cost.input
        {
            return None;
        }
        let sent = call.prompts[0].size().at_least().round();
        (sent > expected).then(|| {
            Failure::new(Class::Oversized, format!("it read only {read} of about {sent} tokens"))
        })
    }

    /// What the request used, as reported or else as estimated.
    fn used(&self, call: &Call, reply: Estimate) -> Usage {
        let mut used = match self.usage {
            Some(usage) => usage,
            None if self.accepted => {
                Usage { input: request_size(self.lease, call).total(), ..Usage::default() }
            }
            None => Usage::default(),
        };
        if self.usage.is_none() || self.replies[0].end.is_none() {
            // A stream that broke has not told all its output.
            used.output = used.output.max(reply.total().floor());
        }
        used
    }

    /// What the reply says about enforcing schemas on this model.
    fn schema_lesson(
        &self,
        result: Option<&Result<(), Failure>>,
        verdicts: &[Verdict],
    ) -> Option<SchemaLesson> {
        let (Request { enforced, layout, .. }, spec) = (&self.lease.request, &self.lease.spec);
        let Some(Err(failure)) = result.filter(|_| *enforced) else {
            let invalid = *layout == Layout::Alone
                && matches!(verdicts, [Err(Setback::Doubt(_))])
                && !self.replies[0].text.is_empty();
            return (invalid && spec.answer_schema.is_some()).then_some(SchemaLesson::Needed);
        };
        let quote = failure.quote.to_lowercase();
        let named = ["format", "schema", "output_config", "structured", "grammar"]
            .iter()
            .any(|word| quote.contains(word));
        match failure.class {
            Class::BadRequest | Class::Server if named && !self.accepted => {
                let own_fault = spec.schema.is_some() && !quote.contains("support");
                Some(if own_fault { SchemaLesson::Rejected } else { SchemaLesson::Unsupported })
            }
            Class::BadRequest => Some(SchemaLesson::Rejected),
            _ => None,
        }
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

const EMPTY_REPLY: &str = "the model's reply was empty; if the prompt is long, the model's context \
    size may be too small for it (see `contextTokens`)";

/// How a prompt's reply ended, given how the whole call did.
pub(super) fn final_end(own: Option<End>, call: &Result<(), Failure>) -> End {
    let early = || Failure::new(Class::Broken, "the stream ended early");
    own.unwrap_or_else(|| End::Failed(call.clone().err().unwrap_or_else(early)))
}

/// A task that has emitted a command is never asked again: the command may have been acted on.
fn final_after_command(setback: Setback, end: &End) -> Setback {
    Setback::Final(match (setback, end) {
        (Setback::Doubt(cause), End::Stopped) => Code::InvalidAnswer.because(cause),
        _ => Code::Interrupted.because(
            "the reply broke off after a command had been emitted, so it was not retried; submit \
             the task again if the rest is wanted",
        ),
    })
}
