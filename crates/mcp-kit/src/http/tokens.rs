//! Bearer tokens, each of which stands for one company.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use llm_batcher_base::config::{Config, ConfigError};
use llm_batcher_base::{files, places, text};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// Where Anthropic's clients put their key.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// Who is asking.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Caller(Option<Arc<str>>);

impl Caller {
    /// The company that the caller's token fixes. `None` where no company has a token: the caller
    /// is then the account that runs the server, and trusted with every company.
    pub fn company(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

pub struct Tokens(Vec<Holder>);

struct Holder {
    /// Digests are all of one length, and cannot leak a token.
    digest: [u8; 32],
    company: Arc<str>,
}

/// The request has no known token.
pub struct Stranger;

impl Tokens {
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        let file = config.file.as_deref().unwrap_or(Path::new("the configuration"));
        let mut holders: Vec<Holder> = Vec::new();
        for (company, settings) in &config.companies {
            let from_env =
                settings.token_env.as_deref().map(|name| ("tokenEnv", in_variable(name)));
            let from_file = settings.token_file.as_deref().map(|path| ("tokenFile", in_file(path)));
            for (key, tokens) in from_env.into_iter().chain(from_file) {
                let mistake =
                    |problem| ConfigError::at(file, &format!("companies.{company}.{key}"), problem);
                for token in tokens.map_err(mistake)? {
                    if !token.trim().bytes().all(|byte| byte.is_ascii_graphic()) {
                        let remedy =
                            "use only ASCII letters, digits and punctuation, with no space";
                        return Err(mistake(format!("no header can carry its token; {remedy}")));
                    }
                    let digest = digest(&token);
                    let other =
                        holders.iter().find(|it| it.digest == digest && *it.company != **company);
                    if let Some(Holder { company, .. }) = other {
                        let remedy = "give each company its own";
                        return Err(mistake(format!(
                            "company `{company}` has the same token; {remedy}"
                        )));
                    }
                    holders.push(Holder { digest, company: company.as_str().into() });
                }
            }
        }
        Ok(Self(holders))
    }

    pub fn required(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn companies(&self) -> HashSet<Caller> {
        self.0.iter().map(Holder::caller).collect()
    }

    /// The token is removed from `headers`, so that no route can log or keep it.
    pub fn identify(&self, headers: &mut HeaderMap) -> Result<Caller, Stranger> {
        let [bearer, key] = [AUTHORIZATION, API_KEY].map(|name| headers.remove(name));
        if !self.required() {
            return Ok(Caller(None));
        }
        let [bearer, key] = [&bearer, &key].map(|it| it.as_ref().and_then(|it| it.to_str().ok()));
        let bearer = bearer.and_then(|it| it.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut offered = bearer.map(|(_, token)| token).into_iter().chain(key);
        offered.find_map(|token| self.holder(token)).map(Holder::caller).ok_or(Stranger)
    }

    fn holder(&self, token: &str) -> Option<&Holder> {
        let offered = digest(token);
        self.0.iter().find(|holder| holder.digest.ct_eq(&offered).into())
    }
}

impl Holder {
    fn caller(&self) -> Caller {
        Caller(Some(Arc::clone(&self.company)))
    }
}

fn in_variable(name: &str) -> Result<Vec<String>, String> {
    let token = places::variable(name).map(|token| vec![token]);
    token.ok_or_else(|| format!("{name} is not set; set it to a long random token"))
}

/// One to a line, so that an old and a new one can overlap. Blank lines and comments are skipped.
fn in_file(path: &Path) -> Result<Vec<String>, String> {
    let unreadable =
        |cause: String| format!("cannot read {} ({cause}); correct the path", path.display());
    let bytes = files::read(path).map_err(|error| unreadable(error.to_string()))?;
    let text = text::decode(&bytes).map_err(|error| unreadable(error.to_string()))?;
    let lines = text.split(['\r', '\n']).map(str::trim);
    let tokens: Vec<_> =
        lines.filter(|it| !it.is_empty() && !it.starts_with('#')).map(String::from).collect();
    if tokens.is_empty() {
        let remedy = "write one on each line, or remove `tokenFile` to shut the company out";
        return Err(format!("{} holds no token; {remedy}", path.display()));
    }
    Ok(tokens)
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token.trim()).into()
}

impl IntoResponse for Stranger {
    fn into_response(self) -> Response {
        let reply = super::refusal(
            StatusCode::UNAUTHORIZED,
            "unauthorized",
            "the token is missing or unknown; send your company's token as the API key, in the header \
             `Authorization: Bearer TOKEN` or `x-api-key`",
        );
        ([(WWW_AUTHENTICATE, "Bearer")], reply).into_response()
    }
}
