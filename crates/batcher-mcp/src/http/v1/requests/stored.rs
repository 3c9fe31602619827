//! Finds what in a body could name a file, a container or anything else that a provider stores.
//!
//! Vendors keep adding such things, so this lists what is known to be safe. Only a string can be a name, or a
//! number in a field that is called an ID. So a new setting that is a number or a switch still passes.

use serde_json::Value;
use url::Url;

use super::{Fields, is_unset};

/// Their values are the caller's own data, and the provider looks nothing up in them.
const DATA: &str = "annotations arguments chat_template_kwargs citations extra_content guided_choice guided_json \
    guided_regex headers input_examples input_schema logit_bias logprobs metadata parameters parsed parsed_arguments \
    parsed_output provider provider_specific_fields reasoning_details schema user_location";

/// Their strings are text or settings. Any objects in them are looked into.
const FIELDS: &str = "action actions allowed_callers allowed_domains allowed_tools audio authorization \
    authorization_token blocked_domains cache_control call_id caller cited_text clear_tool_inputs command commands \
    container content context context_management custom data definition description detail diff display edits effort \
    encoding_format encrypted_content encrypted_index environment error_code exclude_tools file file_data filename \
    filters format function function_call functions generate_summary grammar include inference_geo input input_audio \
    input_type instructions json_schema keep keep_alive keys mcp_server_name mcp_servers media_type messages \
    modalities mode model name namespace operation outcome output output_config output_format page_age path phase \
    prediction prompt_cache_breakpoint prompt_cache_key prompt_cache_options prompt_cache_retention quality query \
    reasoning reasoning_content reasoning_effort reasoning_format refusal require_approval response_format retrieved_at \
    role safety_identifier search_context_size server_description server_label server_name server_url service_tier \
    signature size source speed status stderr stdout stop stop_sequences stream_options summary syntax system text \
    thinking thinking_blocks title tool_call_id tool_calls tool_choice tool_id tool_name tool_use_id tools trigger truncation ttl \
    user verbosity voice web_search_options";

const URLS: &str = "image_url file_url video_url audio_url url";

/// The values of `type`. Anthropic's tools have a date after these.
const TYPES: &str = "adaptive advisor allowed_tools any apply_patch apply_patch_call apply_patch_call_output \
    approximate audio_url auto base64 bash clear_thinking clear_tool_uses click code_execution code_interpreter compact \
    compaction computer computer_call computer_call_output computer_screenshot computer_use_preview content create_file \
    custom custom_tool_call custom_tool_call_output delete_file direct disabled document double_click drag enabled \
    ephemeral exec exit file function function_call function_call_output grammar image image_generation image_url \
    input_audio input_file input_image input_text input_tokens json_object json_schema keypress local local_shell \
    local_shell_call local_shell_call_output mcp mcp_tool_result mcp_tool_use mcp_toolset memory message move namespace \
    none output_text reasoning reasoning_text redacted_thinking refusal screenshot scroll search_result server_tool_use \
    shell shell_call shell_call_output summary_text text text_editor thinking thinking_turns timeout tool tool_reference \
    tool_result tool_search tool_search_tool_bm tool_search_tool_regex \
    tool_use tool_uses type update_file url video_url wait web_fetch web_fetch_result web_fetch_tool_result web_search \
    web_search_preview web_search_result web_search_tool_result web_search_tool_result_error";

/// An item that has one of these is whole, and its `id` is only a label.
const CONTENTS: &str = "call_id content custom encrypted_content function input";

/// The path of the first part of `body` that is not known to be safe.
pub fn first_doubt(body: &Fields) -> Option<String> {
    body.iter().find_map(|(name, value)| Some(format!("{name}{}", in_field(body, name, value)?)))
}

/// The rest of the path.
fn in_field(object: &Fields, name: &str, value: &Value) -> Option<String> {
    let kind = object.get("type").and_then(Value::as_str).unwrap_or_default();
    let is_safe = match (name, value) {
        _ if is_unset(value) || is_among(DATA, name) => true,
        ("input", _) if kind.ends_with("tool_use") => true,
        ("type", Value::String(kind)) => {
            is_among(TYPES, kind.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'))
        }
        ("id", _) if kind == "reasoning" => has(object, "encrypted_content"),
        ("id", _) => CONTENTS.split(' ').any(|name| has(object, name)),
        // An object asks for a new one.
        ("container", Value::String(_)) => false,
        (_, Value::String(url)) if is_among(URLS, name) => is_public(url),
        _ if is_among(FIELDS, name) || is_among(URLS, name) => return inside(value),
        _ => !has_string(value) && !name.ends_with("_id") && !name.ends_with("_ids"),
    };
    (!is_safe).then(String::new)
}

fn inside(value: &Value) -> Option<String> {
    match value {
        Value::Object(fields) => Some(format!(".{}", first_doubt(fields)?)),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(at, item)| Some(format!("[{at}]{}", inside(item)?)))
        }
        _ => None,
    }
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

fn has(object: &Fields, name: &str) -> bool {
    object.get(name).is_some_and(|value| {
        !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())
    })
}

fn has_string(value: &Value) -> bool {
    match value {
        Value::String(_) => true,
        Value::Array(items) => items.iter().any(has_string),
        Value::Object(fields) => fields.values().any(has_string),
        _ => false,
    }
}

/// Gemini reads its own files' URLs, and those of buckets, with the key's rights.
fn is_public(url: &str) -> bool {
    url.starts_with("data:")
        || Url::parse(url).is_ok_and(|url| {
            matches!(url.scheme(), "http" | "https")
                && url.host_str().is_some_and(|host| !host.starts_with("generativelanguage."))
        })
}
