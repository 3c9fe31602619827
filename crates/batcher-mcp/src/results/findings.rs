//! What a job's answers show beside its rows: the counts of labels, the scores and mistakes, and the rows to review.

use std::collections::HashMap;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::TaskView;
use serde::Serialize;
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::counts::LabelCounts;
use super::score::Score;
use crate::failure::Failure;
use crate::input::sheet::Sheet;
use crate::rows::{Cell, Row, parse_json};

pub struct Findings {
    pub counts: Vec<LabelCounts>,
    pub scores: Vec<Score>,
    pub mistakes: Vec<Mistake>,
    /// The columns that the prompts are made of, by position and name.
    pub asked_columns: Vec<(usize, String)>,
    /// The reasons to review rows, by their places in the job.
    pub marks: HashMap<usize, String>,
    has_fields: bool,
    rows: usize,
}

/// A row whose answer is not the user's own label.
pub struct Mistake {
    /// Where it starts in its file.
    pub line: usize,
    /// Its cells in the columns that were asked about.
    pub text: Vec<Cell>,
    pub scored_column: String,
    pub expected: String,
    pub answer: String,
}

/// What is said of one row.
#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct Notes {
    pub mistake: Option<String>,
    pub review: Option<String>,
}

impl Findings {
    /// Scores are against the columns that `expect` names. What would spoil one joins the warnings of `sheet`.
    pub fn new(
        sheet: &mut Sheet,
        settings: &JobSettings,
        expect: &[String],
    ) -> Result<Self, Failure> {
        let scores = expect.iter().map(|given| Score::new(given, &sheet.table, settings));
        let scores: Vec<Score> = scores.collect::<Result<_, _>>()?;
        if scores.iter().any(|score| sheet.may_send(score.column)) {
            let warning = "the template sends the column that is scored to the model, so its score means little";
            sheet.table.warnings.push(warning.into());
        }
        for score in &scores {
            let warning = score.strangers(&mut sheet.table)?;
            sheet.table.warnings.extend(warning);
        }
        let columns = sheet.table.columns.names.iter().cloned().enumerate();
        Ok(Self {
            counts: LabelCounts::of(settings),
            scores,
            mistakes: Vec::new(),
            asked_columns: columns.filter(|(at, _)| sheet.may_send(*at)).collect(),
            marks: HashMap::new(),
            has_fields: settings.schema.is_some(),
            rows: 0,
        })
    }

    pub fn scored_columns(&self) -> Vec<usize> {
        self.scores.iter().map(|score| score.column).collect()
    }

    /// Takes in the job's next row. `is_copy`: it has the answer of an equal one.
    pub fn add(&mut self, row: &Row, task: &TaskView, is_copy: bool) -> Notes {
        if let Some(answer) = task.answer.as_ref().filter(|_| !self.counts.is_empty()) {
            let object =
                if self.has_fields { parse_json(answer).unwrap_or_default() } else { Value::Null };
            self.counts.iter_mut().for_each(|counts| counts.add(answer, &object));
        }
        let mut wrong = Vec::new();
        for score in &mut self.scores {
            let Some([expected, answer]) = score.add(row, task, is_copy) else { continue };
            wrong.push(format!("{} is {expected}", score.name()));
            let text = self.asked_columns.iter().map(|(at, _)| row.cell(*at).clone()).collect();
            self.mistakes.push(Mistake {
                line: row.line,
                text,
                scored_column: score.name().into(),
                expected,
                answer,
            });
        }
        let review = self.marks.get(&self.rows).cloned();
        self.rows += 1;
        Notes { mistake: (!wrong.is_empty()).then(|| wrong.join("; ")), review }
    }

    /// For a person at a terminal.
    pub fn lines(&self) -> Vec<String> {
        let mut lines: Vec<String> = self.counts.iter().filter_map(LabelCounts::text).collect();
        if !self.marks.is_empty() {
            lines.push(format!(
                "Marked in the column `review`: {} of {}.",
                self.marks.len(),
                self.rows
            ));
        }
        lines.extend(self.scores.iter().flat_map(|score| score.figures().lines()));
        lines
    }
}
