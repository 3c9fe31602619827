//! Tells a pool what its provider says of the limits, while a reply is still being written.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::operations::lease::Lease;
use crate::operations::settle;
use crate::policy::credits::Report;
use crate::provider::Piece;
use crate::runtime::Store;

/// If a reply ends this soon, its settlement stores the limits. A transaction for them alone would
/// only delay the answer.
const QUICK_END: Duration = Duration::from_millis(5);

pub struct LimitNews<'a> {
    store: &'a Store,
    lease: &'a Arc<Lease>,
    untold: Mutex<Untold>,
    has_news: Notify,
}

#[derive(Default)]
struct Untold {
    report: Report,
    accepted: bool,
}

impl<'a> LimitNews<'a> {
    pub fn new(store: &'a Store, lease: &'a Arc<Lease>) -> Self {
        Self { store, lease, untold: Mutex::default(), has_news: Notify::new() }
    }

    pub fn note(&self, piece: &Piece) {
        let lease = self.lease;
        match piece {
            Piece::Limits(report) if !report.is_empty() => {
                self.untold.lock().report.extend(report.clone());
            }
            // An `llm-batch` provider may tell its credits as late as the end of its reply.
            Piece::Accepted if lease.tests_limits && !lease.endpoint.terms.multiplexes => {
                self.untold.lock().accepted = true;
            }
            _ => return,
        }
        self.has_news.notify_one();
    }

    /// Runs until it is dropped, at the end of the reply.
    pub async fn keep_telling(&self) -> Infallible {
        loop {
            self.has_news.notified().await;
            tokio::time::sleep(QUICK_END).await;
            self.tell();
        }
    }

    /// Queues the write of what has not been told yet.
    pub fn tell(&self) {
        let Untold { report, accepted } = std::mem::take(&mut *self.untold.lock());
        if accepted || !report.is_empty() {
            let lease = Arc::clone(self.lease);
            drop(
                self.store
                    .write(move |tx| settle::report_limits(tx, &lease.request, &report, accepted)),
            );
        }
    }
}
