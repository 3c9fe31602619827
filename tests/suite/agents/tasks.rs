//! The protocol's Tasks extension.

use super::*;
use crate::http::{ACME, GLOBEX, team};

#[track_caller]
fn begin(host: &Host, tool: &str, arguments: Value) -> Value {
    let task = host.request("tools/call", json!({"name": tool, "arguments": arguments}));
    assert_eq!(
        (&task["resultType"], &task["status"]),
        (&json!("task"), &json!("working")),
        "{task}"
    );
    json!({"taskId": task["taskId"]})
}

#[track_caller]
fn end(host: &Host, id: &Value) -> Value {
    eventually("the task ends", || {
        Some(host.request("tasks/get", id.clone())).filter(|it| it["status"] != "working")
    })
}

#[test]
fn a_slow_job_becomes_a_task_that_another_process_finishes() {
    let ((rig, gate), prompts) = (Rig::gated(), prompts("question", 30));
    rig.write("work/rows.txt", prompts.join("\n"));
    let rig = rig.config(json!({"roots": ["work"]}));
    let start = || Host::taking_tasks(&mut rig.command(Program::Batcher));
    let mut first = start();
    let id = begin(
        &first,
        "submit_prompts",
        json!({"items_file": "rows.txt", "output_file": "out.csv"}),
    );
    assert_mentions(
        first.request("tasks/get", id.clone())["statusMessage"].as_str().unwrap(),
        &["0 of 30"],
    );
    first.kill();
    gate.open();

    let second = start();
    let ended = end(&second, &id);
    assert_eq!(ended["result"]["structuredContent"]["written"], 30, "{ended}");
    assert!(prompts.iter().all(|prompt| {
        rig.read("work/out.csv").contains(&format!("{prompt},{}", answer_to(prompt)))
    }));
    second.request("tasks/cancel", id.clone());
    assert_eq!(start().request("tasks/get", id.clone()), ended);
    assert_answered(tasks(&second.call("get_results", json!({"job_id": id["taskId"]}))), &prompts);
}

#[test]
fn a_process_with_other_roots_writes_the_file_where_it_was_asked_for_or_not_at_all() {
    let (rig, gate) = Rig::gated();
    rig.write("work/.keep", "");
    rig.write("other/.keep", "");
    let start = |roots: &[&str]| {
        let flags = roots.iter().flat_map(|root| ["--root", root]);
        Host::taking_tasks(rig.command(Program::Batcher).args(flags))
    };
    let first = start(&["work"]);
    let [a, b] = ["a.csv", "b.csv"].map(|file| {
        begin(&first, "submit_prompts", json!({"prompts": [file], "output_file": file}))
    });
    gate.open();

    assert_eq!(end(&start(&["other", "work"]), &a)["result"]["structuredContent"]["written"], 1);
    assert!(rig.read("work/a.csv").contains(&answer_to("a.csv")));
    let unwritten = end(&start(&["other"]), &b)["result"]["structuredContent"].take();
    assert_answered(tasks(&unwritten), &["b.csv"]);
    assert_mentions(&unwritten["warnings"].to_string(), &["b.csv", "get_results"]);
    assert!(!rig.path("other/a.csv").exists() && !rig.path("other/b.csv").exists());
}

#[test]
fn each_call_that_waits_ends_with_its_own_result_and_only_those_that_wait_long_become_tasks() {
    let (rig, gate) = Rig::gated();
    let (host, other) = (Host::taking_tasks(&mut rig.command(Program::Batcher)), rig.batcher());
    let waiting = other.start("submit_prompt", json!({"prompt": "plain"}));
    assert_eq!(
        host.call("submit_prompt", json!({"prompt": "grouped", "group": "g"}))["status"],
        "queued"
    );
    let job = host.call("submit_prompts", json!({"prompts": ["brief"], "wait_ms": 100}));
    let calls = [
        ("submit_prompt", json!({"prompt": "one"})),
        ("flush_group", json!({"group": "g"})),
        ("get_results", json!({"job_id": job["job_id"]})),
    ];
    let ids = calls
        .map(|(tool, arguments)| host.start(tool, arguments))
        .map(|call| json!({"taskId": host.reply(json!(call.0))["result"]["taskId"]}));
    gate.open();
    let [one, flushed, read] = ids.map(|id| end(&host, &id)["result"]["structuredContent"].take());
    assert_answered(
        &[one, tasks(&flushed)[0].clone(), tasks(&read)[0].clone(), other.finish(waiting)],
        &["one", "grouped", "brief", "plain"],
    );
    assert_eq!(flushed["flushed"], 1);
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "quick"}))], &["quick"]);
}

#[test]
fn cancelling_a_task_cancels_its_job_unless_it_only_reads() {
    let (rig, _gate) = Rig::gated();
    let host = Host::taking_tasks(&mut rig.command(Program::Batcher));
    let submitted = begin(&host, "submit_prompts", json!({"prompts": ["a", "b"]}));
    let job = json!({"job_id": submitted["taskId"], "wait_ms": 0});
    let read = begin(&host, "get_results", json!({"job_id": submitted["taskId"]}));
    for (id, counts) in [(read, json!({"running": 2})), (submitted, json!({"cancelled": 2}))] {
        host.request("tasks/cancel", id.clone());
        assert_eq!(host.request("tasks/get", id)["status"], "cancelled");
        assert_eq!(host.call("get_results", job.clone())["counts"], counts);
    }
}

#[test]
fn another_company_finds_no_such_task() {
    let (rig, _gate) = Rig::gated();
    let rig = team(rig);
    let server = Served::start(&rig);
    let [acme, globex] = [ACME, GLOBEX].map(|token| Session::taking_tasks(&server, token));
    let id = json!({"taskId": Session::result(acme.start("submit_prompt", json!({"prompt": "a"})))["taskId"]});
    for method in ["tasks/get", "tasks/cancel"] {
        let reply = Exchange::read(globex.send(method, id.clone())).text();
        assert_mentions(&reply, &["-32602", "no task has the ID"]);
    }
    assert_eq!(Session::result(acme.send("tasks/get", id))["status"], "working");
}

#[test]
fn polls_that_overlap_agree_and_a_call_for_another_file_has_a_task_of_its_own() {
    let (rig, gate) = Rig::gated();
    rig.write("work/rows.txt", prompts("question", 300).join("\n"));
    let rig = rig.config(json!({"roots": ["work"]}));
    let hosts = [(); 3].map(|()| Host::taking_tasks(&mut rig.command(Program::Batcher)));
    let ids = ["a.xlsx", "b.csv"].map(|file| {
        let job = json!({"items_file": "rows.txt", "idempotency_key": "k", "output_file": file});
        (file, begin(&hosts[0], "submit_prompts", job))
    });
    gate.open();
    hosts[0].call(
        "get_results",
        json!({"job_id": ids[0].1["taskId"], "status": "failed", "wait_ms": 3_000}),
    );
    for (file, id) in &ids {
        std::thread::scope(|scope| {
            for host in &hosts {
                scope.spawn(move || {
                    let result = end(host, id)["result"]["structuredContent"].take();
                    assert_eq!(result["written"], 300, "{result}");
                    assert!(result["output_file"].as_str().unwrap().ends_with(file));
                });
            }
        });
    }
}
