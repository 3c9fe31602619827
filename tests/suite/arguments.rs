//! Arguments as hosts really send them, and the refusals of bad ones.

use llm_batcher_tests::*;
use serde_json::json;

#[test]
fn values_may_come_as_strings_and_null_means_absent() {
    let rig = Rig::new(|request| Reply::each(request, |_| "7".into()));
    let host = rig.batcher();
    for arguments in [
        json!({"prompts": "[\"a\", \"b\"]", "wait_ms": "45000", "priority": 5.0, "stream": "false"}),
        json!({"prompts": ["a", "b"], "choices": "[\"7\", \"8\"]", "max_tokens": "20"}),
        json!({"prompts": ["a", "b"], "schema": "{\"type\": \"integer\"}"}),
        json!({"prompts": ["a", "b"], "group": null, "system": null, "choices": null}),
    ] {
        assert_eq!(column(tasks(&host.call("submit_prompts", arguments)), "answer"), ["7", "7"]);
    }
}

#[test]
fn text_that_looks_like_json_stays_text() {
    let rig = Rig::sound();
    let host = rig.batcher();
    for prompt in ["[1, 2]", "null", "007"] {
        assert_answered(&[host.call("submit_prompt", json!({"prompt": prompt}))], &[prompt]);
    }
}

#[test]
fn a_refusal_names_the_argument_and_sends_nothing() {
    let rig = Rig::sound();
    let host = rig.batcher();
    for (patch, words) in [
        (json!({"prompt": null}), &["prompt"][..]),
        (json!({"prompt": " \n"}), &["prompt", "blank|empty"]),
        (json!({"prompt": {"text": "a"}}), &["prompt", "string|text"]),
        (json!({"wait_ms": "soon"}), &["wait_ms", "number|integer"]),
        (json!({"wait_ms": -1}), &["wait_ms"]),
        (json!({"priority": 11}), &["priority", "10"]),
        (json!({"max_tokens": -1}), &["max_tokens"]),
        (json!({"max_tokens": 1.5}), &["max_tokens"]),
        (json!({"mode": "together"}), &["mode", "consolidate", "separate"]),
        (json!({"provider": "nobody"}), &["provider", "default"]),
        (json!({"choices": ["a"]}), &["choices"]),
        (json!({"schema": {"type": "nonsense"}}), &["schema"]),
        (json!({"choices": ["a"], "schema": {"type": "string"}}), &["choices", "schema"]),
        (json!({"template": "b"}), &["prompt", "template"]),
        (json!({"max_token": 5}), &["max_tokens"]),
    ] {
        let mut arguments = json!({"prompt": "a"});
        merge(&mut arguments, patch);
        assert_mentions(&host.refusal("submit_prompt", arguments), words);
    }
    for (tool, arguments, words) in [
        ("submit_prompts", json!({}), &["prompts"][..]),
        ("submit_prompts", json!({"prompts": []}), &["prompts"]),
        ("submit_prompts", json!({"prompts": ["a", ""]}), &["prompts", "blank|empty"]),
        ("flush_group", json!({}), &["group"]),
        ("get_results", json!({}), &["ids", "job_id"]),
        ("get_results", json!({"cursor": "made up"}), &["cursor"]),
        ("get_results", json!({"job_id": "made up"}), &["job_id|made up"]),
        ("get_results", json!({"group": "g", "status": "finished"}), &["status", "done"]),
        ("cancel_tasks", json!({}), &["ids", "job_id", "group"]),
    ] {
        assert_mentions(&host.refusal(tool, arguments), words);
    }
    assert_eq!(rig.provider.count(), 0);

    let refusal = rig.monitor().refusal("aggregate_company_metrics", json!({"timeframe": "today"}));
    assert_mentions(&refusal, &["timeframe", "last_day"]);
}

#[test]
fn input_past_a_limit_is_refused_whole_and_the_limit_is_named() {
    let limits = json!({"maxPromptBytes": 100, "maxJobTasks": 5, "maxWaitingTasks": 7,
                        "maxMessageBytes": 10_000});
    let rig = Rig::sound().config(json!({"limits": limits}));
    let host = rig.batcher();
    let job = |prompts: Vec<String>| json!({"prompts": prompts, "group": "g"});
    host.call("submit_prompts", job(prompts("fits", 5)));

    for (prompts, limit) in [
        (vec!["a".into(), "x".repeat(101)], "maxPromptBytes"),
        (prompts("many", 6), "maxJobTasks"),
        (prompts("more", 3), "maxWaitingTasks"),
    ] {
        assert_mentions(&host.refusal("submit_prompts", job(prompts)), &[limit]);
    }
    let oversized = host.start("submit_prompts", job(vec!["x".repeat(20_000)]));
    assert_mentions(&host.reply(json!(oversized.0))["error"].to_string(), &["maxMessageBytes"]);
    assert_answered(tasks(&host.call("flush_group", json!({"group": "g"}))), &prompts("fits", 5));
}
