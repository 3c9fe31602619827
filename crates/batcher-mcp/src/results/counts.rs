//! How many answers have each label.

use std::cmp::Reverse;
use std::collections::HashMap;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::terminal::{Column, printable, table, thousands};
use llm_batcher_core::internal::form;
use serde_json::Value;

use super::output::spell;

/// Of a job's choices, or of one of its fields.
pub struct LabelCounts {
    field: Option<String>,
    /// In the order in which they were asked for.
    labels: Vec<String>,
    counts: HashMap<String, u64>,
    answers: u64,
}

impl LabelCounts {
    pub fn of(settings: &JobSettings) -> Vec<Self> {
        let fields = settings
            .schema
            .iter()
            .flat_map(form::fields)
            .map(|field| (Some(field.name), field.labels));
        let all = settings.choices.iter().map(|choices| (None, choices.clone())).chain(fields);
        let empty = |(field, labels)| Self { field, labels, counts: HashMap::new(), answers: 0 };
        all.filter(|(_, labels)| !labels.is_empty()).map(empty).collect()
    }

    pub fn name(&self) -> &str {
        self.field.as_deref().unwrap_or("answer")
    }

    /// Counts an `answer`, which is this `object` if it has fields.
    pub fn add(&mut self, answer: &str, object: &Value) {
        self.answers += 1;
        let mut labels = match self.field.as_ref().map(|field| &object[field]) {
            None => vec![answer.into()],
            Some(Value::Array(labels)) => labels.iter().map(spell).collect(),
            Some(label) => vec![spell(label)],
        };
        labels.sort();
        labels.dedup();
        labels.into_iter().for_each(|label| *self.counts.entry(label).or_default() += 1);
    }

    /// Each label with its count and its share of the answers, the commonest first.
    pub fn rows(&self) -> Vec<(&str, u64, f64)> {
        let count = |label: &str| self.counts.get(label).copied().unwrap_or(0);
        let mut rows: Vec<(&str, u64)> =
            self.labels.iter().map(|label| (label.as_str(), count(label))).collect();
        rows.sort_by_key(|(_, count)| Reverse(*count));
        rows.extend(Some(("(empty)", count(""))).filter(|(_, count)| *count > 0));
        rows.into_iter()
            .map(|(label, count)| (label, count, count as f64 / self.answers.max(1) as f64))
            .collect()
    }

    /// `None` before there is an answer.
    pub fn text(&self) -> Option<String> {
        let rows = self.rows();
        let column = |heading, is_figure, cell: fn(&(&str, u64, f64)) -> String| Column {
            heading,
            is_figure,
            cells: rows.iter().map(cell).map(Some).collect(),
        };
        let columns = [
            column("Label", false, |row| printable(row.0, 60)),
            column("Rows", true, |row| thousands(row.1)),
            column("Share", true, |row| format!("{:.1}%", 100.0 * row.2)),
        ];
        let lines: String =
            table(columns).lines().skip(1).map(|line| format!("\n  {line}")).collect();
        (self.answers > 0).then(|| format!("Rows by `{}`:{lines}", printable(self.name(), 60)))
    }
}
