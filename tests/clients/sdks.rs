//! The vendors' SDKs, and frameworks that are built on them, against `/v1`.

use std::path::Path;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::{PYTHON, client, here};

const TOKEN: &str = "acme-token-4f1c";
/// Each vendor's provider, alone and in a group.
const MODELS: [&str; 4] = ["default", "claude", "grouped", "grouped-claude"];

/// It calls a tool that it is given, and then repeats the result.
fn model(request: &Request) -> Reply {
    let colour = json!({"shade": {"name": "red"}});
    let (tool, last) =
        (&request.body["tools"][0], request.body["messages"].as_array().unwrap().last().unwrap());
    match tool["function"]["name"].as_str().or(tool["name"].as_str()) {
        _ if last["role"] == "tool" => {
            Reply::text(format!("It is {}.", last["content"].as_str().unwrap()))
        }
        Some("add") => Reply::model().then_tool("add", json!({"a": 2, "b": 3})),
        Some(forced) => Reply::model().then_tool(forced, colour),
        None if request.prompt == "structured" => Reply::text(colour.to_string()),
        None => Reply::sound(request),
    }
}

/// What `script` prints, once its `clients` have been checked with every model.
#[track_caller]
fn assert_answers(interpreter: impl AsRef<Path>, script: &str, clients: usize) -> Vec<Value> {
    let rig = Rig::new(model);
    let claude = json!({"kind": "anthropic", "baseUrl": rig.provider.url(), "model": "scripted"});
    let groups = json!({"grouped": {}, "grouped-claude": {"provider": "claude"}});
    let companies = json!({"acme": {"tokenEnv": "ACME"}});
    let config = json!({"providers": {"claude": claude}, "groups": groups, "companies": companies});
    let rig = rig.config(config).batching(json!({"windowMs": 1})).env("ACME", TOKEN);
    let server = Served::start(&rig);
    let mut command = client(&rig, interpreter, script);
    let output = Run::start(command.args([&server.url(), TOKEN]).args(MODELS)).finish();

    let mut lines = output.expect_code(0).json_lines();
    let rest = lines.split_off(clients * MODELS.len());
    for line in lines {
        assert_eq!(
            line["answers"],
            json!([answer_to("plain"), answer_to("streamed"), "red"]),
            "{line}"
        );
    }
    rest
}

#[test]
fn the_python_sdks_and_frameworks_make_plain_streamed_and_structured_calls_and_use_a_tool() {
    let rest = &assert_answers(here(PYTHON), "sdks.py", 7)[0];
    let names = ["claude", "default", "scripted", "grouped", "grouped-claude"];
    assert_eq!(*rest, json!({"sum": "It is 5.", "models": [names, names]}));
}

#[test]
fn openais_sdk_for_node_does_so_too() {
    assert!(assert_answers("node", "sdks.js", 2).is_empty());
}

#[test]
fn a_hundred_concurrent_calls_to_a_group_take_at_most_fifteen_requests() {
    let rig = Rig::sound().config(json!({"groups": {"g": {}}}));
    let (server, prompts) = (Served::start(&rig), prompts("question", 100));
    rig.write("prompts.txt", prompts.join("\n"));
    let mut command = client(&rig, here(PYTHON), "concurrent_calls.py");
    let output = Run::start(command.args([&server.url(), "g", "prompts.txt"])).finish();
    let results = output.expect_code(0).json_lines();

    let answers: Vec<_> = results.iter().map(|it| it["answer"].as_str().unwrap()).collect();
    assert_eq!(answers, prompts.iter().map(|it| answer_to(it)).collect::<Vec<_>>());
    assert!(rig.provider.count() <= 15, "{:?}", rig.provider.batch_sizes());
    let tokens = results.iter().map(|it| it["tokens"].as_u64().unwrap());
    assert_eq!(tokens.sum::<u64>(), rig.provider.tokens());
}

#[test]
fn an_sdk_that_times_out_and_retries_pays_once() {
    let rig = Rig::new(|request| Reply::sound(request).after(ms(3_000)));
    let server = Served::start(&rig);
    let output = Run::start(client(&rig, here(PYTHON), "timeouts.py").arg(server.url())).finish();
    let output = output.expect_code(0);

    let (retries, answer) = output.stdout.trim().split_once(' ').unwrap();
    assert!(retries != "0" && answer == answer_to("slow"), "{output:#?}");
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn the_output_of_a_batch_file_has_the_types_of_openais_sdk() {
    let rig = Rig::sound();
    Run::start(client(&rig, here(PYTHON), "batch_file.py").arg(Program::Batcher.path()))
        .finish()
        .expect_code(0);
    assert!(rig.provider.count() <= 35, "{:?}", rig.provider.batch_sizes());
}

#[test]
fn the_scripted_batch_apis_are_what_the_vendors_sdks_expect() {
    let rig = Rig::sound();
    rig.provider.batches().fates =
        Some(Box::new(|_, line, _| [LineFate::Run, LineFate::Expire, LineFate::Fail][line]));
    let output =
        Run::start(client(&rig, here(PYTHON), "batch_apis.py").arg(rig.provider.url())).finish();
    assert_eq!(output.expect_code(0).stdout.lines().collect::<Vec<_>>(), [&answer_to("Hello"); 2]);
    assert!(rig.provider.batches().is_clean());
}

/// Gemini signs its tool call and wants the signature back. Claude takes no temperature beside thinking.
fn strict_model(request: &Request) -> Reply {
    let (body, signed) = (&request.body, json!({"google": {"thought_signature": "c2ln+/=="}}));
    let refusal = |message| Reply::error(400, "invalid_request_error", message);
    let returned = &body["messages"][1]["tool_calls"][0];
    match body["model"].as_str().unwrap() {
        _ if request.uri.path().ends_with("count_tokens") => {
            Reply::json(200, json!({"input_tokens": 12}))
        }
        "claude-x" if body["thinking"].is_null() => {
            Reply::text(body["system"][0]["cache_control"]["type"].to_string())
        }
        "claude-x" if body["temperature"].is_null() => Reply::text("thought"),
        "claude-x" => refusal("It may only be 1 when thinking is enabled."),
        _ if returned.is_null() => {
            let function = json!({"name": "look", "arguments": "{}"});
            let calls = json!([{"index": 0, "id": "call_1", "type": "function", "function": function, "extra_content": signed}]);
            let reply = |key: &str| json!({"choices": [{"index": 0, key: {"tool_calls": calls}, "finish_reason": "tool_calls"}]});
            if request.is_streamed() {
                Reply::events([reply("delta")])
            } else {
                Reply::json(200, reply("message"))
            }
        }
        _ if returned["extra_content"] != signed
            || body["messages"][2]["tool_call_id"] != "call_1" =>
        {
            refusal("Function call is missing a thought_signature.")
        }
        _ => Reply::text(body["messages"][3]["content"][1]["type"].to_string()),
    }
}

#[test]
fn marks_thinking_hints_images_and_signatures_get_through() {
    let rig = Rig::new(strict_model);
    let claude = json!({"kind": "anthropic", "baseUrl": rig.provider.url(), "model": "claude-x", "temperature": 0});
    let rig =
        rig.config(json!({"providers": {"claude": claude, "default": {"aliases": ["gemini"]}}}));
    let server = Served::start(&rig);
    let output = Run::start(client(&rig, here(PYTHON), "habits.py").arg(server.url())).finish();
    let seen = json!({"tool": ["\"image_url\"", "\"image_url\""], "marked": "\"ephemeral\"", "thought": "thought", "tokens": 12});
    assert_eq!(output.expect_code(0).json_lines(), [seen]);
}
