//! The whole summary of a run, for `--json` and for a workbook's sheet.

use std::collections::BTreeMap;

use llm_batcher_base::job::{LabelFigures, PlanFigures};
use llm_batcher_core::TaskError;
use llm_batcher_core::internal::{Agreement, GuaranteeView, Savings, Status, Tally};
use serde::Serialize;
use serde_json::{Map, Value, json};
use serde_with::skip_serializing_none;

use super::findings::Findings;
use super::output::AddedColumn;
use super::score::{Figures, Score};

#[skip_serializing_none]
#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    /// Empty for a batch file, which makes several jobs.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub job_id: String,
    /// As a recipe has it.
    pub asked: Map<String, Value>,
    pub total: u64,
    /// By status.
    pub counts: BTreeMap<Status, u64>,
    /// Rows that an earlier run had answered.
    pub reused: u64,
    /// By field, or under `answer`; and then by label.
    pub label_counts: Map<String, Value>,
    pub savings: Savings,
    pub audit: Option<Agreement>,
    pub trust: Option<String>,
    pub guarantee: Option<GuaranteeView>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub plans: Vec<PlanFigures>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<LabelFigures>,
    pub scores: Vec<Figures>,
    /// Rows that are marked for review.
    pub marked: usize,
    pub columns: Vec<AddedColumn>,
    pub warnings: Vec<String>,
    pub first_error: Option<TaskError>,
    pub exit_code: u8,
}

impl Report {
    /// The same with the figures of its job.
    pub fn with(self, tally: &Tally, findings: &Findings) -> Self {
        let label_counts = findings.counts.iter().map(|counts| {
            let rows = counts.rows().into_iter();
            (
                counts.name().into(),
                rows.map(|(label, count, share)| (label, json!({"count": count, "share": share})))
                    .collect(),
            )
        });
        Self {
            total: tally.statuses.values().sum(),
            counts: tally.statuses.clone(),
            label_counts: label_counts.collect(),
            savings: tally.savings.unwrap_or_default(),
            audit: tally.audit,
            trust: tally.trust.clone(),
            guarantee: tally.guarantee.clone(),
            plans: tally.plans.clone(),
            labels: tally.labels.clone(),
            scores: findings.scores.iter().map(Score::figures).collect(),
            marked: findings.marks.len(),
            warnings: [self.warnings, tally.warnings.clone()].concat(),
            ..self
        }
    }
}
