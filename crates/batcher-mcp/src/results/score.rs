//! `--expect`: how many answers equal the user's own labels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::job;
use llm_batcher_base::terminal::printable;
use llm_batcher_core::internal::form::{self, Field, FieldKind};
use llm_batcher_core::internal::{Status, TaskView};
use serde::Serialize;
use serde_json::Value;

use crate::failure::Failure;
use crate::results::output::spell;
use crate::rows::{Cell, Row, RowsError, Table, parse_json, snake_case};

/// Of confusions, and of labels that are no choice.
const SHOWN: usize = 5;
const SEPARATORS: [char; 3] = [',', ';', '|'];
/// The normal deviate of a two-sided 95% interval.
const Z: f64 = 1.96;

pub struct Score {
    pub column: usize,
    name: String,
    /// The part of the answer that is scored, if not all of it.
    field: Option<Field>,
    /// Those that an answer can have, in their plain forms.
    choices: BTreeSet<String>,
    right: u64,
    failed: u64,
    /// Rows that took the answer of another, and so add no evidence.
    copies: u64,
    /// How often each label got each wrong answer, by their plain forms; and how they were first written.
    confusions: BTreeMap<[String; 2], (u64, [String; 2])>,
}

/// A score as programs and workbooks get it.
#[derive(Debug, Clone, Serialize)]
pub struct Figures {
    #[serde(flatten)]
    pub score: job::Score,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// The share that is right and its 95% interval, unless no row counts.
    pub share: Option<f64>,
    pub interval: Option<[f64; 2]>,
    pub failed: u64,
    /// The commonest first.
    pub confusions: Vec<Confusion>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Confusion {
    pub expected: String,
    pub answer: String,
    pub count: u64,
}

impl Score {
    /// `given` is `COLUMN` or `FIELD=COLUMN`.
    pub fn new(given: &str, table: &Table, settings: &JobSettings) -> Result<Self, Failure> {
        let (field, name) = match given.split_once('=').filter(|_| !table.columns.has(given)) {
            Some((field, name)) => (Some(field), name),
            None => (None, given),
        };
        let column = table.column(name).map_err(|error| format!("--expect: {error}"))?;
        let field = match &settings.schema {
            Some(schema) => scored_field(schema, field, name)?,
            None if field.is_some() => return Err(
                "--expect names a field, but there is no --field or --schema; give only the column"
                    .into(),
            ),
            None => None,
        };
        let name = table.columns.names[column].clone();
        let choices = field.as_ref().map(|field| &field.labels).or(settings.choices.as_ref());
        let choices = choices.into_iter().flatten().map(|it| plain(it)).collect();
        Ok(Self {
            column,
            name,
            field,
            choices,
            right: 0,
            failed: 0,
            copies: 0,
            confusions: BTreeMap::new(),
        })
    }

    /// The row's own label, unless it has none.
    fn label(&self, row: &Row) -> Option<String> {
        match row.cell(self.column) {
            cell if cell.is_blank() => None,
            Cell::Json(value) => Some(spell(value)),
            cell => Some(cell.text().trim().into()),
        }
    }

    /// A warning, if the `table` has labels that no answer can equal.
    pub fn strangers(&self, table: &mut Table) -> Result<Option<String>, RowsError> {
        let mut strangers: BTreeMap<String, u64> = BTreeMap::new();
        for row in table.rows().take_while(|_| !self.choices.is_empty()) {
            let Some(label) = self.label(&row?) else { continue };
            let is_choice = |part: &str| {
                self.choices.iter().any(|choice| is_right(&choice.as_str().into(), part))
            };
            let is_known = match self.field.as_ref().map(|field| field.kind) {
                Some(FieldKind::YesNo) => {
                    [true, false].into_iter().any(|truth| is_right(&truth.into(), &label))
                }
                Some(FieldKind::Choices) => {
                    label.split(SEPARATORS).all(|part| self.choices.contains(&plain(part)))
                }
                _ => self.choices.contains(&plain(&label)) || is_choice(&label),
            };
            if !is_known {
                *strangers.entry(label).or_default() += 1;
            }
        }
        let mut strangers: Vec<_> = strangers.into_iter().collect();
        strangers.sort_by_key(|(_, count)| Reverse(*count));
        let named = strangers
            .iter()
            .take(SHOWN)
            .map(|(label, count)| format!("`{}` ({count})", printable(label, 60)));
        let more =
            (strangers.len() > SHOWN).then(|| format!("and {} more", strangers.len() - SHOWN));
        let (name, named) =
            (printable(&self.name, 60), named.chain(more).collect::<Vec<_>>().join(", "));
        Ok((!strangers.is_empty()).then(|| {
            format!("column `{name}` has labels that are not among the choices, so their rows will count as wrong: {named}")
        }))
    }

    /// Returns the label and the answer, if that is wrong. A row without a label, or that was not asked, does not count.
    pub fn add(&mut self, row: &Row, task: &TaskView, is_copy: bool) -> Option<[String; 2]> {
        let label = self.label(row)?;
        self.copies += u64::from(is_copy && matches!(task.status, Status::Done | Status::Failed));
        if task.status == Status::Failed {
            self.failed += 1;
            return Some([label, "(failed)".into()]);
        }
        let answer = task.answer.as_ref()?;
        let answer = match &self.field {
            Some(field) => parse_json(answer).unwrap_or_default()[&field.name].clone(),
            None => answer.as_str().into(),
        };
        if is_right(&answer, &label) {
            self.right += 1;
            return None;
        }
        let pair = [label, spell(&answer)];
        self.confusions
            .entry(pair.each_ref().map(|it| plain(it)))
            .or_insert((0, pair.clone()))
            .0 += 1;
        Some(pair)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn result(&self) -> job::Score {
        let wrong: u64 = self.confusions.values().map(|(count, _)| count).sum();
        job::Score {
            column: self.name.clone(),
            right: self.right,
            scored: self.right + self.failed + wrong,
        }
    }

    pub fn figures(&self) -> Figures {
        let score = self.result();
        let shares = (score.scored > 0).then(|| {
            wilson(self.right as f64 / score.scored as f64, (score.scored - self.copies).max(1))
        });
        let confusion =
            |(count, [expected, answer]): (u64, [String; 2])| Confusion { expected, answer, count };
        let mut confusions: Vec<Confusion> =
            self.confusions.values().cloned().map(confusion).collect();
        confusions.sort_by_key(|it| Reverse(it.count));
        Figures {
            score,
            field: self.field.as_ref().map(|field| field.name.clone()),
            share: shares.map(|[share, ..]| share),
            interval: shares.map(|[_, low, high]| [low, high]),
            failed: self.failed,
            confusions,
        }
    }
}

impl Figures {
    pub fn sentence(&self) -> String {
        let job::Score { column, right, scored } = &self.score;
        let what = format!("Score against `{}`", printable(column, 60));
        let Some((share, [low, high])) = self.share.zip(self.interval) else {
            return format!("{what}: none, as no row that was answered has a label there.");
        };
        let [share, low, high] = [share, low, high].map(|share| 100.0 * share);
        let failed = if self.failed > 0 {
            format!(" The {} that failed count as wrong.", self.failed)
        } else {
            String::new()
        };
        format!(
            "{what}: {right} of {scored} right, {share:.1}% (95% interval: {low:.1}% to {high:.1}%).{failed}"
        )
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.sentence()];
        lines.extend((!self.confusions.is_empty()).then(|| "The commonest confusions:".into()));
        for Confusion { expected, answer, count } in self.confusions.iter().take(SHOWN) {
            lines.push(format!(
                "  {count} labelled `{}` got `{}`",
                printable(expected, 60),
                printable(answer, 60)
            ));
        }
        lines
    }
}

/// The field that was `named`, or that has the name of the `column`, or that is plainly the one.
fn scored_field(
    schema: &Value,
    named: Option<&str>,
    column: &str,
) -> Result<Option<Field>, Failure> {
    let fields = form::fields(schema);
    let only = |wanted: &dyn Fn(&Field) -> bool| {
        let mut found = fields.iter().filter(|field| wanted(field));
        found.next().filter(|_| found.next().is_none())
    };
    let found = match named {
        Some(named) => only(&|field| snake_case(&field.name) == snake_case(named)),
        None if fields.is_empty() => return Ok(None),
        None => only(&|field| snake_case(&field.name) == snake_case(column))
            .or_else(|| only(&|field| snake_case(column).contains(&snake_case(&field.name))))
            .or_else(|| only(&|_| true))
            .or_else(|| only(&|field| field.kind == FieldKind::Choice)),
    };
    let unclear = || {
        let names: Vec<&str> = fields.iter().map(|field| field.name.as_str()).collect();
        let first = names.first().unwrap_or(&"FIELD");
        format!(
            "--expect cannot tell which field to score; the fields are {}. Name one, as in --expect '{first}={column}'",
            names.join(", ")
        )
    };
    Ok(Some(found.ok_or_else(unclear)?.clone()))
}

/// Labels in a list may be in any order, a number in any form, and yes or no in the usual words.
pub fn is_right(answer: &Value, label: &str) -> bool {
    let is_among = |words: [&str; 4]| words.contains(&plain(label).as_str());
    let word = plain(&spell(answer));
    match answer {
        _ if word == "true" || word == "yes" => is_among(["true", "yes", "y", "1"]),
        _ if word == "false" || word == "no" => is_among(["false", "no", "n", "0"]),
        Value::Array(_) => {
            let set = |list: &str| list.split(SEPARATORS).map(plain).collect::<BTreeSet<_>>();
            set(&spell(answer)) == set(label)
        }
        _ => match (spell(answer).parse::<f64>(), label.parse::<f64>()) {
            // Codes such as 007 and 7 differ, unless one is written as a fraction.
            (Ok(number), Ok(other)) if answer.is_number() || label.contains('.') => number == other,
            _ => word == plain(label),
        },
    }
}

/// Without case, padding or a final full stop; and the same for a space as for an underscore.
fn plain(text: &str) -> String {
    let text = text.trim().trim_end_matches('.').to_lowercase().replace('_', " ");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A `share` of so many `trials`, and Wilson's interval around it.
fn wilson(share: f64, trials: u64) -> [f64; 3] {
    let weight = Z * Z / trials as f64;
    let spread = (weight * share * (1.0 - share) + weight * weight / 4.0).sqrt();
    let bound = |spread: f64| ((share + weight / 2.0 + spread) / (1.0 + weight)).clamp(0.0, 1.0);
    [share, bound(-spread), bound(spread)]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_interval_is_wilsons() {
        for (right, scored, expected) in [(81, 263, [0.2553, 0.3662]), (0, 20, [0.0, 0.1611])] {
            let [_, low, high] = wilson(f64::from(right) / scored as f64, scored)
                .map(|share| (share * 1e4).round() / 1e4);
            assert_eq!([low, high], expected);
        }
    }

    #[test]
    fn a_label_is_right_however_it_is_written() {
        for (answer, right, wrong) in [
            (json!("card_delivery"), " Card Delivery ", "card"),
            (json!("-1"), "-1.0", "1"),
            (json!(true), "Yes", "no"),
            (json!("no"), "FALSE", "1"),
            (json!(3), "3.0", "three"),
            (json!(["b", "a"]), "A; B", "a"),
        ] {
            assert!(is_right(&answer, right) && !is_right(&answer, wrong), "{answer}");
        }
    }
}
