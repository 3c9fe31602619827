//! A database's URL. It holds a password, so only the name of its setting is ever shown.

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::error::SqlState;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::session::Session;
use super::tls::Tls;
use crate::{Result, Statement, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// No such setting exists, so reading it raises an error that can be recognised.
pub const CHANGED_BACKEND: &str = "llm_batcher.changed_backend";
const FORM: &str = "write it as postgres://USER:PASSWORD@HOST:5432/DATABASE, with any special \
    character of the password percent-encoded, and only the parameters that the manual lists";

pub struct Address {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
    /// A pooler may lend each transaction another server, so no statement may be prepared on one.
    is_pooled: AtomicBool,
    /// The variable or file that holds the URL.
    pub setting: String,
}

impl Address {
    pub fn parse(url: &str, setting: &str) -> Result<Self, String> {
        let mistake =
            |problem: &str| format!("the database's URL in {setting} is not valid: {problem}");
        let (rest, tls, is_pooled) = take_own_parameters(url);
        let is_url = url.starts_with("postgres://") || url.starts_with("postgresql://");
        // The parser's own message could quote a part of the password.
        let config = rest.parse::<Config>().ok().filter(|it| is_url && !it.get_hosts().is_empty());
        let mut config = config.ok_or_else(|| mistake(FORM))?;
        let (mode, tls) = tls.connector().map_err(|problem| mistake(&problem))?;
        config.ssl_mode(mode);
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        Ok(Self { config, tls, is_pooled: is_pooled.into(), setting: setting.into() })
    }

    /// Tries the database, and says in a line how it is reached.
    pub fn survey(self: &Arc<Self>) -> Result<String> {
        let mut session = Session::connect(self, "llm-batcher")?;
        let ask = "SELECT format('PostgreSQL %s, %s TLS', split_part(current_setting('server_version'), ' ', 1),
            CASE WHEN ssl THEN 'with' ELSE 'without' END) FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let ticket = session.send_once(Statement::new(ask, &[]))?;
        let server: Option<String> =
            session.reply(ticket)?.pop().and_then(|row| row.try_get(0).ok());
        let asked_at = Instant::now();
        session.send_script("SELECT 1").and_then(|_| session.wait())?;
        let (server, trip) = (server.unwrap_or("PostgreSQL".into()), asked_at.elapsed());
        Ok(format!(
            "{server}, from {}; a round trip takes {:.1} ms",
            self.setting,
            trip.as_secs_f64() * 1e3
        ))
    }

    /// How long connecting may take, with each host tried in turn.
    pub(super) fn patience(&self) -> Duration {
        let each = self.config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        each.saturating_mul(self.config.get_hosts().len() as u32)
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.is_pooled.load(Relaxed)
    }

    /// The transaction that has shown this fails, and the next prepares nothing.
    fn found_pooler(&self) -> StoreError {
        self.is_pooled.store(true, Relaxed);
        self.unreachable("a pooler has changed its session; add `pgbouncer=true` to the URL")
    }

    pub(super) fn unreachable(&self, cause: impl ToString) -> StoreError {
        StoreError::Unreachable { setting: self.setting.clone(), cause: cause.to_string() }
    }

    pub(super) fn refused(&self, cause: impl ToString, remedy: &'static str) -> StoreError {
        StoreError::Refused { setting: self.setting.clone(), cause: cause.to_string(), remedy }
    }

    /// Says what an error means for the user. A message's details are left out, as they quote rows.
    pub(super) fn explain(&self, error: &tokio_postgres::Error) -> StoreError {
        let Some(reported) = error.as_db_error() else { return self.explain_local(error) };
        let (code, cause) = (reported.code(), reported.message());
        let remedy = match &code.code()[..2] {
            // The connection, a shutdown or a start, and a session that sat too long on the lock.
            "08" | "57" => return self.unreachable(cause),
            _ if *code == SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT
                || *code == SqlState::TOO_MANY_CONNECTIONS
                || *code == SqlState::READ_ONLY_SQL_TRANSACTION =>
            {
                return self.unreachable(cause);
            }
            "28" => "correct the URL's user, password or `sslmode`, or the server's pg_hba.conf",
            "3D" => "create that database, or correct its name in the URL",
            "53" => "give PostgreSQL more disk or memory",
            _ if *code == SqlState::INSUFFICIENT_PRIVILEGE => {
                "grant the URL's user CREATE on the database, and use one user for all programs"
            }
            _ if *code == SqlState::INVALID_SQL_STATEMENT_NAME
                || *code == SqlState::DUPLICATE_PSTATEMENT
                || cause.contains(CHANGED_BACKEND) =>
            {
                return self.found_pooler();
            }
            _ => "see PostgreSQL's log",
        };
        self.refused(cause, remedy)
    }

    fn explain_local(&self, error: &tokio_postgres::Error) -> StoreError {
        let cause = error.source().map_or(error.to_string(), |source| source.to_string());
        let io = error.source().and_then(|source| source.downcast_ref::<std::io::Error>());
        let is_tls = io.and_then(|io| io.get_ref()).is_some_and(|it| it.is::<rustls::Error>());
        match io {
            _ if error.is_closed() => self.unreachable("the connection was lost"),
            Some(_) if !is_tls => self.unreachable(cause),
            _ if is_tls || cause.contains("TLS") => self.refused(
                cause,
                "check the server's certificate, and the URL's host, `sslmode` and `sslrootcert`",
            ),
            _ => self.refused(cause, "correct the URL"),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address").field("setting", &self.setting).finish_non_exhaustive()
    }
}

/// Takes out the parameters that the driver does not know: those of TLS, and `pgbouncer`.
fn take_own_parameters(url: &str) -> (String, Tls, bool) {
    let after_password = url.find('@').unwrap_or(0);
    let (base, query) = match url[after_password..].find('?') {
        Some(at) => (&url[..after_password + at], &url[after_password + at + 1..]),
        None => (url, ""),
    };
    let (mut tls, mut is_pooled, mut others) = (Tls::default(), false, Vec::new());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let value = Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        match name {
            "sslmode" => tls.mode = value,
            "sslrootcert" => tls.root = value,
            "sslcert" => tls.certificate = value,
            "sslkey" => tls.key = value,
            "pgbouncer" => is_pooled = value.as_deref() == Some("true"),
            // They ask for what is so anyway.
            "client_encoding" => {}
            "gssencmode" if value.as_deref() != Some("require") => {}
            _ => others.push(pair),
        }
    }
    (
        if others.is_empty() { base.into() } else { format!("{base}?{}", others.join("&")) },
        tls,
        is_pooled,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_hosted_databases_give_out_are_read() {
        for url in [
            "postgres://app:p%40ss?w@db.example.com/queue",
            "postgresql://app:p%40ss?w@a.example.com:6432,b.example.com/queue?target_session_attrs=read-write",
            "postgres://app:p%40ss?w@[::1]/queue?sslmode=require&channel_binding=require",
            "postgres://app:p%40ss?w@db/queue?client_encoding=UTF8&gssencmode=disable&pgbouncer=true",
            "postgres://app:p%40ss?w@/queue?host=/run/postgresql&sslmode=disable",
        ] {
            let config = Address::parse(url, "X").unwrap().config;
            assert_eq!(config.get_password(), Some(&b"p@ss?w"[..]), "{url}");
            assert_eq!(config.get_dbname(), Some("queue"), "{url}");
        }
    }

    #[test]
    fn a_mistake_names_the_setting_and_quotes_nothing() {
        for url in [
            "mysql://app:hunter2@db/queue",
            "host=db password=hunter2",
            "postgres://app:hunter2@db:port/queue",
            "postgres://app:x@y?hunter2=z@db/queue",
            "postgres://app@db/queue?sslmode=hunter2",
            "postgres://app:hunter2@db/queue?sslrootcert=/no/such/file",
        ] {
            let message = Address::parse(url, "QUEUE_URL").unwrap_err();
            assert!(message.contains("QUEUE_URL") && !message.contains("hunter2"), "{message}");
        }
    }
}
