//! The life of one request: render, send, read, settle.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use llm_batcher_base::config::{Mode, ProviderKind};

use super::Engine;
use super::listener::Tap;
use super::reply::ReplyReader;
use crate::consolidation::envelope::mentions_envelope;
use crate::digest::random;
use crate::policy::packing::Size;
use crate::provider::Piece;
use crate::store::{Fate, Fault, Lease, Leased, PromptSource, TaskId, Tx};
use crate::task::Error;

/// How often a request checks that a peer has not cancelled all its tasks.
const RECHECK: Duration = Duration::from_secs(2);
const STORE_RETRY: Duration = Duration::from_secs(1);

pub(super) async fn fly(engine: Arc<Engine>, lease: Lease) {
    let Some(lease) = render(&engine, lease).await.map(Arc::new) else { return };
    let taps = lease.tasks.iter().map(|task| {
        let listener = engine.attendants().get(&*task.job)?.listener.upgrade()?;
        Some(Tap::new(listener, task.index))
    });
    let (call, mut reading) = ReplyReader::start(&lease, taps.collect());

    let endpoint = &lease.batch.endpoint;
    let mut take = |piece: Piece| {
        pass_on_limits(&engine, &lease, &piece);
        if let Some((task, answer)) = reading.take(piece) {
            let request = lease.request;
            drop(engine.store.write(move |tx| tx.answer_early(request, task, &answer)));
        }
    };
    let byte_limit = engine.setup.config.limits.max_event_bytes.get();
    let result = tokio::select! {
        result = engine.http.call(endpoint, &call, byte_limit, &mut take) => Some(result),
        () = unwanted(&engine, &lease) => None,
    };

    let (settlement, taps) = reading.conclude(&call, result);
    let (lease, taps) = (Arc::clone(&lease), Arc::new(Mutex::new(taps)));
    let jitter = (random() % 1_000) as f64 / 1_000.0;
    persist(&engine, move |tx| {
        let fates = tx.settle(&lease, &settlement, jitter)?;
        let (spec, taps) = (Arc::clone(&lease.batch.spec), Arc::clone(&taps));
        let is_audit = lease.is_audit();
        // After the commit, so that no command comes from an answer that was not recorded.
        tx.after_commit(move || {
            for (tap, fate) in
                taps.lock().unwrap_or_else(PoisonError::into_inner).iter_mut().zip(fates)
            {
                match (tap, fate) {
                    (Some(tap), Fate::Done(answer)) => tap.conclude(&answer, &spec.constraint),
                    (Some(tap), Fate::Retried | Fate::Audited) if !is_audit => tap.reset(),
                    _ => {}
                }
            }
        });
        Ok(())
    })
    .await;
}

/// Builds the prompts that were left until now, and corrects the lease to their sizes.
async fn render(engine: &Arc<Engine>, mut lease: Lease) -> Option<Lease> {
    if lease.tasks.iter().all(|task| *task.form == PromptSource::Prompts) {
        return Some(lease);
    }
    let (request, company) = (lease.request, lease.batch.company.clone());
    let (renderer, patience) = (Arc::clone(engine), lease.batch.endpoint.timeout);
    let rendering = tokio::task::spawn_blocking(move || {
        let prompts = renderer.render(&lease);
        let enveloped = lease.batch.spec.mode != Mode::Separate;
        let measure = |(task, prompt): (&mut Leased, Result<String, _>)| {
            task.input = prompt?;
            Ok((Size::of(&task.input), enveloped && mentions_envelope(&task.input)))
        };
        let sizes: Vec<_> = lease.tasks.iter_mut().zip(prompts).map(measure).collect();
        (lease, sizes)
    });
    let Ok(Ok((lease, sizes))) = tokio::time::timeout(patience, rendering).await else {
        // The thread cannot be stopped, but the slot and the other tasks need not wait for it.
        persist(engine, move |tx| tx.abandon(request, &company)).await;
        return None;
    };
    persist(engine, move |tx| tx.refit(&lease, &sizes)).await?
}

/// Tells the pool at once what others should know before this reply has ended.
fn pass_on_limits(engine: &Engine, lease: &Lease, piece: &Piece) {
    let (report, accepted) = match piece {
        Piece::Limits(report) if !report.is_empty() => (report.clone(), false),
        // An `llm-batch` provider may tell its credits as late as the end of its reply.
        Piece::Accepted
            if lease.is_probe && lease.batch.endpoint.kind != ProviderKind::LlmBatch =>
        {
            (Default::default(), true)
        }
        _ => return,
    };
    let (pool, ticket) = (lease.batch.spec.pool.clone(), lease.ticket);
    drop(engine.store.write(move |tx| tx.hear(&pool, &ticket, &report, accepted)));
}

/// Returns when no task waits for this request any more. Hanging up then stops the spending.
async fn unwanted(engine: &Engine, lease: &Lease) {
    loop {
        let _ = tokio::time::timeout(RECHECK, engine.store.signals.cancellations.notified()).await;
        let (request, tasks): (_, Vec<TaskId>) =
            (lease.request, lease.tasks.iter().map(|task| task.id).collect());
        if engine.store.read(move |tx| tx.is_wanted(request, &tasks)).await == Ok(false) {
            return;
        }
    }
}

/// Writes until it works: answers that were paid for wait in memory while the disk is full.
async fn persist<T: Send + 'static>(
    engine: &Engine,
    op: impl Fn(&Tx<'_>) -> Result<T, Fault> + Send + Sync + 'static,
) -> Option<T> {
    let (op, mut warned) = (Arc::new(op), false);
    loop {
        let op = Arc::clone(&op);
        match engine.store.write(move |tx| op(tx)).await {
            Ok(value) => return Some(value),
            Err(Error::Stopped) => return None,
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::error!(
                    "a request's outcome is kept in memory until it can be stored: {error}"
                );
            }
            Err(_) => {}
        }
        tokio::time::sleep(STORE_RETRY).await;
    }
}
