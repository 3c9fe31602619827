//! An MCP host over stdio. It writes raw JSON-RPC, so it shares no code with the servers.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::{Value, json};

use crate::program::Owned;
use crate::{PATIENCE, merge, within};

pub const REVISIONS: [&str; 5] =
    ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", STATELESS];

/// The revision that has no `initialize`, and names itself in every request.
pub const STATELESS: &str = "2026-07-28";

/// The ID of a request whose reply has not been collected. It is also the progress token.
#[derive(Debug, Clone, Copy)]
pub struct Call(pub u64);

/// Dropping a host ends its server, and fails the test if stdout held anything but JSON-RPC.
pub struct Host {
    child: Owned,
    stdin: Mutex<Option<ChildStdin>>,
    inbox: Arc<Inbox>,
    stderr: Arc<Mutex<String>>,
    readers: [JoinHandle<()>; 2],
    next_id: AtomicU64,
    stateless: bool,
    capabilities: Value,
}

#[derive(Default)]
struct Inbox {
    mail: Mutex<Mail>,
    changed: Condvar,
}

#[derive(Default)]
struct Mail {
    /// By the JSON text of their ID.
    replies: HashMap<String, Vec<Value>>,
    progress: HashMap<u64, Vec<Value>>,
    violations: Vec<String>,
    stalled: bool,
    closed: bool,
}

impl Host {
    /// Starts a server and greets it.
    #[track_caller]
    pub fn connect(command: &mut Command) -> Self {
        let mut host = Self::spawn(command);
        host.greet("2025-11-25");
        host
    }

    /// The same as a client that declares the Tasks extension.
    #[track_caller]
    pub fn taking_tasks(command: &mut Command) -> Self {
        let mut host = Self::spawn(command);
        host.capabilities = task_capabilities();
        host.greet(STATELESS);
        host
    }

    /// Starts a server and says nothing.
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (inbox, stderr) = (Arc::<Inbox>::default(), Arc::<Mutex<String>>::default());
        let (out, log) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (to_inbox, to_stderr) = (inbox.clone(), stderr.clone());
        let readers = [
            thread::spawn(move || to_inbox.fill(out)),
            thread::spawn(move || {
                for line in BufReader::new(log).lines().map_while(Result::ok) {
                    to_stderr.lock().unwrap().push_str(&(line + "\n"));
                }
            }),
        ];
        let stdin = Mutex::new(child.stdin.take());
        let child = Owned(child);
        Self {
            child,
            stdin,
            inbox,
            stderr,
            readers,
            next_id: 1.into(),
            stateless: false,
            capabilities: json!({}),
        }
    }

    /// Opens the conversation as `revision` prescribes, and returns the server's description.
    #[track_caller]
    pub fn greet(&mut self, revision: &str) -> Value {
        self.stateless = revision == STATELESS;
        if self.stateless {
            return self.request("server/discover", json!({}));
        }
        let hello =
            json!({"protocolVersion": revision, "capabilities": {}, "clientInfo": client()});
        let description = self.request("initialize", hello);
        self.notify("notifications/initialized", json!({}));
        description
    }

    /// Calls a tool that must succeed, and returns its result object.
    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        self.finish(self.start(tool, arguments))
    }

    /// Calls a tool that must refuse, and returns its message.
    #[track_caller]
    pub fn refusal(&self, tool: &str, arguments: Value) -> String {
        match self.outcome(self.start(tool, arguments.clone())) {
            Ok(result) => panic!("{tool} accepted {arguments}: {result}"),
            Err(message) => message,
        }
    }

    /// Calls a tool without waiting for it.
    pub fn start(&self, tool: &str, arguments: Value) -> Call {
        self.send("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    #[track_caller]
    pub fn finish(&self, call: Call) -> Value {
        match self.outcome(call) {
            Ok(result) => result,
            Err(message) => panic!("the call was refused: {message}"),
        }
    }

    /// A tool's result object, or the message of its refusal.
    #[track_caller]
    pub fn outcome(&self, call: Call) -> Result<Value, String> {
        let mut reply = self.reply(json!(call.0));
        let Some(text) = reply["result"]["content"][0]["text"].as_str() else {
            panic!("not a tool result: {reply}");
        };
        if reply["result"]["isError"] == true {
            return Err(text.into());
        }
        let as_text: Value = serde_json::from_str(text).expect(text);
        let structured = reply["result"]["structuredContent"].take();
        assert_eq!(as_text, structured, "the text and structuredContent differ");
        Ok(structured)
    }

    /// Task `number`, from 1, of the job that gave `list`.
    #[track_caller]
    pub fn task_of(&self, list: &Value, number: usize) -> Value {
        let id = format!("{}-{number}", list["job_id"].as_str().unwrap());
        crate::tasks(&self.call("get_results", json!({"ids": [id]})))[0].clone()
    }

    /// The tasks of `list` and of all its later pages.
    #[track_caller]
    pub fn all_tasks(&self, list: &Value) -> Vec<Value> {
        let mut tasks = crate::tasks(list).to_vec();
        let mut cursor = list["next_cursor"].clone();
        while !cursor.is_null() {
            let mut page = self.call("get_results", json!({"cursor": cursor, "wait_ms": 0}));
            tasks.extend_from_slice(crate::tasks(&page));
            cursor = page["next_cursor"].take();
        }
        tasks
    }

    /// Waits until the first provider's work is held up for a reason that holds `words`, and returns
    /// the status then. By that time the batcher has sent all that it is going to.
    #[track_caller]
    pub fn held_up_by(&self, words: &str) -> Value {
        crate::eventually(&format!("work waits for `{words}`"), || {
            let status = self.call("get_status", json!({}));
            let reason = status["providers"][0]["waiting_reason"].as_str()?;
            reason.contains(words).then_some(status)
        })
    }

    /// The parameters of the progress notifications that `call` has had since the last time.
    pub fn take_progress(&self, call: Call) -> Vec<Value> {
        self.inbox.lock().progress.remove(&call.0).unwrap_or_default()
    }

    /// The same, as the stream events in their messages.
    pub fn take_events(&self, call: Call) -> Vec<Value> {
        let parse = |progress: Value| {
            let message = progress["message"].as_str().expect("a message");
            serde_json::from_str(message).expect(message)
        };
        self.take_progress(call).into_iter().map(parse).collect()
    }

    /// Makes a request that must succeed, and returns its result.
    #[track_caller]
    pub fn request(&self, method: &str, params: Value) -> Value {
        let mut reply = self.reply(json!(self.send(method, params).0));
        assert!(reply["result"].is_object(), "{method}: {reply}");
        reply["result"].take()
    }

    pub fn send(&self, method: &str, mut params: Value) -> Call {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        if method == "tools/call" {
            params["_meta"] = json!({"progressToken": id});
        }
        if self.stateless {
            let meta = json!({
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientInfo": client(),
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
            });
            merge(&mut params["_meta"], meta);
        }
        let request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        self.write_line(request.to_string());
        Call(id)
    }

    pub fn notify(&self, method: &str, params: Value) {
        self.write_line(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string());
    }

    /// A server that has died is noticed by whoever waits for its reply.
    pub fn write_line(&self, line: impl Into<Vec<u8>>) {
        let mut line = line.into();
        line.push(b'\n');
        _ = self.stdin.lock().unwrap().as_mut().expect("stdin is open").write_all(&line);
    }

    /// Waits for the whole reply that bears `id`. `null` stands for none.
    #[track_caller]
    pub fn reply(&self, id: Value) -> Value {
        self.reply_among(&[id])
    }

    /// Waits for a reply that bears any of `ids`.
    #[track_caller]
    pub fn reply_among(&self, ids: &[Value]) -> Value {
        let keys: Vec<String> = ids.iter().map(Value::to_string).collect();
        let mut reply = None;
        drop(self.inbox.changed.wait_timeout_while(self.inbox.lock(), PATIENCE, |mail| {
            reply = keys.iter().find_map(|key| mail.take_reply(key));
            reply.is_none() && !mail.closed
        }));
        let Some(reply) = reply else { panic!("no reply with the ID {}", keys.join(" or ")) };
        reply
    }

    /// Stops reading the server's output, or goes on.
    pub fn stall(&self, stalled: bool) {
        self.inbox.lock().stalled = stalled;
        self.inbox.changed.notify_all();
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    pub fn close_stdin(&self) {
        self.stdin.lock().unwrap().take();
    }

    /// `kill -9`, with stdin left open.
    pub fn kill(&mut self) {
        _ = self.child.0.kill();
        self.child.exit_code();
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.exit_code()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stall(false);
        self.close_stdin();
        // The pipes close when the server and its monitor have gone, and the data can be deleted.
        within(Duration::from_secs(5), || self.readers.iter().all(JoinHandle::is_finished));
        if thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.pid(), self.stderr());
        } else {
            let violations = std::mem::take(&mut self.inbox.lock().violations);
            assert!(violations.is_empty(), "not JSON-RPC on stdout: {violations:#?}");
        }
    }
}

pub(crate) fn task_capabilities() -> Value {
    json!({"extensions": {"io.modelcontextprotocol/tasks": {}}})
}

fn client() -> Value {
    json!({"name": "test-host", "version": "1"})
}

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap()
    }

    fn fill(&self, stdout: impl Read) {
        let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
        // A killed server may leave half a line.
        while stdout.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
            let message = serde_json::from_slice(&line).unwrap_or_default();
            let mut mail = self.changed.wait_while(self.lock(), |mail| mail.stalled).unwrap();
            if !mail.file(message) {
                mail.violations.push(String::from_utf8_lossy(&line).into_owned());
            }
            self.changed.notify_all();
            line.clear();
        }
        self.lock().closed = true;
        self.changed.notify_all();
    }
}

impl Mail {
    /// Returns whether `message` is JSON-RPC.
    fn file(&mut self, mut message: Value) -> bool {
        let is_error = message["error"]["code"].is_i64() && message["error"]["message"].is_string();
        if message["jsonrpc"] != "2.0" {
            return false;
        } else if is_error != message.get("result").is_some() {
            self.replies.entry(message["id"].to_string()).or_default().push(message);
        } else if message["method"] == "notifications/progress" {
            let Some(token) = message["params"]["progressToken"].as_u64() else { return false };
            self.progress.entry(token).or_default().push(message["params"].take());
        } else {
            return message["method"].is_string();
        }
        true
    }

    fn take_reply(&mut self, key: &str) -> Option<Value> {
        let replies = self.replies.get_mut(key)?;
        let reply = replies.remove(0);
        if replies.is_empty() {
            self.replies.remove(key);
        }
        Some(reply)
    }
}
