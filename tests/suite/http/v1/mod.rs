//! The vendors' APIs under `/v1`, as their SDKs call them.

mod alone;
mod clients;
mod failures;
mod fallback;
mod groups;
mod limits;
mod privacy;
mod retries;
mod temperature;

use std::net::TcpStream;

use llm_batcher_tests::*;
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Api {
    Chat,
    Responses,
    Messages,
}

use Api::{Chat, Messages, Responses};

const APIS: [Api; 3] = [Chat, Responses, Messages];
const KINDS: [&str; 2] = ["openai", "anthropic"];

/// What a reply says, in any dialect and streamed or not.
#[derive(Debug, Default, PartialEq)]
struct Said {
    text: String,
    /// The name and the arguments of each call of a tool.
    tools: Vec<(String, Value)>,
    finish: String,
    /// All input, and output.
    tokens: [u64; 2],
}

impl Api {
    fn route(self) -> &'static str {
        match self {
            Chat => "POST /v1/chat/completions",
            Responses => "POST /v1/responses",
            Messages => "POST /v1/messages",
        }
    }

    /// The least that a caller sends, with `more` merged in.
    fn body(self, model: &str, prompt: &str, more: Value) -> Value {
        let messages = json!([{"role": "user", "content": prompt}]);
        let mut body = match self {
            Chat => json!({"model": model, "messages": messages}),
            Responses => json!({"model": model, "input": prompt}),
            Messages => json!({"model": model, "messages": messages, "max_tokens": 4096}),
        };
        merge(&mut body, more);
        if self == Chat && body["stream"] == true {
            body["stream_options"] = json!({"include_usage": true});
        }
        body
    }

    fn send(self, server: &Served, headers: &[(&str, &str)], body: &Value) -> TcpStream {
        server.send(self.route(), headers, &body.to_string())
    }

    #[track_caller]
    fn post(self, server: &Served, body: &Value) -> Exchange {
        Exchange::read(self.send(server, &[], body))
    }

    #[track_caller]
    fn ask(self, server: &Served, model: &str, prompt: &str, more: Value) -> Said {
        self.read(self.post(server, &self.body(model, prompt, more)))
    }

    #[track_caller]
    fn read(self, reply: Exchange) -> Said {
        let reply = reply.with_status(200);
        match reply.headers["content-type"].as_str() {
            "text/event-stream" => self.read_stream(&reply.collect::<Vec<_>>()),
            _ => self.read_whole(&reply.json()),
        }
    }

    fn read_whole(self, reply: &Value) -> Said {
        let (blocks, finish) = match self {
            Chat => {
                let (message, finish) =
                    (&reply["choices"][0]["message"], &reply["choices"][0]["finish_reason"]);
                let calls = items(&message["tool_calls"]).map(|call| call["function"].clone());
                (calls.chain([json!({"text": message["content"]})]).collect(), finish)
            }
            Responses => {
                let block = |item: &Value| item["content"].get(0).unwrap_or(item).clone();
                let finish = reply["incomplete_details"].get("reason").unwrap_or(&reply["status"]);
                (items(&reply["output"]).map(block).collect(), finish)
            }
            Messages => (reply["content"].clone(), &reply["stop_reason"]),
        };
        let tool = |block: &Value| {
            let arguments = block["arguments"].as_str().map(|it| serde_json::from_str(it).unwrap());
            Some((block["name"].as_str()?.into(), arguments.unwrap_or(block["input"].clone())))
        };
        Said {
            text: items(&blocks).map(|block| text(&block["text"])).collect(),
            tools: items(&blocks).filter_map(tool).collect(),
            finish: text(finish).into(),
            tokens: tokens(&reply["usage"]),
        }
    }

    /// From the deltas, as an SDK puts them together.
    fn read_stream(self, events: &[Value]) -> Said {
        let (mut said, mut calls) = (Said::default(), Vec::<(String, String)>::new());
        for event in events {
            assert!(event["error"].is_null(), "{event}");
            let at = |pointer| event.pointer(pointer).unwrap_or(&Value::Null);
            let of = |kind: &str| if event["type"] == kind { at("/delta") } else { &Value::Null };
            let [more, name, arguments, finish, usage] = match self {
                Chat => [
                    "/choices/0/delta/content",
                    "/choices/0/delta/tool_calls/0/function/name",
                    "/choices/0/delta/tool_calls/0/function/arguments",
                    "/choices/0/finish_reason",
                    "/usage",
                ]
                .map(at),
                Messages => [
                    "/delta/text",
                    "/content_block/name",
                    "/delta/partial_json",
                    "/delta/stop_reason",
                    "/usage",
                ]
                .map(at),
                Responses => [
                    of("response.output_text.delta"),
                    if event["type"] == "response.output_item.added" {
                        at("/item/name")
                    } else {
                        &Value::Null
                    },
                    of("response.function_call_arguments.delta"),
                    at("/response/incomplete_details")
                        .get("reason")
                        .unwrap_or(at("/response/status")),
                    at("/response/usage"),
                ],
            };
            said.text += text(more);
            calls.extend(name.as_str().map(|name| (name.into(), String::new())));
            calls.last_mut().into_iter().for_each(|(_, all)| *all += text(arguments));
            said.finish = finish.as_str().map_or(said.finish, String::from);
            said.tokens = if usage.is_null() { said.tokens } else { tokens(usage) };
        }
        let parse =
            |(name, arguments): (String, String)| (name, serde_json::from_str(&arguments).unwrap());
        Said { tools: calls.into_iter().map(parse).collect(), ..said }
    }

    /// Its own word, of those for each dialect.
    fn word(self, words: [&'static str; 3]) -> &'static str {
        words[self as usize]
    }
}

const STOP: [&str; 3] = ["stop", "completed", "end_turn"];
const LENGTH: [&str; 3] = ["length", "max_output_tokens", "max_tokens"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn tokens(usage: &Value) -> [u64; 2] {
    let input =
        ["prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
    let sum = |names: &[&str]| names.iter().filter_map(|name| usage[name].as_u64()).sum();
    [sum(&input), sum(&["completion_tokens", "output_tokens"])]
}

/// Every dialect of caller, streamed and not.
fn ways() -> impl Iterator<Item = (Api, Value)> {
    APIS.into_iter().flat_map(|api| [false, true].map(|stream| (api, json!({"stream": stream}))))
}

/// With a group `g`, whose batches leave when they hold so many `tasks`.
fn grouped(rig: Rig, tasks: usize) -> Rig {
    rig.with_long_windows().config(json!({"groups": {"g": {"maxTasks": tasks}}}))
}

#[track_caller]
fn until_queued(server: &Served, token: Option<&str>, tasks: u64) {
    let session = server.session(token);
    until("the calls are queued", || session.call("get_status", json!({}))["pending"] == tasks);
}
