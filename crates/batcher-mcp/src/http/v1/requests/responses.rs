//! OpenAI's responses as a chat completion, with their functions and images.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Fields, Obstacle, forced, function, is_instruction, list, set_fields, text_of};

use super::signature;

pub fn to_chat<'a>(fields: impl Iterator<Item = (&'a str, &'a Value)>) -> Result<Fields, Obstacle> {
    let (mut chat, mut messages) = (Fields::new(), Vec::new());
    let mut set = |name: &str, value: Value| drop(chat.insert(name.into(), value));
    for (name, value) in fields {
        match name {
            "instructions" => {
                messages.insert(0, json!({"role": "system", "content": text_of(value)?}));
            }
            "input" if value.is_string() => {
                messages.push(json!({"role": "user", "content": value}))
            }
            "input" => list(name, value)?.iter().try_for_each(|it| add_item(&mut messages, it))?,
            "temperature" | "top_p" | "service_tier" | "parallel_tool_calls" => {
                set(name, value.clone())
            }
            "tools" => set(name, tools(list(name, value)?)?),
            "tool_choice" if value.is_string() => set(name, value.clone()),
            "tool_choice" if value["type"] == "function" => set(name, forced(&value["name"])),
            "text" | "reasoning" if value.is_object() => {
                for (inner, value) in set_fields(value) {
                    match (name, inner) {
                        ("text", "format") => set("response_format", format(value)),
                        ("text", "verbosity") => set(inner, value.clone()),
                        ("reasoning", "effort") => set("reasoning_effort", value.clone()),
                        ("reasoning", "summary" | "generate_summary") => {}
                        _ => return Err(Obstacle::field(&format!("{name}.{inner}"))),
                    }
                }
            }
            // Clients ask for it whether or not the model reasons.
            "include" if *value == json!(["reasoning.encrypted_content"]) => {}
            "truncation" if value == "disabled" => {}
            _ => return Err(Obstacle::field(name)),
        }
    }
    set("messages", messages.into());
    Ok(chat)
}

fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<(), Obstacle> {
    match item["type"].as_str() {
        None | Some("message") => {
            // Not every server knows the role `developer`.
            let role = if is_instruction(item) { &json!("system") } else { &item["role"] };
            messages.push(json!({"role": role, "content": content(&item["content"])?}));
        }
        Some("function_call") => {
            let function = json!({"name": flat_name(&item["namespace"], item), "arguments": item["arguments"]});
            let (id, signature) = signature::split(&item["call_id"]);
            let mut call = json!({"id": id, "type": "function", "function": function});
            signature::add_to(&mut call, &signature);
            // The calls of one turn share a message.
            let turn = messages.pop_if(|last| last["role"] == "assistant");
            let mut turn = turn.unwrap_or_else(|| json!({"role": "assistant", "content": null}));
            match &mut turn["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
            messages.push(turn);
        }
        Some("function_call_output") => add_output(messages, item)?,
        // Only the provider that wrote it could read it.
        Some("reasoning") => {}
        Some(_) => return Err(Obstacle::kind("an item", item)),
    }
    Ok(())
}

/// A tool's message holds only text, so its images follow in one of the user's, after all the turn's outputs.
fn add_output(messages: &mut Vec<Value>, item: &Value) -> Result<(), Obstacle> {
    let (id, _) = signature::split(&item["call_id"]);
    let (images, mut text): (Vec<Value>, Vec<Value>) = match content(&item["output"])? {
        Value::Array(parts) => parts.into_iter().partition(|part| part["type"] == "image_url"),
        text => (Vec::new(), vec![json!({"type": "text", "text": text})]),
    };
    let is_after_tool = messages.iter().rev().nth(1).is_some_and(|it| it["role"] == "tool");
    let earlier = messages
        .pop_if(|last| is_after_tool && last["role"] == "user" && last["content"].is_array());
    let mut shown: Vec<Value> =
        earlier.and_then(|it| it["content"].as_array().cloned()).unwrap_or_default();
    if !images.is_empty() {
        text.push(json!({"type": "text", "text": "The images are in the next message."}));
        shown.push(json!({"type": "text", "text": format!("The images from tool call {id}:")}));
        shown.extend(images);
    }
    messages.push(json!({"role": "tool", "tool_call_id": id, "content": text_of(&text.into())?}));
    messages.extend((!shown.is_empty()).then(|| json!({"role": "user", "content": shown})));
    Ok(())
}

fn content(content: &Value) -> Result<Value, Obstacle> {
    let part = |part: &Value| match part["type"].as_str() {
        Some("input_image") if part["image_url"].is_string() => {
            let mut image = json!({"url": part["image_url"]});
            if part["detail"].is_string() {
                image["detail"] = part["detail"].clone();
            }
            Ok(json!({"type": "image_url", "image_url": image}))
        }
        _ => Ok(json!({"type": "text", "text": text_of(&json!([part]))?})),
    };
    match text_of(content) {
        Ok(text) => Ok(text.into()),
        Err(obstacle) => content.as_array().ok_or(obstacle)?.iter().map(part).collect(),
    }
}

fn tools(tools: &[Value]) -> Result<Value, Obstacle> {
    let function = |(namespace, tool): (&Value, &Value)| match tool["type"].as_str() {
        Some("function") => {
            let mut function = function(tool, "parameters");
            function["function"]["name"] = flat_name(namespace, tool).into();
            Ok(function)
        }
        _ => Err(Obstacle::kind("`tools`", tool)),
    };
    // Codex offers OpenAI's search index to every provider, and works without it.
    let is_wanted = |(_, tool): &(_, &Value)| {
        tool["type"] != "web_search" || tool["external_web_access"] != false
    };
    members(tools).filter(is_wanted).map(function).collect()
}

/// Each tool, with the name of its namespace or null.
fn members(tools: &[Value]) -> impl Iterator<Item = (&Value, &Value)> {
    tools.iter().flat_map(|tool| {
        match tool["tools"].as_array().filter(|_| tool["type"] == "namespace") {
            Some(members) => members.iter().map(|member| (&tool["name"], member)).collect(),
            None => vec![(&Value::Null, tool)],
        }
    })
}

/// Chat completions have no namespaces.
fn flat_name(namespace: &Value, tool: &Value) -> String {
    [namespace, &tool["name"]].into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join("__")
}

/// The namespace and the name of each of `tools` that has both, by the name that a chat completion calls it.
pub fn namespaced(tools: &Value) -> HashMap<String, [Value; 2]> {
    let members = members(tools.as_array().map_or(&[], Vec::as_slice))
        .filter(|(namespace, _)| namespace.is_string());
    members
        .map(|(namespace, tool)| {
            (flat_name(namespace, tool), [namespace.clone(), tool["name"].clone()])
        })
        .collect()
}

fn format(format: &Value) -> Value {
    match format.as_object() {
        Some(fields) if format["type"] == "json_schema" => {
            let mut wrapper = fields.clone();
            wrapper.shift_remove("type");
            json!({"type": "json_schema", "json_schema": wrapper})
        }
        _ => format.clone(),
    }
}
