//! The sheets that follow a workbook's data: `Summary`, and with a score, `Mistakes`.

use rust_xlsxwriter::{Chart, ChartType, Format, FormatAlign, Worksheet, XlsxError};
use serde_json::Value;

use super::counts::LabelCounts;
use super::findings::{Findings, Mistake};
use super::output::spell;
use super::report::Report;
use super::score::Figures;
use crate::rows::fitted;

pub const NAMES: [&str; 2] = [SUMMARY, MISTAKES];
const SUMMARY: &str = "Summary";
const MISTAKES: &str = "Mistakes";
/// In characters: of a column of text, and of the summary's value, which spans several.
const TEXT_WIDTH: u32 = 60;
const VALUE_WIDTH: usize = 100;
const LAST_COLUMN: u16 = 9;
const ROW_PIXELS: u32 = 20;
/// Excel allows no higher row.
const MOST_LINES: usize = 27;
const DOLLARS: &str = "$#,##0.00####;-$#,##0.00####";
const WHOLE: &str = "#,##0";

pub fn of(report: &Report, findings: &Findings) -> Result<Vec<Worksheet>, XlsxError> {
    let mut summary = Summary { sheet: Worksheet::new(), row: 0 };
    summary
        .sheet
        .set_name(SUMMARY)?
        .set_screen_gridlines(false)
        .set_landscape()
        .set_print_fit_to_pages(1, 0);
    summary.sheet.set_column_width(0, 30)?.set_column_width(1, 24)?;
    summary.heading(&["What was asked"])?;
    for (name, value) in &report.asked {
        let text = match value {
            Value::Array(fields) if name == "fields" => {
                fields.iter().map(spell).collect::<Vec<_>>().join("\n")
            }
            _ => spell(value),
        };
        summary.text(name, &text)?;
    }
    summary.outcome(report)?;
    findings.counts.iter().try_for_each(|counts| summary.counts(counts))?;
    report.scores.iter().try_for_each(|score| summary.score(score))?;
    let mistakes = (!report.scores.is_empty()).then(|| mistakes(findings)).transpose()?;
    Ok([summary.sheet].into_iter().chain(mistakes).collect())
}

struct Summary {
    sheet: Worksheet,
    /// The next one.
    row: u32,
}

impl Summary {
    fn outcome(&mut self, report: &Report) -> Result<(), XlsxError> {
        let savings = &report.savings;
        self.heading(&["Rows"])?;
        for (status, count) in &report.counts {
            self.figure(status.name(), Some(*count as f64), WHOLE)?;
        }
        self.figure(
            "From an earlier run",
            (report.reused > 0).then_some(report.reused as f64),
            WHOLE,
        )?;
        self.figure(
            "Marked for review",
            (report.marked > 0).then_some(report.marked as f64),
            WHOLE,
        )?;
        self.heading(&["Cost of this run"])?;
        self.figure("Cost", savings.estimated_cost_usd, DOLLARS)?;
        self.figure("Requests", Some(savings.requests_total as f64), WHOLE)?;
        self.figure("Tokens", Some(savings.total_tokens as f64), WHOLE)?;
        self.heading(&["Saving against asking alone"])?;
        self.figure("Saved", savings.estimated_savings_usd, DOLLARS)?;
        self.figure("Saved by the cheaper tier", savings.tier_savings_usd, DOLLARS)?;
        self.figure(
            "Saved on equal rows",
            savings.dedupe.and_then(|it| it.dedupe_savings_usd),
            DOLLARS,
        )?;
        self.figure("Requests saved", Some(savings.requests_saved as f64), WHOLE)?;
        let tokens =
            savings.tokens_saved_via_batching + savings.tokens_saved_via_classifier.unwrap_or(0);
        self.figure("Tokens saved", Some(tokens as f64), WHOLE)?;
        report.plans.iter().try_for_each(|plan| self.text("Plan", &plan.to_string()))?;
        self.heading(&["Agreement with asking alone"])?;
        self.text("What is known", report.trust.as_deref().unwrap_or("no answer was compared"))?;
        report.warnings.iter().try_for_each(|warning| self.text("Warning", warning))
    }

    fn counts(&mut self, counts: &LabelCounts) -> Result<(), XlsxError> {
        self.heading(&[&format!("Rows by {}", counts.name()), "Rows", "Share"])?;
        let (first, share_format) = (self.row, left().set_num_format("0.0%"));
        for (label, count, share) in counts.rows() {
            self.sheet.write_with_format(self.row, 2, share, &share_format)?;
            self.figure(label, Some(count as f64), WHOLE)?;
        }
        let (last, mut chart) = (self.row - 1, Chart::new(ChartType::Bar));
        chart
            .add_series()
            .set_categories((SUMMARY, first, 0, last, 0))
            .set_values((SUMMARY, first, 1, last, 1))
            .set_gap(40);
        chart.legend().set_hidden();
        chart.y_axis().set_reverse();
        let height = (self.row - first + 3).max(8);
        chart
            .set_width(440)
            .set_height(height * ROW_PIXELS)
            .set_alt_text(format!("Rows by {}", counts.name()));
        self.sheet.insert_chart(first - 1, 3, &chart)?;
        self.row = first - 1 + height;
        Ok(())
    }

    fn score(&mut self, figures: &Figures) -> Result<(), XlsxError> {
        self.heading(&["Score"])?;
        self.text(&figures.score.column, &figures.sentence())?;
        if !figures.confusions.is_empty() {
            self.heading(&["Expected", "Answer", "Rows"])?;
        }
        for confusion in &figures.confusions {
            self.sheet.write_row(
                self.row,
                0,
                [fitted(&confusion.expected), fitted(&confusion.answer)],
            )?;
            self.sheet.write_with_format(self.row, 2, confusion.count, &left())?;
            self.row += 1;
        }
        Ok(())
    }

    fn heading(&mut self, cells: &[&str]) -> Result<(), XlsxError> {
        self.row += u32::from(self.row > 0);
        self.sheet.write_row_with_format(
            self.row,
            0,
            cells.iter().map(|it| fitted(it)),
            &Format::new().set_bold(),
        )?;
        self.row += 1;
        Ok(())
    }

    fn text(&mut self, name: &str, text: &str) -> Result<(), XlsxError> {
        self.sheet.write_with_format(self.row, 0, fitted(name), &left())?;
        self.sheet.merge_range(
            self.row,
            1,
            self.row,
            LAST_COLUMN,
            &fitted(text),
            &left().set_text_wrap(),
        )?;
        // A merged cell does not grow with its text.
        let lines: usize = text.lines().map(|line| 1 + line.chars().count() / VALUE_WIDTH).sum();
        self.sheet
            .set_row_height_pixels(self.row, lines.clamp(1, MOST_LINES) as u32 * ROW_PIXELS)?;
        self.row += 1;
        Ok(())
    }

    /// Writes nothing without a `figure`.
    fn figure(&mut self, name: &str, figure: Option<f64>, format: &str) -> Result<(), XlsxError> {
        let Some(figure) = figure else { return Ok(()) };
        self.sheet.write(self.row, 0, fitted(name))?.write_with_format(
            self.row,
            1,
            figure,
            &left().set_num_format(format),
        )?;
        self.row += 1;
        Ok(())
    }
}

fn mistakes(
    Findings { mistakes, asked_columns, scores, .. }: &Findings,
) -> Result<Worksheet, XlsxError> {
    let (mut sheet, wrapped) = (Worksheet::new(), left().set_text_wrap());
    let texts = asked_columns.iter().map(|(_, name)| name.as_str());
    let header = ["row"]
        .into_iter()
        .chain(texts)
        .chain(["expected", "answer"])
        .chain((scores.len() > 1).then_some("column"));
    let last = header.clone().count() as u16 - 1;
    sheet.set_name(MISTAKES)?.set_freeze_panes(1, 0)?.write_row_with_format(
        0,
        0,
        header.map(fitted),
        &Format::new().set_bold(),
    )?;
    sheet.set_landscape().set_print_fit_to_pages(1, 0).set_column_range_width(1, last, 20)?;
    for column in (1..).take(asked_columns.len()) {
        sheet.set_column_width(column, TEXT_WIDTH)?;
    }
    for (Mistake { line, text, scored_column, expected, answer }, row) in mistakes.iter().zip(1..) {
        let labels =
            [expected, answer].into_iter().chain((scores.len() > 1).then_some(scored_column));
        let cells = text.iter().map(|cell| fitted(&cell.text())).chain(labels.map(|it| fitted(it)));
        sheet
            .write_with_format(row, 0, *line as u64, &left())?
            .write_row_with_format(row, 1, cells, &wrapped)?;
    }
    sheet.autofilter(0, 0, mistakes.len() as u32, last)?;
    Ok(sheet)
}

fn left() -> Format {
    Format::new().set_align(FormatAlign::Left).set_align(FormatAlign::Top)
}
