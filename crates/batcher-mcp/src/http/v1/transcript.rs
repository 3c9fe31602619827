//! The reply to a call, as far as it has been written. Any number of connections can read it, each
//! from the start and at its own pace, so a slow one never holds up the provider.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::HeaderValue;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use llm_batcher_base::api::Api;
use llm_batcher_core::internal::Agreement;
use tokio::sync::watch;
use tokio::time::timeout;

use super::errors::ApiError;
use super::replies;

/// A comment, which every client skips.
const KEEP_ALIVE: &str = ": keep-alive\n\n";

#[derive(Clone)]
pub struct Transcript(watch::Sender<State>);

/// One connection's place in a transcript.
pub struct Reading {
    transcript: watch::Sender<State>,
    state: watch::Receiver<State>,
    sent: usize,
}

struct State {
    api: Api,
    streams: bool,
    job: String,
    audit: Option<Agreement>,
    text: String,
    end: Option<Result<(), ApiError>>,
    /// The count of the latest retry that has asked for it.
    retries: u32,
    is_delivered: bool,
}

impl State {
    fn has_news_after(&self, sent: usize) -> bool {
        self.end.is_some() || self.streams && self.text.len() > sent
    }
}

impl Transcript {
    pub fn open(api: Api, streams: bool, retries: u32) -> (Self, Reading) {
        let (job, audit, text, end, is_delivered) = Default::default();
        let state = State { api, streams, job, audit, text, end, retries, is_delivered };
        let transcript = Self(watch::Sender::new(state));
        let reading = transcript.read();
        (transcript, reading)
    }

    fn read(&self) -> Reading {
        Reading { transcript: self.0.clone(), state: self.0.subscribe(), sent: 0 }
    }

    pub fn name(&self, job: &str) {
        quietly(&self.0, |state| state.job = job.into());
    }

    pub fn set_audit(&self, audit: Option<Agreement>) {
        quietly(&self.0, |state| state.audit = audit);
    }

    pub fn write(&self, text: String) {
        self.0.send_if_modified(|state| {
            state.text.push_str(&text);
            state.streams && !text.is_empty()
        });
    }

    /// The first end stands.
    pub fn end(&self, outcome: Result<(), ApiError>) {
        self.0.send_modify(|state| _ = state.end.get_or_insert(outcome));
    }

    pub fn bytes(&self) -> usize {
        self.0.borrow().text.capacity()
    }

    pub fn retries(&self) -> u32 {
        self.0.borrow().retries
    }

    /// Resolves when no connection reads it, with the count of its retries then.
    pub async fn unread(&self) -> u32 {
        self.0.closed().await;
        self.retries()
    }

    /// Whether its caller is known to have got no answer.
    pub fn is_missed(&self) -> bool {
        let state = self.0.borrow();
        matches!(state.end, Some(Err(_))) || self.0.is_closed() && !state.is_delivered
    }

    /// Lets the retry of this count read it, unless it has failed.
    pub fn rejoin(&self, retries: u32) -> Option<Reading> {
        quietly(&self.0, |state| (state.retries, state.is_delivered) = (retries, false));
        (!matches!(self.0.borrow().end, Some(Err(_)))).then(|| self.read())
    }
}

fn audit_header(Agreement { checked, agreed, at_least }: Agreement) -> Option<HeaderValue> {
    format!("checked={checked}, agreed={agreed}, at_least={at_least}").try_into().ok()
}

/// Changes what no reader waits for.
fn quietly(state: &watch::Sender<State>, change: impl FnOnce(&mut State)) {
    state.send_if_modified(|state| {
        change(state);
        false
    });
}

impl Reading {
    /// The status waits for the start of the reply; in a stream, for no longer than `keep_alive`.
    pub async fn respond(mut self, keep_alive: Duration) -> Response {
        let streams = self.state.borrow().streams;
        let _ = timeout(if streams { keep_alive } else { Duration::MAX }, self.news()).await;
        let (job, failure) = match &*self.state.borrow() {
            State { job, text, end: Some(Err(error)), .. } if text.is_empty() || !streams => {
                (job.clone(), Some(error.clone()))
            }
            State { job, .. } => (job.clone(), None),
        };
        let audit = self.state.borrow().audit.and_then(audit_header);
        let mut response = match failure {
            Some(error) => error.into_response(),
            None if streams => self.into_stream(keep_alive),
            None => ([(CONTENT_TYPE, "application/json")], self.take().0).into_response(),
        };
        if let Some(job) = HeaderValue::try_from(job).ok().filter(|job| !job.is_empty()) {
            // As OpenAI and Anthropic name it.
            for name in ["x-request-id", "request-id"] {
                response.headers_mut().insert(name, job.clone());
            }
        }
        if let Some(audit) = audit {
            response.headers_mut().insert("x-batcher-audit", audit);
        }
        response
    }

    async fn news(&mut self) {
        let sent = self.sent;
        let _ = self.state.wait_for(|state| state.has_news_after(sent)).await;
    }

    /// What is unsent, and whether that is the last.
    fn take(&mut self) -> (String, bool) {
        let (mut text, mut is_last) = (String::new(), false);
        quietly(&self.transcript, |state| {
            text = state.text[std::mem::replace(&mut self.sent, state.text.len())..].into();
            is_last = state.end.is_some();
            state.is_delivered |= is_last;
            if let Some(Err(error)) = &state.end {
                text += &replies::failure(state.api, &error.body);
            }
        });
        (text, is_last)
    }

    fn into_stream(self, keep_alive: Duration) -> Response {
        // The first chunk leaves at once, since that long has been waited already.
        let chunks = stream::unfold(Some((self, Duration::ZERO)), move |reading| async move {
            let (mut reading, patience) = reading?;
            let (text, is_last) = match timeout(patience, reading.news()).await {
                Ok(()) => reading.take(),
                Err(_) => (KEEP_ALIVE.into(), false),
            };
            let next = (!is_last).then_some((reading, keep_alive));
            Some((Ok::<_, Infallible>(Bytes::from(text)), next))
        });
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
        // Or nginx would hold the events back.
        (headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response()
    }
}
