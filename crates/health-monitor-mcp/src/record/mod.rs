//! The `record` command. It runs inside someone else's work, as a hook or at the end of a pipe, so
//! it prints nothing to stdout, never fails, and would rather lose a call than hold its host up.

mod acp;
mod framing;
mod hook;

use std::io::{self, IsTerminal};
use std::time::Duration;

use llm_batcher_base::time::now;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::monitor::Monitor;
use crate::timeline::{DEFAULT, Step};

/// How long a write may take once stdin has ended.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many steps may wait for a slow store, and how many go in one transaction.
const MOST_WAITING: usize = 200_000;
const MOST_AT_ONCE: usize = 2_000;

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// Record in this session [default: the one that each message names]
    #[arg(long)]
    session: Option<String>,
    /// The company whose token may see these calls on the dashboard
    #[arg(long, default_value = DEFAULT)]
    company: String,
}

/// A step, and the session that its message names.
type Found = (Option<String>, Step);

pub async fn record(monitor: &Monitor, Options { session, company }: Options) {
    if io::stdin().is_terminal() {
        return tracing::warn!("`record` reads hook payloads or an ACP stream; pipe them into it");
    }
    let (sender, mut receiver) = mpsc::channel(MOST_WAITING);
    let ended = CancellationToken::new();
    let on_end = ended.clone().drop_guard();
    // Reads on whatever the store does, so that the writer of the pipe never blocks.
    tokio::task::spawn_blocking(move || {
        let (_on_end, mut dropped) = (on_end, 0);
        framing::each_object(io::stdin().lock(), |json| {
            if let Some((named, step)) = hook::read(json, now()).or_else(|| acp::read(json, now()))
            {
                let session = session.clone().or(named).unwrap_or(DEFAULT.into());
                dropped += u64::from(sender.try_send((session, step)).is_err());
            }
        });
        if dropped > 0 {
            tracing::warn!("{dropped} updates came faster than they could be stored, and are lost");
        }
    });

    let mut steps = Vec::new();
    while receiver.recv_many(&mut steps, MOST_AT_ONCE).await > 0 {
        let overdue = async {
            ended.cancelled().await;
            tokio::time::sleep(PATIENCE).await;
        };
        tokio::select! {
            written = monitor.append(company.clone(), std::mem::take(&mut steps)) => {
                written.unwrap_or_else(|error| tracing::warn!("not recorded: {error}"));
            }
            () = overdue => {
                return tracing::warn!("not recorded: the store is locked or away; end the stuck process, or check the database");
            }
        }
    }
}
