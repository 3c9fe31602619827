//! What has been learnt of a model under one set of instructions.

use serde::{Deserialize, Serialize};

use crate::policy::audit::Audit;
use crate::policy::packing::Layout;
use crate::policy::sizing::Sizing;
use crate::spec::Spec;

/// Answers vary in length, so a task is allowed this much more than the longest seen lately.
const OUTPUT_FACTOR: f64 = 1.5;
const OUTPUT_MARGIN: f64 = 16.0;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelProfile {
    pub sizing: Sizing,
    pub audit: Audit,
    /// The provider rejected an enforced schema.
    pub rejects_schema: bool,
    /// A lone answer was invalid, so lone requests have their schema enforced too.
    pub needs_schema: bool,
}

/// The two profiles that bear on a spec.
#[derive(Debug, Clone, Default)]
pub struct Profiles {
    /// Of its model under its instructions.
    pub own: ModelProfile,
    /// Of its model, whatever the instructions.
    pub model: ModelProfile,
}

/// What a reply showed about enforced schemas.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SchemaLesson {
    /// A lone answer needs one.
    Needed,
    /// This one was rejected.
    Rejected,
    /// The model takes none at all.
    Unsupported,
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
    /// Whether a request of this `layout` is to have its schema enforced, if the provider can.
    pub fn enforces(&self, spec: &Spec, layout: Layout) -> bool {
        (layout == Layout::Envelope || self.own.needs_schema)
            && spec.answer_schema.is_some()
            && !self.own.rejects_schema
            && !self.model.rejects_schema
    }

    pub fn learn(&mut self, lesson: SchemaLesson) {
        match lesson {
            SchemaLesson::Needed => self.own.needs_schema = true,
            SchemaLesson::Rejected => self.own.rejects_schema = true,
            SchemaLesson::Unsupported => self.model.rejects_schema = true,
        }
    }
}
