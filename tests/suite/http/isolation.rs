//! With one company's token, nothing reaches another company's data.

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, GLOBEX, team};

#[test]
fn every_tool_that_takes_a_company_refuses_another() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let acme = server.session(ACME);
    let calls = json!({
        "submit_prompt": {"prompt": "hello"},
        "submit_prompts": {"template": "{{ item }} {{ state }}", "items": [{}], "dry_run": true},
        "flush_group": {"group": "g"},
        "get_results": {"group": "g"},
        "cancel_tasks": {"group": "g"},
        "list_jobs": {},
        "set_state": {"key": "k", "value": {}},
    });
    for tool in Session::result(acme.send("tools/list", json!({})))["tools"].as_array().unwrap() {
        if tool["inputSchema"]["properties"]["company"].is_null() {
            continue;
        }
        let name = tool["name"].as_str().unwrap();
        let mut arguments =
            calls.get(name).unwrap_or_else(|| panic!("add a call of {name}")).clone();
        for other in ["globex", "default", "ACME"] {
            arguments["company"] = other.into();
            assert_mentions(&acme.refusal(name, arguments.clone()), &["`company`", "`acme`"]);
        }
        for own in [json!("acme"), json!(""), Value::Null] {
            arguments["company"] = own;
            acme.call(name, arguments.clone());
        }
    }
    let companies = rig.metrics(3)["companies"].take();
    assert_eq!(column(companies.as_array().unwrap(), "company"), ["acme"]);
}

#[test]
fn another_companys_ids_and_cursors_are_as_unknown_as_made_up_ones() {
    let rig = team(Rig::sound()).batching(json!({"maxTasks": 1000}));
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    let submission = json!({"prompts": prompts("plan", 101), "group": "g", "max_tokens": 8});
    // A caller over stdio is trusted, and its cursors name no company.
    let mut trusted = submission.clone();
    trusted["company"] = "globex".into();
    let lists =
        [globex.call("submit_prompts", submission), rig.batcher().call("submit_prompts", trusted)];

    let made_up = acme.refusal("get_results", json!({"job_id": "NONE"}));
    for list in &lists {
        let (job, cursor) = (list["job_id"].as_str().unwrap(), &list["next_cursor"]);
        assert_eq!(
            acme.refusal("get_results", json!({"job_id": job})),
            made_up.replace("NONE", job)
        );
        for selection in [json!({"job_id": job}), json!({"ids": [format!("{job}-1")]})] {
            acme.refusal("get_results", selection.clone());
            acme.refusal("cancel_tasks", selection);
        }
        acme.refusal("get_results", json!({"cursor": cursor}));
        acme.refusal("get_results", json!({"cursor": cursor, "company": "acme", "resume": true}));
        assert_eq!(
            globex.call("get_results", json!({"cursor": cursor, "wait_ms": 0}))["pending"],
            101
        );
    }
    assert_eq!(acme.call("cancel_tasks", json!({"group": "g"}))["cancelled"], 0);
    assert_eq!(acme.call("flush_group", json!({"group": "g"}))["flushed"], 0);
    assert_eq!(acme.call("get_results", json!({"label": "1"}))["tasks"], json!([]));
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn equal_keys_groups_and_agents_stay_apart() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let companies = [("acme", server.session(ACME)), ("globex", server.session(GLOBEX))];
    for (name, session) in &companies {
        session.call("set_state", json!({"key": "plan", "value": {"of": name}}));
        session.call("set_state", json!({"key": format!("{name}_only"), "value": {}}));
        let template = "{{ state.plan.of }}: {{ state | join(' ') }}";
        let arguments = json!({"template": template, "group": "g", "idempotency_key": "same",
                               "agent": "a", "supersede": true});
        session.call("submit_prompt", arguments);
    }
    for (name, session) in &companies {
        let flushed = session.call("flush_group", json!({"group": "g"}));
        assert_answered(tasks(&flushed), &[format!("{name}: {name}_only plan")]);
    }
    assert_eq!(rig.provider.batch_sizes(), [1, 1]);
}

#[test]
fn status_and_schedules_show_only_the_callers_company() {
    let schedule = |company: &str| {
        json!({"id": format!("{company}-report"), "trigger": "cron", "schedule": "0 0 29 2 *",
               "prompt": format!("{company} figures"), "company": company})
    };
    let budget = json!({"dailyTokens": 1_000_000});
    let rig = team(Rig::sound()).config(json!({
        "companies": {"acme": budget, "globex": budget},
        "tasks": [schedule("acme"), schedule("globex")],
    }));
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    let report = globex.call("run_scheduled_task", json!({"id": "globex-report"}));
    assert_answered(&[report], &["globex figures"]);
    globex.call("submit_prompt", json!({"prompt": "later", "group": "globex-queue"}));

    let status = acme.call("get_status", json!({}));
    assert_mentions(&status.to_string(), &["acme-report"]);
    assert!(!status.to_string().contains("globex"), "{status:#}");
    assert_eq!((&status["pending"], &status["savings"]["total_tokens"]), (&json!(0), &json!(0)));
    assert_eq!(globex.call("get_status", json!({}))["pending"], 1);

    acme.refusal("run_scheduled_task", json!({"id": "globex-report"}));
    assert!(!acme.refusal("run_scheduled_task", json!({"id": "lobex-report"})).contains("globex"));
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn a_session_is_unknown_to_another_company() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let (mut acme, globex) = (server.session(ACME), server.session(GLOBEX));
    acme.id = globex.id.clone();
    assert_eq!(Exchange::read(acme.start("get_status", json!({}))).status, 404);

    let bearer = format!("Bearer {}", ACME.unwrap());
    let session = ("Mcp-Session-Id", globex.id.as_deref().unwrap());
    let headers = [("Authorization", bearer.as_str()), session, ("Last-Event-ID", "0/0")];
    for route in ["GET /mcp", "DELETE /mcp"] {
        assert_eq!(server.request(route, &headers, "").status, 404);
    }
    globex.call("get_status", json!({}));
}

fn with_files(rig: Rig) -> Rig {
    rig.write("root/acme/note.txt", "ours");
    rig.write("root/globex/note.txt", "theirs");
    rig.write("root/globex/plans/merger.txt", "theirs");
    rig.write("root/acme-labs/note.txt", "theirs");
    rig.write("root/top.txt", "theirs");
    #[cfg(unix)]
    std::os::unix::fs::symlink("../globex", rig.path("root/acme/link")).unwrap();
    team(rig).config(json!({"roots": ["root"]}))
}

fn file(path: &str) -> Value {
    json!({"template": "{{ file(vars.path) }}", "vars": {"path": path}})
}

#[test]
fn a_company_cannot_crash_the_server_with_a_value_that_holds_itself() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let template = "{% set n = namespace(x=1) %}{% set n.x = n %}{{ n }}";
    let task = server.session(ACME).call("submit_prompt", json!({"template": template}));
    assert_mentions(assert_failed(&task, "render_failed"), &["namespace"]);
}

#[test]
fn a_company_has_only_its_own_folder_of_each_root() {
    let rig = with_files(Rig::sound());
    let server = Served::start(&rig);
    let acme = server.session(ACME);
    let task = acme.call("submit_prompt", file("note.txt"));
    assert_answered(std::slice::from_ref(&task), &["ours"]);
    for source in
        [json!({"items_file": "note.txt"}), json!({"files": "**/*", "template": "{{ item.text }}"})]
    {
        assert_answered(tasks(&acme.call("submit_prompts", source)), &["ours"]);
    }
    acme.call("get_results", json!({"ids": [task["id"]], "output_file": "out.jsonl"}));
    assert_mentions(&rig.read("root/acme/out.jsonl"), &[&answer_to("ours")]);

    let absolute = |path| rig.path(path).canonicalize().unwrap().display().to_string();
    for path in [
        "../globex/note.txt",
        "../top.txt",
        "globex/note.txt",
        "link/note.txt",
        "../globex/plans/../../acme/note.txt",
        &absolute("root/globex/note.txt"),
        &absolute("root/acme-labs/note.txt"),
    ] {
        assert_failed(&acme.call("submit_prompt", file(path)), "render_failed");
        acme.refusal("submit_prompts", json!({"items_file": path}));
        acme.refusal("submit_prompts", json!({"files": path, "template": "{{ item.text }}"}));
        let mut dry_run = file(path);
        merge(&mut dry_run, json!({"items": [{}], "dry_run": true}));
        acme.refusal("submit_prompts", dry_run);
        let output_file = path.replace(".txt", ".jsonl");
        acme.refusal("get_results", json!({"ids": [task["id"]], "output_file": output_file}));
    }
    assert!(!rig.provider.texts().concat().contains("theirs"));
}

#[test]
fn a_peer_that_renders_the_task_keeps_to_the_same_folder() {
    let rig = with_files(Rig::sound());
    let server = Served::start(&rig);
    for path in ["note.txt", "globex/note.txt", "top.txt"] {
        let mut arguments = file(path);
        arguments["group"] = "g".into();
        server.session(ACME).call("submit_prompt", arguments);
    }
    drop(server);

    let peer = rig.batcher();
    let flushed = peer.call("flush_group", json!({"group": "g", "company": "acme"}));
    assert_answered(&tasks(&flushed)[..1], &["ours"]);
    assert_failed(&tasks(&flushed)[1], "render_failed");
    assert_failed(&tasks(&flushed)[2], "render_failed");
    // The peer's own caller is trusted with the whole root.
    assert_answered(&[peer.call("submit_prompt", file("top.txt"))], &["theirs"]);
}

#[test]
fn a_company_whose_name_is_a_path_has_no_folder() {
    for name in [".", "..", "globex/plans", "globex/"] {
        let company = json!({"companies": {name: {"tokenEnv": "ODD"}}});
        let rig = with_files(Rig::sound()).config(company).env("ODD", "odd-token");
        let server = Served::start(&rig);
        let everything = json!({"files": "**/*", "template": "{{ item.text }}"});
        server.session(Some("odd-token")).refusal("submit_prompts", everything);
    }
}

#[test]
fn one_companys_trouble_does_not_shrink_anothers_batches() {
    let rig =
        team(Rig::new(|request| match request.is_lone() || request.prompt.contains("plain") {
            true => Reply::sound(request),
            false => Reply::text("I would rather not use tags."),
        }));
    let server = Served::start(&rig);
    let (acme, globex) = (server.session(ACME), server.session(GLOBEX));
    globex.call("submit_prompts", json!({"prompts": prompts("tricky", 30)}));
    rig.provider.take_requests();

    let list = acme.call("submit_prompts", json!({"prompts": prompts("plain", 10)}));
    assert_eq!(rig.provider.batch_sizes(), [10]);
    assert!(list["warnings"].is_null(), "{list}");
}
