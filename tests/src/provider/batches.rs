//! OpenAI's Batch API and Anthropic's Message Batches. Each line is answered by the provider's script.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::batch_forms::{describe, file, multipart_file, result};
use super::reply::Step;
use super::{Request, Shared, Wire};

/// Fewer than was asked for, as a provider may give.
const PAGE: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BatchCall {
    Upload,
    Create,
    List,
    Poll,
    Cancel,
    Download,
    Delete,
}

/// What goes wrong with one call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mishap {
    /// It never returns, and has no effect; or has its effect.
    HangBefore,
    HangAfter,
    /// The same with this status.
    FailBefore(u16),
    FailAfter(u16),
    /// Half of its body comes, and then nothing.
    HangHalfway,
    /// It ends in good order after so many hundredths of its body.
    Cut(usize),
    /// Its body comes in ten parts, with this pause before each.
    Drip(Duration),
}

/// What becomes of one line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LineFate {
    Run,
    Expire,
    /// As OpenAI reports it, with status 0 and uncounted.
    Fail,
    /// It is run, and its result is cut short.
    Garble,
    Lose,
    /// OpenAI fails the whole batch for it.
    Invalid,
    Cancel,
}

pub struct Batch {
    pub id: String,
    pub lines: Vec<Value>,
    pub(super) wire: Wire,
    pub(super) key: Option<String>,
    pub(super) given: Value,
    /// `None` while it runs.
    pub(super) end: Option<&'static str>,
    pub(super) errors: Vec<Value>,
    pub(super) results: Vec<(LineFate, bool, String)>,
    pub(super) is_cancelled: bool,
    is_deleted: bool,
}

type Fates = Box<dyn Fn(usize, usize, &Value) -> LineFate + Send>;

#[derive(Default)]
pub struct Batches {
    /// All that were ever created.
    pub created: Vec<Batch>,
    pub calls: Vec<BatchCall>,
    /// Each strikes the next call of its kind.
    pub mishaps: Vec<(BatchCall, Mishap)>,
    /// By the number of the batch, that of the line, and the line.
    pub fates: Option<Fates>,
    /// No batch ends unless it is cancelled, and each has finished the first half of its lines.
    pub is_slow: bool,
    /// On the input of the batches that are running, and whether a refusal states it.
    pub token_limit: Option<(usize, bool)>,
    /// As in some of Azure's regions: a create past `token_limit` is refused at once, and a status is `canceled`.
    pub is_azure: bool,
    /// So many listings lack the newest batch.
    pub stale_listings: usize,
    /// Their names and contents, by ID.
    files: BTreeMap<String, (String, String)>,
}

impl Batches {
    pub fn count(&self, call: BatchCall) -> usize {
        self.calls.iter().filter(|it| **it == call).count()
    }

    /// Whether every file, and every batch of Anthropic's, has been deleted.
    pub fn is_clean(&self) -> bool {
        self.files.is_empty()
            && self.created.iter().all(|it| it.wire == Wire::OpenAi || it.is_deleted)
    }

    fn find(&mut self, id: &str, key: Option<&str>) -> Result<usize, Response> {
        let found = self
            .created
            .iter()
            .position(|it| it.id == id && !it.is_deleted && it.key.as_deref() == key);
        found.ok_or_else(|| refuse(404, "No such batch."))
    }

    fn create(&mut self, wire: Wire, given: Value, key: Option<&str>) -> Result<Value, Response> {
        let lines: Vec<Value> = match given["input_file_id"].as_str() {
            Some(id) => {
                let (_, text) = self.files.get(id).ok_or_else(|| refuse(400, "No such file."))?;
                text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
            }
            None => given["requests"].as_array().unwrap().clone(),
        };
        let ids: HashSet<&str> =
            lines.iter().map(|line| line["custom_id"].as_str().unwrap()).collect();
        let is_valid = |id: &&str| {
            id.len() <= 64 && id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        let streams = |line: &Value| {
            ["stream", "stream_options"].iter().any(|it| body_of(line).get(it).is_some())
        };
        if ids.len() != lines.len()
            || ids.is_empty()
            || !ids.iter().all(is_valid)
            || lines.iter().any(streams)
        {
            return Err(refuse(400, "A custom_id is not valid, or a line streams."));
        }
        let number = self.created.len();
        let invalid =
            (0..lines.len()).filter(|at| self.fate(number, *at, &lines[*at]) == LineFate::Invalid);
        let mut errors: Vec<Value> = invalid
            .map(|at| json!({"code": "invalid_json_line", "message": "Not valid.", "line": at + 1}))
            .collect();
        let running = self.created.iter().filter(|it| it.end.is_none() && it.errors.is_empty());
        let queued: usize = running
            .flat_map(|it| &it.lines)
            .chain(&lines)
            .map(|it| body_of(it)["messages"].to_string().len() / 4)
            .sum();
        if let Some((limit, is_stated)) = self.token_limit.filter(|(limit, _)| queued > *limit) {
            let figure = if is_stated {
                format!(" Limit: {},{:03} enqueued tokens.", limit / 1000, limit % 1000)
            } else {
                String::new()
            };
            if self.is_azure {
                let error = json!({"error": {"code": "token_limit_exceeded", "message": "The enqueued token limit is exceeded."}});
                return Err((StatusCode::BAD_REQUEST, axum::Json(error)).into_response());
            }
            errors.push(json!({"code": "token_limit_exceeded", "message": format!("Enqueued token limit reached.{figure}"), "line": null}));
        }
        let (id, key) = (format!("batch_{number}"), key.map(String::from));
        let (end, results, is_cancelled, is_deleted) = Default::default();
        self.created.push(Batch {
            id,
            lines,
            wire,
            key,
            given,
            errors,
            end,
            results,
            is_cancelled,
            is_deleted,
        });
        Ok(describe(&self.created[number]))
    }

    fn fate(&self, batch: usize, at: usize, line: &Value) -> LineFate {
        self.fates.as_ref().map_or(LineFate::Run, |fates| fates(batch, at, line))
    }

    /// Runs a batch's lines, once it is time for it to end.
    fn work(&mut self, number: usize, shared: &Shared) {
        let batch = &self.created[number];
        if batch.end.is_some() || self.is_slow && !batch.is_cancelled && batch.errors.is_empty() {
            return;
        }
        let run = |(at, line): (usize, &Value)| {
            let is_late = batch.is_cancelled && at >= batch.lines.len() / 2;
            let fate = if is_late { LineFate::Cancel } else { self.fate(number, at, line) };
            let reply = matches!(fate, LineFate::Run | LineFate::Garble)
                .then(|| answer(shared, batch.wire, line));
            let is_ok = reply.as_ref().is_some_and(|(status, _)| *status == 200);
            (fate, is_ok, result(batch.wire, line, fate, reply))
        };
        let mut results: Vec<_> =
            batch.lines.iter().enumerate().filter(|_| batch.errors.is_empty()).map(run).collect();
        results.retain(|(fate, ..)| *fate != LineFate::Lose);
        fastrand::Rng::with_seed(number as u64).shuffle(&mut results);
        let end =
            match () {
                () if !batch.errors.is_empty() => "failed",
                () if results.iter().any(|(fate, ..)| *fate == LineFate::Cancel) => {
                    if self.is_azure { "canceled" } else { "cancelled" }
                }
                () if results.iter().any(|(fate, ..)| *fate == LineFate::Expire) => "expired",
                () => "completed",
            };
        for (name, wanted) in
            [("output", true), ("error", false)].into_iter().filter(|_| batch.wire == Wire::OpenAi)
        {
            let text: String =
                results.iter().filter(|it| it.1 == wanted).map(|it| it.2.clone() + "\n").collect();
            self.files.extend(
                (!text.is_empty())
                    .then(|| (format!("file-{name}-batch_{number}"), (name.into(), text))),
            );
        }
        (self.created[number].end, self.created[number].results) = (Some(end), results);
    }

    fn carry_out(
        &mut self,
        shared: &Shared,
        call: BatchCall,
        uri: &Uri,
        key: Option<&str>,
        body: &[u8],
    ) -> Result<String, Response> {
        let wire = if uri.path().contains("/messages/") { Wire::Anthropic } else { Wire::OpenAi };
        let parts: Vec<&str> =
            uri.path().split('/').filter(|it| !["", "v1", "messages"].contains(it)).collect();
        let (is_file, id) = (parts[0] == "files", parts.get(1).copied().unwrap_or_default());
        let reply = match call {
            BatchCall::Upload => {
                let id = format!("file-{}", self.calls.len());
                self.files.insert(id.clone(), multipart_file(body));
                file(&id, &self.files[&id].0)
            }
            BatchCall::Create => self.create(wire, serde_json::from_slice(body).unwrap(), key)?,
            BatchCall::List if is_file => {
                page(self.files.iter().map(|(id, (name, _))| file(id, name)).collect(), uri)
            }
            BatchCall::List => {
                (0..self.created.len()).for_each(|number| self.work(number, shared));
                let hidden = usize::from(self.stale_listings > 0);
                self.stale_listings -= hidden;
                let listed = self.created.iter().rev().skip(hidden);
                page(
                    listed
                        .filter(|it| !it.is_deleted && it.wire == wire && it.key.as_deref() == key)
                        .map(describe)
                        .collect(),
                    uri,
                )
            }
            BatchCall::Download if is_file => {
                return Ok(self
                    .files
                    .get(id)
                    .ok_or_else(|| refuse(404, "No such file."))?
                    .1
                    .clone());
            }
            BatchCall::Delete if is_file => {
                self.files.remove(id).ok_or_else(|| refuse(404, "No such file."))?;
                json!({"id": id, "object": "file", "deleted": true})
            }
            _ => {
                let number = self.find(id, key)?;
                if call == BatchCall::Poll {
                    self.work(number, shared);
                }
                let batch = &mut self.created[number];
                batch.is_cancelled |= call == BatchCall::Cancel;
                match call {
                    BatchCall::Download | BatchCall::Delete if batch.end.is_none() => {
                        return Err(refuse(400, "It has not ended."));
                    }
                    BatchCall::Download => {
                        return Ok(batch.results.iter().map(|it| it.2.clone() + "\n").collect());
                    }
                    BatchCall::Delete => {
                        batch.is_deleted = true;
                        json!({"id": id, "message_batch_id": id, "type": "message_batch_deleted"})
                    }
                    _ => describe(batch),
                }
            }
        };
        Ok(reply.to_string())
    }
}

pub(super) fn body_of(line: &Value) -> &Value {
    line.get("body").unwrap_or(&line["params"])
}

/// The status and the body that the script gives a line.
fn answer(shared: &Shared, wire: Wire, line: &Value) -> (u16, Value) {
    let uri = Uri::from_static(Request::BATCHED);
    let (_, reply, usage) =
        shared.take(wire, uri, HeaderMap::new(), body_of(line).to_string().as_bytes());
    let status = reply.status;
    let bytes = |step| if let Step::Bytes(bytes) = step { bytes } else { Vec::new() };
    let body: Vec<u8> =
        reply.unstreamed(wire, usage).into_steps(wire, usage).into_iter().flat_map(bytes).collect();
    (status, serde_json::from_slice(&body).unwrap())
}

fn page(all: Vec<Value>, uri: &Uri) -> Value {
    let pairs = uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let after = pairs.filter(|(name, _)| name.starts_with("after")).map(|(_, id)| id).next();
    let start = after.map_or(0, |id| all.iter().position(|it| it["id"] == id).unwrap() + 1);
    let data = &all[start..all.len().min(start + PAGE)];
    let [first, last] = [data.first(), data.last()].map(|it| it.map(|it| &it["id"]));
    json!({"object": "list", "data": data, "has_more": start + PAGE < all.len(), "first_id": first, "last_id": last})
}

fn refuse(status: u16, message: &str) -> Response {
    let error = json!({"error": {"type": "error", "message": message}});
    (StatusCode::from_u16(status).unwrap(), axum::Json(error)).into_response()
}

impl Shared {
    pub(super) fn batches(&self) -> MutexGuard<'_, Batches> {
        self.batches.lock().unwrap()
    }
}

pub(super) async fn serve(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let call = match (method.as_str(), uri.path().rsplit('/').next().unwrap()) {
        ("POST", "files") => BatchCall::Upload,
        ("POST", "batches") => BatchCall::Create,
        ("POST", _) => BatchCall::Cancel,
        ("DELETE", _) => BatchCall::Delete,
        (_, "files" | "batches") => BatchCall::List,
        (_, "content" | "results") => BatchCall::Download,
        _ => BatchCall::Poll,
    };
    let key =
        headers.get("authorization").or(headers.get("x-api-key")).map(|it| it.to_str().unwrap());
    let (mishap, reply) = {
        let mut batches = shared.batches();
        batches.calls.push(call);
        let mishap = batches
            .mishaps
            .iter()
            .position(|it| it.0 == call)
            .map(|at| batches.mishaps.remove(at).1);
        let has_effect = !matches!(mishap, Some(Mishap::HangBefore | Mishap::FailBefore(_)));
        (
            mishap,
            if has_effect {
                batches.carry_out(&shared, call, &uri, key, &body)
            } else {
                Ok(String::new())
            },
        )
    };
    match (mishap, reply) {
        (Some(Mishap::HangBefore | Mishap::HangAfter), _) => std::future::pending().await,
        (Some(Mishap::FailBefore(status) | Mishap::FailAfter(status)), _) => {
            refuse(status, "A mishap.")
        }
        (Some(Mishap::Cut(share)), Ok(text)) => {
            text[..text.len() * share / 100].to_owned().into_response()
        }
        (Some(Mishap::Drip(pause)), Ok(text)) => {
            let parts: Vec<_> =
                text.as_bytes().chunks(text.len().div_ceil(10)).map(Vec::from).collect();
            let slowly = move |part| async move {
                tokio::time::sleep(pause).await;
                Ok::<_, std::io::Error>(part)
            };
            Response::new(axum::body::Body::from_stream(futures_util::StreamExt::then(
                futures_util::stream::iter(parts),
                slowly,
            )))
        }
        (Some(Mishap::HangHalfway), Ok(text)) => {
            let half = Ok::<_, std::io::Error>(text.as_bytes()[..text.len() / 2].to_vec());
            let stream = futures_util::StreamExt::chain(
                futures_util::stream::iter([half]),
                futures_util::stream::pending(),
            );
            Response::new(axum::body::Body::from_stream(stream))
        }
        (_, Ok(text)) if call == BatchCall::Download => {
            ([("content-type", "application/binary")], text).into_response()
        }
        (_, reply) => {
            reply.map(|text| ([("content-type", "application/json")], text)).into_response()
        }
    }
}
