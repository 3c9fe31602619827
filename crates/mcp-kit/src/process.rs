//! How a program starts, and how it learns that it should stop.

use std::io::{self, Write};
use std::process::ExitCode;

use llm_batcher_base::places;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Runs `main` on a single-threaded runtime, logging to stderr at the level in `BATCHER_LOG`.
pub fn run(main: impl Future<Output = ExitCode>) -> ExitCode {
    start_logging();
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            let _ = writeln!(io::stderr(), "cannot start: {error}; check the limit on open files");
            return ExitCode::FAILURE;
        }
    };
    let code = runtime.block_on(async {
        platform::survive_file_size_limit();
        main.await
    });
    // Dropping the runtime would wait for blocked threads, such as one that reads stdin.
    runtime.shutdown_background();
    code
}

fn start_logging() {
    let wanted = places::variable("BATCHER_LOG").map(|level| level.parse::<LevelFilter>().ok());
    let level = wanted.flatten().unwrap_or(LevelFilter::WARN);
    // Libraries log whole messages and headers when verbose, and those hold prompts and keys.
    let targets = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("rmcp", level.min(LevelFilter::ERROR))
        .with_targets(
            ["llm_batcher", "batcher_mcp", "health_monitor_mcp"].map(|ours| (ours, level)),
        );
    let stderr = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        // It would report a closed stderr with `eprintln!`, which panics.
        .log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(stderr).with(targets).try_init();
    if wanted == Some(None) {
        tracing::warn!("BATCHER_LOG is ignored; set it to off, error, warn, info, debug or trace");
    }
}

/// Resolves on SIGINT, SIGTERM or SIGHUP. From its first poll, they no longer end the process.
pub async fn stop_requested() {
    platform::stop_requested().await;
}

pub(crate) use platform::orphaned;

#[cfg(unix)]
mod platform {
    use std::os::unix::process::parent_id;
    use std::time::Duration;

    use tokio::signal::unix::{SignalKind, signal};

    const SIGXFSZ: SignalKind = SignalKind::from_raw(25);
    const PARENT_CHECK: Duration = Duration::from_millis(500);

    /// With the signal handled, a write past `ulimit -f` fails as it would on a full disk.
    pub fn survive_file_size_limit() {
        // The handler outlives its stream.
        let _ = signal(SIGXFSZ);
    }

    pub async fn stop_requested() {
        tokio::select! {
            () = received(SignalKind::interrupt()) => {}
            () = received(SignalKind::terminate()) => {}
            () = received(SignalKind::hangup()) => {}
        }
    }

    async fn received(kind: SignalKind) {
        match signal(kind) {
            Ok(mut signals) => _ = signals.recv().await,
            Err(_) => std::future::pending().await,
        }
    }

    /// Resolves when the parent has died. Stdin stays open then if another process inherited it.
    pub async fn orphaned() {
        let parent = parent_id();
        while parent_id() == parent {
            tokio::time::sleep(PARENT_CHECK).await;
        }
    }
}

#[cfg(not(unix))]
mod platform {
    pub fn survive_file_size_limit() {}

    pub async fn stop_requested() {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn orphaned() {
        std::future::pending().await
    }
}
