//! Tasks that stand for a call of a vendor's API, whose caller waits on a connection.

use std::collections::BTreeMap;

use llm_batcher_base::api::{Api, Message};
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::policy::spending::Demands;
use crate::policy::usage::Usage;
use crate::task::Event;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApiCall {
    /// The task's input is the body of a request. It goes alone, and its reply is not judged.
    Raw(Raw),
    /// The task's input is the last message of a conversation.
    Text(Context),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Raw {
    pub api: Api,
    /// Those of the caller's that say how to read the body.
    pub headers: BTreeMap<String, String>,
    /// Read from the body when it is submitted.
    #[serde(default)]
    pub demands: Demands,
}

impl Raw {
    pub fn new(api: Api, headers: BTreeMap<String, String>) -> Self {
        Self { api, headers, demands: Demands::default() }
    }
}

/// What calls must have in common, besides their instructions, to share a prompt.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Context {
    pub history: Vec<Message>,
    /// Callers set it far above what they expect, so unlike an allowance it does not size batches.
    pub max_tokens: Option<u32>,
    /// Sampling settings, as fields of the provider's request.
    pub settings: Map<String, Value>,
    /// A digest of the end user that the caller named, unless the group mixes users.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The caller has marked its earlier turns as worth caching.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub asks_for_cache: bool,
    /// This is the store's copy, which lacks the system text and the earlier turns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blanked: bool,
}

/// News of a task, for its listener. Only an [`ApiCall`] has any but events.
#[derive(Debug, Clone, PartialEq)]
pub enum Update {
    Event(Event),
    /// A request is leaving for the provider of this name. Only a call with fallbacks is told.
    Asking(String),
    /// More of a raw reply. It is final: the task will not be asked again.
    Frame(Frame),
    /// A request has ended, of which this is the task's share, in whole tokens.
    Usage(Usage),
    /// The reply to that request ended early, with this text.
    Unfinished(String, Finish),
    /// The provider turned that request down.
    Refused(Refusal),
    /// The task is done, and the store has this answer. Any other end is known only to the store.
    Answered(String),
}

/// One event of a provider's stream, or the body of a reply that was not streamed.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub data: String,
    pub is_whole: bool,
    /// What it says, in terms that all dialects have.
    pub parts: Vec<Part>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Text(String),
    ToolCall(ToolCall),
    Finish(Finish),
    Usage,
}

/// A call of a tool, or more of its arguments.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ToolCall {
    /// Tells the calls of one reply apart.
    pub index: u64,
    /// These two are empty after the first part.
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// What Gemini wants back with the call.
    pub signature: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Finish {
    #[default]
    Stop,
    Length,
    /// The model or a filter declined to answer.
    Filtered,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Refusal {
    /// For what the caller sent. `error` is the provider's own, less any key.
    Invalid {
        status: u16,
        error: Value,
    },
    Throttled {
        delay: Option<Millis>,
    },
}
