//! The official MCP clients, and the vendors' SDKs, against the built programs. Run `tests/clients/install.sh` once, then
//! `cargo test --workspace --features outside-clients --test clients`.

#[cfg(unix)]
mod bundle;
#[cfg(unix)]
mod coding_agents;
mod conformance;
mod dashboard;
#[cfg(unix)]
mod jobs;
mod sdks;

use std::path::{Path, PathBuf};
use std::process::Command;

use llm_batcher_tests::*;
use serde_json::Value;

/// The last revision that opens with `initialize`.
const HANDSHAKE: &str = "2025-11-25";
const PYTHON: &str = ".venv/bin/python";

fn here(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients").join(name);
    assert!(path.exists(), "{} is missing; run tests/clients/install.sh", path.display());
    path
}

/// `interpreter` running `script` in the rig's environment, with both programs on its `PATH`.
fn client(rig: &Rig, interpreter: impl AsRef<Path>, script: &str) -> Command {
    let batcher = rig.command(Program::Batcher);
    let inherited = std::env::var_os("PATH").unwrap();
    let programs = Program::Batcher.path().parent().unwrap().to_owned();
    let path = [programs].into_iter().chain(std::env::split_paths(&inherited));

    let mut command = Command::new(interpreter.as_ref());
    command.arg(here(script)).current_dir(rig.path("")).env_clear();
    command.envs(batcher.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("PATH", std::env::join_paths(path).unwrap());
    command
}

#[track_caller]
fn assert_does_the_main_job(interpreter: impl AsRef<Path>, script: &str, how: &str, era: &str) {
    let (rig, prompts) = (Rig::sound(), prompts("question", 6));
    let output = Run::start(client(&rig, interpreter, script).arg(how).args(&prompts)).finish();
    let seen = &output.expect_code(0).json_lines()[0];

    assert_eq!(seen["revision"], era);
    assert_answered(tasks(&seen["flushed"]), &prompts);
    assert_eq!(rig.provider.batch_sizes(), [6]);
    assert_eq!(seen["total"]["batched_prompts_total"], 6);
    assert_eq!(seen["total"]["requests_total"], 1);
    assert_eq!(seen["total"]["total_tokens"], rig.provider.tokens());
}

#[test]
fn the_python_client_does_the_main_job_in_both_eras() {
    assert_does_the_main_job(here(PYTHON), "main_job.py", "legacy", HANDSHAKE);
    assert_does_the_main_job(here(PYTHON), "main_job.py", "auto", STATELESS);
}

#[test]
fn the_typescript_clients_do_the_main_job_in_both_eras() {
    assert_does_the_main_job("node", "main_job.js", "sdk", HANDSHAKE);
    assert_does_the_main_job("node", "main_job.js", "client", STATELESS);
}

#[cfg(unix)]
#[test]
fn the_python_client_gets_a_killed_servers_task_from_another() {
    let (never, prompts) = (Gate::default(), prompts("question", 6));
    let rig = Rig::first(move |request| Reply::sound(request).behind(&never));
    let output = Run::start(client(&rig, here(PYTHON), "tasks.py").args(&prompts)).finish();
    assert_answered(tasks(&output.expect_code(0).json_lines()[0]), &prompts);
    assert_eq!(rig.provider.count(), 2);
}

#[test]
fn inspector_finds_nothing_in_either_servers_schemas() {
    let rig = Rig::sound();
    for program in Program::BOTH {
        let mut inspector = client(&rig, "node", "node_modules/.bin/mcp-inspector");
        inspector.args(["--cli", program.name(), "--method", "tools/list", "--strict"]);
        inspector.arg("-e").arg(format!("BATCHER_DATA_DIR={}", rig.path("data").display()));
        let output = Run::start(&mut inspector).finish().expect_code(0);

        // Warnings leave the exit code at 0.
        assert_eq!(output.stderr, "", "{}", program.name());
        let listed: Value = serde_json::from_str(&output.stdout).unwrap();
        assert!(listed["tools"][0].is_object(), "{listed}");
    }
}

#[test]
fn the_game_loops_characters_act_on_the_world_as_it_is_when_their_prompts_leave() {
    let rig = Rig::new(|request| {
        Reply::each(request, |prompt| match prompt.contains("wolf") {
            true => r#"{"action": "fight"}"#.into(),
            false => r#"{"action": "rest"}"#.into(),
        })
    });
    let mut game = client(&rig, here(PYTHON), "../../examples/game_loop.py");
    let output = Run::start(&mut game).finish().expect_code(0);

    assert_mentions(&output.stdout, &["Ada: fight", "Brom: fight", "Cleo: fight"]);
    assert!(!output.stdout.contains("rest"), "{output:#?}");
}
