//! The Claude Desktop bundle: validated, packed, unpacked and filled in by the format's own tools.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::{client, here};

static UNPACKED: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("Claude Extensions");
    let (bundle, programs) = (folder.with_extension("mcpb"), Program::Batcher.path());
    _ = fs::remove_dir_all(&folder);
    succeed(
        Command::new(here("../../scripts/bundle.sh")).arg(programs.parent().unwrap()).arg(&bundle),
    );
    succeed(Command::new(here("node_modules/.bin/mcpb")).arg("unpack").args([&bundle, &folder]));
    // As some versions of Claude Desktop leave them.
    for file in fs::read_dir(folder.join("server")).unwrap() {
        fs::set_permissions(file.unwrap().path(), Permissions::from_mode(0o600)).unwrap();
    }
    folder
});

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// The bundle's server with these settings. The rig's provider stands in for Anthropic.
fn install(rig: &Rig, settings: Value) -> Host {
    let mut host = client(rig, "node", "bundle.js");
    let output = Run::start(host.arg(&*UNPACKED).arg(settings.to_string())).finish();
    let mut entry = output.expect_code(0).json_lines().remove(0);
    // Beneath the manifest's variables lie the user's, with a key that is for something else.
    let mut env = json!({"ANTHROPIC_BASE_URL": rig.provider.url(), "OPENAI_API_KEY": "other-key"});
    merge(&mut env, entry["env"].take());
    entry["env"] = env;
    Host::connect(rig.launch(&entry).env("BATCHER_DATA_DIR", rig.path("data")))
}

#[test]
fn with_a_key_a_model_and_a_folder_it_does_the_main_job() {
    let rig = Rig::sound();
    rig.write("my files/a.txt", "a file");
    let folder = rig.path("my files");
    let batcher =
        install(&rig, json!({"api_key": "sk-ant-made-up", "model": "claude-x", "folder": folder}));

    rig.assert_main_job(&batcher, &rig.monitor());
    let request = rig.provider.request(0);
    assert_eq!((request.wire, request.key()), (Wire::Anthropic, Some("sk-ant-made-up")));
    let job = json!({"files": "*.txt", "template": "{{ item.text }}"});
    assert_answered(tasks(&batcher.call("submit_prompts", job)), &["a file"]);
}

#[test]
fn another_server_gets_the_key_that_was_given_and_no_other() {
    for key in [None, Some("made-up-key")] {
        let rig = Rig::sound();
        let mut settings =
            json!({"model": "llama3.2", "base_url": rig.provider.url(), "folder": ""});
        merge(&mut settings, json!({"api_key": key}));
        rig.assert_main_job(&install(&rig, settings), &rig.monitor());
        assert_eq!(rig.provider.request(0).key(), key);
    }
}

#[test]
fn with_nothing_filled_in_it_starts_and_says_what_is_missing() {
    let batcher = install(&Rig::sound(), json!({}));
    assert_mentions(&batcher.request("tools/list", json!({})).to_string(), &["submit_prompts"]);
    let refusal = batcher.refusal("submit_prompt", json!({"prompt": "a"}));
    assert_mentions(&refusal, &["model", "extension's settings"]);
}

#[test]
fn a_key_that_is_another_vendors_is_sent_nowhere() {
    let rig = Rig::sound();
    for settings in [
        json!({"api_key": "sk-proj-made-up", "model": "claude-x"}),
        json!({"api_key": "sk-ant-made-up", "model": "llama3.2", "base_url": rig.provider.url()}),
    ] {
        let refusal = install(&rig, settings).refusal("submit_prompt", json!({"prompt": "a"}));
        assert_mentions(&refusal, &["change the key"]);
        assert!(!refusal.contains("made-up"), "{refusal}");
    }
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn the_key_is_the_one_setting_that_is_hidden() {
    let manifest = fs::read(UNPACKED.join("manifest.json")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    for (name, setting) in manifest["user_config"].as_object().unwrap() {
        assert_eq!(setting["sensitive"] == true, name == "api_key", "{name}");
    }
    assert_eq!(manifest["version"], env!("CARGO_PKG_VERSION"));
    assert!(UNPACKED.join(manifest["server"]["entry_point"].as_str().unwrap()).is_file());
}
