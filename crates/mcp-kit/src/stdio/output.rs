//! Writes whole lines to the host, in order, from a thread of its own.

use std::io::{self, ErrorKind, Write};
use std::thread;

use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::NOT_READY_PAUSE;

/// Lines that wait together share a write, up to about this size.
const WRITE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Output(mpsc::UnboundedSender<Item>);

enum Item {
    Line(Vec<u8>),
    Receipt(oneshot::Sender<()>),
}

impl Output {
    pub fn start(stdout: impl Write + Send + 'static) -> io::Result<Self> {
        let (sender, queue) = mpsc::unbounded_channel();
        thread::Builder::new().name("stdout".into()).spawn(move || drain(queue, stdout))?;
        Ok(Self(sender))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.send(Item::Line(line)).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    /// Resolves once everything sent so far has been written, or fails if it never will be.
    pub fn written(&self) -> oneshot::Receiver<()> {
        let (receipt, written) = oneshot::channel();
        let _ = self.0.send(Item::Receipt(receipt));
        written
    }

    /// Resolves once a write has failed.
    pub async fn broken(&self) {
        self.0.closed().await;
    }
}

fn drain(mut queue: mpsc::UnboundedReceiver<Item>, mut stdout: impl Write) -> io::Result<()> {
    let mut pending = Vec::new();
    while let Some(item) = queue.blocking_recv() {
        match item {
            Item::Line(line) => {
                pending.extend(line);
                if queue.is_empty() || pending.len() >= WRITE_BYTES {
                    write(&mut stdout, &std::mem::take(&mut pending))?;
                }
            }
            Item::Receipt(receipt) => {
                write(&mut stdout, &std::mem::take(&mut pending))?;
                let _ = receipt.send(());
            }
        }
    }
    Ok(())
}

fn write(stdout: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match when_ready(|| stdout.write(bytes))? {
            0 => return Err(ErrorKind::WriteZero.into()),
            count => bytes = &bytes[count..],
        }
    }
    when_ready(|| stdout.flush())
}

fn when_ready<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(NOT_READY_PAUSE),
            result => return result,
        }
    }
}
