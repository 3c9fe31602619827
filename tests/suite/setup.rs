//! Configuration, keys, the data directory and `check`.

use llm_batcher_tests::*;
use serde_json::json;

fn assert_works(host: &Host) {
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "a"}))], &["a"]);
}

#[test]
fn a_bad_configuration_exits_2_and_names_the_file_the_key_and_the_remedy() {
    let rig = Rig::sound();
    for (text, words) in [
        (r#"{"batching": {"windowMS": 1}}"#, &["batching.windowMS", "`windowMs`"][..]),
        (r#"{"batching": {"maxTasks": 0}}"#, &["batching.maxTasks", "1 or more"]),
        (r#"{"groups": {"g": {"provider": "gone"}}}"#, &["groups.g.provider", "gone"]),
        ("{\n\"roots\": [] \"groups\": {}}", &["line 2"]),
    ] {
        rig.write("config.json", text);
        for (program, args) in
            [(Program::Batcher, &[][..]), (Program::Batcher, &["check"]), (Program::Monitor, &[])]
        {
            let output = rig.run(program, args).expect_code(2);
            assert_mentions(&output.stderr, &[&["config.json"], words].concat());
            assert_eq!(output.stdout, "");
        }
    }
    let missing = rig.run(Program::Batcher, &["--config", "absent.json"]).expect_code(2);
    assert_mentions(&missing.stderr, &["absent.json", "--config"]);
}

#[test]
fn a_file_shared_with_a_host_is_accepted() {
    let rig = Rig::sound();
    let provider = json!({"baseUrl": rig.provider.url(), "model": "scripted"});
    let text = format!(
        "\u{feff}// ours\n{{\"inputs\": [], \"providers\": {{\"default\": {provider},}},}}"
    );
    rig.write("config.json", text);
    assert_works(&rig.batcher());
}

#[test]
fn flags_come_before_or_after_the_subcommand_and_beat_the_environment() {
    let rig = Rig::sound();
    rig.write("other.json", rig.read("config.json"));
    rig.write("config.json", "not json");
    rig.write("in.txt", "a\n");
    rig.run(
        Program::Batcher,
        &["--config", "other.json", "run", "in.txt", "--data-dir", "elsewhere"],
    )
    .expect_code(0);
    assert!(rig.path("elsewhere").exists() && !rig.path("data").exists());
}

#[test]
fn without_a_provider_tools_are_listed_and_a_submission_says_what_to_add() {
    let rig = Rig::sound().config(json!({"providers": null}));
    let host = rig.batcher();
    assert_mentions(&host.request("tools/list", json!({})).to_string(), &["submit_prompts"]);
    let refusal = host.refusal("submit_prompt", json!({"prompt": "a"}));
    assert_mentions(&refusal, &["providers", "BATCHER_MODEL"]);
}

#[test]
fn the_environment_can_name_the_provider_and_unfilled_placeholders_mean_unset() {
    let rig = Rig::sound();
    let mut command = rig.command(Program::Batcher);
    command.env("BATCHER_CONFIG", "${user_config.config}").env("BATCHER_DATA_DIR", "");
    command.env("BATCHER_MODEL", "from-env").env("OPENAI_BASE_URL", rig.provider.url());
    assert_works(&Host::connect(command.env("OPENAI_API_KEY", "test-key")));
    let request = rig.provider.request(0);
    assert_eq!((&request.body["model"], request.key()), (&json!("from-env"), Some("test-key")));
}

#[test]
fn a_key_goes_only_where_it_was_meant_to() {
    let configured = Rig::sound().env("OPENAI_API_KEY", "test-key");
    assert_works(&configured.batcher());
    assert_eq!(configured.provider.request(0).key(), None);

    let rig = Rig::sound().config(json!({"providers": null})).env("ANTHROPIC_API_KEY", "test-key");
    let url = rig.provider.url().to_owned();
    let rig = rig.env("BATCHER_MODEL", "scripted").env("OPENAI_BASE_URL", url);
    assert_works(&rig.batcher());
    assert_eq!(rig.provider.request(0).key(), None);
}

#[test]
fn a_missing_key_is_named_and_nothing_is_sent() {
    for (setting, name) in [("apiKeyEnv", "ABSENT_KEY"), ("apiKeyFile", "absent.key")] {
        let rig = Rig::sound().provider_config(json!({setting: name}));
        assert_mentions(&rig.batcher().refusal("submit_prompt", json!({"prompt": "a"})), &[name]);
        assert_mentions(&rig.run(Program::Batcher, &["check"]).expect_code(1).text(), &[name]);
        assert_eq!(rig.provider.count(), 0);
    }
}

#[test]
fn check_tries_each_provider() {
    let rig = Rig::new(|request| match request.wire {
        Wire::Anthropic => Reply::error(401, "authentication_error", "invalid x-api-key"),
        _ => Reply::sound(request),
    });
    assert_mentions(&rig.run(Program::Batcher, &["check"]).expect_code(0).text(), &["default"]);
    assert_eq!(rig.provider.count(), 1);

    let second = json!({"kind": "anthropic", "baseUrl": rig.provider.url(), "model": "m"});
    let rig = rig.config(json!({"providers": {"second": second}}));
    let output = rig.run(Program::Batcher, &["check"]).expect_code(1);
    assert_mentions(&output.text(), &["default", "second", "401|key"]);
    assert_eq!(rig.provider.count(), 3);
}

#[test]
fn an_unusable_data_directory_gives_the_cause_and_the_remedy() {
    // Permissions do not stop root, but nobody can make a folder inside a file.
    let rig = Rig::sound().on_sqlite().env("BATCHER_DATA_DIR", "a-file/data");
    rig.write("a-file", "");
    rig.write("in.txt", "a\n");
    let words = ["a-file", "--data-dir"];
    assert_mentions(&rig.batcher().refusal("submit_prompt", json!({"prompt": "a"})), &words);
    assert_mentions(&rig.monitor().refusal("aggregate_company_metrics", json!({})), &words);

    let run = rig.run(Program::Batcher, &["run", "in.txt"]);
    assert!(matches!(run.code, Some(1 | 2)), "{run:?}");
    assert_mentions(&run.stderr, &words);
    assert_eq!(rig.provider.count(), 0);
}

#[cfg(unix)]
#[test]
fn a_full_data_directory_refuses_more_and_loses_nothing_acknowledged() {
    let rig = Rig::sound().on_sqlite().batching(json!({"maxTasks": 1000}));
    // With the signal ignored, a write past the limit fails as it would on a full disk.
    let script = r#"trap '' XFSZ; ulimit -f 2048; exec "$@""#;
    let host = Host::connect(&mut process::through_shell(script, &rig.command(Program::Batcher)));
    let mut accepted = Vec::new();
    let refusal = prompts(&"word ".repeat(1000), 900).into_iter().find_map(|prompt| {
        let call = host.start("submit_prompt", json!({"prompt": prompt, "group": "g"}));
        host.outcome(call).map(|_| accepted.push(prompt)).err()
    });
    assert_mentions(&refusal.expect("the limit is reached"), &["data directory", "space"]);
    assert!(!accepted.is_empty());
    host.request("ping", json!({}));
    drop(host);

    let host = rig.batcher();
    host.call("flush_group", json!({"group": "g"}));
    assert_answered(&host.all_tasks(&host.call("get_results", json!({"group": "g"}))), &accepted);
}

#[cfg(unix)]
#[test]
fn data_files_are_private_and_hold_no_key() {
    use std::os::unix::fs::PermissionsExt;

    const KEY: &str = "made-up-key-0123456789";
    let rig = Rig::sound().provider_config(json!({"apiKeyEnv": "KEY"})).env("KEY", KEY);
    let host = rig.batcher();
    assert_works(&host);
    rig.metrics(1);
    for entry in std::fs::read_dir(rig.path("data")).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{entry:?}");
        let bytes = std::fs::read(entry.path()).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(KEY), "{entry:?}");
    }
}
