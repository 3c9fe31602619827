//! Every request that left is counted at the price that applies, and none leaves that could pass a cap or a budget.

mod calls;
mod mixed;
mod prices;
mod unanswered;

use std::net::TcpStream;

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// At $1 for a million tokens of input, and $5 of output.
fn priced(rig: Rig) -> Rig {
    rig.provider_config(json!({"price": {"input": 1, "output": 5}}))
}

fn listed(rig: Rig, model: &str) -> Rig {
    let kind = if model.starts_with("claude") { "anthropic" } else { "openai" };
    rig.provider_config(json!({"kind": kind, "model": model}))
}

fn with_budget(rig: Rig, usd: f64) -> Rig {
    rig.config(json!({"companies": {"default": {"dailyUsd": usd}}}))
}

/// Prose of about so many `tokens`, which starts with its `name`.
fn text(name: impl std::fmt::Display, tokens: usize) -> String {
    format!(
        "{name} {}",
        &"the parcel came late and the box was torn ".repeat(tokens / 10 + 1)[..4 * tokens]
    )
}

fn send(server: &Served, route: &str, content: impl Into<Value>, more: Value) -> TcpStream {
    let mut body =
        json!({"model": "default", "messages": [{"role": "user", "content": content.into()}]});
    merge(&mut body, more);
    server.send(&format!("POST /v1/{route}"), &[], &body.to_string())
}

fn chat(server: &Served, content: impl Into<Value>, more: Value) -> TcpStream {
    send(server, "chat/completions", content, more)
}

fn status(server: &Served) -> Value {
    server.session(None).call("get_status", json!({}))
}

fn spent(server: &Served) -> Value {
    status(server)["savings"]["estimated_cost_usd"].take()
}

fn in_flight(server: &Served) -> usize {
    status(server)["providers"][0]["in_flight"].as_u64().unwrap() as usize
}

/// What the sound model's replies to the provider's requests cost under [`priced`].
fn bill(rig: &Rig) -> f64 {
    let usage =
        |request: &std::sync::Arc<Request>| Reply::sound(request).usage_for(request).unwrap();
    rig.provider
        .requests()
        .iter()
        .map(usage)
        .map(|it| (it.input + 5 * it.output) as f64 / 1e6)
        .sum()
}
