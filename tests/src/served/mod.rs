//! A batcher that listens on loopback, and the clients of its routes.

mod exchange;
mod session;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

pub use self::exchange::Exchange;
pub use self::session::Session;
use crate::program::Owned;
use crate::{PATIENCE, Program, Rig};

/// `batcher-mcp serve --listen`, which is killed when dropped.
pub struct Served {
    child: Owned,
    address: String,
    stderr: Arc<Mutex<String>>,
}

impl Served {
    #[track_caller]
    pub fn start(rig: &Rig) -> Self {
        Self::spawn(&mut rig.command(Program::Batcher))
    }

    /// The monitor's `serve`.
    #[track_caller]
    pub fn dashboard(rig: &Rig) -> Self {
        Self::spawn(&mut rig.command(Program::Monitor))
    }

    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        command.args(["serve", "--listen", "127.0.0.1:0"]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = Owned(command.spawn().unwrap());
        let mut lines =
            BufReader::new(child.0.stderr.take().unwrap()).lines().map_while(Result::ok);

        let mut before = String::new();
        let address = lines.find_map(|line| {
            before += &format!("{line}\n");
            // In a log of JSON, a quote ends it.
            Some(line.split_once("listening on http://")?.1.split('"').next()?.to_owned())
        });
        let Some(address) = address else { panic!("the server did not start: {before}") };
        let stderr = Arc::new(Mutex::new(before));
        let log = Arc::clone(&stderr);
        std::thread::spawn(move || lines.for_each(|line| *log.lock().unwrap() += &(line + "\n")));
        Self { child, address, stderr }
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.exit_code()
    }

    /// Ends it as a crash would.
    pub fn kill(self) {
        drop(self);
    }

    /// A connection on which `bytes` have been written.
    pub fn write(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(bytes.as_ref()).unwrap();
        socket
    }

    /// Sends a request such as `GET /health`, without waiting for its reply. `headers` replace the
    /// usual ones of the same name.
    pub fn send(&self, what: &str, headers: &[(&str, &str)], body: &str) -> TcpStream {
        let length = body.len().to_string();
        let usual = [
            ("Host", self.address.as_str()),
            ("Connection", "close"),
            ("Accept", "application/json, text/event-stream"),
            ("Content-Type", "application/json"),
            ("Content-Length", &length),
        ];
        let kept = usual.iter().filter(|(name, _)| headers.iter().all(|(given, _)| given != name));
        let head: String =
            kept.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write(format!("{what} HTTP/1.1\r\n{head}\r\n{body}"))
    }

    #[track_caller]
    pub fn request(&self, what: &str, headers: &[(&str, &str)], body: &str) -> Exchange {
        Exchange::read(self.send(what, headers, body))
    }

    #[track_caller]
    pub fn get(&self, path: &str, token: Option<&str>) -> Exchange {
        let bearer = token.map(|token| format!("Bearer {token}"));
        let header = bearer.as_deref().map(|bearer| ("Authorization", bearer));
        self.request(&format!("GET {path}"), header.as_slice(), "")
    }

    /// Posts `prompts` to `/llm/batch`, each with itself as its ID.
    #[track_caller]
    pub fn batch(&self, token: Option<&str>, prompts: &[impl AsRef<str>]) -> Exchange {
        let request =
            |prompt: &str| json!({"request_id": prompt, "prompt": prompt, "stream": true});
        self.batch_of(token, prompts.iter().map(|prompt| request(prompt.as_ref())).collect())
    }

    #[track_caller]
    pub fn batch_of(&self, token: Option<&str>, requests: Value) -> Exchange {
        let bearer = token.map(|token| format!("Bearer {token}"));
        let header = bearer.as_deref().map(|bearer| ("Authorization", bearer));
        let body = json!({"batch_id": "b", "requests": requests}).to_string();
        self.request("POST /llm/batch", header.as_slice(), &body)
    }

    /// An MCP client of the last revision that has sessions.
    #[track_caller]
    pub fn session(&self, token: Option<&str>) -> Session<'_> {
        Session::open(self, token, "2025-11-25")
    }
}
