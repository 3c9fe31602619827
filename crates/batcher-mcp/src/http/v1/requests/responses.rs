//! OpenAI's responses as a chat completion, with their functions and images.

use serde_json::{Value, json};

use super::{Fields, Obstacle, forced, function, is_instruction, list, set_fields, text_of};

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
            "tools" => set(name, list(name, value)?.iter().map(tool).collect::<Result<_, _>>()?),
            "tool_choice" if value.is_string() => set(name, value.clone()),
            "tool_choice" if value["type"] == "function" => set(name, forced(&value["name"])),
            "text" | "reasoning" if value.is_object() => {
                for (inner, value) in set_fields(value) {
                    match (name, inner) {
                        ("text", "format") => set("response_format", format(value)),
                        ("text", "verbosity") => set(inner, value.clone()),
                        ("reasoning", "effort") => set("reasoning_effort", value.clone()),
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
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            // The calls of one turn share a message.
            let turn = messages.pop_if(|last| last["role"] == "assistant");
            let mut turn = turn.unwrap_or_else(|| json!({"role": "assistant", "content": null}));
            match &mut turn["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
            messages.push(turn);
        }
        Some("function_call_output") => {
            let (id, output) = (&item["call_id"], text_of(&item["output"])?);
            messages.push(json!({"role": "tool", "tool_call_id": id, "content": output}));
        }
        Some(_) => return Err(Obstacle::kind("an item", item)),
    }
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

fn tool(tool: &Value) -> Result<Value, Obstacle> {
    match tool["type"].as_str() {
        Some("function") => Ok(function(tool, "parameters")),
        _ => Err(Obstacle::kind("`tools`", tool)),
    }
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
