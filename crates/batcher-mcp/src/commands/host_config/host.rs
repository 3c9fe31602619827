//! The hosts: where each keeps its servers, in what format, and how it hands them a key.

use serde_json::{Map, Value, json};

use super::Server;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Host {
    ClaudeDesktop,
    ClaudeCode,
    Cursor,
    Vscode,
    Codex,
}

impl Host {
    pub fn file(self) -> &'static str {
        match self {
            Self::ClaudeDesktop if cfg!(windows) => r"%APPDATA%\Claude\claude_desktop_config.json",
            Self::ClaudeDesktop if cfg!(target_os = "macos") => {
                "~/Library/Application Support/Claude/claude_desktop_config.json"
            }
            Self::ClaudeDesktop => "claude_desktop_config.json (Settings, Developer, Edit Config)",
            Self::ClaudeCode => ".mcp.json in your project, or ~/.claude.json for every project",
            Self::Cursor => {
                ".cursor/mcp.json in your project, or ~/.cursor/mcp.json for every project"
            }
            Self::Vscode => ".vscode/mcp.json in your workspace, or the mcp.json of your profile",
            Self::Codex => "~/.codex/config.toml",
        }
    }

    pub fn how_to_pass(self, key: &str) -> String {
        match self {
            Self::ClaudeDesktop => format!(
                "Claude Desktop does not see this shell's variables: paste your key as the value \
                 of {key}, or keep it in a file and name that as the provider's `apiKeyFile`."
            ),
            _ => format!(
                "The host passes on its own {key}, so set that where the host starts. One that is \
                 opened from an icon may not have it: then use the provider's `apiKeyFile`."
            ),
        }
    }

    pub fn configuration(self, servers: &[Server]) -> String {
        let (section, key): (_, fn(&str) -> String) = match self {
            // It substitutes nothing. To the batcher, a blank is a key that is not set.
            Self::ClaudeDesktop => ("mcpServers", |_| String::new()),
            // Without the empty default, an unset variable would arrive as its placeholder.
            Self::ClaudeCode => ("mcpServers", |name| format!("${{{name}:-}}")),
            Self::Cursor => ("mcpServers", |name| format!("${{env:{name}}}")),
            Self::Vscode => ("servers", |name| format!("${{env:{name}}}")),
            Self::Codex => return servers.iter().map(toml_table).collect::<Vec<_>>().join("\n\n"),
        };
        let entries = servers.iter().map(|server| (server.name.into(), self.entry(server, key)));
        format!("{:#}", json!({section: Map::from_iter(entries)}))
    }

    fn entry(self, server: &Server, key: fn(&str) -> String) -> Value {
        let mut entry =
            if self == Self::ClaudeDesktop { json!({}) } else { json!({"type": "stdio"}) };
        entry["command"] = json!(server.command);
        entry["args"] = json!(server.args);
        for (name, value) in &server.env {
            entry["env"][name] = json!(value);
        }
        for name in &server.keys {
            entry["env"][name] = json!(key(name));
        }
        entry
    }
}

fn toml_table(server: &Server) -> String {
    let mut lines = vec![
        format!("[mcp_servers.{}]", server.name),
        format!("command = {}", toml_string(&server.command)),
        format!("args = {}", toml_array(&server.args)),
    ];
    for (name, value) in &server.env {
        lines.push(format!("env.{name} = {}", toml_string(value)));
    }
    if !server.keys.is_empty() {
        lines.push(format!("env_vars = {}", toml_array(&server.keys)));
    }
    lines.join("\n")
}

fn toml_array<'a>(texts: impl IntoIterator<Item = &'a String>) -> String {
    let strings: Vec<String> = texts.into_iter().map(|text| toml_string(text)).collect();
    format!("[{}]", strings.join(", "))
}

/// TOML escapes what JSON does, in the same way, and DEL besides.
fn toml_string(text: &str) -> String {
    json!(text).to_string().replace('\x7f', r"\u007f")
}
