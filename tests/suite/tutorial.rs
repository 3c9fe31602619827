//! The commands of the manual's tutorial, as they stand.

use std::path::Path;

use llm_batcher_tests::*;
use serde_json::json;

#[test]
fn its_commands_do_what_it_says() {
    // As the tutorial has it, refunds count as billing only once the instructions say so.
    let rig = Rig::new(|request| {
        Reply::each(request, |text| {
            let has = |words: &[&str]| words.iter().any(|word| text.to_lowercase().contains(word));
            let is_billing = has(&["charge", "invoice"])
                || has(&["refund"]) && request.system.contains("refund");
            if is_billing {
                "billing"
            } else if has(&["password", "sign in"]) {
                "login"
            } else {
                "delivery"
            }
            .into()
        })
    });
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for name in ["examples/may.xlsx", "examples/june.xlsx"] {
        rig.write(name, std::fs::read(repository.join(name)).unwrap());
    }
    let page = std::fs::read_to_string(repository.join("docs/tutorial.md")).unwrap();
    let blocks: Vec<(&str, &str)> =
        page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')).collect();
    let programs = Program::Batcher.path().parent().unwrap().display().to_string();
    let mut told = String::new();
    for (language, text) in &blocks {
        match *language {
            "sh" => {
                let mut shell = rig.command_at("/bin/sh".as_ref());
                told = Run::start(shell.env("PATH", &programs).args(["-ec", text]))
                    .finish()
                    .expect_code(0)
                    .stderr;
            }
            "toml" => assert_mentions(&rig.read("triage.toml"), &[text]),
            _ => assert_mentions(&told, &[text]),
        }
    }
    assert_eq!(crate::workbooks::load(&rig, "june-sorted.xlsx").len(), 41);
}
