//! Reloading, rotating tokens and taking backups, while the server works.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use llm_batcher_tests::*;
use serde_json::{Value, json};

const OLD: &str = "old-token-4f1c";
const NEW: &str = "new-token-9b7e";

fn rig(rig: Rig) -> Rig {
    rig.write("acme.tokens", format!("\u{feff}# since May\r\n{OLD}\r\n\r\n"));
    rig.config(json!({"companies": {"acme": {"tokenFile": "acme.tokens"}}}))
}

/// Sends SIGHUP, and returns what the server says of it.
#[track_caller]
fn reload(server: &Served) -> String {
    let before = server.stderr().len();
    process::signal(server.pid(), "HUP");
    eventually("it has reloaded", || {
        Some(server.stderr()[before..].to_owned()).filter(|it| it.contains("reloaded"))
    })
}

fn call(server: &Served, token: &str, prompt: &str) -> Exchange {
    let body = json!({"model": "default", "messages": [{"role": "user", "content": prompt}]});
    server.request("POST /v1/chat/completions", &[("x-api-key", token)], &body.to_string())
}

#[test]
fn a_token_is_rotated_under_load_with_no_call_lost() {
    let rig = rig(Rig::sound());
    let server = &Served::start(&rig);
    let (has_moved, is_over, calls) =
        (&AtomicBool::new(false), &AtomicBool::new(false), &AtomicUsize::new(0));
    let more_calls = || {
        let before = calls.load(SeqCst);
        until("calls go on", || calls.load(SeqCst) > before + 30);
    };
    std::thread::scope(|scope| {
        let workers = [0; 3].map(|_| {
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    let prompt = calls.fetch_add(1, SeqCst).to_string();
                    let reply =
                        call(server, if has_moved.load(SeqCst) { NEW } else { OLD }, &prompt);
                    assert_eq!(
                        reply.with_status(200).json()["choices"][0]["message"]["content"],
                        answer_to(&prompt)
                    );
                }
            })
        });
        for tokens in [format!("{OLD}\n{NEW}"), NEW.into()] {
            more_calls();
            rig.write("acme.tokens", tokens);
            reload(server);
            has_moved.store(true, SeqCst);
        }
        more_calls();
        is_over.store(true, SeqCst);
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    });
    call(server, OLD, "a").refused(401);
    assert_eq!(rig.provider.count(), calls.load(SeqCst));
}

#[test]
fn a_broken_file_changes_nothing_in_either_server() {
    let rig = rig(Rig::sound());
    let (config, tokens) = (rig.read("config.json"), rig.read("acme.tokens"));
    let servers = [(Served::start(&rig), "/v1/models"), (Served::dashboard(&rig), "/metrics")];
    let mistakes = [
        ("config.json", "{", "JSON"),
        ("config.json", "{}", "anyone"),
        ("acme.tokens", "\n", "no token"),
        ("acme.tokens", "two words", "no header"),
    ];
    for (file, content, cause) in mistakes {
        rig.write(file, content);
        for (server, path) in &servers {
            assert_mentions(&reload(server), &["not reloaded", cause]);
            assert_eq!([Some(OLD), None].map(|token| server.get(path, token).status), [200, 401]);
        }
        rig.write("config.json", &config);
        rig.write("acme.tokens", &tokens);
    }
    rig.write("acme.tokens", NEW);
    reload(&servers[1].0);
    assert_eq!(
        [NEW, OLD].map(|token| servers[1].0.get("/metrics", Some(token)).status),
        [200, 401]
    );
}

#[test]
fn a_budget_is_raised_and_a_company_added_whose_token_no_template_can_read() {
    let rig = rig(Rig::sound())
        .config(json!({"companies": {"acme": {"dailyTokens": 0}}, "roots": ["."]}));
    let server = Served::start(&rig);
    let session = server.session(Some(OLD));
    let id = session.call("submit_prompts", json!({"prompts": prompts("q", 3)}))["job_id"].clone();
    assert_mentions(&crate::alerts::alert(&rig, "budget_spent"), &["dailyTokens", "SIGHUP"]);

    rig.write("acme/globex.tokens", NEW);
    let globex = json!({"tokenFile": "acme/globex.tokens"});
    let rig = rig.config(json!({"companies": {"acme": {"dailyTokens": 9_000}, "globex": globex}}));
    reload(&server);
    let stranger = server.session(Some(NEW));
    assert_eq!(stranger.call("list_jobs", json!({}))["jobs"], json!([]));
    for tool in ["list_jobs", "retry_job"] {
        assert_mentions(&stranger.refusal(tool, json!({"job_id": id})), &["not known"]);
    }
    assert_eq!(session.call("retry_job", json!({"job_id": id}))["counts"], json!({"done": 3}));
    assert_failed(
        &session.call("submit_prompt", json!({"template": "{{ file('globex.tokens') }}"})),
        "render_failed",
    );
    crate::alerts::report_when(&rig, "the budget is well", |it| {
        !it["alerts"].to_string().contains("budget")
    });
}

#[test]
fn backups_taken_under_load_restore_every_task_and_count_it_once() {
    const TASKS: usize = 600;
    let rig = rig(Rig::new(|request| Reply::sound(request).after(ms(10))));
    let rig = rig.on_sqlite().provider_config(json!({"maxConcurrent": 2}));
    let (server, prompts) = (Served::start(&rig), prompts("q", TASKS));
    let job = json!({"prompts": prompts, "mode": "separate", "wait_ms": 0});
    let id = server.session(Some(OLD)).call("submit_prompts", job)["job_id"].clone();
    for (backup, sent) in [("first", 60), ("second", 200)] {
        until("work is under way", || rig.provider.count() > sent);
        rig.run(Program::Batcher, &["backup", backup]).expect_code(0);
    }
    assert_mentions(
        &rig.run(Program::Batcher, &["backup", "first"]).expect_code(2).stderr,
        &["not an empty"],
    );
    drop(server);

    for backup in ["first", "second"] {
        std::fs::rename(rig.path("data"), rig.path(&format!("before {backup}"))).unwrap();
        std::fs::rename(rig.path(backup), rig.path("data")).unwrap();
        let mut batcher = rig.batcher();
        let list = batcher.call("get_results", json!({"job_id": id, "resume": true}));
        assert_answered(&batcher.all_tasks(&list), &prompts);
        batcher.close_stdin();
        batcher.exit_code();
        assert_eq!(rig.metrics(TASKS as u64)["total"]["task_count"], Value::from(TASKS));
        rig.run(Program::Batcher, &["check"]).expect_code(0);
    }
}
