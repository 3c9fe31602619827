//! Every documented limit, tried just past its value by a program whose memory is capped.
//!
//! Limits have their default values here, except where filling one would take a debug build long.
//! Those of the HTTP servers are in `http/guard.rs`.

use std::process::Command;

use llm_batcher_tests::*;
use serde_json::{Value, json};

const MIB: usize = 1 << 20;
/// Less than `maxFileBytes`, so that a file has to be refused unread. Unused stack counts too.
const CAP: usize = 250 * MIB;

fn capped(rig: &Rig, program: Program) -> Command {
    capped_at(CAP, rig, program)
}

fn capped_at(bytes: usize, rig: &Rig, program: Program) -> Command {
    let mut command = rig.command(program);
    // Otherwise the stacks would grow with the number of cores.
    command.env("TOKIO_WORKER_THREADS", "2");
    process::through_shell(&format!("ulimit -d {} && exec \"$@\"", bytes >> 10), &command)
}

fn rig() -> Rig {
    let rig = Rig::sound().config(json!({"roots": ["root"]}));
    rig.write("root/small.txt", "small");
    rig
}

/// Tries `excess` on a capped batcher, which must go on working afterwards.
fn survives(rig: &Rig, excess: impl FnOnce(&Host)) {
    let host = Host::connect(&mut capped(rig, Program::Batcher));
    excess(&host);
    assert_answered(&[host.call("submit_prompt", json!({"prompt": "after"}))], &["after"]);
}

/// A submission that is accepted, and not sent.
fn held(mut arguments: Value) -> Value {
    merge(&mut arguments, json!({"group": "held"}));
    arguments
}

#[track_caller]
fn assert_render_fails(host: &Host, template: &str, words: &[&str]) {
    let task = host.call("submit_prompt", json!({"template": template}));
    assert_mentions(assert_failed(&task, "render_failed"), words);
}

#[test]
fn max_message_bytes() {
    let rig = rig();
    for program in Program::BOTH {
        let host = Host::connect(&mut capped(&rig, program));
        let ping = |bytes: usize| {
            let start = r#"{"jsonrpc": "2.0", "id": "long", "method": "ping""#;
            host.write_line([start, &" ".repeat(bytes - start.len() - 1), "}"].concat());
            host.reply(json!("long"))
        };
        assert_mentions(&ping(16 * MIB + 1)["error"].to_string(), &["limits.maxMessageBytes"]);
        assert_eq!(ping(16 * MIB)["result"], json!({}));
    }
}

#[test]
fn max_prompt_bytes() {
    let (rig, over) = (rig(), "x".repeat(4 * MIB + 1));
    rig.write("root/over.txt", &over);
    // One byte over, as JSON.
    let object = json!({"a": over[r#"{"a":""}"#.len()..]});
    survives(&rig, |host| {
        for (tool, argument, arguments) in [
            ("submit_prompt", "prompt", json!({"prompt": over})),
            ("submit_prompt", "system", json!({"prompt": "a", "system": over})),
            ("submit_prompt", "template", json!({"template": over})),
            ("submit_prompt", "vars", json!({"template": "a", "vars": object})),
            ("submit_prompts", "items", json!({"template": "a", "items": [object]})),
            ("set_state", "value", json!({"key": "k", "value": object})),
        ] {
            assert_mentions(&host.refusal(tool, arguments), &[argument, "limits.maxPromptBytes"]);
        }
        for template in ["{{ file('over.txt') }}", "{{ 'x' * 4194305 }}"] {
            assert_render_fails(host, template, &["limits.maxPromptBytes"]);
        }
        // At the limit it is the model's context that says no.
        assert_failed(&host.call("submit_prompt", json!({"prompt": over[1..]})), "too_large");
    });
}

#[test]
fn max_job_tasks() {
    let (rig, prompts) = (rig(), vec!["a"; 100_001]);
    rig.write("root/over.txt", prompts.join("\n"));
    survives(&rig, |host| {
        for job in [json!({"prompts": prompts}), json!({"items_file": "over.txt"})] {
            assert_mentions(&host.refusal("submit_prompts", job), &["limits.maxJobTasks"]);
        }
    });
    let run = Run::start(capped(&rig, Program::Batcher).args(["run", "root/over.txt"]));
    assert_mentions(&run.finish().expect_code(2).stderr, &["limits.maxJobTasks"]);
}

#[test]
fn max_job_tasks_in_a_file_that_holds_millions() {
    let rig = rig();
    rig.write("root/vast.txt", "a\n".repeat(5_000_000));
    rig.write("root/vast.csv", format!("prompt\n{}", "a\n".repeat(5_000_000)));
    rig.write("root/vast.jsonl", "{\"prompt\":\"a\"}\n".repeat(2_000_000));
    rig.write("root/vast.json", format!("[{}\"a\"]", "\"a\",".repeat(5_000_000)));
    survives(&rig, |host| {
        for file in ["vast.txt", "vast.csv", "vast.jsonl", "vast.json"] {
            let refusal = host.refusal("submit_prompts", json!({"items_file": file}));
            assert_mentions(&refusal, &["limits.maxJobTasks"]);
        }
    });
}

#[test]
fn max_waiting_tasks() {
    let rig = rig().config(json!({"limits": {"maxWaitingTasks": 500}}));
    survives(&rig.batching(json!({"maxTasks": 1_000})), |host| {
        let job = |count| held(json!({"prompts": prompts("question", count), "max_tokens": 1}));
        host.call("submit_prompts", job(200));
        assert_mentions(&host.refusal("submit_prompts", job(301)), &["limits.maxWaitingTasks"]);
        host.call("submit_prompts", job(300));
        assert_eq!(host.call("cancel_tasks", json!({"group": "held"}))["cancelled"], 500);
    });
}

#[test]
fn max_event_bytes() {
    let one_event: fn(&Request) -> Reply = |_| Reply::raw(["x".repeat(16 * MIB + 1)]);
    let many_events: fn(&Request) -> Reply = |_| {
        (0..16)
            .fold(Reply::text("x"), |reply, _| reply.then_text("x".repeat(MIB)))
            .then_pause(PATIENCE)
    };
    for script in [one_event, many_events] {
        survives(&Rig::first(script).batching(json!({"maxAttempts": 1})), |host| {
            let task = host.call("submit_prompt", json!({"prompt": "a"}));
            assert_mentions(assert_failed(&task, "provider_error"), &["limits.maxEventBytes"]);
        });
    }
}

#[test]
fn max_event_bytes_over_the_whole_answers_of_one_reply() {
    let rig = Rig::first(|request| {
        let complete = |task: &Task| {
            let text = "x".repeat(5_001);
            sse(&json!({"type": "complete", "request_id": task.id, "response": {"text": text}}))
        };
        Reply::raw(request.tasks[..2].iter().map(complete)).then_pause(PATIENCE)
    });
    let limits = json!({"limits": {"maxEventBytes": 10_000}, "batching": {"maxAttempts": 1}});
    survives(&rig.config(limits).provider_config(json!({"kind": "llm-batch"})), |host| {
        let list = host.call("submit_prompts", json!({"prompts": ["a", "b", "c"]}));
        let message = assert_failed(&tasks(&list)[2], "provider_error");
        assert_mentions(message, &["limits.maxEventBytes"]);
    });
}

#[test]
fn max_file_bytes() {
    let rig = rig();
    let file = std::fs::File::create(rig.path("root/over.csv")).unwrap();
    file.set_len(256 * MIB as u64 + 1).unwrap();
    survives(&rig, |host| {
        let refusal = host.refusal("submit_prompts", json!({"items_file": "over.csv"}));
        assert_mentions(&refusal, &["limits.maxFileBytes"]);
    });
    let run = Run::start(capped(&rig, Program::Batcher).args(["run", "root/over.csv"]));
    assert_mentions(&run.finish().expect_code(2).stderr, &["limits.maxFileBytes"]);
}

#[test]
fn max_file_bytes_in_a_small_file_that_spells_a_vast_table() {
    let rig = rig();
    rig.write("root/wide.csv", format!("prompt,{}\n{}", "n".repeat(MIB), "a\n".repeat(99_000)));
    // What is allowed has to fit before the refusal comes.
    let host = Host::connect(&mut capped_at(2 * CAP, &rig, Program::Batcher));
    let refusal = host.refusal("submit_prompts", json!({"items_file": "wide.csv"}));
    assert_mentions(&refusal, &["limits.maxFileBytes"]);
}

/// Fuel pays for bytes as well as for steps, 64 to one, and so bounds memory too.
#[test]
fn template_fuel() {
    survives(&rig(), |host| {
        for template in [
            "{% for a in range(1000) %}{% for b in range(1000) %}{% endfor %}{% endfor %}",
            "{{ ('x' * 64000001) | length }}",
            "{% set n = namespace(x='x') %}{% for _ in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
            "{% macro twice(x) %}{{ twice(x ~ x) }}{% endmacro %}{{ twice('x' * 999999) }}",
            "{{ 'a\nb' | indent(9999999999) }}",
        ] {
            assert_render_fails(host, template, &["limits.templateFuel"]);
        }
    });
}

#[test]
fn chains_in_a_template() {
    let elifs = |count, last: &str| {
        format!("{{% if 0 %}}{}{{% else %}}{last}{{% endif %}}", "{% elif 0 %}".repeat(count))
    };
    survives(&rig(), |host| {
        for link in ["+ 1", "not ", "- ", "[0]"] {
            let tag = |links| match link {
                "not " | "- " => format!("{{{{ {}1 }}}}", link.repeat(links)),
                _ => format!("{{{{ 'a'{} }}}}", link.repeat(links)),
            };
            assert_render_fails(host, &tag(301), &["300 names and operators"]);
            // The deepest that is allowed fits the stack, whether or not it makes sense.
            let deepest = elifs(100, &tag(if link == "[0]" { 150 } else { 300 }));
            let task = host.call("submit_prompt", json!({"template": deepest}));
            assert!(!task.to_string().contains("over "), "{task}");
        }
        assert_render_fails(host, &elifs(101, "a"), &["100 `elif`"]);
    });
}

#[test]
fn names() {
    let over = "n".repeat(1_001);
    survives(&rig(), |host| {
        for argument in ["company", "group", "label", "agent", "idempotency_key"] {
            let submission = |name: &str| json!({"prompt": "a", "wait_ms": 0, argument: name});
            let refusal = host.refusal("submit_prompt", submission(&over));
            assert_mentions(&refusal, &[argument, "1000 bytes"]);
            host.call("submit_prompt", submission(&over[1..]));
        }
        let refusal = host.refusal("set_state", json!({"key": over, "value": {}}));
        assert_mentions(&refusal, &["key", "1000 bytes"]);
    });
}

#[test]
fn ids() {
    survives(&rig(), |host| {
        let id = &host.call("submit_prompt", json!({"prompt": "a"}))["id"];
        for tool in ["get_results", "cancel_tasks"] {
            assert_mentions(&host.refusal(tool, json!({"ids": vec![id; 1_001]})), &["ids", "1000"]);
            host.call(tool, json!({"ids": vec![id; 1_000]}));
        }
    });
}

#[test]
fn choices() {
    let submission = |count, length: usize| {
        let choices: Vec<String> = (0..count).map(|n| format!("{n:0length$}")).collect();
        held(json!({"prompt": "a", "choices": choices}))
    };
    survives(&rig(), |host| {
        for over in [submission(201, 200), submission(200, 201)] {
            assert_mentions(&host.refusal("submit_prompt", over), &["choices", "200"]);
        }
        host.call("submit_prompt", submission(200, 200));
    });
}

#[test]
fn the_size_of_a_schema() {
    let submission = |bytes: usize| {
        let title = "x".repeat(bytes - r#"{"title":""}"#.len());
        held(json!({"prompt": "a", "schema": {"title": title}}))
    };
    survives(&rig(), |host| {
        assert_mentions(&host.refusal("submit_prompt", submission(50_001)), &["schema", "50000"]);
        host.call("submit_prompt", submission(50_000));
    });
}

#[test]
fn the_depth_of_json() {
    // As text, which gets deeper than a message can.
    let nested = |levels| format!("{}true{}", r#"{"items":"#.repeat(levels), "}".repeat(levels));
    survives(&rig(), |host| {
        for argument in ["vars", "schema"] {
            let submission = |levels| held(json!({"template": "a", argument: nested(levels)}));
            for levels in [65, 127] {
                let refusal = host.refusal("submit_prompt", submission(levels));
                assert_mentions(&refusal, &[argument, "64 levels"]);
            }
            host.call("submit_prompt", submission(64));
        }
    });
}

#[test]
fn bounds_in_the_configuration() {
    for (patch, key) in [
        (json!({"batching": {"maxTasks": 1_001}}), "batching.maxTasks"),
        (json!({"companies": {"a": {"weight": 0.0009}}}), "companies.a.weight"),
    ] {
        let rig = rig().config(patch);
        let check = Run::start(capped(&rig, Program::Batcher).arg("check"));
        assert_mentions(&check.finish().expect_code(2).stderr, &[key]);
    }
}
