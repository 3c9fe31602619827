//! A call that holds nothing but text, and so can share a prompt or go to any vendor.

use llm_batcher_base::api::{Api, Message, Role};

use serde_json::{Value, json};

use super::{BETWEEN_PARTS, Fields, Obstacle, is_instruction, list, set_fields, text_of};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Debug, Default, PartialEq)]
pub struct Conversation {
    pub system: String,
    pub history: Vec<Message>,
    /// The last message, which is the user's.
    pub prompt: String,
    pub settings: Fields,
    pub format: Option<Format>,
    /// In the order of the text.
    pub marks: Vec<Mark>,
}

/// A `cache_control`, and the end of the text that it is for.
#[derive(Debug, PartialEq)]
pub struct Mark {
    /// 0 is the system text, and the prompt is the last.
    turn: usize,
    end: usize,
    control: Value,
}

/// The form that the answer must have.
#[derive(Debug, PartialEq)]
pub struct Format {
    pub schema: Value,
    /// The answer is wanted as a call of this tool.
    pub tool: Option<String>,
}

impl Conversation {
    pub(super) fn of_chat(mut chat: Fields) -> Result<Self, Obstacle> {
        let mut take = |name| chat.remove(name).unwrap_or_default();
        let [messages, tools, choice, format, _] =
            ["messages", "tools", "tool_choice", "response_format", "parallel_tool_calls"]
                .map(&mut take);
        let format = match (forced_tool(&tools, &choice)?, response_format(&format)?) {
            (Some(_), Some(_)) => return Err(Obstacle("a response schema beside `tools`".into())),
            (tool, format) => tool.or(format),
        };
        let mut conversation = Self { format, ..Self::default() };
        conversation.read_messages(list("messages", &messages)?)?;
        for (name, value) in chat {
            conversation.settings.extend(setting(&name, value)?.map(|value| (name, value)));
        }
        // Equal settings must read the same, in whatever order they came.
        conversation.settings.sort_keys();
        Ok(conversation)
    }

    fn read_messages(&mut self, messages: &[Value]) -> Result<(), Obstacle> {
        for (at, message) in messages.iter().enumerate() {
            // OpenAI's SDK repeats the content of its own messages as `parsed`.
            let other = set_fields(message)
                .find(|(name, _)| !["role", "content", "parsed", "cache_control"].contains(name));
            if let Some((name, _)) = other {
                return Err(Obstacle::field(name));
            }
            let content = text_of(&message["content"])?;
            if at > 0 && is_instruction(message) {
                self.system.push_str("\n\n");
            }
            let (turn, start) = if is_instruction(message) {
                (0, self.system.len())
            } else {
                (self.history.len() + 1, 0)
            };
            let marks = marks_in(message, &content).into_iter();
            self.marks.extend(marks.map(|(end, control)| Mark { turn, end: start + end, control }));
            match message["role"].as_str() {
                Some("user") => self.history.push(Message { role: Role::User, content }),
                Some("assistant") => self.history.push(Message { role: Role::Assistant, content }),
                _ if !is_instruction(message) => {
                    return Err(Obstacle(
                        "a message of a `role` other than system, user or assistant".into(),
                    ));
                }
                _ if self.history.is_empty() => self.system.push_str(&content),
                _ => {
                    return Err(Obstacle(
                        "a `system` message after the conversation's start".into(),
                    ));
                }
            }
        }
        let last =
            self.history.pop().filter(|it| it.role == Role::User && !it.content.trim().is_empty());
        let problem = || Obstacle("a last message that is blank, or the `assistant`'s".into());
        self.prompt = last.ok_or_else(problem)?.content;
        Ok(())
    }

    /// A stop sequence would end the whole batch's reply.
    pub fn can_share(&self) -> bool {
        !["stop", "stop_sequences"].iter().any(|name| self.settings.contains_key(*name))
    }

    /// The same with its settings as `api` names them. Without one, only a system text and a prompt can be sent.
    pub fn adapted_to(mut self, api: Option<Api>) -> Result<Self, Obstacle> {
        if api.is_none() && !self.history.is_empty() {
            return Err(Obstacle("a history of `messages`".into()));
        }
        if api == Some(Api::Messages) {
            // It changes nothing, but newer models refuse it beside a temperature.
            self.settings.retain(|name, value| name != "top_p" || *value != 1.0);
        }
        let adapt = |(name, value): (String, Value)| match (api, name.as_str()) {
            (Some(Api::Messages), "temperature") if value.as_f64() > Some(1.0) => {
                Err(Obstacle("a `temperature` above 1".into()))
            }
            (Some(Api::Chat), _) | (Some(Api::Messages), "temperature" | "top_p" | "top_k") => {
                Ok((name, value))
            }
            (Some(Api::Messages), "stop") => Ok(("stop_sequences".into(), value)),
            (Some(Api::Messages), "reasoning_effort") => {
                Ok(("output_config".into(), json!({"effort": value})))
            }
            _ => Err(Obstacle::field(&name)),
        };
        self.settings = self.settings.into_iter().map(adapt).collect::<Result<_, _>>()?;
        Ok(self)
    }

    /// For a `control` of the whole call: caches the system text, and all that comes before the last message.
    pub fn mark_all_but_the_prompt(&mut self, control: &Value) {
        let last = self.history.last().map(|last| (self.history.len(), last.content.len()));
        let ends = [(0, self.system.len())].into_iter().chain(last);
        self.marks = ends.map(|(turn, end)| Mark { turn, end, control: control.clone() }).collect();
    }

    /// A request of `api`, to which it must have been adapted. It has no format, model or cap.
    pub fn into_body(self, api: Api) -> Value {
        let Self { system, mut history, prompt, settings, marks, .. } = self;
        let content = |turn: usize, text: &str| {
            let from_here = &marks[marks.partition_point(|it| it.turn < turn)..];
            split_at(text, from_here.iter().take_while(|it| it.turn == turn))
        };
        let (mut body, mut messages) = (Value::Object(settings), Vec::new());
        match api {
            _ if system.is_empty() => {}
            Api::Messages => body["system"] = content(0, &system),
            _ => messages.push(json!({"role": "system", "content": content(0, &system)})),
        }
        history.push(Message { role: Role::User, content: prompt });
        for (turn, message) in (1..).zip(history) {
            messages
                .push(json!({"role": message.role, "content": content(turn, &message.content)}));
        }
        body["messages"] = messages.into();
        body
    }
}

/// Each `cache_control` of a `message`, with where its part ends in the message's `text`.
fn marks_in(message: &Value, text: &str) -> Vec<(usize, Value)> {
    let (mut start, mut ends) = (0, Vec::new());
    for part in message["content"].as_array().into_iter().flatten() {
        let end = start + part["text"].as_str().map_or(0, str::len);
        ends.push((end, &part["cache_control"]));
        start = end + BETWEEN_PARTS.len();
    }
    ends.push((text.len(), &message["cache_control"]));
    ends.into_iter().filter(|(_, it)| it.is_object()).map(|(end, it)| (end, it.clone())).collect()
}

/// `text` in parts that end at its `marks`. What follows a mark may vary from call to call, and would spoil its cache.
fn split_at<'a>(text: &str, marks: impl Iterator<Item = &'a Mark>) -> Value {
    let (mut start, mut parts) = (0, Vec::new());
    for Mark { end, control, .. } in marks {
        // Providers refuse a blank part.
        if let Some(part) = text.get(start..*end).filter(|it| !it.trim().is_empty()) {
            parts.push(json!({"type": "text", "text": part, "cache_control": control}));
            start = *end;
        }
    }
    if parts.is_empty() {
        return text.into();
    }
    if !text[start..].trim().is_empty() {
        parts.push(json!({"type": "text", "text": text[start..]}));
    }
    parts.into()
}

/// A sampling setting in one spelling; `None` if it has its usual value.
fn setting(name: &str, value: Value) -> Result<Option<Value>, Obstacle> {
    let is_text = |texts: &Vec<Value>| texts.iter().all(Value::is_string);
    match (name, value.as_f64()) {
        ("n", Some(1.0)) | ("presence_penalty" | "frequency_penalty", Some(0.0)) => Ok(None),
        ("modalities", _) if value == json!(["text"]) => Ok(None),
        ("temperature" | "top_p" | "presence_penalty" | "frequency_penalty", Some(number)) => {
            Ok(Some(number.into()))
        }
        ("top_k" | "seed", Some(_)) => Ok(Some(value)),
        ("reasoning_effort" | "verbosity", _) if EFFORTS.iter().any(|it| value == *it) => {
            Ok(Some(value))
        }
        ("stop", _) if value.is_string() => Ok(Some(json!([value]))),
        ("stop", _) if value.as_array().is_some_and(is_text) => Ok(Some(value)),
        _ => Err(Obstacle::field(name)),
    }
}

/// A tool that must be called only describes the answer, so it becomes a schema.
fn forced_tool(tools: &Value, choice: &Value) -> Result<Option<Format>, Obstacle> {
    let named = &choice["function"]["name"];
    let tool = match tools.as_array().map(Vec::as_slice) {
        None if tools.is_null() && (choice.is_null() || choice == "auto" || choice == "none") => {
            return Ok(None);
        }
        Some([only]) if choice == "required" => Some(only),
        Some(tools) if named.is_string() => {
            tools.iter().find(|it| it["function"]["name"] == *named)
        }
        _ => None,
    };
    let function = tool.map_or(&Value::Null, |tool| &tool["function"]);
    let name = function["name"].as_str();
    let name = name.ok_or_else(|| Obstacle("`tools`, unless exactly one is forced,".into()))?;
    let mut schema = described(&function["parameters"], function)?;
    // Arguments are always an object.
    schema.entry("type").or_insert("object".into());
    Ok(Some(Format { schema: schema.into(), tool: Some(name.into()) }))
}

fn response_format(format: &Value) -> Result<Option<Format>, Obstacle> {
    let wrapper = &format["json_schema"];
    let schema = match format["type"].as_str() {
        _ if format.is_null() => return Ok(None),
        Some("text") => return Ok(None),
        Some("json_object") => json!({"type": "object"}),
        Some("json_schema") if wrapper["schema"].is_object() => {
            described(&wrapper["schema"], wrapper)?.into()
        }
        _ => return Err(Obstacle::kind("a response format", format)),
    };
    Ok(Some(Format { schema, tool: None }))
}

/// `schema` with the name and description that its `wrapper` gives, which often say what the task is.
fn described(schema: &Value, wrapper: &Value) -> Result<Fields, Obstacle> {
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        Value::Null => Fields::new(),
        _ => return Err(Obstacle::field("parameters")),
    };
    if let Some(name) = wrapper["name"].as_str() {
        schema.entry("title").or_insert(name.into());
    }
    if let Some(outer) = wrapper["description"].as_str().filter(|it| !it.is_empty()) {
        let inner = schema.get("description").and_then(Value::as_str).filter(|it| *it != outer);
        let both = [outer].into_iter().chain(inner).collect::<Vec<_>>().join(" ");
        schema.insert("description".into(), both.into());
    }
    Ok(schema)
}
