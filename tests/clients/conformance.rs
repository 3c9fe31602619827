//! The official conformance suite against `/mcp`. Its other scenarios need a server that has the
//! suite's own tools, prompts and resources.

use std::path::{Path, PathBuf};

use llm_batcher_tests::*;
use serde_json::Value;

use crate::{HANDSHAKE, client};

const SCENARIOS: [(&str, &[&str]); 7] = [
    ("server-initialize", &["2025-06-18", HANDSHAKE]),
    ("ping", &["2025-06-18", HANDSHAKE]),
    ("server-session-lifecycle", &["2025-03-26", "2025-06-18", HANDSHAKE]),
    ("tools-list", &["2025-06-18", HANDSHAKE, STATELESS]),
    ("server-sse-multiple-streams", &[HANDSHAKE, STATELESS]),
    ("dns-rebinding-protection", &[HANDSHAKE, STATELESS]),
    ("http-header-validation", &[STATELESS]),
];

/// The suite needs Node 22, which `install.sh` fetches if the one on `PATH` is older.
fn node() -> PathBuf {
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients/.node/bin/node");
    if fetched.exists() { fetched } else { "node".into() }
}

#[test]
fn the_generic_scenarios_pass_without_a_warning() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    for (scenario, revisions) in SCENARIOS {
        for revision in revisions {
            let results = rig.path(&format!("{scenario}-{revision}"));
            let mut suite = client(&rig, node(), "node_modules/.bin/conformance");
            suite.args(["server", "--url", &format!("{}/mcp", server.url())]);
            suite.args(["--scenario", scenario, "--spec-version", revision, "-o"]).arg(&results);
            Run::start(&mut suite).finish().expect_code(0);

            // Warnings and skipped checks leave the exit code at 0.
            let run = std::fs::read_dir(results).unwrap().next().unwrap().unwrap().path();
            let checks = std::fs::read(run.join("checks.json")).unwrap();
            let checks: Vec<Value> = serde_json::from_slice(&checks).unwrap();
            let mut statuses = column(&checks, "status");
            statuses.retain(|status| *status != "INFO");
            statuses.dedup();
            assert_eq!(statuses, ["SUCCESS"], "{scenario} at {revision}: {checks:#?}");
        }
    }
}
