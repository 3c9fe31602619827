//! Asks a provider to cache what requests share.

use serde_json::{Value, json};

use super::{Call, Endpoint};
use crate::policy::dialect::Optional;
use crate::policy::tokens::Estimate;

/// The shortest prefix that most models cache, in tokens.
const USUAL_MINIMUM: f64 = 1_024.0;
/// The others, by a part of their names, as LiteLLM 1.114 lists them.
const MINIMUMS: [(f64, &[&str]); 3] = [
    (
        512.0,
        &["claude-haiku-5", "claude-sonnet-5-5", "claude-opus-5", "claude-fable", "claude-mythos"],
    ),
    (2_048.0, &["claude-opus-4-7", "gemini-2-5-pro"]),
    (
        4_096.0,
        &[
            "claude-haiku-4-5",
            "claude-opus-4-5",
            "claude-opus-4-6",
            "gemini-3-",
            "gemini-4",
            "gemini-flash-latest",
            "gemini-pro-latest",
        ],
    ),
];

pub fn minimum(model: &str) -> f64 {
    let model = model.to_lowercase().replace('.', "-");
    let listed = MINIMUMS.iter().find(|(_, names)| names.iter().any(|name| model.contains(name)));
    listed.map_or(USUAL_MINIMUM, |(tokens, _)| *tokens)
}

/// The instructions as text blocks with `marker` set to `value`, if they are long enough to cache.
///
/// The caller's text has a mark of its own, so that lone requests and batches share its entry.
pub fn marked(endpoint: &Endpoint, call: &Call, marker: &str, value: &Value) -> Option<Vec<Value>> {
    let prompt = call.prompts.first().filter(|_| call.has(Optional::CacheMarks))?;
    let minimum = endpoint.terms.tariff.cache_minimum;
    let is_long = |text: &str| {
        text.len() as f64 >= minimum && f64::from(Estimate::of(text).at_most()) >= minimum
    };
    let texts = match prompt.instructions() {
        _ if is_long(&prompt.system) => vec![prompt.system.clone(), prompt.guidance.clone()],
        whole if is_long(&whole) => vec![whole],
        _ => return None,
    };
    let block = |text: String| json!({"type": "text", "text": text, marker: value});
    Some(texts.into_iter().filter(|text| !text.is_empty()).map(block).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_has_its_minimum_under_any_gateways_name() {
        let models = ["claude-haiku-4-5-20251001", "anthropic/claude-haiku-5.5", "gpt-6-luna", ""];
        assert_eq!(models.map(minimum), [4_096.0, 512.0, 1_024.0, 1_024.0]);
    }
}
