//! What must not reach a terminal or another account, or take the server's memory.

use llm_batcher_tests::*;
use serde_json::json;

const ESCAPES: &str = "\x1b]0;owned\x07\u{9b}2J";

#[test]
fn escapes_in_a_columns_name_a_providers_error_or_an_answer_are_shown_as_text() {
    let rig = Rig::new(|request| match request.prompt.as_str() {
        "fine" => Reply::text(ESCAPES),
        _ => Reply::error(400, "invalid_request_error", &format!("No {ESCAPES}")),
    });
    let rig = rig.env("BATCHER_LOG", "info");
    rig.write("in.csv", format!("text,{ESCAPES}\nfine,1\nbad,2\n"));
    for command in [
        &["run", "in.csv", "--template", "{{ item.missing }}"][..],
        &["run", "in.csv", "--template", "{{ item.text }}", "--mode", "separate"],
        &["check"],
    ] {
        let output = rig.run(Program::Batcher, command);
        let shown = output.stdout + &output.stderr;
        assert!(
            shown.contains("owned") && !shown.contains(['\x1b', '\x07', '\u{9b}']),
            "{shown:?}"
        );
    }
    let again = rig.run_rows(&["in.csv", "--template", "{{ item.text }}", "--mode", "separate"]);
    assert_eq!(again.json_lines()[0]["answer"], ESCAPES);
}

#[test]
fn a_misspelt_section_stops_both_servers() {
    let rig = Rig::sound().config(json!({"compnies": {"acme": {"tokenEnv": "ACME"}}}));
    for program in Program::BOTH {
        let output = rig.run(program, &["serve", "--listen", "0"]).expect_code(2);
        assert_mentions(&output.stderr, &["compnies", "`companies`"]);
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs root or sudo, to connect as another account"]
fn without_tokens_another_account_is_refused_by_both_servers() {
    let as_nobody = |server: &Served, path: &str| {
        let script = format!(
            "exec 3<>/dev/tcp/{}; printf 'GET {path} HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n' >&3; cat <&3",
            server.address().replace(':', "/")
        );
        let switch = "if [ $(id -u) = 0 ]; then exec /sbin/runuser -u nobody -- \"$@\"; else exec sudo -n -u nobody \"$@\"; fi";
        let mut command = std::process::Command::new("sh");
        Run::start(command.current_dir("/").args(["-c", switch, "sh", "bash", "-c", &script]))
            .finish()
            .expect_code(0)
            .stdout
    };
    let rig = Rig::sound();
    let (batcher, dashboard) = (Served::start(&rig), Served::dashboard(&rig));
    for (server, path) in [(&batcher, "/v1/models"), (&dashboard, "/"), (&dashboard, "/metrics")] {
        assert_mentions(&as_nobody(server, path), &[" 403 ", "account", "tokenFile"]);
        server.get(path, None).with_status(200);
    }
    assert_mentions(&as_nobody(&batcher, "/health"), &[" 200 "]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_body_of_too_many_values_is_refused_unparsed_and_one_of_fewer_takes_memory_in_proportion() {
    let rig = Rig::sound();
    let (server, host) = (Served::start(&rig), rig.batcher());
    let values = |count: usize| format!("[{}0]", "0,".repeat(count - 1));
    let call = |count| {
        format!(
            r#"{{"model": "default", "messages": [{{"role": "user", "content": "a"}}], "x": {}}}"#,
            values(count)
        )
    };
    let tool = |items: &str| {
        format!(
            r#"{{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {{"name": "submit_prompts", "arguments": {{"template": "a", "items": {items}}}}}}}"#
        )
    };
    for (route, body) in [
        ("/v1/chat/completions", call(8_000_000)),
        ("/mcp", tool(&values(8_000_000))),
        ("/llm/batch", values(8_000_000)),
    ] {
        assert_mentions(
            &server.request(&format!("POST {route}"), &[], &body).refused(413),
            &["1000000 JSON values"],
        );
    }
    host.write_line(tool(&values(8_000_000)));
    assert_mentions(&host.reply(json!(7)).to_string(), &["1000000 JSON values"]);
    for items in
        [json!(values(8_000_000)), json!(vec![format!(r#"{{"a": {}}}"#, values(400_000)); 18])]
    {
        assert_mentions(
            &host.refusal("submit_prompts", json!({"template": "a", "items": items})),
            &["1000000 JSON values"],
        );
    }
    assert!(usage::peak_memory(server.pid()) < 150.0, "{} MB", usage::peak_memory(server.pid()));

    server.request("POST /v1/chat/completions", &[], &call(990_000)).with_status(200);
    assert!(usage::peak_memory(server.pid()) < 400.0, "{} MB", usage::peak_memory(server.pid()));
}
