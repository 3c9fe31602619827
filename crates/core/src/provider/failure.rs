//! Sorts a provider's failures by what can be done about them, and words them for the caller.

use std::error::Error as _;

use llm_batcher_base::places;
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::Millis;
use serde_json::Value;

use super::{Endpoint, redact};
use crate::api_call::Refusal;
use crate::failure::{Code, Parts, TaskFailure};
use crate::policy::optional::Optional;

/// Of a provider's words: what is kept to sort them by, and what is shown.
const LONGEST_QUOTE: usize = 4_000;
const LONGEST_SHOWN: usize = 500;
const PROXY_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Unreachable,
    /// Its certificate is not one that this machine trusts.
    Untrusted,
    Timeout,
    Idle,
    Broken,
    Server,
    Throttled,
    DailyQuota,
    Billing,
    Unauthorised,
    /// The key is known, but may not do this: from here, or with this model.
    Forbidden,
    NotFound,
    Oversized,
    Content,
    /// The model takes no attachment of the kind that was sent.
    Media,
    BadRequest,
    /// The provider said not to retry.
    Hopeless,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub class: Class,
    /// Our own account, which anyone may read.
    pub summary: String,
    /// The provider's words, which may quote the key and any task of the request.
    pub quote: String,
    pub objection: Option<Objection>,
    /// The status and the `error` value, if the provider sent one.
    pub report: Option<Box<(Option<u64>, Value)>>,
    pub delay: Option<Millis>,
    /// Another batcher has made its own attempts at this one prompt, and `quote` is its verdict.
    pub settled: bool,
}

const BILLING: &[&str] = &[
    "insufficient_quota",
    "credit_balance",
    "credit balance",
    "billing_",
    "spend_limit",
    "quota_exhausted",
    "budget_exceeded",
];
/// Anthropic's and xAI's, which come with no code of their own.
const BILLING_PROSE: &[&str] = &[
    "your credit balance",
    "api usage limits",
    "all available credits",
    "have any credits",
    "monthly spending limit",
];
const BAD_KEY: &[&str] = &["api_key_invalid", "invalid_api_key", "authentication"];
/// Gemini's and xAI's, which come with a 400.
const BAD_KEY_PROSE: &[&str] = &["api key not valid", "api key expired", "incorrect api key"];
const OVERSIZED: &[&str] = &[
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
    "json_values_limit",
];
const CONTENT: &[&str] = &["content_filter", "content_policy", "invalid_prompt", "refused"];
/// How servers say that a model takes only text: in these words, or with one of each of the next two lists.
const TEXT_ONLY: &[&str] =
    &["content must be a string", "invalid message format", "required for image input"];
const LACKING: &[&str] = &[
    "not support",
    "n't support",
    "only supported",
    "unsupported content",
    "unknown variant",
    "no endpoints",
    "not a multi",
];
const MEDIA: &[&str] = &["image", "vision", "modal", "pdf", "file", "document", "content"];
/// These are about one file.
const OF_ONE_FILE: &[&str] =
    &["format is", "size", "exceed", "large", "corrupt", "animated", "encrypted", "pages"];
const UNKNOWN_FIELD: &[&str] = &[
    "unsupported",
    "not support",
    "unrecogni",
    "not accept",
    "additional propert",
    "unknown",
    "unexpected",
    "extra_forbidden",
    "not permitted",
    "not allowed",
    "unavailable",
    "invalid parameter",
    "must be verified",
];
/// In this order, since `stream_options` is also about streams.
const OPTIONAL_FIELDS: [(Optional, &[&str]); 6] = [
    (Optional::StreamUsage, &["stream_options", "include_usage"]),
    (Optional::CacheMarks, &["prompt_cache_", "cache_control"]),
    (Optional::CapName, &["max_tokens", "max_completion_tokens"]),
    (Optional::Streaming, &["'stream'", "\"stream\"", "`stream`", "streaming"]),
    (Optional::Store, &["'store'", "\"store\"", "`store`", ": store"]),
    (Optional::Temperature, &["temperature"]),
];
/// Said of a schema that would be taken with fewer answers in it.
const SCHEMA_SIZE: &[&str] = &["too many", "too large", "too complex", "exceed", "(limit"];
const SCHEMA_FIELDS: &[&str] = &["response_format", "json_schema", "output_config", "structured"];

/// What a rejection finds fault with.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Objection {
    Field(Optional),
    /// Any enforced schema.
    Schemas,
    ThisSchema,
    SchemaSize,
    /// The flex tier.
    Tier,
}

impl Objection {
    /// Whether `text` has any of the words by which an objection to `part` is known.
    pub fn is_named_in(part: Optional, text: &str) -> bool {
        let text = text.to_lowercase();
        OPTIONAL_FIELDS.iter().any(|(field, names)| *field == part && any(&text, names))
    }
}

impl Failure {
    pub fn new(class: Class, summary: impl Into<String>) -> Self {
        let (quote, objection, report, delay, settled) = Default::default();
        Self { class, summary: summary.into(), quote, objection, report, delay, settled }
    }

    /// The end of a reply in which the model or a filter declined to answer.
    pub fn declined() -> Self {
        Self::new(Class::Content, "the model declined to answer")
    }

    pub fn status(&self) -> Option<u64> {
        self.report.as_ref()?.0
    }

    pub fn is_declined(&self) -> bool {
        self.class == Class::Content && self.report.is_none()
    }

    /// Whether the provider did not answer, and may do so later.
    pub fn is_silence(&self) -> bool {
        use Class::{Broken, Idle, Server, Timeout, Unreachable, Untrusted};
        matches!(self.class, Unreachable | Untrusted | Timeout | Idle | Broken | Server)
    }

    /// Whether the provider may have done what was asked, all the same.
    pub fn may_have_taken_effect(&self) -> bool {
        let is_refusal =
            self.status().is_some_and(|it| (300..500).contains(&it) && ![408, 409].contains(&it));
        !is_refusal && !matches!(self.class, Class::Unreachable | Class::Untrusted)
    }

    /// Of a flex request: whether there was no room for it. A 429 that names the rate limit holds for all tiers.
    pub fn is_lack_of_capacity(&self) -> bool {
        let Some((status, error)) = self.report.as_deref() else { return false };
        let words = error.to_string().to_lowercase().replace('_', " ");
        let says_so = any(&words, &["resource unavailable", "capacity", "flex"]);
        match self.class {
            Class::Throttled => says_so || !words.contains("rate limit"),
            Class::Server => says_so || matches!(status, Some(408 | 503)),
            _ => *status == Some(498),
        }
    }

    /// From one of the errors for which a provider's batch failed as a whole.
    pub fn of_batch(error: &Value) -> Self {
        let code = error["code"].as_str().unwrap_or_default();
        let status = match () {
            () if code == "model_not_found" => 404,
            () if any(code, &["server", "internal", "timeout", "unavailable"]) => 500,
            () => 400,
        };
        Self { summary: "an error in a batch".into(), ..Self::reported(Some(status), error) }
    }

    /// Whether it comes from an Azure deployment that serves only the Batch API.
    pub fn is_of_batch_deployment(&self) -> bool {
        let is_unsupported =
            self.report.as_ref().is_some_and(|it| it.1["code"] == "OperationNotSupported");
        is_unsupported && self.class == Class::BadRequest
    }

    /// Whether the provider finds fault with the model that is configured.
    pub fn names_model(&self, endpoint: &Endpoint) -> bool {
        let has_code = self.report.as_ref().is_some_and(|it| it.1["code"] == "model_not_found");
        has_code || self.quote.contains(&endpoint.model)
    }

    /// The provider's own error, for the caller whose request it is about.
    pub fn as_invalid(&self, endpoint: &Endpoint) -> Option<Refusal> {
        fn redact(value: &mut Value, endpoint: &Endpoint) {
            match value {
                Value::String(text) => *text = endpoint.redact(text),
                Value::Array(items) => items.iter_mut().for_each(|it| redact(it, endpoint)),
                Value::Object(fields) => fields.values_mut().for_each(|it| redact(it, endpoint)),
                _ => {}
            }
        }
        let (status, mut error) = self.report.as_deref()?.clone();
        redact(&mut error, endpoint);
        let status = status.filter(|status| (400..500).contains(status) && *status != 429);
        Some(Refusal::Invalid { status: status.map_or(400, |status| status as u16), error })
    }

    /// From an `error` value, which came with an HTTP `status` or else inside a stream.
    pub fn reported(status: Option<u16>, error: &Value) -> Self {
        let summary =
            status.map_or("an error in its reply".into(), |status| format!("HTTP {status}"));
        let quote = excerpt(&words(error), LONGEST_QUOTE).into_owned();
        let code = error["code"].as_u64().or_else(|| error["code"].as_str()?.parse().ok());
        let (status, prose) = (status.map(u64::from).or(code), quote.to_lowercase());
        let class = classify(status, error, &prose);
        let (objection, report) =
            (objection(class, &prose), Some(Box::new((status, error.clone()))));
        Self { quote, objection, report, ..Self::new(class, summary) }
    }

    /// Sorts it again, knowing that its request had attachments. Some servers refuse those with a 404 or a 500.
    pub fn note_attachments(&mut self) {
        let prose = self.quote.to_lowercase();
        let says_so = any(&prose, TEXT_ONLY)
            || any(&prose, LACKING) && any(&prose, MEDIA) && !any(&prose, OF_ONE_FILE);
        let is_vague = matches!(self.class, Class::BadRequest | Class::NotFound | Class::Server);
        if says_so && is_vague && self.objection.is_none() {
            self.class = Class::Media;
        }
    }

    /// Of a request with attachments: whether it may be because the model takes none, although it does not say so.
    pub fn may_refuse_media(&self) -> bool {
        self.class == Class::BadRequest
            && self.objection.is_none()
            && !any(&self.quote.to_lowercase(), OF_ONE_FILE)
    }

    /// Sorts it again without what it echoes of `prompts`, so that no task speaks for the provider.
    pub fn discount<'a>(&mut self, prompts: impl Iterator<Item = &'a str>) {
        let Some((status, error)) = self.report.as_deref() else { return };
        let own = redact::prompts(&self.quote, prompts, redact::ECHO).to_lowercase();
        let class = classify(*status, error, &own);
        if class != classify(*status, error, &self.quote.to_lowercase()) {
            self.class = class;
        }
        self.objection = objection(self.class, &own);
    }

    pub fn transport(error: reqwest::Error) -> Self {
        let (is_connect, error) = (error.is_connect(), error.without_url());
        let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
        let summary = root.map_or_else(|| error.to_string(), ToString::to_string);
        let class = match is_connect {
            true if summary.contains("certificate") => Class::Untrusted,
            true => Class::Unreachable,
            false => Class::Broken,
        };
        Self::new(class, summary)
    }

    /// A 404 in no API's form: from a wrong URL, or from a proxy whose server is restarting.
    pub fn is_bare_not_found(&self) -> bool {
        matches!(self.report.as_deref(), Some((Some(404), Value::String(text))) if !text.contains("model"))
    }

    /// What it means for a task, with the provider's words less any key.
    pub fn of_task(&self, endpoint: &Endpoint) -> TaskFailure {
        let code = match self.class {
            Class::DailyQuota | Class::Billing => Code::QuotaExhausted,
            Class::Throttled => Code::RateLimited,
            Class::Oversized => Code::TooLarge,
            Class::Content => Code::Refused,
            _ => Code::ProviderError,
        };
        let (name, quote) = (&endpoint.name, endpoint.redact(&self.quote));
        if self.settled {
            return code.because(format!("provider `{name}` reports")).quote(excerpt(&quote, 800));
        }
        let (what, remedy) = self.explain(endpoint);
        let parts = Parts {
            cause: format!("provider `{name}` {what}"),
            detail: self.summary.clone(),
            quote: excerpt(&quote, LONGEST_SHOWN).into(),
            remedy,
            status: self.status().filter(|status| (300..600).contains(status)),
            is_rejection: matches!(self.class, Class::BadRequest | Class::Media),
            ..Parts::default()
        };
        TaskFailure { code, parts: parts.into() }
    }

    /// What the provider did, and the remedy.
    fn explain(&self, endpoint: &Endpoint) -> (String, String) {
        let Endpoint { model, key_source, .. } = endpoint;
        let address = endpoint.address();
        let proxy = PROXY_VARIABLES.into_iter().find(|name| places::variable(name).is_some());
        let (what, remedy): (&str, &str) = match self.class {
            Class::Unreachable => (
                &format!("cannot be reached at {address}"),
                &match proxy.filter(|_| !endpoint.is_local()) {
                    Some(proxy) => {
                        format!("check the proxy in {proxy}, and that `baseUrl` is right")
                    }
                    None => "check that it is running and that `baseUrl` is right".into(),
                },
            ),
            Class::Untrusted => (
                &format!("shows a certificate at {address} that is not trusted"),
                "if your network or the server has its own certificate authority, install it, or on \
                 Linux name its PEM file in SSL_CERT_FILE",
            ),
            Class::Timeout => ("timed out", "try again, or raise its `timeoutMs`"),
            Class::Idle => ("was silent", "if the model is that slow, raise its `idleTimeoutMs`"),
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
            Class::Forbidden => (
                "denied access",
                &format!("check what the account, and the key in {key_source}, may use"),
            ),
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
            Class::Media => (
                &format!("does not take images or scanned PDFs for model `{model}`"),
                "use a model that reads them, or convert the files to text",
            ),
            Class::BadRequest if self.is_of_batch_deployment() => (
                "rejected the request",
                "if its `model` is a batch deployment, name that as `batchModel`, and a standard one as `model`",
            ),
            Class::BadRequest if self.objection == Some(Objection::Tier) => {
                ("rejected the request", "use the standard tier, or give a fallback to it")
            }
            Class::BadRequest => {
                ("rejected the request", "check the provider's settings and the prompt")
            }
        };
        (what.into(), remedy.into())
    }
}

/// The part of the request that a failure names as its cause, if any.
fn objection(class: Class, prose: &str) -> Option<Objection> {
    let is_unknown = any(prose, UNKNOWN_FIELD);
    let is_objected_to = |(field, names): &(Optional, &[&str])| match field {
        Optional::Temperature => {
            any(prose, names) && !any(prose, SCHEMA_FIELDS) && !prose.contains("schema")
        }
        // These are also named when their value, or something else, is at fault.
        Optional::CapName | Optional::Streaming | Optional::Store => {
            is_unknown && any(prose, names) && !any(prose, SCHEMA_FIELDS)
        }
        _ => any(prose, names),
    };
    let field =
        OPTIONAL_FIELDS.into_iter().find(is_objected_to).filter(|_| class == Class::BadRequest);
    let names_schema = any(&prose.replace("json_schema", ""), &["schema", "grammar"]);
    match field {
        Some((field, _)) => Some(Objection::Field(field)),
        _ if class == Class::BadRequest
            && any(prose, &["service_tier", "service tier", "flex"]) =>
        {
            Some(Objection::Tier)
        }
        // Anthropic has the effort beside the schema, in `output_config`.
        _ if !matches!(class, Class::BadRequest | Class::Server) || prose.contains("effort") => {
            None
        }
        _ if names_schema && any(prose, SCHEMA_SIZE) => Some(Objection::SchemaSize),
        _ if names_schema => Some(Objection::ThisSchema),
        _ if !any(prose, SCHEMA_FIELDS) => None,
        _ => Some(if is_unknown { Objection::Schemas } else { Objection::ThisSchema }),
    }
}

/// All that `error` says of its cause.
fn words(error: &Value) -> String {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    let Some(mut words) = error["message"].as_str().map(String::from) else { return text(error) };
    if let Some(param) = error["param"].as_str().filter(|param| !words.contains(param)) {
        words += &format!(" (`{param}`)");
    }
    // OpenRouter's own message is only "Provider returned error".
    let raw = &error["metadata"]["raw"];
    let inner = raw.as_str().and_then(|raw| serde_json::from_str::<Value>(raw).ok());
    let upstream = inner.as_ref().unwrap_or(raw)["error"]["message"].as_str();
    match upstream.map_or_else(|| text(raw), String::from) {
        cause if cause.is_empty() => words,
        cause => format!("{words}: {cause}"),
    }
}

fn any(text: &str, signs: &[&str]) -> bool {
    signs.iter().any(|sign| text.contains(sign))
}

/// Codes are trusted before prose, which may quote a prompt and says "billing" all too readily.
fn classify(status: Option<u64>, error: &Value, prose: &str) -> Class {
    let metadata = &error["metadata"];
    let fields = [&error["type"], &error["code"], &error["details"], &metadata["error_type"]];
    let codes = fields.map(Value::to_string).concat().to_lowercase();
    let is_flagged = !metadata["flagged_input"].is_null() || metadata["reasons"].is_array();
    match status {
        Some(401) => Class::Unauthorised,
        // OpenRouter's: the credit is only held by requests in flight.
        Some(402) if metadata["reason"] == "in_flight_budget_exhausted" => Class::Throttled,
        _ if status == Some(402) || any(&codes, BILLING) => Class::Billing,
        Some(400 | 403) if is_flagged || any(&codes, CONTENT) => Class::Content,
        Some(400 | 403 | 429) if any(prose, BILLING_PROSE) => Class::Billing,
        Some(400 | 403) if any(&codes, BAD_KEY) || any(prose, BAD_KEY_PROSE) => Class::Unauthorised,
        Some(403) => Class::Forbidden,
        Some(429) if prose.contains("request too large") => Class::Oversized,
        Some(429) if codes.contains("perday") => Class::DailyQuota,
        Some(429) => Class::Throttled,
        _ if status == Some(413) || any(&codes, OVERSIZED) || any(prose, OVERSIZED) => {
            Class::Oversized
        }
        Some(408 | 409 | 500..) => Class::Server,
        _ if any(&codes, CONTENT) => Class::Content,
        Some(300..400 | 404 | 405) => Class::NotFound,
        Some(400..) => Class::BadRequest,
        _ if any(&codes, &["rate_limit", "slow_down", "insufficient_credits"]) => Class::Throttled,
        _ if any(&codes, BAD_KEY) => Class::Unauthorised,
        _ if codes.contains("permission") => Class::Forbidden,
        _ if any(&codes, &["invalid_request", "invalid_answer"]) => Class::BadRequest,
        _ => Class::Server,
    }
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::config::Config;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::provider::Endpoints;

    proptest! {
        #[test]
        fn no_summary_quotes_a_provider(status in 400..600u16, quote in "(SECRET|\\); |: | \\(){1,12}", settled: bool) {
            let config = Config::parse(r#"{"providers": {"p": {"model": "m"}}}"#, "c".as_ref()).unwrap();
            let endpoints = Endpoints::resolve(&config, "", &|_| None);
            let failure = Failure { settled, ..Failure::reported(Some(status), &json!(quote)) };
            let failure = failure.of_task(endpoints.get(None).unwrap());
            prop_assert!(!failure.summary().contains("SECRET") && failure.to_string().contains(&quote), "{failure}");
        }
    }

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
