//! The client side of the `llm-batch` protocol: several prompts in a request, replies interleaved.

use llm_batcher_base::time::{DAY, Millis, now};
use serde_json::{Value, json};

use super::{Decoder, Dialect, Flow};
use crate::consolidation::envelope::Prompt;
use crate::digest::random_name;
use crate::policy::credits::{Meter, MeterReport};
use crate::provider::{Call, End, Endpoint, Failure, Piece, count};

#[derive(Debug)]
pub struct LlmBatch;

impl Dialect for LlmBatch {
    fn home(&self) -> (&'static str, &'static str) {
        ("", "/llm/batch")
    }

    fn body(&self, _: &Endpoint, call: &Call) -> Value {
        let request = |(prompt, number): (&Prompt, usize)| {
            let id = format!("r{number}");
            json!({"request_id": id, "prompt": prompt.whole(), "stream": true})
        };
        let requests: Vec<Value> = call.prompts.iter().zip(1..).map(request).collect();
        json!({"batch_id": random_name(), "requests": requests})
    }

    fn decoder(&self, call: &Call) -> Box<dyn Decoder> {
        Box::new(Stream { ended: vec![false; call.prompts.len()] })
    }

    fn multiplexes(&self) -> bool {
        true
    }
}

struct Stream {
    ended: Vec<bool>,
}

impl Stream {
    /// The prompt that `event` is about, if it is ours and still open.
    fn prompt(&self, event: &Value) -> Option<usize> {
        let number: usize = event["request_id"].as_str()?.strip_prefix('r')?.parse().ok()?;
        number.checked_sub(1).filter(|at| self.ended.get(*at) == Some(&false))
    }
}

impl Decoder for Stream {
    /// Reads on past the last answer, since the `credits` event may follow it.
    fn decode(&mut self, event: &[u8], piece: &mut dyn FnMut(Piece)) -> Result<Flow, Failure> {
        if event == b"[DONE]" {
            return Ok(Flow::Done);
        }
        let event: Value = super::parse(event)?;
        let (at, end) = match (event["type"].as_str().unwrap_or_default(), self.prompt(&event)) {
            ("credits", _) => {
                piece(Piece::Limits([(Meter::Credits, reading(&event["credits"], now()))].into()));
                return Ok(Flow::More);
            }
            ("delta", Some(at)) => {
                piece(Piece::Text(at, event["text"].as_str().unwrap_or_default().into()));
                return Ok(Flow::More);
            }
            ("complete", Some(at)) => {
                if let Some(text) = event["response"]["text"].as_str() {
                    piece(Piece::Whole(at, text.into()));
                }
                (at, End::Stopped)
            }
            ("error", Some(at)) => {
                let settled = event["error"]["retryable"] == false;
                (at, End::Failed(Failure { settled, ..Failure::reported(None, &event["error"]) }))
            }
            ("error", None) if event["request_id"].is_null() => {
                return Err(Failure::reported(None, &event["error"]));
            }
            _ => return Ok(Flow::More),
        };
        self.ended[at] = true;
        piece(Piece::End(at, end));
        Ok(Flow::More)
    }
}

fn reading(credits: &Value, now: Millis) -> MeterReport {
    let positive = |name: &str| count(&credits[name]).filter(|count| *count > 0.0);
    let available = credits["available"].as_f64().map(|available| available.max(0.0));
    let rate = positive("refreshRate");
    // While credits are left and refilling, the time of the next one is no reason to wait.
    let matters = rate.is_none() || available.is_none_or(|available| available < 1.0);
    let resets_at =
        credits["nextAvailableAt"].as_f64().map(|at| (at as Millis).clamp(now, now + DAY));
    let resets_at = resets_at.filter(|at| matters && *at > now);
    MeterReport {
        limit: positive("max"),
        remaining: available.or(resets_at.map(|_| 0.0)),
        rate,
        resets_at,
    }
}
