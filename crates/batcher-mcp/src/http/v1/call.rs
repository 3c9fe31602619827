//! Follows the task of one call, and writes its reply.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use llm_batcher_base::time::{Millis, SECOND, spell};
use llm_batcher_core::internal::{Engine, Finish, Query, Refusal, Status, TaskView, Update, Wait};
use llm_batcher_core::{Error, TaskError};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::errors::ApiError;
use super::plan::Plan;
use super::replies::Writer;
use super::transcript::Transcript;
use crate::http::relay::{News, Relay};

/// How often a call that has had its time is looked at again, while its request is in flight.
const RECHECK: Duration = Duration::from_secs(1);
/// For a call that has stood in the queue for too long, and so is not likely to go at once.
const CROWDED_RETRY: Millis = 10 * SECOND;

pub struct Call {
    pub engine: Arc<Engine>,
    pub interrupt: CancellationToken,
    pub transcript: Transcript,
    /// Its caller is an SDK that hangs up when it times out, and then asks again.
    pub may_return: bool,
}

/// What the task's last request came to.
#[derive(Default)]
struct Attempt {
    unfinished: Option<(String, Finish)>,
    refusal: Option<Refusal>,
}

impl Call {
    pub async fn run(self, Plan { submission, writer, other_writers: mut writers }: Plan) {
        let settings = &submission.settings;
        let is_checked = settings.group.is_some() && settings.schema.is_some();
        let own = settings.provider.clone().unwrap_or_default();
        let mut relay = match Relay::submit(&self.engine, submission, true).await {
            Ok(relay) => relay,
            Err(error) => return self.transcript.end(Err(error.into())),
        };
        let job = relay.job.clone();
        writers.insert(own.clone(), writer);
        writers.values_mut().for_each(|writer| writer.name(&job));
        self.transcript.name(&job);
        let error = tokio::select! {
            biased;
            followed = self.follow(&mut relay, &mut writers, &own, is_checked) => match followed {
                Ok(outcome) => return self.transcript.end(outcome),
                Err(error) => error.into(),
            },
            () = self.deserted(&job) => ApiError::unavailable("its caller hung up; send it again"),
            () = self.interrupt.cancelled() => Error::Stopped.into(),
            error = self.overdue(&job) => error,
        };
        self.transcript.end(Err(error));
        // If the store is away, the task ends with this process.
        let _ = relay.cancel().await;
    }

    /// The inner error is the task's own. `is_checked`: answers like its own are compared with lone ones.
    async fn follow(
        &self,
        relay: &mut Relay,
        writers: &mut HashMap<String, Writer>,
        own: &str,
        is_checked: bool,
    ) -> Result<Result<(), ApiError>, Error> {
        let (mut last, mut writer) =
            (Attempt::default(), writers.get_mut(own).ok_or(Error::Stopped)?);
        let (answer, error) = loop {
            match relay.next().await?.ok_or(Error::Stopped)?.1 {
                News::Update(Update::Frame(frame)) => self.transcript.write(writer.frame(frame)),
                News::Update(Update::Usage(share)) => {
                    writer.count(share);
                    last = Attempt::default();
                }
                News::Update(Update::Unfinished(text, finish)) => {
                    last.unfinished = Some((text, finish))
                }
                News::Update(Update::Refused(refusal)) => last.refusal = Some(refusal),
                News::Update(Update::Asking(provider)) => {
                    (last, writer) =
                        (Attempt::default(), writers.get_mut(&provider).ok_or(Error::Stopped)?);
                }
                News::Update(Update::Event(_)) => {}
                News::Update(Update::Answered(answer)) => break (Some(answer), None),
                News::Ended(task) => break (task.answer, task.error),
            }
        };
        if is_checked && answer.is_some() {
            // The answer has been paid for, and is given even if the store is away.
            let tally = self.engine.list(Query::job(&relay.job), |it| it.tally()).await;
            self.transcript.set_audit(tally.ok().and_then(|tally| tally.audit));
        }
        Ok(conclude(answer, error, last, writer).map(|rest| self.transcript.write(rest)))
    }

    /// Resolves when nobody will read the reply. A request in flight is being paid for, so it is kept
    /// for as long as an SDK takes to retry.
    async fn deserted(&self, job: &str) {
        loop {
            let retries = self.transcript.unread().await;
            let is_running = || async { self.task(job).await.status != Status::Queued };
            if self.may_return && is_running().await {
                sleep(retry_pause(retries)).await;
            }
            if self.transcript.retries() == retries {
                return;
            }
        }
    }

    /// Resolves when the task is found in the queue after `limits.callWaitMs`.
    async fn overdue(&self, job: &str) -> ApiError {
        let patience = self.engine.setup.config.limits.call_wait_ms.get();
        sleep(Duration::from_millis(patience.into())).await;
        loop {
            if let TaskView { wait: Some(wait), waiting_reason: Some(reason), .. } =
                self.task(job).await
            {
                let wait = if let Wait::Elsewhere { wait, .. } = wait { *wait } else { wait };
                let (status, code) = match wait {
                    Wait::Outage { .. } | Wait::Retry { .. } => {
                        (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
                    }
                    _ => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
                };
                let message = format!(
                    "the call was still in the queue after {} ({reason}); send it again, or raise \
                     `limits.callWaitMs`",
                    spell(patience.into())
                );
                return ApiError::new(status, code, message).retry_after(CROWDED_RETRY);
            }
            sleep(RECHECK).await;
        }
    }

    async fn task(&self, job: &str) -> TaskView {
        self.engine.task(Query::job(job)).await.unwrap_or_default()
    }
}

/// The rest of the reply to a task that has ended.
fn conclude(
    answer: Option<String>,
    error: Option<TaskError>,
    last: Attempt,
    writer: &mut Writer,
) -> Result<String, ApiError> {
    match (answer, error, last) {
        (_, _, Attempt { unfinished: Some((text, finish)), .. }) => Ok(writer.close(text, finish)),
        (Some(answer), ..) => Ok(writer.close(answer, Finish::Stop)),
        (_, Some(error), Attempt { refusal, .. }) => {
            let untranslated = writer.unless_served.take();
            let untranslated = untranslated
                .filter(|_| matches!(refusal, Some(Refusal::Invalid { status: 404 | 405, .. })));
            Err(untranslated.unwrap_or_else(|| ApiError::of_task(&error, refusal.as_ref())))
        }
        _ => {
            let message = "the call was cancelled on the server; send it again if it is wanted";
            Err(ApiError::new(StatusCode::CONFLICT, "cancelled", message))
        }
    }
}

/// Both vendors' SDKs wait 0.5 s before the first retry, doubling up to 8 s. A second is added.
fn retry_pause(retries: u32) -> Duration {
    Duration::from_millis((500 << retries.min(4)) + 1_000)
}
