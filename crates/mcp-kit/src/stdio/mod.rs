//! MCP over stdio, guarded: rmcp's own transport drops a line that it cannot read, and the caller
//! then waits for ever.
//!
//! Stdin and stdout each get a plain thread. That works on pipes, sockets and files alike, keeps
//! large messages off the runtime, and cannot hold up the program's exit.

mod id;
mod lines;
mod message;
mod output;

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::service::serve_server_with_ct;
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub(crate) use self::lines::Line;
use self::lines::Lines;
pub(crate) use self::message::{Verdict, judge};
use self::output::Output;
use crate::{Server, Tools, process};

/// After the end of input, how long running calls may go on, and then how long they have to reply.
const TIME_TO_FINISH: Duration = Duration::from_millis(1200);
const TIME_TO_REPLY: Duration = Duration::from_millis(600);

const READ_AHEAD_BYTES: usize = 64 << 10;
const READ_AHEAD_MESSAGES: usize = 16;

/// How long to wait when a host has handed us a non-blocking descriptor that is not ready.
const NOT_READY_PAUSE: Duration = Duration::from_millis(5);

/// Serves `tools` until the host leaves, however it leaves.
pub async fn serve_stdio<T: Tools>(tools: Arc<T>, max_message_bytes: usize) {
    let stdin = BufReader::with_capacity(READ_AHEAD_BYTES, io::stdin());
    tokio::select! {
        // Signals first, so that they are caught before the host has any reply.
        biased;
        () = process::stop_requested() => {}
        () = process::orphaned() => {}
        result = serve(tools, Lines::new(stdin, max_message_bytes), io::stdout()) => {
            if let Err(error) = result {
                tracing::error!("cannot serve MCP: {error}; check the limit on threads");
            }
        }
    }
}

async fn serve<T: Tools>(
    tools: Arc<T>,
    lines: Lines<impl BufRead + Send + 'static>,
    stdout: impl Write + Send + 'static,
) -> io::Result<()> {
    let output = Output::start(stdout)?;
    let (messages, input) = mpsc::channel(READ_AHEAD_MESSAGES);
    let input_ended = CancellationToken::new();
    let (errors, reading) = (output.clone(), input_ended.clone().drop_guard());
    thread::Builder::new().name("stdin".into()).spawn(move || {
        read(lines, &messages, &errors);
        drop(reading);
    })?;

    // rmcp passes this on to every running call, and still sends their replies.
    let interrupt = CancellationToken::new();
    let _interrupt_on_leaving = interrupt.clone().drop_guard();
    let session = async {
        let transport = Guarded { input, output: output.clone() };
        // With stray responses kept from it, rmcp fails to start only if the host has left.
        if let Ok(server) = serve_server_with_ct(Server(tools), transport, interrupt.clone()).await
        {
            let _ = server.waiting().await;
        }
        let _ = output.written().await;
    };
    let patience = async {
        input_ended.cancelled().await;
        sleep(TIME_TO_FINISH).await;
        interrupt.cancel();
        sleep(TIME_TO_REPLY).await;
    };
    tokio::select! {
        () = session => {}
        () = patience => {}
        () = output.broken() => {}
    }
    Ok(())
}

/// Passes on the sound messages and answers the rest, until the input or the session ends.
fn read(
    lines: Lines<impl BufRead>,
    messages: &mpsc::Sender<ClientJsonRpcMessage>,
    errors: &Output,
) {
    for line in lines {
        let open = match judge(line) {
            Verdict::Pass(message) => messages.blocking_send(*message).is_ok(),
            Verdict::Ignore => true,
            // Waiting keeps a flood of bad lines from piling up its replies in memory.
            Verdict::Reject(rejection) => rejection.replies().all(|reply| {
                errors.send(&reply).is_ok() && errors.written().blocking_recv().is_ok()
            }),
        };
        if !open {
            return;
        }
    }
}

struct Guarded {
    input: mpsc::Receiver<ClientJsonRpcMessage>,
    output: Output,
}

impl Transport<RoleServer> for Guarded {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let queued = self.output.send(&message);
        // A call has one reply but any number of notifications, so those go at the host's pace.
        let paced = matches!(message, ServerJsonRpcMessage::Notification(_));
        let written = paced.then(|| self.output.written());
        async move {
            if let Some(written) = written {
                written.await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
            queued
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.input.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
