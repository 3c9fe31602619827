//! How a program starts, and how it learns that it should stop.

use std::io::{self, Write};
use std::process::ExitCode;

/// Runs `main` on a single-threaded runtime, with the log started.
pub fn run(main: impl Future<Output = ExitCode>) -> ExitCode {
    crate::log::start();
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

/// Resolves on SIGINT, SIGTERM or SIGHUP. From its first poll, they no longer end the process.
pub async fn stop_requested() {
    let mut hangups = Hangups::listen();
    tokio::select! {
        () = termination_requested() => {}
        () = hangups.next() => {}
    }
}

/// The same without SIGHUP, for a server that reloads on that.
pub async fn termination_requested() {
    platform::termination_requested().await;
}

pub(crate) use platform::{Hangups, orphaned};

#[cfg(unix)]
mod platform {
    use std::os::unix::process::parent_id;
    use std::time::Duration;

    use tokio::signal::unix::{Signal, SignalKind, signal};

    const SIGXFSZ: SignalKind = SignalKind::from_raw(25);
    const PARENT_CHECK: Duration = Duration::from_millis(500);

    /// With the signal handled, a write past `ulimit -f` fails as it would on a full disk.
    pub fn survive_file_size_limit() {
        // The handler outlives its stream.
        let _ = signal(SIGXFSZ);
    }

    pub struct Hangups(Option<Signal>);

    impl Hangups {
        pub fn listen() -> Self {
            Self(signal(SignalKind::hangup()).ok())
        }

        pub async fn next(&mut self) {
            received(self.0.as_mut()).await;
        }
    }

    pub async fn termination_requested() {
        let [mut interrupts, mut terminations] =
            [SignalKind::interrupt(), SignalKind::terminate()].map(|kind| signal(kind).ok());
        tokio::select! {
            () = received(interrupts.as_mut()) => {}
            () = received(terminations.as_mut()) => {}
        }
    }

    async fn received(signals: Option<&mut Signal>) {
        match signals {
            Some(signals) => _ = signals.recv().await,
            None => std::future::pending().await,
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

    pub struct Hangups;

    impl Hangups {
        pub fn listen() -> Self {
            Self
        }

        pub async fn next(&mut self) {
            std::future::pending().await
        }
    }

    pub async fn termination_requested() {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn orphaned() {
        std::future::pending().await
    }
}
