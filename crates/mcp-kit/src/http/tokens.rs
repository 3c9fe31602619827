//! Bearer tokens, each of which stands for one company.

use std::path::Path;
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use llm_batcher_base::config::{Config, ConfigError};
use llm_batcher_base::places;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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

pub struct Tokens(Vec<Holder>);

struct Holder {
    /// Digests are all of one length, and cannot leak a token.
    digest: [u8; 32],
    company: Arc<str>,
    /// One for each request that the company may have open.
    seats: Arc<Semaphore>,
}

pub enum Denial {
    Unknown,
    Crowded,
}

impl Tokens {
    pub fn from_environment(config: &Config) -> Result<Self, ConfigError> {
        let file = config.file.as_deref().unwrap_or(Path::new("the configuration"));
        let variables: Vec<_> = (config.companies.iter())
            .filter_map(|(company, settings)| Some((company, settings.token_env.as_ref()?)))
            .collect();
        // No company can take every connection from the others.
        let seats = config.limits.max_connections.get().div_ceil(variables.len().clamp(1, 2));
        let mut holders: Vec<Holder> = Vec::new();
        for (company, variable) in variables {
            let mistake =
                |problem| ConfigError::at(file, &format!("companies.{company}.tokenEnv"), problem);
            let token = places::variable(variable).ok_or_else(|| {
                mistake(format!("{variable} is not set; set it to a long random token"))
            })?;
            if !token.trim().bytes().all(|byte| byte.is_ascii_graphic()) {
                let remedy = "use only ASCII letters, digits and punctuation";
                return Err(mistake(format!("no header can carry {variable}'s token; {remedy}")));
            }
            let digest = digest(&token);
            if let Some(Holder { company, .. }) =
                holders.iter().find(|other| other.digest == digest)
            {
                let remedy = "give each company its own";
                return Err(mistake(format!("company `{company}` has the same token; {remedy}")));
            }
            let seats = Arc::new(Semaphore::new(seats.min(Semaphore::MAX_PERMITS)));
            holders.push(Holder { digest, company: company.as_str().into(), seats });
        }
        Ok(Self(holders))
    }

    pub fn required(&self) -> bool {
        !self.0.is_empty()
    }

    /// The caller, and the seat that its request holds. The token is removed from `headers`, so
    /// that no route can log or keep it.
    pub fn admit(
        &self,
        headers: &mut HeaderMap,
    ) -> Result<(Caller, Option<OwnedSemaphorePermit>), Denial> {
        let header = headers.remove(AUTHORIZATION);
        if !self.required() {
            return Ok((Caller(None), None));
        }
        let holder = header.and_then(|header| self.holder(&header)).ok_or(Denial::Unknown)?;
        let seat = Arc::clone(&holder.seats).try_acquire_owned().map_err(|_| Denial::Crowded)?;
        Ok((Caller(Some(Arc::clone(&holder.company))), Some(seat)))
    }

    fn holder(&self, header: &HeaderValue) -> Option<&Holder> {
        let (scheme, token) = header.to_str().ok()?.split_once(' ')?;
        let offered = scheme.eq_ignore_ascii_case("bearer").then(|| digest(token))?;
        self.0.iter().find(|holder| holder.digest.ct_eq(&offered).into())
    }
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token.trim()).into()
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let (header, reply) = match self {
            Self::Unknown => (
                (WWW_AUTHENTICATE, "Bearer"),
                super::refusal(
                    StatusCode::UNAUTHORIZED,
                    "unauthorized",
                    "the token is missing or unknown; send your company's token in the header \
                     `Authorization: Bearer TOKEN`",
                ),
            ),
            Self::Crowded => (
                (RETRY_AFTER, "1"),
                super::refusal(
                    StatusCode::TOO_MANY_REQUESTS,
                    "rate_limited",
                    "your company has too many requests open; wait for one to end, or raise \
                     limits.maxConnections in the configuration",
                ),
            ),
        };
        ([header], reply).into_response()
    }
}
