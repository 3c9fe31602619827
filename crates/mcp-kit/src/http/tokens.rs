//! Bearer tokens, each of which stands for one company.

use std::path::Path;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use llm_batcher_base::config::{Config, ConfigError};
use llm_batcher_base::places;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// Who is asking.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Caller(Option<Arc<str>>);

impl Caller {
    /// The company that the caller's token fixes. `None` where no company has a token: the caller
    /// is then on this machine, and trusted with every company.
    pub fn company(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

/// Digests rather than tokens: they are all of one length, and nothing here can leak a token.
pub struct Tokens(Vec<([u8; 32], Arc<str>)>);

impl Tokens {
    pub fn from_environment(config: &Config) -> Result<Self, ConfigError> {
        let file = config.file.as_deref().unwrap_or(Path::new("the configuration"));
        let mut known: Vec<([u8; 32], Arc<str>)> = Vec::new();
        for (company, settings) in &config.companies {
            let Some(variable) = &settings.token_env else { continue };
            let mistake =
                |problem| ConfigError::at(file, &format!("companies.{company}.tokenEnv"), problem);
            let token = places::variable(variable).ok_or_else(|| {
                mistake(format!("{variable} is not set; set it to a long random token"))
            })?;
            let token = token.trim();
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                let remedy = "use only ASCII letters, digits and punctuation";
                return Err(mistake(format!("no header can carry {variable}'s token; {remedy}")));
            }
            let digest = digest(token.as_bytes());
            if let Some((_, other)) = known.iter().find(|(taken, _)| *taken == digest) {
                let remedy = "give each company its own";
                return Err(mistake(format!("company `{other}` has the same token; {remedy}")));
            }
            known.push((digest, company.as_str().into()));
        }
        Ok(Self(known))
    }

    pub fn required(&self) -> bool {
        !self.0.is_empty()
    }

    /// Removes the token from `headers`, so that no route can log or keep it.
    pub fn take_caller(&self, headers: &mut HeaderMap) -> Option<Caller> {
        let header = headers.remove(AUTHORIZATION);
        if !self.required() {
            return Some(Caller(None));
        }
        let (scheme, token) = header.as_ref()?.to_str().ok()?.split_once(' ')?;
        let offered = digest(token.trim().as_bytes());
        let (_, company) = self.0.iter().find(|(known, _)| known.ct_eq(&offered).into())?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Caller(Some(Arc::clone(company))))
    }
}

fn digest(token: &[u8]) -> [u8; 32] {
    Sha256::digest(token).into()
}

pub fn unauthorized() -> Response {
    let message = "the token is missing or unknown; send your company's token in the header \
                   `Authorization: Bearer TOKEN`";
    let mut reply = super::refusal(StatusCode::UNAUTHORIZED, "unauthorized", message);
    reply.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    reply
}
