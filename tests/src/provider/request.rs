//! What the provider received.

use std::time::Instant;

use axum::http::{HeaderMap, Uri};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use super::Wire;

#[derive(Debug)]
pub struct Request {
    /// Its place in the order of arrival, from 0.
    pub number: usize,
    pub at: Instant,
    pub wire: Wire,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Value,
    pub system: String,
    /// The last user message; for `llm-batch`, all the prompts together.
    pub prompt: String,
    /// The tasks of the envelope, the requests of an `llm-batch`, or the lone prompt without an ID.
    pub tasks: Vec<Task>,
}

#[derive(Debug, Clone)]
pub struct Task {
    pub id: String,
    pub text: String,
}

impl Request {
    pub(super) const BATCHED: &'static str = "/batched";

    /// It was a line of a Batch API.
    pub fn is_batched(&self) -> bool {
        self.uri == Self::BATCHED
    }

    pub(super) fn parse(
        number: usize,
        at: Instant,
        wire: Wire,
        uri: Uri,
        headers: HeaderMap,
        body: &[u8],
    ) -> Self {
        let body: Value = serde_json::from_slice(body).expect("a request's body is JSON");
        let said_by = |roles: &[&str]| {
            let mut messages = body["messages"].as_array().into_iter().flatten();
            let last = messages.rfind(|message| roles.iter().any(|role| message["role"] == *role));
            last.map(|message| text_of(&message["content"])).unwrap_or_default()
        };
        let system = text_of(&body["system"]) + &said_by(&["system", "developer"]);
        let (prompt, tasks) = if wire == Wire::LlmBatch {
            let tasks: Vec<Task> = (body["requests"].as_array().into_iter().flatten())
                .map(|one| Task { id: text_of(&one["request_id"]), text: text_of(&one["prompt"]) })
                .collect();
            (tasks.iter().map(|task| task.text.as_str()).collect(), tasks)
        } else {
            let prompt = said_by(&["user"]);
            let tasks = unwrap_tasks(&prompt);
            (prompt, tasks)
        };
        Self { number, at, wire, uri, headers, body, system, prompt, tasks }
    }

    pub fn is_lone(&self) -> bool {
        self.tasks.len() == 1
    }

    pub fn is_streamed(&self) -> bool {
        self.wire == Wire::LlmBatch || self.body["stream"] == true
    }

    /// It holds no task, and only asks whether the provider works.
    pub fn is_probe(&self) -> bool {
        self.prompt == "Reply with the word OK."
    }

    pub fn texts(&self) -> Vec<String> {
        self.tasks.iter().map(|task| task.text.clone()).collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The key, from whichever header carries it.
    pub fn key(&self) -> Option<&str> {
        let bearer = self.header("authorization").map(|value| value.trim_start_matches("Bearer "));
        bearer.or(self.header("x-api-key")).or(self.header("api-key"))
    }

    /// The output cap, under either of its names.
    pub fn max_tokens(&self) -> Option<u64> {
        self.body["max_tokens"].as_u64().or(self.body["max_completion_tokens"].as_u64())
    }

    /// The schema that it asks the provider to enforce.
    pub fn schema(&self) -> Option<&Value> {
        let places = ["/response_format/json_schema/schema", "/output_config/format/schema"];
        places.into_iter().find_map(|place| self.body.pointer(place))
    }

    /// The media type and the bytes of each picture and PDF, which must be in the form that its vendor documents.
    pub fn attachments(&self) -> Vec<(String, Vec<u8>)> {
        let last =
            self.body["messages"].as_array().and_then(|turns| turns.last()?["content"].as_array());
        let attached = |part: &Value| {
            let in_url = |url: &Value| {
                let (kind, data) = url
                    .as_str()
                    .unwrap()
                    .strip_prefix("data:")
                    .unwrap()
                    .split_once(";base64,")
                    .unwrap();
                (kind.to_owned(), data.to_owned())
            };
            let (kind, data) = match (self.wire, part["type"].as_str().unwrap()) {
                (Wire::OpenAi, "image_url") => in_url(&part["image_url"]["url"]),
                (Wire::OpenAi, "file") if part["file"]["filename"].is_string() => {
                    in_url(&part["file"]["file_data"])
                }
                (Wire::Anthropic, "image" | "document") if part["source"]["type"] == "base64" => {
                    (text_of(&part["source"]["media_type"]), text_of(&part["source"]["data"]))
                }
                _ => panic!("no vendor takes the part {part}"),
            };
            assert_eq!(
                kind == "application/pdf",
                part["type"] == "file" || part["type"] == "document"
            );
            (kind, BASE64_STANDARD.decode(data).unwrap())
        };
        last.into_iter().flatten().filter(|part| part["type"] != "text").map(attached).collect()
    }

    pub fn input_tokens(&self) -> u64 {
        let turns = self.body["messages"].as_array().into_iter().flatten().rev().skip(1);
        let turns = turns.filter(|turn| turn["role"] == "user" || turn["role"] == "assistant");
        let history: usize = turns.map(|turn| text_of(&turn["content"]).len()).sum();
        (self.system.len() + history + self.prompt.len()).div_ceil(4) as u64
    }

    /// `pattern` with `$0` to `$9` replaced by the IDs of this request's tasks.
    pub fn with_ids(&self, pattern: &str) -> String {
        let tasks = self.tasks.iter().take(10).enumerate();
        tasks.fold(pattern.into(), |text, (n, task)| text.replace(&format!("${n}"), &task.id))
    }
}

/// Content is a string or a list of text blocks.
fn text_of(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(blocks) => blocks.iter().map(|block| text_of(&block["text"])).collect(),
        _ => String::new(),
    }
}

fn unwrap_tasks(prompt: &str) -> Vec<Task> {
    let tasks: Vec<Task> = (prompt.split("<task id=\"").skip(1))
        .filter_map(|rest| {
            let (id, rest) = rest.split_once("\">")?;
            Some(Task { id: id.into(), text: rest.split_once("</task>")?.0.into() })
        })
        .collect();
    // An envelope holds two tasks or more, so a single tag is part of a lone prompt's text.
    let text = prompt.rsplit_once("\n\nThe answer must ").map_or(prompt, |(text, _rule)| text);
    if tasks.len() > 1 { tasks } else { vec![Task { id: String::new(), text: text.into() }] }
}
