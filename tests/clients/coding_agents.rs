//! Codex and Claude Code, each with a tool call through `/v1`. They take 700 MB, so they are installed apart:
//! `npm install @openai/codex @anthropic-ai/claude-code`, and TEST_AGENTS names that `node_modules`.

use std::path::Path;
use std::process::{Command, Stdio};

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// A model that reads `note.txt` with this `tool`, and says whether it saw the note.
fn reading(tool: &'static str, arguments: Value) -> Rig {
    let rig = Rig::new(move |request| match request.body["messages"].to_string() {
        turns if turns.contains("the secret word") => Reply::text("I have read the note."),
        turns if turns.contains("tool_result") || turns.contains("tool_call_id") => {
            Reply::text(turns)
        }
        _ => Reply::model().then_tool(tool, arguments.clone()),
    });
    rig.write("note.txt", "the secret word");
    rig
}

fn agent(rig: &Rig, script: &str) -> Command {
    let mut command = rig.command_at(Path::new("node"));
    command
        .arg(Path::new(&std::env::var("TEST_AGENTS").unwrap()).join(script))
        .stdin(Stdio::null());
    command
}

#[test]
#[ignore = "needs TEST_AGENTS"]
fn codex_finishes_a_turn_at_a_provider_without_responses() {
    let rig = reading("exec_command", json!({"cmd": "cat note.txt"}))
        .provider_config(json!({"responsesApi": false}));
    let server = Served::start(&rig);
    let settings = "model = 'scripted'\nmodel_provider = 'batcher'\ncheck_for_update_on_startup = false\n\
        analytics.enabled = false\nfeatures.plugins = false\n[model_providers.batcher]\nname = 'batcher'";
    rig.write(".codex/config.toml", format!("{settings}\nbase_url = '{}/v1'", server.url()));
    let mut codex = agent(&rig, "@openai/codex/bin/codex.js");
    let output =
        Run::start(codex.args(["exec", "--skip-git-repo-check", "Read the note."])).finish();
    assert_mentions(&output.expect_code(0).stdout, &["I have read the note."]);
}

#[test]
#[ignore = "needs TEST_AGENTS"]
fn claude_code_finishes_a_turn() {
    let rig = reading("Read", json!({"file_path": "note.txt"}))
        .provider_config(json!({"kind": "anthropic"}));
    let server = Served::start(&rig);
    let mut claude = agent(&rig, "@anthropic-ai/claude-code/cli-wrapper.cjs");
    claude.env("ANTHROPIC_BASE_URL", server.url()).env("ANTHROPIC_API_KEY", "none");
    claude.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    let output =
        Run::start(claude.args(["--model", "scripted", "--print", "Read the note."])).finish();
    assert_mentions(&output.expect_code(0).stdout, &["I have read the note."]);
}
