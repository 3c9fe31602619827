//! `batcher-mcp serve --listen`: one batcher for a team.

mod budgets;
#[cfg(target_os = "linux")]
mod crowding;
#[cfg(unix)]
mod drain;
mod gateway;
mod guard;
mod isolation;
mod mcp;
#[cfg(unix)]
mod operating;
mod quotas;
mod v1;

use llm_batcher_tests::Rig;
use serde_json::{Value, json};

pub const ACME: Option<&str> = Some("acme-token-4f1c");
pub const GLOBEX: Option<&str> = Some("globex-token-9b7e");

/// `rig` with two companies that have tokens.
pub fn team(rig: Rig) -> Rig {
    let companies = json!({"acme": {"tokenEnv": "ACME"}, "globex": {"tokenEnv": "GLOBEX"}});
    rig.config(json!({"companies": companies}))
        .env("ACME", ACME.unwrap())
        .env("GLOBEX", GLOBEX.unwrap())
}

/// The `complete` or `error` event of an `llm-batch` request, which must be its only and its last.
#[track_caller]
fn ending<'a>(events: &'a [Value], id: &str) -> &'a Value {
    let own = events.iter().filter(|event| event["request_id"] == id);
    let ends: Vec<_> = own.skip_while(|event| event["type"] == "delta").collect();
    assert_eq!(ends.len(), 1, "{id}: {events:#?}");
    ends[0]
}
