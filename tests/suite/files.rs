//! One question of many files, and ways to read back only part of the answers.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const TEMPLATE: &str = "Does {{ item.path }} use unsafe code?\n{{ item.text }}";

fn rig() -> Rig {
    let judge = |text: &str| if text.contains("unsafe {") { "yes" } else { "no" }.into();
    Rig::new(move |request| Reply::each(request, judge)).config(json!({"roots": ["repo"]}))
}

fn ask(host: &Host, glob: &str) -> Value {
    host.call(
        "submit_prompts",
        json!({"files": glob, "template": TEMPLATE, "choices": ["yes", "no"]}),
    )
}

#[test]
fn a_question_of_800_files_costs_the_caller_little_more_than_the_matches() {
    let rig = rig().without_audit();
    let name = |number: usize| format!("src/m{}/f{number:03}.rs", number / 100);
    for number in 0..800 {
        let body = if number % 100 == 7 { "unsafe { x }" } else { "fn safe() {}" };
        rig.write(&format!("repo/{}", name(number)), body);
    }
    let host = rig.batcher();
    let job = ask(&host, "**/*.rs");
    let matches = host.call("get_results", json!({"job_id": job["job_id"], "answer": "yes"}));
    assert_eq!(matches["counts"], json!({"done": 800, "no": 792, "yes": 8}));
    let expected: Vec<String> = (7..800).step_by(100).map(name).collect();
    assert_eq!(column(tasks(&matches), "label"), expected);
    let characters = job.to_string().len() + matches.to_string().len();
    assert!(characters < 5_000, "{characters} characters");
    assert_eq!(rig.provider.count(), 80);
}

#[test]
fn hidden_ignored_binary_and_linked_files_are_never_sent() {
    let rig = rig();
    rig.write("repo/main.rs", "fn main() {}");
    rig.write("repo/.gitignore", "target/\n*.log\n!.env\n");
    rig.write("repo/sub/.gitignore", "local.rs\n");
    let private = [".env", ".git/config", "sub/.env.local", "target/a.rs", "a.log", "sub/local.rs"];
    private.iter().for_each(|name| rig.write(&format!("repo/{name}"), "PRIVATE"));
    rig.write("repo/app.exe", b"MZ\0\0PRIVATE");
    rig.write("outside/notes.rs", "PRIVATE");
    #[cfg(unix)]
    for (link, to) in [("out.rs", "outside/notes.rs"), ("out", "outside"), ("in.rs", "repo/.env")] {
        std::os::unix::fs::symlink(rig.path(to), rig.path("repo").join(link)).unwrap();
    }
    let host = rig.batcher();
    let job = ask(&host, "**/*");
    assert_eq!(column(tasks(&job), "label"), ["main.rs"]);
    assert_mentions(
        &job["warnings"].to_string(),
        &["app.exe", ".env", "a.log", "sub/local.rs", "and more"],
    );
    let outside = rig.path("outside/*").display().to_string();
    for glob in
        private.into_iter().chain([".*", "app.exe", "out/*", "in.rs", "../outside/*", &outside])
    {
        let refusal = host.refusal("submit_prompts", json!({"files": glob, "template": TEMPLATE}));
        assert_mentions(&refusal, &["`files`", "matches no file"]);
    }
    assert!(!rig.provider.texts().concat().contains("PRIVATE"));
}

#[test]
fn the_batchers_own_settings_are_never_sent() {
    let rig = rig().config(json!({"roots": ["."]}));
    rig.write("scheduler.json", r#"{"mcpServers": {"notes": {"env": {"TOKEN": "made-up"}}}}"#);
    rig.write("package.json", "{}");
    assert_eq!(column(tasks(&ask(&rig.batcher(), "*.json")), "label"), ["package.json"]);
}

#[test]
fn a_file_that_is_too_large_fails_alone_and_a_filter_finds_it() {
    let rig = rig().provider_config(json!({"contextTokens": 4_000, "maxOutputTokens": 500}));
    rig.write("repo/a.rs", "unsafe { x }");
    rig.write("repo/huge.rs", "let word = 1;\n".repeat(10_000));
    rig.write("repo/z.rs", "fn safe() {}");
    let host = rig.batcher();
    let arguments = json!({"files": "*.rs", "template": TEMPLATE, "dry_run": true});
    let forecast = host.call("submit_prompts", arguments);
    assert_eq!((&forecast["tasks"], &forecast["too_large"]), (&json!(3), &json!(1)));
    assert_eq!(rig.provider.count(), 0);

    let job = ask(&host, "*.rs");
    let labels = |mut filter: Value| {
        filter["job_id"] = job["job_id"].clone();
        column(tasks(&host.call("get_results", filter)), "label").join(" ")
    };
    assert_eq!(labels(json!({"status": "failed"})), "huge.rs");
    assert_eq!(labels(json!({"status": "done"})), "a.rs z.rs");
    assert_eq!(labels(json!({"status": "done", "answer": "NO"})), "z.rs");
    assert_eq!(labels(json!({"label": "a.rs"})), "a.rs");
}

#[test]
fn an_output_file_takes_the_filtered_tasks_and_never_overwrites_or_leaves_the_roots() {
    let rig = rig();
    rig.write("repo/a.rs", "unsafe { x }");
    rig.write("repo/b.rs", "fn safe() {}");
    let host = rig.batcher();
    let job = ask(&host, "*.rs")["job_id"].clone();
    let to = |file: &str| json!({"job_id": job, "answer": "yes", "output_file": file});

    let result = host.call("get_results", to("yes.jsonl"));
    assert!(result["written"] == 1 && tasks(&result).is_empty(), "{result}");
    let written: Value = serde_json::from_str(&rig.read("repo/yes.jsonl")).unwrap();
    assert_eq!(written["label"], "a.rs");
    host.call("get_results", to("yes.csv"));
    assert!(rig.read("repo/yes.csv").ends_with(",a.rs,yes,done,\r\n"));

    rig.write("repo/mine.csv", "precious");
    let mut refused = vec![("mine.csv", "exists"), ("../out.csv", "roots"), ("out.pdf", ".csv")];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(rig.path("out.csv"), rig.path("repo/link.csv")).unwrap();
        refused.push(("link.csv", "exists"));
    }
    for (file, word) in refused {
        assert_mentions(&host.refusal("get_results", to(file)), &["output_file", word]);
    }
    assert!(rig.read("repo/mine.csv") == "precious" && !rig.path("out.csv").exists());
}
