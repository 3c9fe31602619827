//! A proxy on loopback that stands for the network between one machine and the database.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::server_of;
use crate::ms;

/// What becomes of a connection when it commits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AtCommit {
    /// It ends before the server hears of that.
    CutBefore,
    /// The server commits, and the client never hears.
    CutAfter,
    /// The same, and the link stays down.
    DownAfter,
    /// The link freezes first, with the lock held.
    Freeze,
}

pub struct Link {
    pub url: String,
    address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    sockets: Vec<Arc<TcpStream>>,
    is_down: bool,
    is_frozen: bool,
    is_dropped: bool,
    /// With the text that the transaction must have sent.
    trap: Option<(Vec<u8>, AtCommit)>,
}

impl Link {
    /// A way to the database at `url`, whose round trips take `delay` longer.
    pub fn to(url: &str, delay: Duration) -> Self {
        let server = server_of(url).to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let link = Self { url: url.replace(&server, &address), address, state: Arc::default() };
        let state = Arc::clone(&link.state);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut now = state.lock().unwrap();
                if now.is_dropped {
                    return;
                }
                let Some(Ok(server)) = (!now.is_down).then(|| TcpStream::connect(&server)) else {
                    continue;
                };
                let [client, server] = [client, server].map(Arc::new);
                now.sockets.retain(|socket| Arc::strong_count(socket) > 1);
                now.sockets.extend([Arc::clone(&client), Arc::clone(&server)]);
                forward(Arc::clone(&client), Arc::clone(&server), Some(delay), &state);
                forward(server, client, None, &state);
            }
        });
        link
    }

    /// Ends every connection. New ones work.
    pub fn cut(&self) {
        self.state().cut();
    }

    /// Ends every connection, and new ones too.
    pub fn go_down(&self) {
        self.state().is_down = true;
        self.cut();
    }

    /// Passes nothing on, and closes nothing.
    pub fn freeze(&self) {
        self.state().is_frozen = true;
    }

    pub fn come_back(&self) {
        let mut state = self.state();
        (state.is_down, state.is_frozen) = (false, false);
    }

    /// Springs once, on the next transaction that sends `text` and commits.
    pub fn trap(&self, text: &str, what: AtCommit) {
        self.state().trap = Some((text.into(), what));
    }

    pub fn has_sprung(&self) -> bool {
        self.state().trap.is_none()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.come_back();
        self.go_down();
        self.state().is_dropped = true;
        _ = TcpStream::connect(&self.address);
    }
}

impl State {
    fn cut(&mut self) {
        self.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

/// What a client sends has a `delay`, and can spring the trap.
fn forward(
    from: Arc<TcpStream>,
    to: Arc<TcpStream>,
    delay: Option<Duration>,
    state: &Arc<Mutex<State>>,
) {
    to.set_nodelay(true).unwrap();
    let (source, (chunks, due)) = (Arc::clone(&from), mpsc::channel());
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = (&*source).read(&mut buffer) {
            _ = chunks
                .send((Instant::now() + delay.unwrap_or_default(), buffer[..length].to_vec()));
        }
    });
    let state = Arc::clone(state);
    thread::spawn(move || {
        let wait_for_thaw = || {
            while state.lock().unwrap().is_frozen {
                thread::sleep(ms(10));
            }
        };
        let mut is_armed = false;
        for (at, chunk) in due {
            thread::sleep(at.saturating_duration_since(Instant::now()));
            let holds = |text: &[u8]| chunk.windows(text.len()).any(|part| part == text);
            let mut now = state.lock().unwrap();
            is_armed |= delay.is_some() && now.trap.as_ref().is_some_and(|(text, _)| holds(text));
            let sprung = now.trap.take_if(|_| is_armed && holds(b"COMMIT\0")).map(|it| it.1);
            is_armed &= now.trap.is_some();
            now.is_frozen |= sprung == Some(AtCommit::Freeze);
            now.is_down |= sprung == Some(AtCommit::DownAfter);
            drop(now);
            wait_for_thaw();
            match sprung {
                Some(AtCommit::CutBefore) => break,
                Some(AtCommit::CutAfter | AtCommit::DownAfter) => {
                    _ = from.shutdown(Shutdown::Both);
                    _ = (&*to).write_all(&chunk);
                    thread::sleep(ms(200));
                    if sprung == Some(AtCommit::DownAfter) {
                        state.lock().unwrap().cut();
                    }
                }
                _ if (&*to).write_all(&chunk).is_err() => break,
                _ => {}
            }
        }
        wait_for_thaw();
        // Half, so that what is on its way the other way still arrives.
        _ = to.shutdown(Shutdown::Write);
    });
}
