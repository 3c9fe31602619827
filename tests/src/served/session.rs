//! An MCP client over Streamable HTTP.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use super::{Exchange, Served};
use crate::{STATELESS, merge};

pub struct Session<'a> {
    server: &'a Served,
    revision: &'a str,
    bearer: Option<String>,
    /// The stateless revision has none.
    pub id: Option<String>,
    /// What the server said of itself.
    pub description: Value,
    next_request: AtomicU64,
    capabilities: Value,
}

impl<'a> Session<'a> {
    #[track_caller]
    pub fn open(server: &'a Served, token: Option<&str>, revision: &'a str) -> Self {
        let bearer = token.map(|token| format!("Bearer {token}"));
        let description = Value::Null;
        let mut session = Self {
            server,
            revision,
            bearer,
            id: None,
            description,
            next_request: 1.into(),
            capabilities: json!({}),
        };
        if revision == STATELESS {
            session.description = Self::result(session.send("server/discover", json!({})));
            return session;
        }
        let hello =
            json!({"protocolVersion": revision, "capabilities": {}, "clientInfo": client()});
        let reply = Exchange::read(session.send("initialize", hello));
        session.id = reply.headers.get("mcp-session-id").cloned();
        session.description = reply.last().expect("a reply")["result"].take();
        session.notify("notifications/initialized", json!({}));
        session
    }

    pub fn taking_tasks(server: &'a Served, token: Option<&str>) -> Self {
        Self {
            capabilities: crate::host::task_capabilities(),
            ..Self::open(server, token, STATELESS)
        }
    }

    /// Calls a tool that must succeed, and returns its result object.
    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        Self::finish(self.start(tool, arguments))
    }

    /// Calls a tool that must refuse, and returns its message.
    #[track_caller]
    pub fn refusal(&self, tool: &str, arguments: Value) -> String {
        let result = Self::result(self.start(tool, arguments.clone()));
        assert_eq!(result["isError"], true, "{tool} accepted {arguments}: {result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }

    /// Calls a tool without waiting for it.
    pub fn start(&self, tool: &str, arguments: Value) -> TcpStream {
        let meta = json!({"progressToken": self.next_request.load(Ordering::Relaxed)});
        self.send("tools/call", json!({"name": tool, "arguments": arguments, "_meta": meta}))
    }

    #[track_caller]
    pub fn finish(call: TcpStream) -> Value {
        let mut result = Self::result(call);
        assert_ne!(result["isError"], true, "{result}");
        result["structuredContent"].take()
    }

    /// The result of a request that must have one.
    #[track_caller]
    pub fn result(request: TcpStream) -> Value {
        let mut reply = Exchange::read(request).with_status(200).last().expect("a reply");
        assert!(reply["result"].is_object(), "{reply}");
        reply["result"].take()
    }

    pub fn send(&self, method: &str, mut params: Value) -> TcpStream {
        if self.revision == STATELESS {
            let meta = json!({
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientInfo": client(),
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
            });
            merge(&mut params["_meta"], meta);
        }
        let id = self.next_request.fetch_add(1, Ordering::Relaxed);
        self.post(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))
    }

    #[track_caller]
    pub fn notify(&self, method: &str, params: Value) {
        let notification = json!({"jsonrpc": "2.0", "method": method, "params": params});
        assert_eq!(Exchange::read(self.post(notification)).status, 202);
    }

    fn post(&self, message: Value) -> TcpStream {
        let stateless =
            |value: &Value| value.as_str().filter(|_| self.revision == STATELESS).map(String::from);
        let name = stateless(&message["params"]["name"])
            .or_else(|| stateless(&message["params"]["taskId"]));
        let method = stateless(&message["method"]);
        let headers = [
            ("MCP-Protocol-Version", Some(self.revision)),
            ("Authorization", self.bearer.as_deref()),
            ("Mcp-Session-Id", self.id.as_deref()),
            ("Mcp-Method", method.as_deref()),
            ("Mcp-Name", name.as_deref()),
        ];
        let headers: Vec<_> =
            headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        self.server.send("POST /mcp", &headers, &message.to_string())
    }
}

fn client() -> Value {
    json!({"name": "test-client", "version": "1"})
}
