//! What an agent can do through the tools.

mod reports;
mod resent;
mod tasks;

use llm_batcher_tests::*;
use serde_json::{Value, json};

/// A value that a host might fill an unused argument of this `schema` with, unless that would have a meaning.
fn filler(name: &str, schema: &Value) -> Option<Value> {
    Some(match schema["type"].as_str()? {
        "string" => json!(""),
        "array" => json!([]),
        "object" => json!({}),
        "boolean" => json!(false),
        _ if ["wait_ms", "since_ms", "priority"].contains(&name) => return None,
        _ => json!(0),
    })
}

#[test]
fn unused_arguments_may_be_filled_with_empty_values_and_each_result_meets_its_schema() {
    let rig = Rig::sound().config(json!({"groups": {"g": {"system": "Be brief."}}}));
    let hosts = [rig.batcher(), rig.monitor()];
    let lists = hosts.each_ref().map(|host| host.request("tools/list", json!({}))["tools"].take());
    let call = |name: &str, mut arguments: Value| {
        let find = |(host, list): (_, &Value)| {
            Some((host, list.as_array()?.iter().find(|it| it["name"] == name)?.clone()))
        };
        let (host, tool): (&Host, _) = hosts.iter().zip(&lists).find_map(find).unwrap();
        for (name, schema) in tool["inputSchema"]["properties"].as_object().unwrap() {
            if let Some(filler) = filler(name, schema).filter(|_| arguments.get(name).is_none()) {
                arguments[name] = filler;
            }
        }
        let result = host.call(name, arguments);
        let declared = tool["outputSchema"]["properties"].as_object().unwrap();
        assert!(
            tool["title"].is_string() && declared.keys().any(|field| result.get(field).is_some()),
            "{tool}"
        );
        for (field, schema) in declared {
            let fits = |value: &Value| match schema["type"].as_str().unwrap() {
                "integer" => value.is_i64(),
                kind => {
                    std::mem::discriminant(value)
                        == std::mem::discriminant(&filler(kind, schema).unwrap())
                }
            };
            assert!(result.get(field).is_none_or(fits), "`{field}` of {name}: {result}");
        }
        result
    };
    let list = call("submit_prompts", json!({"prompts": ["a", "b"]}));
    assert_answered(tasks(&list), &["a", "b"]);
    assert_eq!(call("submit_prompts", json!({"prompts": ["a", "b"], "dry_run": true}))["tasks"], 2);
    let job = json!({"job_id": list["job_id"]});
    assert_answered(tasks(&call("get_results", job.clone())), &["a", "b"]);
    call("submit_prompt", json!({"prompt": "c", "group": "g"}));
    assert_answered(tasks(&call("flush_group", json!({"group": "g"}))), &["c"]);
    assert_mentions(&rig.provider.request(1).system, &["Be brief."]);
    assert_eq!(call("list_jobs", json!({}))["jobs"][0]["job_id"], list["job_id"]);
    assert_eq!(call("retry_job", job.clone())["retried"], 0);
    assert_eq!(call("cancel_tasks", job)["cancelled"], 0);
    call("set_state", json!({"key": "empty"}));
    assert_eq!(
        call("submit_prompt", json!({"template": "{{ state.empty }}"}))["answer"],
        answer_to("{}")
    );
    call("record_tool_call", json!({"tool": "Read"}));
    assert_ne!(call("get_timeline", json!({}))["items"], json!([]));
    for name in ["get_status", "aggregate_company_metrics", "get_health_report"] {
        call(name, json!({}));
    }
}

#[test]
fn answers_are_filtered_and_counted_by_field() {
    let rig = Rig::new(|request| {
        Reply::each(request, |prompt| {
            let is_match = prompt.contains("7");
            json!({"match": if is_match { "yes" } else { "no" }, "urgent": !is_match, "tags": ["a", "b"]}).to_string()
        })
    });
    let (host, fields) = (rig.batcher(), ["match=yes,no", "urgent:yes-no", "tags:many=a,b,c"]);
    // A large job keeps its own counts.
    for (total, matches) in [(10, 1), (300, 57)] {
        let prompts: Vec<String> = (0..total).map(|row| format!("file {row}")).collect();
        let list = host.call("submit_prompts", json!({"prompts": prompts, "fields": fields}));
        let others = total - matches;
        let counts = json!({"done": total, "match=yes": matches, "match=no": others, "urgent=true": others,
            "urgent=false": matches, "tags=a": total, "tags=b": total});
        assert_eq!(list["counts"], counts);
        let get =
            |answer| host.call("get_results", json!({"job_id": list["job_id"], "answer": answer}));
        for (filter, count) in [
            ("match=yes", matches),
            ("Match = YES", matches),
            ("urgent=yes", others),
            ("tags=b", total),
            ("tags=c", 0),
        ] {
            assert_eq!(host.all_tasks(&get(filter)).len(), count, "{filter}");
        }
        assert_mentions(
            &get("mtach=yes")["warnings"].to_string(),
            &["FIELD=VALUE", "match, urgent"],
        );
    }
}

#[test]
fn the_status_names_the_roots_and_a_refusal_says_how_to_add_one() {
    let rig = Rig::sound();
    rig.write("work/a.txt", "a");
    assert_eq!(rig.batcher().call("get_status", json!({}))["roots"], json!([]));
    let rig = rig.config(json!({"roots": ["work"]}));
    let (host, root) = (rig.batcher(), rig.path("work").canonicalize().unwrap());
    assert_eq!(host.call("get_status", json!({}))["roots"], json!([root]));
    for source in [json!({"items_file": "b.csv"}), json!({"files": "src/*.rs", "system": "Why?"})] {
        assert_mentions(
            &host.refusal("submit_prompts", source),
            &[root.to_str().unwrap(), "--root DIR"],
        );
    }
}
