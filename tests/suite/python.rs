//! The wheel's Python package. `scripts/check-wheel.sh` installs it, and runs these.

use std::path::Path;

use llm_batcher_tests::*;
use serde_json::json;

/// Runs `script` of `tests/python` in the environment that holds the programs.
fn run(rig: &Rig, script: &str) {
    let python = Program::Batcher.path().with_file_name("python");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("python").join(script);
    Run::start(rig.command_at(&python).arg(script)).finish().expect_code(0);
}

#[test]
#[ignore = "needs the wheel"]
fn frames_and_lists_come_back_with_their_answers() {
    let rig = Rig::new(|request| match request.system.contains("JSON Schema") {
        _ if request.prompt.contains("Refuse") => {
            Reply::error(400, "content_filter", "Not this one.")
        }
        true => Reply::each(request, |text| {
            json!({"size": text.len(), "due": "2026-03-01", "sure": null}).to_string()
        }),
        false => Reply::each(request, |text| {
            if text.contains("crash") { "bug" } else { "idea, or wish" }.into()
        }),
    });
    run(&rig, "frames.py");
}

#[test]
#[ignore = "needs the wheel"]
fn a_notebook_shows_progress_and_resumes_after_an_interrupt() {
    // The first request for the last rows is never answered.
    let (never, has_stalled) = (Gate::default(), Switch::default());
    let rig = Rig::new(move |request| {
        let stalls = request.prompt.contains("row 29") && !has_stalled.is_on();
        has_stalled.set(stalls || has_stalled.is_on());
        if stalls { Reply::sound(request).behind(&never) } else { Reply::sound(request) }
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    run(&rig, "notebook.py");
    assert_eq!(rig.provider.batch_sizes(), [10; 4]);
}
