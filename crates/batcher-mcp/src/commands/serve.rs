//! `serve`: stays up without a host, so that schedules run and queued tasks are sent.
//! With an address, it also answers over HTTP.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use llm_batcher_core::Error;
use llm_batcher_core::internal::Setup;
use llm_batcher_mcp_kit::http::Listener;
use llm_batcher_mcp_kit::{Reloader, announce, termination_requested};
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;
use crate::http;
use crate::service::Service;

const MONITOR_GRACE: Duration = Duration::from_secs(2);
const OUTAGE_POLL: Duration = Duration::from_secs(1);

pub async fn serve(setup: Setup, listen: Option<String>) -> Result<ExitCode, Failure> {
    let stopping = CancellationToken::new();
    let asked_twice = async {
        termination_requested().await;
        stopping.cancel();
        termination_requested().await;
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
    let reloader = Reloader::listen();
    let drain = Duration::from_millis(setup.config.limits.drain_ms.into());
    let listener = match listen {
        Some(address) => Some(Listener::bind(&address, &setup.config).await?),
        None => None,
    };
    let service = Service::start(setup)?;
    let greeted = async {
        let outcome = stopping.run_until_cancelled(greet(&service)).await.unwrap_or(Ok(()));
        outcome.inspect_err(|_| stopping.cancel())
    };
    let setup = &service.engine.setup;
    let admissions = listener.as_ref().map(Listener::admissions);
    let reloads =
        reloader.run(setup.config.file.as_deref(), admissions, |it| setup.reload_companies(it));
    let replies = async {
        if let Some(listener) = listener {
            http::serve(listener, &service, stopping.cancelled(), drain).await;
        }
    };
    let asked = async {
        stopping.run_until_cancelled(reloads).await;
        Instant::now()
    };
    let (outcome, (), asked_at) = tokio::join!(greeted, replies, asked);
    service.stop(drain.saturating_sub(asked_at.elapsed()), MONITOR_GRACE).await;
    outcome
}

async fn greet(service: &Service) -> Result<(), Failure> {
    // The store logs why. Meanwhile /health fails, and a restart would mend nothing.
    let schedules = loop {
        let ready = service.engine.ready().and_then(|()| service.schedules());
        match ready.await {
            Err(Error::Unreachable(_)) => tokio::time::sleep(OUTAGE_POLL).await,
            overview => break overview?.schedules,
        }
    };
    for schedule in &schedules {
        announce(format_args!("schedule {}: {schedule}", schedule.id));
    }
    if schedules.is_empty() {
        announce(
            "No schedules yet; any added under `tasks` in the configuration start by themselves.",
        );
    }
    announce("batcher-mcp is running; Ctrl-C stops it.");
    Ok(())
}
