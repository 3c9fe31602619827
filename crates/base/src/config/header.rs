//! A provider's extra headers, whose values may come from environment variables.

use serde::Deserialize;

use super::sections::{Mistake, require, require_variable_name};

/// Those that frame a request, which the HTTP client must write.
const RESERVED: [&str; 4] = ["content-length", "content-type", "transfer-encoding", "connection"];

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "write text, or {\"env\": \"VARIABLE\"}")]
pub enum HeaderValue {
    /// In which `${NAME}` stands for a variable.
    Text(String),
    Variable {
        env: String,
    },
}

impl HeaderValue {
    /// Its text and its variables, by turns.
    fn parts(&self) -> Vec<(&str, Option<&str>)> {
        let mut rest = match self {
            Self::Variable { env } => return vec![("", Some(env))],
            Self::Text(text) => text.as_str(),
        };
        let mut parts = Vec::new();
        while let Some((text, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}')
        {
            // As editors write it in their own `mcp.json`.
            parts.push((text, Some(name.strip_prefix("env:").unwrap_or(name))));
            rest = after;
        }
        parts.push((rest, None));
        parts
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.parts().into_iter().filter_map(|(_, variable)| variable)
    }

    /// The value, or the name of a variable that is not set.
    pub fn resolve(&self, look_up: impl Fn(&str) -> Option<String>) -> Result<String, &str> {
        let mut value = String::new();
        for (text, variable) in self.parts() {
            value += text;
            value += &variable.map_or(Ok(String::new()), |name| look_up(name).ok_or(name))?;
        }
        Ok(value)
    }
}

pub(super) fn validate(name: &str, value: &HeaderValue) -> Result<(), Mistake> {
    let key = format!("headers.{name}");
    let is_token = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let advice = "a header's name holds only letters, digits and hyphens; correct it";
    require(!name.is_empty() && name.chars().all(is_token), &key, advice)?;
    let is_free = !RESERVED.contains(&name.to_lowercase().as_str());
    require(is_free, &key, "the batcher writes this header itself; remove it")?;
    let is_one_line = value.parts().iter().all(|(text, _)| !text.contains(char::is_control));
    require(is_one_line, &key, "write the value on one line")?;
    value.variables().try_for_each(|variable| require_variable_name(Some(variable), &key))
}
