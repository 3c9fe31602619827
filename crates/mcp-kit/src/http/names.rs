//! Keeps web pages out. Any page can make a browser send a request to this machine, but the
//! browser then names the page in `Origin`, or in `Host` if the page's own name was pointed here.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};
use llm_batcher_base::config::Config;
use llm_batcher_base::text::excerpt;

/// The names in `allowedHosts`.
pub struct Names(Vec<String>);

impl Names {
    pub fn new(config: &Config) -> Self {
        Self(config.allowed_hosts.clone())
    }

    /// `reached_at` is the address on which the request came in.
    pub fn check(&self, headers: &HeaderMap, reached_at: Option<IpAddr>) -> Result<(), String> {
        let sent = headers.get(HOST);
        let host = sent.and_then(|host| authority(host.to_str().ok()?));
        let Some(host) = host.filter(|host| self.lists(host) || is_own(host, reached_at)) else {
            return Err(foreign("Host", sent));
        };
        let Some(sent) = headers.get(ORIGIN) else { return Ok(()) };
        match sent.to_str().ok().and_then(|origin| authority(origin.split_once("://")?.1)) {
            Some(origin) if self.lists(&origin) => Ok(()),
            // Another port of this machine is another program's page.
            Some(origin) if is_own(&origin, reached_at) && origin.port() == host.port() => Ok(()),
            _ => Err(foreign("Origin", Some(sent))),
        }
    }

    /// A name that is listed without a port is allowed on any.
    fn lists(&self, name: &Authority) -> bool {
        let spellings = [name.host(), name.as_str()];
        self.0.iter().any(|listed| spellings.iter().any(|one| one.eq_ignore_ascii_case(listed)))
    }
}

fn authority(text: &str) -> Option<Authority> {
    text.parse().ok().filter(|_| !text.contains('@'))
}

/// Whether `name` means this machine whatever DNS says.
fn is_own(name: &Authority, reached_at: Option<IpAddr>) -> bool {
    match name.host().trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(ip) => ip.is_loopback() || ip.is_unspecified() || Some(ip) == reached_at,
        Err(_) => name.host().eq_ignore_ascii_case("localhost"),
    }
}

fn foreign(header: &str, value: Option<&HeaderValue>) -> String {
    let value = String::from_utf8_lossy(value.map_or(&[], HeaderValue::as_bytes));
    format!(
        "{header} {:?} is not this server; if the name is yours, add it to `allowedHosts` in the \
         configuration",
        excerpt(&value, 100)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_and_the_listed_names_pass() {
        let names = Names(vec!["llm.example".into(), "app.example:3000".into()]);
        for (host, origin, passes) in [
            ("localhost:80", None, true),
            ("[::1]:80", Some("http://LOCALHOST:80"), true),
            ("192.0.2.7:80", Some("http://192.0.2.7:80"), true),
            ("LLM.example:8443", None, true),
            ("127.0.0.1:80", Some("https://llm.example"), true),
            ("127.0.0.1:80", Some("http://app.example:3000"), true),
            ("127.0.0.1:80", Some("http://app.example:3001"), false),
            ("127.0.0.1:80", Some("http://127.0.0.1:3000"), false),
            ("127.0.0.1:80", Some("http://other.example:80"), false),
            ("127.0.0.1:80", Some("null"), false),
            ("192.0.2.8:80", None, false),
            ("localhost.other.example", None, false),
            ("other.example@localhost", None, false),
            ("", None, false),
        ] {
            let mut headers = HeaderMap::from_iter([(HOST, HeaderValue::from_static(host))]);
            headers.extend(origin.map(|origin| (ORIGIN, HeaderValue::from_static(origin))));
            let verdict = names.check(&headers, Some([192, 0, 2, 7].into()));
            assert_eq!(verdict.is_ok(), passes, "{host} {origin:?}");
        }
    }
}
