//! Gemini signs its tool calls, and refuses a later turn that lacks the signature. Responses have no field for one and
//! this endpoint keeps no state, so it travels in the call's ID, which every client gives back.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use serde_json::{Value, json};

const SEPARATOR: &str = "__signed__";

pub fn join(id: &str, signature: &str) -> String {
    if signature.is_empty() {
        id.into()
    } else {
        format!("{id}{SEPARATOR}{}", URL_SAFE_NO_PAD.encode(signature))
    }
}

/// The provider's own ID, and any signature.
pub fn split(joined: &Value) -> (&str, String) {
    let joined = joined.as_str().unwrap_or_default();
    let decode = |text| String::from_utf8(URL_SAFE_NO_PAD.decode(text).ok()?).ok();
    joined
        .split_once(SEPARATOR)
        .and_then(|(id, text)| Some((id, decode(text)?)))
        .unwrap_or((joined, String::new()))
}

/// Puts any `signature` where the `call` of a chat completion has it.
pub fn add_to(call: &mut Value, signature: &str) {
    if !signature.is_empty() {
        call["extra_content"] = json!({"google": {"thought_signature": signature}});
    }
}
