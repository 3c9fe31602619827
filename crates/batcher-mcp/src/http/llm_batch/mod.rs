//! The server side of the `llm-batch` protocol: each request becomes a task, and their events go
//! back interleaved.

use std::pin::pin;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::TryFutureExt;
use futures_util::stream::{self, FuturesUnordered, StreamExt, TryStreamExt};
use llm_batcher_core::internal::{
    Engine, Entry, Listener, Ownership, PromptSource, Query, Status, Submission, TaskView,
};
use llm_batcher_core::{Error, Event, Mode, Options};
use llm_batcher_mcp_kit::http::{Admission, refusal};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::credits::Demand;
use super::request::{self, Request};
use super::turns::Turnstile;

/// A client that reads slowly is then held up in the listener, which bounds what it keeps.
const EVENTS_AHEAD: usize = 64;
/// The rest of a slow client's answers wait in the store.
const ANSWERS_AHEAD: usize = 4;
/// A longer answer is sent only to a client that has caught up.
const SHORT_ANSWER_BYTES: usize = 16 << 10;

pub fn answer(
    engine: Arc<Engine>,
    body: Bytes,
    admission: Admission,
    turnstile: Turnstile,
    interrupt: CancellationToken,
) -> Response {
    let requests = match request::parse(&body, engine.setup.config.limits.max_prompt_bytes.get()) {
        Ok(requests) => requests,
        Err(problem) => return refusal(StatusCode::BAD_REQUEST, "invalid_request", problem),
    };
    let (client, mut events) = mpsc::channel(EVENTS_AHEAD);
    // A task of its own, which outlives the connection in order to cancel what is left.
    tokio::spawn(async move {
        serve(engine, requests, Client(client), turnstile, interrupt).await;
        drop(admission);
    });
    let events = stream::poll_fn(move |context| events.poll_recv(context))
        .map(|event: Value| sse::Event::default().json_data(event));
    let events = Sse::new(events).keep_alive(KeepAlive::default());
    // Or nginx would hold the deltas back.
    ([("x-accel-buffering", "no")], events).into_response()
}

async fn serve(
    engine: Arc<Engine>,
    requests: Vec<Request>,
    client: Client,
    turnstile: Turnstile,
    interrupt: CancellationToken,
) {
    let mut demand =
        Demand::of(requests.iter().filter_map(|request| request.prompt.as_deref().ok()));
    let (mut streamed, mut whole) = (Vec::new(), Vec::new());
    let any_sound = requests.iter().any(|request| request.prompt.is_ok());
    client.send(demand.event(&engine, if any_sound { demand.credits() } else { 0.0 }).await).await;
    for Request { id, prompt, stream } in requests {
        match prompt {
            Ok(prompt) if stream => streamed.push((id, prompt)),
            Ok(prompt) => whole.push((id, prompt)),
            Err(mistake) => client.error(&id, mistake.code, &mistake.message).await,
        }
    }
    let relay = Relay { engine: &engine, client: &client, interrupt: &interrupt };
    let _turn = tokio::select! {
        biased;
        turn = turnstile.enter(streamed.len() + whole.len()) => turn,
        () = relay.stopped() => {
            for (id, _) in streamed.drain(..).chain(whole.drain(..)) {
                client.error(&id, "unavailable", &Error::Stopped.to_string()).await;
            }
            None
        }
    };
    if let (Some(first), Some(second)) =
        tokio::join!(relay.run(streamed, true), relay.run(whole, false))
        && first + second > 0
    {
        demand.took((first + second) as f64);
    }
    client.send(demand.event(&engine, 0.0).await).await;
}

struct Client(mpsc::Sender<Value>);

impl Client {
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
        // The rest have had their attempts here, which a client's own would multiply.
        let retryable = matches!(code, "interrupted" | "owner_lost" | "unavailable");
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

/// Runs requests as one job, and tells the client what becomes of them.
struct Relay<'a> {
    engine: &'a Arc<Engine>,
    client: &'a Client,
    interrupt: &'a CancellationToken,
}

impl Relay<'_> {
    /// Resolves when the client has hung up, or the server can wait no longer.
    async fn stopped(&self) {
        self.interrupt.run_until_cancelled(self.client.0.closed()).await;
    }

    /// Ends every request, and returns the tokens they took if all were answered.
    async fn run(&self, requests: Vec<(Value, String)>, live: bool) -> Option<i64> {
        if requests.is_empty() {
            return Some(0);
        }
        let (mut open, entries): (Vec<_>, Vec<_>) = (requests.into_iter())
            .map(|(id, input)| (Some(Open { id, said: String::new(), live }), Entry::new(input)))
            .unzip();
        let ended = self.answer(entries, live, &mut open).await;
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
        live: bool,
        open: &mut [Option<Open>],
    ) -> Result<Option<i64>, Error> {
        let mut options = Options::default();
        options.mode = Some(Mode::Separate);
        let mut submission = Submission::new(options, PromptSource::Prompts, "requests", entries);
        // Either way the tasks end with this process, since nobody could collect their answers. A
        // listener is for streams only: it stops the retries of a task that has written a command.
        submission.ownership = Ownership::Private;
        let listener = Arc::new(Listener::default());
        let job = self.engine.submit(submission, live.then_some(&listener)).await?;

        let followed = tokio::select! {
            followed = self.follow(&job, &listener, open) => followed,
            () = self.stopped() => Err(Error::Stopped),
        };
        if let Err(error) = followed {
            self.engine.cancel(Query::job(&job)).await?;
            return Err(error);
        }
        let tally = self.engine.list(Query::job(&job), |tasks| tasks.tally()).await?;
        let all_answered = tally.count(Status::Done) == open.len() as u64;
        Ok(tally.savings.filter(|_| all_answered).map(|savings| savings.total_tokens))
    }

    async fn follow(
        &self,
        job: &str,
        listener: &Listener,
        open: &mut [Option<Open>],
    ) -> Result<(), Error> {
        let endings: FuturesUnordered<_> =
            (0..open.len()).map(|index| self.ending(job, index)).collect();
        let read = |(index, query)| self.engine.task(query).map_ok(move |task| (index, task));
        let mut endings = pin!(endings.map_ok(read).try_buffer_unordered(ANSWERS_AHEAD));
        loop {
            tokio::select! {
                biased;
                (index, event) = listener.next() => self.pass_on(&mut open[index], event).await,
                ending = endings.next() => {
                    let Some((index, task)) = ending.transpose()? else { return Ok(()) };
                    if let Some(request) = &open[index] {
                        self.conclude(request, task).await;
                    }
                    open[index] = None;
                }
            }
        }
    }

    async fn ending(&self, job: &str, index: usize) -> Result<(usize, Query), Error> {
        let query = Query { ids: Some(vec![format!("{job}-{}", index + 1)]), ..Query::default() };
        self.engine.wait(&query).await?;
        Ok((index, query))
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
