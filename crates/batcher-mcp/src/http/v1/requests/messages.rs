//! Anthropic's messages in plain text, as a chat completion.

use serde_json::{Value, json};

use super::{Fields, Obstacle, forced, function, list, set_fields};

pub fn to_chat<'a>(fields: impl Iterator<Item = (&'a str, &'a Value)>) -> Result<Fields, Obstacle> {
    let (mut chat, mut messages) = (Fields::new(), Vec::new());
    let mut set = |name: &str, value: Value| drop(chat.insert(name.into(), value));
    for (name, value) in fields {
        match name {
            "system" => messages.insert(0, json!({"role": "system", "content": value})),
            "messages" => {
                for turn in list(name, value)? {
                    messages.push(json!({"role": turn["role"], "content": turn["content"]}));
                }
            }
            "temperature" | "top_p" | "top_k" => set(name, value.clone()),
            "stop_sequences" => set("stop", value.clone()),
            "tools" => set(name, list(name, value)?.iter().map(tool).collect::<Result<_, _>>()?),
            "tool_choice" => set(name, tool_choice(value)),
            "output_format" => set("response_format", format(value)),
            "output_config" if value.is_object() => {
                for (name, value) in set_fields(value) {
                    match name {
                        "format" => set("response_format", format(value)),
                        "effort" => set("reasoning_effort", value.clone()),
                        _ => return Err(Obstacle::field(&format!("output_config.{name}"))),
                    }
                }
            }
            "thinking" if value["type"] == "disabled" => {}
            _ => return Err(Obstacle::field(name)),
        }
    }
    set("messages", messages.into());
    Ok(chat)
}

fn tool(tool: &Value) -> Result<Value, Obstacle> {
    match tool["type"].as_str() {
        None | Some("custom") => Ok(function(tool, "input_schema")),
        Some(_) => Err(Obstacle::kind("`tools`", tool)),
    }
}

fn tool_choice(choice: &Value) -> Value {
    match choice["type"].as_str() {
        Some("tool") => forced(&choice["name"]),
        Some("any") => "required".into(),
        _ => choice["type"].clone(),
    }
}

fn format(format: &Value) -> Value {
    json!({"type": format["type"], "json_schema": {"schema": format["schema"]}})
}
