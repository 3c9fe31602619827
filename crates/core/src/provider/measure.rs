//! Reads from a body that someone else wrote how large it is, and what else adds to its cost.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use llm_batcher_base::api::Api;
use serde_json::{Map, Value};

use crate::attachment::{Media, picture_tokens};
use crate::policy::packing::Size;
use crate::policy::spending::{Demands, LONGEST_OUTPUT, Service, Unknown};

/// What the rate limit is charged for a picture or a file until the provider has counted it.
const MEDIA_TOKENS: u32 = 1_600;
/// The starts of the types of tools that the caller runs. The provider runs, and bills, any other.
const CALLERS_TOOLS: [&str; 10] = [
    "function",
    "custom",
    "namespace",
    "computer",
    "bash",
    "text_editor",
    "memory",
    "shell",
    "local_shell",
    "apply_patch",
];
/// Fields with which the provider does work of its own.
const TOOL_FIELDS: [&str; 8] = [
    "web_search_options",
    "search_parameters",
    "plugins",
    "mcp_servers",
    "container",
    "context_management",
    "fallbacks",
    "prompt",
];
/// In the names of models that search unasked.
const SEARCHING_MODELS: [&str; 4] = ["search", ":online", "sonar", "compound"];

/// Of a caller's `body` for `model`. Only its text counts as characters.
pub fn call(body: &str, model: &str) -> (Size, Demands) {
    let Ok(Value::Object(fields)) = serde_json::from_str(body) else {
        return (Size::of(body), Demands::default());
    };
    let mut measure = Measure { is_claude: model.contains("claude"), demands: of_fields(&fields) };
    let size = fields.values().map(|value| measure.size(value)).sum();
    (size, measure.demands)
}

/// What a provider with this `model` and `extra_body` adds to every request.
pub fn provider(model: &str, extra_body: &Map<String, Value>) -> Demands {
    let caps = Api::Chat.cap_fields().iter().filter_map(|name| extra_body.get(*name));
    let fixed_cap = match caps.map(Value::as_f64).reduce(|a, b| a.or(b)) {
        Some(Some(tokens)) => tokens as u32,
        // A null takes our cap away.
        Some(None) => LONGEST_OUTPUT,
        None => 0,
    };
    let mut demands = Demands { fixed_cap, ..of_fields(extra_body) };
    if SEARCHING_MODELS.iter().any(|name| model.contains(name)) {
        demands.unknown = Unknown::Tools;
    }
    demands
}

fn of_fields(body: &Map<String, Value>) -> Demands {
    let field = |name: &str| body.get(name).unwrap_or(&Value::Null);
    // Some servers take a number that is written as a string.
    let number = |name| field(name).as_f64().or_else(|| field(name).as_str()?.parse().ok());
    let service = |name| field(name).as_str().map(Service::named).unwrap_or_default();
    let is_providers = |tool: &Value| {
        let kind = tool["type"].as_str().unwrap_or("custom");
        let is_hosted = tool["environment"]["type"].as_str().is_some_and(|place| place != "local");
        is_hosted || !CALLERS_TOOLS.iter().any(|start| kind.starts_with(start))
    };
    let has_tools = TOOL_FIELDS.iter().any(|name| !field(name).is_null())
        || field("tools").as_array().is_some_and(|tools| tools.iter().any(is_providers));
    Demands {
        choices: number("n").unwrap_or(0.0).max(number("best_of").unwrap_or(0.0)) as u32,
        service: service("service_tier").max(service("speed")),
        unknown: if has_tools { Unknown::Tools } else { Unknown::Nothing },
        ..Demands::default()
    }
}

struct Measure {
    is_claude: bool,
    demands: Demands,
}

impl Measure {
    fn size(&mut self, value: &Value) -> Size {
        match value {
            Value::String(text) => Size::of(text),
            // The input of an embedding can be a list of tokens.
            Value::Number(_) => Size { tokens: 1, characters: 0 },
            Value::Array(items) => items.iter().map(|item| self.size(item)).sum(),
            Value::Object(fields) => self.size_of_part(value, fields),
            Value::Null | Value::Bool(_) => Size::default(),
        }
    }

    fn size_of_part(&mut self, part: &Value, fields: &Map<String, Value>) -> Size {
        self.demands.caches_for_an_hour |=
            part["ttl"] == "1h" || part["cache_control"]["ttl"] == "1h";
        let is_text_document =
            part["source"]["type"] == "text" || part["source"]["type"] == "content";
        let most_tokens = match part["type"].as_str().unwrap_or_default() {
            "image_url" | "input_image" | "image" | "computer_screenshot" => {
                self.picture_tokens(part)
            }
            "file" | "input_file" | "input_audio" | "audio_url" | "video_url" => None,
            "document" if !is_text_document => None,
            // A tool's arguments are text to the model, whatever they look like.
            "tool_use" => return Size::of(&part.to_string()),
            _ => return fields.values().map(|value| self.size(value)).sum(),
        };
        self.demands = self.demands.and(match most_tokens {
            Some(tokens) => Demands {
                picture_tokens: tokens.saturating_sub(MEDIA_TOKENS),
                ..Demands::default()
            },
            None => Demands { unknown: Unknown::Input, ..Demands::default() },
        });
        Size { tokens: MEDIA_TOKENS, characters: 0 }
    }

    /// The most that a picture can take, if that can be known.
    fn picture_tokens(&self, part: &Value) -> Option<u32> {
        match pixels(part) {
            _ if !self.is_claude
                && (part["detail"] == "low" || part["image_url"]["detail"] == "low") =>
            {
                Some(MEDIA_TOKENS)
            }
            Some(Media::Image { width, height, .. }) => {
                Some(picture_tokens(width, height, self.is_claude))
            }
            _ => self.is_claude.then(|| picture_tokens(u32::MAX, u32::MAX, true)),
        }
    }
}

/// Of a picture that is in the body.
fn pixels(part: &Value) -> Option<Media> {
    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
    let data = part["source"]["data"].as_str().or_else(|| Some(url?.split_once(";base64,")?.1))?;
    Media::of_image(&BASE64_STANDARD.decode(data).ok()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_picture_counts_by_its_pixels_and_not_by_its_bytes() {
        // A GIF's header: 4032 by 3024 pixels.
        let photo = [b"GIF89a\xc0\x0f\xd0\x0b".as_slice(), &[0; 100_000]].concat();
        let inline = format!("data:image/gif;base64,{}", BASE64_STANDARD.encode(photo));
        for (url, model, most, unknown) in [
            (&*inline, "gpt-6-luna", 14_364, Unknown::Nothing),
            (&*inline, "claude-haiku-5-5", 4_784, Unknown::Nothing),
            ("https://example.com/a.png", "claude-haiku-5-5", 4_784, Unknown::Nothing),
            ("https://example.com/a.png", "gpt-6-luna", MEDIA_TOKENS, Unknown::Input),
        ] {
            let body = json!({"input": [{"type": "input_image", "image_url": url}]});
            let (size, demands) = call(&body.to_string(), model);
            assert_eq!((size.tokens + demands.picture_tokens, demands.unknown), (most, unknown));
        }
    }

    #[test]
    fn tokens_count_one_each_and_only_a_providers_own_tools_are_unknown() {
        assert_eq!(call(r#"{"input": [[101, 7592], [102]]}"#, "m").0.tokens, 3);
        let unknown = |tool| call(&json!({"tools": [tool]}).to_string(), "m").1.unknown;
        assert_eq!(unknown(json!({"name": "lookup"})), Unknown::Nothing);
        assert_eq!(unknown(json!({"type": "yet_to_be_invented"})), Unknown::Tools);
    }
}
