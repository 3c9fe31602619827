//! The server side of the `llm-batch` protocol: each request becomes a task, and their events go
//! back interleaved.

mod credits;
mod request;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::{
    Engine, Entry, PromptSource, Query, Status, Submission, TaskView, Update,
};
use llm_batcher_core::{Error, Event, Mode};
use llm_batcher_mcp_kit::http::refusal;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::credits::Demand;
use self::request::{Request, Settings};
pub use self::turns::Turns;
use self::turns::Turnstile;
use super::Client;
use super::relay::{self, News, Relay};

/// A client that reads slowly is then held up in the listener, which bounds what it keeps.
const EVENTS_AHEAD: usize = 64;
/// A longer answer is sent only to a client that has caught up.
const SHORT_ANSWER_BYTES: usize = 16 << 10;

pub(super) fn answer(client: Client, turns: &Turns, headers: HeaderMap, body: Bytes) -> Response {
    let Client { caller, engine, admission, interrupt } = client;
    let requests = request::parse(&body, engine.setup.config.limits.max_prompt_bytes.get());
    let (requests, priority) = match requests.and_then(|it| Ok((it, relay::priority(&headers)?))) {
        Ok(parsed) => parsed,
        Err(problem) => return refusal(StatusCode::BAD_REQUEST, "invalid_request", problem),
    };
    let ((client, mut events), turnstile) = (mpsc::channel(EVENTS_AHEAD), turns.of(caller));
    let batch = Batch { engine, client: Events(client), interrupt, priority };
    // A task of its own, which outlives the connection in order to cancel what is left.
    tokio::spawn(async move {
        batch.serve(requests, turnstile).await;
        drop(admission);
    });
    let events = stream::poll_fn(move |context| events.poll_recv(context))
        .map(|event: Value| sse::Event::default().json_data(event));
    let events = Sse::new(events).keep_alive(KeepAlive::default());
    // Or nginx would hold the deltas back.
    ([("x-accel-buffering", "no")], events).into_response()
}

struct Events(mpsc::Sender<Value>);

impl Events {
    /// A client that has hung up is noticed elsewhere.
    async fn send(&self, event: Value) {
        let _ = self.0.send(event).await;
    }

    async fn caught_up(&self) {
        let _ = self.0.reserve_many(EVENTS_AHEAD).await;
    }

    async fn delta(&self, id: &Value, text: &str) {
        if !text.is_empty() {
            self.send(json!({"type": "delta", "request_id": id, "text": text, "done": false}))
                .await;
        }
    }

    async fn error(&self, id: &Value, code: &str, message: &str) {
        let retryable = relay::is_retryable(code);
        let error = json!({"code": code, "message": message, "retryable": retryable});
        self.send(json!({"type": "error", "request_id": id, "error": error})).await;
    }
}

/// A request that has not had its last event.
struct Open {
    id: Value,
    /// Its deltas so far.
    said: String,
    /// The protocol cannot take deltas back, and those of a second attempt would splice two answers
    /// into commands that neither holds. So after a retry, the rest waits for `complete`.
    live: bool,
}

/// Runs the requests of one batch, and tells the client what becomes of them.
struct Batch {
    engine: Arc<Engine>,
    client: Events,
    interrupt: CancellationToken,
    priority: Option<u8>,
}

impl Batch {
    async fn serve(&self, requests: Vec<Request>, turnstile: Turnstile) {
        let Self { engine, client, .. } = self;
        let sound = || requests.iter().filter_map(|request| request.task.as_ref().ok());
        let (mut demand, count) =
            (Demand::of(sound().map(|(prompt, _)| &**prompt)), sound().count());
        client
            .send(demand.event(engine, if count > 0 { demand.credits() } else { 0.0 }).await)
            .await;
        let mut jobs: BTreeMap<Settings, Vec<(Value, String)>> = BTreeMap::new();
        for Request { id, task } in requests {
            match task {
                Ok((prompt, settings)) => jobs.entry(settings).or_default().push((id, prompt)),
                Err(mistake) => client.error(&id, mistake.code, &mistake.message).await,
            }
        }
        let _turn = tokio::select! {
            biased;
            turn = turnstile.enter(count) => turn,
            () = self.stopped() => {
                for (id, _) in std::mem::take(&mut jobs).into_values().flatten() {
                    client.error(&id, "unavailable", &Error::Stopped.to_string()).await;
                }
                None
            }
        };
        let runs = jobs.into_iter().map(|(settings, requests)| self.run(requests, settings));
        if let Some(tokens @ 1..) = join_all(runs).await.into_iter().sum() {
            demand.took(tokens as f64);
        }
        client.send(demand.event(engine, 0.0).await).await;
    }

    /// Resolves when the client has hung up, or the server can wait no longer.
    async fn stopped(&self) {
        self.interrupt.run_until_cancelled(self.client.0.closed()).await;
    }

    /// Runs `requests` as one job, ends each, and returns the tokens they took if all were answered.
    async fn run(&self, requests: Vec<(Value, String)>, settings: Settings) -> Option<i64> {
        let live = settings.stream;
        let (mut open, entries): (Vec<_>, Vec<_>) = (requests.into_iter())
            .map(|(id, input)| (Some(Open { id, said: String::new(), live }), Entry::new(input)))
            .unzip();
        let ended = self.answer(entries, settings, &mut open).await;
        if let Err(error) = &ended {
            for request in open.iter().flatten() {
                self.client.error(&request.id, "unavailable", &error.to_string()).await;
            }
        }
        ended.ok().flatten()
    }

    async fn answer(
        &self,
        entries: Vec<Entry>,
        Settings { system, max_tokens, stream }: Settings,
        open: &mut [Option<Open>],
    ) -> Result<Option<i64>, Error> {
        let settings = JobSettings {
            mode: Some(Mode::Separate),
            priority: self.priority,
            system: system.as_deref().map(String::from),
            max_tokens,
            ..JobSettings::default()
        };
        let submission = Submission::new(settings, PromptSource::Prompts, "requests", entries);
        let mut relay = Relay::submit(&self.engine, submission, stream).await?;

        let followed = tokio::select! {
            followed = self.follow(&mut relay, open) => followed,
            () = self.stopped() => Err(Error::Stopped),
        };
        if let Err(error) = followed {
            relay.cancel().await?;
            return Err(error);
        }
        let tally = self.engine.list(Query::job(&relay.job), |tasks| tasks.tally()).await?;
        let all_answered = tally.count(Status::Done) == open.len() as u64;
        Ok(tally.savings.filter(|_| all_answered).map(|savings| savings.total_tokens))
    }

    async fn follow(&self, relay: &mut Relay, open: &mut [Option<Open>]) -> Result<(), Error> {
        while let Some((index, news)) = relay.next().await? {
            match (news, &open[index]) {
                (News::Update(Update::Event(event)), _) => {
                    self.pass_on(&mut open[index], event).await
                }
                (News::Ended(task), Some(request)) => {
                    self.conclude(request, *task).await;
                    open[index] = None;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn pass_on(&self, request: &mut Option<Open>, event: Event) {
        let Some(request) = request.as_mut().filter(|request| request.live) else { return };
        match event {
            Event::Delta { text } => {
                self.client.delta(&request.id, &text).await;
                request.said += &text;
            }
            Event::Reset => request.live = request.said.is_empty(),
            Event::Lagged => request.live = false,
            _ => {}
        }
    }

    async fn conclude(&self, Open { id, said, live }: &Open, task: TaskView) {
        match (task.answer, task.error) {
            (Some(text), _) => {
                if text.len() > SHORT_ANSWER_BYTES {
                    self.client.caught_up().await;
                }
                let streamed = *live || !said.is_empty();
                if let Some(rest) = text.strip_prefix(said).filter(|_| streamed) {
                    self.client.delta(id, rest).await;
                }
                let response = json!({"text": text});
                let event = json!({"type": "complete", "request_id": id, "response": response});
                self.client.send(event).await;
            }
            (_, Some(error)) => self.client.error(id, &error.code, &error.message).await,
            _ => {
                let message = "the task was cancelled on the server; send it again if it is wanted";
                self.client.error(id, "cancelled", message).await;
            }
        }
    }
}
