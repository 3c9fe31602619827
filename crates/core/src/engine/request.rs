//! The life of one request: render, send, read, settle.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use llm_batcher_base::config::Tier;
use llm_batcher_base::event::RequestOutcome;
use llm_batcher_base::time;
use parking_lot::Mutex;

use super::Engine;
use super::limits::LimitNews;
use super::listener::{Listener, Notice, Tap};
use super::raw::{self, RawReader};
use super::render::batch::{self, Built};
use super::reply::ReplyReader;
use crate::api_call::{Raw, Update};
use crate::operations::Transaction;
use crate::operations::lease::{self, Lease, Leased};
use crate::operations::settle::{self, EndedRequest};
use crate::policy::retry::Setback;
use crate::provider::{Failure, Piece};
use crate::queue::RequestId;
use crate::queue::recover::Interruption;
use crate::queue::request::Purpose;
use crate::queue::settle::{Fate, Settlement, Verdict};
use crate::queue::task::QueueFault;
use crate::task::Error;

/// How often a request checks that a peer has not cancelled all its tasks.
const RECHECK: Duration = Duration::from_secs(2);
const SLOT_RETRY: Duration = Duration::from_millis(50);
pub(super) const STORE_RETRY: Duration = Duration::from_secs(1);

pub(super) async fn send(engine: Arc<Engine>, lease: Lease) {
    if lease.request.purpose == Purpose::Training {
        guard(&engine, lease.request.id, super::training::train(&engine, lease)).await;
        return;
    }
    if let Some(Some(mut lease)) = guard(&engine, lease.request.id, render(&engine, lease)).await {
        if let Err(verdicts) = translate_calls(&engine, &mut lease) {
            let unsent = Settlement {
                verdicts,
                outcome: RequestOutcome::Abandoned,
                ..Settlement::default()
            };
            return record(&engine, Arc::new(lease), unsent, Vec::new()).await;
        }
        guard(&engine, lease.request.id, exchange(&engine, Arc::new(lease))).await;
    }
}

/// Puts the calls of `lease` in the terms of its provider, and tells their listeners whose reply will come. Fails if a
/// caller has gone, and those terms with it.
fn translate_calls(engine: &Engine, lease: &mut Lease) -> Result<(), Vec<Verdict>> {
    if !lease.spec.is_live_call() || lease.spec.fallbacks.is_empty() {
        return Ok(());
    }
    let locals: Vec<_> =
        lease.tasks.iter().map(|task| engine.local_jobs().get(&task.job).cloned()).collect();
    if locals.iter().any(Option::is_none) {
        let setback = |is_there| {
            if is_there { Setback::Returned } else { Setback::Final(QueueFault::OwnerLost.into()) }
        };
        return Err(locals.iter().map(|local| Err(setback(local.is_some()))).collect());
    }
    let provider = &lease.spec.destination.provider;
    for (task, local) in lease.tasks.iter_mut().zip(locals.iter().flatten()) {
        if let Some(input) = local.inputs.get(provider) {
            task.input.clone_from(input);
        }
        if let Some(listener) = local.listener.upgrade() {
            listener.send(0, Update::Asking(provider.clone()));
        }
    }
    Ok(())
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
    if lease.request.tier == Tier::Batch {
        return super::provider_batch::defer(engine, lease).await;
    }
    if lease.request.awaits_slot && await_slot(engine, &lease).await.is_none() {
        return;
    }
    let (settlement, notices) = match lease.spec.raw() {
        Some(raw) => ask_raw(engine, &lease, raw).await,
        None => ask(engine, &lease).await,
    };
    record(engine, lease, settlement, notices).await;
}

async fn ask(engine: &Engine, lease: &Arc<Lease>) -> (Settlement, Vec<Notice>) {
    // An API's caller cannot take back what it has read, so it gets an answer once that is judged.
    let tap = |task: &Leased| {
        let listener = listener(engine, task).filter(|_| lease.spec.instructions.call.is_none())?;
        Some(Tap::new(listener, task.index))
    };
    let (call, mut reader) = ReplyReader::start(lease, lease.tasks.iter().map(tap).collect());

    let (limits, mut warms) = (LimitNews::new(&engine.store, lease), lease.request.warms);
    let mut take = |piece: Piece| {
        if matches!(piece, Piece::Text(..) | Piece::Reasoning) && std::mem::take(&mut warms) {
            // The rate limits are stored first, since `report_warm` releases waiting requests.
            limits.tell();
            let lease = Arc::clone(lease);
            drop(engine.store.write(move |tx| settle::report_warm(tx, &lease)));
        }
        limits.note(&piece);
        if let Some((task, answer)) = reader.take(piece) {
            let request = lease.request.id;
            drop(engine.store.write(move |tx| settle::answer_early(tx, request, task, &answer)));
        }
    };
    let byte_limit = engine.setup.config.limits.max_event_bytes.get();
    let sent = engine.http.call(&lease.endpoint, &call, byte_limit, &mut take);
    let result = while_wanted(engine, lease, &limits, sent).await;
    reader.conclude(&call, result)
}

async fn ask_raw(engine: &Engine, lease: &Arc<Lease>, raw: &Raw) -> (Settlement, Vec<Notice>) {
    let Some(call) = raw::compose(lease, raw) else {
        let verdicts = vec![Err(Setback::Final(QueueFault::Damaged.into()))];
        return (Settlement { verdicts, ..Settlement::default() }, Vec::new());
    };
    let mut reader = RawReader::new(lease, &call, listener(engine, &lease.tasks[0]));
    let limits = LimitNews::new(&engine.store, lease);
    let mut take = |piece: Piece| {
        limits.note(&piece);
        reader.take(piece);
    };
    let byte_limit = engine.setup.config.limits.max_event_bytes.get();
    let sent = engine.http.call_raw(&lease.endpoint, &call, byte_limit, &mut take);
    let result = while_wanted(engine, lease, &limits, sent).await;
    let (settlement, updates) = reader.conclude(result);
    (settlement, vec![Notice::Call(updates)])
}

fn listener(engine: &Engine, task: &Leased) -> Option<Arc<Listener>> {
    engine.local_jobs().get(&task.job)?.listener.upgrade()
}

/// `None` if the request is no longer ours to send.
async fn await_slot(engine: &Engine, lease: &Arc<Lease>) -> Option<()> {
    loop {
        let lease = Arc::clone(lease);
        match persist(engine, move |tx| lease::take_slot(tx, &lease)).await? {
            lease::Slot::Taken => return Some(()),
            lease::Slot::NoneFree => tokio::time::sleep(SLOT_RETRY).await,
            lease::Slot::NotNeeded => return None,
        }
    }
}

pub(super) fn log_failure(lease: &Lease, settlement: &Settlement) {
    if let Some(error) =
        settlement.public_cause.as_ref().filter(|_| settlement.outcome != RequestOutcome::Abandoned)
    {
        let (provider, company, tasks) = (&lease.endpoint.name, &lease.company, lease.tasks.len());
        let (job, status) = (lease.tasks.first().map(|task| &task.job), settlement.status);
        tracing::info!(
            provider,
            company,
            job,
            tasks,
            status,
            code = <&str>::from(error.code),
            "request failed: {error}"
        );
    }
}

async fn record(engine: &Engine, lease: Arc<Lease>, settlement: Settlement, notices: Vec<Notice>) {
    log_failure(&lease, &settlement);
    let settlement = Settlement { ended_at: Some(time::now()), ..settlement };
    let listeners = lease.tasks.iter().map(|task| listener(engine, task));
    let owed = Mutex::new(notices.into_iter().zip(listeners).collect::<Vec<_>>());
    let ended = Arc::clone(&lease);
    // Listeners are told after the commit, so that no command comes from an answer that was not recorded.
    let after_commit = Box::new(move |fates: Vec<Fate>| {
        let mut owed = owed.lock();
        for ((notice, listener), fate) in owed.drain(..).zip(fates) {
            tell(&ended, notice, listener, fate);
        }
    });
    let outcome = Arc::new(EndedRequest { lease, settlement, after_commit });
    until_stored(|| engine.store.settle(Arc::clone(&outcome))).await;
}

/// Tells whoever listens to a task of `lease` what has become of it.
fn tell(lease: &Lease, notice: Notice, listener: Option<Arc<Listener>>, fate: Fate) {
    match (notice, listener, fate) {
        (Notice::Stream(Some(mut tap)), _, Fate::Done(answer)) => {
            tap.conclude(&answer, &lease.spec.constraint);
        }
        (Notice::Stream(Some(mut tap)), _, Fate::Retried | Fate::Audited) if !lease.is_audit() => {
            tap.reset();
        }
        (Notice::Call(mut updates), Some(listener), fate) => {
            if let Fate::Done(answer) = fate {
                updates.push(Update::Answered(answer));
            }
            updates.into_iter().for_each(|update| listener.send(0, update));
        }
        _ => {}
    }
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

/// Hangs up, which stops the spending, once no task waits for the reply to what was `sent`, or it is overdue.
async fn while_wanted(
    engine: &Engine,
    lease: &Arc<Lease>,
    limits: &LimitNews<'_>,
    sent: impl Future<Output = Result<(), Failure>>,
) -> Option<Result<(), Failure>> {
    let unwanted = async {
        loop {
            let _ = tokio::time::timeout(RECHECK, engine.store.cancellations().notified()).await;
            let lease = Arc::clone(lease);
            let is_wanted = engine.store.read(move |tx| {
                Ok(lease.request.fallback_at.is_none_or(|at| tx.now < at)
                    && settle::is_wanted(tx, &lease.request)?)
            });
            if is_wanted.await == Ok(false) {
                return;
            }
        }
    };
    tokio::select! {
        result = sent => Some(result),
        () = unwanted => None,
        never = limits.keep_telling() => match never {},
    }
}

/// Writes until it works: answers that were paid for wait in memory while the disk is full, or the
/// database away.
pub(super) async fn persist<T: Send + 'static>(
    engine: &Engine,
    op: impl Fn(&mut Transaction<'_>) -> Result<T, Error> + Send + Sync + 'static,
) -> Option<T> {
    let op = Arc::new(op);
    until_stored(|| {
        let op = Arc::clone(&op);
        engine.store.write(move |tx| op(tx))
    })
    .await
}

async fn until_stored<T, W: Future<Output = Result<T, Error>>>(write: impl Fn() -> W) -> Option<T> {
    let mut warned = false;
    loop {
        match write().await {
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
    use llm_batcher_store::Location;

    use super::*;
    use crate::engine::{Entry, Submission};
    use crate::operations::query::Query;
    use crate::queue::job::PromptSource;
    use crate::runtime::{Assignment, Store};
    use crate::setup::Setup;
    use llm_batcher_base::config::JobSettings;

    #[tokio::test]
    async fn a_panic_while_sending_or_settling_frees_the_slot_and_fails_only_its_own_task() {
        let dir = tempfile::tempdir().unwrap();
        let config = r#"{"providers": {"default": {"model": "m", "maxConcurrent": 1}}}"#;
        let config = Config::parse(config, &dir.path().join("config.json")).unwrap();
        let location = Location::Directory(dir.path().into());
        let setup = Arc::new(Setup::at(config, dir.path(), location).unwrap());
        // This test takes the leases, so nothing is sent.
        let (leases, mut leased) = tokio::sync::mpsc::unbounded_channel();
        let store = Store::start(Arc::clone(&setup), move |it| {
            if let Assignment::Request(lease) = it {
                drop(leases.send(*lease));
            }
        });
        let engine = Arc::new(Engine::new(setup, store.unwrap()));
        let entries = ["a", "b"].map(|input| Entry::new(input.into()));
        let both =
            Submission::new(JobSettings::default(), PromptSource::Prompts, "", entries.into());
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
