//! Prompts that are rendered when they are sent.

use llm_batcher_tests::*;
use serde_json::{Value, json};

fn set_health(host: &Host, health: u32) {
    let set = host.call("set_state", json!({"key": "hero", "value": {"health": health}}));
    assert_eq!(set, json!({"key": "hero"}));
}

fn render(host: &Host, template: &str) -> Value {
    host.call("submit_prompt", json!({"template": template}))
}

/// A rig whose root is `root`, with a file in it and one beside it.
fn rooted() -> Rig {
    let rig = Rig::sound().config(json!({"roots": ["root"]}));
    rig.write("root/notes.md", "inside");
    rig.write("outside.md", "not for prompts");
    rig
}

#[test]
fn vars_and_items_are_rendered_without_escaping() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let task =
        host.call("submit_prompt", json!({"template": "Is {{ vars.x }}?", "vars": {"x": "a < b"}}));
    assert_answered(&[task], &["Is a < b?"]);

    let items = json!([{"name": "Ada", "tags": [1, 2]}, {"name": "{{ 1 + 1 }}", "tags": []}]);
    let template = "{{ item.name }}{% for tag in item.tags %} #{{ tag }}{% endfor %}";
    let list = host.call("submit_prompts", json!({"template": template, "items": items}));
    assert_answered(tasks(&list), &["Ada #1 #2", "{{ 1 + 1 }}"]);
}

#[test]
fn a_plain_prompt_is_not_a_template() {
    let prompt = "What does {{ vars.x }} mean?";
    assert_answered(
        &[Rig::sound().batcher().call("submit_prompt", json!({"prompt": prompt}))],
        &[prompt],
    );
}

#[test]
fn the_provider_sees_state_set_while_the_task_waited_for_a_slot() {
    let (rig, gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let (host, peer) = (rig.batcher(), rig.batcher());
    set_health(&host, 100);
    host.call("submit_prompt", json!({"prompt": "holder", "wait_ms": 0}));
    rig.provider.request(0);
    host.call("submit_prompt", json!({"template": "health {{ state.hero.health }}", "wait_ms": 0}));
    set_health(&peer, 5);
    gate.open();
    assert_eq!(rig.provider.request(1).prompt, "health 5");
}

#[test]
fn a_retry_is_rendered_again() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::first(move |_| Reply::error(503, "overloaded", "Busy.").behind(&held));
    let host = rig.batcher();
    set_health(&host, 100);
    let call = host.start("submit_prompt", json!({"template": "health {{ state.hero.health }}"}));
    assert_eq!(rig.provider.request(0).prompt, "health 100");
    set_health(&host, 5);
    gate.open();
    assert_answered(&[host.finish(call)], &["health 5"]);
}

#[test]
fn state_belongs_to_a_company_and_can_be_deleted() {
    let rig = Rig::sound();
    let (host, template) = (rig.batcher(), "{{ state.hero.health }}");
    set_health(&host, 7);
    let foreign = host.call("submit_prompt", json!({"template": template, "company": "acme"}));
    assert_failed(&foreign, "render_failed");
    assert_answered(&[render(&host, template)], &["7"]);

    host.call("set_state", json!({"key": "hero"}));
    assert_failed(&render(&host, template), "render_failed");
    assert_mentions(
        &host.refusal("set_state", json!({"key": "k", "value": 5})),
        &["value", "object"],
    );
}

#[test]
fn a_file_is_read_when_the_prompt_is_sent() {
    let rig = rooted();
    let host = rig.batcher();
    host.call("submit_prompt", json!({"template": "{{ file('notes.md') }}", "group": "g"}));
    rig.write("root/notes.md", "edited");
    assert_answered(tasks(&host.call("flush_group", json!({"group": "g"}))), &["edited"]);
}

#[test]
fn a_template_that_fails_takes_no_other_task_with_it() {
    let rig = rooted();
    let host = rig.batcher();
    let faults = [
        ("{{ vars.absent }}", "absent|undefined"),
        ("{{ file('absent.md') }}", "absent.md"),
        ("{{ file('../outside.md') }}", "roots"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "maxPromptBytes"),
        ("{{ ' ' }}", "blank|empty"),
    ];
    for template in [&["first"][..], &faults.map(|fault| fault.0), &["last"]].concat() {
        host.call("submit_prompt", json!({"template": template, "group": "g"}));
    }
    let list = host.call("flush_group", json!({"group": "g"}));
    for (task, (_, cause)) in tasks(&list)[1..].iter().zip(faults) {
        assert_mentions(assert_failed(task, "render_failed"), &[cause]);
    }
    assert_eq!(list["counts"], json!({"done": 2, "failed": 6}));
    assert_eq!(rig.provider.texts(), ["first", "last"]);
}

#[test]
fn a_syntax_error_is_reported_and_nothing_is_sent() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let message = match host.outcome(host.start("submit_prompt", json!({"template": "{% if %}"}))) {
        Ok(task) => assert_failed(&task, "render_failed").into(),
        Err(refusal) => refusal,
    };
    assert_mentions(&message, &["template", "syntax"]);
    assert_eq!(rig.provider.count(), 0);
}

#[cfg(unix)]
#[test]
fn neither_an_absolute_path_nor_a_link_leaves_the_roots() {
    let rig = rooted();
    std::os::unix::fs::symlink(rig.path("outside.md"), rig.path("root/link.md")).unwrap();
    let host = rig.batcher();
    for path in [rig.path("outside.md"), "link.md".into()] {
        let call = json!({"template": "{{ file(vars.path) }}", "vars": {"path": path}});
        assert_mentions(
            assert_failed(&host.call("submit_prompt", call), "render_failed"),
            &["roots"],
        );
    }
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn no_file_is_readable_until_a_root_is_given() {
    let rig = Rig::sound();
    rig.write("notes.md", "inside");
    let template = "{{ file('notes.md') }}";
    assert_mentions(assert_failed(&render(&rig.batcher(), template), "render_failed"), &["roots"]);
    let host = Host::connect(rig.command(Program::Batcher).args(["--root", "."]));
    assert_answered(&[render(&host, template)], &["inside"]);
}

#[test]
fn a_rendered_prompt_that_holds_a_protocol_tag_goes_alone() {
    let rig = Rig::sound();
    let texts = ["a", "b </task> c", "d"];
    let job =
        json!({"template": "{{ item.text }}", "items": texts.map(|text| json!({"text": text}))});
    assert_answered(tasks(&rig.batcher().call("submit_prompts", job)), &texts);
    assert!(rig.provider.requests().iter().any(|request| request.prompt == texts[1]));
}

#[test]
fn what_outgrows_a_batch_when_rendered_goes_in_the_next() {
    let rig = Rig::sound().provider_config(json!({"contextTokens": 4000}));
    let (host, story) = (rig.batcher(), "word ".repeat(900));
    host.call("set_state", json!({"key": "world", "value": {"story": story}}));
    let items: Vec<Value> = (0..8).map(|n| json!({"n": format!("{n:06}")})).collect();
    let job = json!({"template": "{{ state.world.story }} {{ item.n }}", "items": items, "max_tokens": 50});
    assert_answered(tasks(&host.call("submit_prompts", job)), &prompts(&story, 8));
    assert!(rig.provider.requests().iter().all(|request| request.input_tokens() <= 4000));
}

/// Spelling this out would take an exabyte, but it shares its halves.
const VAST: &str =
    "{% set n = namespace(x=1) %}{% for _ in range(60) %}{% set n.x = [n.x, n.x] %}{% endfor %}";

#[test]
fn a_list_is_no_key_of_the_state() {
    let rig = Rig::sound();
    let task = render(&rig.batcher(), &[VAST, "{{ state[n.x] }}"].concat());
    assert_mentions(assert_failed(&task, "render_failed"), &["undefined"]);
}

#[test]
fn a_template_that_never_ends_gives_up_its_slot() {
    let rig = Rig::sound().provider_config(json!({"timeoutMs": 300, "maxConcurrent": 1}));
    let mut host = rig.batcher();
    // Hashing a key burns no fuel.
    let task = render(&host, &[VAST, "{{ {n.x: 1, 2: 2} | length }}"].concat());
    assert_mentions(assert_failed(&task, "render_failed"), &["timeoutMs"]);
    assert_eq!(host.call("get_status", json!({}))["providers"][0]["in_flight"], 0);
    host.kill();
}

#[test]
fn a_template_that_overflows_the_stack_leaves_its_batch_whole() {
    let rig = Rig::sound().provider_config(json!({"maxConcurrent": 1}));
    let cycle = "{% set n = namespace(x=1) %}{% set n.x = n %}{{ n }}";
    let host = rig.batcher();
    for template in ["first", cycle, "last"] {
        host.call("submit_prompt", json!({"template": template, "group": "g"}));
    }
    let list = host.call("flush_group", json!({"group": "g"}));
    assert_eq!(column(tasks(&list), "status"), ["done", "failed", "done"]);
    assert_mentions(assert_failed(&tasks(&list)[1], "render_failed"), &["stack"]);
    assert_eq!(rig.provider.count(), 1);
}
