//! Turns the configuration and the environment into providers that are ready to call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::{Config, Provider, ProviderKind, Tier};
use llm_batcher_base::time::{HOUR, MINUTE, Millis};
use llm_batcher_base::{files, places, text};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::SecretString;

use super::{Endpoint, OLLAMA_PORT, Vendor};
use crate::digest::digest;
use crate::policy::credits::Quota;
use crate::policy::terms::ProviderTerms;
use crate::policy::usage::PriceList;
use crate::provider::idle::Activity;
use crate::provider::prices::{self};
use crate::provider::{cache, dialects, key_owner, measure};
use crate::task::Error;

/// Both as in Anthropic's SDK. A model that hides its reasoning is silent for as long as that takes.
const USUAL_TIMEOUT: Duration = Duration::from_secs(600);
const USUAL_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

/// These have no Batch API, or one of another form.
const TIERS_BY_HOST: [(&str, &[Tier]); 7] = [
    ("openrouter.ai", &[Tier::Flex]),
    ("generativelanguage.googleapis.com", &[Tier::Flex]),
    ("api.deepseek.com", &[]),
    ("api.mistral.ai", &[]),
    ("api.together.ai", &[]),
    ("api.together.xyz", &[]),
    ("api.x.ai", &[]),
];

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Endpoint {
    fn new(
        name: &str,
        provider: &Provider,
        roots: &str,
        env: Environment<'_>,
    ) -> Result<Self, String> {
        let dialect = dialects::of(provider.kind);
        let (home, path) = dialect.home();
        let mut url = Url::parse(provider.base_url.as_deref().unwrap_or(home))
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or("its base URL is not valid; write one like http://127.0.0.1:11434/v1")?;
        let base = url.path().trim_end_matches('/').trim_end_matches(path).to_owned();
        url.set_path(&(base + path));

        let model = match provider.model.clone().filter(|model| places::is_set(model)) {
            Some(model) => model,
            None if dialect.multiplexes() => String::new(),
            None => {
                env("BATCHER_MODEL").ok_or("it names no `model`; add one, or set BATCHER_MODEL")?
            }
        };
        let (key, key_source) = read_key(provider, env)?;
        let (headers, header_secrets) = read_headers(provider, env)?;
        let account = [url.as_str(), &model, key.as_deref().unwrap_or_default()];
        let pool = digest(account.into_iter().chain(header_secrets.iter().map(String::as_str)));
        let timeout =
            provider.timeout_ms.map_or(USUAL_TIMEOUT, |ms| Duration::from_millis(ms.get().into()));
        let (vendor, listing) =
            (Vendor::of(&url), prices::look_up(url.host_str().unwrap_or_default(), &model));
        let enforces = matches!(vendor, Vendor::OpenAi | Vendor::Azure | Vendor::Anthropic)
            || url.port() == Some(OLLAMA_PORT);
        let has_responses = vendor == Vendor::OpenAi
            || vendor == Vendor::Azure && url.path().contains("/openai/v1/");
        let model_lacks_flex = listing.as_ref().is_some_and(|listing| listing.lacks_flex);
        Ok(Self {
            responses_api: provider.responses_api.or(has_responses.then_some(true)),
            tiers: tiers(provider, vendor, &url, model_lacks_flex),
            model_lacks_flex,
            batch_model: provider.batch_model.clone(),
            knows_context: provider.context_tokens.is_some() || listing.is_some(),
            listing_lag: provider.listing_lag_ms.map_or(MINUTE, Millis::from),
            name: name.into(),
            dialect,
            vendor,
            key: key.map(SecretString::from),
            key_source,
            terms: ProviderTerms {
                quota: Quota {
                    requests_per_minute: provider.requests_per_minute,
                    tokens_per_minute: provider.tokens_per_minute,
                },
                max_concurrent: provider.max_concurrent.map_or(16, Into::into),
                context_tokens: provider
                    .context_tokens
                    .map(Into::into)
                    .or(listing.as_ref().and_then(|listing| listing.context_tokens))
                    .unwrap_or(128_000),
                max_output_tokens: provider.max_output_tokens.map_or(8_192, Into::into),
                structured_output: !dialect.multiplexes()
                    && provider.structured_output.unwrap_or(enforces),
                most_unions: dialect.most_unions(&model),
                outage_ms: provider.outage_ms.map_or(HOUR, Millis::from),
                prices: PriceList { price: provider.price, cache_minimum: cache::minimum(&model) },
                demands: measure::provider(&model, &provider.extra_body),
                multiplexes: dialect.multiplexes(),
            },
            listing,
            headers,
            header_secrets: header_secrets.into_iter().map(SecretString::from).collect(),
            timeout,
            // Whoever has raised the timeout has a model that is slower still.
            idle_timeout: provider
                .idle_timeout_ms
                .map_or(USUAL_IDLE_TIMEOUT.max(timeout / 2), |ms| {
                    Duration::from_millis(ms.get().into())
                }),
            activity: Activity::default(),
            reasoning_effort: provider.reasoning_effort.clone(),
            extra_body: provider.extra_body.clone(),
            temperature: provider.temperature,
            starts_in_reasoning: provider.starts_in_reasoning,
            route: digest([pool.as_str(), roots]),
            pool,
            model,
            url,
        })
    }
}

/// A server that is not known is taken at its word that it is compatible.
fn tiers(provider: &Provider, vendor: Vendor, url: &Url, model_lacks_flex: bool) -> BTreeSet<Tier> {
    let possible = dialects::of(provider.kind).tiers();
    let by_host = TIERS_BY_HOST.iter().find(|(host, _)| url.host_str() == Some(host));
    let is_offered = |tier: &Tier| match (&provider.tiers, vendor) {
        (Some(listed), _) => listed.contains(tier),
        (None, _) if *tier == Tier::Flex && model_lacks_flex => false,
        (None, Vendor::Azure) => *tier == Tier::Batch && url.path().contains("/openai/v1/"),
        (None, _) => {
            by_host.map_or(url.port() != Some(OLLAMA_PORT), |(_, tiers)| tiers.contains(tier))
        }
    };
    possible.iter().copied().filter(is_offered).chain([Tier::Standard]).collect()
}

/// The extra headers, and the values of the variables in them.
fn read_headers(
    provider: &Provider,
    env: Environment<'_>,
) -> Result<(HeaderMap, Vec<String>), String> {
    let (mut headers, mut secrets) = (HeaderMap::new(), Vec::new());
    for (name, written) in &provider.headers {
        let text = written.resolve(env).map_err(|variable| {
            format!("its header `{name}` needs {variable}, which is not set. Set it where the batcher starts")
        })?;
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(text).ok());
        let (name, mut value) = header.ok_or_else(|| {
            format!("no header can carry the value of `{name}`; keep it to one line")
        })?;
        value.set_sensitive(written.variables().next().is_some());
        secrets.extend(written.variables().filter_map(env));
        headers.insert(name, value);
    }
    Ok((headers, secrets))
}

fn read_key(provider: &Provider, env: Environment<'_>) -> Result<(Option<String>, String), String> {
    let (key, source) = match (&provider.api_key_env, &provider.api_key_file) {
        (Some(variable), _) => {
            let missing = format!(
                "its key is missing: {variable} is not set. Set it where the batcher starts (for a \
                 host, in the server's `env`), or use `apiKeyFile`"
            );
            (env(variable).ok_or(missing)?, variable.clone())
        }
        (None, Some(file)) => {
            let unreadable = |cause: String| {
                format!(
                    "its key cannot be read from {} ({cause}); correct `apiKeyFile`",
                    file.display()
                )
            };
            let bytes = files::read(file).map_err(|error| unreadable(error.to_string()))?;
            let key = text::decode(&bytes).map_err(|error| unreadable(error.to_string()))?;
            // Not its path, since companies read these messages.
            (key.trim().to_owned(), "the file of `apiKeyFile`".into())
        }
        (None, None) => return Ok((None, "`apiKeyEnv` or `apiKeyFile`".into())),
    };
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!(
            "its key in {source} is empty or not a single word; put only the key there"
        ));
    }
    Ok((Some(key), source))
}

/// Every provider by name. One that cannot be used keeps the reason, for whoever asks for it.
#[derive(Debug, Clone)]
pub struct Endpoints(BTreeMap<String, Result<Arc<Endpoint>, Error>>);

impl Endpoints {
    /// `roots` identifies the folders that this process lets templates read.
    pub fn resolve(config: &Config, roots: &str, env: Environment<'_>) -> Self {
        let implied = from_environment(env).filter(|_| config.providers.is_empty());
        let named =
            config.providers.iter().map(|(name, provider)| (name.as_str(), Ok(provider.clone())));
        let resolve = |(name, provider): (&str, Result<Provider, String>)| {
            let unusable =
                |cause| Error::Setup(format!("provider `{name}` cannot be used: {cause}"));
            let endpoint = provider.and_then(|provider| Endpoint::new(name, &provider, roots, env));
            (name.to_owned(), endpoint.map(Arc::new).map_err(unusable))
        };
        Self(named.chain(implied.map(|provider| ("default", provider))).map(resolve).collect())
    }

    /// The provider of that name; without one, `default` or the only one there is.
    pub fn get(&self, name: Option<&str>) -> Result<&Arc<Endpoint>, Error> {
        let name = name.unwrap_or("default");
        let only = || self.0.values().next().filter(|_| name == "default" && self.0.len() == 1);
        match self.0.get(name).or_else(only) {
            Some(endpoint) => endpoint.as_ref().map_err(Clone::clone),
            None if self.0.is_empty() => Err(Error::Setup(no_provider())),
            None => {
                let names: Vec<&str> = self.0.keys().map(String::as_str).collect();
                Err(Error::argument(
                    "provider",
                    format!(
                        "`{}` is not configured; use one of: {}",
                        text::excerpt(name, 60),
                        names.join(", ")
                    ),
                ))
            }
        }
    }

    pub fn usable(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.0.values().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Result<Arc<Endpoint>, Error>)> {
        self.0.iter()
    }
}

/// A key alone is never used: it may be there for another program.
fn from_environment(env: Environment<'_>) -> Option<Result<Provider, String>> {
    const OPENAI: &str = "OPENAI_API_KEY";
    const ANTHROPIC: &str = "ANTHROPIC_API_KEY";
    let model = env("BATCHER_MODEL")?;
    let server = env("OPENAI_BASE_URL");
    let (kind, key) = match (env(key_owner::VARIABLE), env(OPENAI), env(ANTHROPIC)) {
        (Some(key), ..) => match key_owner::owner(&key, &model, server.is_some()) {
            Ok(kind) => (kind, key_owner::VARIABLE),
            Err(doubt) => return Some(Err(doubt)),
        },
        _ if server.is_some() => (ProviderKind::Openai, OPENAI),
        (None, openai, Some(_)) if openai.is_none() || model.to_lowercase().contains("claude") => {
            (ProviderKind::Anthropic, ANTHROPIC)
        }
        (None, Some(_), _) => (ProviderKind::Openai, OPENAI),
        (None, None, _) => return None,
    };
    // A key meant for a gateway must go there. Anthropic's own clients add the `/v1`.
    let versioned =
        |url: String| format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
    let base_url = match kind {
        ProviderKind::Anthropic => env("ANTHROPIC_BASE_URL").map(versioned),
        _ => server,
    };
    let api_key_env = env(key).map(|_| key.to_owned());
    Some(Ok(Provider { kind, base_url, model: Some(model), api_key_env, ..Provider::default() }))
}

fn no_provider() -> String {
    let file =
        places::default_config_file().map_or("a file".into(), |file| file.display().to_string());
    format!(
        "no provider is configured. Set BATCHER_MODEL together with OPENAI_API_KEY, \
         ANTHROPIC_API_KEY or OPENAI_BASE_URL (for the bundle: the key and the model in the \
         extension's settings); or add these lines to {file} (or the file given with --config) \
         and restart:\n\
         {{\"providers\": {{\"default\": {{\"kind\": \"openai\", \"baseUrl\": \
         \"https://api.openai.com/v1\", \"model\": \"NAME\", \"apiKeyEnv\": \"OPENAI_API_KEY\"}}}}}}"
    )
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    /// The address and key that these variables lead to.
    fn implied(variables: &[(&str, &str)]) -> Option<(String, Option<String>)> {
        let env = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        };
        let endpoints = Endpoints::resolve(&Config::default(), "", &env);
        let endpoint = endpoints.get(None).ok()?;
        Some((endpoint.address(), endpoint.key.as_ref().map(|key| key.expose_secret().into())))
    }

    #[test]
    fn a_key_goes_only_to_its_own_kind_of_provider() {
        let (openai, anthropic) = (("OPENAI_API_KEY", "o"), ("ANTHROPIC_API_KEY", "a"));
        let (claude, other) = (("BATCHER_MODEL", "claude-x"), ("BATCHER_MODEL", "x"));
        let local = ("OPENAI_BASE_URL", "http://127.0.0.1:1/v1/");
        let to = |address: &str, key: Option<&str>| Some((address.into(), key.map(String::from)));

        assert_eq!(implied(&[openai, anthropic]), None);
        assert_eq!(implied(&[other]), None);
        assert_eq!(
            implied(&[claude, openai, anthropic]),
            to("https://api.anthropic.com/v1/messages", Some("a"))
        );
        assert_eq!(
            implied(&[other, openai, anthropic]),
            to("https://api.openai.com/v1/chat/completions", Some("o"))
        );
        assert_eq!(
            implied(&[claude, local, anthropic]),
            to("http://127.0.0.1:1/v1/chat/completions", None)
        );
    }

    #[test]
    fn a_query_is_kept_for_requests_but_out_of_messages() {
        let base_url = Some("https://x.openai.azure.com/openai/v1?api-version=1&key=hidden".into());
        let provider = Provider { base_url, model: Some("m".into()), ..Provider::default() };
        let endpoint = Endpoint::new("default", &provider, "", &|_| None).unwrap();
        assert_eq!(endpoint.vendor, Vendor::Azure);
        assert!(endpoint.url.as_str().ends_with("/chat/completions?api-version=1&key=hidden"));
        assert_eq!(endpoint.redact("bad key hidden"), "bad key [key]");
    }
}
