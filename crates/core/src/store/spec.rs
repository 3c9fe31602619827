//! What the tasks of a job have in common.

use std::ops::Deref;
use std::sync::Arc;

use llm_batcher_base::config::{Mode, ProviderKind};
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tx::{Json, Result, Tx};
use crate::consolidation::constraint::Constraint;
use crate::consolidation::envelope::Prompt;
use crate::consolidation::keyed::answer_schema;
use crate::digest::digest;
use crate::policy::credits::{Credits, Meter};
use crate::policy::packing::{BatchLimits, Candidate, Layout, Misfit, Packed, Size, pack};
use crate::policy::savings::Outlook;
use crate::policy::tokens::Estimate;
use crate::provider::Endpoint;
use crate::task::Error;

const CACHED_SPECS: usize = 512;
/// Instructions run to megabytes, so those longer than their share of this are weighed too.
const CACHED_CHARACTERS: usize = 32 << 20;

/// How a job's inputs become prompts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PromptSource {
    /// Each input is a prompt.
    Prompts,
    /// Each input is an `item` as JSON, or empty for none.
    Template { source: String, vars: Value },
    /// Each input is the path of a file, which is read when the template is rendered.
    Files { source: String, vars: Value },
    /// The submitter holds a closure.
    Closure,
}

/// Who may send a job's tasks, and what becomes of them when their submitter has gone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ownership {
    /// Any process on the route may. In time they are parked.
    #[default]
    Shared,
    /// Only the submitter can, having the closure or the listener. They fail.
    Attended,
    /// Only the submitter may, and nobody else wants them. They are cancelled.
    Private,
}

/// Instructions and settings. They travel with the job, so that any peer sends it the same way.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SpecBody {
    pub provider: String,
    pub pool: String,
    pub route: String,
    /// Names the model, whatever the key.
    pub model: String,
    pub mode: Mode,
    pub system: String,
    pub choices: Option<Vec<String>>,
    pub schema: Option<Value>,
    pub max_tasks: u32,
    pub max_attempts: u32,
    pub audit_every: u32,
    pub min_agreement: f64,
    /// Its tasks repeat others, only to be compared with them.
    pub is_comparison: bool,
    pub weight: f64,
    pub daily_tokens: Option<u64>,
    /// The company whose token it came with. Its templates see only that company's folder of each
    /// root, and what its answers teach is not shared with other companies.
    pub tenant: Option<String>,
}

#[derive(Debug)]
pub struct Spec {
    body: SpecBody,
    pub hash: String,
    pub constraint: Constraint,
    /// What every prompt carries besides its tasks.
    pub shared: Size,
    /// The same as it is laid out for one task, and for a batch.
    pub lone_frame: Estimate,
    batch_frame: Estimate,
    /// Names the model and the instructions.
    pub habit: String,
    pub answer_schema: Option<Value>,
    pub audits: bool,
}

impl Spec {
    pub fn new(body: SpecBody) -> Result<Self, Error> {
        let constraint = Constraint::new(body.choices.as_deref(), body.schema.as_ref())?;
        let shared = Size::of(&[body.system.as_str(), &constraint.guidance("Each")].concat());
        let hash = digest([serde_json::to_string(&body).unwrap_or_default().as_str()]);
        let form = serde_json::json!([body.choices, body.schema, body.tenant]).to_string();
        Ok(Self {
            lone_frame: Prompt::lone(&body.system, &constraint, "").size(),
            batch_frame: Prompt::batch(&body.system, &constraint, false, []).size(),
            habit: digest([&body.model, &body.system, &form].map(String::as_str)),
            answer_schema: answer_schema(&constraint),
            audits: body.audit_every > 0 && constraint.is_comparable(),
            body,
            hash,
            constraint,
            shared,
        })
    }

    /// What to expect of `tasks` whose text comes to so many tokens, with answers of this length.
    pub fn outlook(&self, tasks: usize, text: f64, answer: f64) -> Outlook {
        Outlook {
            tasks: tasks as f64,
            text,
            lone_frame: self.lone_frame.total(),
            batch_frame: self.batch_frame.total(),
            answer,
        }
    }

    /// The layout of tasks that keep a prompt each.
    pub fn layout_apart(endpoint: &Endpoint) -> Layout {
        if endpoint.kind == ProviderKind::LlmBatch { Layout::Multiplexed } else { Layout::Alone }
    }

    /// The output to expect of a task whose caller did not say.
    pub fn allowance(&self) -> u32 {
        match &self.constraint {
            Constraint::Choices(choices) => {
                8 + choices.iter().map(|choice| Size::of(choice).tokens).max().unwrap_or(0)
            }
            _ => 256,
        }
    }

    /// Packs `candidates` as the mode wants. With `requests_bind`, fewer requests are worth a loss.
    pub fn pack(
        &self,
        candidates: &[Candidate],
        room: &BatchLimits,
        endpoint: &Endpoint,
        requests_bind: impl Fn(usize) -> bool,
    ) -> Result<Packed, Misfit> {
        let packed = pack(candidates, room)?;
        let (tasks, apart) = (packed.members.len(), Self::layout_apart(endpoint));
        // The tasks' text and answers cost the same either way.
        let pays = || {
            self.outlook(tasks, 0.0, 0.0).pays(endpoint.price)
                || apart == Layout::Alone && requests_bind(tasks)
        };
        if self.mode == Mode::Auto && packed.layout == Layout::Envelope && !pays() {
            return pack(candidates, &BatchLimits { layout: apart, ..*room });
        }
        Ok(packed)
    }

    /// The bounds on a request of these tasks.
    pub fn room(&self, endpoint: &Endpoint, credits: &Credits, now: Millis) -> BatchLimits {
        let ceiling = |meter| credits.ceiling(endpoint.quota, meter, now).map(|limit| limit as u32);
        BatchLimits {
            layout: match self.mode {
                Mode::Separate => Self::layout_apart(endpoint),
                _ => Layout::Envelope,
            },
            tasks: self.max_tasks,
            shared: self.shared,
            context: endpoint.context_tokens,
            output: endpoint.max_output_tokens,
            tokens_per_minute: ceiling(Meter::Tokens),
            input_per_minute: ceiling(Meter::InputTokens),
            output_per_minute: ceiling(Meter::OutputTokens),
            credits: ceiling(Meter::Credits),
            charges_credits: endpoint.kind == ProviderKind::LlmBatch,
            budget: None,
            terse: self.choices.is_some(),
        }
    }
}

impl Deref for Spec {
    type Target = SpecBody;

    fn deref(&self) -> &SpecBody {
        &self.body
    }
}

impl Tx<'_> {
    pub(super) fn spec(&self, hash: &str) -> Result<Arc<Spec>> {
        if let Some(spec) = self.me.specs.borrow().get(hash) {
            return Ok(Arc::clone(spec));
        }
        let (Json(body),) = self.one("SELECT body FROM specs WHERE hash = ?", [hash])?;
        Ok(self.remember(Arc::new(Spec { hash: hash.into(), ..Spec::new(body)? })))
    }

    pub(super) fn save_spec(&self, spec: &Arc<Spec>) -> Result<()> {
        if self.value::<bool>("SELECT true FROM specs WHERE hash = ?", [&spec.hash])?.is_none() {
            self.run("INSERT INTO specs VALUES (?, ?)", (&spec.hash, Json(&spec.body)))?;
        }
        self.remember(Arc::clone(spec));
        Ok(())
    }

    fn remember(&self, spec: Arc<Spec>) -> Arc<Spec> {
        let mut specs = self.me.specs.borrow_mut();
        let length = |spec: &Arc<Spec>| spec.shared.characters as usize;
        let heavy = length(&spec) > CACHED_CHARACTERS / CACHED_SPECS
            && specs.values().map(length).sum::<usize>() > CACHED_CHARACTERS;
        if heavy || specs.len() >= CACHED_SPECS {
            specs.clear();
        }
        specs.insert(spec.hash.clone(), Arc::clone(&spec));
        spec
    }
}
