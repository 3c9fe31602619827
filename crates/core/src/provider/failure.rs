//! Sorts a provider's failures by what can be done about them, and words them for the caller.

use std::error::Error as _;

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::Millis;
use serde_json::Value;

use super::Endpoint;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Unreachable,
    Timeout,
    Broken,
    Server,
    Throttled,
    DailyQuota,
    Billing,
    Unauthorised,
    NotFound,
    Oversized,
    Content,
    BadRequest,
    /// The provider said not to retry.
    Hopeless,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub class: Class,
    /// Our own account, which anyone may read.
    pub summary: String,
    /// The provider's words, which may quote any task of the request.
    pub quote: String,
    pub delay: Option<Millis>,
    /// Another batcher has made its own attempts at this one prompt, and `quote` is its verdict.
    pub settled: bool,
}

const BILLING: [&str; 7] = [
    "insufficient_quota",
    "credit_balance",
    "credit balance",
    "billing_",
    "spend_limit",
    "quota_exhausted",
    "budget_exceeded",
];
const OVERSIZED: [&str; 12] = [
    "context_length",
    "context length",
    "context size",
    "context_size",
    "context window",
    "prompt is too long",
    "request too large",
    "too_large",
    "maximum number of tokens",
    "max_tokens is too large",
    "maximum allowed number of output tokens",
    "input length",
];
const CONTENT: [&str; 4] = ["content_filter", "content_policy", "invalid_prompt", "refused"];

impl Failure {
    pub fn new(class: Class, summary: impl Into<String>) -> Self {
        Self { class, summary: summary.into(), quote: String::new(), delay: None, settled: false }
    }

    /// From an `error` value, which came with an HTTP `status` or else inside a stream.
    pub fn reported(status: Option<u16>, error: &Value) -> Self {
        let quote = match error {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            _ => error["message"].as_str().map_or_else(|| error.to_string(), String::from),
        };
        let code = error["code"].as_u64().or_else(|| error["code"].as_str()?.parse().ok());
        let class = classify(status.map(u64::from).or(code), error, &quote.to_lowercase());
        let summary =
            status.map_or("an error in its reply".into(), |status| format!("HTTP {status}"));
        Self { class, summary, quote, delay: None, settled: false }
    }

    pub fn transport(error: reqwest::Error) -> Self {
        let class = if error.is_connect() { Class::Unreachable } else { Class::Broken };
        let error = error.without_url();
        let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
        Self::new(class, root.map_or_else(|| error.to_string(), ToString::to_string))
    }

    /// The verdict of the batcher that has [settled](Self::settled) it.
    pub fn relay(&self, endpoint: &Endpoint) -> String {
        let quote = endpoint.redact(&self.quote);
        format!("provider `{}` reports: {}", endpoint.name, excerpt(&quote, 800))
    }

    /// The cause and the remedy. The provider is quoted only to a task that was `alone`.
    pub fn describe(&self, endpoint: &Endpoint, alone: bool) -> String {
        let Endpoint { name, model, key_source, .. } = endpoint;
        let address = endpoint.address();
        let (what, remedy): (&str, &str) = match self.class {
            Class::Unreachable => (
                &format!("cannot be reached at {address}"),
                "check that it is running and that `baseUrl` is right, then submit again",
            ),
            Class::Timeout => ("timed out", "try again, or raise its `timeoutMs`"),
            Class::Broken => {
                ("sent no complete reply", "try again; if it lasts, check its `baseUrl` and `kind`")
            }
            Class::Server => ("failed", "try again later"),
            Class::Throttled => ("is limiting requests", "try again later"),
            Class::DailyQuota => {
                ("has used up its daily quota", "submit again tomorrow, or raise the quota")
            }
            Class::Billing => (
                "refused for billing reasons",
                "add credit or raise the account's quota, then submit again",
            ),
            Class::Unauthorised => {
                ("refused the API key", &format!("set one that may use this model in {key_source}"))
            }
            Class::NotFound => {
                (&format!("has no model `{model}` at {address}"), "check its `model` and `baseUrl`")
            }
            Class::Hopeless => ("failed and said not to retry", "see the provider's status page"),
            Class::Oversized => (
                "found the request too large for the model's context or limits",
                "shorten the prompt, or give the model a larger context (for Ollama, \
                 OLLAMA_CONTEXT_LENGTH) and state it as `contextTokens`",
            ),
            Class::Content => ("refused the content", "reword the prompt"),
            Class::BadRequest => {
                ("rejected the request", "check the prompt and the provider's settings")
            }
        };
        // A refusal of a key tends to quote part of it.
        let quote = match alone && !self.quote.is_empty() && self.class != Class::Unauthorised {
            true => format!(": {}", excerpt(&endpoint.redact(&self.quote), 400)),
            false => String::new(),
        };
        format!("provider `{name}` {what} ({}{quote}); {remedy}", self.summary)
    }
}

/// Codes are trusted before prose, which may quote a prompt and says "billing" all too readily.
fn classify(status: Option<u64>, error: &Value, prose: &str) -> Class {
    let fields =
        [&error["type"], &error["code"], &error["details"], &error["metadata"]["error_type"]];
    let codes = fields.map(Value::to_string).concat().to_lowercase();
    let any = |text: &str, signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    match status {
        Some(401 | 403) => Class::Unauthorised,
        _ if status == Some(402) || any(&codes, &BILLING) => Class::Billing,
        Some(400) if prose.starts_with("your credit balance") => Class::Billing,
        Some(429) if prose.contains("request too large") => Class::Oversized,
        Some(429) if codes.contains("perday") => Class::DailyQuota,
        Some(429) => Class::Throttled,
        _ if status == Some(413) || any(&codes, &OVERSIZED) || any(prose, &OVERSIZED) => {
            Class::Oversized
        }
        Some(408 | 409 | 500..) => Class::Server,
        _ if any(&codes, &CONTENT) => Class::Content,
        Some(300..400 | 404 | 405) => Class::NotFound,
        Some(400..) => Class::BadRequest,
        _ if any(&codes, &["rate_limit", "slow_down", "insufficient_credits"]) => Class::Throttled,
        _ if any(&codes, &["authentication", "permission", "invalid_api_key"]) => {
            Class::Unauthorised
        }
        _ if any(&codes, &["invalid_request", "invalid_answer"]) => Class::BadRequest,
        _ => Class::Server,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn failures_are_sorted_by_their_remedy() {
        let gemini = |quota| json!({"message": "check your plan and billing", "details": [{"violations": [{"quotaId": quota}]}]});
        for (status, error, expected) in [
            (Some(429), json!({"type": "insufficient_quota"}), Class::Billing),
            (
                Some(429),
                json!({"details": {"error_code": "enforced_spend_limit_reached"}}),
                Class::Billing,
            ),
            (Some(429), json!({"message": "Request too large for model"}), Class::Oversized),
            (Some(429), gemini("RequestsPerDay"), Class::DailyQuota),
            (Some(429), gemini("RequestsPerMinute"), Class::Throttled),
            (Some(500), json!({"type": "exceed_context_size_error"}), Class::Oversized),
            (Some(400), json!("Context size has been exceeded"), Class::Oversized),
            (Some(400), json!({"code": "content_filter"}), Class::Content),
            (Some(400), json!({"message": "bad prompt: billing_error"}), Class::BadRequest),
            (Some(529), json!({"type": "overloaded_error"}), Class::Server),
            (None, json!({"code": 502, "message": "busy"}), Class::Server),
            (None, json!({"code": "429"}), Class::Throttled),
            (None, json!({"type": "rate_limit_error"}), Class::Throttled),
        ] {
            assert_eq!(Failure::reported(status, &error).class, expected, "{error}");
        }
    }
}
