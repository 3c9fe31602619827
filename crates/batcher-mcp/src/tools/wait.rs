//! How a call waits for answers. Running out of time is no error: the tasks go on.

use std::time::Duration;

use llm_batcher_core::internal::{Engine, Listener, Query};
use llm_batcher_core::{Error, Event};
use llm_batcher_mcp_kit::Call;
use serde::Serialize;

/// Under the 60 s after which many hosts give up on a call.
pub const USUAL_WAIT_MS: u64 = 45_000;

/// Waits for a job, and sends each of its events as a progress notification meanwhile.
pub async fn streaming(
    engine: &Engine,
    job: &str,
    labels: &[Option<String>],
    listener: &Listener,
    wait_ms: u64,
    call: &Call,
) -> Result<(), Error> {
    #[derive(Serialize)]
    struct Message<'a> {
        task_id: String,
        index: usize,
        label: Option<&'a str>,
        #[serde(flatten)]
        event: Event,
    }
    let send = |(index, event): (usize, Event)| {
        let label = labels.get(index).and_then(Option::as_deref);
        let message = Message { task_id: format!("{job}-{}", index + 1), index, label, event };
        call.progress(serde_json::to_string(&message).unwrap_or_default())
    };
    let query = Query::job(job);
    within(Duration::from_millis(wait_ms), call, async {
        let mut ended = std::pin::pin!(engine.wait(&query));
        loop {
            tokio::select! {
                biased;
                event = listener.next() => send(event).await,
                ended = &mut ended => break ended?,
            }
        }
        while let Some(event) = listener.try_next() {
            send(event).await;
        }
        Ok(())
    })
    .await
    .map(drop)
}

/// Whether `work` has ended in time.
pub async fn within(
    wait: Duration,
    call: &Call,
    work: impl Future<Output = Result<(), Error>>,
) -> Result<bool, Error> {
    if wait.is_zero() {
        return Ok(false);
    }
    tokio::select! {
        done = work => done.map(|()| true),
        () = tokio::time::sleep(wait) => Ok(false),
        () = call.interrupted() => Ok(false),
    }
}
