//! Templates that would crash, fill or occupy a process. The server's memory is capped or
//! measured, and it must go on answering another company.

use std::process::Command;
use std::time::{Duration, Instant};

use llm_batcher_core::{Options, Outcome};
use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::http::{ACME, GLOBEX};

const CAP_MB: usize = 250;
const PROMPTLY: Duration = Duration::from_secs(4);

fn rig() -> Rig {
    Rig::sound().provider_config(json!({"maxConcurrent": 2}))
}

fn capped(rig: &Rig) -> Command {
    let script = format!("ulimit -d {} && exec \"$@\"", CAP_MB << 10);
    process::through_shell(&script, &rig.command(Program::Batcher))
}

/// A server for two companies with tokens.
fn team(rig: Rig) -> (Rig, Served) {
    let rig = crate::http::team(rig);
    let server = Served::start(&rig);
    (rig, server)
}

/// Nests a list 40,000 times, without `namespace()`.
fn deep() -> String {
    let step = format!("{{% set x = {}x{} %}}", "[".repeat(20), "]".repeat(20));
    format!("{{% set x = 1 %}}{}{{{{ x }}}}", step.repeat(2_000))
}

/// Hashes a list that shares its halves, which burns no fuel and takes centuries.
fn spin() -> String {
    let halves = "{% set x = [x, x] %}".repeat(60);
    format!("{{% set x = 1 %}}{halves}{{{{ {{x: 1, 2: 2}} | length }}}}")
}

/// `template` for an item that is `bad`, and otherwise the item's `text`.
fn if_bad(template: &str) -> String {
    format!("{{% if item.bad is defined %}}{template}{{% else %}}{{{{ item.text }}}}{{% endif %}}")
}

fn workers(parent: u32) -> Vec<u32> {
    let is_worker = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.contains("render-worker"))
    };
    process::children(parent).into_iter().filter(is_worker).collect()
}

/// Waits until `count` workers have used more time than any sound template does.
fn spinning(parent: u32, count: usize) -> Vec<u32> {
    eventually("the workers spin", || {
        let mut busy = workers(parent);
        busy.retain(|pid| usage::cpu(*pid) > ms(200));
        (busy.len() >= count).then_some(busy)
    })
}

#[track_caller]
fn assert_end_promptly(pids: &[u32]) {
    assert!(within(PROMPTLY, || !pids.iter().any(|pid| process::is_alive(*pid))));
}

#[track_caller]
fn assert_globex_is_served(server: &Served) {
    let (globex, start) = (server.session(GLOBEX), Instant::now());
    assert_answered(&[globex.call("submit_prompt", json!({"template": "{{ 1 + 1 }}"}))], &["2"]);
    assert!(start.elapsed() < PROMPTLY, "it took {:?}", start.elapsed());
}

#[test]
fn a_list_nested_without_end_fails_only_its_own_task() {
    let (_rig, server) = team(rig());
    let items = json!([{"text": "a"}, {"bad": 1}, {"text": "b"}, {"bad": 1}, {"text": "c"}]);
    let acme = server.session(ACME);
    let call = acme.start("submit_prompts", json!({"template": if_bad(&deep()), "items": items}));
    assert_globex_is_served(&server);

    let list = Session::finish(call);
    assert_eq!(column(tasks(&list), "status"), ["done", "failed", "done", "failed", "done"]);
    assert_mentions(assert_failed(&tasks(&list)[1], "render_failed"), &["stack", "less deeply"]);
    assert_globex_is_served(&server);
    assert!(usage::peak_memory(server.pid()) < CAP_MB as f64);
}

#[test]
fn cancelling_templates_that_spin_frees_their_cores_and_slots() {
    let (_rig, server) = team(rig());
    let acme = server.session(ACME);
    let submit = |n: u32| {
        let call = json!({"template": spin(), "system": n.to_string(), "group": "g"});
        acme.call("submit_prompt", call)
    };
    (0..5).for_each(|n| drop(submit(n)));
    acme.call("flush_group", json!({"group": "g", "wait_ms": 0}));
    let busy = spinning(server.pid(), 2);
    assert_eq!(workers(server.pid()).len(), 2);
    assert_globex_is_served(&server);
    assert!(usage::peak_memory(server.pid()) < CAP_MB as f64);

    acme.call("cancel_tasks", json!({"group": "g"}));
    assert_end_promptly(&busy);
    let in_flight = || acme.call("get_status", json!({}))["providers"][0]["in_flight"].take();
    assert!(within(PROMPTLY, || in_flight() == 0));
    assert_answered(&[acme.call("submit_prompt", json!({"template": "after"}))], &["after"]);
}

#[test]
fn a_template_that_spins_fails_long_before_the_providers_timeout() {
    let rig = rig();
    let host = Host::connect(&mut capped(&rig));
    let items = json!([{"bad": 1}, {"text": "a"}]);
    let list = host.call("submit_prompts", json!({"template": if_bad(&spin()), "items": items}));
    assert_mentions(assert_failed(&tasks(&list)[0], "render_failed"), &["5 s", "simplify"]);
    assert_answered(&tasks(&list)[1..], &["a"]);
}

#[test]
fn a_template_that_fills_the_memory_fails_alone() {
    let rig = rig().config(json!({"limits": {"templateFuel": 1_000_000_000}}));
    let host = Host::connect(&mut capped(&rig));
    let bomb = "{% set a = 'x' * 90000000 %}{% set b = a ~ a %}{{ (b ~ b) | length }}";
    let items = json!([{"bad": 1}, {"text": "a"}]);
    let list = host.call("submit_prompts", json!({"template": if_bad(bomb), "items": items}));
    assert_mentions(assert_failed(&tasks(&list)[0], "render_failed"), &["memory"]);
    assert_answered(&tasks(&list)[1..], &["a"]);
}

#[test]
fn the_checks_before_submission_survive_a_crash_and_name_its_row() {
    let rig = rig().config(json!({"roots": ["root"]}));
    rig.write("root/rows.jsonl", "{\"text\": \"a\"}\n{\"text\": \"crash\"}\n");
    let template = format!("{{% if item.text == 'crash' %}}{}{{% endif %}}.", deep());
    let host = Host::connect(&mut capped(&rig));
    let file = json!({"template": template, "items_file": "rows.jsonl"});
    assert_mentions(&host.refusal("submit_prompts", file), &["line 2", "stack"]);
    let items = json!([{"text": "a"}, {"text": "crash"}]);
    let dry = json!({"template": template, "items": items, "dry_run": true});
    assert_mentions(&host.refusal("submit_prompts", dry), &["task 2", "stack"]);

    rig.write("template.txt", template);
    let run = ["run", "root/rows.jsonl", "--template-file", "template.txt"];
    let output = rig.run(Program::Batcher, &run).expect_code(2);
    assert_mentions(&output.stderr, &["line 2", "stack"]);
    assert_eq!(rig.provider.count(), 0);
}

/// Sets a state value of a megabyte, and returns a job that has it in each of `count` prompts.
fn over_large_state(session: &Session<'_>, count: usize) -> Value {
    session.call("set_state", json!({"key": "big", "value": {"text": "word ".repeat(200_000)}}));
    json!({"template": "{{ item.n }} {{ state.big.text }}", "items": vec![json!({"n": 7}); count]})
}

#[test]
fn a_dry_run_does_not_hold_its_prompts() {
    let (_rig, server) = team(rig());
    let acme = server.session(ACME);
    let [small, large] = [5, 150].map(|count| {
        let mut job = over_large_state(&acme, count);
        job["dry_run"] = true.into();
        job
    });
    acme.call("submit_prompts", small);
    assert_globex_is_served(&server);
    let before = usage::peak_memory(server.pid());
    let call = acme.start("submit_prompts", large);
    spinning(server.pid(), 1);
    assert_globex_is_served(&server);

    let forecast = Session::finish(call);
    assert_eq!(forecast["tasks"], 150);
    assert!(forecast["prompt"].as_str().unwrap().starts_with("7 word word"));
    let growth = usage::peak_memory(server.pid()) - before;
    assert!(growth < 50.0, "150 MB of prompts took {growth} MB");
}

#[test]
fn a_request_holds_only_some_of_its_large_prompts_at_once() {
    let rig = Rig::sound().provider_config(json!({"maxConcurrent": 1, "contextTokens": 100_000}));
    let (rig, server) = team(rig.batching(json!({"maxTasks": 200})));
    let acme = server.session(ACME);
    let mut job = over_large_state(&acme, 90);
    job["template"] = "{{ state.big.text * item.n }}.".into();
    job["items"] = [vec![json!({"n": 1}); 90], vec![json!({"n": 0}); 2]].concat().into();
    job["max_tokens"] = 1.into();
    assert_globex_is_served(&server);
    let before = usage::peak_memory(server.pid());

    let list = acme.call("submit_prompts", job);
    assert_eq!(list["counts"], json!({"done": 2, "failed": 90}));
    assert_eq!(rig.provider.texts(), ["2", ".", "."]);
    let growth = usage::peak_memory(server.pid()) - before;
    assert!(growth < 60.0, "90 MB of prompts took {growth} MB");
}

#[test]
fn a_dry_run_of_a_template_forecasts_what_its_prompts_would_take() {
    let rig = rig();
    let host = rig.batcher();
    let texts: Vec<_> =
        (0..30).map(|n| "some </task> words "[n % 19..].repeat(n + 1) + "?").collect();
    let items: Vec<_> = texts.iter().map(|text| json!({"text": text})).collect();
    let templated = json!({"template": "{{ item.text }}", "items": items, "dry_run": true});
    assert_eq!(
        host.call("submit_prompts", templated),
        host.call("submit_prompts", json!({"prompts": texts, "dry_run": true}))
    );
}

#[test]
fn a_dry_run_ends_when_its_caller_hangs_up() {
    let (_rig, server) = team(rig());
    let acme = Session::open(&server, ACME, STATELESS);
    let job = json!({"template": spin(), "items": [{}], "dry_run": true});
    let call = acme.start("submit_prompts", job);
    let busy = spinning(server.pid(), 1);
    drop(call);
    assert_end_promptly(&busy);
}

#[test]
fn a_worker_has_no_keys_is_reused_and_may_be_killed() {
    let rig = rig().env("BATCHER_API_KEY", "made-up-key");
    let host = rig.batcher();
    let ask = || assert_answered(&[host.call("submit_prompt", json!({"template": "a"}))], &["a"]);
    ask();
    let first = workers(host.pid());
    ask();
    assert_eq!((first.len(), &first), (1, &workers(host.pid())));
    let environment = std::fs::read(format!("/proc/{}/environ", first[0])).unwrap_or_default();
    assert_eq!(String::from_utf8_lossy(&environment).replace("RAYON_NUM_THREADS=1\0", ""), "");

    process::signal(first[0], "KILL");
    ask();
    until("the idle worker ends", || workers(host.pid()).is_empty());
}

#[test]
fn a_prompt_whose_worker_is_killed_is_tried_once_more() {
    let rig = rig();
    let host = rig.batcher();
    let call = host.start("submit_prompt", json!({"template": spin()}));
    for _ in 0..2 {
        let busy = spinning(host.pid(), 1);
        process::signal(busy[0], "KILL");
        assert_end_promptly(&busy);
    }
    assert_mentions(assert_failed(&host.finish(call), "render_failed"), &["killed twice"]);
}

#[test]
fn a_worker_does_not_outlive_a_killed_server() {
    let rig = rig();
    let mut host = rig.batcher();
    host.start("submit_prompt", json!({"template": spin()}));
    let busy = spinning(host.pid(), 1);
    host.kill();
    assert_end_promptly(&busy);
}

#[test]
fn templates_are_rendered_after_the_program_has_been_replaced() {
    let rig = rig();
    let program = rig.path("batcher-mcp");
    // By another process, so that no child of this one inherits the file open for writing.
    let copied = Command::new("cp").arg(Program::Batcher.path()).arg(&program).status();
    assert!(copied.unwrap().success());
    let host = Host::connect(&mut rig.command_at(&program));
    std::fs::remove_file(&program).unwrap();
    rig.write("batcher-mcp", "something else");
    assert_answered(&[host.call("submit_prompt", json!({"template": "{{ 1 + 1 }}"}))], &["2"]);
}

#[test]
fn a_library_leaves_a_peers_template_to_the_programs() {
    let rig = rig();
    let mut host = rig.batcher();
    host.call("submit_prompt", json!({"template": deep(), "group": "g"}));
    host.kill();

    crate::library::with_batcher(&rig, async |batcher| {
        assert_eq!(batcher.flush(None, "g").await, Ok(1));
        let own = batcher.enqueue(Options::default(), || Ok("own".into())).await.unwrap();
        assert!(matches!(own.outcome().await, Ok(Outcome::Done(_))));
    });
    let list = rig.batcher().call("flush_group", json!({"group": "g"}));
    assert_mentions(assert_failed(&tasks(&list)[0], "render_failed"), &["stack"]);
}
