//! Reads the body of a call. Chat completions are the pivot: the other dialects are translated to
//! them, and a plain [`Conversation`] is read from those.

mod conversation;
mod messages;
mod responses;
pub mod signature;
mod stored;

use std::collections::HashMap;

pub use conversation::Conversation;
use llm_batcher_base::api::Api;
use llm_batcher_base::text::excerpt;

use serde_json::{Map, Value, json};

type Fields = Map<String, Value>;

/// Fields that say how a reply is delivered, cached or filed, and not what it is. Merging and
/// translating leave them out.
const INCIDENTAL: [&str; 12] = [
    "model",
    "stream",
    "stream_options",
    "user",
    "safety_identifier",
    "metadata",
    "client_metadata",
    "store",
    "cache_control",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];
/// They refer to what the provider has kept, under a key that all companies share.
const STATEFUL: [&str; 3] = ["previous_response_id", "conversation", "background"];

#[derive(Debug, Clone)]
pub struct Request {
    pub api: Api,
    pub model: String,
    pub streams: bool,
    /// For each choice.
    pub max_tokens: Option<u32>,
    fields: Fields,
    /// As it came, unless a field has been changed.
    text: Option<String>,
}

/// Why no provider could answer a body.
#[derive(Debug)]
pub struct Mistake {
    pub field: Option<&'static str>,
    pub problem: String,
}

/// The part of a call that cannot be merged or translated.
#[derive(Debug, PartialEq)]
pub struct Obstacle(pub String);

impl Obstacle {
    fn field(name: &str) -> Self {
        Self(format!("`{}`", excerpt(name, 60)))
    }

    /// Of an object whose `type` is the trouble. `noun` says what it is.
    fn kind(noun: &str, object: &Value) -> Self {
        Self(format!("{noun} of type `{}`", excerpt(object["type"].as_str().unwrap_or("?"), 60)))
    }
}

impl Request {
    /// Checks only what the batcher itself relies on. The rest is the provider's to judge.
    pub fn parse(api: Api, body: &[u8]) -> Result<Self, Mistake> {
        let unreadable = |cause: String| Mistake {
            field: None,
            problem: format!("the body is not a JSON object ({cause}); send one with a `model`"),
        };
        let text = std::str::from_utf8(body).map_err(|error| unreadable(error.to_string()))?;
        let text = text.trim_start_matches('\u{feff}');
        let fields = match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => return Err(unreadable("it is another kind of value".into())),
            Err(error) => return Err(unreadable(error.to_string())),
        };
        let (model, streams, max_tokens) = Default::default();
        let mut request = Self { api, model, streams, max_tokens, fields, text: Some(text.into()) };
        request.read_options()?;
        request.check_input()?;
        Ok(request)
    }

    fn read_options(&mut self) -> Result<(), Mistake> {
        let model = self.get("model").as_str();
        self.model =
            require(model, "model", "is missing or not a string; /v1/models lists them")?.into();
        let streams =
            self.get("stream").as_bool().or(self.get("stream").is_null().then_some(false));
        self.streams =
            require(streams, "stream", "must be true or false")? && self.api != Api::Embeddings;
        for field in self.api.cap_fields() {
            if !self.get(field).is_null() {
                let tokens = self.get(field).as_f64().filter(|it| *it >= 1.0 && it.fract() == 0.0);
                let tokens = require(tokens, field, "must be a whole number of 1 or more")? as u32;
                self.max_tokens = self.max_tokens.max(Some(tokens));
            }
        }
        Ok(())
    }

    fn check_input(&self) -> Result<(), Mistake> {
        let (field, input) = (self.input_field(), self.get(self.input_field()));
        let items = input.as_array().map_or(&[][..], Vec::as_slice);
        if matches!(self.api, Api::Chat | Api::Messages) {
            let is_sound = !items.is_empty() && items.iter().all(|item| item["role"].is_string());
            let problem = r#"must be a list such as [{"role": "user", "content": "Hello"}]"#;
            return require(is_sound.then_some(()), field, problem);
        }
        if self.api == Api::Responses {
            let refers = items.iter().any(|item| {
                item["type"] == "item_reference"
                    || item.get("type").or(item.get("role")).is_none_or(Value::is_null)
                        && item["id"].is_string()
            });
            let stateful =
                STATEFUL.into_iter().find(|it| !is_unset(self.get(it)) && *self.get(it) != false);
            if let Some(field) = stateful.or(refers.then_some("item_reference")) {
                let problem = "is not served, since this endpoint keeps no state; send the whole \
                               conversation in `input`, with `store` false";
                return require(None, field, problem);
            }
        }
        let is_sound = input.is_string() || !items.is_empty();
        require(is_sound.then_some(()), field, "is missing; give a text or a list")
    }

    fn get(&self, field: &str) -> &Value {
        self.fields.get(field).unwrap_or(&Value::Null)
    }

    pub fn input_field(&self) -> &'static str {
        if matches!(self.api, Api::Chat | Api::Messages) { "messages" } else { "input" }
    }

    pub fn namespaced_tools(&self) -> HashMap<String, [Value; 2]> {
        responses::namespaced(self.get("tools"))
    }

    pub fn wants_stream_usage(&self) -> bool {
        self.get("stream_options")["include_usage"] == true
    }

    /// What it calls its end user, if it names one.
    pub fn end_user(&self) -> Option<String> {
        let names =
            [self.get("user"), self.get("safety_identifier"), &self.get("metadata")["user_id"]];
        let mut names: Vec<String> =
            names.iter().filter(|name| !name.is_null()).map(ToString::to_string).collect();
        names.dedup();
        (!names.is_empty()).then(|| names.join(" "))
    }

    /// Where a project logs its requests, leaving `store` out means true.
    pub fn forbids_storing(&self) -> bool {
        *self.get("store") == false
    }

    pub fn asks_for_storing(&self) -> bool {
        *self.get("store") == true
    }

    /// The first `cache_control` that it has.
    pub fn cache_mark(&self) -> Option<&Value> {
        let messages = self.get(self.input_field()).as_array().into_iter().flatten();
        let lists = messages.clone().map(|message| &message["content"]);
        let parts =
            [self.get("system")].into_iter().chain(lists).filter_map(Value::as_array).flatten();
        let marks = parts.chain(messages).map(|it| &it["cache_control"]);
        marks.chain([self.get("cache_control")]).find(|mark| mark.is_object())
    }

    /// For a company that shares the provider's key with others.
    pub fn refuse_stored_objects(&self) -> Result<(), Mistake> {
        let Some(place) = stored::first_doubt(&self.fields) else { return Ok(()) };
        let problem = format!(
            "`{}` may name something that the provider stores under a key that all companies share; send the content \
             itself, or ask the operator to set `allowStoredObjects` for your company",
            excerpt(&place, 200)
        );
        Err(Mistake { field: None, problem })
    }

    /// The bound on the output of each choice. An embedding has none to speak of.
    pub fn output_cap(&self) -> Option<u32> {
        if self.api == Api::Embeddings { Some(1) } else { self.max_tokens }
    }

    /// Gives it these instructions, if it has none.
    pub fn default_system(&mut self, system: String) {
        let input = self.get(self.input_field()).as_array();
        let field = if self.api == Api::Responses { "instructions" } else { "system" };
        let has_own = input.into_iter().flatten().any(is_instruction) || !is_unset(self.get(field));
        match (self.api, self.fields.get_mut("messages")) {
            _ if has_own || system.is_empty() || self.api == Api::Embeddings => return,
            (Api::Chat, Some(Value::Array(messages))) => {
                messages.insert(0, json!({"role": "system", "content": system}));
            }
            _ => drop(self.fields.insert(field.into(), system.into())),
        }
        self.text = None;
    }

    pub fn take_body(&mut self) -> String {
        self.text.take().unwrap_or_else(|| json!(self.fields).to_string())
    }

    /// The same call as a chat completion, less its cap and what is incidental.
    pub fn to_chat(&self) -> Result<Fields, Obstacle> {
        let is_substance = |(name, value): &(&String, &Value)| match name.as_str() {
            _ if is_unset(value) => false,
            "service_tier" => *value != "auto" && *value != "default",
            "logprobs" | "background" => *value != false,
            "parallel_tool_calls" => !is_unset(self.get("tools")),
            name => !INCIDENTAL.contains(&name) && !self.api.cap_fields().contains(&name),
        };
        let fields = self.fields.iter().filter(is_substance).map(|(name, it)| (name.as_str(), it));
        match self.api {
            Api::Chat => Ok(fields.map(|(name, value)| (name.into(), value.clone())).collect()),
            Api::Responses => responses::to_chat(fields),
            Api::Messages => messages::to_chat(fields),
            Api::Embeddings => Err(Obstacle("embeddings".into())),
        }
    }

    pub fn conversation(&self) -> Result<Conversation, Obstacle> {
        Conversation::of_chat(self.to_chat()?)
    }
}

fn require<T>(value: Option<T>, field: &'static str, problem: &str) -> Result<T, Mistake> {
    value.ok_or_else(|| Mistake { field: Some(field), problem: problem.into() })
}

/// Clients spell a field that they do not use in many ways.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// The fields of `object` that are set.
fn set_fields(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let fields = object.as_object().into_iter().flatten();
    fields.filter(|(_, value)| !is_unset(value)).map(|(name, value)| (name.as_str(), value))
}

fn is_instruction(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

const BETWEEN_PARTS: &str = "\n";

/// Content that is a string, or parts that are all text.
fn text_of(content: &Value) -> Result<String, Obstacle> {
    let text = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text" | "input_text" | "output_text"), Some(text)) => Ok(text.to_owned()),
        _ => Err(Obstacle::kind("content", part)),
    };
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            Ok(parts.iter().map(text).collect::<Result<Vec<_>, _>>()?.join(BETWEEN_PARTS))
        }
        _ => Err(Obstacle("a message without text".into())),
    }
}

/// A chat completion's tool. `parameters` is where the `tool` of another dialect has its schema.
fn function(tool: &Value, parameters: &str) -> Value {
    let names = [("name", "name"), ("description", "description"), ("strict", "strict")];
    let given = names.into_iter().chain([(parameters, "parameters")]);
    let function: Fields = given
        .filter(|(name, _)| !tool[name].is_null())
        .map(|(name, as_chat)| (as_chat.into(), tool[name].clone()))
        .collect();
    json!({"type": "function", "function": function})
}

fn forced(name: &Value) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

fn list<'a>(field: &str, value: &'a Value) -> Result<&'a [Value], Obstacle> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| Obstacle::field(field))
}
