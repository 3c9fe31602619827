//! What has been learnt of a model under one set of instructions.

use std::collections::BTreeMap;

use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};

use crate::policy::audit::Audit;
use crate::policy::cache::PromptCache;
use crate::policy::calibration::Calibration;
use crate::policy::credits::Credits;
use crate::policy::dialect::{Omitted, Optional};
use crate::policy::packing::{BatchLimits, Layout};
use crate::policy::reasoning::Reasoning;
use crate::policy::sizing::Sizing;
use crate::policy::terms::Terms;
use crate::spec::Spec;

/// Answers vary in length, so a task is allowed this much more than the longest seen lately.
const OUTPUT_FACTOR: f64 = 1.5;
const OUTPUT_MARGIN: f64 = 16.0;
const ANY_FORM: &str = "";
/// One that is forgotten costs one more rejected request.
const MOST_REJECTED_SCHEMAS: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelProfile {
    pub sizing: Sizing,
    pub audit: Audit,
    pub reasoning: Reasoning,
    pub calibration: Calibration,
    pub cache: PromptCache,
    /// The provider does not count an enforced schema as input.
    pub schema_is_free: bool,
    /// A lone answer was invalid, so lone requests have their schema enforced too.
    pub needs_schema: bool,
    /// The provider has enforced its schema, so a rejection has another cause.
    pub schema_has_worked: bool,
    #[serde(skip_serializing_if = "Omitted::is_empty")]
    pub omitted: Omitted,
    /// The provider's words on each schema that it rejected, by the spec's `form`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rejected_schemas: BTreeMap<String, String>,
}

/// The profiles that bear on a spec.
#[derive(Debug, Clone, Default)]
pub struct Profiles {
    /// Of its model under its instructions.
    pub own: ModelProfile,
    /// Of its model, whatever the instructions.
    pub model: ModelProfile,
    /// Of its model under one company's schemas.
    pub company: ModelProfile,
}

/// What a reply showed about how requests must be made.
#[derive(Debug, Clone, PartialEq)]
pub enum Lesson {
    /// A lone answer needs its schema enforced.
    SchemaNeeded,
    /// With the provider's words.
    SchemaRejected(String),
    SchemasUnsupported(String),
    Omit(Optional),
    /// What took its place was rejected too.
    Restore(Optional),
}

impl Lesson {
    /// Whether the request was at fault in a way that the next will not be.
    pub fn mends_request(&self) -> bool {
        matches!(self, Self::SchemaRejected(_) | Self::SchemasUnsupported(_) | Self::Omit(_))
    }
}

impl ModelProfile {
    pub fn batch_limit(&self, spec: &Spec) -> u32 {
        let audited = if spec.audits { self.audit.limit() } else { u32::MAX };
        self.sizing.limit(spec.max_tasks).min(audited)
    }

    /// The output to allow a task whose caller did not say.
    pub fn allowance(&self, spec: &Spec) -> u32 {
        let with_room = |tokens: f64| (OUTPUT_FACTOR * tokens + OUTPUT_MARGIN) as u32;
        self.sizing.output().map_or(spec.allowance(), with_room)
    }
}

impl Profiles {
    /// Whether the provider can be asked to enforce the schema of `spec`.
    pub fn can_enforce(&self, spec: &Spec, terms: &Terms) -> bool {
        terms.structured_output
            && spec.answer_schema.is_some()
            && self.schema_rejection(spec).is_none()
    }

    /// Whether a request of this `layout` usually has its schema enforced.
    pub fn enforces(&self, spec: &Spec, terms: &Terms, layout: Layout) -> bool {
        // The caller of an API has asked for it.
        let is_wanted = layout == Layout::Envelope || self.own.needs_schema || spec.call.is_some();
        is_wanted && self.can_enforce(spec, terms)
    }

    /// What the provider said, if it has rejected the schema of `spec`.
    pub fn schema_rejection(&self, spec: &Spec) -> Option<&String> {
        let rejected = &self.company.rejected_schemas;
        let any = rejected.get(ANY_FORM).filter(|_| spec.answer_schema.is_some());
        rejected.get(&spec.form).or(any)
    }

    /// The bounds on a request of `spec`, with what has been learnt.
    pub fn limits(
        &self,
        spec: &Spec,
        terms: &Terms,
        credits: &Credits,
        now: Millis,
    ) -> BatchLimits {
        let limits =
            BatchLimits { reasoning: self.reasoning(), ..spec.limits(terms, credits, now) };
        match limits.layout {
            Layout::Envelope => BatchLimits { tasks: self.own.batch_limit(spec), ..limits },
            _ => limits,
        }
    }

    /// New instructions start from what the model needed under others.
    pub fn reasoning(&self) -> Reasoning {
        if self.own.reasoning == Reasoning::NONE {
            self.model.reasoning
        } else {
            self.own.reasoning
        }
    }

    pub fn learn(&mut self, lesson: Lesson, spec: &Spec) {
        let mut reject = |form: &str, words| {
            let rejected = &mut self.company.rejected_schemas;
            if rejected.len() >= MOST_REJECTED_SCHEMAS {
                rejected.pop_last();
            }
            rejected.insert(form.into(), words);
        };
        match lesson {
            Lesson::SchemaRejected(words) => reject(&spec.form, words),
            Lesson::SchemasUnsupported(words) => reject(ANY_FORM, words),
            Lesson::SchemaNeeded => self.own.needs_schema = true,
            Lesson::Omit(part) => drop(self.model.omitted.insert(part)),
            Lesson::Restore(part) => drop(self.model.omitted.remove(&part)),
        }
    }
}
