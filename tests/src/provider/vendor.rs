//! A provider that bills as the vendors' documents say.
//!
//! An enforced schema is input, and the start of the cached prefix. A prefix is cached from a minimum
//! length on, and can be read once the reply that wrote it has begun. OpenAI caches the system text
//! unasked, in steps of 128 tokens. Anthropic caches up to each mark, and charges a quarter more for
//! writing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::Task;
use super::{Reply, Request, Usage, Wire};

const LATENCY: Duration = Duration::from_millis(15);
/// Dollars for a million tokens of input. Output is five times that, and a cached token a tenth.
const INPUT: f64 = 1.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tokenizer {
    /// Four characters to a token.
    Length,
    /// A token for each sign, and for every six letters or digits of a word; and some for the chat
    /// format and for enforcing a schema.
    Words,
}

impl Tokenizer {
    pub fn count(self, text: &str) -> u64 {
        let words = text.split(|c: char| !c.is_alphanumeric()).map(|word| word.len().div_ceil(6));
        let count = match self {
            Self::Length => text.len().div_ceil(4),
            Self::Words => {
                words.sum::<usize>() + text.matches(|c: char| c.is_ascii_punctuation()).count()
            }
        };
        count as u64
    }
}

#[derive(Debug, Clone)]
pub struct Vendor {
    tokenizer: Tokenizer,
    cache_minimum: u64,
    ledger: Arc<Mutex<Ledger>>,
}

#[derive(Debug, Default)]
struct Ledger {
    /// When each prefix can first be read.
    cache: HashMap<String, Instant>,
    misses: usize,
    usd: f64,
}

impl Vendor {
    pub fn new(tokenizer: Tokenizer, cache_minimum: u64) -> Self {
        Self { tokenizer, cache_minimum, ledger: Arc::default() }
    }

    /// The provider's settings for its `wire` format.
    pub fn settings(wire: Wire) -> Value {
        let mut price = json!({"input": INPUT, "cachedInput": 0.1 * INPUT, "output": 5.0 * INPUT});
        let kind = if wire == Wire::Anthropic { "anthropic" } else { "openai" };
        if wire == Wire::Anthropic {
            price["cacheWrite"] = (1.25 * INPUT).into();
        }
        json!({"kind": kind, "structuredOutput": true, "price": price})
    }

    pub fn usd(&self) -> f64 {
        self.ledger.lock().unwrap().usd
    }

    /// Requests that could have been served from the cache, had it held their prefix.
    pub fn misses(&self) -> usize {
        self.ledger.lock().unwrap().misses
    }

    /// Gives every task `answer(its text)`, in the form asked for, and bills that.
    pub fn reply(&self, request: &Request, answer: impl Fn(&str) -> String) -> Reply {
        let count = |text: &str| self.tokenizer.count(text);
        let format = |tokens| if self.tokenizer == Tokenizer::Words { tokens } else { 0 };
        let schema = request.schema().map(Value::to_string).unwrap_or_default();
        let before = count(&schema) + if schema.is_empty() { 0 } else { format(150) };
        let text = written(request, answer);
        let input = before + count(&request.system) + count(&request.prompt) + format(7);
        let usage = Usage { input, output: count(&text) + format(1) };

        let mut ledger = self.ledger.lock().unwrap();
        let (mut cached, mut cacheable) = (0, 0);
        for prefix in prefixes(request) {
            let tokens = before + count(&prefix);
            let tokens = if request.wire == Wire::OpenAi { tokens / 128 * 128 } else { tokens };
            if tokens >= self.cache_minimum {
                let entry = ledger.cache.entry(format!("{schema}{prefix}"));
                let is_hit = *entry.or_insert(request.at + LATENCY) <= request.at;
                (cached, cacheable) = (if is_hit { tokens } else { cached }, tokens);
            }
        }
        let written = if request.wire == Wire::Anthropic { cacheable - cached } else { 0 };
        ledger.misses += usize::from(cacheable > 0 && cached == 0);
        let weighted =
            [(input - cached - written, 1.0), (cached, 0.1), (written, 1.25), (usage.output, 5.0)];
        let is_flex = request.body["service_tier"] == "flex";
        let price = if request.is_batched() || is_flex { INPUT / 2.0 } else { INPUT };
        ledger.usd +=
            weighted.iter().map(|(tokens, it)| *tokens as f64 * it).sum::<f64>() * price / 1e6;

        let mut reply = Reply::text(text).usage(usage).after(LATENCY);
        (reply.details.cached, reply.details.written) = (cached, written);
        if is_flex { reply.reporting(json!({"service_tier": "flex"})) } else { reply }
    }
}

/// The texts that may be cached, the shortest first.
fn prefixes(request: &Request) -> Vec<String> {
    if request.wire == Wire::OpenAi {
        return vec![request.system.clone()];
    }
    let mut so_far = String::new();
    let marked = |block: &Value| {
        so_far += block["text"].as_str()?;
        block.get("cache_control").map(|_| so_far.clone())
    };
    request.body["system"].as_array().into_iter().flatten().filter_map(marked).collect()
}

fn written(request: &Request, answer: impl Fn(&str) -> String) -> String {
    // An enforced schema is obeyed, and may want a lone answer under its only key.
    let lone_key =
        request.schema().filter(|it| request.is_lone() && it["required"] == json!(["answer"]));
    let key = |task: &Task| if lone_key.is_some() { "answer".into() } else { task.id.clone() };
    let answers = request.tasks.iter().map(|task| (key(task), answer(&task.text)));
    if request.is_lone() && lone_key.is_none() {
        return answers.map(|(_, text)| text).collect();
    }
    if request.schema().is_none() {
        return answers
            .map(|(id, text)| format!("<response id=\"{id}\">{text}</response>\n"))
            .collect();
    }
    let value =
        |(id, text): (String, String)| (id, serde_json::from_str(&text).unwrap_or(json!(text)));
    Value::Object(answers.map(value).collect::<Map<_, _>>()).to_string()
}
