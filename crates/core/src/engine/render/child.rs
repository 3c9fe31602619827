//! A worker as its parent holds it. Dropping it kills the process.

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use super::wire::{self, Frame, Kind};

/// The argument with which a program must call [`run_worker`](super::run_worker).
pub const WORKER_COMMAND: &str = "render-worker";
/// All that it inherits: what a program may need in order to load.
const INHERITED: [&str; 3] = ["SystemRoot", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"];
const TIME_TO_START: Duration = Duration::from_secs(30);
const TIME_TO_END: Duration = Duration::from_secs(2);

/// Why a worker is of no more use.
#[derive(Debug, Clone, PartialEq)]
pub enum Loss {
    Unstarted(String),
    OutOfTime,
    Crashed,
    /// From outside.
    Killed,
}

pub struct Child {
    process: tokio::process::Child,
    orders: ChildStdin,
    replies: BufReader<ChildStdout>,
    unsent: Vec<u8>,
    /// It has rendered before, and may have less memory left than a new one.
    pub is_used: bool,
}

impl Child {
    /// On Linux the worker ends with the thread that calls this.
    pub async fn start(program: &Path) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.arg(WORKER_COMMAND).env_clear().kill_on_drop(true);
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        // The reader of PDFs would start a thread for each core, all under one limit on memory.
        command.env("RAYON_NUM_THREADS", "1");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // Ctrl-C is for the parent, which may still want what is under way.
        #[cfg(unix)]
        command.arg0("batcher-mcp").process_group(0);
        let mut process = command.spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take().map(BufReader::new));
        let (orders, replies) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let mut child = Self { process, orders, replies, unsent: Vec::new(), is_used: false };
        match timeout(TIME_TO_START, wire::receive(&mut child.replies, 100)).await?? {
            (Kind::Ready, version) if version == wire::VERSION => Ok(child),
            _ => Err(io::Error::other("the program has been replaced by another version")),
        }
    }

    /// Adds a frame to those that the next [`Self::hear`] sends.
    pub fn tell(&mut self, kind: Kind, body: impl AsRef<[u8]>) {
        wire::put(&mut self.unsent, kind, body.as_ref());
    }

    pub async fn hear(&mut self, longest: usize) -> Result<Frame, Loss> {
        let exchange = async {
            self.orders.write_all(&std::mem::take(&mut self.unsent)).await?;
            wire::receive(&mut self.replies, longest).await
        };
        if let Ok(frame) = exchange.await {
            return Ok(frame);
        }
        Err(match timeout(TIME_TO_END, self.process.wait()).await {
            Ok(Ok(status)) => cause(status),
            _ => Loss::Crashed,
        })
    }
}

#[cfg(unix)]
fn cause(status: ExitStatus) -> Loss {
    use std::os::unix::process::ExitStatusExt;

    use rustix::process::Signal;

    match status.signal().and_then(Signal::from_named_raw) {
        Some(Signal::XCPU) => Loss::OutOfTime,
        Some(Signal::KILL | Signal::TERM | Signal::INT | Signal::HUP) => Loss::Killed,
        _ => Loss::Crashed,
    }
}

#[cfg(not(unix))]
fn cause(_: ExitStatus) -> Loss {
    Loss::Crashed
}
