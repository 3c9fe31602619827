//! The life of one request: render, send, read, settle.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;

use super::Engine;
use super::listener::Tap;
use super::render::batch::{self, Built};
use super::reply::ReplyReader;
use crate::operations::lease::{self, Lease};
use crate::operations::{Transaction, settle};
use crate::provider::Piece;
use crate::queue::RequestId;
use crate::queue::recover::Interruption;
use crate::queue::request::Purpose;
use crate::queue::settle::{Fate, Settlement};
use crate::task::Error;

/// How often a request checks that a peer has not cancelled all its tasks.
const RECHECK: Duration = Duration::from_secs(2);
const SLOT_RETRY: Duration = Duration::from_millis(50);
const STORE_RETRY: Duration = Duration::from_secs(1);

pub(super) async fn send(engine: Arc<Engine>, lease: Lease) {
    if let Some(Some(lease)) = guard(&engine, lease.request.id, render(&engine, lease)).await {
        guard(&engine, lease.request.id, exchange(&engine, Arc::new(lease))).await;
    }
}

/// If `work` panics, its request is taken back, so that it holds neither its slot nor its tasks.
async fn guard<T>(engine: &Engine, request: RequestId, work: impl Future<Output = T>) -> Option<T> {
    let done = AssertUnwindSafe(work).catch_unwind().await;
    if done.is_err() {
        persist(engine, move |tx| settle::abandon(tx, request, Interruption::Panicked)).await;
    }
    done.ok()
}

async fn exchange(engine: &Engine, lease: Arc<Lease>) {
    if lease.request.purpose == Purpose::Probe {
        let settlement = engine.probe(&lease).await;
        return record(engine, lease, settlement, Vec::new()).await;
    }
    if lease.awaits_slot && await_slot(engine, &lease).await.is_none() {
        return;
    }
    let taps = lease.tasks.iter().map(|task| {
        let listener = engine.local_jobs().get(&task.job)?.listener.upgrade()?;
        Some(Tap::new(listener, task.index))
    });
    let (call, mut reader) = ReplyReader::start(&lease, taps.collect());

    let mut warms = lease.request.warms;
    let mut take = |piece: Piece| {
        if matches!(piece, Piece::Text(..) | Piece::Reasoning) && std::mem::take(&mut warms) {
            let lease = Arc::clone(&lease);
            drop(engine.store.write(move |tx| settle::report_warm(tx, &lease)));
        }
        pass_on_limits(engine, &lease, &piece);
        if let Some((task, answer)) = reader.take(piece) {
            let request = lease.request.id;
            drop(engine.store.write(move |tx| settle::answer_early(tx, request, task, &answer)));
        }
    };
    let byte_limit = engine.setup.config.limits.max_event_bytes.get();
    let result = tokio::select! {
        result = engine.http.call(&lease.endpoint, &call, byte_limit, &mut take) => Some(result),
        () = unwanted(engine, &lease) => None,
    };
    let (settlement, taps) = reader.conclude(&call, result);
    record(engine, lease, settlement, taps).await;
}

/// `None` if the request is no longer ours to send.
async fn await_slot(engine: &Engine, lease: &Arc<Lease>) -> Option<()> {
    loop {
        let lease = Arc::clone(lease);
        if persist(engine, move |tx| lease::take_slot(tx, &lease)).await?? {
            return Some(());
        }
        tokio::time::sleep(SLOT_RETRY).await;
    }
}

async fn record(
    engine: &Engine,
    lease: Arc<Lease>,
    settlement: Settlement,
    taps: Vec<Option<Tap>>,
) {
    let taps = Arc::new(Mutex::new(taps));
    persist(engine, move |tx| {
        let fates = settle::settle(tx, lease.request.id, &settlement)?;
        let (lease, taps) = (Arc::clone(&lease), Arc::clone(&taps));
        // After the commit, so that no command comes from an answer that was not recorded.
        tx.after_commit(move || {
            let mut taps = taps.lock().unwrap_or_else(PoisonError::into_inner);
            for (tap, fate) in taps.iter_mut().zip(fates) {
                match (tap, fate) {
                    (Some(tap), Fate::Done(answer)) => {
                        tap.conclude(&answer, &lease.spec.constraint)
                    }
                    (Some(tap), Fate::Retried | Fate::Audited) if !lease.is_audit() => tap.reset(),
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
    if !lease.request.rendering {
        return Some(lease);
    }
    loop {
        let request = lease.request.id;
        let Some(Built { lease: built, sizes, put_off }) = batch::build(engine, lease).await else {
            // A closure cannot be stopped, but the slot and the other tasks need not wait for it.
            persist(engine, move |tx| settle::abandon(tx, request, Interruption::Stalled)).await;
            return None;
        };
        lease = persist(engine, move |tx| lease::refit(tx, &built, &sizes)).await??;
        // A task that was put off comes up, alone, if all before it have failed.
        if !lease.tasks.iter().any(|task| put_off.contains(&task.id)) {
            return Some(lease);
        }
    }
}

/// Tells the pool at once what others should know before this reply has ended.
fn pass_on_limits(engine: &Engine, lease: &Arc<Lease>, piece: &Piece) {
    let (report, accepted) = match piece {
        Piece::Limits(report) if !report.is_empty() => (report.clone(), false),
        // An `llm-batch` provider may tell its credits as late as the end of its reply.
        Piece::Accepted if lease.tests_limits && !lease.endpoint.terms.multiplexes => {
            (Default::default(), true)
        }
        _ => return,
    };
    let lease = Arc::clone(lease);
    drop(
        engine.store.write(move |tx| settle::report_limits(tx, &lease.request, &report, accepted)),
    );
}

/// Returns when no task waits for this request any more. Hanging up then stops the spending.
async fn unwanted(engine: &Engine, lease: &Arc<Lease>) {
    loop {
        let _ = tokio::time::timeout(RECHECK, engine.store.cancellations().notified()).await;
        let lease = Arc::clone(lease);
        if engine.store.read(move |tx| settle::is_wanted(tx, &lease.request)).await == Ok(false) {
            return;
        }
    }
}

/// Writes until it works: answers that were paid for wait in memory while the disk is full.
async fn persist<T: Send + 'static>(
    engine: &Engine,
    op: impl Fn(&mut Transaction<'_>) -> Result<T, Error> + Send + Sync + 'static,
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

#[cfg(test)]
mod tests {
    use llm_batcher_base::config::Config;

    use super::*;
    use crate::engine::{Entry, Submission};
    use crate::operations::Store;
    use crate::operations::query::Query;
    use crate::queue::job::PromptSource;
    use crate::setup::Setup;
    use crate::task::Options;

    #[tokio::test]
    async fn a_panic_while_sending_or_settling_frees_the_slot_and_fails_only_its_own_task() {
        let dir = tempfile::tempdir().unwrap();
        let config = r#"{"providers": {"default": {"model": "m", "maxConcurrent": 1}}}"#;
        let config = Config::parse(config, &dir.path().join("config.json")).unwrap();
        let setup = Arc::new(Setup::new(config, dir.path()).unwrap());
        // This test takes the leases, so nothing is sent.
        let (leases, mut leased) = tokio::sync::mpsc::unbounded_channel();
        let store = Store::start(Arc::clone(&setup), move |it| drop(leases.send(it)));
        let engine = Arc::new(Engine::new(setup, store.unwrap()));
        let entries = ["a", "b"].map(|input| Entry::new(input.into()));
        let both = Submission::new(Options::default(), PromptSource::Prompts, "", entries.into());
        let job = engine.submit(both, None).await.unwrap();

        let together = leased.recv().await.unwrap();
        guard(&engine, together.request.id, async { panic!("while sending") }).await;
        let first = leased.recv().await.unwrap();
        guard(&engine, first.request.id, persist::<()>(&engine, |_| panic!("while settling")))
            .await;
        let second = leased.recv().await.unwrap();

        assert_eq!([together, first, second].map(|it| it.request.tasks), [&[1, 2][..], &[1], &[2]]);
        assert_eq!(
            engine.task(Query::job(&job)).await.unwrap().error.unwrap().code,
            "internal_error"
        );
        assert_eq!(engine.pending(&job).await, Ok(1));
    }
}
