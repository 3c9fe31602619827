//! Calls providers over HTTP, and turns each kind's stream into the same [`Piece`]s.

pub mod batch_api;
mod cache;
mod dialects;
mod ending;
mod endpoint;
mod extras;
mod failure;
mod idle;
mod key_owner;
mod limits;
pub mod measure;
mod prices;
mod raw;
pub mod redact;
mod sse;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use dialects::{Decoder, Flow, decoder_of};
pub use endpoint::{Endpoint, Endpoints};
pub use extras::{Extras, ModelRun};
pub use failure::{Class, Failure, Objection};
use llm_batcher_base::api::Api;
use llm_batcher_base::config::Tier;
use llm_batcher_base::time::{now, spell};
pub use raw::{RawCall, read_reply};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response, Url};
use serde_json::{Map, Value, json};

use crate::api_call::{Finish, Part, ToolCall};
use crate::attachment::Attachment;
use crate::consolidation::envelope::Prompt;
use crate::policy::credits::Report;
use crate::policy::optional::{Omitted, Optional};
use crate::policy::packing::PROBE_CAP;
use crate::policy::spending::Service;
use crate::policy::usage::Usage;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Twice what OpenAI advises, since a request that is hung up on may be paid for.
const FLEX_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const COUNT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_ERROR: usize = 64 << 10;
/// A raw reply is kept with its framing, and may be vectors, so it has this many times the room of a text.
const RAW_ROOM: usize = 4;

/// One request. Only an `llm-batch` provider takes more than one prompt.
#[derive(Debug, Default)]
pub struct Call {
    pub prompts: Vec<Prompt>,
    /// Those of its only task.
    pub attachments: Vec<Attachment>,
    pub output_cap: u32,
    /// A JSON Schema for the provider to enforce on the reply.
    pub schema: Option<Value>,
    pub omitted: Omitted,
    /// The callers' own fields of the request.
    pub settings: Map<String, Value>,
    pub temperature: Option<f64>,
    /// Other requests are likely to have the same earlier turns.
    pub shares_history: bool,
    pub tier: Tier,
}

impl Call {
    /// A very small request that holds no task.
    pub fn probe(endpoint: &Endpoint, omitted: Omitted) -> Self {
        let prompt = Prompt { user: "Reply with the word OK.".into(), ..Prompt::default() };
        Self {
            prompts: vec![prompt],
            output_cap: PROBE_CAP,
            omitted,
            temperature: endpoint.temperature,
            ..Self::default()
        }
    }

    /// Puts its attachments before the text of the last of `turns`, each as the `part` of a dialect.
    fn attach(&self, turns: &mut [Value], part: fn(&Attachment) -> Value) {
        if let Some(last) = turns.last_mut().filter(|_| !self.attachments.is_empty()) {
            let text = json!({"type": "text", "text": last["content"].take()});
            last["content"] = self.attachments.iter().map(part).chain([text]).collect();
        }
    }

    fn has(&self, part: Optional) -> bool {
        !self.omitted.contains(&part)
    }
}

/// Part of a reply. Numbers are positions among the call's prompts.
#[derive(Debug, Clone, PartialEq)]
pub enum Piece {
    /// The provider has taken the request.
    Accepted,
    Limits(Report),
    Text(usize, String),
    ToolCall(ToolCall),
    /// The words in which the model declines.
    Refusal(String),
    /// What the pieces since the last frame were read from. Only a raw reply has these.
    Frame {
        data: String,
        is_whole: bool,
    },
    /// The model reasons apart from its text.
    Reasoning,
    /// The whole text, in place of the pieces so far.
    Whole(usize, String),
    /// The totals so far.
    Usage(Usage),
    /// All that it bills besides those, so far.
    Extras(Extras),
    /// The one that serves it, which need not be the one that was asked for.
    Service(Service),
    End(usize, End),
}

impl Piece {
    /// What it says to the caller of an API.
    pub fn into_part(self) -> Option<Part> {
        match self {
            Self::Usage(_) => Some(Part::Usage),
            Self::Text(_, text) | Self::Refusal(text) => Some(Part::Text(text)),
            Self::ToolCall(call) => Some(Part::ToolCall(call)),
            Self::End(_, End::Stopped) => Some(Part::Finish(Finish::Stop)),
            Self::End(_, End::CutOff) => Some(Part::Finish(Finish::Length)),
            Self::End(_, End::Failed(failure)) if failure.is_declined() => {
                Some(Part::Finish(Finish::Filtered))
            }
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum End {
    Stopped,
    /// The output cap was reached.
    CutOff,
    Failed(Failure),
}

/// A request that is ready to be signed and sent.
struct Outgoing {
    url: Url,
    headers: HeaderMap,
    body: String,
    decoder: Box<dyn Decoder>,
    streams: bool,
    is_raw: bool,
    is_flex: bool,
}

/// Connection pools. Each is made on first use, because loading certificates takes a while.
#[derive(Debug, Default)]
pub struct Http {
    local: OnceLock<Result<Client, Failure>>,
    remote: OnceLock<Result<Client, Failure>>,
}

impl Http {
    /// Makes `call`, and gives `piece` the reply as it arrives. An error is the end of every prompt
    /// that has not had its own.
    pub async fn call(
        &self,
        endpoint: &Endpoint,
        call: &Call,
        byte_limit: usize,
        piece: &mut (dyn FnMut(Piece) + Send),
    ) -> Result<(), Failure> {
        let decoder = endpoint.dialect.decoder(call);
        let (url, headers, body) =
            (endpoint.url.clone(), HeaderMap::new(), body(endpoint, call).to_string());
        let outgoing = Outgoing {
            url,
            headers,
            body,
            decoder,
            streams: true,
            is_raw: false,
            is_flex: call.tier == Tier::Flex,
        };
        self.send(endpoint, outgoing, byte_limit, piece).await
    }

    /// The same for a request that its caller wrote.
    pub async fn call_raw(
        &self,
        endpoint: &Endpoint,
        call: &RawCall<'_>,
        byte_limit: usize,
        piece: &mut (dyn FnMut(Piece) + Send),
    ) -> Result<(), Failure> {
        let outgoing = Outgoing {
            url: endpoint.url_of(call.raw.api.path()),
            headers: header_map(&call.raw.headers),
            body: call.body.clone(),
            decoder: decoder_of(call.raw.api),
            streams: call.streams,
            is_raw: true,
            is_flex: false,
        };
        self.send(endpoint, outgoing, byte_limit.saturating_mul(RAW_ROOM), piece).await
    }

    /// `None` if the provider does not say.
    pub async fn count_tokens(
        &self,
        endpoint: &Endpoint,
        headers: &BTreeMap<String, String>,
        body: &str,
    ) -> Option<u64> {
        let mut body: Map<String, Value> =
            serde_json::from_str(body).ok().filter(|_| endpoint.may_serve(Api::Messages))?;
        body.insert("model".into(), endpoint.model.as_str().into());
        let request = self.client(endpoint).ok()?.post(endpoint.url_of("/messages/count_tokens"));
        let request =
            endpoint.dialect.sign(request, endpoint).header(CONTENT_TYPE, "application/json");
        let request = request.headers(header_map(headers)).headers(endpoint.headers.clone());
        let mut response = request
            .body(Value::Object(body).to_string())
            .timeout(COUNT_TIMEOUT)
            .send()
            .await
            .ok()?;
        serde_json::from_slice::<Value>(&short_body(&mut response).await).ok()?["input_tokens"]
            .as_u64()
    }

    async fn send(
        &self,
        endpoint: &Endpoint,
        Outgoing { url, headers, body, mut decoder, streams, is_raw, is_flex }: Outgoing,
        byte_limit: usize,
        piece: &mut (dyn FnMut(Piece) + Send),
    ) -> Result<(), Failure> {
        let request = endpoint.dialect.sign(self.client(endpoint)?.post(url), endpoint);
        let request = (request.header(CONTENT_TYPE, "application/json"))
            .header(ACCEPT, if streams { "text/event-stream" } else { "application/json" });
        let request = request.headers(headers).headers(endpoint.headers.clone()).body(body);
        // A reply that is not streamed is silent until it is whole.
        let silence = if streams { endpoint.idle_timeout } else { endpoint.timeout };
        let [silence, timeout] =
            [silence, endpoint.timeout].map(|it| if is_flex { it.max(FLEX_TIMEOUT) } else { it });
        let mut watch = endpoint.activity.watch(silence);
        let exchange = async {
            let response =
                watch.next(request.send()).await.ok_or_else(|| silent(endpoint.idle_timeout))?;
            let response = response.map_err(Failure::transport)?;
            piece(Piece::Limits(limits::report(response.headers(), now())));
            if !response.status().is_success() {
                return Err(watch
                    .next(refusal(response))
                    .await
                    .unwrap_or_else(|| silent(endpoint.idle_timeout)));
            }
            piece(Piece::Accepted);
            read(response, endpoint, watch, decoder.as_mut(), is_raw, byte_limit, piece).await
        };
        tokio::time::timeout(timeout, exchange).await.map_err(|_| late(timeout))?
    }

    fn client(&self, endpoint: &Endpoint) -> Result<&Client, Failure> {
        let local = endpoint.is_local();
        let build = || {
            // An error means that the embedding program has made its own choice.
            #[expect(deprecated, reason = "only for lacking post-quantum key exchange")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let builder = Client::builder()
                .user_agent(concat!("llm-batcher/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                // A redirect could carry the key to another host.
                .redirect(reqwest::redirect::Policy::none());
            let builder = if local { builder.no_proxy().tls_certs_only([]) } else { builder };
            builder.build().map_err(Failure::transport)
        };
        (if local { &self.local } else { &self.remote })
            .get_or_init(build)
            .as_ref()
            .map_err(Clone::clone)
    }
}

pub fn body(endpoint: &Endpoint, call: &Call) -> Value {
    let mut body = endpoint.dialect.body(endpoint, call);
    merge(&mut body, &call.settings);
    merge(&mut body, &endpoint.extra_body);
    if call.tier == Tier::Flex {
        body["service_tier"] = "flex".into();
    }
    body
}

async fn read(
    mut response: Response,
    endpoint: &Endpoint,
    mut watch: idle::Watch<'_>,
    decoder: &mut dyn Decoder,
    is_raw: bool,
    byte_limit: usize,
    piece: &mut (dyn FnMut(Piece) + Send),
) -> Result<(), Failure> {
    let too_long = || {
        Failure::new(Class::Broken, format!("it passed `limits.maxEventBytes`, {byte_limit} bytes"))
    };
    let (mut events, mut flow) = (sse::Events::new(byte_limit), Ok(Flow::More));
    // Counted apart, since a whole text repeats its deltas.
    let (mut text_bytes, mut whole_bytes) = (0, 0);
    loop {
        let chunk =
            watch.next(response.chunk()).await.ok_or_else(|| silent(endpoint.idle_timeout))?;
        let chunk = chunk.map_err(Failure::transport)?;
        let is_whole = events.is_plain();
        let mut event = |data: &[u8]| {
            if flow != Ok(Flow::More) {
                return;
            }
            let mut take = |found: Piece| {
                match &found {
                    Piece::Text(_, text) => text_bytes += text.len(),
                    Piece::Whole(_, text) | Piece::Frame { data: text, .. } => {
                        whole_bytes += text.len();
                    }
                    _ => {}
                }
                piece(found);
            };
            flow = decoder.decode(data, &mut take);
            if is_raw && flow.is_ok() {
                take(Piece::Frame { data: String::from_utf8_lossy(data).into(), is_whole });
            }
        };
        match &chunk {
            Some(chunk) => events.push(chunk, &mut event).map_err(|_| too_long())?,
            None => events.finish(&mut event),
        }
        match flow {
            Err(failure) => return Err(failure),
            _ if text_bytes.max(whole_bytes) > byte_limit => return Err(too_long()),
            _ if chunk.is_none() => return Ok(()),
            Ok(Flow::More) => {}
            Ok(Flow::Done) => {
                // Reading to the end lets the connection be used again; no answer waits for that.
                let drain = async move { while let Ok(Some(_)) = response.chunk().await {} };
                tokio::spawn(tokio::time::timeout(Duration::from_secs(1), drain));
                return Ok(());
            }
        }
    }
}

fn late(timeout: Duration) -> Failure {
    Failure::new(Class::Timeout, format!("after {}", spell(timeout.as_millis() as i64)))
}

fn silent(idle_timeout: Duration) -> Failure {
    Failure::new(Class::Idle, format!("for {}", spell(idle_timeout.as_millis() as i64)))
}

/// Merges objects key by key. A null removes its key.
fn merge(target: &mut Value, patch: &Map<String, Value>) {
    let Some(target) = target.as_object_mut() else { return };
    for (key, value) in patch {
        match (target.get_mut(key), value) {
            (_, Value::Null) => drop(target.shift_remove(key)),
            (Some(inner @ Value::Object(_)), Value::Object(patch)) => merge(inner, patch),
            _ => drop(target.insert(key.clone(), value.clone())),
        }
    }
}

fn header_map(headers: &BTreeMap<String, String>) -> HeaderMap {
    let header = |(name, value): (&String, &String)| {
        HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok())
    };
    headers.iter().filter_map(header).collect()
}

async fn short_body(response: &mut Response) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let (true, Ok(Some(chunk))) = (bytes.len() < LONGEST_ERROR, response.chunk().await) {
        bytes.extend_from_slice(&chunk);
    }
    bytes
}

async fn refusal(mut response: Response) -> Failure {
    let bytes = short_body(&mut response).await;
    let body: Value = serde_json::from_slice(&bytes)
        .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).trim().into());
    let body = body.get(0).unwrap_or(&body);
    let error = body.get("error").unwrap_or(body);

    let mut failure = Failure::reported(Some(response.status().as_u16()), error);
    failure.delay = limits::retry_delay(response.headers(), error, now());
    failure.class = match (
        failure.class,
        response.headers().get("x-should-retry").map(HeaderValue::as_bytes),
    ) {
        (Class::Server | Class::Throttled, Some(b"false")) => Class::Hopeless,
        (Class::BadRequest | Class::NotFound, Some(b"true")) => Class::Server,
        // Whoever says when to come back has not run out of credit for good.
        (Class::Billing, _) if response.status() == 402 && failure.delay.is_some() => {
            Class::Throttled
        }
        (class, _) => class,
    };
    failure
}

/// A string, or else nothing.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// A count from a provider's usage, if it is one.
fn count(value: &Value) -> Option<f64> {
    value.as_f64().filter(|count| (0.0..1e12).contains(count))
}
