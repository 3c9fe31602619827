//! `--expect`: how many answers equal the user's own labels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::job;
use llm_batcher_base::terminal::printable;
use llm_batcher_core::internal::{Status, TaskView, form};
use serde_json::Value;

use crate::failure::Failure;
use crate::results::output::spell;
use crate::rows::{Cell, Row, Table, snake_case};

const SHOWN_CONFUSIONS: usize = 5;
/// The normal deviate of a two-sided 95% interval.
const Z: f64 = 1.96;

pub struct Score {
    pub column: usize,
    name: String,
    /// The part of the answer that is scored, if not all of it.
    field: Option<String>,
    right: u64,
    failed: u64,
    /// Rows that took the answer of another, and so add no evidence.
    copies: u64,
    /// How often each label got each wrong answer, by their plain forms; and how they were first written.
    confusions: BTreeMap<[String; 2], (u64, [String; 2])>,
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
        Ok(Self {
            column,
            name,
            field,
            right: 0,
            failed: 0,
            copies: 0,
            confusions: BTreeMap::new(),
        })
    }

    /// A row without a label, or that was not asked, does not count.
    pub fn add(&mut self, row: &Row, task: &TaskView, is_copy: bool) {
        let label = match row.cell(self.column) {
            cell if cell.is_blank() => return,
            Cell::Json(value) => spell(value),
            cell => cell.text().trim().to_owned(),
        };
        self.copies += u64::from(is_copy && matches!(task.status, Status::Done | Status::Failed));
        self.failed += u64::from(task.status == Status::Failed);
        let Some(answer) = &task.answer else { return };
        let answer = match &self.field {
            Some(field) => serde_json::from_str::<Value>(answer).unwrap_or_default()[field].clone(),
            None => answer.as_str().into(),
        };
        if is_right(&answer, &label) {
            self.right += 1;
            return;
        }
        let pair = [label, spell(&answer)];
        self.confusions.entry(pair.each_ref().map(|it| plain(it))).or_insert((0, pair)).0 += 1;
    }

    pub fn result(&self) -> job::Score {
        let wrong: u64 = self.confusions.values().map(|(count, _)| count).sum();
        job::Score {
            column: self.name.clone(),
            right: self.right,
            scored: self.right + self.failed + wrong,
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let scored = self.result().scored;
        let what = format!("Score against `{}`", printable(&self.name, 60));
        if scored == 0 {
            return vec![format!("{what}: none, as no row that was answered has a label there.")];
        }
        let share = self.right as f64 / scored as f64;
        let [share, low, high] =
            wilson(share, (scored - self.copies).max(1)).map(|share| 100.0 * share);
        let failed = if self.failed > 0 {
            format!(" The {} that failed count as wrong.", self.failed)
        } else {
            String::new()
        };
        let mut lines = vec![format!(
            "{what}: {} of {scored} right, {share:.1}% (95% interval: {low:.1}% to {high:.1}%).{failed}",
            self.right
        )];
        let mut confusions: Vec<_> = self.confusions.values().collect();
        confusions.sort_by_key(|(count, _)| Reverse(*count));
        lines.extend((!confusions.is_empty()).then(|| "The commonest confusions:".into()));
        for (count, [label, answer]) in confusions.into_iter().take(SHOWN_CONFUSIONS) {
            lines.push(format!(
                "  {count} labelled `{}` got `{}`",
                printable(label, 60),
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
) -> Result<Option<String>, Failure> {
    let fields = form::fields(schema);
    let only = |wanted: &dyn Fn(&String) -> bool| {
        let mut found = fields.iter().filter(|field| wanted(field));
        found.next().filter(|_| found.next().is_none())
    };
    let is_choice = |field: &String| {
        form::resolve(&form::resolve(schema, schema)["properties"][field], schema)["enum"]
            .is_array()
    };
    let found = match named {
        Some(named) => only(&|field| snake_case(field) == snake_case(named)),
        None if fields.is_empty() => return Ok(None),
        None => only(&|field| snake_case(field) == snake_case(column))
            .or_else(|| only(&|field| snake_case(column).contains(&snake_case(field))))
            .or_else(|| only(&|_| true))
            .or_else(|| only(&is_choice)),
    };
    let unclear = || {
        let first = fields.first().map_or("FIELD", String::as_str);
        format!(
            "--expect cannot tell which field to score; the fields are {}. Name one, as in --expect '{first}={column}'",
            fields.join(", ")
        )
    };
    Ok(Some(found.ok_or_else(unclear)?.clone()))
}

/// Labels in a list may be in any order, a number in any form, and yes or no in the usual words.
fn is_right(answer: &Value, label: &str) -> bool {
    match answer {
        Value::Bool(true) => ["true", "yes", "y", "1"].contains(&plain(label).as_str()),
        Value::Bool(false) => ["false", "no", "n", "0"].contains(&plain(label).as_str()),
        Value::Array(_) => {
            let set = |list: &str| list.split([',', ';', '|']).map(plain).collect::<BTreeSet<_>>();
            set(&spell(answer)) == set(label)
        }
        _ => match (spell(answer).parse::<f64>(), label.parse::<f64>()) {
            // Codes such as 007 and 7 differ, unless one is written as a fraction.
            (Ok(number), Ok(other)) if answer.is_number() || label.contains('.') => number == other,
            _ => plain(&spell(answer)) == plain(label),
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
            (json!(3), "3.0", "three"),
            (json!(["b", "a"]), "A; B", "a"),
        ] {
            assert!(is_right(&answer, right) && !is_right(&answer, wrong), "{answer}");
        }
    }
}
