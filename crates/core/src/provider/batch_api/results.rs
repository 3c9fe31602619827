//! The results of a provider's batch: a line for each request, in any order.

use std::time::Duration;

use reqwest::Response;
use serde_json::Value;

use crate::provider::{Call, Class, Endpoint, Failure, Piece, silent};
use crate::queue::RequestId;

/// Within Anthropic's 64 characters.
pub(super) fn custom_id(tag: &str, id: RequestId) -> String {
    format!("{tag}-{id:016x}")
}

#[derive(Debug, Clone, PartialEq)]
pub enum Line {
    Ours(RequestId, Outcome),
    /// Of another batch.
    Foreign,
    /// Not even its ID can be read.
    Unreadable,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    /// The body of a reply.
    Reply(String),
    Failed(Failure),
    /// It was probably paid for.
    Unreadable,
    Expired,
    Cancelled,
}

impl Line {
    pub fn parse(bytes: &[u8], tag: &str) -> Self {
        let id = |text: &str| {
            let digits = text.split_once(tag)?.1.strip_prefix('-')?.get(..16)?;
            u64::from_str_radix(digits, 16).ok().map(u64::cast_signed)
        };
        let line = serde_json::from_slice::<Value>(bytes).unwrap_or_default();
        match line["custom_id"].as_str() {
            Some(custom_id) => {
                id(custom_id).map_or(Self::Foreign, |id| Self::Ours(id, Outcome::of(&line)))
            }
            None => id(&String::from_utf8_lossy(bytes))
                .map_or(Self::Unreadable, |id| Self::Ours(id, Outcome::Unreadable)),
        }
    }
}

impl Outcome {
    fn of(line: &Value) -> Self {
        let (result, response) = (&line["result"], &line["response"]);
        let status = response["status_code"].as_u64().and_then(|it| u16::try_from(it).ok());
        let errors = [
            &result["error"]["error"],
            &result["error"],
            &response["body"]["error"],
            &line["error"],
        ];
        let error = errors.into_iter().find(|error| !error.is_null()).unwrap_or(&Value::Null);
        match (result["type"].as_str(), error["code"].as_str()) {
            (Some("succeeded"), _) => Self::Reply(result["message"].to_string()),
            (Some("expired"), _) | (_, Some("batch_expired")) => Self::Expired,
            (Some("canceled"), _) | (_, Some("batch_cancelled")) => Self::Cancelled,
            (Some(_), _) => Self::failed(status_of(error), error),
            _ if status == Some(200) && error.is_null() => {
                Self::Reply(response["body"].to_string())
            }
            _ => Self::failed(status.filter(|status| *status >= 400).or(status_of(error)), error),
        }
    }

    fn failed(status: Option<u16>, error: &Value) -> Self {
        let failure = Failure::reported(status, error);
        // It says nothing of the limits on live requests.
        let class = if failure.class == Class::Throttled { Class::Server } else { failure.class };
        Self::Failed(Failure { class, ..failure })
    }

    /// Gives `piece` what it would have read, had `call` been a live request.
    pub fn replay(
        &self,
        endpoint: &Endpoint,
        call: &Call,
        piece: &mut dyn FnMut(Piece),
    ) -> Result<(), Failure> {
        match self {
            Self::Reply(body) => {
                piece(Piece::Accepted);
                endpoint.dialect.decoder(call).decode(body.as_bytes(), piece).map(drop)
            }
            Self::Unreadable => {
                piece(Piece::Accepted);
                Err(Failure::new(Class::Broken, "its line of a batch's results could not be read"))
            }
            Self::Failed(failure) => Err(failure.clone()),
            Self::Expired | Self::Cancelled => {
                Err(Failure::new(Class::Server, "its batch ended before it was run"))
            }
        }
    }
}

/// The status that a live request gets with this type of error.
fn status_of(error: &Value) -> Option<u16> {
    Some(match error["type"].as_str()? {
        "invalid_request_error" => 400,
        "authentication_error" => 401,
        "billing_error" => 402,
        "permission_error" => 403,
        "not_found_error" => 404,
        "request_too_large" => 413,
        _ => return None,
    })
}

/// Reads a file of results without holding all of it.
pub struct Lines {
    response: Response,
    byte_limit: usize,
    idle_timeout: Duration,
    partial: Vec<u8>,
}

impl Lines {
    pub(super) fn new(response: Response, byte_limit: usize, idle_timeout: Duration) -> Self {
        Self { response, byte_limit, idle_timeout, partial: Vec::new() }
    }

    /// The lines that the next part of the file ends, or `None` after the last. Too long a line is cut.
    pub async fn next(&mut self, tag: &str) -> Result<Option<Vec<Line>>, Failure> {
        let chunk = tokio::time::timeout(self.idle_timeout, self.response.chunk()).await;
        let chunk = chunk.map_err(|_| silent(self.idle_timeout))?.map_err(Failure::transport)?;
        if chunk.is_none() && self.partial.is_empty() {
            return Ok(None);
        }
        let mut lines = Vec::new();
        for part in chunk.as_deref().unwrap_or(b"\n").split_inclusive(|byte| *byte == b'\n') {
            let room = self.byte_limit.saturating_sub(self.partial.len());
            self.partial.extend_from_slice(&part[..part.len().min(room)]);
            if part.ends_with(b"\n") {
                let line = std::mem::take(&mut self.partial);
                lines.extend((!line.trim_ascii().is_empty()).then(|| Line::parse(&line, tag)));
            }
        }
        Ok(Some(lines))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_line_that_is_cut_or_garbled_anywhere_is_never_another_requests() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..2_000 {
            let id = rng.i64(..);
            let line = json!({"custom_id": custom_id("tag", id), "response": {"status_code": 200, "body": "é"}});
            let mut line = line.to_string().into_bytes();
            assert_eq!(Line::parse(&line, "tag"), Line::Ours(id, Outcome::Reply("\"é\"".into())));
            assert_eq!(Line::parse(&line, "other"), Line::Foreign);
            line.truncate(rng.usize(..line.len()));
            line.insert(rng.usize(..=line.len()), rng.u8(128..));
            let read = Line::parse(&line, "tag");
            assert!(
                [Line::Ours(id, Outcome::Unreadable), Line::Unreadable].contains(&read),
                "{read:?}"
            );
        }
    }
}
