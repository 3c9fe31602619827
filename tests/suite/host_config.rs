//! `host-config`: what it prints is started as its host would start it.

use std::env::consts::EXE_SUFFIX;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const KEY: &str = "made-up-key-0123456789";
/// Each host, the section that holds its servers, and words from the name of its file.
const HOSTS: [(&str, &str, &str); 5] = [
    ("claude-desktop", "mcpServers", "claude_desktop_config.json"),
    ("claude-code", "mcpServers", ".mcp.json"),
    ("cursor", "mcpServers", ".cursor/mcp.json"),
    ("vscode", "servers", ".vscode/mcp.json"),
    ("codex", "mcp_servers", ".codex/config.toml"),
];

/// The servers that are printed for `host`, and what is said beside them.
#[track_caller]
fn printed(rig: &Rig, host: &str, flags: &[&str]) -> (Value, String) {
    let output =
        rig.run(Program::Batcher, &[&["host-config", host], flags].concat()).expect_code(0);
    assert!(!output.text().contains(KEY), "{output:#?}");
    let mut file: Value = match host {
        "codex" => toml::from_str(&output.stdout).expect(&output.stdout),
        _ => serde_json::from_str(&output.stdout).expect(&output.stdout),
    };
    let (_, section, name) = HOSTS.into_iter().find(|known| known.0 == host).unwrap();
    assert_mentions(&output.stderr, &[name]);
    (file[section].take(), output.stderr)
}

/// Puts the key where `host`, or its user, would.
#[track_caller]
fn hand_over_key(host: &str, batcher: &mut Value, variable: &str) {
    let (found, expected) = match host {
        "claude-desktop" => (&batcher["env"][variable], json!("")),
        "claude-code" => (&batcher["env"][variable], json!(format!("${{{variable}:-}}"))),
        "codex" => (&batcher["env_vars"], json!([variable])),
        _ => (&batcher["env"][variable], json!(format!("${{env:{variable}}}"))),
    };
    assert_eq!(*found, expected, "{host}");
    batcher["env"][variable] = json!(KEY);
}

#[track_caller]
fn assert_work(rig: &Rig, servers: &Value) -> Host {
    let start = |name: &str| Host::connect(&mut rig.launch(&servers[name]));
    let batcher = start("batcher");
    rig.assert_main_job(&batcher, &start("health-monitor"));
    batcher
}

#[test]
fn every_hosts_servers_do_the_main_job_from_relative_and_awkward_paths() {
    let folder = if cfg!(windows) { "Zoë's $files" } else { "Zoë's \"$files\"\\n\t\x7f 🗂" };
    let (config, data) = (format!("{folder}/config.json"), format!("{folder}/data"));
    for (host, ..) in HOSTS {
        let rig = Rig::sound()
            .on_sqlite()
            .provider_config(json!({"apiKeyEnv": "MY_KEY"}))
            .env("MY_KEY", KEY);
        rig.write(&config, rig.read("config.json"));
        rig.write(&format!("{folder}/rows.txt"), "a row\n");
        let flags = ["--config", &config, "--data-dir", &data, "--root", folder];
        let (mut servers, said) = printed(&rig, host, &flags);
        assert_mentions(&said, &["MY_KEY", "apiKeyFile", "config.json"]);
        assert_eq!(servers["health-monitor"].get("env"), None);
        assert!(!rig.path(&data).exists(), "printing made the data directory");

        hand_over_key(host, &mut servers["batcher"], "MY_KEY");
        let batcher = assert_work(&rig, &servers);
        assert_eq!(rig.provider.request(0).key(), Some(KEY));
        assert!(rig.path(&data).exists());
        let job = json!({"files": "*.txt", "template": "{{ item.text | trim }}"});
        assert_answered(tasks(&batcher.call("submit_prompts", job)), &["a row"]);
    }
}

#[test]
fn a_provider_that_the_shell_names_reaches_the_host_with_only_its_own_key() {
    for (host, ..) in HOSTS {
        let rig = Rig::sound()
            .on_sqlite()
            .config(json!({"providers": null}))
            .env("BATCHER_MODEL", "from-env");
        let url = rig.provider.url().to_owned();
        let rig = rig.env("OPENAI_BASE_URL", url).env("OPENAI_API_KEY", KEY);
        let rig = rig.env("ANTHROPIC_API_KEY", KEY);
        let (mut servers, said) = printed(&rig, host, &[]);
        assert!(!format!("{servers}{said}").contains("ANTHROPIC"), "{servers}{said}");

        hand_over_key(host, &mut servers["batcher"], "OPENAI_API_KEY");
        assert_work(&rig, &servers);
        let request = rig.provider.request(0);
        assert_eq!((&request.body["model"], request.key()), (&json!("from-env"), Some(KEY)));
    }
}

#[test]
fn a_key_in_a_file_needs_nothing_from_the_host() {
    let rig = Rig::sound().on_sqlite().provider_config(json!({"apiKeyFile": "key.txt"}));
    rig.write("key.txt", KEY);
    assert_work(&rig, &printed(&rig, "claude-desktop", &[]).0);
    assert_eq!(rig.provider.request(0).key(), Some(KEY));
}

#[test]
fn a_key_that_was_not_pasted_is_asked_for_and_nothing_is_sent() {
    let rig = Rig::sound().on_sqlite().provider_config(json!({"apiKeyEnv": "MY_KEY"}));
    let (servers, _) = printed(&rig, "claude-desktop", &[]);
    let batcher = Host::connect(&mut rig.launch(&servers["batcher"]));
    assert_mentions(&batcher.refusal("submit_prompt", json!({"prompt": "a"})), &["MY_KEY"]);
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn a_monitor_that_is_kept_elsewhere_is_named_to_the_batcher() {
    let elsewhere = format!("monitor{EXE_SUFFIX}");
    let rig = Rig::sound().on_sqlite().env("BATCHER_MONITOR", &elsewhere);
    let missing = rig.run(Program::Batcher, &["host-config", "cursor"]).expect_code(2);
    assert_mentions(&missing.stderr, &["health-monitor-mcp", "install"]);

    rig.write(&elsewhere, "");
    let (servers, _) = printed(&rig, "cursor", &[]);
    assert_eq!(servers["batcher"]["env"]["BATCHER_MONITOR"], servers["health-monitor"]["command"]);
}

#[test]
fn without_a_provider_it_says_how_to_name_one() {
    let rig =
        Rig::sound().on_sqlite().config(json!({"providers": null})).env("OPENAI_API_KEY", KEY);
    let (servers, said) = printed(&rig, "claude-code", &[]);
    assert_eq!(servers["batcher"].get("env"), None);
    assert_mentions(&said, &["BATCHER_MODEL", "providers"]);
}

#[test]
fn a_mistake_prints_no_configuration() {
    let rig = Rig::sound().on_sqlite().config(json!({"providers": null})).env("BATCHER_MODEL", "m");
    let url = format!("{}?key={KEY}", rig.provider.url());
    let rig = rig.env("OPENAI_BASE_URL", url);
    for (args, words) in [
        (&["host-config", "emacs"][..], &["claude-desktop", "codex"][..]),
        (&["host-config", "codex", "--root", "absent"], &["absent", "--root"]),
        (&["host-config", "codex"], &["OPENAI_BASE_URL", "baseUrl", "--config"]),
    ] {
        let output = rig.run(Program::Batcher, args).expect_code(2);
        assert_mentions(&output.stderr, words);
        assert!(output.stdout.is_empty() && !output.stderr.contains(KEY), "{output:#?}");
    }
}

#[test]
#[cfg(unix)]
fn claude_codes_hooks_write_to_the_same_data_directory_from_anywhere() {
    let (rig, dir) = (Rig::sound().on_sqlite(), "team's $data");
    let config = rig.run(Program::Batcher, &["host-config", "claude-code", "--data-dir", dir]);
    let hooks =
        rig.run(Program::Batcher, &["host-config", "claude-code", "--data-dir", dir, "--hooks"]);
    assert_mentions(&config.stderr, &[hooks.stdout.trim(), "settings.json"]);

    let hooks: Value = serde_json::from_str(&hooks.stdout).unwrap();
    let command = hooks["hooks"]["PostToolUse"][0]["hooks"][0]["command"].as_str().unwrap();
    rig.write(
        "payload",
        json!({"hook_event_name": "PostToolUse", "session_id": "s", "tool_name": "Read"})
            .to_string(),
    );
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", command]).env_clear().env("HOME", rig.path("elsewhere"));
    Run::reading(&mut shell, std::fs::File::open(rig.path("payload")).unwrap())
        .finish()
        .expect_code(0);
    let monitor = Host::connect(rig.command(Program::Monitor).args(["--data-dir", dir]));
    assert_eq!(monitor.call("get_timeline", json!({}))["items"][0]["tool"], "Read");
}
