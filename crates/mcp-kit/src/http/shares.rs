//! Divides the server among its callers: seats for open requests, and room for long bodies.
//!
//! Each is bounded twice. The total protects the server, and a company's share protects the other
//! companies.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use axum::http::header::{CONNECTION, RETRY_AFTER};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use llm_batcher_base::config::Limits;
use llm_batcher_base::time::{Millis, SECOND, now};
use parking_lot::RwLock;

use super::Caller;
use super::pool::{Pool, Portion};

/// The room for long bodies, in messages of the greatest length.
const MESSAGES: usize = 8;
/// A client that was told to come back in a second has done so by then.
const RETURN_SPAN: Millis = 10 * SECOND;

pub struct Shares {
    limits: Limits,
    total: Share,
    /// Empty unless there are several, as a lone caller may use everything.
    companies: RwLock<HashMap<Caller, Arc<Share>>>,
    refused_at: AtomicI64,
}

struct Share {
    seats: Pool,
    bytes: Pool,
}

/// What a request holds. Work that outlives its connection keeps a clone, so that hanging up is no
/// way round the bounds.
#[derive(Clone)]
pub struct Admission {
    _portions: Arc<[Portion]>,
    follows_refusals: bool,
}

impl Admission {
    /// Whether requests have just been turned away, so that this may be one of them again.
    pub fn follows_refusals(&self) -> bool {
        self.follows_refusals
    }
}

/// What a request has been given so far.
pub struct Claim<'a> {
    total: &'a Share,
    own: Option<Arc<Share>>,
    seats: Vec<Portion>,
    bytes: Vec<Portion>,
    follows_refusals: bool,
}

/// What has run out.
#[derive(Clone, Copy)]
pub enum Shortage {
    OwnSeats,
    OwnBytes,
    Seats,
    Bytes,
}

impl Shares {
    pub fn new(limits: Limits, companies: HashSet<Caller>) -> Self {
        let (seats, bytes) = Self::totals(limits);
        let total = Share { seats: Pool::new(seats), bytes: Pool::new(bytes) };
        let shares = Self { limits, total, companies: RwLock::default(), refused_at: 0.into() };
        shares.divide_among(companies);
        shares
    }

    fn totals(limits: Limits) -> (usize, usize) {
        (limits.max_connections.get(), limits.max_message_bytes.get().saturating_mul(MESSAGES))
    }

    /// If they are other `companies` than before, the requests that are open no longer count against them.
    pub fn divide_among(&self, mut companies: HashSet<Caller>) {
        let ((seats, bytes), count) = (Self::totals(self.limits), companies.len());
        let share = || Share {
            seats: Pool::new(seats.div_ceil(2)),
            bytes: Pool::new(bytes / count.min(MESSAGES)),
        };
        companies.retain(|_| count > 1);
        let mut shares = self.companies.write();
        if shares.keys().cloned().collect::<HashSet<_>>() != companies {
            *shares = companies.into_iter().map(|company| (company, share().into())).collect();
        }
    }

    pub fn note_refusal(&self) {
        self.refused_at.store(now(), Relaxed);
    }

    /// Takes one of the company's seats for a request whose head has come.
    pub fn claim(&self, caller: &Caller) -> Result<Claim<'_>, Shortage> {
        let own = self.companies.read().get(caller).cloned();
        let seat =
            own.as_ref().map(|own| own.seats.take(1).ok_or(Shortage::OwnSeats)).transpose()?;
        let follows_refusals = now() - self.refused_at.load(Relaxed) < RETURN_SPAN;
        let (seats, bytes) = (Vec::from_iter(seat), Vec::new());
        Ok(Claim { total: &self.total, own, seats, bytes, follows_refusals })
    }
}

impl Claim<'_> {
    /// Takes room for a whole body at once. Bodies that took it bit by bit could all get stuck
    /// half way.
    pub async fn reserve(&mut self, bytes: usize) -> Result<(), Shortage> {
        if let Some(own) = &self.own {
            self.bytes.push(own.bytes.take_in_turn(bytes).await.ok_or(Shortage::OwnBytes)?);
        }
        self.bytes.push(self.total.bytes.take_in_turn(bytes).await.ok_or(Shortage::Bytes)?);
        Ok(())
    }

    /// Takes one of the server's seats, once the body has come and proved to be `length` long. Any
    /// sooner, and bodies that never come could fill them all.
    pub fn admit(mut self, length: usize) -> Result<Admission, Shortage> {
        self.seats.push(self.total.seats.take(1).ok_or(Shortage::Seats)?);
        self.bytes.iter_mut().for_each(|portion| portion.shrink_to(length));
        let portions = self.seats.into_iter().chain(self.bytes).collect();
        Ok(Admission { _portions: portions, follows_refusals: self.follows_refusals })
    }
}

impl Shortage {
    /// A refused caller gives up its connection, which the next newcomer needs.
    const HEADERS: [(HeaderName, &str); 2] = [(RETRY_AFTER, "1"), (CONNECTION, "close")];

    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::OwnSeats | Self::OwnBytes => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            Self::Seats | Self::Bytes => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        }
    }

    fn message(self) -> &'static str {
        match self {
            Self::OwnSeats => {
                "your company has too many requests open; wait for one to end, or raise \
                 limits.maxConnections in the configuration"
            }
            Self::OwnBytes => {
                "your company has too many long requests open; wait for one to end, send less at \
                 a time, or raise limits.maxMessageBytes in the configuration"
            }
            Self::Seats => {
                "the server has too many requests open; try again shortly, or raise \
                 limits.maxConnections in the configuration"
            }
            Self::Bytes => {
                "the server has too many long requests open; try again shortly, send less at a \
                 time, or raise limits.maxMessageBytes in the configuration"
            }
        }
    }

    /// The reply as it is sent, for a connection that hyper has let go of.
    pub fn to_http(self) -> String {
        let (status, code) = self.status_and_code();
        let body = super::error_body(status, code, self.message()).to_string();
        let headers = Self::HEADERS.map(|(name, value)| format!("{name}: {value}\r\n")).concat();
        format!(
            "HTTP/1.1 {status}\r\n{headers}content-type: application/json\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        )
    }
}

impl IntoResponse for Shortage {
    fn into_response(self) -> Response {
        let (status, code) = self.status_and_code();
        (Self::HEADERS, super::refusal(status, code, self.message())).into_response()
    }
}
