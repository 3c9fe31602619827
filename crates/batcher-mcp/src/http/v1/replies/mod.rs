//! Writes a reply in the caller's dialect, streamed or whole.
//!
//! What a provider of the same dialect has sent in the form that was asked for passes through. All
//! else is gathered into a [`Completion`], and written from that.

mod chat;
mod messages;
mod responses;

use std::collections::HashMap;

use llm_batcher_base::api::Api;
use llm_batcher_base::time::{SECOND, now};
use llm_batcher_core::internal::{Finish, Frame, Part, ToolCall, Usage};
use serde::Deserialize;
use serde_json::Value;

use super::errors::ApiError;
use super::requests::Request;

/// Ends a stream of chat completions.
const DONE: &str = "[DONE]";

#[derive(Default)]
struct Completion {
    id: String,
    model: String,
    /// In seconds.
    created: i64,
    blocks: Vec<Block>,
    finish: Finish,
    usage: Usage,
    wants_stream_usage: bool,
    namespaced_tools: HashMap<String, [Value; 2]>,
}

struct Block {
    /// Without its arguments, which are the text.
    tool: Option<ToolCall>,
    text: String,
}

impl Completion {
    fn calls_tools(&self) -> bool {
        self.blocks.iter().any(|block| block.tool.is_some())
    }

    /// Input, of which cached and written; and output, of which reasoning.
    fn tokens(&self) -> [u64; 5] {
        let Usage { input, cached, written, output, reasoning } = self.usage;
        [input, cached, written, output, reasoning].map(|tokens| tokens.round() as u64)
    }
}

/// A stream is `open`, then any number of `start` and `delta`, then `close`. Each gives its events.
trait Dialect: Sync {
    fn whole(&self, completion: &Completion) -> Value;
    fn open(&self, completion: &Completion) -> Vec<Value>;
    /// The block at this index has begun, and is still empty.
    fn start(&self, completion: &Completion, block: usize) -> Vec<Value>;
    fn delta(&self, completion: &Completion, block: usize, text: &str) -> Value;
    fn close(&self, completion: &Completion) -> Vec<Value>;
}

pub struct Writer {
    api: Api,
    pub streams: bool,
    /// The provider speaks the caller's dialect.
    pub passes_frames: bool,
    /// The answer of a task that has no frames is wanted as a call of this tool.
    pub tool: Option<String>,
    /// What the caller is told if the provider turns out not to serve its API.
    pub unless_served: Option<ApiError>,
    completion: Completion,
    stage: Stage,
    events: u64,
    unsent: String,
}

#[derive(PartialEq)]
enum Stage {
    Unbegun,
    Passing,
    Translating,
}

impl Writer {
    pub fn new(request: &Request) -> Self {
        let completion = Completion {
            model: request.model.clone(),
            created: now() / SECOND,
            wants_stream_usage: request.wants_stream_usage(),
            namespaced_tools: request.namespaced_tools(),
            ..Completion::default()
        };
        Self {
            api: request.api,
            streams: request.streams,
            passes_frames: false,
            tool: None,
            unless_served: None,
            completion,
            stage: Stage::Unbegun,
            events: 0,
            unsent: String::new(),
        }
    }

    pub fn name(&mut self, job: &str) {
        self.completion.id = job.into();
    }

    /// Names another `model` than the one that was asked for.
    pub fn credit(&mut self, model: String) {
        self.completion.model = model;
    }

    pub fn count(&mut self, share: Usage) {
        self.completion.usage = [self.completion.usage, share].into_iter().sum();
    }

    /// What `frame` adds to the reply.
    pub fn frame(&mut self, frame: Frame) -> String {
        if self.passes_frames && frame.is_whole != self.streams {
            self.stage = Stage::Passing;
            return self.pass(frame);
        }
        self.begin();
        frame.parts.into_iter().for_each(|part| self.add(part));
        std::mem::take(&mut self.unsent)
    }

    /// The rest of the reply, to a task that has ended with this `answer`.
    pub fn close(&mut self, answer: String, finish: Finish) -> String {
        let done =
            if self.streams && self.api == Api::Chat { event(None, DONE) } else { String::new() };
        match self.stage {
            Stage::Passing => return done,
            Stage::Translating => {}
            Stage::Unbegun => {
                self.begin();
                self.add(Part::Finish(finish));
                let tool = self.tool.take().filter(|_| finish != Finish::Filtered);
                self.add(match tool {
                    Some(name) => {
                        Part::ToolCall(ToolCall { name, arguments: answer, ..ToolCall::default() })
                    }
                    None => Part::Text(answer),
                });
            }
        }
        if self.completion.blocks.is_empty() {
            self.add(Part::Text(String::new()));
        }
        if !self.streams {
            return self.dialect().whole(&self.completion).to_string();
        }
        self.emit(|dialect, completion| dialect.close(completion));
        std::mem::take(&mut self.unsent) + &done
    }

    fn pass(&self, Frame { data, is_whole, parts }: Frame) -> String {
        #[derive(Deserialize)]
        struct Head {
            r#type: Option<String>,
        }
        // The batcher asked for this chunk, and a caller who did not may take its first choice.
        let is_ours = || {
            let has_no_choice = |chunk: Value| chunk["choices"][0].is_null();
            (parts == [Part::Usage] && !self.completion.wants_stream_usage)
                && serde_json::from_str(&data).is_ok_and(has_no_choice)
        };
        match self.api {
            _ if is_whole => data,
            _ if data == DONE => String::new(),
            Api::Chat if is_ours() => String::new(),
            Api::Chat => event(None, &data),
            _ => {
                let name = serde_json::from_str(&data).ok().and_then(|head: Head| head.r#type);
                event(name.as_deref(), &data)
            }
        }
    }

    fn dialect(&self) -> &'static dyn Dialect {
        match self.api {
            Api::Chat | Api::Embeddings => &chat::Chat,
            Api::Responses => &responses::Responses,
            Api::Messages => &messages::Messages,
        }
    }

    fn begin(&mut self) {
        if std::mem::replace(&mut self.stage, Stage::Translating) == Stage::Unbegun {
            self.emit(|dialect, completion| dialect.open(completion));
        }
    }

    fn add(&mut self, part: Part) {
        let (tool, text) = match part {
            Part::Text(text) => (None, text),
            Part::ToolCall(mut call) => {
                let arguments = std::mem::take(&mut call.arguments);
                (Some(call), arguments)
            }
            Part::Finish(finish) => return self.completion.finish = finish,
            Part::Usage => return,
        };
        let at = self.block_of(tool);
        if !text.is_empty() {
            self.completion.blocks[at].text.push_str(&text);
            self.emit(|dialect, completion| vec![dialect.delta(completion, at, &text)]);
        }
    }

    /// The block of this call of a `tool`, or else of the text. It is started if need be.
    fn block_of(&mut self, mut tool: Option<ToolCall>) -> usize {
        // Some servers give every call the index 0, and tell them apart by their IDs.
        let continues = |block: &Block| match (&block.tool, &tool) {
            (Some(old), Some(new)) => {
                old.index == new.index && (new.id.is_empty() || new.id == old.id)
            }
            (old, new) => old.is_none() && new.is_none(),
        };
        if let Some(at) = self.completion.blocks.iter().rposition(continues) {
            if let Some((old, new)) = self.completion.blocks[at]
                .tool
                .as_mut()
                .zip(tool.filter(|it| !it.signature.is_empty()))
            {
                old.signature = new.signature;
            }
            return at;
        }
        let at = self.completion.blocks.len();
        if let Some(tool) = tool.as_mut().filter(|tool| tool.id.is_empty()) {
            let prefix = if self.api == Api::Messages { "toolu" } else { "call" };
            tool.id = format!("{prefix}_{}{at}", self.completion.id);
        }
        self.completion.blocks.push(Block { tool, text: String::new() });
        self.emit(|dialect, completion| dialect.start(completion, at));
        at
    }

    fn emit(&mut self, events: impl FnOnce(&dyn Dialect, &Completion) -> Vec<Value>) {
        if !self.streams {
            return;
        }
        for mut data in events(self.dialect(), &self.completion) {
            if self.api == Api::Responses {
                data["sequence_number"] = self.events.into();
            }
            self.events += 1;
            self.unsent += &event(data["type"].as_str(), &data.to_string());
        }
    }
}

/// The event that ends a stream with the error of this `body`.
pub fn failure(api: Api, body: &Value) -> String {
    let mut data = body.clone();
    if api == Api::Responses {
        // Its events have these at the top, but its SDKs raise only for a nested error.
        for field in ["code", "message", "param"] {
            data[field] = body["error"][field].clone();
        }
    }
    event((api != Api::Chat).then_some("error"), &data.to_string())
}

/// One server-sent event. Anthropic's SDK drops any that has no `name`.
fn event(name: Option<&str>, data: &str) -> String {
    let name = name.filter(|name| !name.contains(['\r', '\n']));
    let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
    // In JSON a line break can only be white space.
    format!("{name}data: {}\n\n", data.replace('\n', " "))
}
