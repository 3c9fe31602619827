//! What has been learnt of a model: under one set of instructions, overall, and for one company.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::policy::cache::PromptCache;
use crate::policy::calibration::Calibration;
use crate::policy::evidence::Evidence;
use crate::policy::optional::{Omitted, Optional};
use crate::policy::packing::Layout;
use crate::policy::reasoning::Reasoning;
use crate::policy::sizing::Sizing;
use crate::policy::terms::ProviderTerms;
use crate::spec::Spec;

/// Answers vary in length, so a task is allowed this much more than the longest seen lately.
const OUTPUT_FACTOR: f64 = 1.5;
const OUTPUT_MARGIN: f64 = 16.0;
const ANY_FORM: &str = "";
/// One that is forgotten costs one more rejected request.
const MOST_REJECTED_SCHEMAS: usize = 32;

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelProfile {
    pub sizing: Sizing,
    pub evidence: Evidence,
    pub reasoning: Reasoning,
    pub calibration: Calibration,
    pub cache: PromptCache,
    /// The provider does not count an enforced schema as input.
    pub schema_is_free: bool,
    /// How many times the list price it last cost, as when a project's default tier is `priority`.
    pub premium: Option<f64>,
    /// The tokens of the first free-text answers under the instructions that it last met.
    pub free_answer: Option<f64>,

    /// The provider has enforced its schema, so a rejection has another cause.
    pub schema_has_worked: bool,
    #[serde(skip_serializing_if = "Omitted::is_empty")]
    pub omitted: Omitted,
    /// The provider's words on each schema that it rejected, by the spec's `form`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rejected_schemas: BTreeMap<String, String>,
    /// By `form`, the most tasks in a request whose schema is enforced, once a larger one has been rejected.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub enforced_sizes: BTreeMap<String, u32>,
}

/// The profiles that bear on a spec.
#[derive(Debug, Clone, Default)]
pub struct Profiles {
    /// Of its model under its instructions.
    pub instructions: ModelProfile,
    /// Of its model, whatever the instructions.
    pub model: ModelProfile,
    /// Of its model under one company's schemas.
    pub company: ModelProfile,
}

/// What a reply showed about how requests must be made.
#[derive(Debug, Clone, PartialEq)]
pub enum Lesson {
    /// With the provider's words.
    SchemaRejected(String),
    SchemasUnsupported(String),
    /// For so many answers. It may be taken for fewer.
    SchemaTooLarge(String),
    /// The model is not served at the job's tier, so the job falls back at once.
    TierRefused,
    Omit(Optional),
    /// What took its place was rejected too.
    Restore(Optional),
}

impl Lesson {
    /// Whether the request was at fault in a way that the next will not be.
    pub fn mends_request(&self) -> bool {
        !matches!(self, Self::Restore(_))
    }
}

impl ModelProfile {
    /// The output to allow a task whose caller did not say.
    pub fn allowance(&self, spec: &Spec) -> u32 {
        let with_room = |tokens: f64| (OUTPUT_FACTOR * tokens + OUTPUT_MARGIN) as u32;
        self.sizing.output().map_or(spec.allowance(), with_room)
    }
}

impl Profiles {
    /// Whether the provider can be asked to enforce the schema of `spec` in a request of this `layout`.
    pub fn can_enforce(&self, spec: &Spec, terms: &ProviderTerms, layout: Layout) -> bool {
        // Tags keep a batch at its size, where a schema for so many answers would be rejected.
        let answers = if layout == Layout::Envelope { spec.max_tasks } else { 1 };
        terms.structured_output
            && spec.answer_schema.is_some()
            && spec.unions.saturating_mul(answers) <= terms.most_unions
            && self.schema_rejection(spec).is_none()
            && (layout != Layout::Envelope || self.enforced_size(spec) > 1)
    }

    fn enforced_size(&self, spec: &Spec) -> u32 {
        self.company.enforced_sizes.get(&spec.form).copied().unwrap_or(u32::MAX)
    }

    /// The most tasks of `spec` to consolidate.
    pub fn batch_limit(&self, spec: &Spec) -> u32 {
        self.limit_up_to(spec.max_tasks, spec)
    }

    /// The same if `spec` allowed so many.
    pub fn limit_up_to(&self, max_tasks: u32, spec: &Spec) -> u32 {
        let ModelProfile { sizing, evidence, .. } = &self.instructions;
        // If not even two can be enforced, batches go in tags, at any size.
        let enforced = Some(self.enforced_size(spec))
            .filter(|size| *size > 1 && self.schema_rejection(spec).is_none());
        sizing.limit(max_tasks).min(evidence.limit(spec.goal)).min(enforced.unwrap_or(u32::MAX))
    }

    /// The parts to leave out of a request.
    pub fn omitted(&self) -> Omitted {
        &self.model.omitted | &self.instructions.omitted
    }

    /// Whether a request of this `layout` usually has its schema enforced.
    pub fn enforces(&self, spec: &Spec, terms: &ProviderTerms, layout: Layout) -> bool {
        // A lone stream may be several commands, where an enforced schema would allow one.
        let is_wanted = layout == Layout::Envelope || !spec.streams;
        is_wanted && self.can_enforce(spec, terms, layout)
    }

    /// What the provider said, if it has rejected the schema of `spec`.
    pub fn schema_rejection(&self, spec: &Spec) -> Option<&String> {
        let rejected = &self.company.rejected_schemas;
        let any = rejected.get(ANY_FORM).filter(|_| spec.answer_schema.is_some());
        rejected.get(&spec.form).or(any)
    }

    /// New instructions start from what the model needed under others.
    pub fn reasoning(&self) -> Reasoning {
        if self.instructions.reasoning == Reasoning::NONE {
            self.model.reasoning
        } else {
            self.instructions.reasoning
        }
    }

    /// From a request of so many `tasks`.
    pub fn learn(&mut self, lesson: Lesson, spec: &Spec, tasks: u32) {
        let (size, company) = (self.enforced_size(spec).min(tasks / 2), &mut self.company);
        match lesson {
            Lesson::SchemaTooLarge(_) if tasks > 1 => {
                remember(&mut company.enforced_sizes, &spec.form, size)
            }
            Lesson::SchemaRejected(words) | Lesson::SchemaTooLarge(words) => {
                remember(&mut company.rejected_schemas, &spec.form, words)
            }
            Lesson::SchemasUnsupported(words) => {
                remember(&mut company.rejected_schemas, ANY_FORM, words)
            }

            // A caller's own fields may be why it was refused, so this holds only for like calls.
            Lesson::Omit(part @ Optional::Temperature) => {
                self.instructions.omitted.insert(part);
            }
            Lesson::Omit(part) => {
                self.model.omitted.insert(part);
            }
            Lesson::Restore(part) => {
                self.model.omitted.remove(&part);
            }
            // Its jobs keep this.
            Lesson::TierRefused => {}
        }
    }
}

fn remember<T>(by_form: &mut BTreeMap<String, T>, form: &str, finding: T) {
    if by_form.len() >= MOST_REJECTED_SCHEMAS && !by_form.contains_key(form) {
        by_form.pop_last();
    }
    by_form.insert(form.into(), finding);
}
