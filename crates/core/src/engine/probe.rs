//! Requests that hold no task, and only ask whether a provider works or how it counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::api::Api;
use llm_batcher_base::time::{Millis, local};
use serde_json::json;

use super::receipt::{self, Receipt, Seen};
use super::{Engine, diagnosis};
use crate::api_call::Raw;
use crate::operations::dispatch::recheck;
use crate::operations::lease::Lease;
use crate::policy::health::Signal;
use crate::policy::optional::Omitted;
use crate::profile::Lesson;
use crate::provider::{Call, Class, End, Endpoint, Failure, Piece, RawCall, measure};
use crate::queue::settle::Settlement;

/// Long enough for a local model to load. Later probes do not wait for this one.
const PATIENCE: Duration = Duration::from_secs(120);

impl Engine {
    /// Tries a provider, and says how long it took or what went wrong.
    pub async fn try_provider(&self, endpoint: &Arc<Endpoint>) -> Result<Millis, String> {
        let mut omitted = Omitted::new();
        loop {
            let (call, started) = (Call::probe(endpoint, omitted.clone()), local());
            let Err(failure) = self.call_probe(endpoint, &call, &mut Receipt::default()).await
            else {
                let (took, endpoint) = (local() - started, Arc::clone(endpoint));
                // Whoever asks has other ways to learn that the store is unusable.
                let _ = self.store.write(move |tx| recheck::note_answer(tx, &endpoint)).await;
                return Ok(took);
            };
            match diagnosis::lesson(&failure, &call, endpoint, None) {
                Some(Lesson::Omit(part)) => omitted.insert(part),
                _ => return Err(failure.of_task(endpoint).to_string()),
            };
        }
    }

    /// The input tokens of a `body` of Anthropic's API: as `endpoint` counts them, or else by our estimate.
    pub async fn count_tokens(
        &self,
        endpoint: &Endpoint,
        headers: BTreeMap<String, String>,
        body: &str,
    ) -> u64 {
        let counted = self.http.count_tokens(endpoint, &headers, body).await;
        counted.unwrap_or_else(|| measure::call(body, &endpoint.model).0.tokens.into())
    }

    /// Probes a provider that is down. What that costs is a loss, and is billed as one.
    pub(super) async fn probe(&self, lease: &Lease) -> Settlement {
        let endpoint = &*lease.endpoint;
        let mut call = Call::probe(endpoint, lease.request.omitted.clone());
        // A call of an API may go without it.
        call.temperature = call.temperature.filter(|_| lease.spec.instructions.call.is_none());
        let mut receipt = Receipt::default();
        let result =
            tokio::time::timeout(PATIENCE, self.call_probe(endpoint, &call, &mut receipt)).await;
        let result = result.unwrap_or_else(|_| Err(Failure::new(Class::Timeout, "on a probe")));
        let seen = Seen {
            sent: call.prompts[0].size().total(),
            has_ended: result.is_ok(),
            hung_up: receipt::hung_up(Some(&result)),
            ..Seen::default()
        };
        let mut settlement =
            Settlement { signal: Signal::Answered, ..receipt.settlement(lease, seen) };
        if let Err(failure) = result {
            diagnosis::note(&mut settlement, &failure, endpoint);
            settlement.may_be_outage = failure.is_bare_not_found();
            settlement.lesson = diagnosis::lesson(&failure, &call, endpoint, None);
            settlement.signal = match &settlement.lesson {
                Some(Lesson::Omit(_)) => Signal::Responded,
                _ => diagnosis::signal(&failure, endpoint),
            };
        }
        settlement
    }

    async fn call_probe(
        &self,
        endpoint: &Endpoint,
        call: &Call,
        receipt: &mut Receipt,
    ) -> Result<(), Failure> {
        let mut end = None;
        let mut take = |piece| match piece {
            Piece::End(_, found) => end = Some(found),
            piece => receipt.take(&piece),
        };
        let byte_limit = self.setup.config.limits.max_event_bytes.get();
        // An embedding model would reject a chat, and only its name shows that it is one.
        if endpoint.may_serve(Api::Embeddings) && endpoint.model.to_lowercase().contains("embed") {
            let raw = Raw::new(Api::Embeddings, Default::default());
            let body = json!({"model": endpoint.model, "input": call.prompts[0].user}).to_string();
            let call = RawCall { raw: &raw, body, streams: false, added: Omitted::new() };
            return self.http.call_raw(endpoint, &call, byte_limit, &mut take).await;
        }
        let result = self.http.call(endpoint, call, byte_limit, &mut take).await;
        match diagnosis::final_end(end, &result) {
            End::Failed(failure) => Err(failure),
            End::Stopped | End::CutOff => Ok(()),
        }
    }
}
