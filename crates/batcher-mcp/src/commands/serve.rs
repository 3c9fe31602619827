//! `serve`: stays up without a host, so that schedules run and queued tasks are sent.
//! With an address, it also answers over HTTP.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use llm_batcher_core::internal::Setup;
use llm_batcher_mcp_kit::http::Listener;
use llm_batcher_mcp_kit::stop_requested;
use tokio_util::sync::CancellationToken;

use super::tell;
use crate::failure::Failure;
use crate::http;
use crate::service::Service;

const MONITOR_GRACE: Duration = Duration::from_secs(2);

pub async fn serve(setup: Setup, listen: Option<String>) -> Result<ExitCode, Failure> {
    let stopping = CancellationToken::new();
    let asked_twice = async {
        stop_requested().await;
        stopping.cancel();
        stop_requested().await;
    };
    tokio::select! {
        // First, so that signals are handled before anyone is told that this is up.
        biased;
        // It leaves at once; a peer or the next start takes over what was in flight.
        () = asked_twice => {}
        outcome = run(setup, listen, &stopping) => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn run(
    setup: Setup,
    listen: Option<String>,
    stopping: &CancellationToken,
) -> Result<(), Failure> {
    let drain = Duration::from_millis(setup.config.limits.drain_ms.into());
    let listener = match listen {
        Some(address) => Some(Listener::bind(&address, &setup.config).await?),
        None => None,
    };
    let service = Service::start(setup)?;
    let outcome = stopping.run_until_cancelled(announce(&service)).await.unwrap_or(Ok(()));
    if outcome.is_err() {
        stopping.cancel();
    }
    let replies = async {
        if let Some(listener) = listener {
            http::serve(listener, &service, stopping.cancelled(), drain).await;
        }
    };
    let asked = async {
        stopping.cancelled().await;
        Instant::now()
    };
    let ((), asked_at) = tokio::join!(replies, asked);
    service.stop(drain.saturating_sub(asked_at.elapsed()), MONITOR_GRACE).await;
    outcome
}

async fn announce(service: &Service) -> Result<(), Failure> {
    service.engine.ready().await?;
    let schedules = service.schedules().await?.schedules;
    for schedule in &schedules {
        tell(format_args!("schedule {}: {schedule}", schedule.id));
    }
    if schedules.is_empty() {
        tell("No schedules yet; any added under `tasks` in the configuration start by themselves.");
    }
    tell("batcher-mcp is running; Ctrl-C stops it.");
    Ok(())
}
