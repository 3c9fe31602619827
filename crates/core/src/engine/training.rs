//! Trains a job's classifier, on a thread of its own and between short transactions, so that no other work waits.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use super::Engine;
use super::request::{STORE_RETRY, persist};
use crate::operations::lease::Lease;
use crate::operations::training::{self, Answer, Round};
use crate::policy::selector::Selector;
use crate::task::Error;

/// The tasks that one transaction reads or answers.
const PAGE: usize = 1_000;

/// Jobs train one at a time, which bounds the memory and leaves other cores free.
static TURN: Semaphore = Semaphore::const_new(1);

pub(super) async fn train(engine: &Engine, lease: Lease) {
    let lease = Arc::new(lease);
    let outcome = Arc::new(round(engine, &lease).await);
    persist(engine, move |tx| training::end(tx, &lease, &outcome)).await;
}

/// The error is a cause, for the job's summary.
async fn round(engine: &Engine, lease: &Arc<Lease>) -> Result<Selector, String> {
    let _turn = TURN.acquire().await;
    let round = read(engine, lease).await?;
    let (sender, trained) = oneshot::channel();
    let for_thread = Arc::clone(lease);
    // Unlike Tokio's blocking threads, this one does not hold up the process's exit.
    let thread = std::thread::Builder::new().name("classifier".into());
    thread
        .spawn(move || sender.send(answer(round, &for_thread)).is_ok())
        .map_err(|error| error.to_string())?;
    let (selector, answers) = trained.await.map_err(|_| "it met a bug; report it with the log")?;
    for page in answers.chunks(PAGE) {
        let (lease, page) = (Arc::clone(lease), page.to_vec());
        if persist(engine, move |tx| training::store_answers(tx, &lease, &page)).await != Some(true)
        {
            break;
        }
    }
    Ok(selector)
}

async fn read(engine: &Engine, lease: &Arc<Lease>) -> Result<Round, String> {
    loop {
        match try_read(engine, lease).await {
            Err(Error::Unreachable(_)) => tokio::time::sleep(STORE_RETRY).await,
            Err(error) => return Err(format!("the job could not be read ({error})")),
            Ok(round) => return round.ok_or_else(|| "its test is damaged".into()),
        }
    }
}

async fn try_read(engine: &Engine, lease: &Arc<Lease>) -> Result<Option<Round>, Error> {
    let for_reader = Arc::clone(lease);
    let Some(mut round) = engine.store.read(move |tx| training::begin(tx, &for_reader)).await?
    else {
        return Ok(None);
    };
    for first in (0..round.job.total).step_by(PAGE) {
        let spec = Arc::clone(&lease.spec);
        let page = engine.store.read(move |tx| {
            training::read_texts(tx, &spec, &mut round, first, PAGE as u32).map(|()| round)
        });
        round = page.await?;
    }
    Ok(Some(round))
}

fn answer(
    Round { mut selector, rows, texts, tokens, .. }: Round,
    lease: &Lease,
) -> (Selector, Vec<Answer>) {
    let spec = &lease.spec;
    let mut guesses = selector.train(&rows, &spec.labels.fields, &texts);
    guesses.sort_unstable();
    let answer = |(index, labels): (u32, Vec<usize>)| {
        // A schema can forbid values together that it allows apart. Such a task is left to the model.
        let answer = spec.constraint.check(&spec.labels.write(&labels)).ok()?;
        Some((index, answer, tokens[texts.binary_search_by_key(&index, |text| text.index).ok()?]))
    };
    (selector, guesses.into_iter().filter_map(answer).collect())
}
