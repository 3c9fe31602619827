//! Asks a provider to cache what requests share.

use serde_json::{Value, json};

use super::{Call, Endpoint};
use crate::policy::optional::Optional;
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

/// The field that asks for the text up to the end of a block to be cached.
pub struct Mark(&'static str, Value);

impl Mark {
    pub fn anthropic() -> Self {
        Self("cache_control", json!({"type": "ephemeral"}))
    }

    pub fn openai() -> Self {
        Self("prompt_cache_breakpoint", json!({"mode": "explicit"}))
    }

    fn block(&self, text: &str) -> Value {
        json!({"type": "text", "text": text, self.0: self.1})
    }
}

/// The content of the system message, if there is one, and the turns. With a `mark`, each shared part that is
/// long enough to cache has it.
///
/// The caller's text has a mark of its own, so that lone requests and batches share its entry.
pub fn marked(endpoint: &Endpoint, call: &Call, mark: Option<Mark>) -> (Option<Value>, Vec<Value>) {
    let prompt = &call.prompts[0];
    let (instructions, mut turns) = (prompt.instructions(), prompt.messages().collect::<Vec<_>>());
    let plain = || Some(&*instructions).filter(|text| !text.trim().is_empty()).map(Value::from);
    let Some(mark) = mark.filter(|_| call.has(Optional::CacheMarks)) else {
        return (plain(), turns);
    };
    let is_long = |texts: &[&str]| {
        let minimum = endpoint.terms.prices.cache_minimum;
        texts.iter().map(|text| text.len()).sum::<usize>() as f64 >= minimum
            && f64::from(texts.iter().copied().map(Estimate::of).sum::<Estimate>().at_most())
                >= minimum
    };
    let earlier: Vec<&str> = prompt.history.iter().map(|turn| turn.content.as_str()).collect();
    // The turns of a call that goes alone may never come again, and writing them costs more.
    if let Some(last) = earlier.last().filter(|last| call.shares_history && !last.trim().is_empty())
        && is_long(&[&[&*instructions], &*earlier].concat())
    {
        turns[earlier.len() - 1]["content"] = json!([mark.block(last)]);
    }
    let texts: &[&str] = match () {
        () if is_long(&[&prompt.system]) => &[&prompt.system, &prompt.guidance],
        () if is_long(&[&instructions]) => &[&instructions],
        () => return (plain(), turns),
    };
    (
        Some(texts.iter().filter(|text| !text.is_empty()).map(|text| mark.block(text)).collect()),
        turns,
    )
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
