//! What the provider sends back, and when.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Request, Wire, sse};
use crate::merge;

/// The sound model's answer: short, and different for each prompt.
pub fn answer_to(prompt: &str) -> String {
    let mut hasher = DefaultHasher::new();
    prompt.trim().hash(&mut hasher);
    format!("a{:011x}", hasher.finish() >> 20)
}

/// Holds replies back until a test opens it. It then stays open.
#[derive(Debug, Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub(super) async fn opened(&self) {
        _ = self.0.subscribe().wait_for(|open| *open).await;
    }
}

/// How a model's reply ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Stop,
    /// The model waits for the results of its tool calls.
    Tools,
    /// The output cap was reached.
    Length,
    /// A content filter stepped in.
    Blocked,
    /// With a vendor's own word for it.
    Because(&'static str),
    /// The body ends in good order, but without a finish reason.
    Eof,
    /// The connection breaks.
    Reset,
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
}

/// The parts of a usage that providers itemise.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Details {
    pub reasoning: u64,
    /// Input that was read from the cache, and written to it.
    pub cached: u64,
    pub written: u64,
}

#[derive(Debug)]
pub(super) struct ToolCall {
    /// Among the calls of its reply.
    pub index: usize,
    pub name: String,
    pub arguments: Value,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Model output, to be framed in the request's wire format.
    Text(String),
    Tool(ToolCall),
    Bytes(Vec<u8>),
    Pause(Duration),
    Wait(Gate),
    Reset,
}

#[derive(Debug)]
#[must_use]
pub struct Reply {
    pub(super) status: u16,
    pub(super) headers: Vec<(String, String)>,
    pub(super) before: Vec<Step>,
    steps: Vec<Step>,
    /// `None` when the steps are the whole body.
    ending: Option<Ending>,
    reports_usage: bool,
    usage: Option<Usage>,
    pub(super) details: Details,
    /// Merged into the part of the reply that has its final usage.
    more: Value,
}

impl Reply {
    /// Gives every task its [`answer_to`].
    pub fn sound(request: &Request) -> Self {
        Self::each(request, answer_to)
    }

    /// A well-formed reply that gives every task `answer(its text)`.
    pub fn each(request: &Request, answer: impl Fn(&str) -> String) -> Self {
        let answers = request.tasks.iter().map(|task| (&task.id, answer(&task.text)));
        if request.wire == Wire::LlmBatch {
            return Self::events(answers.flat_map(|(id, text)| {
                [
                    json!({"type": "delta", "request_id": id, "text": text, "done": false}),
                    json!({"type": "complete", "request_id": id, "response": {"text": text}}),
                ]
            }));
        }
        answers.fold(Self::model(), |reply, (id, text)| match request.is_lone() {
            true => reply.then_text(text),
            false => reply.then_text(format!("<response id=\"{id}\">{text}</response>\n")),
        })
    }

    /// A model that writes `text`, whatever it was asked.
    pub fn text(text: impl Into<String>) -> Self {
        Self::model().then_text(text)
    }

    /// A model that has written nothing yet.
    pub fn model() -> Self {
        Self { ending: Some(Ending::Stop), ..Self::empty(200, "text/event-stream") }
    }

    /// A stream of exactly these server-sent events.
    pub fn events(events: impl IntoIterator<Item = Value>) -> Self {
        events.into_iter().fold(Self::empty(200, "text/event-stream"), Self::then_event)
    }

    /// A stream of exactly these bytes, each chunk written by itself.
    pub fn raw(chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        chunks.into_iter().fold(Self::empty(200, "text/event-stream"), |reply, chunk| {
            reply.then_bytes(chunk).then_pause(Duration::from_millis(2))
        })
    }

    pub fn json(status: u16, body: Value) -> Self {
        Self::empty(status, "application/json").then_bytes(body.to_string())
    }

    /// A failure in OpenAI's shape.
    pub fn error(status: u16, code: &str, message: &str) -> Self {
        Self::json(status, json!({"error": {"type": code, "code": code, "message": message}}))
    }

    pub fn empty(status: u16, content_type: &str) -> Self {
        Self {
            status,
            headers: vec![("content-type".into(), content_type.into())],
            before: Vec::new(),
            steps: Vec::new(),
            ending: None,
            reports_usage: true,
            usage: None,
            details: Details::default(),
            more: json!({}),
        }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    /// Adds OpenAI's three headers on the limit of requests.
    pub fn request_limit(self, limit: u32, remaining: impl ToString, reset: impl ToString) -> Self {
        self.header("x-ratelimit-limit-requests", limit)
            .header("x-ratelimit-remaining-requests", remaining)
            .header("x-ratelimit-reset-requests", reset)
    }

    /// Sends nothing, not even the status, for this long.
    pub fn after(mut self, delay: Duration) -> Self {
        self.before.push(Step::Pause(delay));
        self
    }

    /// Sends nothing, not even the status, until `gate` opens.
    pub fn behind(mut self, gate: &Gate) -> Self {
        self.before.push(Step::Wait(gate.clone()));
        self
    }

    pub fn then_text(self, text: impl Into<String>) -> Self {
        self.then(Step::Text(text.into()))
    }

    pub fn then_tool(self, name: &str, arguments: Value) -> Self {
        let index = self.steps.iter().filter(|step| matches!(step, Step::Tool(_))).count();
        self.then(Step::Tool(ToolCall { index, name: name.into(), arguments }))
            .ending(Ending::Tools)
    }

    pub fn then_event(self, event: Value) -> Self {
        self.then_bytes(sse(&event))
    }

    pub fn then_bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        self.then(Step::Bytes(bytes.as_ref().into()))
    }

    pub fn then_pause(self, time: Duration) -> Self {
        self.then(Step::Pause(time))
    }

    pub fn then_wait(self, gate: &Gate) -> Self {
        self.then(Step::Wait(gate.clone()))
    }

    pub fn ending(self, ending: Ending) -> Self {
        Self { ending: Some(ending), ..self }
    }

    /// Reports this in place of the default, a token for every four characters.
    pub fn usage(self, usage: Usage) -> Self {
        Self { usage: Some(usage), ..self }
    }

    /// Spends so many `tokens` on hidden reasoning first. They count against the request's output
    /// cap, which may cut off the rest, and are billed as output.
    pub fn reasoning(mut self, request: &Request, tokens: u64) -> Self {
        let cap = request.max_tokens().unwrap();
        self.details.reasoning = tokens.min(cap);
        let mut room = 4 * (cap - self.details.reasoning) as usize;
        for step in &mut self.steps {
            let Step::Text(text) = step else { continue };
            if text.len() > room {
                text.truncate(room);
                self.ending = Some(Ending::Length);
            }
            room -= text.len();
        }
        self
    }

    /// Adds `fields` beside its usage, or within it.
    pub fn reporting(self, fields: Value) -> Self {
        Self { more: fields, ..self }
    }

    pub fn without_usage(self) -> Self {
        Self { reports_usage: false, ..self }
    }

    /// The usage that this reply reports, if it gets that far.
    pub fn usage_for(&self, request: &Request) -> Option<Usage> {
        if !self.reports_usage || matches!(self.ending?, Ending::Eof | Ending::Reset) {
            return None;
        }
        let written = self.steps.iter().map(|step| match step {
            Step::Text(text) => text.len() as u64,
            Step::Tool(call) => call.arguments.to_string().len() as u64,
            _ => 0,
        });
        let output = written.sum::<u64>().div_ceil(4) + self.details.reasoning;
        Some(self.usage.unwrap_or(Usage { input: request.input_tokens(), output }))
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// A model's reply as one JSON document, which comes after all its waits.
    pub(super) fn unstreamed(mut self, wire: Wire, usage: Option<Usage>) -> Self {
        let Some(ending) = self.ending.take_if(|it| !matches!(it, Ending::Eof | Ending::Reset))
        else {
            return self;
        };
        let (mut text, mut calls) = (String::new(), Vec::new());
        for step in std::mem::take(&mut self.steps) {
            match step {
                Step::Text(more) => text += &more,
                Step::Tool(call) => calls.push(call),
                other => self.steps.push(other),
            }
        }
        self.headers[0].1 = "application/json".into();
        let mut body = wire.whole(&text, &calls, ending, usage, self.details);
        merge(&mut body, self.more.take());
        self.then_bytes(body.to_string())
    }

    pub(super) fn into_steps(mut self, wire: Wire, usage: Option<Usage>) -> Vec<Step> {
        if let Some(ending) = self.ending {
            self.steps.insert(0, Step::Bytes(wire.opening(usage, self.details).into()));
            self.steps.extend(match ending {
                Ending::Eof => None,
                Ending::Reset => Some(Step::Reset),
                _ => {
                    Some(Step::Bytes(wire.closing(ending, usage, self.details, &self.more).into()))
                }
            });
        }
        self.steps
    }
}

/// A fault that a test can turn on and off while a provider runs.
#[derive(Debug, Clone, Default)]
pub struct Switch(Arc<AtomicBool>);

impl Switch {
    pub fn set(&self, is_on: bool) {
        self.0.store(is_on, SeqCst);
    }

    pub fn is_on(&self) -> bool {
        self.0.load(SeqCst)
    }
}
