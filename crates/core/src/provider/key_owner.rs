//! Whose key BATCHER_API_KEY is. An installer asks for one key, and the variable's name does not
//! say where it may go; so the model's name must, and in doubt it goes nowhere.

use llm_batcher_base::config::ProviderKind;

pub const VARIABLE: &str = "BATCHER_API_KEY";

/// `has_server`: the user has given the address of an OpenAI-compatible server.
pub fn owner(key: &str, model: &str, has_server: bool) -> Result<ProviderKind, String> {
    let meant = if has_server { Some(ProviderKind::Openai) } else { vendor_of_model(model) };
    // Neither message quotes the model, in case the two fields were swapped.
    let meant = meant.ok_or(
        "the model's name does not say whose key this is. Write it in full, as in \
         `claude-haiku-4-5` or `gpt-6-luna`, or give the server's address (OPENAI_BASE_URL)",
    )?;
    match (key.starts_with("sk-ant-"), key.starts_with("sk-proj-"), meant) {
        (true, _, ProviderKind::Openai) => Err("the key is Anthropic's, and would go to someone \
             else. Name a `claude…` model and no server's address, or change the key"
            .into()),
        (_, true, ProviderKind::Anthropic) => {
            Err("the key is OpenAI's, and would go to Anthropic. \
             Name one of OpenAI's models, or change the key"
                .into())
        }
        _ => Ok(meant),
    }
}

fn vendor_of_model(model: &str) -> Option<ProviderKind> {
    match model.to_lowercase().trim_start_matches("ft:").as_bytes() {
        name if name.starts_with(b"claude") => Some(ProviderKind::Anthropic),
        // Its weights are open, and others serve it.
        name if name.starts_with(b"gpt-oss") => None,
        name if name.starts_with(b"gpt-") => Some(ProviderKind::Openai),
        [b'o', b'1'..=b'9', ..] => Some(ProviderKind::Openai),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use ProviderKind::{Anthropic, Openai};

    use super::*;

    #[test]
    fn a_key_goes_where_the_models_name_says_or_nowhere() {
        for (key, model, has_server, expected) in [
            ("sk-ant-x", "Claude-Haiku-4-5", false, Some(Anthropic)),
            ("sk-proj-x", "gpt-6-luna", false, Some(Openai)),
            ("sk-x", "ft:o4-mini:acme", false, Some(Openai)),
            ("sk-or-x", "claude-haiku-4-5", true, Some(Openai)),
            ("x", "haiku", false, None),
            ("x", "olmo2", false, None),
            ("x", "gpt-oss-20b", false, None),
            ("sk-ant-x", "gpt-6-luna", false, None),
            ("sk-ant-x", "llama3.2", true, None),
            ("sk-proj-x", "claude-haiku-4-5", false, None),
        ] {
            assert_eq!(owner(key, model, has_server).ok(), expected, "{key} for {model}");
        }
    }
}
